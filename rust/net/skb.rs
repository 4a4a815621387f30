// SPDX-License-Identifier: GPL-2.0

//! Packets, from their IP header on: those received, and those being built.

use crate::{
    bindings,
    mem::Range, //
};
use core::{
    mem::ManuallyDrop,
    ptr::NonNull,
    slice, //
};
use kernel::prelude::*;

/// # Invariants
///
/// The value owns the skb.
struct Owned(NonNull<bindings::sk_buff>);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: We own the skb.
        unsafe { bindings::consume_skb(self.0.as_ptr()) };
    }
}

/// A received packet.
///
/// # Invariants
///
/// `info` describes `skb`, whose data does not move. Its netdev pointer is only compared.
pub struct Skb {
    skb: Owned,
    info: bindings::roxe_skb_info,
}

impl Skb {
    /// # Safety
    ///
    /// `skb` was given to an `encap_rcv` callback that is still running, and is ours.
    pub(super) unsafe fn from_tunnel(skb: NonNull<bindings::sk_buff>) -> Self {
        Self {
            // SAFETY: The IP header is in the skb's head, and its netdev is valid in the callback.
            info: unsafe { bindings::roxe_skb_received(skb.as_ptr()) },
            skb: Owned(skb),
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
    pub fn size(&self) -> usize {
        self.info.len as usize
    }

    /// Fills `buffer` from `offset` on, or returns `None` if the packet is shorter.
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Option<()> {
        let (offset, len) = (offset.try_into().ok()?, buffer.len().try_into().ok()?);
        let to = buffer.as_mut_ptr().cast();
        // SAFETY: The skb is valid, `buffer` has `len` bytes, and the function checks the range.
        (unsafe { bindings::skb_copy_bits(self.skb.0.as_ptr(), offset, to, len) } == 0)
            .then_some(())
    }

    /// Calls `each` for the pieces of `len` bytes from `offset` on, until one call fails.
    ///
    /// Returns `None` if the packet is shorter, or its pages cannot be read.
    #[inline]
    pub fn pieces<E>(
        &self,
        offset: usize,
        len: usize,
        mut each: impl FnMut(Range<'_>) -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        let end = offset.checked_add(len).filter(|end| *end <= self.size())?;
        if end <= self.info.head_len as usize {
            // SAFETY: The bytes lie in the skb's head.
            return Some(each(unsafe {
                Range::linear(self.info.data.add(offset), len)
            }));
        }

        let mut state = bindings::skb_seq_state::default();
        let (skb, mut done) = (self.skb.0.as_ptr(), 0);
        // SAFETY: The skb is valid, and the range lies within it.
        unsafe { bindings::skb_prepare_seq_read(skb, offset as u32, end as u32, &mut state) };
        let mut result = Some(Ok(()));
        while done < len && matches!(result, Some(Ok(()))) {
            let mut data = core::ptr::null();
            // SAFETY: `state` is prepared. A piece is readable until the next call.
            let piece = unsafe {
                let found = bindings::skb_seq_read(done as u32, &mut data, &mut state);
                Range::linear(data, (found as usize).min(len - done))
            };
            done += piece.len();
            result = (!piece.is_empty()).then(|| each(piece));
        }
        // SAFETY: `state` is prepared.
        unsafe { bindings::skb_abort_seq_read(&mut state) };
        result
    }
}

/// A packet being built.
///
/// # Invariants
///
/// `skb` is linear and not shared. Its `capacity` bytes start at `data`, and the first `len` of
/// them are initialised.
pub struct Frame {
    skb: Owned,
    data: *mut u8,
    len: usize,
    capacity: usize,
}

// SAFETY: The skb is ours alone, and may be sent or freed from any thread.
unsafe impl Send for Frame {}

impl Frame {
    /// Allocates a packet of exactly `capacity` bytes, without sleeping.
    pub fn new(capacity: u16) -> Option<Self> {
        // SAFETY: The helper only allocates.
        let skb = NonNull::new(unsafe { bindings::roxe_skb_alloc(capacity.into()) })?;
        Some(Self {
            // SAFETY: The skb has that much room.
            data: unsafe { bindings::skb_put(skb.as_ptr(), capacity.into()) }.cast(),
            skb: Owned(skb),
            len: 0,
            capacity: capacity.into(),
        })
    }

    /// Appends bytes, or returns `None` if they do not fit.
    #[inline]
    pub fn append(&mut self, bytes: Range<'_>) -> Option<()> {
        let end = self.len.checked_add(bytes.len());
        let end = end.filter(|end| *end <= self.capacity)?;
        // SAFETY: The target lies within the capacity.
        unsafe { bytes.copy_to_raw(self.data.add(self.len)) };
        self.len = end;
        Some(())
    }

    /// Returns what has been appended.
    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: These bytes are initialised, and ours alone.
        unsafe { slice::from_raw_parts_mut(self.data, self.len) }
    }

    /// Returns a copy, without sleeping.
    pub fn try_clone(&mut self) -> Option<Self> {
        let mut copy = Self::new(self.capacity as u16)?;
        copy.append((&*self.bytes()).into())?;
        Some(copy)
    }

    /// Returns whether the packet is full, and has a plain IP header and a UDP header.
    pub(super) fn is_complete(&mut self, ipv6: bool) -> bool {
        let (len, full) = (self.len, self.len == self.capacity);
        full && match self.bytes().first() {
            Some(0x45) => !ipv6 && len >= 28,
            Some(0x60..=0x6f) => ipv6 && len >= 48,
            _ => false,
        }
    }

    pub(super) fn into_raw(self) -> *mut bindings::sk_buff {
        ManuallyDrop::new(self.skb).0.as_ptr()
    }
}
