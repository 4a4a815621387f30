// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use crate::{
    device::{
        Device,
        Resource,
        Ticket, //
    },
    memory::Domain,
};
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
use roxe_kernel::rdma::{
    self,
    UserData, //
};
use roxe_proto::faults::Op;

pub(crate) struct Pd {
    pub(super) device: Arc<Device>,
    pub(super) domain: Domain,
    ticket: Option<Ticket>,
}

impl Pd {
    /// Takes a place within the limit for an object of this domain.
    pub(super) fn ticket(&self, resource: Resource) -> Result<Option<Ticket>> {
        Ticket::take(&self.device, resource, self.ticket.is_some())
    }
}

impl rdma::Pd<Device> for Pd {
    fn create(device: &Arc<Device>, user: Option<UserData<'_, Device>>) -> Result<Self> {
        static NEXT: Atomic<u64> = Atomic::new(0);

        device.check_call(Op::AllocPd)?;
        Ok(Self {
            device: device.clone(),
            domain: Domain(NEXT.fetch_add(1, Relaxed)),
            ticket: Ticket::take(device, Resource::Pd, user.is_some())?,
        })
    }
}
