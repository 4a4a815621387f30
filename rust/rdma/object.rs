// SPDX-License-Identifier: GPL-2.0

//! The driver's data behind each structure that the core allocates.

use core::mem::MaybeUninit;
use kernel::{
    error::from_result,
    prelude::*, //
};

/// The one port of a device.
pub(crate) const PORT: u32 = 1;

/// A core structure `C` with the driver's `T` behind it.
///
/// The core allocates and frees it and runs no `Drop`, so the create callback initialises `data`
/// and the destroy callback drops it. The core changes `core` under locks of its own, so no
/// reference to the whole is ever made.
#[repr(C)]
pub(super) struct Object<C, T> {
    pub(super) core: C,
    data: MaybeUninit<T>,
}

impl<C, T> Object<C, T> {
    /// The size that the core must allocate.
    pub(super) const SIZE: usize = {
        assert!(align_of::<T>() <= align_of::<u64>());
        size_of::<Self>()
    };

    pub(super) fn new(core: C, data: T) -> Self {
        let data = MaybeUninit::new(data);
        Self { core, data }
    }

    pub(super) fn data_ptr(core: *mut C) -> *mut T {
        core.wrapping_byte_add(core::mem::offset_of!(Self, data))
            .cast()
    }

    /// Finishes a create callback with the result of `create`.
    ///
    /// # Safety
    ///
    /// `core` starts a `Self` whose data is not initialised and not in use.
    pub(super) unsafe fn create(core: *mut C, create: impl FnOnce() -> Result<T>) -> c_int {
        // SAFETY: By the safety requirements.
        status(create().map(|data| unsafe { Self::data_ptr(core).write(data) }))
    }

    /// # Safety
    ///
    /// `core` starts a `Self` whose data is initialised, and is not taken during `'a`.
    pub(super) unsafe fn get<'a>(core: *mut C) -> &'a T {
        // SAFETY: By the safety requirements.
        unsafe { &*Self::data_ptr(core) }
    }

    /// # Safety
    ///
    /// `core` starts a `Self` whose data is initialised, not in use, and never used again.
    pub(super) unsafe fn take(core: *mut C) -> T {
        // SAFETY: By the safety requirements.
        unsafe { Self::data_ptr(core).read() }
    }
}

/// Converts the result of a callback.
pub(super) fn status(result: Result) -> c_int {
    from_result(|| result.map(|()| 0))
}
