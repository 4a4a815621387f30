// SPDX-License-Identifier: GPL-2.0

//! Queue pairs: making one from its queues, and posting to it.

use super::context::{
    MapInfo,
    Offer, //
};
use crate::{
    device::{
        Device,
        Resource,
        Ticket, //
    },
    engine::{
        self,
        Parts,
        State, //
    },
    queue::{
        RecvQueue,
        SendQueue, //
    },
    stats::CounterSet,
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use roxe_kernel::{
    rdma::{
        self,
        verbs::{
            self as ib,
            QpCapacity, //
        },
        QpAttributes,
        QpChange,
        QpInit,
        RecvList,
        SendList, //
    },
    sync::Entry,
    trace,
};
use roxe_proto::{
    counter::Counter,
    depth::{
        Kind,
        Shape, //
    },
    faults::Op,
    number::Qpn,
    run::Service,
    wire::Gid, //
};

pub(crate) struct Qp {
    qp: Arc<engine::Qp>,
    _entry: Entry<engine::Qp>,
    /// The receive ring's, and the send ring's.
    _offers: [Option<Offer>; 2],
    _ticket: Option<Ticket>,
}

impl Drop for Qp {
    fn drop(&mut self) {
        self.qp.shut_down();
    }
}

/// Creates the queues of a QP, and tells a user where to map them.
fn queues(init: &QpInit<'_, Device>) -> Result<(SendQueue, Arc<RecvQueue>, [Option<Offer>; 2])> {
    let (pd, asked) = (init.pd, init.capacity);
    let shape = |kind, entries, sges, inline| {
        Shape::new(kind, entries, sges, inline).map_err(|over| pd.device.refuse(over))
    };
    let send_shape = shape(
        Kind::Send,
        asked.max_send_wr,
        asked.max_send_sge,
        asked.max_inline_data,
    )?;
    let context = init.user.as_ref().map(|user| user.context());

    let (rq, recv_offer) = match init.srq {
        Some(srq) => (srq.queue.clone(), None),
        None => {
            let shape = shape(Kind::Receive, asked.max_recv_wr, asked.max_recv_sge, 0)?;
            let (ring, offer) = context
                .map(|context| context.new_ring(shape))
                .transpose()?
                .unzip();
            (RecvQueue::new(shape, ring, pd.domain, None)?, offer)
        }
    };
    let (ring, send_offer) = context
        .map(|context| context.new_ring(send_shape))
        .transpose()?
        .unzip();
    let offers = [recv_offer, send_offer];
    if let Some(user) = &init.user {
        // `struct rxe_create_qp_resp`.
        let info =
            |offer: &Option<Offer>| offer.as_ref().map_or_else(MapInfo::default, Offer::info);
        user.respond(offers.each_ref().map(info).as_bytes())?;
    }
    Ok((SendQueue::new(send_shape, ring)?, rq, offers))
}

impl rdma::Qp<Device> for Qp {
    fn create(init: QpInit<'_, Device>) -> Result<Self> {
        let device = &init.pd.device;
        device.check_call(Op::CreateQp)?;
        let ticket = init.pd.ticket(Resource::Qp)?;
        let (service, mut entry) = match init.kind {
            ib::IB_QPT_RC => (Service::Rc, device.qps.reserve()?),
            ib::IB_QPT_UC => (Service::Uc, device.qps.reserve()?),
            ib::IB_QPT_UD => (Service::Ud, device.qps.reserve()?),
            ib::IB_QPT_GSI if init.user.is_none() => {
                (Service::Ud, device.qps.reserve_exact(Qpn::GSI.get())?)
            }
            _ => return Err(EOPNOTSUPP),
        };
        let (sq, rq, offers) = queues(&init)?;
        let owner = init
            .user
            .map_or(&device.kernel, |user| &user.context().owner);
        let qp = engine::Qp::new(Parts {
            device: device.clone(),
            number: Qpn::new(entry.number()),
            service,
            domain: init.pd.domain,
            owner: owner.clone(),
            events: init.events,
            sq,
            rq,
            send_cq: init.send_cq.queue.clone(),
            recv_cq: init.recv_cq.queue.clone(),
            signal_all: init.signal_all,
        })?;
        entry.fill(qp.clone())?;
        Ok(Self {
            qp,
            _entry: entry,
            _offers: offers,
            _ticket: ticket,
        })
    }

    fn number(&self) -> u32 {
        self.qp.number.get()
    }

    fn capacity(&self) -> (QpCapacity, bool) {
        let (send, rq) = (self.qp.sq.shape, &self.qp.rq);
        let receive = rq.shared.is_none().then(|| rq.shape());
        let capacity = QpCapacity {
            max_send_wr: send.capacity,
            max_send_sge: send.sges,
            max_inline_data: send.inline,
            max_recv_wr: receive.map_or(0, |shape| shape.capacity),
            max_recv_sge: receive.map_or(0, |shape| shape.sges),
            max_rdma_ctxs: 0,
        };
        (capacity, self.qp.signal_all)
    }

    fn modify(&self, change: &QpChange) -> Result {
        self.qp.modify(change)
    }

    fn query(&self) -> (u32, bool, QpAttributes) {
        let (state, draining, attributes) = self.qp.query();
        (state as u32, draining, attributes)
    }

    fn doorbell(&self) -> Result {
        self.qp.doorbell()
    }

    fn post_send(&self, list: &mut SendList<'_, Device>) -> Result {
        let qp = &self.qp;
        qp.count(Counter::SendDoorbells, 1);
        if !qp.state().takes_sends() {
            return Err(EINVAL);
        }
        // The requests before one that is refused have been posted.
        let result = qp.sq.post(list, qp.number);
        trace::doorbell(&qp.device.link, qp.number.get(), || qp.backlog());
        qp.kernel_doorbell();
        result
    }

    fn post_recv(&self, list: &mut RecvList<'_>) -> Result {
        let qp = &self.qp;
        qp.count(Counter::RecvDoorbells, 1);
        if qp.state() == State::Reset || qp.rq.shared.is_some() {
            return Err(EINVAL);
        }
        let result = qp.rq.post(list);
        // If the QP fails after this look, its flush takes the queue's lock after our post.
        if qp.state() == State::Err {
            qp.schedule();
        }
        result
    }

    fn attach(&self, group: Gid) -> Result {
        let device = &self.qp.device;
        device.groups.attach(device, group, self.qp.number)
    }

    fn detach(&self, group: Gid) -> Result {
        let device = &self.qp.device;
        device.groups.detach(device, group, self.qp.number)
    }

    fn bind_counters(&self, set: Option<Arc<CounterSet>>) {
        self.qp.bind_counters(set);
    }
}
