// SPDX-License-Identifier: GPL-2.0

//! The rings that the rxe provider maps (`struct rxe_queue_buf`).

use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Acquire,
            Release, //
        },
        Arc, //
    },
};
use roxe_kernel::{
    mem::SharedBuffer,
    rdma::Sge, //
};
use roxe_proto::{
    abi,
    depth::Shape, //
};

const SLOT_SHIFT: usize = 0;
const INDEX_MASK: usize = 4;
const PRODUCER: usize = 128;
const CONSUMER: usize = 256;
const SLOTS: usize = 384;

/// The most entries that move to a new ring under one hold of a lock.
const MOVE_BATCH: u32 = 1024;

/// A ring. It must not be dropped with interrupts disabled.
pub(crate) struct Ring {
    pub(crate) buffer: Arc<SharedBuffer>,
    pub(crate) shape: Shape,
}

impl Ring {
    /// Allocates an empty ring. May sleep.
    pub(crate) fn new(shape: Shape) -> Result<Self> {
        let buffer = SharedBuffer::new(SLOTS.saturating_add(shape.slots() << shape.slot_shift))?;
        let buffer = Arc::new(buffer, GFP_KERNEL_ACCOUNT)?;
        let ring = Self { buffer, shape };
        ring.store(SLOT_SHIFT, shape.slot_shift);
        ring.store(INDEX_MASK, shape.capacity);
        Ok(ring)
    }

    #[inline(always)]
    fn load(&self, field: usize) -> u32 {
        self.buffer
            .index(field)
            .map_or(0, |index| index.load(Acquire))
    }

    #[inline(always)]
    fn store(&self, field: usize, value: u32) {
        if let Some(index) = self.buffer.index(field) {
            index.store(value, Release);
        }
    }

    /// Returns how many entries the user has produced from `index` on.
    pub(super) fn produced_since(&self, index: u32) -> u32 {
        self.load(PRODUCER).wrapping_sub(index) & self.shape.capacity
    }

    /// Returns how many entries before `index` the user has not consumed.
    pub(super) fn unconsumed_before(&self, index: u32) -> u32 {
        index.wrapping_sub(self.load(CONSUMER)) & self.shape.capacity
    }

    pub(super) fn set_producer(&self, index: u32) {
        self.store(PRODUCER, index & self.shape.capacity);
    }

    pub(super) fn set_consumer(&self, index: u32) {
        self.store(CONSUMER, index & self.shape.capacity);
    }

    /// Returns where byte `offset` of an entry lies in the buffer.
    pub(super) fn at(&self, index: u32, offset: u32) -> usize {
        let slot = ((index & self.shape.capacity) as usize) << self.shape.slot_shift;
        SLOTS.saturating_add(slot).saturating_add(offset as usize)
    }

    /// Copies SGEs from `offset` in an entry.
    #[inline(always)]
    pub(super) fn read_sges(&self, index: u32, mut offset: u32, sges: &mut [Sge]) -> Option<()> {
        for sge in sges {
            let span = abi::decode_sge(&self.buffer.read(self.at(index, offset))?);
            *sge = Sge::user(span.addr, span.len, span.key.0);
            offset = offset.saturating_add(abi::SGE_LEN);
        }
        Some(())
    }

    /// Copies some of the entries before `end` to `new`, and returns whether all are there now.
    ///
    /// `next` is the first entry not copied yet. The entries keep their indices, so `new` must
    /// hold them all.
    pub(super) fn move_entries(&self, new: &Ring, next: &mut u32, end: u32) -> bool {
        for _ in 0..end.wrapping_sub(*next).min(MOVE_BATCH) {
            let entry = self
                .buffer
                .range(self.at(*next, 0), 1 << self.shape.slot_shift);
            entry.and_then(|entry| new.buffer.copy_from(new.at(*next, 0), entry));
            *next = next.wrapping_add(1);
        }
        *next == end
    }
}
