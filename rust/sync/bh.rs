// SPDX-License-Identifier: GPL-2.0

//! Sections with bottom halves disabled, and the locks that need them.

use crate::bindings;
use kernel::{
    prelude::*,
    sync::{
        rcu,
        SpinLock,
        SpinLockGuard, //
    },
    types::NotThreadSafe,
};

/// Returns whether interrupts are disabled on this CPU, as they are throughout a hard interrupt.
#[inline]
pub(crate) fn irqs_disabled() -> bool {
    // SAFETY: Reading the CPU's flags is valid in every context.
    unsafe { bindings::roxe_irqs_disabled() }
}

/// Proof that bottom halves are disabled on this CPU.
///
/// The holder stays on its CPU, must not sleep, and is in an RCU read-side critical section.
///
/// It does not prove that interrupts are enabled, since its holder may disable them at any time.
/// Code whose safety rests on that asks the CPU at the moment of use.
///
/// # Invariants
///
/// The value owns one level of `local_bh_disable`.
pub struct Bh(NotThreadSafe);

impl Bh {
    /// Disables bottom halves until the value is dropped.
    ///
    /// It is not for hard interrupts. There the kernel warns, a lock that takes a `Bh` can
    /// deadlock, and no packet can be sent.
    #[inline]
    pub fn disable() -> Self {
        // SAFETY: Without `PREEMPT_RT`, which Kconfig rules out, this only raises a count.
        unsafe { bindings::roxe_bh_disable() };
        Self(NotThreadSafe)
    }

    /// The same in a work item that has interrupts enabled. Anywhere else, returns `None`.
    #[inline]
    pub fn disable_in_work() -> Option<Self> {
        // SAFETY: `current_work` checks for itself that it runs in a worker's task.
        let in_work = !unsafe { bindings::current_work() }.is_null();
        (in_work && !irqs_disabled()).then(Self::disable)
    }
}

impl Drop for Bh {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: By the invariant we own a level, and `NotThreadSafe` has kept it on this CPU.
        // Running softirqs enables interrupts, so where someone relies on their being disabled,
        // the pending ones are left for the next interrupt's exit.
        unsafe {
            match irqs_disabled() {
                true => bindings::_local_bh_enable(),
                false => bindings::roxe_bh_enable(),
            }
        }
    }
}

/// A value that keeps RCU grace periods from ending.
///
/// # Safety
///
/// `synchronize_rcu` and `call_rcu` must wait for every value that exists when they are called.
pub unsafe trait ReadSection {}

// SAFETY: RCU waits for regions that have bottom halves disabled.
unsafe impl ReadSection for Bh {}

// SAFETY: The guard holds the RCU read lock.
unsafe impl ReadSection for rcu::Guard {}

/// A spinlock that softirqs take too, and that therefore needs bottom halves disabled.
#[pin_data]
pub struct SpinLockBh<T> {
    #[pin]
    lock: SpinLock<T>,
}

impl<T> SpinLockBh<T> {
    /// Wraps the result of `new_spinlock!`, which gives the lock its class.
    pub fn new(lock: impl PinInit<SpinLock<T>>) -> impl PinInit<Self> {
        pin_init!(Self { lock <- lock })
    }

    /// Takes the lock.
    #[inline]
    pub fn lock<'a>(&'a self, _bh: &'a Bh) -> SpinLockGuard<'a, T> {
        self.lock.lock()
    }
}
