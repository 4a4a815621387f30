// SPDX-License-Identifier: GPL-2.0

//! Runs become packets.

use super::{
    batch::{
        Batch,
        Purpose,
        Unwritten, //
    },
    sending::Stop,
    turn::Visit, //
};
use crate::{
    device::Path,
    memory::Payload,
    stats::Direction, //
};
use roxe_kernel::net::{
    Frame,
    Undelivered, //
};
use roxe_proto::{
    counter::Counter,
    faults::Op,
    number::Mtu,
    run::Run,
    time::Time,
    wire::Packet, //
};

/// Waits out a full queue, so that it costs a pause and not a window of resends.
///
/// The waits double. After the last, packets count as lost until one gets through again.
#[derive(Default)]
pub(super) struct Backoff {
    /// The end of the wait, or 0.
    until: Time,
    tries: u32,
}

impl Backoff {
    const FIRST_WAIT_NS: u64 = 50_000;
    const TRIES: u32 = 10;

    /// Starts the next wait, and returns whether there is one.
    fn start(&mut self, now: Time) -> bool {
        let waits = self.tries < Self::TRIES;
        if waits {
            self.until = now.after(Self::FIRST_WAIT_NS << self.tries);
        }
        self.tries = self.tries.saturating_add(1);
        waits
    }
}

/// A run on its way to the wire.
pub(super) struct Departure<'a> {
    pub(super) path: &'a Path,
    pub(super) packet: &'a Packet,
    pub(super) mtu: Mtu,
    pub(super) payload: &'a Payload<'a>,
    /// Whether another run is likely to follow in this turn, and may share a batch with this one.
    pub(super) followed: bool,
}

