// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use super::{
    context::{
        self,
        CurrentOffer, //
    },
    Device, //
};
use crate::{
    engine::Engine,
    limits::{
        Charge,
        Resource, //
    },
    prelude::*,
    queue::CompletionQueue,
    uapi::depth::{
        Kind,
        Shape, //
    },
};
use roxe_kernel::rdma::{
    Events,
    PollBuffer,
    UserData, //
};
use roxe_proto::faults::Op;

pub(crate) struct Cq {
    pub(super) queue: Arc<CompletionQueue>,
    engine: Arc<Engine>,
    offer: CurrentOffer,
    _charge: Option<Charge>,
}

fn shape(engine: &Engine, entries: u32) -> Result<Shape> {
    if entries == 0 {
        return Err(EINVAL);
    }
    Shape::new(Kind::Completion, entries, 0, 0).map_err(|over| engine.limits.refuse(over))
}

impl<D: Device> rdma::Cq<D> for Cq {
    fn create(
        device: &Arc<D>,
        entries: u32,
        events: Arc<Events>,
        user: Option<UserData<'_, D>>,
    ) -> Result<(Self, u32)> {
        let engine = device.engine();
        engine.rules.check_call(Op::CreateCq)?;
        let shape = shape(engine, entries)?;
        let charge = engine.limits.charge(Resource::Cq, user.is_some())?;
        let (ring, offer) = context::first_ring(user, shape)?;
        let cq = Self {
            queue: CompletionQueue::new(shape, ring, events)?,
            engine: engine.clone(),
            offer,
            _charge: charge,
        };
        Ok((cq, shape.capacity))
    }

    fn resize(&self, entries: u32, user: UserData<'_, D>) -> Result<u32> {
        self.engine.rules.check_call(Op::ResizeCq)?;
        let shape = shape(&self.engine, entries)?;
        let (ring, offer) = context::announce_ring(user, shape)?;
        let mut current = self.offer.lock();
        self.queue.replace_ring(ring, entries)?;
        *current = Some(offer);
        Ok(shape.capacity)
    }

    fn poll(&self, buffer: &mut PollBuffer<'_>) {
        let counters = &self.engine.port.counters.port;
        counters.add(Counter::Polls, 1);
        if !self.queue.poll(buffer) {
            counters.add(Counter::IdlePolls, 1);
        }
    }

    fn arm(&self, solicited_only: bool) -> bool {
        self.queue.arm(solicited_only)
    }
}
