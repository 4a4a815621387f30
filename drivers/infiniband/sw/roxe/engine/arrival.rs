// SPDX-License-Identifier: GPL-2.0

//! Packets become runs, and find their QP. Each that does not is counted under its reason.

use super::{
    batch::start_icrc,
    turn::Turn, //
};
use crate::{
    device::Device,
    memory::Payload,
    stats::{
        Direction,
        Tally, //
    },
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
        batch,
        Envelope,
        Gid,
        Packet,
        ICRC_LEN,
        MAX_HEADERS, //
    },
};

/// The first bytes of an skb: all that can be headers.
struct Head {
    bytes: [u8; MAX_HEADERS],
    len: usize,
}

impl Head {
    #[inline(always)]
    fn of(skb: &Skb) -> Self {
        let (mut bytes, len) = ([0; MAX_HEADERS], MAX_HEADERS.min(skb.size() as usize));
        let read = bytes.get_mut(..len).and_then(|head| skb.read(0, head));
        Self {
            bytes,
            len: read.map_or(0, |()| len),
        }
    }

    fn get(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }
}

/// Returns the address that a packet was sent to.
pub(crate) fn destination_of(skb: &Skb) -> Option<Gid> {
    Some(Envelope::of(Head::of(skb).get(), skb.size())?.destination)
}

/// A packet of an skb, as if it had headers of its own.
struct Single<'a> {
    skb: &'a Skb,
    head: &'a [u8],
    len: u32,
    /// What to add to an offset in the packet, beyond its UDP header, to get that in the skb.
    shift: u32,
}

impl Single<'_> {
    /// Returns whether the ICRC is right, or `None` if the packet is too short to have one.
    #[inline(always)]
    fn verify(&self) -> Option<bool> {
        /// The CRC register after any message that is followed by its own CRC.
        const RESIDUE: u32 = 0xdebb_20e3;

        let (mut crc, covered) = start_icrc(self.head)?;
        let rest = self.len.checked_sub(covered as u32);
        let rest = rest.filter(|rest| *rest >= ICRC_LEN)?;
        let start = self.shift.saturating_add(covered as u32);
        let Ok(()) = self.skb.pieces(start, rest, |piece| {
            crc = piece.crc32(crc);
            Ok::<_, Infallible>(())
        })?;
        Some(crc == RESIDUE)
    }

    /// Parses and verifies the packet. Returns it with the offset of its payload in the skb.
    fn parse(&self) -> Result<(Packet, u32), Counter> {
        let parsed = Packet::parse(self.head, self.len).map_err(|reject| reject.counter());
        // With a bad ICRC, no field of the BTH can be blamed.
        match self.verify() {
            _ if matches!(parsed, Err(Counter::DropMalformed)) => Err(Counter::DropMalformed),
            Some(true) => parsed.map(|(packet, at)| (packet, at.saturating_add(self.shift))),
            Some(false) => Err(Counter::DropIcrc),
            None => Err(Counter::DropMalformed),
        }
    }
}

/// The good packets of an skb. The others are counted on the way.
pub(super) struct Arrivals<'a> {
    skb: &'a Skb,
    head: &'a Head,
    port: Tally<'a>,
    /// The packet at hand, and the offset of its payload.
    current: Option<(Packet, u32)>,
    /// The number of the next packet of a batch, or `None` if there is no other.
    next: Option<u16>,
}

