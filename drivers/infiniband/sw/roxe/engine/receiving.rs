// SPDX-License-Identifier: GPL-2.0

//! The receiving side of a QP, and its turn.

use super::{
    arrival::Arrivals,
    parked::Parked,
    responder_host::Host,
    sending::Stop,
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
    memory::Payload,
    queue::Receive,
    stats::Direction, //
};
use kernel::{
    prelude::*,
    sync::atomic::Relaxed, //
};
use roxe_kernel::rdma::QpAttributes;
use roxe_proto::{
    counter::Counter,
    error::Cause,
    memory::{
        Access,
        Fault, //
    },
    number::{
        Mtu,
        Psn, //
    },
    responder::{
        Config,
        Host as _,
        Reply,
        Responder,
        Response, //
    },
    run::Service,
    wire::Packet,
};

/// What the receive lock guards.
pub(super) struct RecvSide {
    pub(super) responder: Responder<KVec<Reply>>,
    pub(super) receive: Receive,
    pub(super) mtu: Mtu,
    /// The way to the peer of a connected QP.
    pub(super) path: Option<Path>,
    /// Whether the last request came as a packet. If not, its sender collects the responses.
    pub(super) on_wire: bool,
    backoff: Backoff,
    /// Requests that wait for a page.
    parked: Parked,
    /// Whether a request has arrived.
    established: bool,
    /// Whether the flush on entering ERR has finished.
    flushed: bool,
}

fn config(service: Service, mtu: Mtu, attributes: &QpAttributes) -> Config {
    Config {
        service,
        mtu,
        access: Access(attributes.access),
        min_rnr_timer: attributes.min_rnr_timer,
        qkey: attributes.qkey,
    }
}

fn new_responder(service: Service) -> Responder<KVec<Reply>> {
    let config = config(service, Mtu::MAX, &QpAttributes::default());
    Responder::new(config, Psn::default(), KVec::new())
}

impl RecvSide {
    pub(super) fn new(parts: &Parts) -> Result<Self> {
        Ok(Self {
            responder: new_responder(parts.service),
            receive: Receive::new(parts.rq.shape())?,
            mtu: Mtu::MAX,
            path: None,
            on_wire: false,
            backoff: Backoff::default(),
            parked: Parked::default(),
            established: false,
            flushed: false,
        })
    }

    /// Forgets all receives and attributes.
    pub(super) fn reset(&mut self, parts: &Parts) {
        if parts.rq.shared.is_none() {
            parts.rq.discard();
        }
        self.responder = new_responder(parts.service);
        (self.path, self.backoff, self.parked) = Default::default();
        (self.established, self.flushed) = (false, false);
    }

    /// Makes the responder follow the attributes.
    pub(super) fn configure(&mut self, service: Service, mtu: Mtu, attributes: &QpAttributes) {
        self.mtu = mtu;
        self.responder.configure(config(service, mtu, attributes));
    }
}

