// SPDX-License-Identifier: GPL-2.0

//! The state machine of a QP, as its consumer drives it.

use super::{
    receiving::RecvSide,
    sending::SendSide,
    turn::{
        Due,
        Turn,
        Visit, //
    },
    Qp, State,
};
use crate::device::{
    Path,
    MAX_READS, //
};
use kernel::{
    prelude::*,
    sync::{
        atomic::Relaxed,
        Arc, //
    },
};
use roxe_kernel::{
    rdma::{
        QpAttributes,
        QpChange, //
    },
    sync::Bh,
};
use roxe_proto::{
    number::{
        Mtu,
        Psn,
        Qpn, //
    },
    responder::Reply,
    run::Service,
};

/// What a change needs that can fail, made before any lock is taken.
struct Prepared {
    path: Option<Path>,
    mtu: Option<Mtu>,
    replies: Option<KVec<Reply>>,
}

impl Qp {
    fn prepare(&self, change: &QpChange) -> Result<Prepared> {
        for (name, limit, value) in [
            ("max_qp_init_rd_atom", MAX_READS, change.max_rd_atomic),
            ("max_qp_rd_atom", MAX_READS, change.max_dest_rd_atomic),
            ("the largest timeout", 31, change.timeout),
            ("the largest min_rnr_timer", 31, change.min_rnr_timer),
            ("the largest retry_cnt", 7, change.retry_cnt),
            ("the largest rnr_retry", 7, change.rnr_retry),
        ] {
            self.device
                .check_limit(name, limit, value.unwrap_or(0).into())?;
        }
        let path = change
            .address
            .map(|address| self.device.gids.path(&address));
        let mtu = change
            .path_mtu
            .map(|code| Mtu::from_code(code).ok_or(EINVAL));
        let replies =
            |count: u8| KVec::from_elem(Reply::default(), count.into(), GFP_KERNEL_ACCOUNT);
        Ok(Prepared {
            path: path.transpose()?,
            mtu: mtu.transpose()?,
            replies: change.max_dest_rd_atomic.map(replies).transpose()?,
        })
    }

    /// Changes the state and the attributes, all or nothing. May sleep.
    pub(crate) fn modify(self: &Arc<Self>, change: &QpChange) -> Result {
        self.check_modify(change)?;
        let prepared = self.prepare(change)?;
        let bh = Bh::disable();
        let (mut send, mut recv) = (self.send.lock(&bh), self.recv.lock(&bh));
        let from = self.state();
        let to = change
            .state
            .map_or(Some(from), State::from_code)
            .ok_or(EINVAL)?;
        // Attributes may not change under requests that are still on their way.
        let too_soon = (from, to) == (State::Sqd, State::Sqd) && send.draining.is_some();
        let mistaken = change
            .assumed_state
            .is_some_and(|state| state != from as u32);
        if too_soon || mistaken || !change.is_allowed(from as u32, to as u32) {
            return Err(EINVAL);
        }

        if to == State::Reset {
            self.reset(&mut send, &mut recv, &bh);
            return Ok(());
        }
        self.apply(change, prepared, &mut send, &mut recv);
        if from != to {
            let draining = to == State::Sqd && !send.requester.is_drained();
            send.draining = (draining || change.notify_drained).then_some(change.notify_drained);
            send.requester.set_draining(to == State::Sqd);
        }
        if (from, to) == (State::Sqe, State::Rts) {
            send.requester.resume();
        }
        self.set_state(to);
        drop((recv, send));
        drop(bh);

        // A kernel consumer's handlers must not run inside its own call.
        let has_work = to == State::Err || from.takes_sends();
        if has_work && (!self.is_user() || self.work()) {
            self.schedule();
        }
        Ok(())
    }

    fn apply(
        &self,
        change: &QpChange,
        prepared: Prepared,
        send: &mut SendSide,
        recv: &mut RecvSide,
    ) {
        send.attributes.apply(change);
        send.mtu = prepared.mtu.unwrap_or(send.mtu);
        if let Some(path) = prepared.path.filter(|_| self.service != Service::Ud) {
            send.path = Some(path.between(self.number, Qpn::new(send.attributes.dest_qp)));
            recv.path = send.path;
        }
        send.configure(self.service);
        recv.configure(self.service, send.mtu, &send.attributes);
        if let Some(psn) = change.sq_psn {
            send.requester.start(Psn::new(psn));
        }
        if let Some(psn) = change.rq_psn {
            recv.responder.start(Psn::new(psn));
        }
        if let Some(replies) = prepared.replies {
            recv.responder.resize_replies(replies);
        }
    }

    /// Forgets all requests without completing them, and stops whatever would wake the QP.
    fn reset(self: &Arc<Self>, send: &mut SendSide, recv: &mut RecvSide, bh: &Bh) {
        self.set_state(State::Reset);
        send.reset(self);
        recv.reset(self);
        self.served.store(send.requester.oldest(), Relaxed);
        self.replies_due.store(0, Relaxed);
        self.forget_held(bh);
        // The FIFO weighs a QP when it is pushed. Its requests must stop counting now.
        if self.seat.is_taken() {
            self.schedule();
        }
        self.alarm.cancel(bh);
        self.pager.forget(bh);
        self.device.watch.remove(self.number);
        self.send_cq.purge(self.number);
        self.recv_cq.purge(self.number);
    }

    /// Stops the QP for good. Once this returns, it touches no memory and completes nothing.
    pub(crate) fn shut_down(self: &Arc<Self>) {
        let _memory = {
            let bh = Bh::disable();
            let (mut send, mut recv) = (self.send.lock(&bh), self.recv.lock(&bh));
            self.reset(&mut send, &mut recv, &bh);
            send.requests.fetched.take_memory()
        };
    }

    /// Calls `act` under the send lock, unless the QP is in RESET or ERR.
    pub(super) fn if_in_use(self: &Arc<Self>, act: impl FnOnce(&Visit<'_>)) {
        let bh = Bh::disable();
        Turn::run(self.as_arc_borrow(), &bh, |visit| {
            let _side = self.send.lock(&bh);
            if !matches!(self.state(), State::Reset | State::Err) {
                act(visit);
            }
            false
        });
    }

    /// Moves a QP that is in use to ERR, with the event for an error that is not its own.
    pub(crate) fn fail_fatally(self: &Arc<Self>) {
        self.if_in_use(|visit| {
            visit.fail();
            visit.owe(Due::Fatal);
        });
    }

    /// Returns the state, whether the send queue is draining, and the attributes.
    pub(crate) fn query(&self) -> (State, bool, QpAttributes) {
        let bh = Bh::disable();
        let (send, recv) = (self.send.lock(&bh), self.recv.lock(&bh));
        let attributes = QpAttributes {
            sq_psn: send.requester.snapshot().frontier.get(),
            rq_psn: recv.responder.expected().get(),
            ..send.attributes
        };
        (self.state(), send.draining.is_some(), attributes)
    }
}
