// SPDX-License-Identifier: GPL-2.0

//! Congestion notices: when to send one, and how traffic without a window obeys one.
//!
//! `Documentation/congestion.rst` has the whole law.

use crate::prelude::*;

const MILLISECOND: u64 = 1_000_000;

/// Decides which marked packets of a QP draw a CNP.
#[derive(Clone, Copy, Debug, Default)]
pub struct Notifier {
    quiet_until: Time,
}

impl Notifier {
    /// The nanoseconds between two CNPs, at least. DCQCN assumes as much.
    pub const INTERVAL: u64 = 50_000;

    /// Returns whether a marked packet that arrives `now` draws a CNP.
    pub fn notifies(&mut self, now: Time) -> bool {
        let due = now >= self.quiet_until;
        if due {
            self.quiet_until = now.after(Self::INTERVAL);
        }
        due
    }
}

/// A limit on the rate of what nobody acknowledges: UC, UD and READ responses.
///
/// There is none until a CNP comes, and none again once CNPs have stayed away for long enough.
/// Rates are in bytes a millisecond.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Throttle {
    /// The rate that the last cut left, or 0 for no limit.
    rate: u32,
    /// The bytes sent since that cut.
    sent: u32,
    cut: Time,
    /// When all that was sent is paid for.
    paid: Time,
}

impl Throttle {
    pub(crate) const OPEN: Self = Self {
        rate: 0,
        sent: 0,
        cut: Time(0),
        paid: Time(0),
    };
    const MIN_RATE: u64 = 500;
    /// Where the first cut leads. No clock was read before it, so the true rate is unknown.
    const FIRST_RATE: u64 = 1 << 19;
    const MAX_RATE: u64 = 1 << 22;
    /// CNPs that follow a cut this closely are about packets from before it.
    const HOLD: u64 = 4 * MILLISECOND;
    /// The unused time that a sender can catch up on.
    const BURST: u64 = MILLISECOND;
    /// About what a packet takes beside its payload.
    const HEADERS: u32 = 64;

    /// Returns the rate, which recovers slowly at first and then ever faster.
    fn rate_at(&self, now: Time) -> u64 {
        let age = now.since(self.cut) / MILLISECOND;
        let gain = age.saturating_mul(8).max(age.saturating_pow(3) >> 10);
        gain.saturating_add(self.rate.into())
    }

    /// Takes a CNP, and returns whether there was something to slow down.
    pub(crate) fn congested(&mut self, now: Time) -> bool {
        let age = now.since(self.cut);
        let rate = match self.rate {
            1.. if age < Self::HOLD => return true,
            _ if self.sent == 0 => return false,
            0 => Self::FIRST_RATE,
            _ => {
                let used = u64::from(self.sent).saturating_mul(MILLISECOND);
                let used = used.checked_div(age).unwrap_or(0);
                used.min(self.rate_at(now)).saturating_mul(7) / 8
            }
        };
        self.rate = rate.clamp(Self::MIN_RATE, Self::MAX_RATE) as u32;
        (self.sent, self.cut) = (0, now);
        true
    }

    /// Returns how many packets may leave, or when the next may.
    #[inline]
    pub(crate) fn allowance(&mut self, mtu: Mtu, now: impl FnOnce() -> Time) -> Result<u32, Time> {
        match self.rate {
            0 => Ok(u32::MAX),
            _ => self.limited_allowance(mtu, now()),
        }
    }

    #[cold]
    fn limited_allowance(&mut self, mtu: Mtu, now: Time) -> Result<u32, Time> {
        let rate = self.rate_at(now);
        if rate > Self::MAX_RATE {
            *self = Self::OPEN;
            return Ok(u32::MAX);
        }
        self.paid = self.paid.max(Time(now.0.saturating_sub(Self::BURST)));
        if self.paid > now {
            return Err(self.paid);
        }
        Ok(mtu.packets((now.since(self.paid).saturating_mul(rate) / MILLISECOND) as u32))
    }

    /// Pays for the first `packets` of a run.
    #[inline]
    pub(crate) fn spend(&mut self, run: &Run, packets: u32, mtu: Mtu) {
        let headers = packets.saturating_mul(Self::HEADERS);
        let bytes = run.len.min(mtu.span(packets)).saturating_add(headers);
        self.sent = self.sent.saturating_add(bytes);
        if self.rate != 0 {
            let cost = u64::from(bytes).saturating_mul(MILLISECOND);
            let cost = cost.checked_div(self.rate_at(self.paid));
            self.paid = self.paid.after(cost.unwrap_or(0));
        }
    }
}
