// SPDX-License-Identifier: GPL-2.0

//! Injected faults of requests, receives and QPs.
//!
//! A request that a rule hits is hidden from the requester until all before it have completed.
//! The fault then falls between the same two completions, however fast the peer has answered.

use super::{
    direct::Neighbour,
    responder_host::Host,
    sending::{
        SendSide,
        Stop, //
    },
    tamper::Held,
    turn::{
        Due,
        Queue,
        Visit, //
    },
    Qp, State,
};
use crate::device::faults::{
    call_result,
    current_subject, //
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        new_spinlock,
        Arc, //
    },
};
use roxe_kernel::{
    rdma::{
        verbs as ib,
        QpChange, //
    },
    sync::{
        Bh,
        SpinLockBh, //
    },
    trace,
};
use roxe_proto::{
    counter::Counter,
    error::{
        Cause,
        Status, //
    },
    faults::{
        Action,
        Message,
        Occasion,
        Op,
        Ordinals,
        Subject, //
    },
    number::Qpn,
    request::Request,
    responder::Host as _,
    run::Body,
};

/// What fault rules need in a QP.
#[pin_data]
pub(super) struct Target {
    pub(super) subject: Subject,
    /// Whether `held` has packets.
    pub(super) holding: Atomic<bool>,
    #[pin]
    pub(super) held: SpinLockBh<Held>,
    #[pin]
    ordinals: SpinLockBh<Ordinals>,
}

impl Target {
    pub(super) fn new(number: Qpn) -> impl PinInit<Self> {
        pin_init!(Self {
            subject: current_subject(Some(number)),
            holding: Atomic::new(false),
            held <- SpinLockBh::new(new_spinlock!(Held::default(), "Target::held")),
            ordinals <- SpinLockBh::new(new_spinlock!(Ordinals::default(), "Target::ordinals")),
        })
    }
}

/// A request that a rule has hit.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub(super) index: u32,
    message: Message,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    /// This happens once the request is the oldest.
    Due(Action),
    /// It has had an RNR NAK, and may get another when the wait is over.
    Retry,
    /// It never starts, since its QP is about to be flushed.
    Doomed,
}

impl Qp {
    /// Asks the rules about an occasion of this QP, and reports a hit.
    pub(super) fn decide(&self, occasion: Occasion, bh: &Bh) -> Option<Action> {
        let (faults, target) = (&self.device.faults, &self.target);
        let epoch = faults.epoch.load(Relaxed);
        let ordinal = target.ordinals.lock(bh).next(epoch, occasion);
        let action = faults.decide(&target.subject, occasion, Some(ordinal));
        action.inspect(|action| self.note_fault(*action))
    }

    fn note_fault(&self, action: Action) {
        self.count(Counter::InjectedFaults, 1);
        trace::fault(&self.device.link, self.number.get(), action.name());
    }

    /// Fails a call to modify the QP, if a rule says so.
    pub(super) fn check_modify(&self, change: &QpChange) -> Result {
        // The core warns if it cannot drain a QP.
        let drains = !self.is_user() && change.state == Some(State::Err as u32);
        if !self.device.faults.are_armed() || drains {
            return Ok(());
        }
        call_result(self.decide(Occasion::Call(Op::ModifyQp), &Bh::disable()))
    }

    /// Lets the rule that has just been written at `place` hit the QP.
    pub(crate) fn offer_to_rule(self: &Arc<Self>, place: usize) {
        self.if_in_use(|visit| {
            let faults = &self.device.faults;
            if let Some(action) = faults.decide_written(place, &self.target.subject) {
                self.note_fault(action);
                visit.strike(action, Queue::Send);
            }
        });
    }

    /// Moves the QP to ERR with no event, since the device has one for all.
    pub(crate) fn fail_with_device(self: &Arc<Self>) {
        self.if_in_use(|visit| visit.fail());
    }
}

impl<'a> Visit<'a> {
    /// Does what `action` does to the QP, its CQ or the device. The caller holds one of its locks.
    fn strike(&self, action: Action, queue: Queue) {
        let device = &self.qp.device;
        match action {
            Action::Status(Status::Flushed) => self.fail(),
            Action::QpFatal | Action::Status(Status::Fatal) => {
                self.fail();
                self.owe(Due::Fatal);
            }
            Action::CqOverrun => match (self.cq(queue).overrun(), queue) {
                (true, Queue::Send) => self.owe(Due::SendOverrun),
                (true, Queue::Receive) => self.owe(Due::RecvOverrun),
                (false, _) => device.watch.report_overrun(),
            },
            Action::PortDown | Action::PortUp => device.cut_port(action == Action::PortDown),
            Action::DeviceFatal => {
                self.fail();
                let failing = device.clone();
                if device.pagers.try_spawn(move || failing.fail()).is_err() {
                    device.link.dispatch(ib::IB_EVENT_DEVICE_FATAL);
                }
            }
            _ => {}
        }
    }

