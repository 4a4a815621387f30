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
    uapi::depth::Kind, //
};
use roxe_kernel::rdma::PollBuffer;

pub(crate) struct Cq {
    pub(super) queue: Arc<CompletionQueue>,
    engine: Arc<Engine>,
    offer: CurrentOffer,
    _charge: Option<Charge>,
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
        let shape = engine.limits.shape(Kind::Completion, entries, 0, 0)?;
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
        let shape = self.engine.limits.shape(Kind::Completion, entries, 0, 0)?;
        let (ring, offer) = context::announce_ring(user, shape)?;
        let mut current = self.offer.lock();
        self.queue.replace_ring(ring, entries)?;
        *current = Some(offer);
        Ok(shape.capacity)
    }

    fn poll(&self, buffer: &mut PollBuffer<'_>) {
        self.engine.port.count(Counter::Polls);
        if !self.queue.poll(buffer) {
            self.engine.port.count(Counter::IdlePolls);
        }
    }

    fn arm(&self, solicited_only: bool) -> bool {
        self.queue.arm(solicited_only)
    }
}
