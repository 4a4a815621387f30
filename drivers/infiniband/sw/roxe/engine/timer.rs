// SPDX-License-Identifier: GPL-2.0

//! The high-resolution timer of a QP, which gets it a turn by a deadline.
//!
//! Deadlines move on with every response, so the timer is not moved with them. It is restarted
//! only to fire sooner. If it fires early, the turn sets it again.

use super::Qp;
use crate::prelude::*;
use kernel::{
    impl_has_hr_timer,
    time::{
        hrtimer::{
            ArcHrTimerHandle,
            HrTimerCallback,
            HrTimerCallbackContext,
            HrTimerPointer,
            HrTimerRestart,
            RelativeSoftMode, //
        },
        Delta,
        Monotonic, //
    },
};

const NEVER: u64 = u64::MAX;

#[pin_data]
pub(super) struct Timer {
    /// When the timer fires.
    due: Atomic<u64>,
    /// Holds the QP. Dropping it waits for the callback, which therefore must not take this lock.
    #[pin]
    handle: SpinLockBh<Option<ArcHrTimerHandle<Qp>>>,
}

impl Timer {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            due: Atomic::new(NEVER),
            handle <- SpinLockBh::new(new_spinlock!(None, "Timer::handle")),
        })
    }

    /// Gets `qp` a turn by `deadline`. The caller holds one of its locks, and it is not in RESET.
    ///
    /// If the timer has just fired, its turn takes that lock after us and finds the deadline.
    pub(super) fn set(qp: ArcBorrow<'_, Qp>, deadline: Time, bh: &Bh) {
        let timer = &qp.timer;
        if timer.due.load(Relaxed) <= deadline.0 {
            return;
        }
        let mut handle = timer.handle.lock(bh);
        if timer.due.load(Relaxed) <= deadline.0 {
            return;
        }
        *handle = None;
        timer.due.store(deadline.0, Relaxed);
        let wait = Delta::from_nanos(deadline.since(Time(system::now())) as i64);
        *handle = Some(Arc::from(qp).start(wait));
    }

    /// Stops the timer, which lets go of the QP. The caller holds a reference of its own.
    pub(super) fn cancel(&self, bh: &Bh) {
        let mut handle = self.handle.lock(bh);
        *handle = None;
        self.due.store(NEVER, Relaxed);
    }
}

impl_has_hr_timer! {
    impl HasHrTimer<Self> for Qp {
        mode: RelativeSoftMode<Monotonic>,
        field: self.hrtimer,
    }
}

impl HrTimerCallback for Qp {
    type Pointer<'a> = Arc<Self>;

    fn run(qp: ArcBorrow<'_, Self>, _: HrTimerCallbackContext<'_, Self>) -> HrTimerRestart {
        qp.timer.due.xchg(NEVER, Full);
        // A stream's doorbells stop sending once the QP is in the FIFO, and its program may leave
        // a worker no CPU.
        let gathered = qp.gathers.xchg(false, Relaxed) && !qp.doorbell.is_queued();
        match gathered && !system::has_idle_cpu() {
            true => qp.engine.softirq.enqueue(Arc::from(qp)),
            false => qp.engine.fifo.push(qp),
        }
        HrTimerRestart::NoRestart
    }
}
