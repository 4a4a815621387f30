// SPDX-License-Identifier: GPL-2.0

//! Counters, tracepoints and the error log.

pub(crate) mod log;
pub(crate) mod performance;

use crate::prelude::*;
use roxe_kernel::{
    rdma::CounterName,
    sync::{
        LocalCounters,
        PerCpuCounters, //
    },
};

/// The names of the counters, as the core takes them.
#[expect(clippy::indexing_slicing, reason = "evaluated at build time")]
pub(crate) const NAMES: [CounterName; Counter::NAMES.len()] = {
    let mut names = [CounterName::new(c""); Counter::NAMES.len()];
    let mut index = 0;
    while index < names.len() {
        names[index] = CounterName::new(Counter::NAMES[index].0);
        index += 1;
    }
    names
};

/// Fills in a value for each of [`NAMES`].
pub(crate) fn fill(values: &mut [u64], value: impl Fn(Counter) -> u64) {
    for (slot, (_, counter)) in values.iter_mut().zip(Counter::NAMES) {
        *slot = value(*counter);
    }
}

/// One of each counter: the port's, or those of the QPs that are bound to it.
pub(crate) struct CounterSet(PerCpuCounters<{ Counter::COUNT }>);

impl CounterSet {
    pub(crate) fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self(PerCpuCounters::new()?), GFP_KERNEL)?)
    }

    /// Adds to a counter, in any context.
    pub(crate) fn add(&self, counter: Counter, amount: u64) {
        self.0.add(counter as usize, amount);
    }

    pub(crate) fn get(&self, counter: Counter) -> u64 {
        self.0.sum(counter as usize)
    }

    /// Returns the quick way to count for a QP, or for the port with QP number 0.
    pub(crate) fn stats<'a>(&'a self, link: &'a Link, qp: Qpn, bh: &'a Bh) -> Stats<'a> {
        Stats {
            counters: self.0.local(bh),
            link,
            qp,
        }
    }
}

struct Bound {
    live: KVec<Arc<CounterSet>>,
    retired: [u64; Counter::COUNT],
}

/// All counters of a device.
#[pin_data]
pub(crate) struct Counters {
    pub(crate) port: Arc<CounterSet>,
    #[pin]
    bound: Mutex<Bound>,
}

impl Counters {
    pub(crate) fn new(port: Arc<CounterSet>) -> impl PinInit<Self> {
        pin_init!(Self {
            port,
            bound <- new_mutex!(Bound { live: KVec::new(), retired: [0; Counter::COUNT] }),
        })
    }

    /// Creates a set that QPs can be bound to. May sleep.
    pub(crate) fn create_set(&self) -> Result<Arc<CounterSet>> {
        let set = CounterSet::new()?;
        self.bound.lock().live.push(set.clone(), GFP_KERNEL)?;
        Ok(set)
    }

    /// Keeps only the sums of a set that no QP uses any more. May sleep.
    pub(crate) fn retire(&self, set: &CounterSet) {
        let mut bound = self.bound.lock();
        bound.live.retain(|live| !core::ptr::eq(&**live, set));
        for (index, total) in bound.retired.iter_mut().enumerate() {
            *total = total.wrapping_add(set.0.sum(index));
        }
    }

    /// Returns a counter with what bound QPs added, for readers whose sums the core does not make.
    /// May sleep.
    pub(crate) fn total(&self, counter: Counter) -> u64 {
        let bound = self.bound.lock();
        let retired = bound.retired.get(counter as usize).copied().unwrap_or(0);
        let sets = bound.live.iter().map(|set| set.get(counter));
        sets.fold(retired, u64::wrapping_add)
            .wrapping_add(self.port.get(counter))
    }
}

/// Counts the events of one turn, and traces those that are drops or resends.
#[derive(Clone, Copy)]
pub(crate) struct Stats<'a> {
    counters: LocalCounters<'a, { Counter::COUNT }>,
    link: &'a Link,
    qp: Qpn,
}

