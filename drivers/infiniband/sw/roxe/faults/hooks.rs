// SPDX-License-Identifier: GPL-2.0

//! Where fault rules enter a QP: a call, a request, a receive, a packet, and the writing of a rule.
//!
//! Hooks are armed for one QP. While no rule selects that, [`Hooks::wants`] is one comparison.
//!
//! A request that a rule hits is hidden from the requester until all before it have completed.
//! The fault then falls between the same two completions, however fast the peer has answered.
//! Faults of packets stand for the network, so the QP counts each packet as sent once.

use super::{
    call_result,
    current_subject,
    held::{
        Held,
        HeldPacket, //
    },
    Rules,
    Target, //
};
use crate::{
    port::count_unsent,
    prelude::*,
    queue::Queue, //
};
use roxe_kernel::net::{
    Frame,
    Undelivered, //
};
use roxe_proto::{
    faults::{
        self,
        Action,
        Message,
        Occasion,
        Ordinals,
        Subject, //
    },
    request::Work,
    wire::ICRC_LEN, //
};

/// How long a packet waits to be overtaken. It is below the usual ACK timeout of 67 ms.
const REORDER_WAIT_NS: u64 = 50_000_000;

/// A request that a rule has hit.
pub(crate) struct Injection {
    pub(crate) index: u32,
    message: Message,
    stage: Stage,
}

enum Stage {
    /// This happens once the request is the oldest.
    Due(Action),
    /// It has had an RNR NAK, and may get another when the wait is over.
    Retry,
    /// Its QP is about to be flushed.
    Stopped,
}

/// What a rule makes of a request or a receive.
#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    /// It goes on as usual.
    Proceed,
    /// It never starts, since its QP is about to be flushed.
    Stop,
    /// The message draws an RNR NAK.
    Rnr,
    /// It fails. So does a responder of the same device, if there is a report for it.
    Fail(Cause, Option<Report>),
}

/// How a responder tells of an error: by the receive that the request takes, or else by an event.
#[derive(Clone, Copy)]
pub(crate) struct Report {
    pub(crate) receive: Option<Status>,
    pub(crate) event: ib::Event,
}

impl Report {
    /// Returns what goes with the requester's `status` on hardware.
    fn of(status: Status, message: Message) -> Option<Self> {
        let (receive, event) = match status {
            Status::RemoteInvalidRequest if message.op != Op::Send => {
                (None, ib::IB_EVENT_QP_REQ_ERR)
            }
            Status::RemoteInvalidRequest => (Some(Status::LocalLength), ib::IB_EVENT_QP_REQ_ERR),
            Status::RemoteAccess => (Some(Status::LocalAccess), ib::IB_EVENT_QP_ACCESS_ERR),
            Status::RemoteOperation => (Some(Status::LocalQpOperation), ib::IB_EVENT_QP_FATAL),
            _ => return None,
        };
        let receive = receive.filter(|_| message.takes_receive());
        Some(Self { receive, event })
    }
}

/// The hooks of one QP. Their callers hold one of its locks, but for [`Self::modify`].
#[pin_data]
pub(crate) struct Hooks {
    rules: Arc<Rules>,
    subject: Subject,
    service: Service,
    /// The last epoch of the rules in which they needed nothing more of the QP.
    disarmed: Atomic<u32>,
    #[pin]
    held: SpinLockBh<Held>,
    #[pin]
    ordinals: SpinLockBh<Ordinals>,
}

impl Hooks {
    /// Creates the hooks of a QP that the current process makes.
    pub(crate) fn new(rules: Arc<Rules>, qp: Qpn, service: Service) -> impl PinInit<Self> {
        pin_init!(Self {
            rules,
            subject: current_subject(Some(qp)),
            service,
            disarmed: Atomic::new(0),
            held <- SpinLockBh::new(new_spinlock!(Held::default(), "Hooks::held")),
            ordinals <- SpinLockBh::new(new_spinlock!(Ordinals::default(), "Hooks::ordinals")),
        })
    }

    #[inline]
    fn is_armed(&self) -> bool {
        peek(&self.disarmed) != peek(&self.rules.epoch)
    }

    /// Returns whether the rules need at least that much of the QP.
    #[inline]
    pub(crate) fn wants(&self, interest: Interest, bh: &Bh) -> bool {
        self.is_armed() && self.rearm(bh) >= interest
    }

    /// Packets that are held outlast their rule, and so does the need to see those behind them.
    #[cold]
    fn rearm(&self, bh: &Bh) -> Interest {
        let (interest, epoch) = self.rules.interest(&self.subject, self.service);
        let held = self.held.lock(bh);
        if held.next_due().is_some() {
            return Interest::Packets;
        }
        if interest == Interest::None {
            self.disarmed.store(epoch, Relaxed);
        }
        interest
    }

    /// Asks the rules about an occasion, and reports a hit.
    #[cold]
    fn decide(&self, qp: &dyn Target, occasion: Occasion) -> Option<Action> {
        let epoch = peek(&self.rules.epoch);
        let ordinal = Some(self.ordinals.lock(qp.bh()).next(epoch, occasion));
        let action = faults::decide(
            &mut self.rules.entries.lock(),
            &self.subject,
            occasion,
            ordinal,
        );
        action.inspect(|action| qp.stats().fault(action.name()))
    }

