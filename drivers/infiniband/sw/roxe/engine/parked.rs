// SPDX-License-Identifier: GPL-2.0

//! Packets that wait for an on-demand page, with all that arrived behind them.

use super::{
    sending::Stop,
    turn::Visit, //
};
use crate::{
    device::{
        Device,
        Resource,
        Ticket, //
    },
    memory::Payload,
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use roxe_proto::{
    counter::Counter,
    memory::Fault,
    number::Mtu,
    wire::Packet, //
};

/// Two of our own send windows. Beyond that, a reliable peer resends.
const MAX_PARKED: usize = 512;

struct Waiting {
    packet: Packet,
    bytes: KVec<u8>,
    _ticket: Option<Ticket>,
}

#[derive(Default)]
pub(super) struct Parked(KVec<KBox<Waiting>>);

impl Parked {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Keeps a copy of each packet of a run from number `first` on, or counts it as dropped.
    #[cold]
    pub(super) fn park(
        &mut self,
        visit: &Visit<'_>,
        (whole, first): (&Packet, u32),
        payload: &Payload<'_>,
        mtu: Mtu,
    ) {
        for index in first..whole.run.packets {
            let run = whole.run.slice(index, 1, mtu);
            let room = self.0.len() < MAX_PARKED && run.len <= Mtu::MAX.bytes();
            let (packet, device) = (Packet { run, ..*whole }, &visit.qp.device);
            if !room || self.push(device, packet, payload, mtu.span(index)).is_err() {
                visit.tally.add(Counter::DropBacklog, 1);
            }
        }
    }

    fn push(
        &mut self,
        device: &Arc<Device>,
        packet: Packet,
        payload: &Payload<'_>,
        from: u32,
    ) -> Result {
        let _ticket = Ticket::take(device, Resource::Parked, true)?;
        let flags = GFP_NOWAIT | __GFP_NOWARN;
        let mut bytes = KVec::zeroed(packet.run.len as usize, flags)?;
        let mut rest = bytes.as_mut_slice();
        let copied = payload.read(from, packet.run.len, &mut |piece| {
            let split = core::mem::take(&mut rest).split_at_mut_checked(piece.len());
            let (part, after) = split.ok_or(Fault::Later)?;
            rest = after;
            piece.read(part).ok_or(Fault::Later)
        });
        copied.map_err(|_| EFAULT)?;
        Ok(self.0.push(
            KBox::new(
                Waiting {
                    packet,
                    bytes,
                    _ticket,
                },
                flags,
            )?,
            flags,
        )?)
    }

    /// Offers the packets to `take` in order, for as long as it deals with them.
    #[inline]
    pub(super) fn replay(
        &mut self,
        visit: &Visit<'_>,
        mut take: impl FnMut(&Packet, &Payload<'_>) -> bool,
    ) -> Result<(), Stop> {
        while let Some(Waiting { packet, bytes, .. }) = self.0.first().map(|first| &**first) {
            if visit.turn.is_over() {
                return Err(Stop::Worker);
            }
            visit.turn.spend(1, packet.run.len);
            if !take(packet, &Payload::Bytes(bytes)) {
                return Err(visit.later());
            }
            let _ = self.0.remove(0);
        }
        Ok(())
    }
}
