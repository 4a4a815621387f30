// SPDX-License-Identifier: GPL-2.0

//! On-demand pages that an access needs, and faulting them in.

use super::{
    Backing,
    Checked,
    Keyed, //
};
use kernel::sync::{
    atomic::{
        Acquire,
        Atomic,
        Relaxed,
        Release, //
    },
    Arc,
};
use roxe_kernel::{
    sync::Bh,
    system, //
};
use roxe_proto::memory::{
    Fault,
    Reason, //
};

/// The last range of a region that could not be faulted in.
///
/// The access that asked for it comes again, and must then fail, not ask again. The process may
/// map something there later, and no notifier tells of that, so the note expires. Two faults may
/// mix their fields, which costs at most one more fault.
pub(super) struct Refused {
    start: Atomic<usize>,
    end: Atomic<usize>,
    until: Atomic<u64>,
}

impl Default for Refused {
    fn default() -> Self {
        Self {
            start: Atomic::new(0),
            end: Atomic::new(0),
            until: Atomic::new(0),
        }
    }
}

impl Refused {
    const LIFETIME_NS: u64 = 100_000_000;

    fn note(&self, offset: usize, len: usize) {
        self.start.store(offset, Relaxed);
        self.end.store(offset.saturating_add(len), Relaxed);
        let until = system::now().saturating_add(Self::LIFETIME_NS);
        self.until.store(until, Release);
    }

    fn covers(&self, offset: usize, len: usize) -> bool {
        system::now() < self.until.load(Acquire)
            && self.start.load(Relaxed) <= offset
            && offset.saturating_add(len) <= self.end.load(Relaxed)
    }
}

/// Pages that an access needs and that are not resident.
pub(crate) struct Missing {
    region: Arc<Keyed>,
    offset: usize,
    len: usize,
    write: bool,
}

impl Checked<'_> {
    /// Notes that the range is not resident, and returns what that means for the access.
    pub(super) fn not_resident(&self, write: bool) -> Fault {
        if self.region.refused.covers(self.offset, self.len) {
            return self.deny(Reason::NotMapped);
        }
        self.scope.missing.set(Some(Missing {
            region: self.region.into(),
            offset: self.offset,
            len: self.len,
            write,
        }));
        Fault::Later
    }
}

impl Missing {
    /// Faults the pages in, and returns whether that worked. May sleep.
    pub(crate) fn fault(&self) -> bool {
        let pages = self
            .region
            .gate
            .pass(&Bh::disable(), |state| match &state.backing {
                Backing::OnDemand(pages) => Some(pages.clone()),
                _ => None,
            });
        let fault =
            |pages: Arc<_>| super::OnDemand::fault(&pages, self.offset, self.len, self.write);
        let done = pages.flatten().is_some_and(|pages| fault(pages).is_ok());
        if !done {
            self.region.refused.note(self.offset, self.len);
        }
        done
    }
}
