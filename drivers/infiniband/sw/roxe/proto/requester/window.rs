// SPDX-License-Identifier: GPL-2.0

//! The window: how many PSNs may be unanswered. `Documentation/congestion.rst` has the law.
//!
//! A loss costs all that was sent after it, which is a whole window. So where the round trip shows
//! a queue, and more packets would gain nothing, the window nears the next loss slowly. Where it
//! shows none, a loss is probably chance, and costs less of the window. Delay alone never shrinks
//! it: TCP would then take the link, and a busy host would look like a full one.

use crate::prelude::*;

/// Times are in microseconds, and counts in packets.
#[derive(Debug)]
pub(super) struct Window {
    packets: u16,
    /// Growth that has not yet come to a packet, in 256ths.
    fraction: u8,
    /// Below this, the window doubles in a round trip.
    threshold: u16,
    /// The most that were in flight in this round trip.
    flight: u16,
    /// What is still in flight from before the last cut.
    before_cut: u16,
    /// The answers up to and with that of the packet being timed, or 0 if none is.
    timed: u16,
    timed_at: u32,
    /// The round trip, smoothed, or 0 before the first is measured.
    round_trip: u32,
    shortest: u32,
    /// The milliseconds for which the window has been full since the last cut.
    calm: u16,
    /// The most answers that can still come from before the last resend.
    stale: u16,
}

fn narrow(packets: u32) -> u16 {
    u16::try_from(packets).unwrap_or(u16::MAX)
}

impl Window {
    const FIRST_BYTES: u32 = 64 << 10;
    const MIN: u16 = 4;
    const MAX: u16 = 1 << 14;
    /// The threshold until the first cut.
    const UNCUT: u16 = u16::MAX;
    const MAX_BURST: u32 = 64;
    /// Doubling ends at a delay of half the path, within these. Busy hosts add some too.
    const MIN_NOISE: u32 = 3000;
    const MAX_NOISE: u32 = 10_000;
    /// A longer wait was for the peer, and not for the path.
    const MAX_ROUND_TRIP: u32 = 1_000_000;

    pub(super) const fn new(mtu: Mtu) -> Self {
        Self {
            packets: mtu.packets(Self::FIRST_BYTES) as u16,
            fraction: 0,
            threshold: Self::UNCUT,
            flight: 0,
            before_cut: 0,
            timed: 0,
            timed_at: 0,
            round_trip: 0,
            shortest: u32::MAX,
            calm: 0,
            stale: 0,
        }
    }

    #[inline]
    pub(super) fn packets(&self) -> u32 {
        self.packets.into()
    }

    /// Returns the round trip in nanoseconds, or 0 if it is not known.
    pub(super) fn round_trip(&self) -> u64 {
        u64::from(self.round_trip).saturating_mul(1000)
    }

    /// Returns the nanoseconds between packets that spread a window over a round trip.
    pub(super) fn gap(&self) -> u64 {
        (self.round_trip().checked_div(self.packets.into())).unwrap_or(0)
    }

    /// Returns the most packets for one ACK or one piece of a READ, which travel back to back.
    ///
    /// That is a part of the window. Once that has been cut, it is on a long path what the window
    /// sends in a millisecond. Until then a long round trip may just be a slow CPU's.
    #[inline]
    pub(super) fn burst(&self) -> u32 {
        let parts = match (self.threshold, self.shortest) {
            (Self::UNCUT, _) => 2,
            (_, u32::MAX) => 8,
            (_, shortest) => (shortest / 1000).max(8),
        };
        (self.packets().checked_div(parts).unwrap_or(0)).clamp(2, Self::MAX_BURST)
    }

    fn delay(&self) -> u32 {
        self.round_trip.saturating_sub(self.shortest)
    }

    fn sees_queue(&self) -> bool {
        self.delay() > self.shortest / 4
    }

    /// Returns whether the path has a queue, and has lost or marked a packet before.
    pub(super) fn is_crowded(&self) -> bool {
        self.threshold != Self::UNCUT && self.sees_queue()
    }

    fn doubles(&self) -> bool {
        match self.threshold {
            Self::UNCUT => {
                self.delay() <= (self.shortest / 2).clamp(Self::MIN_NOISE, Self::MAX_NOISE)
            }
            threshold => self.packets < threshold,
        }
    }

    /// Notes that `flight` packets are now in flight. Times the answer to number `timed` of them,
    /// unless that is 0 or another is being timed.
    #[inline]
    pub(super) fn sent(&mut self, flight: u32, timed: u32, now: impl FnOnce() -> Time) {
        self.flight = self.flight.max(narrow(flight));
        if self.timed == 0 && timed > 0 {
            (self.timed, self.timed_at) = (narrow(timed), now().micros());
        }
    }

