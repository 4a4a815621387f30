// SPDX-License-Identifier: GPL-2.0

//! What a rule matches, and which matches hit.

use super::{
    Action,
    Op,
    Rule,
    CERTAIN, //
};
use crate::{
    number::mix,
    prelude::*,
    request::Work, //
};

/// Whose packet, request or call it is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Subject {
    /// The QP, if there is one.
    pub qp: Option<Qpn>,
    /// The process that made the QP, or makes the call.
    pub pid: u32,
    /// Its name, padded with zeros.
    pub comm: [u8; 16],
}

/// What decides the ways in which a work request can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// The operation.
    pub op: Op,
    /// Whether the QP is RC.
    pub reliable: bool,
    /// Whether it is, or receives, a WRITE with immediate.
    pub write_immediate: bool,
    /// Whether it is, or receives, a SEND with invalidate.
    pub invalidates: bool,
}

impl Op {
    /// Returns the operation of a packet.
    pub fn of(body: &Body) -> Self {
        match body {
            Body::Send(_) | Body::Datagram { .. } | Body::Reserved(_) => Self::Send,
            Body::Write { .. } => Self::Write,
            Body::Read(_) => Self::Read,
            Body::Atomic(..) => Self::Atomic,
            Body::Flush(..) => Self::Flush,
            Body::ReadResponse(_) => Self::ReadResponse,
            Body::Ack(..) | Body::Congestion => Self::Ack,
            Body::AtomicAck(..) => Self::AtomicAck,
        }
    }
}

impl Message {
    fn new(op: Op, service: Service, body: Option<&Body>) -> Self {
        let write_immediate = match body {
            Some(Body::Write { immediate, .. }) => immediate.is_some(),
            _ => false,
        };
        Self {
            op,
            reliable: service == Service::Rc,
            write_immediate,
            invalidates: matches!(body, Some(Body::Send(Notice::Invalidate(_)))),
        }
    }

    /// Describes a request of the send queue, unless it fails by itself.
    pub fn request(service: Service, work: &Work) -> Option<Self> {
        let (op, body) = match work {
            Work::Message(body) => (Op::of(body), Some(body)),
            Work::Local(KeyChange::Bind(_)) => (Op::BindMw, None),
            Work::Local(KeyChange::Register(_)) => (Op::FastReg, None),
            Work::Local(KeyChange::Invalidate(_)) => (Op::LocalInv, None),
            Work::Invalid(_) => return None,
        };
        Some(Self::new(op, service, body))
    }

    /// Describes the receive that `body` takes.
    pub fn receive(service: Service, body: &Body) -> Self {
        Self::new(Op::Recv, service, Some(body))
    }

    /// Returns whether the request takes a receive of its peer.
    pub fn takes_receive(self) -> bool {
        self.op == Op::Send || (self.op == Op::Write && self.write_immediate)
    }

    /// Returns whether hardware can complete the request with `status`.
    fn can_end_in(self, status: Status) -> bool {
        use Status::*;

        let (op, receive) = (self.op, self.op == Op::Recv);
        match status {
            Success => false,
            LocalQpOperation | Flushed | Fatal | General => true,
            LocalLength | LocalProtection => receive || (op.is_message() && op != Op::Flush),
            Bind => op.is_key_change() || (receive && self.invalidates),
            _ if !self.reliable => false,
            LocalAccess => receive && self.write_immediate,
            RemoteInvalidRequest => receive || op.is_message(),
            RemoteAccess => op.is_message() && op != Op::Send,
            BadResponse | RemoteOperation | RetryExceeded => op.is_message(),
            RnrRetryExceeded => self.takes_receive(),
        }
    }

    fn can_have(self, action: Action) -> bool {
        match action {
            Action::Status(status) => self.can_end_in(status),
            Action::Rnr => self.reliable && (self.op == Op::Recv || self.takes_receive()),
            _ => action.stands_alone(),
        }
    }
}

impl Action {
    /// Returns whether any packet, request or call of `op` can have the action.
    pub(super) fn can_happen_to(self, op: Op) -> bool {
        let best_case = Message {
            op,
            reliable: true,
            write_immediate: true,
            invalidates: true,
        };
        match self {
            Self::Errno(_) => op.is_call(),
            _ if self.is_for_packets() => op.is_message() || op.is_response(),
            _ => !op.is_call() && !op.is_response() && best_case.can_have(self),
        }
    }
}

/// Something that a rule may hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// A packet is about to leave.
    Packet(Op),
    /// A request is about to start, or a receive to be taken.
    Request(Message),
    /// A request that a rule has answered with an RNR NAK is tried again.
    Retry(Message),
    /// A verb is called.
    Call(Op),
    /// The rule has just been written. The subject is a QP in use, or has none for the device.
    Written,
}

/// Numbers the occasions of one QP, which makes `chance` independent of all other QPs.
///
/// Each kind has its own count, since how they interleave depends on timing.
#[derive(Debug, Default)]
pub struct Ordinals {
    epoch: u32,
    counts: [u64; 5],
}

