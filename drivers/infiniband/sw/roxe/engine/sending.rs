// SPDX-License-Identifier: GPL-2.0

//! The sending side of a QP, and its turn.

use super::{
    arrival::Arrivals,
    batch::Batch,
    direct::Neighbour,
    parked::Parked,
    requester_host::Requests,
    stream::{
        Giver,
        Stream, //
    },
    transmit::{
        Backoff,
        Departure, //
    },
    turn::{
        Due,
        Visit, //
    },
    Parts, State,
};
use crate::{
    device::Path,
    queue::Fetched,
    stats::Direction, //
};
use kernel::{
    prelude::*,
    sync::atomic::Relaxed, //
};
use roxe_kernel::{
    rdma::QpAttributes,
    sync::peek, //
};
use roxe_proto::{
    counter::Counter,
    error::Cause,
    memory::Fault,
    number::Mtu,
    requester::{
        Config,
        Limit,
        Outgoing,
        Requester,
        Step,
        Wait, //
    },
    run::Service, //
};

/// What the send lock guards.
pub(super) struct SendSide {
    pub(super) requester: Requester,
    pub(super) requests: Requests,
    pub(super) attributes: QpAttributes,
    pub(super) mtu: Mtu,
    /// The way to the peer of a connected QP.
    pub(super) path: Option<Path>,
    /// Whether the last run went as packets.
    pub(super) on_wire: bool,
    pub(super) backoff: Backoff,
    pub(super) stream: Stream,
    /// Responses that wait for a page.
    pub(super) parked: Parked,
    /// In SQD until the send queue has drained: whether to report that.
    pub(super) draining: Option<bool>,
    /// Why the last turn ended.
    pub(super) stop: Stop,
}

/// Why a turn ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    /// Its budget is used up, so the QP needs a worker.
    Worker,
    /// An on-demand page is being faulted in.
    Page,
    /// The netdev's queue is full.
    Netdev,
    /// There is nothing to send.
    Requester(Wait),
}

impl Stop {
    pub(super) const IDLE: Self = Self::Requester(Wait::Idle);
}

impl SendSide {
    pub(super) fn new(parts: &Parts) -> Result<Self> {
        let attributes = QpAttributes::default();
        Ok(Self {
            requester: Requester::new(config(parts.service, Mtu::MAX, &attributes), 0),
            requests: Requests {
                fetched: Fetched::new(parts.sq.shape)?,
                qkey: 0,
                plan: None,
                signaled: false,
            },
            attributes,
            mtu: Mtu::MAX,
            path: None,
            on_wire: false,
            backoff: Backoff::default(),
            stream: Stream::default(),
            parked: Parked::default(),
            draining: None,
            stop: Stop::IDLE,
        })
    }

    /// Forgets all requests and attributes.
    pub(super) fn reset(&mut self, parts: &Parts) {
        (self.attributes, self.mtu, self.path) = (QpAttributes::default(), Mtu::MAX, None);
        self.discard_requests(parts);
        (self.backoff, self.stream) = Default::default();
        self.parked = Parked::default();
        self.draining = None;
        self.stop = Stop::IDLE;
    }

    fn discard_requests(&mut self, parts: &Parts) {
        self.requests.plan = None;
        let next = self.requests.fetched.discard(&parts.sq);
        self.requester = Requester::new(config(parts.service, self.mtu, &self.attributes), next);
    }

    /// Makes the requester follow the attributes.
    pub(super) fn configure(&mut self, service: Service) {
        self.requests.qkey = self.attributes.qkey;
        self.requester
            .configure(config(service, self.mtu, &self.attributes));
    }
}

fn config(service: Service, mtu: Mtu, attributes: &QpAttributes) -> Config {
    Config {
        service,
        mtu,
        timeout: attributes.timeout,
        retry_cnt: attributes.retry_cnt,
        rnr_retry: attributes.rnr_retry,
        max_rd_atomic: attributes.max_rd_atomic,
    }
}

impl<'a> Visit<'a> {
    /// Moves the QP to ERR, and has its queues flushed. The caller holds one of its locks.
    pub(super) fn fail(&self) {
        if self.qp.state() != State::Err {
            self.qp.set_state(State::Err);
            self.owe(Due::Turn);
        }
    }

