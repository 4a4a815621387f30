// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use super::{
    context::{
        self,
        CurrentOffer,
        MapInfo, //
    },
    pd::Pd,
};
use crate::{
    device::{
        Device,
        Resource,
        Ticket, //
    },
    queue::RecvQueue,
};
use kernel::{
    prelude::*,
    sync::Arc,
    uaccess::UserSlice, //
};
use roxe_kernel::rdma::{
    self,
    verbs::SrqAttributes,
    Events,
    RecvList,
    UserData, //
};
use roxe_proto::{
    counter::Counter,
    depth::{
        Kind,
        Shape, //
    },
    faults::Op,
};

pub(crate) struct Srq {
    pub(super) queue: Arc<RecvQueue>,
    device: Arc<Device>,
    offer: CurrentOffer,
    _ticket: Option<Ticket>,
}

fn shape(device: &Device, entries: u32, sges: u32) -> Result<Shape> {
    if entries == 0 {
        return Err(EINVAL);
    }
    Shape::new(Kind::SharedReceive, entries, sges, 0).map_err(|over| device.refuse(over))
}

impl rdma::Srq<Device> for Srq {
    fn create(
        pd: &Pd,
        attributes: SrqAttributes,
        events: Arc<Events>,
        user: Option<UserData<'_, Device>>,
    ) -> Result<Self> {
        pd.device.check_call(Op::CreateSrq)?;
        let shape = shape(&pd.device, attributes.max_wr, attributes.max_sge)?;
        let ticket = pd.ticket(Resource::Srq)?;
        let (ring, offer) = context::first_ring(user, shape)?;
        Ok(Self {
            queue: RecvQueue::new(shape, ring, pd.domain, Some(events))?,
            device: pd.device.clone(),
            offer,
            _ticket: ticket,
        })
    }

    fn query(&self) -> SrqAttributes {
        let shape = self.queue.shape();
        SrqAttributes {
            max_wr: shape.capacity,
            max_sge: shape.sges,
            srq_limit: self.queue.limit(),
        }
    }

    fn modify(
        &self,
        max_wr: Option<u32>,
        limit: Option<u32>,
        user: Option<UserData<'_, Device>>,
    ) -> Result {
        self.device.check_call(Op::ModifySrq)?;
        let mut current = self.offer.lock();
        let old = self.queue.shape();
        let new = max_wr.map_or(Ok(old), |entries| shape(&self.device, entries, old.sges))?;
        let armed = limit.unwrap_or_else(|| self.queue.limit());
        self.device
            .check_limit("the SRQ's max_wr", new.capacity, armed)?;

        if let Some(entries) = max_wr {
            let user = user.ok_or(EOPNOTSUPP)?;
            let (ring, offer) = user.context().new_ring(new)?;
            // The command has no response. Its request says where to put one.
            let address = UserPtr::from_addr(user.request().read::<u64>()? as usize);
            let mut response = UserSlice::new(address, size_of::<MapInfo>()).writer();
            response.write_slice(offer.info().as_bytes())?;
            self.queue.replace_ring(ring, entries)?;
            *current = Some(offer);
        }
        if let Some(limit) = limit {
            self.queue.set_limit(limit);
        }
        Ok(())
    }

    fn post_recv(&self, list: &mut RecvList<'_>) -> Result {
        self.device.counters.port.add(Counter::RecvDoorbells, 1);
        self.queue.post(list)
    }
}
