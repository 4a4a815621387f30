// SPDX-License-Identifier: GPL-2.0

//! How the receive side of a checked QP lets a message's first bytes land before its last.

use super::{
    host::Host,
    RecvSide, //
};
use crate::{
    checks::Pauses,
    engine::{
        due::Due,
        turn::{
            Stop,
            Turn, //
        },
    },
    memory::Payload,
    port::Sender,
    prelude::*, //
};

impl RecvSide {
    /// Executes a run that has come by a call, unless it is `followed` at once by another. Returns
    /// how many packets are dealt with, and when the requester is to bring the last one again.
    #[cold]
    pub(super) fn execute_direct(
        &mut self,
        turn: &Turn<'_>,
        packet: &Packet,
        payload: &Payload<'_>,
        followed: bool,
    ) -> (u32, Option<Time>) {
        let again = self
            .pauses
            .as_ref()
            .filter(|pauses| pauses.is_again(&packet.run));
        if let Some(until) = again
            .and_then(|pauses| pauses.until())
            .filter(|_| !followed)
        {
            return (0, Some(until));
        }
        self.resume(turn, false);
        match followed {
            true => (self.execute(turn, packet, payload), None),
            false => self.execute_slowly(turn, packet, payload, true),
        }
    }

    /// Executes a run from the wire. Returns how many packets are dealt with. The caller keeps the
    /// rest in the backlog.
    #[cold]
    pub(super) fn execute_arrived(
        &mut self,
        turn: &Turn<'_>,
        packet: &Packet,
        payload: &Payload<'_>,
    ) -> u32 {
        let resend = self
            .pauses
            .as_ref()
            .is_some_and(|pauses| pauses.is_again(&packet.run));
        self.resume(turn, resend);
        let (taken, until) = self.execute_slowly(turn, packet, payload, false);
        until.inspect(|until| turn.wake_at(*until));
        taken
    }

    /// Returns whether the packet in the backlog is to wait on.
    #[inline]
    pub(super) fn is_paused(&self, turn: &Turn<'_>) -> bool {
        let until = self.pauses.as_ref().and_then(|pauses| pauses.until());
        until.inspect(|until| turn.wake_at(*until)).is_some()
    }

    /// Ends the pause, since another run has come.
    fn resume(&mut self, turn: &Turn<'_>, resend: bool) {
        if self
            .pauses
            .as_mut()
            .is_some_and(|pauses| pauses.end(resend))
        {
            let replayed = self.packets.backlog.replay_first(turn, |packet, payload| {
                let mut host =
                    Host::new(turn, &mut self.receive).receiving(packet, payload, &mut self.pauses);
                self.responder.receive(&mut host, &packet.run)
            });
            if replayed == Err(Stop::Worker) {
                turn.owe(Due::Turn);
            }
        }
    }

    /// Executes a run, but perhaps only the first bytes of its last packet. Then it also returns
    /// the end of the pause.
    fn execute_slowly(
        &mut self,
        turn: &Turn<'_>,
        packet: &Packet,
        payload: &Payload<'_>,
        direct: bool,
    ) -> (u32, Option<Time>) {
        let checked = self.pauses.as_mut().zip(turn.qp.checks.as_ref());
        let chosen =
            checked.and_then(|(pauses, checks)| pauses.choose(checks, &packet.run, direct));
        let Some((nanos, early)) = chosen.filter(|_| self.packets.backlog.is_empty()) else {
            return (self.execute(turn, packet, payload), None);
        };

        let before = packet.run.packets.saturating_sub(1);
        if before > 0 {
            // With an ACK for these, the requester has no timer running meanwhile.
            let mut head = packet.slice(0, before, self.mtu);
            head.run.ack_request = packet.run.ack_request;
            let taken = self.execute(turn, &head, payload);
            if taken < before {
                return (taken, None);
            }
        }
        // The responder takes a payload that ends too soon as one whose rest comes later.
        let (last, mut bytes) = (packet.slice(before, 1, self.mtu), [0; Pauses::EARLY]);
        let bytes = bytes.get_mut(..early).unwrap_or_default();
        if payload.copy(0, bytes).is_err() {
            return (before, None);
        }
        if self.execute(turn, &last, &Payload::Bytes(bytes)) > 0 {
            return (packet.run.packets, None);
        }
        let pauses = self.pauses.as_mut().filter(|_| turn.later() != Stop::Page);
        (
            before,
            pauses.map(|pauses| pauses.start(last.run, bytes, nanos)),
        )
    }
}