    /// Asks the rules about a request that has just been fetched.
    #[cold]
    pub(super) fn plan(&self, index: u32, request: &Request) -> Option<Plan> {
        let sending = matches!(self.qp.state(), State::Rts | State::Sqd);
        let message = Message::request(self.qp.service, &request.work).filter(|_| sending)?;
        let action = self.qp.decide(Occasion::Request(message), self.turn.bh)?;
        Some(Plan {
            index,
            message,
            stage: Stage::Due(action),
        })
    }

    /// Takes the next step of `plan`, now that nothing is outstanding. The error ends the turn.
    #[cold]
    pub(super) fn carry_out(
        &self,
        plan: Plan,
        side: &mut SendSide,
        neighbour: &mut Neighbour<'a>,
    ) -> Result<(), Option<Stop>> {
        let next = match plan.stage {
            Stage::Doomed => return Err(Some(Stop::IDLE)),
            _ if self.turn.is_over() => return Err(Some(Stop::Worker)),
            Stage::Retry => {
                let again = Occasion::Retry(plan.message);
                self.qp.decide(again, self.turn.bh).map(Stage::Due)
            }
            Stage::Due(action) => {
                let peer = match side.path.filter(|path| path.local) {
                    Some(path) => neighbour.visit(self, path.qp)?,
                    None => None,
                };
                self.hit_request(action, &plan, side, peer)
            }
        };
        self.turn.spend(1, 0);
        side.requests.plan = next.map(|stage| Plan { stage, ..plan });
        Ok(())
    }

    /// Returns the request's next stage, or `None` if it has completed or goes on as usual.
    fn hit_request(
        &self,
        action: Action,
        plan: &Plan,
        side: &mut SendSide,
        peer: Option<&Visit<'_>>,
    ) -> Option<Stage> {
        self.strike(action, Queue::Send);
        let timer = peer.and_then(|peer| peer.answer(action, plan.message, self.qp.number));
        let host = &mut side.requests.host(self);
        match action {
            Action::PortDown | Action::PortUp => None,
            Action::Rnr => {
                let timer = timer.unwrap_or(side.attributes.min_rnr_timer);
                side.requester.inject_rnr(host, timer);
                Some(Stage::Retry)
            }
            Action::Status(status) if status != Status::Flushed => {
                let cause = Cause::Injected(status);
                side.requester.refuse(host, plan.index, cause);
                None
            }
            _ => Some(Stage::Doomed),
        }
    }

    /// Plays the responder's part in the fault of a request from QP `from`, if connected to that.
    /// Returns the timer code of its RNR NAKs.
    fn answer(&self, action: Action, message: Message, from: Qpn) -> Option<u8> {
        let side = &mut *self.qp.recv.lock(self.turn.bh);
        side.path
            .filter(|back| back.local && back.qp == from && self.qp.state().takes_packets())?;
        let mut host = Host::new(self, &mut side.receive);
        // The receive that the request takes reports the error, or else an event does.
        let mut report = |status: Option<Status>, event: Due| {
            match status.filter(|_| message.takes_receive() && host.take_receive().is_some()) {
                Some(status) => host.complete(Err(Cause::Injected(status))),
                None => self.owe(event),
            }
            self.fail();
        };
        match action {
            Action::Rnr => {
                self.tally.add(Counter::OutOfBuffer, 1);
                self.tally.add(Counter::SentRnr, 1);
            }
            Action::Status(Status::RemoteInvalidRequest) => {
                let too_long = (message.op == Op::Send).then_some(Status::LocalLength);
                report(too_long, Due::InvalidRequest);
            }
            Action::Status(Status::RemoteAccess) => {
                report(Some(Status::LocalAccess), Due::AccessError);
            }
            Action::Status(Status::RemoteOperation) => {
                report(Some(Status::LocalQpOperation), Due::Fatal);
            }
            _ => {}
        }
        Some(side.responder.rnr_timer())
    }

    /// Asks the rules about the receive that `body` is about to take.
    #[cold]
    pub(super) fn hit_receive(&self, body: &Body) -> Option<ReceiveFault> {
        if !self.qp.has_receives() {
            return None;
        }
        let message = Message::receive(self.qp.service, body);
        let action = self.qp.decide(Occasion::Request(message), self.turn.bh)?;
        self.strike(action, Queue::Receive);
        match action {
            Action::Rnr => Some(ReceiveFault::Missing),
            Action::Status(Status::Flushed) | Action::QpFatal | Action::DeviceFatal => {
                Some(ReceiveFault::Fails(Cause::Flushed))
            }
            Action::Status(status) => Some(ReceiveFault::Fails(Cause::Injected(status))),
            _ => None,
        }
    }
}

/// What a rule makes of a receive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReceiveFault {
    /// It stays in its queue, as if it had not been posted yet.
    Missing,
    Fails(Cause),
}
