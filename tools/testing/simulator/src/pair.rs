// SPDX-License-Identifier: GPL-2.0

//! Two connected QPs on a virtual clock.

use crate::{frame, link::Link, prelude::*};
use roxe_proto::route::{Choice, Destination, Route};

/// The nanoseconds that a round of turns takes.
const TICK: u64 = 1000;
/// The rounds after which a pair counts as stuck.
const MAX_ROUNDS: u32 = 200_000;
/// A link stops misbehaving while a requester is down to this many retries. A connection to a
/// live peer must then never fail.
const LAST_RETRIES: u8 = 4;

/// Where the QPs are. From that, the driver's own [`Route`] chooses how their runs travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    /// On two devices, at the ends of the link.
    Link,
    /// On one device.
    Direct,
    /// The same, but each call hands its run over packet by packet and through bytes.
    Packets,
    /// On one device, on which something asks for packets on the link now and then.
    Switching,
}

/// Two QPs and what lies between them.
pub struct Pair {
    /// One QP.
    pub a: Qp,
    /// The other.
    pub b: Qp,
    /// The link.
    pub link: Link,
    /// Where the QPs are.
    pub setup: Setup,
    /// The time.
    pub now: Time,
    /// Whether packets are IPv6.
    pub ipv6: bool,
    /// The most packets in a turn.
    pub turn: u32,
    /// The percentage of turns that send only a part of their run, or nothing.
    pub stalls: u32,
    /// The percentage of turns that begin with a CNP for the requester.
    pub notices: u32,
    /// Whether to print what is sent.
    pub trace: bool,
    pub(crate) dice: Rng,
    loopback: bool,
}

impl Pair {
    /// Connects two QPs by a perfect link.
    pub fn new(a: Attributes, b: Attributes) -> Self {
        let mut link = Link::default();
        link.delay = 5 * TICK;
        Self {
            a: Qp::new(a),
            b: Qp::new(b),
            link,
            setup: Setup::Link,
            now: Time(0),
            ipv6: false,
            turn: 64,
            stalls: 0,
            notices: 0,
            trace: false,
            dice: Rng::default(),
            loopback: false,
        }
    }

    /// Returns `a` for 0 and `b` for 1.
    pub fn side(&mut self, side: usize) -> &mut Qp {
        match side {
            0 => &mut self.a,
            _ => &mut self.b,
        }
    }

    /// Runs until nothing is in flight and no timer is set.
    pub fn run_until_idle(&mut self) {
        self.run(Time(u64::MAX));
    }

    /// Runs until the clock shows `end`.
    pub fn run_until(&mut self, end: Time) {
        self.run(end);
        self.now = self.now.max(end);
    }

    fn run(&mut self, end: Time) {
        for _ in 0..MAX_ROUNDS {
            if self.now >= end {
                return;
            }
            let retries = |qp: &Qp| qp.requester.snapshot().retries;
            self.link.calm = retries(&self.a).min(retries(&self.b)) <= LAST_RETRIES;
            self.loopback ^= self.setup == Setup::Switching && self.dice.chance(20);
            let busy = self.take_turn(0) | self.take_turn(1);
            let events = [
                busy.then_some(self.now),
                self.link.next_arrival(),
                self.a.deadline(),
                self.b.deadline(),
                self.b
                    .host
                    .is_stalled()
                    .then_some(self.b.host.stalled_until),
            ];
            let Some(next) = events.into_iter().flatten().min() else {
                return;
            };
            self.now = next.min(end).max(self.now.after(TICK));
        }
        panic!("the pair does not come to rest");
    }

    /// Returns whether the side may have more to do at once.
    fn take_turn(&mut self, side: usize) -> bool {
        let now = self.now;
        self.side(side).advance_to(now);
        self.side(1 - side).advance_to(now);
        if self.dice.chance(self.notices) {
            let qp = self.side(side);
            qp.requester.congested(&mut qp.host);
        }
        self.side(side).replay();
        while let Some((arrival, bytes)) = self.link.queues[side].pop_front() {
            if arrival > now || !self.arrive(side, &bytes) {
                self.link.queues[side].push_front((arrival, bytes));
                break;
            }
        }
        self.side(side).settle();
        let busy = self.request(side) | self.respond(1 - side);
        self.a.settle();
        self.b.settle();
        let waits = |qp: &Qp| !qp.backlog.is_empty() && !qp.host.is_stalled();
        busy || waits(&self.a) || waits(&self.b)
    }

