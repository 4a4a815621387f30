// SPDX-License-Identifier: GPL-2.0

//! The packets that rules make a QP hold back.

use crate::prelude::*;
use roxe_kernel::net::{
    Frame,
    Undelivered, //
};

/// Two send windows, and as many responses.
const MAX_BY_QP: usize = 1024;
const MAX_BY_DEVICE: u32 = 16384;

pub(super) struct HeldPacket {
    pub(super) frame: Frame,
    pub(super) path: Path,
    pub(super) due: Time,
    /// Whether it leaves early, after the QP's next packet.
    pub(super) gives_way: bool,
}

/// The packets of one QP, by the time they are due. `total` counts those of its device.
#[derive(Default)]
pub(super) struct Held(KVec<KBox<HeldPacket>>);

impl Held {
    /// Returns when the first packet is due, if there is one.
    pub(super) fn next_due(&self) -> Option<Time> {
        self.0.first().map(|packet| packet.due)
    }

    /// Keeps a packet. Beyond the limits, it is lost.
    pub(super) fn push(
        &mut self,
        packet: HeldPacket,
        total: &Atomic<u32>,
    ) -> Result<(), Undelivered> {
        let flags = GFP_NOWAIT | __GFP_NOWARN;
        let place = self.0.partition_point(|other| other.due <= packet.due);
        let packet = KBox::new(packet, flags).map_err(|_| Undelivered::Refused)?;
        if self.0.len() >= MAX_BY_QP
            || total.load(Relaxed) >= MAX_BY_DEVICE
            || self.0.reserve(1, flags).is_err()
            || self.0.insert_within_capacity(place, packet).is_err()
        {
            return Err(Undelivered::Refused);
        }
        total.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Takes the first packet that is `wanted`.
    pub(super) fn take(
        &mut self,
        total: &Atomic<u32>,
        wanted: impl Fn(&HeldPacket) -> bool,
    ) -> Option<HeldPacket> {
        let place = self.0.iter().position(|packet| wanted(packet))?;
        let packet = self.0.remove(place).ok()?;
        total.fetch_sub(1, Relaxed);
        Some(KBox::into_inner(packet))
    }

    /// Loses all packets.
    pub(super) fn clear(&mut self, total: &Atomic<u32>) {
        total.fetch_sub(core::mem::take(&mut self.0).len() as u32, Relaxed);
    }
}
