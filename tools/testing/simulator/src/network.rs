// SPDX-License-Identifier: GPL-2.0

//! Flows that send as fast as they can, each between hosts of its own, through one bottleneck.

use crate::{
    bottleneck::{duration, Bottleneck, Shape},
    cubic::Cubic,
    prelude::*,
};
use roxe_proto::{congestion::Notifier, requester::Limit};
use std::collections::BTreeMap;

const MILLISECOND: u64 = 1_000_000;
/// The bytes that a frame takes beside its payload.
const HEADERS: u32 = 62;
/// The requests that a program keeps posted, in bytes.
const POSTED: u32 = 32 << 20;

/// What a flow does.
#[derive(Clone, Copy, Debug)]
pub enum Load {
    /// RC WRITEs of this length.
    Write(u32),
    /// READs of this length, with this `max_rd_atomic`.
    Read(u32, u8),
    /// UC WRITEs of this length.
    Unreliable(u32),
    /// TCP.
    Cubic,
}

/// What has become of a flow.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// The Mbit/s of payload that arrived in order.
    pub goodput: f64,
    /// The packets of data that were sent.
    pub sent: u64,
    /// Those that arrived in order, for the first time.
    pub useful: u64,
    /// Those that the port dropped.
    pub dropped: u64,
    /// The ACK timeouts.
    pub timeouts: u32,
}

#[derive(Clone, Copy)]
enum Frame {
    Roce(Run),
    Segment(u64),
}

enum Event {
    Wake,
    /// A frame reaches the port.
    Switch(Frame),
    /// A frame reaches a host, marked or not. TCP's acknowledgements echo the mark.
    Arrive(Frame, bool),
}

enum Ends {
    /// The QP that sends the data, and the one that takes it.
    Roce(Box<[Qp; 2]>, Notifier),
    Tcp(Cubic),
}

struct Flow {
    load: Load,
    ends: Ends,
    /// When each host's NIC will have sent all that it has.
    busy: [Time; 2],
    wake: [Option<Time>; 2],
    outcome: Outcome,
}

struct Network {
    shape: Shape,
    port: Bottleneck,
    flows: Vec<Flow>,
    /// What happens to which flow and host, by time and then in order.
    events: BTreeMap<(Time, u64), (usize, usize, Event)>,
    serial: u64,
    now: Time,
    dice: Rng,
}

/// Runs flows for `millis`, which start within the first 20. No request may fail.
pub fn run(shape: Shape, loads: &[Load], millis: u64, seed: u64) -> Vec<Outcome> {
    let mut network = Network {
        shape,
        port: Bottleneck::default(),
        flows: Vec::from_iter(loads.iter().map(|load| Flow::new(*load, shape.mtu))),
        events: BTreeMap::new(),
        serial: 0,
        now: Time(0),
        dice: Rng(seed).fork(),
    };
    for flow in 0..loads.len() {
        let start = Time(network.dice.between(1, 20_000_000).into());
        (0..2).for_each(|host| network.at(start, flow, host, Event::Wake));
    }
    network.run_until(Time(millis * MILLISECOND));
    let outcome = |flow: &Flow| flow.finish(shape.mtu, millis);
    network.flows.iter().map(outcome).collect()
}

/// Returns the payload of a TCP segment, on a netdev that RoCE would use `mtu` on.
fn segment(mtu: Mtu) -> u32 {
    mtu.bytes().max(1396) + 52
}

impl Flow {
    fn new(load: Load, mtu: Mtu) -> Self {
        let (service, len, depth) = match load {
            Load::Write(len) => (Service::Rc, len, 1),
            Load::Read(len, depth) => (Service::Rc, len, depth),
            Load::Unreliable(len) => (Service::Uc, len, 1),
            Load::Cubic => (Service::Rc, 0, 0),
        };
        let qp = || {
            let mut qp = Qp::new(Attributes {
                service,
                mtu,
                timeout: 14,
                max_rd_atomic: depth,
                max_dest_rd_atomic: depth,
                ..Attributes::RC
            });
            qp.host.memory.alloc(&vec![0; len as usize]);
            qp
        };
        Self {
            load,
            ends: match load {
                Load::Cubic => Ends::Tcp(Cubic::new()),
                _ => Ends::Roce(Box::new([qp(), qp()]), Notifier::default()),
            },
            busy: [Time(0); 2],
            wake: [None; 2],
            outcome: Outcome::default(),
        }
    }

