// SPDX-License-Identifier: GPL-2.0

//! A spinlock that disables interrupts, for a `kernel` crate that has none.
//!
//! Each guard restores the state that it found, so nested guards must be dropped innermost first.

use crate::bindings;
use kernel::{
    prelude::*,
    sync::lock::{
        spinlock::SpinLockBackend,
        Backend,
        Lock, //
    },
};

/// Creates a [`SpinLockIrq`] initialiser with the given name and a lock class of its own.
#[macro_export]
macro_rules! new_spinlock_irq {
    ($inner:expr $(, $name:literal)? $(,)?) => {
        $crate::sync::SpinLockIrq::new(
            $inner, ::kernel::optional_name!($($name)?), ::kernel::static_lock_class!())
    };
}
pub use new_spinlock_irq;

/// A spinlock that may be taken in any context.
pub type SpinLockIrq<T> = Lock<T, IrqSave>;

/// A `spinlock_t` that is taken with `spin_lock_irqsave`.
pub struct IrqSave;

// SAFETY: The `spinlock_t` ensures mutual exclusion, and the default `relock` calls `lock`.
unsafe impl Backend for IrqSave {
    type State = kernel::bindings::spinlock_t;
    type GuardState = c_ulong;

    #[inline]
    unsafe fn init(
        lock: *mut Self::State,
        name: *const c_char,
        key: *mut kernel::bindings::lock_class_key,
    ) {
        // SAFETY: That backend has the same state, and the same safety requirements.
        unsafe { SpinLockBackend::init(lock, name, key) }
    }

    #[inline]
    unsafe fn lock(lock: *mut Self::State) -> c_ulong {
        // SAFETY: By the safety requirements the lock is initialised.
        unsafe { bindings::roxe_spin_lock_irqsave(lock.cast()) }
    }

    #[inline]
    unsafe fn try_lock(lock: *mut Self::State) -> Option<c_ulong> {
        let mut flags = 0;
        // SAFETY: By the safety requirements the lock is initialised.
        unsafe { bindings::roxe_spin_trylock_irqsave(lock.cast(), &mut flags) }.then_some(flags)
    }

    #[inline]
    unsafe fn unlock(lock: *mut Self::State, flags: &c_ulong) {
        // SAFETY: By the safety requirements we hold the lock, and taking it gave these flags.
        unsafe { bindings::roxe_spin_unlock_irqrestore(lock.cast(), *flags) }
    }

    #[inline]
    unsafe fn assert_is_held(lock: *mut Self::State) {
        // SAFETY: That backend has the same state, and the same safety requirements.
        unsafe { SpinLockBackend::assert_is_held(lock) }
    }
}
