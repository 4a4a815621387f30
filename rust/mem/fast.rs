// SPDX-License-Identifier: GPL-2.0

//! The pages that a kernel consumer lends to a fast-registration region.

use super::{
    Range,
    RangeMut, //
};
use crate::{
    bindings,
    sync::{
        new_spinlock_irq,
        SpinLockIrq, //
    },
};
use core::mem;
use kernel::{
    error::to_result,
    prelude::*,
    sync::Arc, //
};

/// The arguments of one `map_mr_sg` call.
///
/// # Invariants
///
/// The pointers are those of the call, which lasts for `'a`.
pub struct ScatterList<'a> {
    pub(crate) mr: *mut bindings::ib_mr,
    pub(crate) first: *mut bindings::scatterlist,
    pub(crate) entries: c_int,
    pub(crate) offset: *mut c_uint,
    /// Takes the number of entries mapped, by which the consumer walks its list.
    pub(crate) mapped: &'a mut Option<c_int>,
}

/// A list of pages with a fixed capacity.
///
/// # Invariants
///
/// `pages`, `shift`, `start` and `len` describe a [`Range`] of what was last mapped.
struct Pages {
    pages: KVVec<usize>,
    limit: usize,
    shift: u32,
    start: usize,
    len: usize,
}

/// `ib_sg_to_pages` passes nothing but the MR to its callback, so it gets one with more behind it.
#[repr(C)]
struct Filling<'a> {
    mr: bindings::ib_mr,
    list: &'a mut Pages,
}

/// # Safety
///
/// `mr` is the first field of a [`Filling`] that is not otherwise in use.
unsafe extern "C" fn add_page(mr: *mut bindings::ib_mr, address: u64) -> c_int {
    // SAFETY: By the safety requirements.
    let list = unsafe { &mut *(*mr.cast::<Filling<'_>>()).list };
    if list.pages.len() < list.limit && list.pages.push_within_capacity(address as usize).is_ok() {
        return 0;
    }
    ENOMEM.to_errno()
}

impl Pages {
    fn new(limit: usize) -> Result<Self> {
        Ok(Self {
            pages: KVVec::with_capacity(limit, GFP_KERNEL)?,
            limit,
            shift: 0,
            start: 0,
            len: 0,
        })
    }

    fn map(&mut self, list: ScatterList<'_>) -> Result {
        // SAFETY: By the invariant of `list` the call that lends us the MR is still running.
        let page_size = unsafe { (*list.mr).page_size };
        self.len = 0;
        self.pages.clear();
        if !page_size.is_power_of_two() || page_size < PageList::MIN_PAGE_SIZE {
            return Err(EINVAL);
        }

        let mut filling = Filling {
            mr: bindings::ib_mr::default(),
            list: self,
        };
        filling.mr.page_size = page_size;
        let mr = (&raw mut filling).cast();
        // SAFETY: The list is valid for the call, the function uses only the page size, the
        // address and the length of the MR, and `add_page` gets what it needs.
        let mapped = unsafe {
            bindings::ib_sg_to_pages(mr, list.first, list.entries, list.offset, Some(add_page))
        };
        to_result(mapped)?;
        let (iova, length) = (filling.mr.iova, filling.mr.length);
        // SAFETY: The MR is valid for the call, during which these fields are the driver's.
        unsafe { ((*list.mr).iova, (*list.mr).length) = (iova, length) };

        // INVARIANT: With virtual DMA the addresses are kernel pointers, and the core has checked
        // that the entries leave no gap.
        self.shift = page_size.trailing_zeros();
        self.start = iova as usize & (page_size as usize - 1);
        let held = (self.pages.len() << self.shift).saturating_sub(self.start);
        self.len = held.min(length as usize);
        *list.mapped = Some(mapped);
        Ok(())
    }
}

/// The pages that a region will have from its next registration on.
#[pin_data]
pub struct StagedPages {
    /// The list, and whether it has been mapped since the last [`PageList::commit`].
    #[pin]
    next: SpinLockIrq<(Pages, bool)>,
}

impl StagedPages {
    /// Replaces the pages with as much of `list` as fits, in any context.
    pub fn map(&self, list: ScatterList<'_>) -> Result {
        let (pages, fresh) = &mut *self.next.lock();
        *fresh = true;
        pages.map(list)
    }
}

/// The pages of a fast-registration region.
///
/// As on an adapter, `map_mr_sg` only stages pages, and executing `REG_MR` puts them to use. So a
/// consumer may map a region whose invalidation is still queued, and the old key never reaches the
/// new pages. It lends them until they are invalidated or deregistered: see "What is trusted" in
/// [`crate::rdma`].
pub struct PageList {
    live: Pages,
    staged: Arc<StagedPages>,
}

impl PageList {
    /// NVMe and iSER use pages of this size, however large the kernel's are.
    pub const MIN_PAGE_SIZE: u32 = 4096;

    /// Creates an empty list for up to `limit` pages. May sleep.
    pub fn new(limit: usize) -> Result<Self> {
        let (live, next) = (Pages::new(limit)?, Pages::new(limit)?);
        let staged = pin_init!(StagedPages {
            next <- new_spinlock_irq!((next, false), "StagedPages::next"),
        });
        let staged = Arc::pin_init(staged, GFP_KERNEL)?;
        Ok(Self { live, staged })
    }

    /// Returns where the next pages are staged.
    pub fn staged(&self) -> Arc<StagedPages> {
        self.staged.clone()
    }

    /// Puts the staged pages to use. If none have been staged since the last time, nothing changes.
    pub fn commit(&mut self) {
        let (pages, fresh) = &mut *self.staged.next.lock();
        if mem::take(fresh) {
            mem::swap(&mut self.live, pages);
        }
    }

    /// Returns `len` bytes from `offset` on, if that much is in use.
    #[inline]
    pub fn range(&self, offset: usize, len: usize) -> Option<RangeMut<'_>> {
        let live = &self.live;
        // SAFETY: By the invariant of `Pages`, and since the consumer lends these bytes for DMA.
        unsafe {
            let all = Range::paged(&live.pages, live.shift, live.start, live.len);
            Some(RangeMut::new(all.slice(offset, len)?))
        }
    }
}
