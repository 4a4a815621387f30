// SPDX-License-Identifier: GPL-2.0

//! The limits on how many objects users may have on a device.
//!
//! Kernel consumers do not count, so users can really create all that is advertised.

use super::Device;
use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        Arc, //
    },
};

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
    Parked,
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
            Self::Parked => ("packets that wait for a page", 1 << 13),
            Self::Qp => ("max_qp", 1 << 16),
        }
    }

    pub(super) const fn limit(self) -> u32 {
        self.describe().1
    }
}

/// How many objects of each kind exist.
pub(crate) struct Quotas([Atomic<u32>; Resource::Qp as usize + 1]);

impl Default for Quotas {
    fn default() -> Self {
        Self(core::array::from_fn(|_| Atomic::new(0)))
    }
}

/// One object's place within a limit.
pub(crate) struct Ticket {
    device: Arc<Device>,
    resource: Resource,
}

impl Ticket {
    /// Takes a place if the object is a user's, or fails with `EINVAL`.
    pub(crate) fn take(
        device: &Arc<Device>,
        resource: Resource,
        user: bool,
    ) -> Result<Option<Self>> {
        let Some(used) = device.quotas.0.get(resource as usize).filter(|_| user) else {
            return Ok(None);
        };
        let count = used.fetch_add(1, Relaxed).saturating_add(1);
        let ticket = Self {
            device: device.clone(),
            resource,
        };
        let (name, limit) = resource.describe();
        device.check_limit(name, limit, count)?;
        Ok(Some(ticket))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(used) = self.device.quotas.0.get(self.resource as usize) {
            used.fetch_sub(1, Relaxed);
        }
    }
}