    /// Returns the frames that a host sends next, or else when to ask again.
    fn output(&mut self, host: usize, now: Time) -> Result<Vec<Frame>, Option<Time>> {
        let qp = match &mut self.ends {
            Ends::Tcp(_) if host == 1 => return Err(None),
            Ends::Tcp(cubic) => {
                let frames = cubic.send(now).map(|number| vec![Frame::Segment(number)]);
                return frames.ok_or(Some(cubic.deadline()));
            }
            Ends::Roce(qps, _) => &mut qps[host],
        };
        qp.advance_to(now);
        post(qp, self.load, host);
        let limit = Limit {
            packets: 64,
            direct: false,
        };
        let allowance = qp.responder.allowance(|| now);
        let response = allowance.map(|packets| qp.responder.poll(packets.min(limit.packets)));
        let run = if let Ok(Some(response)) = response {
            qp.responder.sent(&response, response.run.packets);
            response.run
        } else if let Ok(Some((outgoing, _))) = qp.next_request(limit) {
            (qp.requester).sent(&mut qp.host, &outgoing, outgoing.run.packets);
            outgoing.run
        } else {
            return Err(qp.deadline().into_iter().chain(allowance.err()).min());
        };
        let packet = |n| Frame::Roce(run.slice(n, 1, qp.attributes.mtu));
        Ok((0..run.packets).map(packet).collect())
    }

    /// Takes a frame, and returns what answers it outside the transport.
    fn input(&mut self, host: usize, frame: Frame, marked: bool, now: Time) -> Option<Frame> {
        match (&mut self.ends, frame) {
            (Ends::Tcp(cubic), Frame::Segment(number)) if host == 0 => {
                cubic.acknowledged(number, marked, now);
                None
            }
            (Ends::Roce(qps, notifier), Frame::Roce(run)) => {
                let qp = &mut qps[host];
                qp.deadline();
                qp.host.now = now;
                if run.body == Body::Congestion {
                    qp.requester.congested(&mut qp.host);
                    qp.responder.congested(now);
                    return None;
                } else if marked && matches!(run.body, Body::ReadResponse(_)) {
                    qp.requester.congested(&mut qp.host);
                }
                let awaited = |qp: &Qp| (qp.requester.snapshot().acked, qp.responder.expected());
                let before = awaited(qp);
                qp.receive(&run, &[0; 4096][..run.len as usize]);
                self.outcome.useful += u64::from(run.len > 0 && awaited(qp) != before);
                let notice = Frame::Roce(Run::only(Psn::new(0), Body::Congestion));
                (marked && notifier.notifies(now)).then_some(notice)
            }
            _ => {
                self.outcome.useful += 1;
                Some(frame)
            }
        }
    }

    fn finish(&self, mtu: Mtu, millis: u64) -> Outcome {
        let (payload, timeouts) = match &self.ends {
            Ends::Tcp(_) => (segment(mtu), 0),
            Ends::Roce(qps, _) => {
                let timeouts = |qp: &Qp| {
                    assert!(qp.host.sent.iter().all(Result::is_ok), "a request failed");
                    qp.count(Counter::LocalAckTimeout)
                };
                (mtu.bytes(), qps.iter().map(timeouts).sum())
            }
        };
        Outcome {
            goodput: (self.outcome.useful * u64::from(payload) * 8) as f64 / (millis * 1000) as f64,
            timeouts,
            ..self.outcome
        }
    }
}

/// Keeps the send queue of the flow's requester full.
fn post(qp: &mut Qp, load: Load, host: usize) {
    let (addr, key, immediate) = (crate::memory::BASE, KEY, None);
    let len = qp.host.memory.bytes.len() as u32;
    let target = Span { addr, key, len };
    let body = match (load, host) {
        (Load::Write(_) | Load::Unreliable(_), 0) => Body::Write { target, immediate },
        (Load::Read(..), 1) => Body::Read(target),
        _ => return,
    };
    while qp.host.sends.len() - qp.host.sent.len() < POSTED.div_ceil(len) as usize {
        qp.post(Work::Message(body), target);
    }
}

