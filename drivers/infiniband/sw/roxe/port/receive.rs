// SPDX-License-Identifier: GPL-2.0

//! Packets become runs, and find their QP. Each that does not is counted under its reason.

use super::{
    batch::start_icrc,
    Port, //
};
use crate::{
    memory::Payload,
    prelude::*,
    stats::{
        Direction,
        Stats, //
    },
};
use core::convert::Infallible;
use roxe_kernel::net::Skb;
use roxe_proto::wire::{
    batch,
    Envelope,
    Middle,
    Reject,
    BTH_LEN,
    ICRC_LEN,
    MAX_HEADERS, //
};

/// The first bytes of an skb: all that can be headers.
struct Head {
    bytes: [u8; MAX_HEADERS],
    len: usize,
}

impl Head {
    #[inline]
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
pub(super) fn destination_of(skb: &Skb) -> Option<Gid> {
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

/// Returns whether `len` bytes from `start` on end with the ICRC, given the CRC before them.
#[inline]
fn verify(skb: &Skb, start: u32, len: u32, mut crc: u32) -> Option<bool> {
    /// The CRC register after any message that is followed by its own CRC.
    const RESIDUE: u32 = 0xdebb_20e3;

    let Ok(()) = skb.pieces(start, len, |piece| {
        crc = piece.crc32(crc);
        Ok::<_, Infallible>(())
    })?;
    Some(crc == RESIDUE)
}

/// A good packet, or a run of them.
#[derive(Clone, Copy)]
struct Arrival {
    packet: Packet,
    /// Where the payload starts in the skb.
    offset: u32,
    middle: Option<Middle>,
}

impl Single<'_> {
    /// Parses and verifies the packet.
    #[inline]
    fn parse(&self) -> Result<Arrival, Counter> {
        let parsed = Packet::parse(self.head, self.len);
        let verified = || {
            let (crc, covered) = start_icrc(self.head)?;
            let rest = self.len.checked_sub(covered as u32);
            let rest = rest.filter(|rest| *rest >= ICRC_LEN)?;
            let start = self.shift.saturating_add(covered as u32);
            Some(verify(self.skb, start, rest, crc)?.then_some(crc))
        };
        if matches!(parsed, Err(Reject::Malformed)) {
            return Err(Counter::DropMalformed);
        }
        // With a bad ICRC, no field of the BTH can be blamed.
        let crc = (verified().ok_or(Counter::DropMalformed)?).ok_or(Counter::DropIcrc)?;
        let (packet, offset) = parsed.map_err(Reject::counter)?;
        Ok(Arrival {
            middle: Middle::of(&packet, self.head, crc),
            packet,
            offset: offset.saturating_add(self.shift),
        })
    }
}

/// Whom a packet is for within its QP.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Requester,
    Responder,
    Both,
}

impl Side {
    #[inline]
    fn of(packet: &Packet) -> Self {
        match packet.run.body {
            Body::Congestion => Self::Both,
            body if body.is_response() => Self::Requester,
            _ => Self::Responder,
        }
    }
}

/// The good packets of an skb. The others are counted on the way.
pub(crate) struct Arrivals<'a> {
    skb: &'a Skb,
    head: &'a Head,
    port: Stats<'a>,
    /// The packet at hand.
    current: Option<Arrival>,
    /// The number of the next packet of a batch, or `None` if there is no other.
    next: Option<u16>,
    /// Whether all packets of the batch have had one IPv4 ID. GRO joins those too, and leaves no
    /// sign of it but their ICRCs.
    fixed_id: bool,
}

