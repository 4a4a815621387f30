// SPDX-License-Identifier: GPL-2.0

//! Packets being built, from their IP header on.

use super::skb::Owned;
use crate::{
    bindings,
    mem::Range, //
};
use core::{
    mem::ManuallyDrop,
    num::NonZeroU16,
    ptr::NonNull,
    slice, //
};
use kernel::page::PAGE_SIZE;

/// A packet being built, or a batch of them behind one IP and one UDP header.
///
/// It starts with a contiguous head, and grows by page fragments. Nothing here sleeps.
///
/// # Invariants
///
/// - `skb` is not shared, and its first `len` bytes are initialised.
/// - Its first `head_len` bytes start at `head`.
/// - The `room` bytes at `next` are in `skb`, and are all that follows its first `len`.
pub struct Frame {
    skb: Owned,
    head: *mut u8,
    next: *mut u8,
    head_len: u16,
    len: u16,
    room: u16,
    expected: u16,
    batch: Option<NonZeroU16>,
}

// SAFETY: The skb is ours alone, and may be sent or freed from any thread.
unsafe impl Send for Frame {}

impl Frame {
    /// Allocates a head of `head_len` bytes, for a frame that is `expected` to grow that long.
    #[inline]
    pub fn new(head_len: u16, expected: u16) -> Option<Self> {
        // SAFETY: The helper only allocates.
        let skb = NonNull::new(unsafe { bindings::roxe_skb_alloc(head_len.into()) })?;
        // SAFETY: The skb has that much room.
        let head = unsafe { bindings::skb_put(skb.as_ptr(), head_len.into()) }.cast();
        Some(Self {
            skb: Owned(skb),
            head,
            next: head,
            head_len,
            len: 0,
            room: head_len,
            expected,
            batch: None,
        })
    }

    /// Adds room to a frame that has none.
    fn extend(&mut self) -> Option<()> {
        let wanted = match self.expected.saturating_sub(self.len) {
            0 => PAGE_SIZE,
            rest => rest.into(),
        };
        let most = u16::MAX.checked_sub(self.len).filter(|most| *most > 0)?;
        let mut len = wanted.min(most.into()) as u32;
        // SAFETY: The skb is ours and full, and `len` is not 0. The helper can only lower it.
        let room = unsafe { bindings::roxe_skb_extend(self.skb.0.as_ptr(), &mut len) };
        (self.next, self.room) = (NonNull::new(room)?.as_ptr().cast(), len as u16);
        Some(())
    }

    /// Appends bytes, and shows `copied` the pieces of the copy, which no one else can change.
    ///
    /// Returns `None` if memory is short or the bytes do not fit. Some may have been appended.
    #[inline(always)]
    pub fn append(&mut self, mut bytes: Range<'_>, mut copied: impl FnMut(&[u8])) -> Option<()> {
        while !bytes.is_empty() {
            if self.room == 0 {
                self.extend()?;
            }
            let part = bytes.take_front(self.room.into());
            let len = part.len();
            // SAFETY: The `len` bytes at `next` are ours alone, and initialised by the copy.
            unsafe {
                part.copy_to_raw(self.next);
                copied(slice::from_raw_parts(self.next, len));
                self.skip(len);
            }
        }
        Some(())
    }

    /// Appends a few bytes of our own, as [`Self::append`] does.
    #[inline(always)]
    pub fn put<const N: usize>(&mut self, bytes: [u8; N]) -> Option<()> {
        if N > self.room.into() {
            return self.put_across(&bytes);
        }
        // SAFETY: The `N` bytes at `next` are ours alone.
        unsafe {
            self.next.cast::<[u8; N]>().write(bytes);
            self.skip(N);
        }
        Some(())
    }

    #[cold]
    fn put_across(&mut self, bytes: &[u8]) -> Option<()> {
        self.append(bytes.into(), |_| ())
    }

    /// # Safety
    ///
    /// The first `len` bytes of the room have been initialised.
    #[inline(always)]
    unsafe fn skip(&mut self, len: usize) {
        self.next = self.next.wrapping_add(len);
        self.room = self.room.wrapping_sub(len as u16);
        self.len = self.len.wrapping_add(len as u16);
    }

    /// Returns what has been appended to the head.
    #[inline]
    pub fn head(&mut self) -> &mut [u8] {
        // SAFETY: These bytes are initialised, and ours alone.
        unsafe { slice::from_raw_parts_mut(self.head, self.len.min(self.head_len).into()) }
    }

    /// Returns a copy of a frame that lies in its head.
    pub fn try_clone(&mut self) -> Option<Self> {
        let mut copy = Self::new(self.head_len, self.head_len)?;
        copy.append((&*self.head()).into(), |_| ())?;
        (copy.len == self.len).then_some(copy)
    }

    /// Ends the frame after `len` bytes at most. With `batch`, all that follows the UDP header is
    /// datagrams of that size, and perhaps a shorter one.
    #[inline]
    pub fn finish(&mut self, len: u16, batch: Option<NonZeroU16>) -> Option<()> {
        let len = len.min(self.len);
        if len < self.len || self.room > 0 {
            // SAFETY: The skb is ours. It is no clone, so what stays does not move.
            if unsafe { bindings::roxe_skb_trim(self.skb.0.as_ptr(), len.into()) } != 0 {
                return None;
            }
        }
        (self.len, self.room) = (len, 0);
        (self.head_len, self.batch) = (self.head_len.min(len), batch);
        Some(())
    }

    /// Returns the skb and the size of its datagrams, if it is full, starts with a plain IP header
    /// of this family and a UDP header, and has more than one datagram if it is a batch.
    #[inline]
    pub(super) fn into_raw(
        mut self,
        ipv6: bool,
    ) -> Option<(*mut bindings::sk_buff, Option<NonZeroU16>)> {
        let headers: u16 = match (self.head().first()?, ipv6) {
            (0x45, false) => 28,
            (0x60..=0x6f, true) => 48,
            _ => return None,
        };
        let (payload, batch) = (self.len.checked_sub(headers)?, self.batch);
        (self.room == 0 && self.head_len >= headers && batch.is_none_or(|b| payload > b.get()))
            .then(|| (ManuallyDrop::new(self.skb).0.as_ptr(), batch))
    }
}