impl Ordinals {
    /// Returns the ordinal of `occasion`. All counts restart when `epoch` changes.
    pub fn next(&mut self, epoch: u32, occasion: Occasion) -> u64 {
        if self.epoch != epoch {
            (self.epoch, self.counts) = (epoch, Default::default());
        }
        let [requests, receives, packets, responses, others] = &mut self.counts;
        let (kind, count) = match occasion {
            Occasion::Request(Message { op: Op::Recv, .. }) => (0, receives),
            Occasion::Request(_) | Occasion::Retry(_) => (1, requests),
            Occasion::Packet(op) if op.is_response() => (2, responses),
            Occasion::Packet(_) => (3, packets),
            Occasion::Call(_) | Occasion::Written => (4, others),
        };
        *count = count.wrapping_add(1);
        (*count << 3) | kind
    }
}

impl Rule {
    fn selects(&self, subject: &Subject) -> bool {
        // Nothing recovers the management QP from an error, so it must be asked for by number.
        let spared = subject.qp == Some(Qpn::GSI) && !self.action.is_for_packets();
        self.qp.map_or(!spared, |qp| subject.qp == Some(qp))
            && self.pid.is_none_or(|pid| pid == subject.pid)
            && self.comm.is_none_or(|comm| comm.is(&subject.comm))
    }

    /// Returns whether the rule acts as soon as it is written.
    pub fn acts_at_once(&self) -> bool {
        let waits = self.op.is_some() || self.skip.is_some() || self.chance.is_some();
        self.action.stands_alone() && !waits
    }

    /// Returns whether the rule acts once when written, and needs no QP for that.
    pub fn needs_no_qp(&self) -> bool {
        let selective = self.qp.is_some() || self.pid.is_some() || self.comm.is_some();
        self.acts_at_once() && self.action.is_for_device() && !selective
    }

    fn matches(&self, subject: &Subject, occasion: Occasion) -> bool {
        let action = self.action;
        // Receives must be asked for, or one SEND would match at both of its ends.
        let names = |op: Op| self.op.map_or(op != Op::Recv, |own| own == op);
        let fits = match occasion {
            Occasion::Packet(op) => action.is_for_packets() && names(op),
            Occasion::Request(message) => {
                message.can_have(action) && names(message.op) && !self.needs_no_qp()
            }
            Occasion::Retry(message) => action == Action::Rnr && names(message.op),
            Occasion::Call(op) => matches!(action, Action::Errno(_)) && names(op),
            Occasion::Written => self.acts_at_once() && self.needs_no_qp() == subject.qp.is_none(),
        };
        fits && self.selects(subject)
    }
}

/// What rules need of a QP. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Interest {
    /// Nothing.
    None,
    /// To see its requests and receives.
    Requests,
    /// That its traffic goes as packets, within a device too.
    Route,
    /// To see each of those packets.
    Packets,
}

/// A rule in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The rule.
    pub rule: Rule,
    /// How often it has matched before it was spent.
    pub matches: u64,
    /// How often it has acted.
    pub hits: u64,
}

impl From<Rule> for Entry {
    fn from(rule: Rule) -> Self {
        Self {
            rule,
            matches: 0,
            hits: 0,
        }
    }
}

impl Entry {
    /// Returns whether the rule can still hit.
    pub fn is_live(&self) -> bool {
        self.rule.times.is_none_or(|times| self.hits < times)
    }

    /// Returns what the rule needs of a QP.
    pub fn interest(&self, subject: &Subject, service: Service) -> Interest {
        let (rule, reliable) = (&self.rule, service == Service::Rc);
        let sends_op = reliable || rule.op.is_none_or(|op| op <= Op::Write);
        match rule.action {
            _ if !rule.selects(subject) => Interest::None,
            Action::Errno(_) => Interest::None,
            action if !action.is_for_packets() && self.is_live() => Interest::Requests,
            action if !action.is_for_packets() || !sends_op => Interest::None,
            _ if self.is_live() => Interest::Packets,
            // Only RC learns that its last packet has arrived. The others could overtake theirs.
            _ if !reliable => Interest::Route,
            _ => Interest::None,
        }
    }
}

/// Counts an occasion against every rule that matches, and returns what the first to hit does.
///
/// `ordinal` comes from the QP's [`Ordinals`]. Without a QP, a rule numbers its own matches.
pub fn decide(
    entries: &mut [Entry],
    subject: &Subject,
    occasion: Occasion,
    ordinal: Option<u64>,
) -> Option<Action> {
    let mut action = None;
    for (entry, place) in entries.iter_mut().zip(0..) {
        let rule = &entry.rule;
        if !entry.is_live() || !rule.matches(subject, occasion) {
            continue;
        }
        entry.matches = entry.matches.saturating_add(1);
        // The place keeps two rules with one seed from wanting the same occasions.
        let roll = || mix(mix(rule.seed, place), ordinal.unwrap_or(entry.matches));
        let lucky =
            |chance| (roll() >> 32).saturating_mul(CERTAIN.into()) >> 32 < u64::from(chance);
        let due = entry.matches > rule.skip.unwrap_or(0) && rule.chance.is_none_or(lucky);
        if due && action.is_none() {
            entry.hits = entry.hits.saturating_add(1);
            action = Some(rule.action);
        }
    }
    action
}
