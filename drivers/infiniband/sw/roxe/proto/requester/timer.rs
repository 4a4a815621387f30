// SPDX-License-Identifier: GPL-2.0

//! The one timer of a requester, and the retries that it spends.

use super::{
    Host,
    Requester, //
};
use crate::{
    counter::Counter,
    error::Cause,
    time::{
        self,
        Time, //
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timer {
    Off,
    /// The ACK timeout runs from the next [`Requester::deadline`]. An answer that comes at once
    /// thus costs no look at the clock.
    Restart,
    Ack(Time),
    Rnr(Time),
}

impl Requester {
    /// Returns when the host must call [`Self::expire`]. Ask after every batch of other calls.
    pub fn deadline(&mut self, host: &mut impl Host) -> Option<Time> {
        if self.timer == Timer::Restart {
            self.timer = time::ack_timeout(self.config.timeout)
                .map_or(Timer::Off, |timeout| Timer::Ack(host.now().after(timeout)));
        }
        match self.timer {
            Timer::Ack(deadline) | Timer::Rnr(deadline) => Some(deadline),
            Timer::Off | Timer::Restart => None,
        }
    }

    /// Acts on the deadline if it has come.
    pub fn expire(&mut self, host: &mut impl Host) {
        match self.timer {
            Timer::Rnr(deadline) if host.now() >= deadline => self.timer = Timer::Off,
            Timer::Ack(deadline) if host.now() >= deadline => {
                self.window.collapse();
                self.retry(host, Counter::LocalAckTimeout);
            }
            _ => {}
        }
    }

    /// Goes back to the oldest unacknowledged PSN, at the price of one retry.
    pub(super) fn retry(&mut self, host: &mut impl Host, reason: Counter) {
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