    /// Notes that the window holds a request back. It is then in full use, whatever room is left.
    pub(super) fn fill(&mut self) {
        self.flight = self.flight.max(self.packets);
    }

    /// Notes that `count` more packets are answered, and that `flight` remain.
    #[inline]
    pub(super) fn answered(&mut self, count: u32, flight: u32, now: impl FnOnce() -> Time) {
        // The direct route never gets further.
        if self.flight == 0 {
            return;
        }
        let (count, useful) = (narrow(count), self.flight.saturating_mul(2));
        self.before_cut = self.before_cut.saturating_sub(count);
        if self.packets < useful && self.doubles() {
            let most = useful.min(self.threshold).min(Self::MAX);
            self.packets = self.packets.saturating_add(count).min(most);
        }
        if self.timed > count {
            self.timed = self.timed.saturating_sub(count);
        } else if self.timed > 0 {
            let sample = now().micros().wrapping_sub(self.timed_at);
            self.end_round(sample.min(Self::MAX_ROUND_TRIP));
            (self.timed, self.flight) = (0, narrow(flight));
        }
    }

    #[inline(never)]
    fn end_round(&mut self, sample: u32) {
        self.shortest = self.shortest.min(sample);
        // A host that is late only ever adds to a sample, so the lower one is the truer. But
        // doubling must stop in time, and only pauses for a false one.
        self.round_trip = match self.round_trip {
            old @ 1.. if old < sample && self.threshold != Self::UNCUT => {
                old.saturating_add(sample.abs_diff(old) / 2)
            }
            _ => sample,
        };
        let full = self.flight >= self.packets.saturating_sub(self.packets / 4);
        if !full || self.before_cut > 0 || self.doubles() {
            return;
        }

        // In `calm` seconds CUBIC gains 0.4 times their cube. This is its slope, for one round.
        self.calm = self.calm.saturating_add(narrow(sample / 1000));
        let millis = u64::from(self.calm);
        let cubic = millis.saturating_pow(2).saturating_mul(sample.into()) / 3_255_000_000;
        // Behind a queue, the slower of several senders gains the more.
        let linear = match self.sees_queue() {
            true => (self.gap() / 24_000).clamp(64, 256),
            false => 256,
        };
        let most = u64::from(self.packets).saturating_mul(64);
        let gain = cubic.min(most).max(linear);
        let gain = gain.saturating_add(self.fraction.into());
        self.fraction = gain as u8;
        self.packets = (self.packets.saturating_add((gain >> 8) as u16)).min(Self::MAX);
    }

    fn cut(&mut self, percent: u32, flight: u32) {
        // A window that was not used has not caused this, and its unused part would hide the cut.
        let packets = self.packets.min(self.flight.max(self.packets / 2));
        let left = u32::from(packets).saturating_mul(percent) / 100;
        self.packets = narrow(left).max(Self::MIN);
        self.threshold = self.packets;
        (self.before_cut, self.calm) = (narrow(flight), 0);
    }

    /// A packet has arrived marked, while `flight` are in flight.
    pub(super) fn marked(&mut self, flight: u32) {
        if self.before_cut == 0 {
            self.cut(70, flight);
        }
    }

    /// The peer has reported a loss.
    pub(super) fn lost(&mut self) {
        self.cut(if self.sees_queue() { 70 } else { 80 }, 0);
        // If the path has become longer, that must not pass for a queue for ever.
        self.shortest = self.shortest.saturating_add(self.delay() / 64);
    }

    /// The peer is silent. The window doubles its way back.
    pub(super) fn collapse(&mut self) {
        self.packets = Self::MIN;
    }

    /// The peer had no receive. That wastes a window too, but says nothing about the path.
    pub(super) fn refused(&mut self) {
        self.packets = (self.packets / 2).max(Self::MIN);
    }

    /// A resend takes the place of the `flight` packets that are in flight.
    pub(super) fn abandon(&mut self, flight: u32) {
        self.stale = narrow(flight);
    }

    /// Counts an answer that is of no use, and returns whether it can be one of theirs.
    pub(super) fn take_stale(&mut self) -> bool {
        let left = self.stale.checked_sub(1);
        self.stale = left.unwrap_or(0);
        left.is_some()
    }

    /// What is in flight will be sent again, so its answer cannot be timed.
    #[inline]
    pub(super) fn rewind(&mut self) {
        self.timed = 0;
    }
}
