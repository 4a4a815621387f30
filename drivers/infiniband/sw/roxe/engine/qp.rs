// SPDX-License-Identifier: GPL-2.0

//! A queue pair.

use super::{
    alarm::Alarm,
    inject::Target,
    receiving::RecvSide,
    sending::SendSide, //
};
use crate::{
    device::Device,
    doorbell::{
        Owner,
        Seat, //
    },
    memory::{
        Domain,
        Pager, //
    },
    queue::{
        CompletionQueue,
        RecvQueue,
        SendQueue, //
    },
    stats::CounterSet,
};
use kernel::{
    list::{
        impl_list_arc_safe,
        impl_list_item,
        AtomicTracker,
        ListLinks,
        TryNewListArc, //
    },
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Full,
            Relaxed, //
        },
        new_spinlock,
        rcu,
        Arc, //
    },
    time::hrtimer::HrTimer,
    workqueue::{
        new_work,
        Work, //
    },
};
use roxe_kernel::{
    rdma::Events,
    sync::{
        peek,
        RcuCell,
        SpinLockBh, //
    },
    trace, //
};
use roxe_proto::{
    counter::Counter,
    number::Qpn,
    run::Service, //
};

/// The state of a QP, with the values of `enum ib_qp_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Reset,
    Init,
    Rtr,
    Rts,
    Sqd,
    Sqe,
    Err,
}

impl State {
    pub(super) fn from_code(code: u32) -> Option<Self> {
        use State::*;

        [Reset, Init, Rtr, Rts, Sqd, Sqe, Err]
            .get(code as usize)
            .copied()
    }

    /// Returns whether sends may be posted.
    pub(crate) fn takes_sends(self) -> bool {
        !matches!(self, Self::Reset | Self::Init | Self::Rtr)
    }

    pub(super) fn takes_packets(self) -> bool {
        !matches!(self, Self::Reset | Self::Init | Self::Err)
    }
}

/// What a QP is made of.
pub(crate) struct Parts {
    pub(crate) device: Arc<Device>,
    pub(crate) number: Qpn,
    pub(crate) service: Service,
    pub(crate) domain: Domain,
    pub(crate) owner: Arc<Owner>,
    pub(crate) events: Arc<Events>,
    pub(crate) sq: SendQueue,
    /// The QP's own receive queue, or its SRQ.
    pub(crate) rq: Arc<RecvQueue>,
    pub(crate) send_cq: Arc<CompletionQueue>,
    pub(crate) recv_cq: Arc<CompletionQueue>,
    pub(crate) signal_all: bool,
}

/// A queue pair.
///
/// Workers, timers and packets may hold it after it is destroyed. They then find it in RESET.
#[pin_data]
pub(crate) struct Qp {
    parts: Parts,
    /// A consumer changes it under both locks, an error under either.
    state: Atomic<u32>,
    #[pin]
    pub(super) send: SpinLockBh<SendSide>,
    #[pin]
    pub(super) recv: SpinLockBh<RecvSide>,
    /// The port's counters, or the set that the QP is bound to. Never empty.
    pub(super) counters: RcuCell<CounterSet>,
    /// The index of the first request that needs no worker any more, as of the last turn.
    pub(super) served: Atomic<u32>,
    /// The peer's READs that wait for a worker, as of the last turn.
    pub(super) replies_due: Atomic<u32>,
    /// Whether a request has come over the wire since the last doorbell.
    pub(super) heard_request: Atomic<bool>,
    /// This and `target` are rarely used, and lie apart so that the rest fits into 1 KiB.
    pub(super) pager: Pin<KBox<Pager>>,
    pub(crate) seat: Seat,
    #[pin]
    links: ListLinks,
    #[pin]
    tracker: AtomicTracker,
    #[pin]
    pub(super) timer: HrTimer<Qp>,
    /// The turn that follows a kernel consumer's post.
    #[pin]
    pub(super) posted: Work<Qp>,
    #[pin]
    pub(super) alarm: Alarm,
    pub(super) target: Pin<KBox<Target>>,
}

impl_list_arc_safe! {
    impl ListArcSafe<0> for Qp { tracked_by tracker: AtomicTracker; }
}

impl_list_item! {
    impl ListItem<0> for Qp { using ListLinks { self.links }; }
}

impl core::ops::Deref for Qp {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.parts
    }
}

impl Qp {
    pub(crate) fn new(parts: Parts) -> Result<Arc<Self>> {
        let (send, recv) = (SendSide::new(&parts)?, RecvSide::new(&parts)?);
        let counters = RcuCell::new(Some(parts.device.counters.port.clone()));
        let seat = parts.device.fifo.new_seat();
        let target = KBox::pin_init(Target::new(parts.number), GFP_KERNEL_ACCOUNT)?;
        let pager = KBox::pin_init(Pager::new(), GFP_KERNEL_ACCOUNT)?;
        let qp = pin_init!(Self {
            parts,
            state: Atomic::new(State::Reset as u32),
            send <- SpinLockBh::new(new_spinlock!(send, "Qp::send")),
            recv <- SpinLockBh::new(new_spinlock!(recv, "Qp::recv")),
            counters,
            served: Atomic::new(0),
            replies_due: Atomic::new(0),
            heard_request: Atomic::new(false),
            pager,
            seat,
            links <- ListLinks::new(),
            tracker <- AtomicTracker::new(),
            timer <- HrTimer::new(),
            posted <- new_work!("Qp::posted"),
            alarm <- Alarm::new(),
            target,
        });
        Arc::pin_init(qp, GFP_KERNEL_ACCOUNT)
    }

    pub(crate) fn is_user(&self) -> bool {
        self.sq.is_user()
    }

    pub(crate) fn state(&self) -> State {
        State::from_code(peek(&self.state)).unwrap_or(State::Err)
    }

    /// Moves to a state. The caller holds both locks, or either for a move to ERR.
    pub(super) fn set_state(&self, to: State) {
        self.trace_state(self.state.xchg(to as u32, Full), to);
    }

    /// Moves to SQE, unless the receiving side has moved to ERR. The caller holds the send lock.
    pub(super) fn stop_sending(&self, from: State) {
        if let Ok(from) = self.state.cmpxchg(from as u32, State::Sqe as u32, Full) {
            self.trace_state(from, State::Sqe);
        }
    }

    fn trace_state(&self, from: u32, to: State) {
        if from != to as u32 {
            trace::qp_state(&self.device.link, self.number.get(), from, to as u32);
        }
    }

    /// Returns the work requests that wait for a worker, if the QP is in the FIFO.
    pub(crate) fn backlog(&self) -> u32 {
        let sends = self.sq.posted_since(self.served.load(Relaxed));
        sends.saturating_add(self.replies_due.load(Relaxed))
    }

    pub(crate) fn has_receives(&self) -> bool {
        self.rq.len() > 0
    }

    pub(crate) fn has_overrun_cq(&self) -> bool {
        self.send_cq.has_overrun() || self.recv_cq.has_overrun()
    }

    /// Adds to one of the QP's counters, in any context.
    pub(crate) fn count(&self, counter: Counter, amount: u64) {
        if let Some(counters) = self.counters.get(&rcu::read_lock()) {
            counters.add(counter, amount);
        }
    }

    /// Counts in `set` from now on, or in the port's counters. May sleep.
    pub(crate) fn bind_counters(&self, set: Option<Arc<CounterSet>>) {
        let set = set.unwrap_or_else(|| self.device.counters.port.clone());
        self.counters.replace(Some(set));
    }
}
