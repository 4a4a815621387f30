// SPDX-License-Identifier: GPL-2.0

//! Kernel memory that userspace maps and may overwrite at any time.

use super::Range;
use crate::bindings::{
    self,
    ROXE_GFP_NORETRY, //
};
use core::ptr::NonNull;
use kernel::{
    error::to_result,
    mm::virt::{
        flags,
        VmaNew, //
    },
    page::PAGE_SIZE,
    prelude::*,
    sync::atomic::Atomic,
};

/// Zeroed pages that are charged to the caller's cgroup. Mappings outlive the buffer.
///
/// It may be dropped in softirq context, but not with interrupts disabled.
///
/// # Invariants
///
/// The value owns the `len` bytes at `base`, which are whole pages. They are contiguous pages from
/// `alloc_pages_exact`, or, with `virtual_only`, a vmalloc allocation that has one private page
/// before them. In softirq context `vfree` links the allocation into a list through its first
/// bytes, so userspace must never see those.
pub struct SharedBuffer {
    base: NonNull<u8>,
    len: usize,
    virtual_only: bool,
}

// SAFETY: The allocation may be freed from any thread.
unsafe impl Send for SharedBuffer {}

// SAFETY: All accesses are volatile or atomic, and expect others to race with them.
unsafe impl Sync for SharedBuffer {}

impl SharedBuffer {
    /// Allocates at least `len` bytes. May sleep.
    pub fn new(len: usize) -> Result<Self> {
        let len = len
            .max(1)
            .checked_next_multiple_of(PAGE_SIZE)
            .ok_or(ENOMEM)?;
        let gfp = kernel::bindings::GFP_KERNEL_ACCOUNT
            | kernel::bindings::__GFP_ZERO
            | kernel::bindings::__GFP_NOWARN;
        // Contiguous pages are not worth much effort, since vmalloc will do.
        let pages = (len <= PAGE_SIZE << bindings::ROXE_MAX_PAGE_ORDER)
            // SAFETY: The size is not 0, and within what the page allocator serves.
            .then(|| unsafe { bindings::roxe_alloc_pages_exact(len, gfp | ROXE_GFP_NORETRY) })
            .and_then(NonNull::new);
        let base = match pages {
            Some(pages) => pages.cast(),
            None => {
                let size = len.checked_add(PAGE_SIZE).ok_or(ENOMEM)?;
                // SAFETY: The size is not 0, and vmalloc refuses one that is too large.
                let start = NonNull::new(unsafe { bindings::roxe_vmalloc(size, gfp) });
                // SAFETY: The allocation is longer than a page.
                unsafe { start.ok_or(ENOMEM)?.cast::<u8>().add(PAGE_SIZE) }
            }
        };
        Ok(Self {
            base,
            len,
            virtual_only: pages.is_none(),
        })
    }

    /// Returns the size in bytes, a multiple of the page size.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Returns a pointer to `count` values at `offset`, if they are aligned and in bounds.
    #[inline]
    fn at<T>(&self, offset: usize, count: usize) -> Option<*mut T> {
        let end = offset.checked_add(count.checked_mul(size_of::<T>())?)?;
        (end <= self.len && offset % align_of::<T>() == 0)
            .then(|| self.base.as_ptr().wrapping_add(offset).cast())
    }

    /// Returns the 32-bit number at `offset`.
    #[inline]
    pub fn index(&self, offset: usize) -> Option<&Atomic<u32>> {
        // SAFETY: The pointer is aligned and lives as long as `self`. The kernel's memory model
        // lets our other accesses, which are volatile, race with an atomic.
        Some(unsafe { Atomic::from_ptr(self.at(offset, 1)?) })
    }

    /// Copies out `N` bytes, reading each exactly once. `offset` and `N` are multiples of eight.
    #[inline]
    pub fn read<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        let words = self.at::<u64>(offset, N / 8)?;
        let mut bytes = [0; N];
        for (index, chunk) in bytes.chunks_exact_mut(8).enumerate() {
            // SAFETY: `at` has checked the alignment and the bounds of all the words.
            chunk.copy_from_slice(&unsafe { words.add(index).read_volatile() }.to_ne_bytes());
        }
        Some(bytes)
    }

    /// Copies in `words` at `offset`, a multiple of eight.
    #[inline]
    pub fn write(&self, offset: usize, words: &[u64]) -> Option<()> {
        let target = self.at::<u64>(offset, words.len())?;
        for (index, word) in words.iter().enumerate() {
            // SAFETY: `at` has checked the alignment and the bounds of all the words.
            unsafe { target.add(index).write_volatile(*word) };
        }
        Some(())
    }

    /// Returns `len` bytes from `offset` on.
    #[inline]
    pub fn range(&self, offset: usize, len: usize) -> Option<Range<'_>> {
        // SAFETY: `at` has checked the bounds, and by the invariant `self` owns the bytes.
        Some(unsafe { Range::linear(self.at(offset, len)?, len) })
    }

    /// Copies `source` to `offset`.
    pub fn copy_from(&self, offset: usize, source: Range<'_>) -> Option<()> {
        // SAFETY: `at` has checked that the buffer has room for all of `source`.
        unsafe { source.copy_to_raw(self.at(offset, source.len())?) };
        Some(())
    }

    /// Maps the buffer from its start into a shared VMA that is no larger. May sleep.
    pub fn map(&self, vma: &VmaNew) -> Result {
        let len = vma.end().wrapping_sub(vma.start());
        if len > self.len || vma.flags() & flags::SHARED == 0 {
            return Err(EINVAL);
        }
        vma.set_dontexpand();
        vma.set_dontdump();
        vma.set_mixedmap();
        for offset in (0..len).step_by(PAGE_SIZE) {
            // SAFETY: The VMA is being set up and the address lies within it. The page is ours,
            // and the mapping takes its own reference.
            to_result(unsafe {
                let address = self.base.as_ptr().add(offset).cast();
                let page = match self.virtual_only {
                    true => bindings::vmalloc_to_page(address),
                    false => bindings::roxe_virt_to_page(address),
                };
                let place = vma.start().wrapping_add(offset);
                bindings::vm_insert_page(vma.as_ptr().cast(), place, page)
            })?;
        }
        Ok(())
    }
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        // SAFETY: We own the allocation, which is of the kind and extent that the invariant gives.
        unsafe {
            match self.virtual_only {
                true => bindings::vfree(self.base.as_ptr().sub(PAGE_SIZE).cast()),
                false => bindings::free_pages_exact(self.base.as_ptr().cast(), self.len),
            }
        }
    }
}
