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

/// On a path whose round trip needs it, the ACK timer runs for up to this many timeouts.
const MAX_STRETCH: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timer {
    Off,
    /// The ACK timeout runs from the next [`Requester::deadline`]. An answer that comes at once
    /// thus costs no look at the clock.
    Restart,
    Ack,
    /// A part of the ACK timeout, after which a requester resends without using a retry.
    Early,
    Rnr,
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
    /// Returns when the host must call [`Self::expire`] and poll. Ask after every batch of other
    /// calls.
    #[inline]
    pub fn deadline(&mut self, host: &mut impl Host) -> Option<Time> {
        if self.timer == Timer::Restart {
            self.start_timer(host);
        }
        let due = (self.timer != Timer::Off).then_some(self.due);
        match self.paused {
            true => Some(self.pacer.paid().min(due.unwrap_or(Time(u64::MAX)))),
            false => due,
        }
    }

    fn start_timer(&mut self, host: &mut impl Host) {
        let Some(timeout) = time::ack_timeout(self.config.timeout) else {
            self.timer = Timer::Off;
            return;
        };
        // No answer can be expected sooner than this, however short the timeout is.
        let patience = self.window.round_trip().saturating_mul(2);
        let wait;
        (self.timer, wait) = match self.losses.0 >= Losses::PER_EARLY_RESEND && patience < timeout {
            true => (Timer::Early, patience.max(timeout >> Losses::EARLY_SHIFT)),
            false => (
                Timer::Ack,
                patience
                    .min(timeout.saturating_mul(MAX_STRETCH))
                    .max(timeout),
            ),
        };
        self.due = host.now().after(wait);
    }

    /// Acts on the deadline if it has come.
    #[inline]
    pub fn expire(&mut self, host: &mut impl Host) {
        self.paused = self.paused && host.now() < self.pacer.paid();
        if !matches!(self.timer, Timer::Off | Timer::Restart) && host.now() >= self.due {
            self.time_out(host);
        }
    }

    #[cold]
    fn time_out(&mut self, host: &mut impl Host) {
        if self.timer == Timer::Rnr {
            self.timer = Timer::Off;
            return;
        }
        if !self.recovering {
            self.window.lost();
            // A queue has cut off the tail of an answer, and with nothing behind it only a timer
            // can tell. That will happen again.
            if self.pieces.is_under_way() && self.window.round_trip() > 0 {
                self.losses.0 = Losses::MAX;
            }
        }
        if self.recovering || self.timer == Timer::Ack {
            self.window.collapse();
        }
        if self.timer == Timer::Ack {
            return self.retry(host, Counter::LocalAckTimeout);
        }
        self.losses.0 = self.losses.0.saturating_sub(Losses::PER_EARLY_RESEND);
        host.count(Counter::EarlyResends, 1);
        self.go_back();
    }

    /// Notes READ data that is of no use. The awaited answer may be queued behind more of it.
    pub(super) fn hear_stale_data(&mut self) {
        if self.window.take_stale() && matches!(self.timer, Timer::Ack | Timer::Early) {
            self.timer = Timer::Restart;
        }
    }

    /// Begins a resend at the oldest unacknowledged PSN.
    pub(super) fn go_back(&mut self) {
        self.window.abandon(self.frontier.psn.since(self.acked.psn));
        self.rewind();
        self.recovering = true;
    }

    /// Acts on a loss that a NAK or an implied NAK reports.
    pub(super) fn recover(&mut self, host: &mut impl Host, reason: Counter) {
        if !self.recovering {
            self.losses.0 = self.losses.0.saturating_add(1).min(Losses::MAX);
        }
        self.window.lost();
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
        self.go_back();
    }
}
