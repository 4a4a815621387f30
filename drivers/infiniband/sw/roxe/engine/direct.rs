// SPDX-License-Identifier: GPL-2.0

//! The same-host path: runs go from one QP to another by a call, and their payload by one copy.
//!
//! The requester drives both directions. Holding its send lock and its peer's receive lock, it
//! hands over a run and then collects the responses, READ data included. So a READ is charged to
//! whoever asked for it, and cannot time out while its responder waits for a worker.

use super::{
    receiving::RecvSide,
    sending::{
        SendSide,
        Stop, //
    },
    turn::Visit, //
};
use crate::stats::{
    Direction,
    Tally, //
};
use kernel::prelude::*;
use roxe_proto::{
    counter::Counter,
    number::Qpn,
    requester::Outgoing,
    run::Body,
    wire::Packet, //
};

/// The other QP that a turn visits. Its handlers must wait until the send lock is dropped.
#[derive(Default)]
pub(super) struct Neighbour<'a>(Option<Visit<'a>>);

impl<'a> Neighbour<'a> {
    /// Visits QP `number`, if it exists. Fails if another QP must be finished first.
    #[inline(always)]
    pub(super) fn visit(
        &mut self,
        from: &Visit<'a>,
        number: Qpn,
    ) -> Result<Option<&Visit<'a>>, Option<Stop>> {
        match &self.0 {
            Some(visit) if visit.qp.number == number => {}
            Some(visit) if visit.owes_any() => return Err(None),
            _ => {
                let qp = from.qp.device.qps.get(number.get(), from.turn.bh);
                self.0 = qp.map(|qp| from.turn.visit(qp));
            }
        }
        Ok(self.0.as_ref())
    }

    pub(super) fn finish(&mut self) {
        if let Some(visit) = self.0.take() {
            visit.finish();
        }
    }
}

impl<'a> Visit<'a> {
    /// Counts the first `packets` of a run as what they would have been on the wire.
    #[inline(always)]
    fn count_handover(&self, to: &Tally<'_>, packet: &Packet, packets: u32, side: &SendSide) {
        let part;
        let packet = match packets {
            0 => return,
            _ if packets == packet.run.packets => packet,
            _ => {
                let run = packet.run.slice(0, packets, side.mtu);
                part = Packet { run, ..*packet };
                &part
            }
        };
        let bytes = packet.wire_len();
        self.tally.run(Direction::DirectOut, &packet.run, bytes);
        to.run(Direction::DirectIn, &packet.run, bytes);
    }

    /// Hands a run of requests to a QP of this device, and collects the responses.
    pub(super) fn hand_over(
        &self,
        side: &mut SendSide,
        outgoing: &Outgoing,
        packet: &Packet,
        neighbour: &mut Neighbour<'a>,
    ) -> Result<(), Option<Stop>> {
        let (packets, bh) = (packet.run.packets, self.turn.bh);
        let peer = neighbour.visit(self, packet.destination)?;
        self.turn.spend(1, packet.run.len);
        let Some(peer) = peer else {
            let port = self.qp.device.port_tally(bh);
            self.count_handover(&port, packet, packets, side);
            port.add(Counter::DropUnknownQp, packets);
            side.requester
                .sent(&mut side.requests.host(self), outgoing, packets);
            return Ok(());
        };

        let recv = &mut *peer.qp.recv.lock(bh);
        // A responder with another path MTU would cut the run into packets that were never sent.
        let single;
        let (packet, packets) = if recv.mtu == side.mtu {
            (packet, packets)
        } else {
            let run = packet.run.slice(0, 1, side.mtu);
            single = Packet { run, ..*packet };
            (&single, 1)
        };
        let admitted = peer.admits(packet, recv.path.as_ref());
        let mut taken = packets;
        if admitted {
            let scope = self.scope(self.qp.domain);
            let payload = side
                .requests
                .fetched
                .payload(outgoing.index, outgoing.offset, scope);
            recv.on_wire = false;
            taken = peer.execute(recv, packet, &payload);
        }
        self.count_handover(&peer.tally, packet, taken, side);
        side.requester
            .sent(&mut side.requests.host(self), outgoing, taken);
        if admitted {
            self.collect(side, peer, recv)?;
        }
        match taken < packets {
            true => Err(Some(self.later())),
            false => Ok(()),
        }
    }

    /// Collects the responses that earlier turns have left with the peer.
    pub(super) fn collect_responses(
        &self,
        side: &mut SendSide,
        neighbour: &mut Neighbour<'a>,
    ) -> Result<(), Option<Stop>> {
        let direct = !side.on_wire && !self.qp.device.faults.have_cut_port();
        let Some(path) = side.path.filter(|path| path.local && direct) else {
            return Ok(());
        };
        let Some(peer) = neighbour.visit(self, path.qp)? else {
            return Ok(());
        };
        let recv = &mut *peer.qp.recv.lock(self.turn.bh);
        if !recv.on_wire && recv.path.is_some_and(|back| back.qp == self.qp.number) {
            self.collect(side, peer, recv)?;
        }
        Ok(())
    }

    fn collect(
        &self,
        side: &mut SendSide,
        peer: &Visit<'_>,
        recv: &mut RecvSide,
    ) -> Result<(), Stop> {
        let Some(back) = recv.path else {
            return Ok(());
        };
        while let Some((response, payload)) = peer.next_response(recv, true)? {
            let packet = peer.packet(&back, response.run);
            let mut taken = packet.run.packets;
            if back.qp != self.qp.number {
                // The peer is connected to a third QP, which has not asked for this.
                self.tally.add(Counter::DropResponse, taken);
            } else if self.admits(&packet, None) {
                let mut host = side.requests.host_for(self, &payload);
                taken = side.requester.receive(&mut host, &packet.run);
                self.tally.add(Counter::Responses, taken);
            }
            peer.count_handover(&self.tally, &packet, taken, side);
            recv.responder.sent(&response, taken);
            self.turn.spend(0, packet.run.len);
            if taken < packet.run.packets {
                return Err(self.later());
            }
            // An ACK or a NAK comes after all other responses.
            if let Body::Ack(..) = packet.run.body {
                break;
            }
        }
        Ok(())
    }
}
