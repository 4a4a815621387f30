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

/// Proof that bottom halves are disabled on this CPU.
///
/// The holder stays on its CPU, must not sleep, and is in an RCU read-side critical section.
///
/// # Invariants
///
/// The value owns one level of `local_bh_disable`.
pub struct Bh(NotThreadSafe);

impl Bh {
    /// Disables bottom halves until the value is dropped. Interrupts must be enabled.
    #[inline]
    pub fn disable() -> Self {
        // SAFETY: `local_bh_disable` has no preconditions.
        unsafe { bindings::roxe_bh_disable() };
        Self(NotThreadSafe)
    }

    /// The same in a work item that has interrupts enabled. Anywhere else, returns `None`.
    #[inline]
    pub fn disable_in_work() -> Option<Self> {
        // SAFETY: The helper only looks at the CPU's state.
        unsafe { bindings::roxe_in_work_with_irqs() }.then(Self::disable)
    }
}

impl Drop for Bh {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: By the invariant this balances a `local_bh_disable` on the same CPU.
        unsafe { bindings::roxe_bh_enable() };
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
