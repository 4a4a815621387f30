// SPDX-License-Identifier: GPL-2.0

//! The one calculation of queue depth.
//!
//! Sizes are counted in quanta of the smallest slot that a kind of queue can have. The SGE and
//! inline limits give a shift, which says how many quanta one slot takes.

use super::wqe;
use core::fmt;

/// The most SGEs in one request.
pub const MAX_SGES: u32 = 32;
/// The most inline bytes in one request.
pub const MAX_INLINE: u32 = 512;
/// The most requests in a send queue, a receive queue or an SRQ.
pub const MAX_REQUESTS: u32 = (1 << 16) - 1;
/// The most entries in a CQ.
pub const MAX_COMPLETIONS: u32 = (1 << 21) - 1;

/// The slots that a ring never fills, so that equal indices mean empty.
const RESERVED_SLOTS: u32 = 1;
/// The fewest slots in a ring.
const MIN_SLOTS: u32 = 2;

/// A kind of queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A send queue.
    Send,
    /// The receive queue of one QP.
    Receive,
    /// An SRQ.
    SharedReceive,
    /// A CQ.
    Completion,
}

impl Kind {
    /// Returns the bytes of a slot before its SGEs or inline data.
    const fn header(self) -> u32 {
        match self {
            Self::Send => wqe::SEND_HEADER,
            Self::Receive | Self::SharedReceive => wqe::RECV_HEADER,
            Self::Completion => wqe::CQE_LEN,
        }
    }

    /// Returns the limits on entries, SGEs and inline bytes, by their names in the verbs.
    const fn limits(self) -> [(&'static str, u32); 3] {
        match self {
            Self::Send => [
                ("max_qp_wr", MAX_REQUESTS),
                ("max_sge", MAX_SGES),
                ("max_inline_data", MAX_INLINE),
            ],
            Self::Receive => [
                ("max_qp_wr", MAX_REQUESTS),
                ("max_sge", MAX_SGES),
                ("max_inline_data", 0),
            ],
            Self::SharedReceive => [
                ("max_srq_wr", MAX_REQUESTS),
                ("max_srq_sge", MAX_SGES),
                ("max_inline_data", 0),
            ],
            Self::Completion => [
                ("max_cqe", MAX_COMPLETIONS),
                ("max_sge", 0),
                ("max_inline_data", 0),
            ],
        }
    }
}

/// A request beyond one of the device's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OverLimit {
    /// The limit's name in the verbs.
    pub name: &'static str,
    /// The limit.
    pub limit: u32,
    /// What was asked for.
    pub asked: u32,
}

impl OverLimit {
    /// Refuses `asked` if it is above `limit`.
    pub const fn check(name: &'static str, limit: u32, asked: u32) -> Result<(), Self> {
        if asked > limit {
            return Err(Self { name, limit, asked });
        }
        Ok(())
    }
}

impl fmt::Display for OverLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} exceeds {} ({})", self.asked, self.name, self.limit)
    }
}

/// What a ring really holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The entries that fit at once. One more is the number of slots, a power of two, so this is
    /// also the mask for indices.
    pub capacity: u32,
    /// The entries that the consumer is told it may use.
    pub depth: u32,
    /// The base-2 logarithm of the bytes in a slot.
    pub slot_shift: u32,
    /// The SGEs that one request may have.
    pub sges: u32,
    /// The inline bytes that one request may have.
    pub inline: u32,
}

impl Shape {
    /// Returns the smallest ring of `kind` for `entries`, each with `sges` or `inline` bytes.
    pub fn new(kind: Kind, entries: u32, sges: u32, inline: u32) -> Result<Self, OverLimit> {
        let limits = kind.limits();
        for ((name, limit), asked) in limits.into_iter().zip([entries, sges, inline]) {
            OverLimit::check(name, limit, asked)?;
        }
        let [_, (_, max_sges), (_, max_inline)] = limits;

        // The limits keep all of this far from overflow.
        let header = kind.header();
        let quantum_shift = log2_ceil(header);
        let data = sges.saturating_mul(wqe::SGE_LEN).max(inline);
        let slot_shift = log2_ceil(header.saturating_add(data));
        let shift = slot_shift.saturating_sub(quantum_shift);
        let quanta = (entries << shift).saturating_add(RESERVED_SLOTS << shift);
        let quanta = (1u32 << log2_ceil(quanta)).max(MIN_SLOTS << shift);

        let room = (1u32 << slot_shift).saturating_sub(header);
        let capacity = (quanta >> shift).saturating_sub(RESERVED_SLOTS);
        Ok(Self {
            capacity,
            depth: capacity,
            slot_shift,
            sges: (room / wqe::SGE_LEN).min(max_sges),
            inline: room.min(max_inline),
        })
    }

    /// Returns a ring that grants exactly that. It has room for one entry more, so that the driver
    /// can see a send queue overflow before the provider refuses the request.
    pub fn exact(kind: Kind, depth: u32, sges: u32, inline: u32) -> Result<Self, OverLimit> {
        let roomy = Self::new(kind, depth.saturating_add(1), sges, inline);
        let ring = roomy.or_else(|_| Self::new(kind, depth, sges, inline))?;
        Ok(Self {
            depth,
            sges,
            inline,
            ..ring
        })
    }

    /// Returns the number of slots.
    pub const fn slots(&self) -> usize {
        self.capacity.saturating_add(RESERVED_SLOTS) as usize
    }
}

const fn log2_ceil(value: u32) -> u32 {
    u32::BITS.saturating_sub(value.saturating_sub(1).leading_zeros())
}
