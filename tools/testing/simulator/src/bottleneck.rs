// SPDX-License-Identifier: GPL-2.0

//! A switch port that is slower than its senders.

use crate::prelude::*;
use std::collections::VecDeque;

/// What a path is like. Data passes the port, and what answers or asks for it does not.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The rate of the port, in Mbit/s.
    pub rate: u64,
    /// The packets that its queue holds.
    pub limit: usize,
    /// RED's thresholds in bytes, between which it marks up to a tenth, and above which all.
    pub marking: Option<(u32, u32)>,
    /// The round trip of an empty path, in microseconds.
    pub round_trip: u64,
    /// The packets in a million that are lost by chance, in each direction.
    pub loss: u32,
    /// The most microseconds for which all hosts stop, about every 5 ms.
    pub noise: u32,
    /// The path MTU of the QPs. TCP has the Ethernet MTU that goes with it.
    pub mtu: Mtu,
}

/// The queue of the port.
#[derive(Default)]
pub(crate) struct Bottleneck {
    /// When each packet will have left, and its bytes.
    queue: VecDeque<(Time, u32)>,
    bytes: u32,
    /// RED's moving average of those.
    average: f64,
}

/// Returns the nanoseconds that `bytes` take at `rate` Mbit/s.
pub(crate) fn duration(bytes: u32, rate: u64) -> u64 {
    u64::from(bytes) * 8000 / rate
}

impl Bottleneck {
    /// Takes a packet. Unless it is dropped, returns when it leaves and whether it is marked.
    pub(crate) fn enqueue(
        &mut self,
        shape: &Shape,
        now: Time,
        bytes: u32,
        dice: &mut Rng,
    ) -> Option<(Time, bool)> {
        while let Some(&(_, gone)) = self.queue.front().filter(|(leaves, _)| *leaves <= now) {
            self.bytes -= gone;
            self.queue.pop_front();
        }
        self.average += (f64::from(self.bytes) - self.average) / 16.0;
        if self.queue.len() >= shape.limit {
            return None;
        }
        let marked = shape.marking.is_some_and(|(low, high)| {
            let average = self.average as u32;
            average > high || average > low + dice.between(0, 10 * (high - low))
        });
        let start = self.queue.back().map_or(now, |(leaves, _)| *leaves);
        let leaves = start.after(duration(bytes, shape.rate));
        self.queue.push_back((leaves, bytes));
        self.bytes += bytes;
        Some((leaves, marked))
    }
}
