// SPDX-License-Identifier: GPL-2.0

//! What a requester needs from its QP: the send queue, memory and the CQ.

use super::{
    inject::Plan,
    turn::{
        Queue,
        Visit, //
    },
};
use crate::{
    memory::Payload,
    queue::{
        Fetched,
        Fetcher, //
    },
};
use roxe_kernel::rdma::Completion;
use roxe_proto::{
    counter::Counter,
    error::Cause,
    memory::{
        Denial,
        Fault, //
    },
    request::{
        KeyChange,
        Request,
        Sender, //
    },
    requester,
    run::Atomic,
    time::Time, //
};

/// The part of a QP's sending side that its requester works on.
pub(super) struct Requests {
    pub(super) fetched: Fetched,
    pub(super) qkey: u32,
    /// The newest request, if a fault rule has hit it. The requester does not see it meanwhile.
    pub(super) plan: Option<Plan>,
    /// Whether the newest request asks for a completion.
    pub(super) signaled: bool,
}

pub(super) struct Host<'a> {
    visit: &'a Visit<'a>,
    requests: &'a mut Requests,
    /// The payload of the response being received.
    payload: &'a Payload<'a>,
}

impl Requests {
    pub(super) fn host<'a>(&'a mut self, visit: &'a Visit<'a>) -> Host<'a> {
        self.host_for(visit, &Payload::NONE)
    }

    pub(super) fn host_for<'a>(
        &'a mut self,
        visit: &'a Visit<'a>,
        payload: &'a Payload<'a>,
    ) -> Host<'a> {
        Host {
            visit,
            requests: self,
            payload,
        }
    }
}

impl Host<'_> {
    fn fetch(&mut self, index: u32) -> Option<Request> {
        let qp = self.visit.qp;
        if !self.requests.fetched.can_fetch(&qp.sq) {
            return None;
        }
        let fetcher = Fetcher {
            device: &qp.device,
            scope: self.visit.scope(qp.domain),
            sender: Sender {
                service: qp.service,
                number: qp.number,
                qkey: self.requests.qkey,
                port_mtu: qp.device.mtu(),
            },
        };
        let wqe = self.requests.fetched.fetch(&qp.sq, &fetcher)?;
        self.visit.tally.add(Counter::SendWrs, 1);
        self.requests.signaled = wqe.signaled || qp.signal_all;
        if qp.device.faults.are_armed() {
            self.requests.plan = self.visit.plan(index, &wqe.request);
        }
        self.requests.plan.is_none().then_some(wqe.request)
    }

    fn scatter(
        &self,
        index: u32,
        offset: u32,
        from: (&Payload<'_>, u32),
        len: u32,
    ) -> Result<(), Fault> {
        let buffer = (self.requests.fetched.sges(index), offset);
        self.visit
            .scope(self.visit.qp.domain)
            .scatter(buffer, from, len)
    }
}

impl requester::Host for Host<'_> {
    #[inline]
    fn request(&mut self, index: u32) -> Option<Request> {
        match self.requests.fetched.get(index) {
            Some(_) if self.requests.plan.is_some_and(|plan| plan.index == index) => None,
            Some(wqe) => Some(wqe.request),
            None => self.fetch(index),
        }
    }

    fn change_key(&mut self, change: KeyChange) -> Result<(), Denial> {
        self.visit.scope(self.visit.qp.domain).change_key(change)
    }

    fn place(&mut self, index: u32, offset: u32, from: u32, len: u32) -> Result<(), Fault> {
        self.scatter(index, offset, (self.payload, from), len)
    }

    fn place_value(&mut self, index: u32, value: u64) -> Result<(), Fault> {
        self.scatter(
            index,
            0,
            (&Payload::Bytes(&value.to_ne_bytes()), 0),
            Atomic::LEN,
        )
    }

    fn complete(&mut self, _index: u32, result: Result<(), Cause>) {
        let (visit, qp) = (self.visit, self.visit.qp);
        // The slot is freed first, or a repost that follows the CQE at once could find it taken.
        let Some(wqe) = self.requests.fetched.complete(&qp.sq) else {
            return;
        };
        let (name, opcode) = wqe.opcode.describe();
        let completion = Completion {
            wr_id: wqe.wr_id,
            opcode,
            ..Default::default()
        };
        if let Err(cause) = result {
            // Whoever sees the CQE must find the QP in its new state.
            visit.fail_sending();
            return visit.complete_in_error(Queue::Send, completion, name, cause);
        }
        visit.tally.add(Counter::Sends, wqe.opcode.is_send().into());
        if wqe.signaled || qp.signal_all {
            let byte_len = wqe.request.len;
            visit.complete(
                Queue::Send,
                Completion {
                    byte_len,
                    ..completion
                },
                false,
            );
        }
    }

    #[inline(always)]
    fn count(&mut self, counter: Counter, amount: u32) {
        self.visit.tally.add(counter, amount);
    }

    fn now(&mut self) -> Time {
        self.visit.now()
    }
}
