// SPDX-License-Identifier: GPL-2.0

//! A sender in the manner of TCP with CUBIC, to compare with and to compete against.
//!
//! Every packet is acknowledged by itself, and a loss costs only the packet, as with SACK.

use crate::prelude::*;
use std::collections::VecDeque;

const BETA: f64 = 0.7;
const SCALE: f64 = 0.4;
/// The nanoseconds of silence, beyond a round trip, after which all in flight counts as lost.
const TIMEOUT: u64 = 200_000_000;

pub(crate) struct Cubic {
    window: f64,
    threshold: f64,
    /// The window before the last cut.
    peak: f64,
    /// The window that Reno would have.
    reno: f64,
    cut_at: Time,
    /// The number of each packet in flight, and when it left.
    flight: VecDeque<(u64, Time)>,
    next: u64,
    heard_at: Time,
    round_trip: u64,
    shortest: u64,
    /// The packets in a row that came late enough to end slow start.
    late: u32,
}

impl Cubic {
    pub(crate) fn new() -> Self {
        Self {
            window: 10.0,
            threshold: f64::MAX,
            peak: 0.0,
            reno: 0.0,
            cut_at: Time(0),
            flight: VecDeque::new(),
            next: 0,
            heard_at: Time(0),
            round_trip: 0,
            shortest: u64::MAX,
            late: 0,
        }
    }

    /// Returns the number of a packet to send, if the window has room.
    pub(crate) fn send(&mut self, now: Time) -> Option<u64> {
        if self.flight.is_empty() {
            self.heard_at = now;
        } else if now >= self.deadline() {
            self.cut(now, BETA);
            self.flight.clear();
            (self.window, self.heard_at) = (1.0, now);
        }
        (self.flight.len() < self.window as usize).then(|| {
            self.next += 1;
            self.flight.push_back((self.next, now));
            self.next
        })
    }

    pub(crate) fn deadline(&self) -> Time {
        self.heard_at.after(TIMEOUT + 2 * self.round_trip)
    }

    pub(crate) fn acknowledged(&mut self, number: u64, marked: bool, now: Time) {
        let Some(lost) = self.flight.iter().position(|sent| sent.0 == number) else {
            return;
        };
        let (oldest, left) = (self.flight[0].1, self.flight[lost].1);
        self.flight.drain(..=lost);
        (self.heard_at, self.round_trip) = (now, now.since(left));
        self.shortest = self.shortest.min(self.round_trip);
        if oldest < self.cut_at {
            return;
        }
        if lost > 0 || marked {
            return self.cut(now, BETA);
        }
        if self.window < self.threshold {
            self.window += 1.0;
            let margin = (self.shortest / 8).clamp(4_000_000, 16_000_000);
            let late = self.round_trip > self.shortest + margin;
            self.late = if late { self.late + 1 } else { 0 };
            if self.late >= 8 && self.window >= 16.0 {
                self.cut(now, 1.0);
            }
            return;
        }
        let regain = ((self.peak - self.threshold) / SCALE).cbrt();
        let seconds = (now.since(self.cut_at) + self.shortest) as f64 / 1e9;
        let cubic = self.peak + SCALE * (seconds - regain).powi(3);
        self.reno += 3.0 * (1.0 - BETA) / (1.0 + BETA) / self.window;
        self.window += ((cubic.max(self.reno) - self.window) / self.window).clamp(0.0, 0.5);
    }

    fn cut(&mut self, now: Time, factor: f64) {
        // A flow that has lost ground leaves room for the newcomer.
        self.peak = match self.window < self.peak {
            true => self.window * (1.0 + factor) / 2.0,
            false => self.window,
        };
        self.window = (self.window * factor).max(2.0);
        (self.threshold, self.reno, self.cut_at) = (self.window, self.window, now);
    }
}
