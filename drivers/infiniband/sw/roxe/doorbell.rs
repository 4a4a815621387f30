// SPDX-License-Identifier: GPL-2.0

//! The doorbell FIFO: QPs that have work left wait here for a worker.
//!
//! It is made of intrusive lists, so it allocates nothing and cannot overflow. Workers serve
//! owners in turn, and within an owner its QPs. Its occupancy is the number of work requests that
//! have been rung and still wait, which is what pacing controls.

mod pacing;
mod rota;

pub(crate) use self::rota::{
    Owner,
    Seat, //
};

use self::rota::Rota;
use crate::{
    engine::Qp,
    stats::CounterSet, //
};
use kernel::{
    cpu::nr_cpu_ids,
    prelude::*,
    sync::{
        new_spinlock_irq,
        Arc,
        ArcBorrow,
        SpinLockIrq, //
    },
    workqueue::{
        impl_has_delayed_work,
        impl_has_work,
        new_delayed_work,
        new_work,
        DelayedWork,
        Work,
        WorkItem, //
    },
};
use roxe_kernel::{
    rdma::Link,
    sync::{
        self,
        WorkQueue, //
    },
    system,
};
use roxe_proto::pacing::{
    Law,
    Pause, //
};

const MONITOR: u64 = 0;
const CHECK: u64 = 1;

/// The turns after which a worker lets other work on its queue run.
const TURNS_PER_RUN: u32 = 256;

pub(crate) struct State {
    rota: Rota,
    law: Law,
    /// The workers that are not queued or running.
    idle: KVec<Arc<Worker>>,
    /// The number of the others.
    awake: u32,
    closed: bool,
}

#[pin_data]
pub(crate) struct Fifo {
    #[pin]
    state: SpinLockIrq<State>,
    #[pin]
    monitor: DelayedWork<Fifo, MONITOR>,
    #[pin]
    check: Work<Fifo, CHECK>,
    queue: Arc<WorkQueue>,
    /// Gives a kernel consumer its turn on the CPU that posted.
    pub(crate) softirq: Arc<WorkQueue>,
    link: Arc<Link>,
    counters: Arc<CounterSet>,
}

impl_has_delayed_work! {
    impl HasDelayedWork<Self, MONITOR> for Fifo { self.monitor }
}

impl_has_work! {
    impl HasWork<Self, CHECK> for Fifo { self.check }
    impl HasWork<Self> for Worker { self.work }
}

impl Fifo {
    pub(crate) fn new(
        link: Arc<Link>,
        queue: Arc<WorkQueue>,
        counters: Arc<CounterSet>,
    ) -> Result<Arc<Self>> {
        let state = State {
            rota: Rota::default(),
            law: Law::default(),
            idle: KVec::with_capacity(nr_cpu_ids() as usize, GFP_KERNEL)?,
            awake: 0,
            closed: false,
        };
        let softirq = WorkQueue::new_bh(c"roxe_post")?;
        let fifo = pin_init!(Self {
            state <- new_spinlock_irq!(state, "Fifo::state"),
            monitor <- new_delayed_work!("Fifo::monitor"),
            check <- new_work!("Fifo::check"),
            queue,
            softirq,
            link,
            counters,
        });
        Arc::pin_init(fifo, GFP_KERNEL)
    }

    /// Creates one worker for each CPU. They hold the FIFO until [`Self::close`].
    pub(crate) fn hire_workers(self: &Arc<Self>) -> Result {
        for _ in 0..nr_cpu_ids() {
            let worker = pin_init!(Worker {
                work <- new_work!("Worker::work"),
                fifo: self.clone(),
            });
            let worker = Arc::pin_init(worker, GFP_KERNEL)?;
            self.state.lock().idle.push_within_capacity(worker)?;
        }
        Ok(())
    }

    /// Lets go of every QP and worker, and stops the monitor. May sleep.
    pub(crate) fn close(self: &Arc<Self>) {
        self.softirq.shut_down();
        let _idle = {
            let mut state = self.state.lock();
            state.closed = true;
            core::mem::take(&mut state.idle)
        };
        loop {
            let Some(_qp) = self.state.lock().take_next() else {
                break;
            };
        }
        sync::disable_delayed_work::<_, MONITOR>(self);
    }

    pub(crate) fn occupancy(&self) -> u64 {
        self.state.lock().rota.occupancy
    }

    /// Returns whether work waits, and none of it is `owner`'s.
    pub(crate) fn holds_only_others(&self, owner: &Owner) -> bool {
        let load = self.state.lock().load(owner);
        load.own == 0 && load.occupancy > 0
    }

    /// Makes sure that a worker gives `qp` a turn that starts after this call. Works in any context.
    pub(crate) fn push(self: &Arc<Self>, qp: ArcBorrow<'_, Qp>) {
        self.push_and(qp, |_| ());
    }

    /// The same for a user's doorbell, which may have to pause.
    pub(crate) fn ring(self: &Arc<Self>, qp: ArcBorrow<'_, Qp>) -> Option<Pause> {
        self.push_and(qp, |state| {
            let load = state.load(&qp.owner);
            state
                .law
                .pauses(load, system::random)
                .then(|| state.law.pause())
        })?
    }

    fn push_and<R>(
        self: &Arc<Self>,
        qp: ArcBorrow<'_, Qp>,
        then: impl FnOnce(&mut State) -> R,
    ) -> Option<R> {
        let mut state = self.state.lock();
        if state.closed {
            return None;
        }
        state.enter(qp);
        let worker = state.wake_worker();
        let occupancy = state.rota.occupancy;
        let alert = state.law.alert(occupancy);
        let result = then(&mut state);
        drop(state);

        if let Some(worker) = worker {
            self.queue.enqueue(worker);
        }
        if alert {
            self.queue.enqueue::<_, CHECK>(self.clone());
        }
        Some(result)
    }
}

impl State {
    /// Takes an idle worker, if there are more QPs to serve than workers awake.
    fn wake_worker(&mut self) -> Option<Arc<Worker>> {
        if self.rota.seated <= self.awake {
            return None;
        }
        let worker = self.idle.pop()?;
        self.awake = self.awake.saturating_add(1);
        Some(worker)
    }
}

#[pin_data]
struct Worker {
    #[pin]
    work: Work<Worker>,
    fifo: Arc<Fifo>,
}

impl Worker {
    /// Takes the next QP, or else goes idle.
    fn next(self: &Arc<Self>) -> Option<Arc<Qp>> {
        let mut state = self.fifo.state.lock();
        let qp = state.take_next();
        if qp.is_none() {
            state.awake = state.awake.saturating_sub(1);
            // A closed FIFO has no room for idle workers.
            let _ = state.idle.push_within_capacity(self.clone());
        }
        qp
    }
}

impl WorkItem for Worker {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        for _ in 0..TURNS_PER_RUN {
            let Some(qp) = this.next() else { return };
            let more = Qp::work(&qp);
            this.fifo.state.lock().put_back(qp.as_arc_borrow(), more);
            drop(qp);
            system::cond_resched();
        }
        this.fifo.queue.enqueue(this.clone());
    }
}