    /// Takes a packet from the link. Returns `false` for a response that must wait there.
    fn arrive(&mut self, side: usize, bytes: &[u8]) -> bool {
        if self.side(side).receive_frame(bytes) {
            return true;
        }
        let (Packet { run, .. }, payload) = frame::parse(bytes).unwrap();
        if !run.body.is_response() {
            self.side(side).keep(&run, 0, payload);
        }
        !run.body.is_response()
    }

    fn request(&mut self, side: usize) -> bool {
        let destination = match self.setup {
            Setup::Link => Destination::Remote,
            _ if self.loopback => Destination::Loopback,
            _ => Destination::Local,
        };
        let (turn, qp) = (self.turn, self.side(side));
        let mtu = qp.attributes.mtu;
        let (outgoing, payload) = match qp.next_request(qp.route.limit(mtu, mtu.span(turn), turn)) {
            Ok(Some(next)) => next,
            other => return other.is_err(),
        };
        let packets = match qp.route.choose(destination, &qp.requester) {
            Choice::Wait => return false,
            Choice::Again => return self.request(side),
            choice => self.transmit(side, choice == Choice::Direct, &outgoing.run, &payload),
        };
        let qp = self.side(side);
        qp.requester.sent(&mut qp.host, &outgoing, packets);
        true
    }

    fn respond(&mut self, side: usize) -> bool {
        let (turn, direct) = (self.turn, self.side(1 - side).route != Route::Packets);
        let busy = match self.side(side).next_response(turn) {
            Ok(Some((response, payload))) => {
                let packets = self.transmit(side, direct, &response.run, &payload);
                self.side(side).responder.sent(&response, packets);
                true
            }
            other => other.is_err() && !self.side(side).host.is_stalled(),
        };
        // On the link, the other side's turn may still have to fetch what arrived for it.
        let other = self.side(1 - side);
        busy || other
            .responder
            .poll(1)
            .is_some_and(|next| other.host.resident(next.source).is_ok())
    }

    /// Sends what it can of a run, and returns how many packets that was.
    fn transmit(&mut self, from: usize, direct: bool, run: &Run, payload: &[u8]) -> u32 {
        assert!((1..=self.turn).contains(&run.packets), "run beyond limit");
        let Attributes { service, mtu, .. } = self.side(from).attributes;
        let packets = match self.dice.chance(self.stalls) {
            true => self.dice.between(0, run.packets - 1),
            false => run.packets,
        };
        if packets == 0 {
            return 0;
        }

        let whole = frame::address(run.slice(0, packets, mtu), service, self.ipv6);
        let (to, mut taken, mut bytes) = (1 - from, 0, 0);
        if direct && self.setup != Setup::Packets {
            taken = self.side(to).receive(&whole.run, payload);
            if taken < packets && !run.body.is_response() {
                let sent = self.side(from).route.stall(&whole, taken, mtu).run;
                self.side(to).keep(&sent, taken, payload);
                taken = sent.packets;
            }
            self.log(from, &whole.run, taken);
            if taken > 0 {
                bytes = frame::address(run.slice(0, taken, mtu), service, self.ipv6).wire_len();
            }
        } else {
            for (packet, frame) in frame::split(whole, payload, mtu) {
                let len = frame.len() as u32;
                let copies = match direct {
                    false => self.link.send(to, self.now, &packet, frame),
                    true if self.side(to).receive_frame(&frame) => 1,
                    true => break,
                };
                self.log(from, &packet, copies);
                (taken, bytes) = (taken + 1, bytes + len);
            }
        }
        self.side(from).host.add(Counter::SentPackets, taken);
        self.side(from).host.add(Counter::SentBytes, bytes);
        taken
    }

    fn log(&self, from: usize, run: &Run, arrivals: u32) {
        if self.trace {
            let (micros, name) = (self.now.0 / 1000, ["a", "b"][from]);
            println!("{micros:>7} us {name}, {arrivals} to arrive: {run:x?}");
        }
    }
}
