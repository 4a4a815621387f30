// SPDX-License-Identifier: GPL-2.0

//! Telling persistent memory from volatile.

use crate::{
    bindings,
    sync::peek, //
};
use kernel::{
    prelude::*,
    sync::atomic::{
        Atomic,
        Relaxed, //
    },
};

/// The kinds of memory that a region's pages have been of so far.
pub struct Media {
    persistent: Atomic<bool>,
    volatile: Atomic<bool>,
}

impl Media {
    /// Whether this kernel can write the CPU's caches back. If not, all memory counts as volatile.
    pub const CAN_PERSIST: bool = cfg!(CONFIG_ARCH_HAS_PMEM_API);

    pub(super) fn new() -> Self {
        Self {
            persistent: Atomic::new(false),
            volatile: Atomic::new(false),
        }
    }

    /// Takes note of the `len` bytes that start with `page`, before anyone can access them.
    ///
    /// # Safety
    ///
    /// The caller holds `page`, and runs in a task.
    pub(super) unsafe fn add(&self, page: *mut bindings::page, len: usize) {
        // An NVDIMM, or what the firmware or `memmap=` declares to be like one.
        let kinds = [
            bindings::IORES_DESC_PERSISTENT_MEMORY,
            bindings::IORES_DESC_PERSISTENT_MEMORY_LEGACY,
        ];
        let persistent = Self::CAN_PERSIST
            // SAFETY: By the safety requirements. The resource tree's lock is for tasks only.
            && unsafe {
                let (start, memory) = (bindings::roxe_page_to_phys(page), bindings::IORESOURCE_MEM);
                bindings::roxe_is_zone_device_page(page)
                    && kinds.into_iter().any(|kind| {
                        bindings::region_intersects(start, len, memory as c_ulong, kind as c_ulong)
                            == bindings::REGION_INTERSECTS as c_int
                    })
            };
        match persistent {
            true => self.persistent.store(true, Relaxed),
            false => self.volatile.store(true, Relaxed),
        }
    }

    /// Returns whether a page has been persistent.
    #[inline]
    pub fn any_persistent(&self) -> bool {
        peek(&self.persistent)
    }

    /// Returns whether a page has been volatile.
    pub fn any_volatile(&self) -> bool {
        peek(&self.volatile)
    }
}
