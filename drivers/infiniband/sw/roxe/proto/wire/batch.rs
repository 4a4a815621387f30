// SPDX-License-Identifier: GPL-2.0

//! Batches: packets that share one IP and one UDP header on their way through a host.
//!
//! All have the same length, but the last may be shorter. Splitting a batch gives each packet a
//! copy of the two headers with its own lengths, and with an IPv4 ID one above the last. The ICRC
//! covers those fields, so the sender and a receiver that takes a batch whole work them out too.

use super::envelope::{
    IPV4_LEN,
    IPV6_LEN,
    UDP_LEN, //
};

/// The most bytes of a batch: the stack splits one that reaches 64 KiB with its link's header.
pub const MAX_LEN: u16 = 65_500;

/// The most packets of a batch.
pub const MAX_PACKETS: u16 = 64;

/// Returns the length of the IP and UDP headers that `head` starts with.
#[inline]
pub fn shared_len(head: &[u8]) -> Option<usize> {
    match head.first()? {
        0x45 => Some((IPV4_LEN + UDP_LEN) as usize),
        0x60..=0x6f => Some((IPV6_LEN + UDP_LEN) as usize),
        _ => None,
    }
}

/// Turns the headers of a batch into those of packet `index`, which has `len` bytes with them.
///
/// The checksums, which the ICRC ignores, stay as they are.
#[inline]
pub fn single_out(head: &mut [u8], index: u16, len: u16) -> Option<()> {
    const UDP_LEN_IN_IPV4: usize = IPV4_LEN as usize + 4;
    const UDP_LEN_IN_IPV6: usize = IPV6_LEN as usize + 4;

    let ipv4 = *head.first()? == 0x45;
    let mut set = |at: usize, value: &dyn Fn(u16) -> u16| {
        let field = head.get_mut(at..)?.first_chunk_mut()?;
        *field = value(u16::from_be_bytes(*field)).to_be_bytes();
        Some(())
    };
    if ipv4 {
        let udp_len = len.checked_sub(IPV4_LEN as u16)?;
        set(2, &|_| len)?;
        set(4, &|id| id.wrapping_add(index))?;
        set(UDP_LEN_IN_IPV4, &|_| udp_len)
    } else {
        let udp_len = len.checked_sub(IPV6_LEN as u16)?;
        set(4, &|_| udp_len)?;
        set(UDP_LEN_IN_IPV6, &|_| udp_len)
    }
}

/// The packets of a batch that is being built.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// The length of the first packet, and of the headers that all share.
    first: u16,
    shared: u16,
    packets: u16,
    len: u16,
    /// A shorter packet has been added.
    ended: bool,
}

impl Layout {
    /// Returns the layout with one more packet of `len` bytes, if the batch can take that.
    ///
    /// `shared` of the bytes are its IP and UDP headers.
    #[inline]
    pub fn with(self, len: u16, shared: u16) -> Option<Self> {
        let own = len.checked_sub(shared)?;
        if self.packets == 0 {
            return Some(Self {
                first: len,
                shared,
                packets: 1,
                len,
                ended: false,
            });
        }
        let fits = !self.ended && len <= self.first && self.packets < MAX_PACKETS;
        Some(Self {
            packets: self.packets.saturating_add(1),
            len: (self.len.checked_add(own)).filter(|len| fits && *len <= MAX_LEN)?,
            ended: len < self.first,
            ..self
        })
    }

    /// Returns how many more packets as long as the first the batch can take.
    #[inline]
    pub fn room(&self) -> u16 {
        let stride = self.first.saturating_sub(self.shared);
        let fit = MAX_LEN.saturating_sub(self.len).checked_div(stride);
        let fit = fit.filter(|_| !self.ended).unwrap_or(0);
        fit.min(MAX_PACKETS.saturating_sub(self.packets))
    }

    /// Adds a packet as long as the first, for which there is [`Self::room`].
    #[inline]
    pub fn repeat(&mut self) {
        self.packets = self.packets.saturating_add(1);
        self.len = (self.len).saturating_add(self.first.saturating_sub(self.shared));
    }

    /// Returns the number of packets.
    pub const fn packets(&self) -> u16 {
        self.packets
    }

    /// Returns the length of the batch.
    pub const fn size(&self) -> u16 {
        self.len
    }

    /// Returns the bytes that the packets take once they are split.
    #[inline]
    pub fn wire_len(&self) -> u32 {
        let copies = u32::from(self.packets.saturating_sub(1));
        (copies.saturating_mul(self.shared.into())).saturating_add(self.len.into())
    }

    /// Returns the length of a packet without the shared headers, if there are several.
    #[inline]
    pub fn stride(&self) -> Option<core::num::NonZeroU16> {
        core::num::NonZeroU16::new(self.first.saturating_sub(self.shared))
            .filter(|_| self.packets > 1)
    }
}