impl Network {
    fn at(&mut self, time: Time, flow: usize, host: usize, event: Event) {
        self.serial += 1;
        self.events.insert((time, self.serial), (flow, host, event));
    }

    fn run_until(&mut self, end: Time) {
        let mut stop = Time(0)..Time(0);
        while let Some(((time, _), (flow, host, event))) = self.events.pop_first() {
            if time >= end {
                return;
            }
            while time >= stop.end {
                let start = (stop.end).after(self.dice.between(1, 10_000_000).into());
                stop = start..start.after(u64::from(self.dice.between(0, self.shape.noise)) * 1000);
            }
            // What a stopped host has missed, it does when it goes on.
            self.now = if stop.contains(&time) { stop.end } else { time };
            match event {
                Event::Switch(frame) => self.switch(flow, frame, time),
                Event::Arrive(frame, marked) => {
                    if let Some(answer) = self.flows[flow].input(host, frame, marked, self.now) {
                        self.transmit(flow, host, answer, marked);
                    }
                    self.serve(flow, host);
                }
                Event::Wake => {
                    self.flows[flow].wake[host].take_if(|wake| *wake == time);
                    self.serve(flow, host);
                }
            }
        }
    }

    /// Lets a host send, until its NIC has work for a millisecond.
    fn serve(&mut self, flow: usize, host: usize) {
        let wake = loop {
            let busy = self.flows[flow].busy[host];
            if busy.since(self.now) > MILLISECOND {
                break Some(Time(busy.0 - MILLISECOND / 2));
            }
            match self.flows[flow].output(host, self.now) {
                Ok(frames) => {
                    (frames.into_iter()).for_each(|f| self.transmit(flow, host, f, false))
                }
                Err(wake) => break wake,
            }
        };
        let set = &mut self.flows[flow].wake[host];
        if let Some(wake) = wake.filter(|wake| set.is_none_or(|set| *wake < set)) {
            *set = Some(wake);
            self.at(wake, flow, host, Event::Wake);
        }
    }

    fn len(&self, host: usize, frame: Frame) -> u32 {
        HEADERS
            + match frame {
                Frame::Roce(run) => run.len,
                Frame::Segment(_) if host == 0 => segment(self.shape.mtu),
                Frame::Segment(_) => 0,
            }
    }

    /// Sends a frame by the host's NIC, which is ten times as fast as the port.
    fn transmit(&mut self, flow: usize, host: usize, frame: Frame, marked: bool) {
        let mut nanos = duration(self.len(host, frame), 10 * self.shape.rate);
        let state = &mut self.flows[flow];
        // Without jitter, tail drop would favour whichever flow is in phase with the port.
        if state.busy[host] < self.now {
            let packet = duration(self.shape.mtu.bytes(), self.shape.rate);
            nanos += u64::from(self.dice.between(0, packet as u32));
        }
        let left = state.busy[host].max(self.now).after(nanos);
        state.busy[host] = left;
        state.outcome.sent += u64::from(host == 0);
        if self.dice.between(0, 999_999) < self.shape.loss {
            return;
        }
        let back = left.after(self.shape.round_trip * 500);
        match host {
            0 => self.at(left, flow, 1, Event::Switch(frame)),
            _ => self.at(back, flow, 0, Event::Arrive(frame, marked)),
        }
    }

    fn switch(&mut self, flow: usize, frame: Frame, now: Time) {
        let len = self.len(0, frame);
        match self.port.enqueue(&self.shape, now, len, &mut self.dice) {
            Some((leaves, marked)) => {
                let arrival = leaves.after(self.shape.round_trip * 500);
                self.at(arrival, flow, 1, Event::Arrive(frame, marked));
            }
            None => self.flows[flow].outcome.dropped += 1,
        }
    }
}
