// SPDX-License-Identifier: GPL-2.0

//! The ways to make a QP run: a user's doorbell, a kernel consumer's post, and a worker.

use super::{
    stream::Giver,
    turn::Turn,
    Qp, //
};
use kernel::{
    prelude::*,
    sync::Arc,
    workqueue::{
        impl_has_work,
        WorkItem, //
    },
};
use roxe_kernel::{
    sync::Bh,
    system,
    trace, //
};
use roxe_proto::counter::Counter;

/// The most turns that a doorbell gives its QP, while the workers are busy with other owners.
const OWN_TURNS: u32 = 8;

impl Qp {
    /// Has a worker give the QP a turn. Works in any context.
    pub(crate) fn schedule(self: &Arc<Self>) {
        self.device.fifo.push(self.as_arc_borrow());
    }

    /// A worker's turn, on both sides. Returns whether it left work that could go on.
    pub(crate) fn work(self: &Arc<Self>) -> bool {
        let bh = Bh::disable();
        let qp = self.as_arc_borrow();
        // The receiving side goes last, so that it sees an error of the sending side at once.
        Turn::run(qp, &bh, |visit| visit.send_turn(Giver::Worker))
            | Turn::run(qp, &bh, |visit| visit.receive_turn())
    }

    /// A user's doorbell: one turn in the caller's context, and the FIFO for what is left.
    ///
    /// Pacing may make it sleep, but never fail.
    pub(crate) fn doorbell(self: &Arc<Self>) -> Result {
        let qp = self.as_arc_borrow();
        let bh = Bh::disable();
        let mut refused = false;
        let mut more = Turn::run(qp, &bh, |visit| {
            visit.tally.add(Counter::SendDoorbells, 1);
            trace::doorbell(&self.device.link, self.number.get(), || self.backlog());
            refused = !self.state().takes_sends() && visit.refuse_early_sends();
            // A QP that is in line already must not pass the others.
            !refused && (self.seat.is_taken() || visit.send_turn(Giver::Doorbell))
        });
        drop(bh);

        // Working on is quicker than waiting behind others, and takes nothing from their workers.
        for _ in 1..OWN_TURNS {
            if !more || self.seat.is_taken() || !self.device.fifo.holds_only_others(&self.owner) {
                break;
            }
            system::cond_resched();
            more = Turn::run(qp, &Bh::disable(), |visit| visit.send_turn(Giver::Worker));
        }
        if let Some(pause) = more.then(|| self.device.fifo.ring(qp)).flatten() {
            let micros = self.device.fifo.pause(&self.owner, pause);
            self.count(Counter::PacingPauses, 1);
            self.count(Counter::PacingPauseUs, micros);
        }
        match refused {
            true => Err(EINVAL),
            false => Ok(()),
        }
    }

    /// A kernel consumer's doorbell, in any context.
    ///
    /// A post from a work item, as a server's answer is, need not wake a second worker. Its
    /// handlers must not run inside the call, so the turn comes in a softirq, as an adapter's
    /// interrupt would. Any other post goes to the FIFO: a program's thread gets back to its
    /// work, and no chain of handlers and posts can keep a CPU.
    pub(crate) fn kernel_doorbell(self: &Arc<Self>) {
        match Bh::disable_in_work().filter(|_| !self.seat.is_taken()) {
            Some(_bh) => self.device.fifo.softirq.enqueue(self.clone()),
            None => self.schedule(),
        }
    }
}

impl_has_work! {
    impl HasWork<Self> for Qp { self.posted }
}

impl WorkItem for Qp {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        let qp = this.as_arc_borrow();
        if Turn::run(qp, &Bh::disable(), |visit| visit.send_turn(Giver::Worker)) {
            this.schedule();
        }
    }
}
