// SPDX-License-Identifier: GPL-2.0

//! Back-pressure: how much a QP may have in the host's queues.
//!
//! As with TCP's small queues, that is what leaves in about two milliseconds. A QP that has reached
//! the limit waits until half has left, and learns the rate from how long that takes.
//!
//! A turn runs with bottom halves off, and until it is over a netdev may be unable to free anything.
//! So the clock starts only if the next turn finds the limit still reached. Otherwise a slow CPU
//! would pass for a slow queue, and get the small batches that cost it most.

use crate::prelude::*;
use roxe_kernel::net::{
    SendBuffer,
    Waiter, //
};

/// The bounds of the limit, in bytes of memory.
const LEAST: u32 = 8 << 10;
const MOST: u32 = 384 << 10;
const WITH_ACKS: u32 = 500 << 10;
/// The first limit, where there is a qdisc.
const FIRST: u32 = 24 << 10;
/// How long half of the limit should take to leave.
const HALF_NS: u64 = 1_000_000;
/// What a packet takes of memory beyond its payload.
const OVERHEAD: u32 = 800;
/// The start of a wait that has not yet outlasted its turn.
const UNTIMED: u64 = 1;

pub(crate) struct Limit {
    bytes: Atomic<u32>,
    /// When the QP began to wait, [`UNTIMED`], or 0.
    since: Atomic<u64>,
    wake: KBox<dyn Fn() + Send + Sync>,
}

impl Waiter for Limit {
    fn wake(&self) {
        let since = self.since.xchg(0, Full);
        if since != 0 {
            let took = match since {
                UNTIMED => 0,
                _ => system::now().saturating_sub(since),
            };
            let bytes = u64::from(peek(&self.bytes))
                .saturating_mul(HALF_NS)
                .checked_div(took.clamp(HALF_NS / 2, 8 * HALF_NS));
            self.bytes
                .store((bytes.unwrap_or(0) as u32).clamp(LEAST, MOST), Relaxed);
        }
        (self.wake)();
    }
}

/// What both sides of a QP have in the host's queues. Dropping the last one may sleep.
#[derive(Clone)]
pub(crate) struct Outlet(pub(super) Arc<SendBuffer<Limit>>);

impl Outlet {
    /// Creates an outlet that calls `wake` for another turn, in any context. May sleep.
    pub(super) fn new(qdisc: bool, wake: impl Fn() + Send + Sync + 'static) -> Result<Self> {
        let limit = Limit {
            bytes: Atomic::new(if qdisc { FIRST } else { MOST }),
            since: Atomic::new(0),
            wake: KBox::new(wake, GFP_KERNEL_ACCOUNT)?,
        };
        SendBuffer::new(limit).map(Self)
    }

    /// Returns the most bytes for one batch.
    #[inline]
    pub(super) fn batch(&self) -> u32 {
        peek(&self.0.waiter.bytes) / 2
    }

    /// Returns how many packets to send at once.
    #[inline]
    pub(super) fn packets(&self, mtu: Mtu) -> u32 {
        let each = mtu.bytes().saturating_add(OVERHEAD);
        self.batch().checked_div(each).unwrap_or(0).max(1)
    }

    /// Returns since when the QP has waited, if it may not send now. It is then woken.
    ///
    /// A packet with no payload, such as an ACK, waits only beyond any limit.
    #[inline]
    pub(super) fn is_full(&self, payload: bool) -> Option<Time> {
        let (limit, queued) = (&self.0.waiter, self.0.queued());
        let (bytes, since) = (peek(&limit.bytes), peek(&limit.since));
        let has_room = if payload {
            queued < bytes && since == 0
        } else {
            queued < WITH_ACKS
        };
        if has_room {
            return None;
        }
        let now = system::now();
        let (start, mark) = match since {
            0 => (now, UNTIMED),
            UNTIMED => (now, now),
            _ => (since, since),
        };
        // If a wake-up has come in between, this wait goes untimed.
        let _ = limit.since.cmpxchg(since, mark, Full);
        if !self.0.wake_below(bytes / 2) {
            limit.since.store(0, Relaxed);
            return None;
        }
        if mark == UNTIMED {
            (limit.wake)();
        }
        Some(Time(start))
    }

    /// Halves the limit, since a queue has overflowed.
    pub(super) fn shrink(&self) {
        self.0.waiter.bytes.store(self.batch().max(LEAST), Relaxed);
    }

    /// Lifts the limit as far as it goes, and returns whether there is room then.
    pub(super) fn widen(&self) -> bool {
        self.0.waiter.bytes.store(MOST, Relaxed);
        self.0.waiter.since.store(0, Relaxed);
        self.is_full(true).is_none()
    }
}
