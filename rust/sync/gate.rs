// SPDX-License-Identifier: GPL-2.0

//! A gate: many may pass at once, and closing it waits for them.

use super::Bh;
use crate::bindings;
use core::cell::UnsafeCell;
use kernel::{
    prelude::*,
    types::{
        Opaque,
        ScopeGuard, //
    },
};

/// A reader-writer spinlock whose readers never wait.
///
/// A reader is turned away while a writer holds the gate or waits for it. So readers may nest in
/// any order, and cannot starve a writer. A writer must not be inside any gate.
///
/// # Invariants
///
/// `lock` is initialised and guards `value`.
#[pin_data]
pub struct Gate<T> {
    #[pin]
    lock: Opaque<bindings::rwlock_t>,
    value: UnsafeCell<T>,
}

// SAFETY: The lock is not tied to a thread, so only `T` matters.
unsafe impl<T: Send> Send for Gate<T> {}

// SAFETY: Readers on several threads share `T`, and a writer on any thread has it alone.
unsafe impl<T: Send + Sync> Sync for Gate<T> {}

impl<T> Gate<T> {
    /// Creates an open gate.
    pub fn new(value: T) -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: `slot` is valid for writes and pinned.
            lock <- Opaque::ffi_init(|slot| unsafe { bindings::roxe_rwlock_init(slot) }),
            value: UnsafeCell::new(value),
        })
    }

    /// Runs `inside` with the value, or returns `None` if the gate is closed or closing.
    #[inline]
    pub fn pass<R>(&self, _bh: &Bh, inside: impl FnOnce(&T) -> R) -> Option<R> {
        // SAFETY: The lock is initialised.
        if !unsafe { bindings::roxe_read_trylock(self.lock.get()) } {
            return None;
        }
        // SAFETY: We hold the lock for reading.
        let _unlock = ScopeGuard::new(|| unsafe { bindings::roxe_read_unlock(self.lock.get()) });
        // SAFETY: No writer exists while we hold the lock for reading.
        Some(inside(unsafe { &*self.value.get() }))
    }

    /// Closes the gate, waits for those inside, runs `change` and opens it again.
    ///
    /// Works in any context. `change` runs with interrupts disabled.
    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: The lock is initialised.
        let flags = unsafe { bindings::roxe_write_lock_irqsave(self.lock.get()) };
        let _unlock = ScopeGuard::new(|| {
            // SAFETY: We hold the lock for writing, and took it with these flags.
            unsafe { bindings::roxe_write_unlock_irqrestore(self.lock.get(), flags) }
        });
        // SAFETY: No one else has the value while we hold the lock for writing.
        change(unsafe { &mut *self.value.get() })
    }
}