impl Visit<'_> {
    /// Addresses a run of the QP.
    #[inline(always)]
    pub(super) fn packet(&self, path: &Path, run: Run) -> Packet {
        Packet {
            envelope: path.envelope,
            service: self.qp.service,
            destination: path.qp,
            run,
        }
    }

    /// Sends a run as packets. Returns how many are gone, sent or lost, and what stopped the rest.
    ///
    /// The last of a run that is followed may stay in `batch`, for [`Self::dispatch`] to send
    /// before the caller drops its lock.
    pub(super) fn transmit(
        &self,
        backoff: &mut Backoff,
        batch: &mut Option<Batch>,
        run: &Departure<'_>,
    ) -> (u32, Result<(), Stop>) {
        if backoff.until != Time(0) && self.now() < backoff.until {
            self.wake_at(Some(backoff.until));
            return (0, Err(Stop::Netdev));
        }
        backoff.until = Time(0);

        let mut gone = 0;
        let result = self.write_run(backoff, batch, run, &mut gone);
        (gone, result)
    }

    fn write_run(
        &self,
        backoff: &mut Backoff,
        batch: &mut Option<Batch>,
        run: &Departure<'_>,
        gone: &mut u32,
    ) -> Result<(), Stop> {
        let (whole, purpose) = (run.packet.run, self.purpose(run, batch.is_some()));
        // Sends the batch, which holds the run's packets from `gone` up to `end`.
        let mut dispatch = |backoff: &mut Backoff, batch: &mut Option<Batch>, end: u32| {
            self.dispatch(backoff, batch, end.saturating_sub(*gone))?;
            *gone = end;
            Ok(())
        };
        let diverges = |open: &Batch| purpose != open.purpose || !open.path.is_beside(run.path);
        if batch.as_ref().is_some_and(diverges) {
            dispatch(backoff, batch, 0)?;
        }

        let (mut packet, mut next) = (*run.packet, 0);
        while next < whole.packets {
            let first = next;
            packet.run = whole.slice(first, 1, run.mtu);
            let has_room = |open: &Batch| open.has_room_for(&packet);
            if !batch.as_ref().is_some_and(has_room) {
                dispatch(backoff, batch, first)?;
                let left = whole.packets.saturating_sub(first);
                *batch = Batch::new(run.path, purpose, &packet, left);
            }
            let (written, result) = self.fill(batch.as_mut(), run, &packet, first);
            next = first.saturating_add(written);
            if let Err(unwritten) = result {
                dispatch(backoff, batch, next)?;
                match unwritten {
                    Unwritten::NoPayload => return Err(self.later()),
                    Unwritten::NoMemory => self.not_sent(backoff, Undelivered::Full, 1, 1)?,
                }
                next = next.saturating_add(1);
                dispatch(backoff, batch, next)?;
            }
        }
        if !run.followed || purpose != Purpose::Several {
            return dispatch(backoff, batch, whole.packets);
        }
        *gone = whole.packets;
        Ok(())
    }

    /// Writes `packet`, which is number `first` of its run, and those like it that follow and fit.
    ///
    /// Returns how many are written, and what kept out the next. The turn pays for one at least.
    #[inline(always)]
    fn fill(
        &self,
        batch: Option<&mut Batch>,
        run: &Departure<'_>,
        packet: &Packet,
        first: u32,
    ) -> (u32, Result<(), Unwritten>) {
        let whole = &run.packet.run;
        // A last packet differs from those before it if it ends the message or asks for an ACK.
        let plain = (whole.packets).saturating_sub((whole.last || whole.ack_request).into());
        let (mut written, mut result) = (0, Err(Unwritten::NoMemory));
        if let Some(open) = batch {
            let (before, alike) = (open.layout.packets(), plain.saturating_sub(first));
            let from = run.mtu.span(first);
            result = open.write(packet, alike.saturating_sub(1), run.payload, from);
            written = open.layout.packets().saturating_sub(before).into();
        }
        let part = whole.slice(first, written.max(1), run.mtu);
        self.turn.spend(part.packets, part.len);
        if written > 0 {
            self.tally.trace(Direction::Out, &part);
        }
        (written, result)
    }

    /// Chooses how the packets of a run are framed. `joining` says that a batch is open.
    #[inline(always)]
    fn purpose(&self, run: &Departure<'_>, joining: bool) -> Purpose {
        if self.qp.device.faults.are_armed() {
            return Purpose::Tampering(Op::of(&run.packet.run.body));
        }
        let several = joining || run.followed || run.packet.run.packets > 1;
        match several && self.takes_batches(run.path) {
            true => Purpose::Several,
            false => Purpose::Single,
        }
    }

    pub(super) fn takes_batches(&self, path: &Path) -> bool {
        let port = &self.qp.device.port;
        !path.envelope.is_multicast() && port.takes_batches(self.turn.bh, &path.flow())
    }

    /// Sends the batch, if there is one. After an error, the caller sends its last `own` again.
    pub(super) fn dispatch(
        &self,
        backoff: &mut Backoff,
        batch: &mut Option<Batch>,
        own: u32,
    ) -> Result<(), Stop> {
        let Some(batch) = batch.take().filter(|batch| batch.layout.packets() > 0) else {
            return Ok(());
        };
        let (path, purpose, layout) = (batch.path, batch.purpose, batch.layout);
        let frame = batch.finish().ok_or(Undelivered::Refused);
        let result = frame.and_then(|frame| match purpose {
            Purpose::Tampering(op) => self.tamper(&path, op, frame),
            _ => self.emit(&path, frame),
        });
        let packets = layout.packets().into();
        if let Err(reason) = result {
            return self.not_sent(backoff, reason, packets, own);
        }
        backoff.tries = 0;
        self.tally
            .volume(Direction::Out, packets, layout.wire_len());
        Ok(())
    }

    /// Counts `packets` as lost, but for the last `own` of them if a full queue can be waited out.
    #[cold]
    fn not_sent(
        &self,
        backoff: &mut Backoff,
        reason: Undelivered,
        packets: u32,
        own: u32,
    ) -> Result<(), Stop> {
        if reason != Undelivered::Full || !backoff.start(self.now()) {
            self.count_unsent(reason, packets);
            return Ok(());
        }
        if packets > own {
            self.count_unsent(reason, packets.saturating_sub(own));
        }
        self.tally.add(Counter::TxStalls, 1);
        self.wake_at(Some(backoff.until));
        Err(Stop::Netdev)
    }

    pub(super) fn emit(&self, path: &Path, frame: Frame) -> Result<(), Undelivered> {
        let device = &self.qp.device;
        if !device.is_active() && (!path.local || device.faults.have_cut_port()) {
            return Err(Undelivered::NoRoute);
        }
        device.port.transmit(self.turn.bh, &path.flow(), frame)
    }

    pub(super) fn count_unsent(&self, reason: Undelivered, packets: u32) {
        let counter = match reason {
            Undelivered::NoRoute => Counter::TxDropNoRoute,
            Undelivered::Full | Undelivered::Refused => Counter::TxDropRefused,
        };
        self.tally.add(counter, packets);
        self.tally.add(Counter::SendErr, packets);
    }
}
