// SPDX-License-Identifier: GPL-2.0

//! Packets that have overtaken others within this host.
//!
//! veth and `lo` hand a packet to the backlog of whichever CPU sends it, or runs its qdisc. So a
//! later one can arrive first, which RoCE would answer by resending a whole window. Until the CPUs
//! have handled what they had, a gap proves no loss, and what lies beyond it waits here.

use super::{
    backlog::Backlog,
    turn::Turn, //
};
use crate::{
    memory::Payload,
    port::Sender,
    prelude::*, //
};
use kernel::cpu::CpuId;
use roxe_kernel::net::QueuedPackets;

/// How often the CPUs are looked at, and for how long.
const PERIOD_NS: u64 = 500_000;
const PATIENCE_NS: u64 = 500_000_000;
/// The backlogs that a packet is taken to cross at most: one for each veth on its way.
const HOPS: u8 = 4;

pub(super) struct Early {
    /// In the order of their PSNs.
    packets: Backlog,
    /// Where those may be that are missing before the first.
    among: KVec<QueuedPackets>,
    /// How often they may yet move on to another backlog.
    hops: u8,
    deadline: Time,
}

impl Early {
    /// Begins a wait, if another CPU has packets. Those that this one has came in later.
    fn new() -> Option<KBox<Self>> {
        let mut new = Self {
            packets: Backlog::default(),
            among: KVec::new(),
            hops: HOPS,
            deadline: Time(system::now()).after(PATIENCE_NS),
        };
        new.watch(Some(CpuId::current().as_u32()));
        (!new.among.is_empty()).then(|| KBox::new(new, GFP_NOWAIT | __GFP_NOWARN).ok())?
    }

    fn watch(&mut self, but: Option<u32>) {
        self.hops = self.hops.saturating_sub(1);
        // For lack of memory a CPU goes unwatched, which costs a resend at worst.
        let _ = QueuedPackets::all()
            .filter(|queued| Some(queued.cpu()) != but)
            .try_for_each(|queued| self.among.push(queued, GFP_NOWAIT | __GFP_NOWARN));
    }

    fn may_wait(&mut self) -> bool {
        self.among.retain(|queued| queued.are_pending());
        if self.among.is_empty() && self.hops > 0 {
            self.watch(None);
        }
        !self.among.is_empty() && Time(system::now()) < self.deadline
    }
}

/// A side of a QP, which takes packets from the wire.
pub(super) trait Receiver {
    fn early(&mut self) -> &mut Option<KBox<Early>>;

    /// Returns whether the run would be taken for a sign of loss.
    fn is_ahead(&self, run: &Run) -> bool;

    fn take(&mut self, turn: &Turn<'_>, packet: &Packet, payload: &Payload<'_>);

    /// Takes a run, or keeps it until those before it have come.
    #[inline]
    fn arrive(&mut self, turn: &Turn<'_>, packet: &Packet, payload: &Payload<'_>, mtu: Mtu) {
        if self.is_ahead(&packet.run) {
            if keep(self.early(), turn, packet, payload, mtu).is_some() {
                return;
            }
            self.release(turn, true);
        }
        self.take(turn, packet, payload);
        if self.early().is_some() {
            self.release(turn, false);
        }
    }

    /// Takes the packets that wait, if their predecessors cannot come any more.
    #[inline]
    fn look_again(&mut self, turn: &Turn<'_>) {
        match self.early().as_mut().map(|early| early.may_wait()) {
            Some(true) => turn.wake_at(Time(system::now()).after(PERIOD_NS)),
            Some(false) => self.release(turn, true),
            None => {}
        }
    }

    /// Takes those that are no longer ahead, or `all`.
    #[cold]
    fn release(&mut self, turn: &Turn<'_>, all: bool) {
        let Some(mut early) = self.early().take() else {
            return;
        };
        let mut offer = |packet: &Packet, payload: &Payload<'_>| {
            let due = all || !self.is_ahead(&packet.run);
            due.then(|| self.take(turn, packet, payload))
                .map_or(0, |()| 1)
        };
        while !early.packets.is_empty() && early.packets.replay_first(turn, &mut offer).is_ok() {
            // What is missing before the next may have been sent since the wait began.
            early.hops = HOPS;
        }
        *self.early() = (!early.packets.is_empty()).then_some(early);
    }
}

/// Keeps a run, if its predecessors may still come and there is room.
#[cold]
fn keep(
    early: &mut Option<KBox<Early>>,
    turn: &Turn<'_>,
    whole: &Packet,
    payload: &Payload<'_>,
    mtu: Mtu,
) -> Option<()> {
    match early {
        Some(early) => early.may_wait().then_some(())?,
        None => *early = Some(Early::new()?),
    }
    turn.wake_at(Time(system::now()).after(PERIOD_NS));
    early.as_mut()?.packets.insert(turn, whole, payload, mtu)
}
