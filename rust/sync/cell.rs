// SPDX-License-Identifier: GPL-2.0

//! A pointer that readers follow under RCU.

use super::ReadSection;
use crate::bindings;
use core::{
    marker::PhantomData,
    ptr, //
};
use kernel::sync::{
    atomic::{
        Acquire,
        Atomic,
        Full, //
    },
    Arc,
};

/// An optional [`Arc`] that can be read without a lock or a reference count.
///
/// # Invariants
///
/// `value` is null or comes from [`Arc::into_raw`], and the cell owns that reference. A replaced
/// reference is given up only after a grace period.
pub struct RcuCell<T> {
    value: Atomic<*mut T>,
    _owns: PhantomData<Option<Arc<T>>>,
}

// SAFETY: The cell acts as an `Arc<T>`, which is `Send` under the same bounds.
unsafe impl<T: Send + Sync> Send for RcuCell<T> {}

// SAFETY: Shared access reads `T` or moves an `Arc<T>` out, which these bounds allow.
unsafe impl<T: Send + Sync> Sync for RcuCell<T> {}

impl<T> RcuCell<T> {
    fn into_raw(value: Option<Arc<T>>) -> *mut T {
        value.map_or(ptr::null_mut(), |value| Arc::into_raw(value).cast_mut())
    }

    /// Creates a cell.
    pub fn new(value: Option<Arc<T>>) -> Self {
        Self {
            value: Atomic::new(Self::into_raw(value)),
            _owns: PhantomData,
        }
    }

    /// Returns the value for as long as the read-side section lasts.
    #[inline]
    pub fn get<'a>(&'a self, _section: &'a impl ReadSection) -> Option<&'a T> {
        // SAFETY: By the invariant the reference that the pointer stands for outlives both the
        // borrow of the cell and the read-side section.
        unsafe { self.value.load(Acquire).as_ref() }
    }

    /// Returns null, or a pointer that is valid until the value is replaced.
    pub(crate) fn as_ptr(&self) -> *const T {
        self.value.load(Acquire)
    }

    /// Stores `value`, and returns the old one once no reader has it. May sleep.
    pub fn replace(&self, value: Option<Arc<T>>) -> Option<Arc<T>> {
        let old = self.value.xchg(Self::into_raw(value), Full);
        if old.is_null() {
            return None;
        }
        // SAFETY: Waiting for a grace period needs only a context that may sleep.
        unsafe { bindings::synchronize_rcu_expedited() };
        // SAFETY: The exchange made us the owner of the cell's reference.
        Some(unsafe { Arc::from_raw(old) })
    }
}

impl<T> Drop for RcuCell<T> {
    fn drop(&mut self) {
        let value = *self.value.get_mut();
        if !value.is_null() {
            // SAFETY: The cell owns the reference, and readers would borrow the cell.
            drop(unsafe { Arc::from_raw(value) });
        }
    }
}
