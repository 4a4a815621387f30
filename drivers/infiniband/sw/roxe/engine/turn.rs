// SPDX-License-Identifier: GPL-2.0

//! A bounded stretch of work, and what falls due during it.

use super::{
    alarm::Alarm,
    Qp, //
};
use crate::{
    memory::{
        Domain,
        Keyed,
        Misses,
        Missing,
        Scope, //
    },
    queue::{
        CompletionQueue,
        Pushed, //
    },
    stats::{
        log,
        Tally, //
    },
};
use core::cell::Cell;
use kernel::sync::{
    Arc,
    ArcBorrow, //
};
use roxe_kernel::{
    rdma::{
        verbs as ib,
        Completion, //
    },
    sync::{
        Bh,
        Recent, //
    },
    system,
    trace, //
};
use roxe_proto::{
    counter::Counter,
    error::Cause,
    number::Mtu,
    time::Time, //
};

/// The payload that one turn moves, which bounds how long it holds its locks.
const TURN_BYTES: u32 = 256 << 10;
/// The packets, same-host runs and flushes of one turn.
const TURN_STEPS: u32 = 64;

/// One turn. The QPs that it visits share its budget.
pub(super) struct Turn<'a> {
    pub(super) bh: &'a Bh,
    bytes: Cell<u32>,
    steps: Cell<u32>,
    misses: Misses<'a>,
    keys: Recent<'a, Keyed>,
}

impl Turn<'_> {
    /// Gives `qp` a turn, in which `work` returns whether more is left. Returns that too.
    #[inline]
    pub(super) fn run(
        qp: ArcBorrow<'_, Qp>,
        bh: &Bh,
        work: impl FnOnce(&Visit<'_>) -> bool,
    ) -> bool {
        let turn = Turn {
            bh,
            bytes: Cell::new(TURN_BYTES),
            steps: Cell::new(TURN_STEPS),
            misses: Misses::new(&qp.pager),
            keys: Recent::new(&qp.device.keys, bh),
        };
        let visit = turn.visit(qp);
        let more = work(&visit);
        visit.finish();
        let retry = turn
            .misses
            .finish(bh)
            .is_some_and(|missing| !page_in(qp, missing));
        more || retry
    }

    pub(super) fn visit<'a>(&'a self, qp: ArcBorrow<'a, Qp>) -> Visit<'a> {
        let this = roxe_kernel::sync::target_of(qp);
        let device = &this.device;
        let counters = this.counters.get(self.bh).unwrap_or(&device.counters.port);
        Visit {
            turn: self,
            qp: this,
            shared: qp,
            tally: counters.tally(&device.link, this.number, self.bh),
            due: Cell::new(0),
        }
    }

    pub(super) fn is_over(&self) -> bool {
        self.bytes.get() == 0 || self.steps.get() == 0
    }

    pub(super) fn spend(&self, steps: u32, bytes: u32) {
        self.steps.set(self.steps.get().saturating_sub(steps));
        self.bytes.set(self.bytes.get().saturating_sub(bytes));
    }

    pub(super) fn steps_taken(&self) -> u32 {
        TURN_STEPS.saturating_sub(self.steps.get())
    }

    /// Uses up the turn, so that what follows finds out whether there is work but does none.
    pub(super) fn end(&self) {
        self.bytes.set(0);
    }

    /// Returns the most packets for the next run.
    pub(super) fn packets(&self, mtu: Mtu, direct: bool) -> u32 {
        let packets = mtu.packets(self.bytes.get());
        match direct {
            true => packets,
            false => packets.min(self.steps.get()),
        }
    }

    /// Returns whether an access has needed a page, so that the QP will get a turn once it is in.
    pub(super) fn awaits_page(&self) -> bool {
        self.misses.any()
    }
}

/// Has a worker fault pages in and then schedule `qp`. Returns whether one will.
#[cold]
fn page_in(qp: ArcBorrow<'_, Qp>, missing: Missing) -> bool {
    // The turn after the fault that is under way will ask again.
    if !qp.pager.claim() {
        return true;
    }
    let waiting = Arc::from(qp);
    let spawned = qp.device.pagers.try_spawn(move || {
        waiting.count(Counter::PageFaults, waiting.pager.serve(missing).into());
        waiting.pager.release();
        waiting.schedule();
    });
    spawned.inspect_err(|_| qp.pager.release()).is_ok()
}

/// Something that must happen once the QP's locks are dropped, in this order.
#[derive(Clone, Copy)]
pub(super) enum Due {
    Established,
    Drained,
    InvalidRequest,
    AccessError,
    Fatal,
    SendCompletion,
    RecvCompletion,
    SendOverrun,
    RecvOverrun,
    LimitReached,
    LastWqe,
    /// A worker's turn.
    Turn,
}

/// One of a QP's two queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Queue {
    Send,
    Receive,
}

/// The work of a turn on one QP.
pub(super) struct Visit<'a> {
    pub(super) turn: &'a Turn<'a>,
    pub(super) qp: &'a Qp,
    shared: ArcBorrow<'a, Qp>,
    pub(super) tally: Tally<'a>,
    due: Cell<u32>,
}

