// SPDX-License-Identifier: GPL-2.0

//! The limits of a device, and how much of them is in use.
//!
//! Kernel consumers' objects do not count, so users can really create all that is advertised.

use crate::{
    prelude::*,
    uapi::depth::{
        Kind,
        OverLimit,
        Shape, //
    },
};

/// The READs and atomics that a QP may have outstanding, in each direction.
pub(crate) const MAX_READS: u32 = 128;
/// The pages of a fast-registration region.
pub(crate) const MAX_FAST_PAGES: u32 = 512;
/// The multicast groups of a device, and the QPs of each.
pub(crate) const MAX_GROUPS: u32 = 1024;
pub(crate) const MAX_MEMBERS: u32 = 64;

/// A kind of object.
#[derive(Clone, Copy)]
pub(crate) enum Resource {
    Pd,
    Mr,
    Mw,
    Ah,
    Cq,
    Srq,
    /// A packet that waits for an on-demand page, which no cgroup is charged for.
    Backlog,
    /// A prefetch that a worker makes while its caller runs on.
    Prefetch,
    Qp,
}

impl Resource {
    const fn describe(self) -> (&'static str, u32) {
        match self {
            Self::Pd => ("max_pd", 1 << 16),
            Self::Mr => ("max_mr", 1 << 18),
            Self::Mw => ("max_mw", 1 << 16),
            Self::Ah => ("max_ah", 1 << 16),
            Self::Cq => ("max_cq", 1 << 16),
            Self::Srq => ("max_srq", 1 << 14),
            Self::Backlog => ("packets that wait for a page", 1 << 13),
            Self::Prefetch => ("prefetches in the background", 16),
            Self::Qp => ("max_qp", 1 << 16),
        }
    }

    pub(crate) const fn limit(self) -> u32 {
        self.describe().1
    }
}

pub(crate) struct Limits {
    link: Arc<Link>,
    used: [Atomic<u32>; Resource::Qp as usize + 1],
}

impl Limits {
    pub(crate) fn new(link: Arc<Link>) -> Result<Arc<Self>> {
        let used = core::array::from_fn(|_| Atomic::new(0));
        Ok(Arc::new(Self { link, used }, GFP_KERNEL)?)
    }

    /// Returns the error for a request beyond a limit, and tells dynamic debug which.
    fn refuse(&self, over: OverLimit) -> Error {
        self.link.debug(format_args!("refused: {over}"));
        EINVAL
    }

    /// Refuses `asked` if it is above the limit called `name`.
    pub(crate) fn check(&self, name: &'static str, limit: u32, asked: u32) -> Result {
        OverLimit::check(name, limit, asked).map_err(|over| self.refuse(over))
    }

    /// Returns the smallest ring for so many entries, SGEs and inline bytes, which grants no more
    /// if it is `exact`. Only a QP's own queues may be empty.
    pub(crate) fn shape(&self, kind: Kind, asked: [u32; 3], exact: bool) -> Result<Shape> {
        let [entries, sges, inline] = asked;
        if entries == 0 && matches!(kind, Kind::Completion | Kind::SharedReceive) {
            return Err(EINVAL);
        }
        let new = if exact { Shape::exact } else { Shape::new };
        new(kind, entries, sges, inline).map_err(|over| self.refuse(over))
    }

    /// Counts an object if it is a user's, or fails with `EINVAL`.
    pub(crate) fn charge(
        self: &Arc<Self>,
        resource: Resource,
        user: bool,
    ) -> Result<Option<Charge>> {
        let Some(used) = self.used.get(resource as usize).filter(|_| user) else {
            return Ok(None);
        };
        let count = used.fetch_add(1, Relaxed).saturating_add(1);
        let charge = Charge(self.clone(), resource);
        let (name, limit) = resource.describe();
        self.check(name, limit, count).map(|()| Some(charge))
    }
}

/// One object's place within a limit.
pub(crate) struct Charge(Arc<Limits>, Resource);

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some(used) = self.0.used.get(self.1 as usize) {
            used.fetch_sub(1, Relaxed);
        }
    }
}
