// SPDX-License-Identifier: GPL-2.0

//! Injected faults of packets. They stand for the network, so the QP counts each as sent once.

use super::{
    sending::SendSide,
    turn::Visit,
    Qp, //
};
use crate::device::Path;
use kernel::{
    prelude::*,
    sync::atomic::Relaxed, //
};
use roxe_kernel::{
    net::{
        Frame,
        Undelivered, //
    },
    sync::{
        peek,
        Bh, //
    },
};
use roxe_proto::{
    faults::{
        Action,
        Occasion,
        Op, //
    },
    time::Time,
    wire::ICRC_LEN,
};

/// Two send windows, and as many responses.
const MAX_HELD_BY_QP: usize = 1024;
const MAX_HELD_BY_DEVICE: u32 = 16384;
/// How long a packet waits to be overtaken. It is below the usual ACK timeout of 67 ms.
const REORDER_WAIT_NS: u64 = 50_000_000;

struct HeldPacket {
    frame: Frame,
    path: Path,
    due: Time,
    /// Whether it leaves early, after the QP's next packet.
    gives_way: bool,
}

/// The packets that a QP holds back, by the time they are due.
#[derive(Default)]
pub(super) struct Held(KVec<KBox<HeldPacket>>);

impl Qp {
    /// Takes the first held packet that is `wanted`.
    fn take_held(&self, bh: &Bh, wanted: impl Fn(&HeldPacket) -> bool) -> Option<HeldPacket> {
        let held = &mut self.target.held.lock(bh).0;
        let place = held.iter().position(|packet| wanted(packet))?;
        let packet = held.remove(place).ok()?;
        self.target.holding.store(!held.is_empty(), Relaxed);
        self.device.faults.held.fetch_sub(1, Relaxed);
        Some(KBox::into_inner(packet))
    }

    /// Loses the held packets. The caller holds both locks.
    pub(super) fn forget_held(&self, bh: &Bh) {
        let held = core::mem::take(&mut self.target.held.lock(bh).0);
        self.target.holding.store(false, Relaxed);
        let count = held.len() as u32;
        self.device.faults.held.fetch_sub(count, Relaxed);
    }
}

impl Visit<'_> {
    /// Returns whether rules keep the QP's requests off the same-host path.
    #[inline]
    pub(super) fn is_diverted(&self, side: &SendSide) -> bool {
        self.qp.device.faults.are_armed() && self.needs_packets(side)
    }

    #[cold]
    fn needs_packets(&self, side: &SendSide) -> bool {
        let device = &self.qp.device;
        let selected = |qp: &Qp| device.faults.need_packets(&qp.target.subject, qp.service);
        let peer = |path: Path| device.qps.get(path.qp.get(), self.turn.bh);
        device.faults.have_cut_port()
            || selected(self.qp)
            || side.path.and_then(peer).is_some_and(|qp| selected(&qp))
    }

    /// Sends a packet as the rules say.
    #[cold]
    pub(super) fn tamper(&self, path: &Path, op: Op, mut frame: Frame) -> Result<(), Undelivered> {
        let (qp, bh) = (self.qp, self.turn.bh);
        let action = qp.decide(Occasion::Packet(op), bh);
        let overtaken = qp.take_held(bh, |packet| packet.gives_way);
        let result = match action {
            Some(Action::Drop) => Ok(()),
            Some(Action::Delay(nanos)) => self.hold(path, frame, nanos, false),
            // Two hits in a row swap their packets.
            Some(Action::Reorder) if overtaken.is_none() => {
                self.hold(path, frame, REORDER_WAIT_NS, true)
            }
            Some(Action::Duplicate) => {
                let copy = frame.try_clone().ok_or(Undelivered::Full);
                self.emit(path, frame).inspect(|()| {
                    self.count_if_unsent(copy.and_then(|copy| self.emit(path, copy)));
                })
            }
            Some(Action::Corrupt) => {
                if let Some(byte) = frame.head().iter_mut().nth_back(ICRC_LEN as usize) {
                    *byte ^= 1;
                }
                self.emit(path, frame)
            }
            _ => self.emit(path, frame),
        };
        if let Some(packet) = overtaken {
            self.count_if_unsent(self.emit(&packet.path, packet.frame));
        }
        result
    }

    fn count_if_unsent(&self, result: Result<(), Undelivered>) {
        if let Err(reason) = result {
            self.count_unsent(reason, 1);
        }
    }

    /// Keeps a packet for the QP's alarm to send. Beyond the limits, it is lost.
    fn hold(
        &self,
        path: &Path,
        frame: Frame,
        nanos: u64,
        gives_way: bool,
    ) -> Result<(), Undelivered> {
        let (target, total) = (&self.qp.target, &self.qp.device.faults.held);
        let (due, flags) = (self.now().after(nanos), GFP_NOWAIT | __GFP_NOWARN);
        let packet = HeldPacket {
            frame,
            path: *path,
            due,
            gives_way,
        };
        let packet = KBox::new(packet, flags).map_err(|_| Undelivered::Refused)?;
        {
            let held = &mut target.held.lock(self.turn.bh).0;
            let full = held.len() >= MAX_HELD_BY_QP || total.load(Relaxed) >= MAX_HELD_BY_DEVICE;
            let place = held.partition_point(|other| other.due <= due);
            if full
                || held.reserve(1, flags).is_err()
                || held.insert_within_capacity(place, packet).is_err()
            {
                return Err(Undelivered::Refused);
            }
            total.fetch_add(1, Relaxed);
            target.holding.store(true, Relaxed);
        }
        self.wake_at(Some(due));
        Ok(())
    }

    /// Sends the held packets that are due. The caller holds one of the QP's locks.
    #[inline]
    pub(super) fn release_held(&self) {
        let (qp, bh) = (self.qp, self.turn.bh);
        if !peek(&qp.target.holding) {
            return;
        }
        let now = self.now();
        while let Some(packet) = qp.take_held(bh, |held| held.due <= now && !self.turn.is_over()) {
            self.turn.spend(1, 0);
            self.count_if_unsent(self.emit(&packet.path, packet.frame));
        }
        let next = qp.target.held.lock(bh).0.first().map(|packet| packet.due);
        self.wake_at(next);
    }
}