impl<'a> Visit<'a> {
    /// Returns the QP's access to the keys of `domain`.
    pub(super) fn scope(&self, domain: Domain) -> Scope<'a> {
        Scope {
            keys: &self.turn.keys,
            domain,
            qp: self.qp.number,
            bh: self.turn.bh,
            misses: &self.turn.misses,
        }
    }

    pub(super) fn now(&self) -> Time {
        Time(system::now())
    }

    /// Gets the QP a turn by `deadline`. The caller holds one of its locks.
    #[inline(always)]
    pub(super) fn wake_at(&self, deadline: Option<Time>) {
        if let Some(deadline) = deadline {
            Alarm::set(self.shared, deadline, self.turn.bh);
        }
    }

    pub(super) fn owe(&self, due: Due) {
        self.due.set(self.due.get() | 1 << due as u32);
    }

    pub(super) fn owes_any(&self) -> bool {
        self.due.get() != 0
    }

    pub(super) fn cq(&self, queue: Queue) -> &'a CompletionQueue {
        match queue {
            Queue::Send => &self.qp.send_cq,
            Queue::Receive => &self.qp.recv_cq,
        }
    }

    /// Writes a CQE. `urgent` says that it is solicited, or an error.
    pub(super) fn complete(&self, queue: Queue, mut completion: Completion, urgent: bool) {
        let (qp, number) = (self.qp, self.qp.number.get());
        completion.qp = number;
        let (notify, overrun) = match queue {
            Queue::Send => (Due::SendCompletion, Due::SendOverrun),
            Queue::Receive => (Due::RecvCompletion, Due::RecvOverrun),
        };
        match self.cq(queue).push(&completion, urgent) {
            Pushed::Quietly => {}
            Pushed::Notify => self.owe(notify),
            Pushed::Overrun => return self.owe(overrun),
            Pushed::Lost if qp.state() == super::State::Err => return,
            Pushed::Lost => return qp.device.watch.report_overrun(),
        }
        self.tally.add(Counter::Completions, 1);
        let Completion {
            opcode,
            status,
            byte_len,
            ..
        } = completion;
        trace::completion(&qp.device.link, number, opcode, status, byte_len);
    }

    /// Completes a request in error: the one place that counts and logs that. `kind` names it.
    #[cold]
    pub(super) fn complete_in_error(
        &self,
        queue: Queue,
        base: Completion,
        kind: &str,
        cause: Cause,
    ) {
        let (errors, flushes) = match queue {
            Queue::Send => (Counter::ReqCqeError, Counter::ReqCqeFlushError),
            Queue::Receive => (Counter::RespCqeError, Counter::RespCqeFlushError),
        };
        self.tally.add(errors, 1);
        match cause {
            Cause::Flushed => self.tally.add(flushes, 1),
            _ => log::completion(
                self.qp,
                self.cq(queue),
                self.turn.bh,
                base.wr_id,
                kind,
                cause,
            ),
        }
        let completion = Completion {
            status: cause.status() as u32,
            vendor_err: cause.vendor_code(),
            ..base
        };
        self.complete(queue, completion, true);
    }

    /// Does what is due. The caller holds no lock.
    #[inline]
    pub(super) fn finish(self) {
        if self.owes_any() {
            self.settle();
        }
    }

    fn settle(&self) {
        let (qp, bh) = (self.qp, self.turn.bh);
        let is = |due: Due| self.due.get() & 1 << due as u32 != 0;
        for (due, event) in [
            (Due::Established, ib::IB_EVENT_COMM_EST),
            (Due::Drained, ib::IB_EVENT_SQ_DRAINED),
            (Due::InvalidRequest, ib::IB_EVENT_QP_REQ_ERR),
            (Due::AccessError, ib::IB_EVENT_QP_ACCESS_ERR),
            (Due::Fatal, ib::IB_EVENT_QP_FATAL),
        ] {
            if is(due) {
                qp.events.raise(bh, event);
            }
        }
        for (completion, overrun, cq) in [
            (Due::SendCompletion, Due::SendOverrun, &qp.send_cq),
            (Due::RecvCompletion, Due::RecvOverrun, &qp.recv_cq),
        ] {
            if is(completion) {
                cq.events.complete(bh);
            }
            if is(overrun) {
                cq.events.raise(bh, ib::IB_EVENT_CQ_ERR);
                qp.device.watch.report_overrun();
            }
        }
        if let Some(srq) = qp.rq.shared.as_ref().filter(|_| is(Due::LimitReached)) {
            srq.raise(bh, ib::IB_EVENT_SRQ_LIMIT_REACHED);
        }
        if is(Due::LastWqe) {
            qp.events.raise(bh, ib::IB_EVENT_QP_LAST_WQE_REACHED);
        }
        if is(Due::Turn) {
            qp.device.fifo.push(self.shared);
        }
    }
}