    /// Moves the QP to where a failed send leads. The caller holds the send lock.
    pub(super) fn fail_sending(&self) {
        match (self.qp.service, self.qp.state()) {
            (Service::Rc, _) => self.fail(),
            (_, state @ (State::Rts | State::Sqd)) => self.qp.stop_sending(state),
            _ => {}
        }
    }

    /// Discards what a user has posted before RTS. Returns whether the QP is really not there yet.
    pub(super) fn refuse_early_sends(&self) -> bool {
        let mut side = self.qp.send.lock(self.turn.bh);
        let early = !self.qp.state().takes_sends();
        if early {
            side.discard_requests(self.qp);
            self.qp.served.store(side.requester.oldest(), Relaxed);
        }
        early
    }

    /// Sends, resends or flushes. Returns whether it left work that could go on.
    #[inline]
    pub(super) fn send_turn(&self, giver: Giver) -> bool {
        let mut neighbour = Neighbour::default();
        loop {
            let mut side = self.qp.send.lock(self.turn.bh);
            if side.on_wire && giver == Giver::Doorbell && self.leaves_to_worker(&mut side) {
                return true;
            }
            let stop = self.send_locked(&mut side, &mut neighbour);
            side.stream.note_turn(giver, self.turn.steps_taken());
            drop(side);
            neighbour.finish();
            if let Some(stop) = stop {
                return stop == Stop::Worker;
            }
        }
    }

    /// The turn under the lock. Returns `None` if it can go on once `neighbour` is finished.
    pub(super) fn send_locked(
        &self,
        side: &mut SendSide,
        neighbour: &mut Neighbour<'a>,
    ) -> Option<Stop> {
        let mut stop = Some(Stop::IDLE);
        if matches!(self.qp.state(), State::Rts | State::Sqd) {
            let mut batch = None;
            stop = self.send(side, neighbour, &mut batch).err().flatten();
            if batch.is_some() {
                // A stall sets the alarm, which is all that the requests still to come need.
                let _ = self.dispatch(&mut side.backoff, &mut batch, 0);
            }
            // The fault gets the QP its next turn. Until then, a deadline could only spin.
            if stop != Some(Stop::Page) {
                self.wake_at(side.requester.deadline(&mut side.requests.host(self)));
            }
        }
        match self.qp.state() {
            State::Err | State::Sqe => stop = Some(self.flush_sends(side)),
            State::Sqd if side.requester.is_drained() && side.draining.take() == Some(true) => {
                self.owe(Due::Drained);
            }
            _ => {}
        }

        // A READ on the same-host path needs turns until it completes.
        let served = match side.on_wire {
            true => side.requester.unsent(),
            false => side.requester.oldest(),
        };
        self.qp.served.store(served, Relaxed);
        side.stop = stop.unwrap_or(Stop::Worker);
        stop
    }

    fn flush_sends(&self, side: &mut SendSide) -> Stop {
        (side.parked, side.draining, side.requests.plan) = Default::default();
        while side.requester.flush(&mut side.requests.host(self)) {
            self.turn.spend(1, 0);
            if self.turn.is_over() {
                return Stop::Worker;
            }
        }
        Stop::Requester(Wait::Failed)
    }

    /// Sends until something stops it, which is the error.
    fn send(
        &self,
        side: &mut SendSide,
        neighbour: &mut Neighbour<'a>,
        batch: &mut Option<Batch>,
    ) -> Result<(), Option<Stop>> {
        let SendSide {
            parked,
            requester,
            requests,
            ..
        } = side;
        parked.replay(self, |packet, payload| {
            requester.receive(&mut requests.host_for(self, payload), &packet.run) > 0
        })?;
        if side.requester.is_awaiting() {
            self.collect_responses(side, neighbour)?;
        }
        side.requester.expire(&mut side.requests.host(self));

        loop {
            let direct = self.may_go_direct(side);
            let limit = Limit {
                packets: self.turn.packets(side.mtu, direct),
                direct,
            };
            let step = side.requester.poll(&mut side.requests.host(self), limit);
            match step {
                Step::Wait(wait) => match side.requests.plan {
                    Some(plan) if wait == Wait::Idle => self.carry_out(plan, side, neighbour)?,
                    _ => return Err(Some(Stop::Requester(wait))),
                },
                _ if self.turn.is_over() => return Err(Some(Stop::Worker)),
                Step::Again => self.turn.spend(1, 0),
                Step::Send(outgoing) => self.send_run(side, &outgoing, direct, neighbour, batch)?,
            }
        }
    }

