// SPDX-License-Identifier: GPL-2.0

//! Packets as bytes: IP, UDP, the transport headers, padding and the ICRC.

pub mod batch;
mod bytes;
mod cm;
mod envelope;
mod middle;
mod opcode;
mod transport;

pub use self::cm::{
    CmKind,
    CmMessage,
    CM_HEAD, //
};
pub use self::envelope::{
    Envelope,
    Gid,
    GRH_LEN,
    UDP_PORT, //
};
pub use self::middle::{
    Middle,
    BTH_LEN, //
};

use self::bytes::{
    Reader,
    Writer, //
};
use crate::prelude::*;

/// The most bytes that come before the payload: IPv6, UDP, BTH and AtomicETH.
pub const MAX_HEADERS: usize = 40 + 8 + 12 + 28;

/// The length of the ICRC.
pub const ICRC_LEN: u32 = 4;

/// Why a packet is dropped before it reaches a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reject {
    /// It is truncated, its lengths disagree, or its IP header is not a plain one.
    Malformed,
    /// The transport version is not 0.
    Version,
    /// The P_Key is not of the default partition.
    Pkey,
    /// The opcode is of a transport other than RC, UC and UD.
    Transport,
}

impl Reject {
    /// Returns the counter named for the reason.
    pub const fn counter(self) -> Counter {
        match self {
            Self::Malformed => Counter::DropMalformed,
            Self::Version => Counter::DropVersion,
            Self::Pkey => Counter::DropPkey,
            Self::Transport => Counter::DropTransport,
        }
    }
}

/// A run with its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    /// The IP and UDP fields.
    pub envelope: Envelope,
    /// The transport that the opcode belongs to.
    pub service: Service,
    /// The destination QP.
    pub destination: Qpn,
    /// What the packet says.
    pub run: Run,
}

impl Packet {
    /// Parses a packet of `len` bytes, from its IP header to its ICRC.
    ///
    /// `head` holds the first [`MAX_HEADERS`] of them, or all if there are fewer. Returns the
    /// packet and the offset of its payload. The ICRC is not checked.
    pub fn parse(head: &[u8], len: u32) -> Result<(Self, u32), Reject> {
        let mut reader = Reader::new(head);
        let envelope = Envelope::parse(&mut reader, len).ok_or(Reject::Malformed)?;
        let (service, destination, mut run, pad) = transport::parse(&mut reader)?;
        let offset = head.len().saturating_sub(reader.remaining()) as u32;
        let bare = matches!(
            run.body,
            Body::Ack(..) | Body::AtomicAck(..) | Body::Congestion
        );
        run.len = len
            .checked_sub(offset.saturating_add(pad).saturating_add(ICRC_LEN))
            .filter(|payload| len & 3 == 0 && !(bare && (payload | pad) != 0))
            .ok_or(Reject::Malformed)?;
        let packet = Self {
            envelope,
            service,
            destination,
            run,
        };
        Ok((packet, offset))
    }

    /// Writes the headers of a run of one packet, and returns them.
    ///
    /// The payload, [`Self::pad`] zeros and the ICRC follow.
    pub fn emit<'a>(&self, buffer: &'a mut [u8; MAX_HEADERS]) -> &'a mut [u8] {
        let mut writer = Writer::new(buffer);
        self.envelope.emit(&mut writer, self.wire_len());
        transport::emit(&mut writer, self);
        writer.finish()
    }

    /// Returns `count` packets of the run, after skipping `skip`.
    #[must_use]
    pub fn slice(&self, skip: u32, count: u32, mtu: Mtu) -> Self {
        let run = self.run.slice(skip, count, mtu);
        Self { run, ..*self }
    }

    /// Returns the zeros that round the payload up to a multiple of four.
    pub const fn pad(&self) -> u32 {
        self.run.len.wrapping_neg() & 3
    }

    /// Returns the bytes that the packets of the run take, each from its IP header to its ICRC.
    #[inline(always)]
    pub fn wire_len(&self) -> u32 {
        let each = self
            .envelope
            .header_len()
            .saturating_add(transport::BTH_LEN);
        each.saturating_add(ICRC_LEN)
            .saturating_mul(self.run.packets)
            .saturating_add(transport::extension_len(&self.run))
            .saturating_add(self.run.len)
            .saturating_add(self.pad())
    }

    /// Returns the bytes before the payload of a run of one packet.
    #[inline]
    pub fn header_len(&self) -> u32 {
        let fixed = self
            .envelope
            .header_len()
            .saturating_add(transport::BTH_LEN);
        fixed.saturating_add(transport::extension_len(&self.run))
    }

    /// Returns the bytes that start the receive buffer of a datagram.
    pub fn grh(&self) -> [u8; GRH_LEN] {
        self.envelope.grh(self.wire_len())
    }
}

/// The CRC register after the eight bytes of ones that stand in for InfiniBand's local route header.
///
/// The ICRC is the Ethernet CRC-32 of those and of the packet as [`mask`] leaves it, stored least
/// significant byte first.
pub const ICRC_SEED: u32 = 0xdebb_20e3;

/// Puts ones in the fields of the IP header, the UDP header and the BTH that may change on the way.
///
/// Returns the length of those headers, or `None` if `head` does not hold them.
#[inline]
pub fn mask(head: &mut [u8]) -> Option<usize> {
    fn set<const LEN: usize>(head: &mut [u8], variant: [usize; 7]) -> Option<usize> {
        let headers = head.first_chunk_mut::<LEN>()?;
        for index in variant {
            *headers.get_mut(index)? = 0xff;
        }
        Some(LEN)
    }

    match head.first_mut()? {
        // TOS, TTL, the two checksums, and the congestion bits.
        0x45 => set::<40>(head, [1, 8, 10, 11, 26, 27, 32]),
        // Traffic class, flow label, hop limit, the UDP checksum, and the congestion bits.
        first @ 0x60..=0x6f => {
            *first = 0x6f;
            set::<60>(head, [1, 2, 3, 7, 46, 47, 52])
        }
        _ => None,
    }
}
