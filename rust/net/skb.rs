// SPDX-License-Identifier: GPL-2.0

//! Received packets, from their IP header on.

use crate::{
    bindings,
    mem::Range, //
};
use core::{
    cell::Cell,
    num::NonZeroU16,
    ptr::NonNull, //
};

/// # Invariants
///
/// The value owns the skb.
pub(super) struct Owned(pub(super) NonNull<bindings::sk_buff>);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: We own the skb.
        unsafe { bindings::consume_skb(self.0.as_ptr()) };
    }
}

/// A received packet, or a batch of them behind one IP and one UDP header.
///
/// # Invariants
///
/// - `info` describes `skb`, whose data does not move. Its netdev pointer is only compared.
/// - `piece` is a piece of `skb`, or empty.
pub struct Skb {
    skb: Owned,
    info: bindings::roxe_skb_info,
    /// The piece that was read last, which most likely has the next bytes too.
    piece: Cell<bindings::roxe_skb_piece>,
}

impl Skb {
    /// # Safety
    ///
    /// `skb` was given to an `encap_rcv` callback that is still running, and is ours.
    pub(super) unsafe fn from_tunnel(skb: NonNull<bindings::sk_buff>) -> Self {
        // SAFETY: The IP header is in the skb's head, and its netdev is valid in the callback.
        let info = unsafe { bindings::roxe_skb_received(skb.as_ptr()) };
        Self {
            skb: Owned(skb),
            info,
            piece: Cell::new(info.head),
        }
    }

    pub(super) fn real_device(&self) -> *mut bindings::net_device {
        self.info.real_dev
    }

    /// Returns the index of the netdev that the packet came in on, or `None` for loopback.
    pub fn ifindex(&self) -> Option<u32> {
        (!self.info.loopback).then_some(self.info.ifindex)
    }

    /// Returns the length in bytes.
    pub fn size(&self) -> u32 {
        self.info.len
    }

    /// Returns the size of the datagrams of a batch. The last may be shorter.
    pub fn batch(&self) -> Option<NonZeroU16> {
        NonZeroU16::new(self.info.batch)
    }

    /// Returns the contiguous bytes from `offset` on, which are one at least and `most` at most.
    #[inline(always)]
    fn piece(&self, offset: u32, most: u32) -> Option<Range<'_>> {
        let has = |piece: bindings::roxe_skb_piece| (piece.start..piece.end).contains(&offset);
        if !has(self.piece.get()) {
            // SAFETY: The skb is valid.
            let found = unsafe { bindings::roxe_skb_piece(self.skb.0.as_ptr(), offset) };
            self.piece.set(found);
        }
        let piece = Some(self.piece.get()).filter(|piece| has(*piece))?;
        let skip = offset.wrapping_sub(piece.start) as usize;
        let len = piece.end.wrapping_sub(offset).min(most) as usize;
        // SAFETY: The bytes lie in a piece of the skb, which lives as long as `self`. Without
        // highmem, which `INFINIBAND_VIRT_DMA` rules out, its pages are always mapped.
        Some(unsafe { Range::linear(piece.data.add(skip), len) })
    }

    /// Fills `buffer` from `offset` on, or returns `None` if the packet is shorter.
    #[inline]
    pub fn read(&self, offset: u32, mut buffer: &mut [u8]) -> Option<()> {
        let done = self.pieces(offset, buffer.len().try_into().ok()?, |piece| {
            let split = core::mem::take(&mut buffer).split_at_mut_checked(piece.len());
            let (part, rest) = split.ok_or(())?;
            buffer = rest;
            piece.read(part).ok_or(())
        });
        done?.ok()
    }

    /// Calls `each` for the pieces of `len` bytes from `offset` on, until one call fails.
    ///
    /// Returns `None` if the packet is shorter, or its pages cannot be read.
    #[inline(always)]
    pub fn pieces<E>(
        &self,
        mut offset: u32,
        len: u32,
        mut each: impl FnMut(Range<'_>) -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        let end = offset.checked_add(len)?;
        while offset < end {
            let piece = self.piece(offset, end.wrapping_sub(offset))?;
            offset = offset.wrapping_add(piece.len() as u32);
            if let Err(error) = each(piece) {
                return Some(Err(error));
            }
        }
        Some(Ok(()))
    }
}
