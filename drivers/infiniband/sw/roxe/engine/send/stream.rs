// SPDX-License-Identifier: GPL-2.0

//! Tells a stream of small requests from a conversation.
//!
//! A doorbell sends its request at once, which is best for a program that waits for the outcome.
//! One that posts on without waiting is better served by letting requests gather for a batch. The
//! doorbell that fills the batch sends it, since no CPU may be free for a worker. If that doorbell
//! does not come, the QP's timer does, in a softirq. Where a CPU is idle, the timer or an ACK hands
//! the stream to a worker.

use crate::prelude::*;

/// The doorbells that make a stream. A burst of fewer is not kept waiting.
const STREAM: u8 = 8;
/// The requests that make a batch.
pub(super) const BATCH: u32 = 32;
/// The longest that a request waits for those, in nanoseconds.
const MAX_WAIT: u64 = 400_000;

/// Who gives a QP its turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Doorbell,
    Worker,
}

/// How many doorbells in a row have each sent one packet, with no waiting between them.
#[derive(Default)]
pub(super) struct Stream {
    doorbells: u8,
    /// The low bits of the time of the stream's third doorbell, and then how long a batch may take.
    nanos: u32,
}

impl Stream {
    pub(super) fn is_under_way(&self) -> bool {
        self.doorbells >= STREAM
    }

    /// Returns by when the requests that wait now must leave. Sending a few singly has taken about
    /// as long as posting a batch does, on a machine of any speed.
    pub(super) fn deadline(&self) -> Time {
        Time(system::now()).after(u64::from(self.nanos).saturating_mul(2).min(MAX_WAIT))
    }

    pub(super) fn note_turn(&mut self, origin: Origin, packets: u32) {
        match (origin, packets) {
            (Origin::Doorbell, 1) => {
                self.doorbells = self.doorbells.saturating_add(1);
                if matches!(self.doorbells, 3 | STREAM) {
                    self.nanos = (system::now() as u32).wrapping_sub(self.nanos);
                }
            }
            // The program batches by itself, or posts too slowly to fill a batch.
            (Origin::Doorbell, 2..) | (Origin::Worker, 1) => *self = Self::default(),
            _ => {}
        }
    }
}
