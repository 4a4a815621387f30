// SPDX-License-Identifier: GPL-2.0

//! The pages that a kernel consumer lends to a fast-registration region.

use super::{
    Range,
    RangeMut, //
};
use crate::bindings;
use core::marker::PhantomData;
use kernel::{
    page::PAGE_SIZE,
    prelude::*, //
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
    pub(crate) _call: PhantomData<&'a mut ()>,
}

/// A list of pages with a fixed capacity, which can be filled in any context.
///
/// The consumer lends the pages from `map_mr_sg` until the region is invalidated or deregistered,
/// as it would to a device. See "What is trusted" in [`crate::rdma`].
///
/// # Invariants
///
/// `pages`, `shift`, `start` and `len` describe a [`Range`] of what was last mapped.
pub struct PageList {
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
    list: &'a mut PageList,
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

impl PageList {
    /// Creates an empty list for up to `limit` pages. May sleep.
    pub fn new(limit: usize) -> Result<Self> {
        Ok(Self {
            pages: KVVec::with_capacity(limit, GFP_KERNEL)?,
            limit,
            shift: 0,
            start: 0,
            len: 0,
        })
    }

    /// Replaces the pages with as much of `list` as fits, and returns how many entries that is.
    pub fn map(&mut self, list: ScatterList<'_>) -> Result<u32> {
        // SAFETY: The MR is valid for the call.
        let page_size = unsafe { (*list.mr).page_size };
        self.len = 0;
        self.pages.clear();
        if !page_size.is_power_of_two() || (page_size as usize) < PAGE_SIZE {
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
        let mapped = u32::try_from(mapped).map_err(|_| Error::from_errno(mapped))?;
        let (iova, length) = (filling.mr.iova, filling.mr.length);
        // SAFETY: The MR is valid for the call, during which these fields are the driver's.
        unsafe { ((*list.mr).iova, (*list.mr).length) = (iova, length) };

        // INVARIANT: With virtual DMA the addresses are kernel pointers, and the core has checked
        // that the entries leave no gap.
        self.shift = page_size.trailing_zeros();
        self.start = iova as usize & (page_size as usize - 1);
        let held = (self.pages.len() << self.shift).saturating_sub(self.start);
        self.len = held.min(length as usize);
        Ok(mapped)
    }

    /// Returns `len` bytes from `offset` on, if that much is mapped.
    #[inline]
    pub fn range(&self, offset: usize, len: usize) -> Option<RangeMut<'_>> {
        // SAFETY: By the invariant, and since the consumer lends these bytes for DMA.
        unsafe {
            let all = Range::paged(&self.pages, self.shift, self.start, self.len);
            Some(RangeMut::new(all.slice(offset, len)?))
        }
    }
}
