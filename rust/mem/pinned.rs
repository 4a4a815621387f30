// SPDX-License-Identifier: GPL-2.0

//! User memory that is pinned for as long as it is registered.

use super::{
    Media,
    Range,
    RangeMut, //
};
use crate::{
    bindings,
    compat::ib_core,
    rdma::Link, //
};
use kernel::{
    page::{
        PAGE_SHIFT,
        PAGE_SIZE, //
    },
    prelude::*,
    sync::Arc,
};

/// Pinned pages of the current process. Dropping them may sleep.
///
/// # Invariants
///
/// - The value owns `umem`, which belongs to the device of `_link`.
/// - Once constructed, `pages` has the address of every page that `umem` pins, in order. The
///   memory is their `len` bytes from `start` on, pinned for writing if `writable`.
pub struct Pinned {
    /// What the pages are made of.
    pub media: Media,
    umem: *mut bindings::ib_umem,
    pages: KVVec<usize>,
    start: usize,
    len: usize,
    writable: bool,
    _link: Arc<Link>,
}

// SAFETY: A umem may be released from any task.
unsafe impl Send for Pinned {}

// SAFETY: Shared access only makes ranges.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// Pins `len` bytes at `addr`, and charges them to `RLIMIT_MEMLOCK`. May sleep.
    pub fn new(link: &Arc<Link>, addr: usize, len: usize, writable: bool) -> Result<Self> {
        super::require_mm()?;
        let access = match writable {
            true => bindings::IB_ACCESS_LOCAL_WRITE as c_int,
            false => 0,
        };
        // SAFETY: `link` holds the device, and `require_mm` has found an mm.
        let umem = unsafe { ib_core::umem_get(link.as_raw(), addr, len, access) }?;
        let mut this = Self {
            media: Media::new(),
            umem,
            pages: KVVec::new(),
            start: addr % PAGE_SIZE,
            len,
            writable,
            _link: link.clone(),
        };

        let count = this
            .start
            .checked_add(len)
            .ok_or(EINVAL)?
            .div_ceil(PAGE_SIZE);
        this.pages = KVVec::with_capacity(count, GFP_KERNEL_ACCOUNT | __GFP_NOWARN)?;
        // SAFETY: We own the umem, whose table has `orig_nents` entries of whole pages. Without
        // highmem, which `INFINIBAND_VIRT_DMA` rules out, they are all mapped.
        unsafe {
            let table = (*umem).sgt_append.sgt;
            let mut entry = table.sgl;
            for _ in 0..table.orig_nents {
                let first = bindings::roxe_sg_virt(entry) as usize;
                let page = bindings::roxe_virt_to_page(first as *const c_void);
                this.media.add(page, (*entry).length as usize);
                for page in (first..first + (*entry).length as usize).step_by(PAGE_SIZE) {
                    this.pages.push_within_capacity(page)?;
                }
                entry = bindings::roxe_sg_next(entry);
            }
        }
        match this.pages.len() == count {
            true => Ok(this),
            false => Err(EFAULT),
        }
    }

    /// Returns the address of each page in the direct map.
    pub(super) fn pages(&self) -> &[usize] {
        &self.pages
    }

    /// Returns where the memory starts in its first page.
    pub(super) fn start(&self) -> usize {
        self.start
    }

    /// Returns `len` bytes from `offset` on, if the memory has them.
    #[inline]
    pub fn range(&self, offset: usize, len: usize) -> Option<Range<'_>> {
        // SAFETY: By the invariant the pages stay pinned while `self` is borrowed.
        unsafe { Range::paged(&self.pages, PAGE_SHIFT as u32, self.start, self.len) }
            .slice(offset, len)
    }

    /// The same for writing, if the memory was pinned for that.
    #[inline]
    pub fn range_mut(&self, offset: usize, len: usize) -> Option<RangeMut<'_>> {
        let range = self.range(offset, len).filter(|_| self.writable)?;
        // SAFETY: By the invariant `writable` pages are pinned for writing, and are a user's.
        Some(unsafe { RangeMut::new(range) })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: By the invariant we own the umem and hold its device. Ranges borrow `self`.
        unsafe { bindings::ib_umem_release(self.umem) };
    }
}
