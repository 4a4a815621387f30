// SPDX-License-Identifier: GPL-2.0

//! Tells a stream of small requests from a conversation.
//!
//! A doorbell sends its request at once, which is best for a program that waits for the outcome.
//! One that posts on without waiting is better served by a worker, which finds many requests and
//! sends them as one batch.

/// The doorbells that make a stream. A burst of fewer is not kept waiting for a worker.
const STREAM: u8 = 8;

/// Who gives a QP its turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Doorbell,
    Worker,
}

/// How many doorbells in a row have each sent one packet, with no waiting between them.
#[derive(Default)]
pub(super) struct Stream(u8);

impl Stream {
    pub(super) fn is_under_way(&self) -> bool {
        self.0 >= STREAM
    }

    pub(super) fn note_turn(&mut self, origin: Origin, packets: u32) {
        self.0 = match (origin, packets) {
            (Origin::Doorbell, 1) => self.0.saturating_add(1),
            // The program batches by itself, or posts too slowly to give a worker a batch.
            (Origin::Doorbell, 2..) | (Origin::Worker, 1) => 0,
            _ => self.0,
        };
    }
}
