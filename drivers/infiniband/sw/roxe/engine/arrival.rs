// SPDX-License-Identifier: GPL-2.0

//! Packets become runs, and find their QP. Each that does not is counted under its reason.

use super::{
    transmit::start_icrc,
    turn::Turn, //
};
use crate::{
    device::Device,
    memory::Payload,
    stats::Direction, //
};
use core::convert::Infallible;
use roxe_kernel::{
    net::Skb,
    sync::Bh, //
};
use roxe_proto::{
    counter::Counter,
    number::Qpn,
    run::Service,
    wire::{
        Envelope,
        Gid,
        Packet,
        ICRC_LEN,
        MAX_HEADERS, //
    },
};

/// Copies the bytes of a packet that can be headers.
fn head<'a>(skb: &Skb, buffer: &'a mut [u8; MAX_HEADERS]) -> Option<&'a [u8]> {
    let head = buffer.get_mut(..skb.size().min(MAX_HEADERS))?;
    skb.read(0, head)?;
    Some(head)
}

/// Returns the address that a packet was sent to.
pub(crate) fn destination_of(skb: &Skb) -> Option<Gid> {
    let envelope = Envelope::of(head(skb, &mut [0; MAX_HEADERS])?, skb.size() as u32)?;
    Some(envelope.destination)
}

/// Returns whether the ICRC is right, or `None` if the packet is too short to have one.
fn verify(skb: &Skb, head: &[u8]) -> Option<bool> {
    /// The CRC register after any message that is followed by its own CRC.
    const RESIDUE: u32 = 0xdebb_20e3;

    let (mut crc, covered) = start_icrc(head)?;
    let rest = skb
        .size()
        .checked_sub(covered)
        .filter(|rest| *rest >= ICRC_LEN as usize)?;
    let Ok(()) = skb.pieces(covered, rest, |piece| {
        crc = piece.crc32(crc);
        Ok::<_, Infallible>(())
    })?;
    Some(crc == RESIDUE)
}

/// Parses and verifies a packet. Returns it with the offset of its payload.
fn parse(skb: &Skb) -> Result<(Packet, u32), Counter> {
    let mut buffer = [0; MAX_HEADERS];
    let head = head(skb, &mut buffer).ok_or(Counter::DropMalformed)?;
    let parsed = Packet::parse(head, skb.size() as u32).map_err(|reject| reject.counter());
    // With a bad ICRC, no field of the BTH can be blamed.
    match verify(skb, head) {
        _ if parsed == Err(Counter::DropMalformed) => parsed,
        Some(true) => parsed,
        Some(false) => Err(Counter::DropIcrc),
        None => Err(Counter::DropMalformed),
    }
}

/// Takes a packet from the UDP port.
pub(crate) fn receive(device: &Device, skb: &Skb, bh: &Bh) {
    let (packet, offset) = match parse(skb) {
        Ok(parsed) => parsed,
        Err(reason) => return device.port_tally(bh).add(reason, 1),
    };
    if let Err(reason) = route(device, &packet, &Payload::Packet(skb, offset), skb, bh) {
        let port = device.port_tally(bh);
        port.traffic(Direction::In, &packet);
        port.add(reason, 1);
    }
}

fn route(
    device: &Device,
    packet: &Packet,
    payload: &Payload<'_>,
    skb: &Skb,
    bh: &Bh,
) -> Result<(), Counter> {
    let address = packet.envelope.destination;
    if packet.envelope.is_multicast() {
        if packet.destination != Qpn::MULTICAST || packet.service != Service::Ud {
            return Err(Counter::DropAddress);
        }
        let members = device
            .groups
            .members(address, bh)
            .ok_or(Counter::DropNoGroup)?;
        device.port_tally(bh).traffic(Direction::In, packet);
        for member in members.iter() {
            // A member that has just been destroyed is not owed a copy.
            let _ = deliver(device, member, packet, payload, bh);
        }
        return Ok(());
    }
    // A connected QP checks the addresses against its own.
    if packet.service == Service::Ud && device.gids.find(address, skb.ifindex()).is_none() {
        return Err(Counter::DropAddress);
    }
    deliver(device, packet.destination, packet, payload, bh)
}

fn deliver(
    device: &Device,
    number: Qpn,
    packet: &Packet,
    payload: &Payload<'_>,
    bh: &Bh,
) -> Result<(), Counter> {
    let qp = device
        .qps
        .get(number.get(), bh)
        .ok_or(Counter::DropUnknownQp)?;
    let more = Turn::run(qp, bh, |visit| {
        if number == packet.destination {
            visit.tally.traffic(Direction::In, packet);
        }
        match packet.run.body.is_response() {
            true => visit.take_response(packet, payload),
            false => visit.take_request(packet, payload),
        }
    });
    if more {
        device.fifo.push(qp);
    }
    Ok(())
}
