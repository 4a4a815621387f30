// SPDX-License-Identifier: GPL-2.0

//! Fault rules: their text, and what they hit. `Documentation/faults.rst` is the reference.
//!
//! [`parse()`] turns text into [`Rule`]s, which print as text that parses back. The host keeps
//! an [`Entry`] for each, and asks [`decide`] about every [`Occasion`] that they have an
//! [`Interest`] in.

mod matching;
mod names;
mod parse;
mod words;

pub use self::{
    matching::{
        decide,
        Entry,
        Interest,
        Message,
        Occasion,
        Ordinals,
        Subject, //
    },
    parse::{
        parse,
        Line,
        Mistake,
        Problem, //
    },
};

use crate::prelude::*;

/// The most rules that a device holds, spent ones included.
pub const MAX_RULES: usize = 1024;
/// The longest line, in bytes.
pub const MAX_LINE: usize = 1024;
/// The longest delay, in nanoseconds.
pub const MAX_DELAY: u64 = 60_000_000_000;
/// The chance that always hits.
pub const CERTAIN: u32 = 1_000_000;

/// What `op=` selects: a work request with its packets, a response, or a call.
#[expect(missing_docs, reason = "the names are those of the verbs")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Op {
    Send,
    Write,
    Read,
    Atomic,
    Flush,
    BindMw,
    LocalInv,
    FastReg,
    Recv,
    Ack,
    ReadResponse,
    AtomicAck,
    AllocPd,
    AllocMr,
    AllocMw,
    RegMr,
    CreateAh,
    CreateCq,
    CreateQp,
    CreateSrq,
    ModifyQp,
    ModifySrq,
    ResizeCq,
}

impl Op {
    /// Returns whether this is a work request that sends packets.
    fn is_message(self) -> bool {
        self <= Self::Flush
    }

    fn is_key_change(self) -> bool {
        (Self::BindMw..=Self::FastReg).contains(&self)
    }

    fn is_response(self) -> bool {
        (Self::Ack..=Self::AtomicAck).contains(&self)
    }

    fn is_call(self) -> bool {
        self >= Self::AllocPd
    }
}

/// What a rule does when it hits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Loses a packet.
    Drop,
    /// Sends a packet twice.
    Duplicate,
    /// Holds a packet for this many nanoseconds.
    Delay(u64),
    /// Holds a packet until the next has left.
    Reorder,
    /// Flips a bit that the ICRC covers.
    Corrupt,
    /// Sets a packet's ECN field to CE.
    Mark,
    /// Fails a work request.
    Status(Status),
    /// Answers a request with an RNR NAK.
    Rnr,
    /// Fails a call with this positive errno.
    Errno(u8),
    /// Moves the QP to ERR, with `IB_EVENT_QP_FATAL`.
    QpFatal,
    /// Overruns a CQ of the QP.
    CqOverrun,
    /// Takes the port down.
    PortDown,
    /// Undoes [`Self::PortDown`].
    PortUp,
    /// Moves every QP to ERR, with `IB_EVENT_DEVICE_FATAL`.
    DeviceFatal,
}

impl Action {
    fn is_for_packets(self) -> bool {
        use Action::*;

        matches!(self, Drop | Duplicate | Delay(_) | Reorder | Corrupt | Mark)
    }

    fn is_for_device(self) -> bool {
        matches!(self, Self::PortDown | Self::PortUp | Self::DeviceFatal)
    }

    /// Returns whether the action needs no packet, request or call to act on.
    fn stands_alone(self) -> bool {
        self.is_for_device() || matches!(self, Self::QpFatal | Self::CqOverrun)
    }
}

/// A command name, cut after the character that holds the last byte which the kernel keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Comm([u8; Self::KEPT + 3]);

impl Comm {
    const KEPT: usize = 15;

    /// Takes a name that can be printed between double quotes.
    fn new(name: &str) -> Option<Self> {
        if name.is_empty() || name.chars().any(|c| c.is_control() || c == '"') {
            return None;
        }
        let mut starts = name.char_indices().map(|(start, _)| start);
        let len = starts.find(|at| *at >= Self::KEPT).unwrap_or(name.len());
        let mut comm = Self(Default::default());
        for (to, from) in comm.0.iter_mut().zip(name.bytes().take(len)) {
            *to = from;
        }
        Some(comm)
    }

    fn text(&self) -> &str {
        let text = core::str::from_utf8(&self.0).unwrap_or_default();
        text.trim_end_matches('\0')
    }

    fn is(&self, comm: &[u8; 16]) -> bool {
        let mut pairs = self.0.iter().zip(comm).take(Self::KEPT);
        pairs.all(|(ours, theirs)| ours.eq_ignore_ascii_case(theirs))
    }
}

/// One rule. A selector that is `None` selects everything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    /// The QP's number.
    pub qp: Option<Qpn>,
    /// The process that made the QP, or makes the call.
    pub pid: Option<u32>,
    /// The name of that process.
    pub comm: Option<Comm>,
    /// The operation.
    pub op: Option<Op>,
    /// The matches that pass first.
    pub skip: Option<u64>,
    /// The most hits, or `None` for no limit.
    pub times: Option<u64>,
    /// The chance that a match hits, out of [`CERTAIN`].
    pub chance: Option<u32>,
    /// Decides which matches those are.
    pub seed: u64,
    /// What a hit does.
    pub action: Action,
}