impl Stats<'_> {
    #[inline(always)]
    pub(crate) fn add(&self, counter: Counter, amount: u32) {
        self.counters.add(counter as usize, amount.into());
        match counter {
            Counter::RnrNakRetry
            | Counter::PacketSeqErr
            | Counter::ImpliedNak
            | Counter::EarlyResends
            | Counter::LocalAckTimeout => trace::resend(self.link, self.qp.get(), || name(counter)),
            _ if is_drop(counter) => trace::drop(self.link, self.qp.get(), || name(counter)),
            _ => {}
        }
    }

    pub(crate) fn completion(&self, cqe: &Completion) {
        self.add(Counter::Completions, 1);
        trace::completion(self.link, cqe.qp, cqe.opcode, cqe.status, cqe.byte_len);
    }

    /// Counts the hit of a fault rule with this action.
    pub(crate) fn fault(&self, action: &'static CStr) {
        self.add(Counter::InjectedFaults, 1);
        trace::fault(self.link, self.qp.get(), action);
    }

    /// Counts the packets of a run, and their bytes.
    pub(crate) fn traffic(&self, direction: Direction, packet: &Packet) {
        self.run(direction, &packet.run, packet.wire_len());
    }

    /// Counts the first `packets` of a run that went to `to` by a call, as the wire would have.
    #[inline(always)]
    pub(crate) fn direct(&self, to: &Stats<'_>, packet: &Packet, packets: u32, mtu: Mtu) {
        let part;
        let packet = match packets {
            0 => return,
            _ if packets == packet.run.packets => packet,
            _ => {
                part = packet.slice(0, packets, mtu);
                &part
            }
        };
        let bytes = packet.wire_len();
        self.run(Direction::DirectOut, &packet.run, bytes);
        to.run(Direction::DirectIn, &packet.run, bytes);
    }

    /// Counts a run that takes `len` bytes on the wire.
    #[inline]
    fn run(&self, direction: Direction, run: &Run, len: u32) {
        self.volume(direction, run.packets, len);
        self.trace(direction, run);
    }

    /// Counts packets that take `len` bytes on the wire.
    #[inline]
    pub(crate) fn volume(&self, direction: Direction, packets: u32, len: u32) {
        let counters = match direction {
            Direction::Out | Direction::DirectOut => (Counter::SentPackets, Counter::SentBytes),
            _ => (Counter::ReceivedPackets, Counter::ReceivedBytes),
        };
        self.add(counters.0, packets);
        self.add(counters.1, len);
    }

    #[inline]
    pub(crate) fn trace(&self, direction: Direction, run: &Run) {
        let name = match direction {
            Direction::Out => c"tx",
            Direction::In => c"rx",
            Direction::DirectOut => c"tx_direct",
            Direction::DirectIn => c"rx_direct",
        };
        let operation = || operation(&run.body);
        trace::packet(
            self.link,
            self.qp.get(),
            name,
            operation,
            run.psn.get(),
            run.packets,
            run.len,
        );
    }
}

/// Which way a run goes.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Out,
    In,
    DirectOut,
    DirectIn,
}

fn operation(body: &Body) -> &'static CStr {
    match body {
        Body::Send(_) | Body::Datagram { .. } => c"send",
        Body::Write { .. } => c"write",
        Body::Read(_) => c"read",
        Body::Atomic(..) => c"atomic",
        Body::Flush(..) => c"flush",
        Body::Reserved(_) => c"reserved",
        Body::ReadResponse(_) => c"read_response",
        Body::AtomicAck(..) => c"atomic_ack",
        Body::Ack(Syndrome::Ack, _) => c"ack",
        Body::Ack(Syndrome::Rnr(_), _) => c"rnr_nak",
        Body::Ack(..) => c"nak",
        Body::Congestion => c"cnp",
    }
}

#[inline]
fn is_drop(counter: Counter) -> bool {
    counter == Counter::OutOfBuffer
        || (Counter::DropIcrc..=Counter::TxDropRefused).contains(&counter)
}

fn name(counter: Counter) -> &'static CStr {
    let mut names = Counter::NAMES.iter();
    names
        .find(|(_, named)| *named == counter)
        .map_or(c"", |(name, _)| name)
}