impl Visit<'_> {
    /// Returns whether the QP takes a run, and counts the drop if not. `path` leads to its peer.
    #[inline(always)]
    pub(super) fn admits(&self, packet: &Packet, path: Option<&Path>) -> bool {
        let reason = if packet.service != self.qp.service {
            Counter::DropTransport
        } else if !self.qp.state().takes_packets() {
            Counter::DropQpState
        } else if path.is_some_and(|path| !path.is_reverse_of(&packet.envelope)) {
            Counter::DropAddress
        } else {
            return true;
        };
        self.tally.add(reason, packet.run.packets);
        false
    }

    /// Hands an admitted run of requests to the responder. Returns how many are dealt with.
    pub(super) fn execute(
        &self,
        side: &mut RecvSide,
        packet: &Packet,
        payload: &Payload<'_>,
    ) -> u32 {
        let first = !core::mem::replace(&mut side.established, true);
        if first && self.qp.service != Service::Ud && self.qp.state() == State::Rtr {
            self.owe(Due::Established);
        }
        let mut host = Host::new(self, &mut side.receive).receiving(packet, payload);
        side.responder.receive(&mut host, &packet.run)
    }

    /// Takes requests from the wire, and then answers them all. Returns whether that leaves work
    /// for a worker.
    pub(super) fn take_requests(&self, arrivals: &mut Arrivals<'_>) -> bool {
        let side = &mut *self.qp.recv.lock(self.turn.bh);
        let (mut admitted, mut result) = (false, Ok(()));
        arrivals.take_alike(side.mtu, |packet, payload| {
            // The port counts a packet for a group, once.
            if packet.destination == self.qp.number {
                self.tally.traffic(Direction::In, packet);
            }
            if !self.admits(packet, side.path.as_ref()) {
                return;
            }
            (admitted, side.on_wire) = (true, true);
            if !side.parked.is_empty() {
                return side.parked.park(self, (packet, 0), payload, side.mtu);
            }
            let taken = self.execute(side, packet, payload);
            if taken < packet.run.packets {
                side.parked.park(self, (packet, taken), payload, side.mtu);
                result = Err(self.later());
            }
        });
        if !admitted {
            return false;
        }
        self.qp.heard_request.store(true, Relaxed);
        // READ data waits its turn if the QP is in line already.
        if self.qp.seat.is_taken() {
            self.turn.end();
        }
        self.respond(side).and(result) == Err(Stop::Worker)
    }

    /// Replays, responds or flushes. Returns whether it left work that could go on.
    pub(super) fn receive_turn(&self) -> bool {
        let side = &mut *self.qp.recv.lock(self.turn.bh);
        self.release_held();
        let result = match self.qp.state() {
            State::Reset | State::Init => return false,
            State::Err => self.flush_receives(side),
            _ => {
                let RecvSide {
                    parked,
                    responder,
                    receive,
                    ..
                } = side;
                parked.replay(self, |packet, payload| {
                    let mut host = Host::new(self, receive).receiving(packet, payload);
                    responder.receive(&mut host, &packet.run) > 0
                })
            }
        };
        let responded = self.respond(side);
        [result, responded].contains(&Err(Stop::Worker))
    }

    fn flush_receives(&self, side: &mut RecvSide) -> Result<(), Stop> {
        let qp = self.qp;
        side.parked = Parked::default();
        let mut host = Host::new(self, &mut side.receive);
        side.responder.stop(&mut host);
        while qp.rq.shared.is_none() && host.take_receive().is_some() {
            host.complete(Err(Cause::Flushed));
            self.turn.spend(1, 0);
            if self.turn.is_over() {
                return Err(Stop::Worker);
            }
        }
        if !core::mem::replace(&mut side.flushed, true) {
            if qp.rq.shared.is_some() {
                self.owe(Due::LastWqe);
            } else if qp.is_user() {
                qp.device.watch.add(qp.number);
            }
        }
        Ok(())
    }

    /// Returns the next response whose payload can be read, with that payload.
    #[inline(always)]
    pub(super) fn next_response(
        &self,
        side: &mut RecvSide,
        direct: bool,
    ) -> Result<Option<(Response, Payload<'_>)>, Stop> {
        // A QP that was moved to ERR shows its memory no more, even before it has been flushed.
        if self.qp.state() == State::Err {
            side.responder.stop(&mut Host::new(self, &mut side.receive));
        }
        while let Some(response) = side.responder.poll(self.turn.packets(side.mtu, direct)) {
            // An ACK is not held up: it is short, and may be all that the peer waits for.
            if response.run.len > 0 && self.turn.is_over() {
                return Err(Stop::Worker);
            }
            let payload = Payload::Remote(self.scope(self.qp.domain), response.source);
            match payload.check(response.run.len) {
                Ok(()) => return Ok(Some((response, payload))),
                Err(Fault::Later) => return Err(self.later()),
                Err(Fault::Denied(denial)) => {
                    let mut host = Host::new(self, &mut side.receive);
                    side.responder.refuse(&mut host, &response, denial);
                }
            }
        }
        Ok(None)
    }

    /// Sends the responses to requests that came as packets.
    fn respond(&self, side: &mut RecvSide) -> Result<(), Stop> {
        let Some(path) = side.path.filter(|_| side.on_wire) else {
            return Ok(());
        };
        let mut batch = None;
        let mut respond = || {
            while let Some((response, payload)) = self.next_response(side, false)? {
                let departure = Departure {
                    path: &path,
                    packet: &self.packet(&path, response.run),
                    mtu: side.mtu,
                    payload: &payload,
                    followed: side.responder.backlog() > 1,
                };
                let (sent, result) = self.transmit(&mut side.backoff, &mut batch, &departure);
                side.responder.sent(&response, sent);
                result?;
            }
            Ok(())
        };
        let result = respond().and(self.dispatch(&mut side.backoff, &mut batch, 0));
        self.qp.replies_due.store(side.responder.backlog(), Relaxed);
        result
    }
}