impl Arrivals<'_> {
    /// Moves on to the next good packet.
    fn advance(&mut self) {
        self.current = None;
        while let Some(index) = self.next.take() {
            let parsed = self.parse(index).unwrap_or(Err(Counter::DropMalformed));
            match parsed {
                Ok(packet) => return self.current = Some(packet),
                Err(reason) => self.port.add(reason, 1),
            }
        }
    }

    #[inline(always)]
    fn parse(&mut self, index: u16) -> Option<Result<(Packet, u32), Counter>> {
        let mut single = Single {
            skb: self.skb,
            head: self.head.get(),
            len: self.skb.size(),
            shift: 0,
        };
        let mut buffer = self.head.bytes;
        if let Some(stride) = self.skb.batch().map(|stride| u32::from(stride.get())) {
            let shared = batch::shared_len(single.head)?;
            single.shift = stride.checked_mul(index.into())?;
            let (rest, whole) = (
                single.len.checked_sub(single.shift)?,
                stride.checked_add(shared as u32)?,
            );
            self.next = index.checked_add(1).filter(|_| rest > whole);
            single.len = rest.min(whole);

            let head = buffer.get_mut(..MAX_HEADERS.min(single.len as usize))?;
            let own = single.shift.checked_add(shared as u32)?;
            self.skb.read(own, head.get_mut(shared..)?)?;
            batch::single_out(head, index, single.len.try_into().ok()?)?;
            single.head = head;
        }
        Some(single.parse())
    }

    /// Gives `each` the packet at hand, and those right behind it that go to the same place.
    #[inline(always)]
    pub(super) fn take_alike(&mut self, mut each: impl FnMut(&Packet, &Payload<'_>)) {
        let place = |p: &Packet| (p.destination, p.service, p.run.body.is_response());
        let first = self.current.as_ref().map(|(packet, _)| place(packet));
        while let Some((packet, offset)) = &self.current {
            if Some(place(packet)) != first {
                break;
            }
            each(packet, &Payload::Packet(self.skb, *offset));
            self.advance();
        }
    }

    /// Returns the packet at hand by itself.
    fn only_current(&self) -> Self {
        Self {
            next: None,
            ..*self
        }
    }
}

/// Takes a packet, or a batch, from the UDP port.
pub(crate) fn receive(device: &Device, skb: &Skb, bh: &Bh) {
    let (head, port) = (Head::of(skb), device.port_tally(bh));
    let mut arrivals = Arrivals {
        skb,
        head: &head,
        port,
        current: None,
        next: Some(0),
    };
    arrivals.advance();
    while arrivals.current.is_some() {
        if let Err(reason) = route(device, &mut arrivals, bh) {
            arrivals.take_alike(|packet, _| {
                port.traffic(Direction::In, packet);
                port.add(reason, 1);
            });
        }
    }
}

/// Delivers the packet at hand, and perhaps more, unless it gives a reason to drop them.
fn route(device: &Device, arrivals: &mut Arrivals<'_>, bh: &Bh) -> Result<(), Counter> {
    let Some((packet, _)) = &arrivals.current else {
        return Ok(());
    };
    let address = packet.envelope.destination;
    if packet.envelope.is_multicast() {
        if packet.destination != Qpn::MULTICAST || packet.service != Service::Ud {
            return Err(Counter::DropAddress);
        }
        let members = device
            .groups
            .members(address, bh)
            .ok_or(Counter::DropNoGroup)?;
        arrivals.port.traffic(Direction::In, packet);
        for member in members.iter() {
            // A member that has just been destroyed is not owed a copy.
            let _ = deliver(device, member, &mut arrivals.only_current(), bh);
        }
        arrivals.advance();
        return Ok(());
    }
    // A connected QP checks the addresses against its own.
    let ifindex = arrivals.skb.ifindex();
    if packet.service == Service::Ud && device.gids.find(address, ifindex).is_none() {
        return Err(Counter::DropAddress);
    }
    deliver(device, packet.destination, arrivals, bh)
}

fn deliver(
    device: &Device,
    number: Qpn,
    arrivals: &mut Arrivals<'_>,
    bh: &Bh,
) -> Result<(), Counter> {
    let qp = device
        .qps
        .get(number.get(), bh)
        .ok_or(Counter::DropUnknownQp)?;
    let more = Turn::run(qp, bh, |visit| match &arrivals.current {
        Some((packet, _)) if packet.run.body.is_response() => visit.take_responses(arrivals),
        _ => visit.take_requests(arrivals),
    });
    if more {
        device.fifo.push(qp);
    }
    Ok(())
}
