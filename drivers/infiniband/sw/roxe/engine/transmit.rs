// SPDX-License-Identifier: GPL-2.0

//! Runs become packets.

use super::{
    sending::Stop,
    turn::Visit, //
};
use crate::{
    device::Path,
    memory::Payload,
    stats::Direction, //
};
use roxe_kernel::{
    mem::Range,
    net::{
        Frame,
        Undelivered, //
    },
};
use roxe_proto::{
    counter::Counter,
    memory::Fault,
    number::Mtu,
    run::Run,
    time::Time,
    wire::{
        Invariant,
        Packet,
        MAX_HEADERS, //
    },
};

/// Waits out a full queue, so that it costs a pause and not a window of resends.
///
/// The waits double. After the last, packets count as lost until one gets through again.
#[derive(Default)]
pub(super) struct Backoff {
    until: Option<Time>,
    tries: u32,
}

impl Backoff {
    const FIRST_WAIT_NS: u64 = 50_000;
    const TRIES: u32 = 10;

    /// Starts the next wait, and returns whether there is one.
    fn start(&mut self, now: Time) -> bool {
        self.until =
            (self.tries < Self::TRIES).then(|| now.after(Self::FIRST_WAIT_NS << self.tries));
        self.tries = self.tries.saturating_add(1);
        self.until.is_some()
    }
}

/// Returns the CRC of a packet's headers up to the end of the BTH, and their length.
pub(super) fn start_icrc(head: &[u8]) -> Option<(u32, usize)> {
    let invariant = Invariant::new(head)?;
    Some((
        Range::from(invariant.bytes()).crc32(u32::MAX),
        invariant.covers(),
    ))
}

/// Builds one packet. The ICRC is taken over the copy, which no one else can change.
fn build(packet: &Packet, payload: &Payload<'_>, from: u32) -> Result<Option<Frame>, Fault> {
    let Some(mut frame) = u16::try_from(packet.wire_len()).ok().and_then(Frame::new) else {
        return Ok(None);
    };
    let mut append = |bytes: Range<'_>| frame.append(bytes).ok_or(Fault::Later);
    append(packet.emit(&mut [0; MAX_HEADERS]).into())?;
    payload.read(from, packet.run.len, &mut append)?;
    append(
        [0; 3]
            .get(..packet.pad() as usize)
            .unwrap_or_default()
            .into(),
    )?;

    let bytes = &*frame.bytes();
    let (crc, covered) = start_icrc(bytes).ok_or(Fault::Later)?;
    let icrc = !Range::from(bytes.get(covered..).unwrap_or_default()).crc32(crc);
    frame
        .append(icrc.to_le_bytes().as_slice().into())
        .ok_or(Fault::Later)?;
    Ok(Some(frame))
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
    pub(super) fn transmit(
        &self,
        backoff: &mut Backoff,
        path: &Path,
        whole: &Packet,
        mtu: Mtu,
        payload: &Payload<'_>,
    ) -> (u32, Result<(), Stop>) {
        if backoff.until.is_some_and(|until| self.now() < until) {
            self.wake_at(backoff.until);
            return (0, Err(Stop::Netdev));
        }
        backoff.until = None;

        for index in 0..whole.run.packets {
            let run = whole.run.slice(index, 1, mtu);
            let packet = Packet { run, ..*whole };
            self.turn.spend(1, run.len);
            let Ok(frame) = build(&packet, payload, mtu.span(index)) else {
                return (index, Err(self.later()));
            };
            match frame.ok_or(Undelivered::Full).and_then(|frame| {
                match self.qp.device.faults.are_armed() {
                    true => self.tamper(path, &run.body, frame),
                    false => self.emit(path, frame),
                }
            }) {
                Ok(()) => {
                    backoff.tries = 0;
                    self.tally.traffic(Direction::Out, &packet);
                }
                Err(Undelivered::Full) if backoff.start(self.now()) => {
                    self.tally.add(Counter::TxStalls, 1);
                    self.wake_at(backoff.until);
                    return (index, Err(Stop::Netdev));
                }
                Err(reason) => self.count_unsent(reason),
            }
        }
        (whole.run.packets, Ok(()))
    }

    pub(super) fn emit(&self, path: &Path, frame: Frame) -> Result<(), Undelivered> {
        let device = &self.qp.device;
        if !device.is_active() && (!path.local || device.faults.have_cut_port()) {
            return Err(Undelivered::NoRoute);
        }
        device.port.transmit(self.turn.bh, &path.flow(), frame)
    }

    pub(super) fn count_unsent(&self, reason: Undelivered) {
        let counter = match reason {
            Undelivered::NoRoute => Counter::TxDropNoRoute,
            Undelivered::Full | Undelivered::Refused => Counter::TxDropRefused,
        };
        self.tally.add(counter, 1);
        self.tally.add(Counter::SendErr, 1);
    }
}
