// SPDX-License-Identifier: GPL-2.0

//! Tells a stream of small requests from a conversation.
//!
//! A doorbell sends its request at once, which is best for a program that waits for the outcome.
//! One that posts on without waiting is better served by a worker, which finds many requests and
//! sends them as one batch.

use super::{
    sending::SendSide,
    turn::Visit, //
};
use kernel::sync::atomic::Relaxed;
use roxe_kernel::sync::peek;

/// The doorbells that make a stream. A burst of fewer is not kept waiting for a worker.
const STREAM: u8 = 8;

/// Who gives a QP its turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Giver {
    Doorbell,
    Worker,
}

/// How many doorbells in a row have each sent one packet, with no waiting between them.
#[derive(Default)]
pub(super) struct Stream(u8);

impl Stream {
    #[inline]
    pub(super) fn note_turn(&mut self, giver: Giver, packets: u32) {
        self.0 = match (giver, packets) {
            (Giver::Doorbell, 1) => self.0.saturating_add(1),
            // The program batches by itself, or posts too slowly to give a worker a batch.
            (Giver::Doorbell, 2..) | (Giver::Worker, 1) => 0,
            _ => self.0,
        };
    }
}

impl Visit<'_> {
    /// Returns whether a doorbell leaves its requests to a worker.
    pub(super) fn leaves_to_worker(&self, side: &mut SendSide) -> bool {
        let qp = self.qp;
        let answered = peek(&qp.heard_request);
        let reaped =
            || side.requests.signaled && !side.requester.is_awaiting() && qp.send_cq.is_empty();
        if answered || reaped() {
            qp.heard_request.store(false, Relaxed);
            side.stream = Stream::default();
        }
        side.stream.0 >= STREAM && side.path.is_some_and(|path| self.takes_batches(&path))
    }
}
