// SPDX-License-Identifier: GPL-2.0

//! On-demand pages that an access needs, and faulting them in.
//!
//! An access that finds a page missing ends its turn. A worker faults the page in and gets the QP
//! another, in which the access comes again. If the fault failed, that one must fail too and not
//! ask again, so the QP keeps a note of it until then.

use super::{
    Backing,
    Checked,
    Mkey, //
};
use crate::prelude::*;
use core::{
    cell::Cell,
    ptr, //
};

/// Pages that an access needs and that are not resident.
pub(crate) struct Missing {
    region: Arc<Mkey>,
    offset: usize,
    len: usize,
    write: bool,
}

impl Missing {
    fn covers(&self, access: &Checked<'_>, write: bool) -> bool {
        ptr::eq(&*self.region, &*access.region)
            && self.write == write
            && self.offset <= access.offset
            && access.offset.saturating_add(access.len) <= self.offset.saturating_add(self.len)
    }

    fn fault(&self) -> Result {
        let pages = self
            .region
            .gate
            .pass(&Bh::disable(), |state| match &state.backing {
                Backing::OnDemand(pages) => Some(pages.clone()),
                _ => None,
            });
        pages
            .flatten()
            .ok_or(EFAULT)?
            .fault(self.offset, self.len, self.write)
    }
}

/// The faults of one QP, one at a time.
#[pin_data]
pub(crate) struct Pager {
    busy: Atomic<bool>,
    /// The last fault, if it failed and no access has failed for it yet.
    #[pin]
    refused: SpinLockBh<Option<Missing>>,
}

impl Pager {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            busy: Atomic::new(false),
            refused <- SpinLockBh::new(new_spinlock!(None, "Pager::refused")),
        })
    }

    /// Claims the pager, unless a fault is under way.
    pub(crate) fn claim(&self) -> bool {
        !self.busy.xchg(true, Full)
    }

    pub(crate) fn release(&self) {
        self.busy.store(false, Release);
    }

    /// Faults pages in, and returns whether that worked. May sleep.
    pub(crate) fn serve(&self, missing: Missing) -> bool {
        let done = missing.fault().is_ok();
        *self.refused.lock(&Bh::disable()) = (!done).then_some(missing);
        done
    }

    pub(crate) fn forget(&self, bh: &Bh) {
        *self.refused.lock(bh) = None;
    }
}

/// What the accesses of one turn have run into.
pub(crate) struct Misses<'a> {
    pager: &'a Pager,
    missing: Cell<Option<Missing>>,
    /// An access has failed for the pager's note.
    refused: Cell<bool>,
}

impl<'a> Misses<'a> {
    pub(crate) fn new(pager: &'a Pager) -> Self {
        Self {
            pager,
            missing: Cell::new(None),
            refused: Cell::new(false),
        }
    }

    /// Returns whether an access has needed a page.
    pub(crate) fn any(&self) -> bool {
        let missing = self.missing.take();
        let any = missing.is_some();
        self.missing.set(missing);
        any
    }

    /// Ends the turn, and returns the pages to fault in.
    #[inline]
    pub(crate) fn finish(&self, bh: &Bh) -> Option<Missing> {
        if self.refused.get() {
            self.pager.forget(bh);
        }
        self.missing.take()
    }
}

impl Checked<'_> {
    /// Notes that the range is not resident, and returns what that means for the access.
    #[cold]
    pub(super) fn not_resident(&self, write: bool) -> AccessError {
        let misses = self.accessor.misses;
        let refused = misses.pager.refused.lock(self.accessor.bh);
        if refused
            .as_ref()
            .is_some_and(|refused| refused.covers(self, write))
        {
            misses.refused.set(true);
            return self.deny(Reason::NotMapped);
        }
        misses.missing.set(Some(Missing {
            region: self.region.into(),
            offset: self.offset,
            len: self.len,
            write,
        }));
        AccessError::Later
    }
}
