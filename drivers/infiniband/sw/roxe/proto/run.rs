// SPDX-License-Identifier: GPL-2.0

//! Runs: what a requester and a responder say to each other.
//!
//! A run is some consecutive packets of one message, described once. The direct route hands
//! over whole runs. The wire carries runs of one packet.

use crate::prelude::*;

/// A transport service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// Reliable connection.
    Rc,
    /// Unreliable connection.
    Uc,
    /// Unreliable datagram.
    Ud,
}

/// Consecutive packets of one message.
///
/// Every packet but the last carries one MTU of payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The PSN of the first packet.
    pub psn: Psn,
    /// The number of packets, at least one.
    pub packets: u32,
    /// The payload of all packets, in bytes.
    pub len: u32,
    /// Whether the run starts its message.
    pub first: bool,
    /// Whether the run ends its message.
    pub last: bool,
    /// Whether the last packet sets AckReq.
    pub ack_request: bool,
    /// Whether the last packet sets SE.
    pub solicited: bool,
    /// The operation and its headers.
    pub body: Body,
}

impl Run {
    /// Returns a message of one packet with no payload.
    pub const fn only(psn: Psn, body: Body) -> Self {
        Self {
            psn,
            packets: 1,
            len: 0,
            first: true,
            last: true,
            ack_request: false,
            solicited: false,
            body,
        }
    }

    /// Returns `count` packets of the run, after skipping `skip`.
    #[must_use]
    #[inline(always)]
    pub fn slice(&self, skip: u32, count: u32, mtu: Mtu) -> Self {
        let to_end = skip.saturating_add(count) >= self.packets;
        let rest = self.len.saturating_sub(mtu.span(skip));
        Self {
            psn: self.psn.advance(skip),
            packets: count,
            len: if to_end { rest } else { mtu.span(count) },
            first: self.first && skip == 0,
            last: self.last && to_end,
            ack_request: self.ack_request && to_end,
            solicited: self.solicited && to_end,
            body: self.body,
        }
    }

    /// Returns the PSN of the last packet.
    pub const fn last_psn(&self) -> Psn {
        self.psn.advance(self.packets).previous()
    }
}

/// The operation of a run, with its extension headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// A SEND. The notice matters only on the last packet.
    Send(Notice),
    /// A SEND on UD.
    Datagram {
        /// The Q_Key.
        qkey: u32,
        /// The sending QP.
        source: Qpn,
        /// The immediate data.
        immediate: Option<Immediate>,
    },
    /// A WRITE.
    Write {
        /// The RETH, which matters only on the first packet.
        target: Span,
        /// The immediate data, which matters only on the last packet.
        immediate: Option<Immediate>,
    },
    /// A READ request.
    Read(Span),
    /// A compare-swap, a fetch-add or an ATOMIC WRITE.
    Atomic(Span, Atomic),
    /// A FLUSH.
    Flush(Span, Flush),
    /// An opcode that the transport reserves.
    Reserved(u8),
    /// Data that answers a READ. An empty one also answers FLUSH and ATOMIC WRITE.
    ReadResponse(Msn),
    /// An ACK or a NAK.
    Ack(Syndrome, Msn),
    /// The value that an atomic found.
    AtomicAck(u64, Msn),
    /// A CNP: packets of the QP that receives it have arrived marked. It has no PSN.
    Congestion,
}

impl Body {
    /// Returns whether this travels from a responder to a requester.
    pub const fn is_response(&self) -> bool {
        matches!(
            self,
            Self::ReadResponse(_) | Self::Ack(..) | Self::AtomicAck(..) | Self::Congestion
        )
    }
}

/// Immediate data, in the order of the wire.
pub type Immediate = [u8; 4];

/// What the last packet of a SEND tells the receiver beside the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// Nothing.
    None,
    /// Immediate data.
    Immediate(Immediate),
    /// A key to invalidate.
    Invalidate(Rkey),
}

impl From<Option<Immediate>> for Notice {
    fn from(immediate: Option<Immediate>) -> Self {
        immediate.map_or(Self::None, Self::Immediate)
    }
}

/// An operation on eight aligned bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Stores `swap` if the memory holds `compare`.
    CompareSwap {
        /// The value to look for.
        compare: u64,
        /// The value to store.
        swap: u64,
    },
    /// Adds to the memory.
    FetchAdd(u64),
    /// Stores the bytes in one piece.
    Write([u8; 8]),
}

impl Atomic {
    /// The length of the operand.
    pub const LEN: u32 = 8;

    /// Returns the right that the operation needs.
    pub const fn right(&self) -> Access {
        match self {
            Self::Write(_) => Access::REMOTE_WRITE,
            _ => Access::REMOTE_ATOMIC,
        }
    }
}

/// The FETH of a FLUSH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flush {
    /// Bit 0 asks for global visibility, bit 1 for persistence.
    pub placement: u8,
    /// 0 for the range, 1 for the whole region.
    pub selectivity: u8,
}

impl Flush {
    /// Returns the rights that the flush needs, or `None` if it uses reserved values.
    pub const fn rights(self) -> Option<Access> {
        match (self.placement, self.selectivity) {
            (1..=3, 0..=1) => Some(Access((self.placement as u32) << 8)),
            _ => None,
        }
    }
}

/// The syndrome of an AETH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// Everything up to the PSN arrived.
    Ack,
    /// The receiver was not ready; wait as this timer code says.
    Rnr(u8),
    /// The PSN is missing.
    Sequence,
    /// The request is not valid.
    InvalidRequest,
    /// The R_Key does not allow the request.
    RemoteAccess,
    /// The responder failed.
    RemoteOperation,
    /// A value that means nothing.
    Reserved(u8),
}

impl Syndrome {
    /// Decodes the byte. Receive credits are ignored.
    pub const fn from_byte(byte: u8) -> Self {
        match byte {
            0x00..=0x1f => Self::Ack,
            0x20..=0x3f => Self::Rnr(byte & 0x1f),
            0x60 => Self::Sequence,
            0x61 => Self::InvalidRequest,
            0x62 => Self::RemoteAccess,
            0x63 => Self::RemoteOperation,
            _ => Self::Reserved(byte),
        }
    }

    /// Encodes the byte. An ACK gives no receive credits.
    pub const fn to_byte(self) -> u8 {
        match self {
            Self::Ack => 0x1f,
            Self::Rnr(timer) => 0x20 | timer & 0x1f,
            Self::Sequence => 0x60,
            Self::InvalidRequest => 0x61,
            Self::RemoteAccess => 0x62,
            Self::RemoteOperation => 0x63,
            Self::Reserved(byte) => byte,
        }
    }
}
