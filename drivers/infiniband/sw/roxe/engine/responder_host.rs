// SPDX-License-Identifier: GPL-2.0

//! What a responder needs from its QP: the receive queue, memory and the CQ.

use super::{
    inject::ReceiveFault,
    turn::{
        Due,
        Queue,
        Visit, //
    },
};
use crate::{
    memory::{
        Payload,
        Place,
        Scope, //
    },
    queue::Receive,
    stats::log,
};
use roxe_kernel::rdma::{
    verbs as ib,
    Completion, //
};
use roxe_proto::{
    counter::Counter,
    error::Cause,
    memory::{
        Access,
        Denial,
        Fault,
        Span, //
    },
    number::Key,
    responder::{
        self,
        Event,
        Received, //
    },
    run::{
        Atomic,
        Body,
        Notice, //
    },
    wire::{
        Packet,
        GRH_LEN, //
    },
};

pub(super) struct Host<'a> {
    visit: &'a Visit<'a>,
    receive: &'a mut Receive,
    /// The run being received.
    packet: Option<&'a Packet>,
    payload: &'a Payload<'a>,
    /// What a fault rule has made of the run's receive, which the responder may ask for twice.
    fault: Option<ReceiveFault>,
}

impl<'a> Host<'a> {
    pub(super) fn new(visit: &'a Visit<'a>, receive: &'a mut Receive) -> Self {
        Self {
            visit,
            receive,
            packet: None,
            payload: &Payload::NONE,
            fault: None,
        }
    }

    pub(super) fn receiving(self, packet: &'a Packet, payload: &'a Payload<'a>) -> Self {
        let packet = Some(packet);
        Self {
            packet,
            payload,
            ..self
        }
    }

    fn remote(&self) -> Scope<'a> {
        self.visit.scope(self.visit.qp.domain)
    }

    fn scatter(&self, offset: u32, from: (&Payload<'_>, u32), len: u32) -> Result<(), Fault> {
        let scope = self.visit.scope(self.visit.qp.rq.domain);
        scope.scatter((self.receive.sges(), offset), from, len)
    }

    /// Adds where a datagram came from.
    fn add_origin(&self, completion: &mut Completion) {
        let Some((packet, Body::Datagram { source, .. })) = self.packet.map(|p| (p, p.run.body))
        else {
            return;
        };
        completion.flags |= ib::IB_WC_GRH;
        completion.source_qp = source.get();
        completion.ipv4 = packet.envelope.is_ipv4();
        // Connection management finds the GID to answer from by its VLAN.
        let qp = self.visit.qp;
        if !qp.is_user() {
            let own = qp.device.gids.find(packet.envelope.destination, None);
            completion.vlan = own.and_then(|own| own.vlan);
        }
    }
}

impl responder::Host for Host<'_> {
    fn take_receive(&mut self) -> Option<Result<u64, Cause>> {
        if self.visit.qp.device.faults.are_armed() && self.fault.is_none() {
            self.fault = self
                .packet
                .and_then(|p| self.visit.hit_receive(&p.run.body));
        }
        if self.fault == Some(ReceiveFault::Missing) {
            return None;
        }
        if self.visit.qp.rq.take(self.receive)? {
            self.visit.owe(Due::LimitReached);
        }
        self.visit.tally.add(Counter::RecvWrs, 1);
        match self.fault {
            Some(ReceiveFault::Fails(cause)) => Some(Err(cause)),
            _ => Some(self.receive.capacity()),
        }
    }

    fn place(&mut self, offset: u32, from: u32, len: u32) -> Result<(), Fault> {
        self.scatter(offset, (self.payload, from), len)
    }

    fn place_grh(&mut self) -> Result<(), Fault> {
        let grh = self.packet.map_or([0; GRH_LEN], Packet::grh);
        self.scatter(0, (&Payload::Bytes(&grh), 0), GRH_LEN as u32)
    }

    fn complete(&mut self, result: Result<Received, Cause>) {
        let mut completion = Completion {
            wr_id: self.receive.wr_id,
            opcode: ib::IB_WC_RECV,
            ..Default::default()
        };
        let received = match result {
            Ok(received) => received,
            Err(cause) => {
                // Whoever sees the CQE must find the QP in its new state.
                self.visit.fail();
                return self
                    .visit
                    .complete_in_error(Queue::Receive, completion, "RECV", cause);
            }
        };
        completion.byte_len = received.len;
        if received.write {
            completion.opcode = ib::IB_WC_RECV_RDMA_WITH_IMM;
        }
        (completion.flags, completion.extra) = match received.notice {
            Notice::None => (0, [0; 4]),
            Notice::Immediate(data) => (ib::IB_WC_WITH_IMM, data),
            Notice::Invalidate(key) => (ib::IB_WC_WITH_INVALIDATE, key.0.to_ne_bytes()),
        };
        self.add_origin(&mut completion);
        self.visit.tally.add(Counter::Receives, 1);
        self.visit
            .complete(Queue::Receive, completion, received.solicited);
    }

    fn check(&mut self, span: Span, need: Access) -> Result<(), Denial> {
        self.remote().check(Place::Remote(span), need)
    }

    #[inline(always)]
    fn write(&mut self, target: Span, from: u32) -> Result<(), Fault> {
        self.remote().store(target, self.payload, from)
    }

    fn atomic(&mut self, target: Span, atomic: Atomic) -> Result<u64, Fault> {
        self.remote().atomic(target, atomic)
    }

    fn flush(&mut self, target: Span, whole: bool, need: Access) -> Result<(), Denial> {
        self.remote().flush(target, whole, need)
    }

    fn invalidate(&mut self, key: Key) -> Result<(), Denial> {
        self.remote().invalidate(key, false)
    }

    fn raise(&mut self, event: Event) {
        self.visit.fail();
        log::refused_request(self.visit.qp, event);
        self.visit.owe(match event {
            Event::InvalidRequest => Due::InvalidRequest,
            Event::Access(_) => Due::AccessError,
        });
    }

    #[inline(always)]
    fn count(&mut self, counter: Counter, amount: u32) {
        self.visit.tally.add(counter, amount);
    }
}
