// SPDX-License-Identifier: GPL-2.0

//! How the runs of a QP reach their destination: by a call within the device, or as packets.
//!
//! A requester must see the same completions either way, so it never waits for its responder's
//! memory. What a stalled responder cannot take goes to its backlog, as packets that arrive do,
//! and the requester's timer runs meanwhile.

use crate::{
    prelude::*,
    requester::{
        Limit,
        Requester, //
    },
    wire::Envelope, //
};
use core::num::NonZeroU32;

/// The way to a QP.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    /// The fields of the IP and UDP headers.
    pub envelope: Envelope,
    /// The destination QP.
    pub qp: Qpn,
    /// The netdev that has the source address.
    pub ifindex: u32,
    /// The service level.
    pub service_level: u8,
    /// The netdev that had the destination at `generation`, if that was the device itself.
    pub local: Option<NonZeroU32>,
    /// How often the device's addresses had changed by then.
    pub generation: u32,
}

impl Path {
    /// Returns whether packets along both paths can share their IP and UDP headers.
    #[inline]
    pub fn is_beside(&self, other: &Self) -> bool {
        self.envelope == other.envelope
            && self.ifindex == other.ifindex
            && self.service_level == other.service_level
    }

    /// Returns whether a packet in `envelope` comes back along this path.
    #[inline]
    pub fn is_reverse_of(&self, envelope: &Envelope) -> bool {
        self.envelope.source == envelope.destination && self.envelope.destination == envelope.source
    }
}

/// Where a run goes, as things are now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// To this device.
    Local,
    /// To this device, but a setting or a fault rule asks for packets.
    Loopback,
    /// To another device.
    Remote,
}

/// What to do with the run that a requester offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// Hand it to the responder by a call.
    Direct,
    /// Send it as packets.
    Packets,
    /// Poll for it again, since the route has changed and [`Route::limit`] with it.
    Again,
    /// Wait for a response.
    Wait,
}

/// The route that a QP's requests take. Their responses come back the same way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Route {
    /// By a call.
    #[default]
    Direct,
    /// By a call, and a packet waits in the backlog of the responder.
    Stalled,
    /// As packets.
    Packets,
}

impl Route {
    /// Returns the limit for the next run, in a turn that has `bytes` and `steps` left.
    ///
    /// A step is a packet, or a whole run that goes by a call.
    #[inline]
    pub fn limit(self, mtu: Mtu, bytes: u32, steps: u32) -> Limit {
        let (direct, packets) = (self != Self::Packets, mtu.packets(bytes));
        let packets = if direct { packets } else { packets.min(steps) };
        Limit { packets, direct }
    }

    /// Chooses the route for the run that `requester` offers.
    #[inline]
    pub fn choose(&mut self, destination: Destination, requester: &Requester) -> Choice {
        use Destination::*;

        let choice;
        (*self, choice) = match (*self, destination) {
            (Self::Packets, Loopback | Remote) => return Choice::Packets,
            // A call would overtake the packets in flight, so those drain first.
            (Self::Packets, Local) if requester.is_awaiting() => return Choice::Packets,
            (_, Loopback | Remote) => (Self::Packets, Choice::Again),
            // After a timeout the packet goes again, which costs a retry as it does on the wire.
            (Self::Stalled, Local) if !requester.is_rewound() => return Choice::Wait,
            (_, Local) => (Self::Direct, Choice::Direct),
        };
        choice
    }

    /// Notes that the responder has taken only `taken` packets of a direct run, and waits for
    /// memory. Returns the part that counts as sent, whose rest goes to the responder's backlog.
    ///
    /// An ACK tells RC when the wait is over, so one more packet is enough, and the others are
    /// spared a copy. No one tells UC and UD.
    pub fn stall(&mut self, packet: &Packet, taken: u32, mtu: Mtu) -> Packet {
        if packet.service != Service::Rc {
            return *packet;
        }
        *self = Self::Stalled;
        let mut sent = packet.slice(0, taken.saturating_add(1), mtu);
        sent.run.ack_request = true;
        sent
    }
}