    /// Returns whether runs for this device may be handed over by a call.
    ///
    /// They must not overtake packets, so a QP leaves the wire only when nothing is in flight.
    fn may_go_direct(&self, side: &SendSide) -> bool {
        let in_flight = side.on_wire && side.requester.is_awaiting();
        side.path.is_none_or(|path| path.local)
            && !in_flight
            && !peek(&self.qp.device.loopback_packets)
            && !self.is_diverted(side)
    }

    fn send_run(
        &self,
        side: &mut SendSide,
        outgoing: &Outgoing,
        direct: bool,
        neighbour: &mut Neighbour<'a>,
        batch: &mut Option<Batch>,
    ) -> Result<(), Option<Stop>> {
        let Outgoing {
            run, index, offset, ..
        } = *outgoing;
        let fetched = &side.requests.fetched;
        let scope = self.scope(self.qp.domain);
        let payload = fetched.payload(index, offset, scope);
        // A message with a bad key anywhere sends nothing, however it is cut into runs.
        let readable = match run.first && !run.last {
            true => scope
                .check_buffer(fetched.sges(index))
                .map_err(Fault::Denied),
            false => Ok(()),
        };
        let path = side.path.or_else(|| fetched.get(index)?.path);
        let cause = match (readable.and_then(|()| payload.check(run.len)), path) {
            (Ok(()), Some(path)) => {
                let packet = self.packet(&path, run);
                side.on_wire = !(direct && path.local);
                if !side.on_wire {
                    return self.hand_over(side, outgoing, &packet, neighbour);
                }
                let departure = Departure {
                    path: &path,
                    packet: &packet,
                    mtu: side.mtu,
                    payload: &payload,
                    followed: !run.last || self.qp.sq.posted_since(index) > 1,
                };
                let (sent, result) = self.transmit(&mut side.backoff, batch, &departure);
                side.requester
                    .sent(&mut side.requests.host(self), outgoing, sent);
                return Ok(result?);
            }
            (Ok(()), None) => Cause::BadAddressHandle,
            (Err(Fault::Denied(denial)), _) => Cause::LocalKey(denial),
            (Err(Fault::Later), _) => return Err(Some(self.later())),
        };
        side.requester
            .refuse(&mut side.requests.host(self), index, cause);
        Ok(())
    }

    /// Returns what it means that memory was not there: a wait for a page, or just another try.
    pub(super) fn later(&self) -> Stop {
        match self.turn.awaits_page() {
            true => Stop::Page,
            false => Stop::Worker,
        }
    }

    /// Takes responses from the wire. Returns whether that leaves work for a worker.
    pub(super) fn take_responses(&self, arrivals: &mut Arrivals<'_>) -> bool {
        let side = &mut *self.qp.send.lock(self.turn.bh);
        let mut admitted = false;
        arrivals.take_alike(side.mtu, |packet, payload| {
            self.tally.traffic(Direction::In, packet);
            if !self.admits(packet, side.path.as_ref()) {
                return;
            }
            admitted = true;
            self.tally.add(Counter::Responses, packet.run.packets);
            let host = &mut side.requests.host_for(self, payload);
            let taken = match side.parked.is_empty() {
                true => side.requester.receive(host, &packet.run),
                false => 0,
            };
            if taken < packet.run.packets {
                side.parked.park(self, (packet, taken), payload, side.mtu);
            }
        });
        if !admitted {
            return false;
        }
        // Sending from here would let one stream keep the softirq busy, past the FIFO's order.
        self.turn.end();
        !side.on_wire || self.send_locked(side, &mut Neighbour::default()) == Some(Stop::Worker)
    }
}
