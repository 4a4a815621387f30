// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use super::context::{
    self,
    CurrentOffer, //
};
use crate::{
    device::{
        Device,
        Resource,
        Ticket, //
    },
    queue::CompletionQueue,
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use roxe_kernel::rdma::{
    self,
    Events,
    PollBuffer,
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

pub(crate) struct Cq {
    pub(super) queue: Arc<CompletionQueue>,
    device: Arc<Device>,
    offer: CurrentOffer,
    _ticket: Option<Ticket>,
}

fn shape(device: &Device, entries: u32) -> Result<Shape> {
    if entries == 0 {
        return Err(EINVAL);
    }
    Shape::new(Kind::Completion, entries, 0, 0).map_err(|over| device.refuse(over))
}

impl rdma::Cq<Device> for Cq {
    fn create(
        device: &Arc<Device>,
        entries: u32,
        events: Arc<Events>,
        user: Option<UserData<'_, Device>>,
    ) -> Result<(Self, u32)> {
        device.check_call(Op::CreateCq)?;
        let shape = shape(device, entries)?;
        let ticket = Ticket::take(device, Resource::Cq, user.is_some())?;
        let (ring, offer) = context::first_ring(user, shape)?;
        let cq = Self {
            queue: CompletionQueue::new(shape, ring, events)?,
            device: device.clone(),
            offer,
            _ticket: ticket,
        };
        Ok((cq, shape.capacity))
    }

    fn resize(&self, entries: u32, user: UserData<'_, Device>) -> Result<u32> {
        self.device.check_call(Op::ResizeCq)?;
        let shape = shape(&self.device, entries)?;
        let (ring, offer) = context::announce_ring(user, shape)?;
        let mut current = self.offer.lock();
        self.queue.replace_ring(ring, entries)?;
        *current = Some(offer);
        Ok(shape.capacity)
    }

    fn poll(&self, buffer: &mut PollBuffer<'_>) {
        let counters = &self.device.counters.port;
        counters.add(Counter::Polls, 1);
        if !self.queue.poll(buffer) {
            counters.add(Counter::IdlePolls, 1);
        }
    }

    fn arm(&self, solicited_only: bool) -> bool {
        self.queue.arm(solicited_only)
    }
}
