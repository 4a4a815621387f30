// SPDX-License-Identifier: GPL-2.0

//! Packets that wait for an on-demand page, with all that arrived behind them.

use super::{
    sending::Stop,
    turn::Visit, //
};
use crate::memory::Payload;
use kernel::prelude::*;
use roxe_proto::{
    counter::Counter,
    memory::Fault,
    number::Mtu,
    wire::Packet, //
};

/// Two of our own send windows. Beyond that, a reliable peer resends.
const MAX_PARKED: usize = 512;

#[derive(Default)]
pub(super) struct Parked(KVec<KBox<(Packet, KVec<u8>)>>);

impl Parked {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Keeps a copy of a packet, or counts it as dropped.
    #[cold]
    pub(super) fn park(&mut self, visit: &Visit<'_>, packet: &Packet, payload: &Payload<'_>) {
        let room = self.0.len() < MAX_PARKED && packet.run.len <= Mtu::MAX.bytes();
        if !room || self.push(packet, payload).is_err() {
            visit.tally.add(Counter::DropBacklog, 1);
        }
    }

    fn push(&mut self, packet: &Packet, payload: &Payload<'_>) -> Result {
        let flags = GFP_NOWAIT | __GFP_NOWARN;
        let mut bytes = KVec::zeroed(packet.run.len as usize, flags)?;
        let mut rest = bytes.as_mut_slice();
        let copied = payload.read(0, packet.run.len, &mut |piece| {
            let split = core::mem::take(&mut rest).split_at_mut_checked(piece.len());
            let (part, after) = split.ok_or(Fault::Later)?;
            rest = after;
            piece.read(part).ok_or(Fault::Later)
        });
        copied.map_err(|_| EFAULT)?;
        Ok(self.0.push(KBox::new((*packet, bytes), flags)?, flags)?)
    }

    /// Offers the packets to `take` in order, for as long as it deals with them.
    #[inline]
    pub(super) fn replay(
        &mut self,
        visit: &Visit<'_>,
        mut take: impl FnMut(&Packet, &Payload<'_>) -> bool,
    ) -> Result<(), Stop> {
        while let Some((packet, bytes)) = self.0.first().map(|first| &**first) {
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