    /// Does what `action` does to the QP, its CQ or the device, and says what that leaves.
    fn apply(
        &self,
        qp: &dyn Target,
        action: Action,
        queue: Queue,
        message: Option<Message>,
    ) -> Verdict {
        match action {
            Action::Status(Status::Flushed) => qp.fail(None),
            Action::QpFatal | Action::Status(Status::Fatal) => qp.fail(Some(ib::IB_EVENT_QP_FATAL)),
            Action::CqOverrun => qp.overrun(queue),
            Action::PortDown | Action::PortUp => qp.port().set_disabled(action == Action::PortDown),
            Action::DeviceFatal => qp.fail_device(),
            _ => {}
        }
        match (action, queue) {
            (Action::Rnr, _) => Verdict::Rnr,
            (Action::Status(Status::Flushed), _) => Verdict::Stop,
            (Action::Status(status), _) => {
                let report = message.and_then(|message| Report::of(status, message));
                Verdict::Fail(Cause::Injected(status), report)
            }
            (Action::PortDown | Action::PortUp, _) | (Action::CqOverrun, Queue::Receive) => {
                Verdict::Proceed
            }
            _ => Verdict::Stop,
        }
    }

    /// The rule at `place` has just been written, and the QP is in use.
    pub(crate) fn written(&self, qp: &dyn Target, place: usize) {
        if let Some(action) = self.rules.decide_written(place, &self.subject) {
            qp.stats().fault(action.name());
            self.apply(qp, action, Queue::Send, None);
        }
    }

    /// The QP is about to be modified.
    pub(crate) fn modify(&self, qp: &dyn Target) -> Result {
        call_result(self.decide(qp, Occasion::Call(Op::ModifyQp)))
    }

    /// A request has been fetched. If a rule hits it, [`Self::start`] must follow.
    pub(crate) fn request(&self, qp: &dyn Target, index: u32, work: &Work) -> Option<Injection> {
        let message = Message::request(self.service, work)?;
        let stage = Stage::Due(self.decide(qp, Occasion::Request(message))?);
        Some(Injection {
            index,
            message,
            stage,
        })
    }

    /// A request that a rule has hit is about to start, and nothing is outstanding.
    pub(crate) fn start(&self, qp: &dyn Target, injection: &mut Injection) -> Verdict {
        let action = match injection.stage {
            Stage::Due(action) => Some(action),
            Stage::Retry => self.decide(qp, Occasion::Retry(injection.message)),
            Stage::Stopped => return Verdict::Stop,
        };
        let apply = |action| self.apply(qp, action, Queue::Send, Some(injection.message));
        let verdict = action.map_or(Verdict::Proceed, apply);
        injection.stage = match verdict {
            Verdict::Rnr => Stage::Retry,
            _ => Stage::Stopped,
        };
        verdict
    }

    /// `body` is about to take a receive, and there is one.
    pub(crate) fn receive(&self, qp: &dyn Target, body: &Body) -> Option<Verdict> {
        let action = self.decide(qp, Occasion::Request(Message::receive(self.service, body)))?;
        Some(self.apply(qp, action, Queue::Receive, None))
    }

    /// A packet is about to leave. Sends it as the rules say.
    pub(crate) fn packet(
        &self,
        qp: &dyn Target,
        path: &Path,
        op: Op,
        mut frame: Frame,
    ) -> Result<(), Undelivered> {
        let (bh, total) = (qp.bh(), &self.rules.held);
        let action = self.decide(qp, Occasion::Packet(op));
        let overtaken = self.held.lock(bh).take(total, |packet| packet.gives_way);
        let emit = |frame| qp.port().emit(path, frame, bh);
        let hold = |frame, nanos, gives_way| {
            let (path, due) = (*path, Time(system::now()).after(nanos));
            let mut held = self.held.lock(bh);
            held.push(
                HeldPacket {
                    frame,
                    path,
                    due,
                    gives_way,
                },
                total,
            )?;
            // The other side may have found the rule spent since it hit.
            self.disarmed.store(0, Relaxed);
            drop(held);
            qp.wake_at(due);
            Ok(())
        };
        let result = match action {
            Some(Action::Drop) => Ok(()),
            Some(Action::Delay(nanos)) => hold(frame, nanos, false),
            // Two hits in a row swap their packets.
            Some(Action::Reorder) if overtaken.is_none() => hold(frame, REORDER_WAIT_NS, true),
            Some(Action::Duplicate) => {
                let copy = frame.try_clone().ok_or(Undelivered::Full);
                emit(frame).inspect(|()| count_if_unsent(qp, copy.and_then(emit)))
            }
            Some(Action::Corrupt) => {
                if let Some(byte) = frame.head().iter_mut().nth_back(ICRC_LEN as usize) {
                    *byte ^= 1;
                }
                emit(frame)
            }
            Some(Action::Mark) => {
                // The ECN field is outside the ICRC, and the stack sums an IPv4 header anew.
                if let [version, class, ..] = frame.head() {
                    *class |= if *version == 0x45 { 0x03 } else { 0x30 };
                }
                emit(frame)
            }
            _ => emit(frame),
        };
        if let Some(packet) = overtaken {
            count_if_unsent(qp, qp.port().emit(&packet.path, packet.frame, bh));
        }
        result
    }

    /// The QP has a worker's turn. Sends the held packets that are due.
    #[inline]
    pub(crate) fn release(&self, qp: &dyn Target) {
        while self.is_armed() {
            let mut held = self.held.lock(qp.bh());
            let Some(due) = held.next_due() else { return };
            let leaves = due <= Time(system::now()) && qp.step();
            let packet = held.take(&self.rules.held, |_| leaves);
            drop(held);
            let Some(packet) = packet else {
                return qp.wake_at(due);
            };
            count_if_unsent(qp, qp.port().emit(&packet.path, packet.frame, qp.bh()));
        }
    }

    /// The QP is reset, and loses the held packets.
    pub(crate) fn reset(&self, bh: &Bh) {
        self.held.lock(bh).clear(&self.rules.held);
    }
}

fn count_if_unsent(qp: &dyn Target, result: Result<(), Undelivered>) {
    if let Err(reason) = result {
        count_unsent(qp.stats(), reason, 1);
    }
}