impl Arrivals<'_> {
    /// Moves on to the next good packet.
    fn advance(&mut self) {
        self.current = None;
        while let Some(index) = self.next.take() {
            let mut parsed = self.parse(index).unwrap_or(Err(Counter::DropMalformed));
            if index > 0 && matches!(parsed, Err(Counter::DropIcrc)) {
                parsed = self.parse_with_other_id(index).ok_or(Counter::DropIcrc);
            }
            match parsed {
                Ok(packet) => return self.current = Some(packet),
                Err(reason) => self.port.add(reason, 1),
            }
        }
    }

    #[cold]
    fn parse_with_other_id(&mut self, index: u16) -> Option<Arrival> {
        self.fixed_id = !self.fixed_id;
        let parsed = self.parse(index).and_then(Result::ok);
        self.fixed_id ^= parsed.is_none();
        parsed
    }

    #[inline]
    fn parse(&mut self, index: u16) -> Option<Result<Arrival, Counter>> {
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
            batch::single_out(
                head,
                if self.fixed_id { 0 } else { index },
                single.len.try_into().ok()?,
            )?;
            single.head = head;
        }
        Some(single.parse())
    }

    /// Makes one run of the packet at hand and the middle packets that follow from it.
    #[inline(always)]
    fn join_middles(&mut self, mtu: Mtu) -> Option<()> {
        let (skb, arrival) = (self.skb, self.current.as_mut()?);
        let (mut middle, run) = (arrival.middle?, &mut arrival.packet.run);
        let mut end = arrival.offset.checked_add(run.len)?.checked_add(ICRC_LEN)?;
        let rest = Some(run.len).filter(|len| *len == mtu.bytes())?;
        let rest = rest.checked_add(ICRC_LEN)?;
        loop {
            let (index, mut bth) = (self.next?, [0; BTH_LEN]);
            middle.advance();
            skb.read(end, &mut bth).filter(|()| bth == middle.bth())?;
            let start = end.checked_add(BTH_LEN as u32)?;
            verify(skb, start, rest, middle.crc()).filter(|good| *good)?;
            end = start.checked_add(rest)?;
            run.packets = run.packets.saturating_add(1);
            run.len = mtu.span(run.packets);
            self.next = index.checked_add(1).filter(|_| end < skb.size());
        }
    }

    /// Gives `each` the packet at hand, and those right behind it that go to the same place.
    ///
    /// Middle packets of one `mtu` may come as runs.
    #[inline]
    pub(crate) fn take_alike(&mut self, mtu: Mtu, mut each: impl FnMut(&Packet, &Payload<'_>)) {
        let place = |arrival: &Arrival| {
            let packet = &arrival.packet;
            (packet.destination, packet.service, Side::of(packet))
        };
        let first = self.current.as_ref().map(place);
        while self.current.as_ref().map(place) == first {
            self.join_middles(mtu);
            let Some(Arrival { packet, offset, .. }) = &self.current else {
                break;
            };
            let payload = match packet.run.packets {
                1 => Payload::Packet(self.skb, *offset),
                _ => Payload::Middles(self.skb, *offset, mtu),
            };
            each(packet, &payload);
            self.advance();
        }
    }

    /// Returns whom the packet at hand is for.
    pub(crate) fn side(&self) -> Side {
        (self.current.as_ref()).map_or(Side::Responder, |first| Side::of(&first.packet))
    }
}

/// See [`Port::receive`].
pub(super) fn receive(
    port: &Port,
    skb: &Skb,
    bh: &Bh,
    mut deliver: impl FnMut(Qpn, &mut Arrivals<'_>) -> Result<(), Counter>,
) {
    let (head, stats) = (Head::of(skb), port.stats(bh));
    let mut arrivals = Arrivals {
        skb,
        head: &head,
        port: stats,
        current: None,
        next: Some(0),
        fixed_id: false,
    };
    arrivals.advance();
    while let Some(Arrival { packet, .. }) = &arrivals.current {
        let (address, datagram) = (packet.envelope.destination, packet.service == Service::Ud);
        let result = match packet.envelope.is_multicast() {
            true if packet.destination != Qpn::MULTICAST || !datagram => Err(Counter::DropAddress),
            true => match port.groups.members(address, skb.ifindex(), bh) {
                Some(members) => {
                    stats.traffic(Direction::In, packet);
                    for member in members.iter() {
                        // A member that has just been destroyed is not owed a copy.
                        let _ = deliver(
                            member,
                            &mut Arrivals {
                                next: None,
                                ..arrivals
                            },
                        );
                    }
                    arrivals.advance();
                    Ok(())
                }
                None => Err(Counter::DropNoGroup),
            },
            // A connected QP checks the addresses against its own.
            false if datagram && port.gids.find(address, skb.ifindex()).is_none() => {
                Err(Counter::DropAddress)
            }
            false => deliver(packet.destination, &mut arrivals),
        };
        if let Err(reason) = result {
            arrivals.take_alike(Mtu::MAX, |packet, _| {
                stats.traffic(Direction::In, packet);
                stats.add(reason, packet.run.packets);
            });
        }
    }
}
