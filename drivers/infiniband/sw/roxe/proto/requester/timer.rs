// SPDX-License-Identifier: GPL-2.0

//! The one timer of a requester, and the retries that it spends.

use super::{
    Host,
    Requester, //
};
use crate::{
    prelude::*,
    time, //
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timer {
    Off,
    /// The ACK timeout runs from the next [`Requester::deadline`]. An answer that comes at once
    /// thus costs no look at the clock.
    Restart,
    Ack(Time),
    /// A part of the ACK timeout, after which a requester resends without using a retry.
    Early(Time),
    Rnr(Time),
    /// When the throttle lets the next packet go.
    Rate(Time),
}

/// The losses that a peer has reported lately.
///
/// If a NAK or the first packet of a resend is lost too, a responder says no more. Where packets
/// are lost all the time that happens often, and waiting out each timeout would cost more than
/// all else. Every few reported losses therefore earn one early resend. On a path so long that
/// these are needless, they add little to what is resent anyway.
#[derive(Debug)]
pub(super) struct Losses(u8);

impl Losses {
    pub(super) const NONE: Self = Self(0);
    const PER_EARLY_RESEND: u8 = 4;
    const MAX: u8 = 16;
    /// An early resend comes after a sixteenth of the timeout.
    const EARLY_SHIFT: u32 = 4;
}

impl Requester {
    /// Returns when the host must call [`Self::expire`]. Ask after every batch of other calls.
    pub fn deadline(&mut self, host: &mut impl Host) -> Option<Time> {
        if self.timer == Timer::Restart {
            self.timer = match time::ack_timeout(self.config.timeout) {
                None => Timer::Off,
                Some(timeout) if self.losses.0 >= Losses::PER_EARLY_RESEND => {
                    Timer::Early(host.now().after(timeout >> Losses::EARLY_SHIFT))
                }
                Some(timeout) => Timer::Ack(host.now().after(timeout)),
            };
        }
        match self.timer {
            Timer::Ack(at) | Timer::Early(at) | Timer::Rnr(at) | Timer::Rate(at) => Some(at),
            Timer::Off | Timer::Restart => None,
        }
    }

    /// Acts on the deadline if it has come.
    pub fn expire(&mut self, host: &mut impl Host) {
        match self.timer {
            Timer::Rnr(deadline) | Timer::Rate(deadline) if host.now() >= deadline => {
                self.timer = Timer::Off;
            }
            Timer::Ack(deadline) if host.now() >= deadline => {
                self.window.collapse();
                self.retry(host, Counter::LocalAckTimeout);
            }
            Timer::Early(deadline) if host.now() >= deadline => {
                self.losses.0 = self.losses.0.saturating_sub(Losses::PER_EARLY_RESEND);
                host.count(Counter::EarlyResends, 1);
                self.window.collapse();
                self.rewind();
                self.recovering = true;
            }
            _ => {}
        }
    }

    /// Acts on a loss that a NAK or an implied NAK reports.
    pub(super) fn recover(&mut self, host: &mut impl Host, reason: Counter) {
        if !self.recovering {
            self.losses.0 = self.losses.0.saturating_add(1).min(Losses::MAX);
        }
        self.window.halve();
        self.retry(host, reason);
    }

    /// Goes back to the oldest unacknowledged PSN, at the price of one retry.
    fn retry(&mut self, host: &mut impl Host, reason: Counter) {
        let Some(retries) = self.retries.checked_sub(1) else {
            host.count(Counter::RetriesExceeded, 1);
            return self.fail(host, Cause::RetryExceeded);
        };
        self.retries = retries;
        host.count(reason, 1);
        host.count(Counter::Retries, 1);
        self.rewind();
        self.recovering = true;
    }
}
