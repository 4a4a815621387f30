// SPDX-License-Identifier: GPL-2.0

//! Two connected QPs on a virtual clock.

use crate::{frame, link::Link, prelude::*};
use roxe_proto::requester::Limit;

/// The nanoseconds that a round of turns takes.
const TICK: u64 = 1000;
/// The rounds after which a pair counts as stuck.
const MAX_ROUNDS: u32 = 200_000;
/// A link stops misbehaving while a requester is down to this many retries. A connection to a
/// live peer must then never fail.
const LAST_RETRIES: u8 = 4;

/// How runs get from one QP to the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// As packets, over the link.
    Link,
    /// Whole, by a call.
    Direct,
    /// At the same moments as `Direct`, but packet by packet and through bytes.
    Packets,
}

/// Two QPs and what lies between them.
pub struct Pair {
    /// One QP.
    pub a: Qp,
    /// The other.
    pub b: Qp,
    /// The link, which only [`Path::Link`] uses.
    pub link: Link,
    /// The path.
    pub path: Path,
    /// The time.
    pub now: Time,
    /// Whether packets are IPv6.
    pub ipv6: bool,
    /// The most packets in a turn.
    pub turn: u32,
    /// The percentage of turns that send only a part of their run, or nothing.
    pub stalls: u32,
    /// Whether to print what is sent.
    pub trace: bool,
    pub(crate) dice: Rng,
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
            path: Path::Link,
            now: Time(0),
            ipv6: false,
            turn: 64,
            stalls: 0,
            trace: false,
            dice: Rng::default(),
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
            let busy = self.take_turn(0) | self.take_turn(1);
            let events = [
                busy.then_some(self.now),
                self.link.next_arrival(),
                self.a.deadline(),
                self.b.deadline(),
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
        while let Some((arrival, bytes)) = self.link.queues[side].pop_front() {
            if arrival > now || !self.side(side).receive_frame(&bytes) {
                self.link.queues[side].push_front((arrival, bytes));
                break;
            }
        }
        self.side(side).settle();
        let busy = self.request(side) | self.respond(1 - side);
        self.a.settle();
        self.b.settle();
        busy
    }

    fn request(&mut self, side: usize) -> bool {
        let limit = Limit {
            packets: self.turn,
            direct: self.path != Path::Link,
        };
        let next = self.side(side).next_request(limit);
        if let Ok(Some((outgoing, payload))) = &next {
            let packets = self.transmit(side, &outgoing.run, payload);
            let qp = self.side(side);
            qp.requester.sent(&mut qp.host, outgoing, packets);
        }
        !matches!(next, Ok(None))
    }

    fn respond(&mut self, side: usize) -> bool {
        let turn = self.turn;
        let next = self.side(side).next_response(turn);
        if let Ok(Some((response, payload))) = &next {
            let packets = self.transmit(side, &response.run, payload);
            self.side(side).responder.sent(response, packets);
        }
        // On the link, the other side's turn may still have to fetch what arrived for it.
        !matches!(next, Ok(None)) || self.side(1 - side).responder.poll(1).is_some()
    }

    /// Sends what it can of a run, and returns how many packets that was.
    fn transmit(&mut self, from: usize, run: &Run, payload: &[u8]) -> u32 {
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
        let (path, to, mut taken, mut bytes) = (self.path, 1 - from, 0, 0);
        if path == Path::Direct {
            taken = self.side(to).receive(&whole.run, payload);
            self.log(from, &whole.run, taken);
            if taken > 0 {
                bytes = frame::address(run.slice(0, taken, mtu), service, self.ipv6).wire_len();
            }
        } else {
            for (packet, frame) in frame::split(whole, payload, mtu) {
                let len = frame.len() as u32;
                let copies = match path {
                    Path::Link => self.link.send(to, self.now, &packet, frame),
                    _ if self.side(to).receive_frame(&frame) => 1,
                    _ => break,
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
