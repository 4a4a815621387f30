// SPDX-License-Identifier: GPL-2.0

//! The doorbell FIFO, where work that is left waits for a worker, and its pacing.
//!
//! It is made of intrusive lists, so it allocates nothing and cannot overflow. Workers serve
//! owners in turn, and within an owner its QPs. Its occupancy is the number of work requests that
//! have been rung and still wait, which is what pacing controls. The pacing law has three actors:
//! a doorbell that pauses, the FIFO check, and the monitor.

mod run_queue;

pub(crate) use self::run_queue::{
    Doorbell,
    Owner, //
};

use self::run_queue::RunQueue;
use crate::{
    prelude::*,
    stats::CounterSet, //
};
use core::ops::RangeInclusive;
use kernel::{
    cpu::nr_cpu_ids,
    list::{
        ListItem,
        TryNewListArc, //
    },
    time::{
        delay::fsleep,
        msecs_to_jiffies,
        Delta, //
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
use roxe_kernel::sync::{
    self,
    WorkQueue, //
};
use roxe_proto::pacing::{
    Law,
    Pause,
    Setting,
    Tick, //
};

const MONITOR: u64 = 0;
const CHECK: u64 = 1;

/// The turns after which a worker lets other work on its queue run.
const TURNS_PER_RUN: u32 = 256;

/// What the FIFO gives turns to.
pub(crate) trait Schedulable:
    ListItem + TryNewListArc + Send + Sync + Sized + 'static
{
    /// Returns its standing in the FIFO.
    fn doorbell(&self) -> &Doorbell<Self>;

    /// Returns its part of the occupancy while it is in the FIFO, in any context.
    fn weight(&self) -> u32;

    /// Takes a turn, and returns whether that left work that could go on.
    fn work(self: &Arc<Self>) -> bool;
}

#[pin_data]
pub(crate) struct Fifo<T: Schedulable> {
    #[pin]
    state: SpinLockIrq<RunQueue<T>>,
    #[pin]
    monitor: DelayedWork<Self, MONITOR>,
    #[pin]
    check: Work<Self, CHECK>,
    queue: Arc<WorkQueue>,
    link: Arc<Link>,
    counters: Arc<CounterSet>,
}

impl_has_delayed_work! {
    impl{T: Schedulable} HasDelayedWork<Self, MONITOR> for Fifo<T> { self.monitor }
}

impl_has_work! {
    impl{T: Schedulable} HasWork<Self, CHECK> for Fifo<T> { self.check }
    impl{T: Schedulable} HasWork<Self> for Worker<T> { self.work }
}

impl<T: Schedulable> Fifo<T> {
    pub(crate) fn new(
        link: Arc<Link>,
        queue: Arc<WorkQueue>,
        counters: Arc<CounterSet>,
    ) -> Result<Arc<Self>> {
        let state = RunQueue::new(nr_cpu_ids() as usize)?;
        let fifo = pin_init!(Self {
            state <- new_spinlock_irq!(state, "Fifo::state"),
            monitor <- new_delayed_work!("Fifo::monitor"),
            check <- new_work!("Fifo::check"),
            queue,
            link,
            counters,
        });
        Arc::pin_init(fifo, GFP_KERNEL)
    }

    /// Creates one worker for each CPU. They hold the FIFO until [`Self::close`].
    pub(crate) fn start(self: &Arc<Self>) -> Result {
        for _ in 0..nr_cpu_ids() {
            let worker = pin_init!(Worker {
                work <- new_work!("Worker::work"),
                fifo: self.clone(),
            });
            let worker = Arc::pin_init(worker, GFP_KERNEL)?;
            self.state.lock().rest(worker);
        }
        Ok(())
    }

    /// Lets go of all work and every worker, and stops the monitor. May sleep.
    pub(crate) fn close(self: &Arc<Self>) {
        let _idle = self.state.lock().close();
        loop {
            let Some(_item) = self.state.lock().take_next() else {
                break;
            };
        }
        sync::disable_delayed_work::<_, MONITOR>(self);
    }

    pub(crate) fn occupancy(&self) -> u64 {
        self.state.lock().occupancy()
    }

    /// Returns whether work waits, and none of it is that of the item's owner.
    pub(crate) fn holds_only_others(&self, item: &T) -> bool {
        let load = self.state.lock().load(item);
        load.own == 0 && load.occupancy > 0
    }

    pub(crate) fn law(&self) -> Law {
        self.state.lock().law
    }

    pub(crate) fn set(&self, setting: Setting, value: u32) -> Result<(), RangeInclusive<u32>> {
        self.state.lock().law.set(setting, value)
    }

    /// Makes sure that a worker gives `item` a turn that starts after this call, in any context.
    pub(crate) fn push(self: &Arc<Self>, item: ArcBorrow<'_, T>) {
        self.push_and(item, |_| None);
    }

    /// The same for a user's doorbell, which may then sleep while its owner holds more than its
    /// share. Returns the microseconds that it slept.
    pub(crate) fn ring(self: &Arc<Self>, item: ArcBorrow<'_, T>) -> Option<u64> {
        let mut pause = self.push_and(item, |state| {
            let load = state.load(&item);
            state
                .law
                .pauses(load, system::random)
                .then(|| state.law.pause())
        })?;
        self.trace(c"pause", &self.state.lock());
        let start = system::now();
        while let Some(nap) = pause.nap(system::random()) {
            fsleep(Delta::from_micros(nap.into()));
            let state = self.state.lock();
            if !state.law.is_over_share(state.load(&item)) {
                break;
            }
        }
        Some(system::now().saturating_sub(start).div_ceil(1000))
    }

    fn push_and(
        self: &Arc<Self>,
        item: ArcBorrow<'_, T>,
        pace: impl FnOnce(&RunQueue<T>) -> Option<Pause>,
    ) -> Option<Pause> {
        let mut state = self.state.lock();
        state.enqueue(item)?;
        let worker = state.wake_worker();
        let occupancy = state.occupancy();
        let alert = state.law.alert(occupancy);
        let pause = pace(&state);
        drop(state);

        if let Some(worker) = worker {
            self.queue.enqueue(worker);
        }
        if alert {
            self.queue.enqueue::<_, CHECK>(self.clone());
        }
        pause
    }

    fn trace(&self, step: &'static CStr, state: &RunQueue<T>) {
        trace::pacing(&self.link, step, state.occupancy(), state.law.probability());
    }

    fn start_monitor(self: Arc<Self>) {
        let period = msecs_to_jiffies(self.law().get(Setting::PeriodMs));
        let _ = sync::system_queue().enqueue_delayed::<_, MONITOR>(self, period);
    }
}

impl<T: Schedulable> WorkItem<CHECK> for Fifo<T> {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        let mut state = this.state.lock();
        let starts = state.law.check();
        this.counters.add(Counter::PacingAlerts, 1);
        this.trace(c"alert", &state);
        drop(state);
        if starts {
            this.start_monitor();
        }
    }
}

impl<T: Schedulable> WorkItem<MONITOR> for Fifo<T> {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        let mut state = this.state.lock();
        let occupancy = state.occupancy();
        let tick = state.law.tick(occupancy);
        let (counter, step) = match tick {
            Tick::Again => (Counter::PacingReschedule, c"reschedule"),
            Tick::Complete => (Counter::PacingComplete, c"complete"),
        };
        this.counters.add(counter, 1);
        this.trace(step, &state);
        drop(state);
        if tick == Tick::Again {
            this.start_monitor();
        }
    }
}

#[pin_data]
struct Worker<T: Schedulable> {
    #[pin]
    work: Work<Self>,
    fifo: Arc<Fifo<T>>,
}

impl<T: Schedulable> WorkItem for Worker<T> {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        for _ in 0..TURNS_PER_RUN {
            let mut state = this.fifo.state.lock();
            let Some(item) = state.take_next() else {
                return state.rest(this.clone());
            };
            drop(state);
            let more = item.work();
            this.fifo.state.lock().put_back(item.as_arc_borrow(), more);
            drop(item);
            system::cond_resched();
        }
        this.fifo.queue.enqueue(this.clone());
    }
}
