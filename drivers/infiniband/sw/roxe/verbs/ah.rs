// SPDX-License-Identifier: GPL-2.0

//! Address handles.

use super::pd::Pd;
use crate::{
    device::{
        Device,
        Path,
        Resource,
        Ticket, //
    },
    memory::Domain,
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use roxe_kernel::{
    rdma::{
        self,
        Address,
        UserData, //
    },
    sync::Entry,
};
use roxe_proto::faults::Op;

/// A user's address handle, which WQEs name by its number.
pub(crate) struct Handle {
    pub(crate) domain: Domain,
    pub(crate) path: Path,
}

pub(crate) struct Ah {
    pub(crate) path: Path,
    _entry: Option<Entry<Handle>>,
    _ticket: Option<Ticket>,
}

impl rdma::Ah<Device> for Ah {
    fn create(pd: &Pd, address: Address, user: Option<UserData<'_, Device>>) -> Result<Self> {
        pd.device.check_call(Op::CreateAh)?;
        let (path, domain) = (pd.device.gids.path(&address)?, pd.domain);
        let ticket = pd.ticket(Resource::Ah)?;
        let publish = |user: UserData<'_, Device>| -> Result<_> {
            let handle = Arc::new(Handle { domain, path }, GFP_KERNEL_ACCOUNT)?;
            let entry = pd.device.handles.insert(handle)?;
            // `struct rxe_create_ah_resp`.
            user.respond([entry.number(), 0].as_bytes())?;
            Ok(entry)
        };
        Ok(Self {
            path,
            _entry: user.map(publish).transpose()?,
            _ticket: ticket,
        })
    }
}
