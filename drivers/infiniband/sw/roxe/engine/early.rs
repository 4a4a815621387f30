// SPDX-License-Identifier: GPL-2.0

//! Packets that have overtaken others within this host.
//!
//! veth and `lo` hand a packet to the backlog of whichever CPU sends it, or runs its qdisc. So a
//! later one can arrive first, which RoCE would answer by resending a whole window. While another
//! CPU has a backlog, a gap proves no loss, and what lies beyond it waits here.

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
use roxe_kernel::net;

/// How often the other CPUs are looked at, and for how long.
const PERIOD_NS: u64 = 500_000;
const PATIENCE_NS: u64 = 20_000_000;

pub(super) struct Early {
    /// In the order of their PSNs.
    packets: Backlog,
    /// Where the first arrived. That CPU's backlog has only later ones.
    cpu: CpuId,
    deadline: Time,
}

impl Early {
    fn may_wait(&self) -> bool {
        Time(system::now()) < self.deadline && net::has_backlog_besides(self.cpu)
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
        match self.early().as_ref().map(|early| early.may_wait()) {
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
        while !early.packets.is_empty() && early.packets.replay_first(turn, &mut offer).is_ok() {}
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
    let now = Time(system::now());
    let new = Early {
        packets: Backlog::default(),
        cpu: CpuId::current(),
        deadline: now.after(PATIENCE_NS),
    };
    early.as_deref().unwrap_or(&new).may_wait().then_some(())?;
    if early.is_none() {
        *early = KBox::new(new, GFP_NOWAIT | __GFP_NOWARN).ok();
    }
    turn.wake_at(now.after(PERIOD_NS));
    early.as_mut()?.packets.insert(turn, whole, payload, mtu)
}
