// SPDX-License-Identifier: GPL-2.0

//! A link that loses, duplicates, reorders and delays packets.

use crate::prelude::*;
use std::collections::VecDeque;

/// How badly a link behaves. The default is a perfect link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Impairments {
    /// The percentage of packets lost.
    pub loss: u32,
    /// The percentage of packets that arrive twice.
    pub duplication: u32,
    /// The percentage of packets that later ones overtake.
    pub reordering: u32,
    /// The most nanoseconds by which such a packet is late.
    pub lateness: u32,
}

type Filter = Box<dyn Fn(&Run) -> bool>;

/// Both directions of a link.
#[derive(Default)]
pub struct Link {
    /// The nanoseconds that a packet takes.
    pub delay: u64,
    /// The random impairments.
    pub impairments: Impairments,
    /// Whether the random impairments are suspended.
    pub(crate) calm: bool,
    pub(crate) dice: Rng,
    drops: Vec<Filter>,
    /// The packets on their way to each side, in order of arrival.
    pub(crate) queues: [VecDeque<(Time, Vec<u8>)>; 2],
}

impl Link {
    /// Loses the next packet that `filter` matches.
    pub fn drop_next(&mut self, filter: impl Fn(&Run) -> bool + 'static) {
        self.drops.push(Box::new(filter));
    }

    /// Sends a packet, and returns how many copies will arrive.
    pub(crate) fn send(&mut self, to: usize, now: Time, run: &Run, bytes: Vec<u8>) -> u32 {
        if let Some(hit) = self.drops.iter().position(|filter| filter(run)) {
            drop(self.drops.remove(hit));
            return 0;
        }
        if self.happens(self.impairments.loss) {
            return 0;
        }
        let twice = self.happens(self.impairments.duplication);
        if twice {
            self.enqueue(to, now, bytes.clone());
        }
        self.enqueue(to, now, bytes);
        1 + u32::from(twice)
    }

    fn happens(&mut self, percent: u32) -> bool {
        !self.calm && self.dice.chance(percent)
    }

    fn enqueue(&mut self, to: usize, now: Time, bytes: Vec<u8>) {
        let mut arrival = now.after(self.delay);
        if self.happens(self.impairments.reordering) {
            arrival = arrival.after(self.dice.between(1, self.impairments.lateness).into());
        }
        let queue = &mut self.queues[to];
        let place = queue.partition_point(|(other, _)| *other <= arrival);
        queue.insert(place, (arrival, bytes));
    }

    pub(crate) fn next_arrival(&self) -> Option<Time> {
        let heads = self.queues.iter().filter_map(VecDeque::front);
        heads.map(|(arrival, _)| *arrival).min()
    }
}
