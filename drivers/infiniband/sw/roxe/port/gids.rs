// SPDX-License-Identifier: GPL-2.0

//! The device's copy of its GID table, and paths made from it.

use crate::prelude::*;
use roxe_kernel::rdma::{
    Address,
    GidEntry, //
};
use roxe_proto::wire::Envelope;

/// One of the device's addresses.
#[derive(Clone, Copy)]
pub(crate) struct Own {
    index: u16,
    gid: Gid,
    /// The netdev that has it, or 0 if that is in another namespace.
    ifindex: u32,
    pub(crate) vlan: Option<u16>,
}

/// Returns the same path from one QP to another.
pub(crate) fn between(mut path: Path, from: Qpn, to: Qpn) -> Path {
    let label = path.envelope.flow_label;
    path.envelope.source_port = rdma::udp_source_port(label, from.get(), to.get());
    Path { qp: to, ..path }
}

/// The GIDs. All methods work in any context.
#[pin_data]
pub(crate) struct Gids {
    #[pin]
    table: SpinLockIrq<KVec<Own>>,
    /// The number of changes. It moves under the lock.
    generation: Atomic<u32>,
}

impl Gids {
    pub(crate) const LEN: u16 = 256;

    pub(super) fn new() -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            table <- new_spinlock_irq!(KVec::with_capacity(Self::LEN.into(), GFP_KERNEL)?, "Gids::table"),
            generation: Atomic::new(0),
        })
    }

    pub(crate) fn add(&self, entry: &GidEntry<'_>, ifindex: u32) -> Result {
        let mut table = self.table.lock();
        self.generation.fetch_add(1, Relaxed);
        Ok(table.push_within_capacity(Own {
            index: entry.index,
            gid: entry.gid,
            ifindex,
            vlan: entry.vlan,
        })?)
    }

    pub(crate) fn remove(&self, index: u16) {
        let mut table = self.table.lock();
        self.generation.fetch_add(1, Relaxed);
        table.retain(|own| own.index != index);
    }

    /// Looks for an address, on one netdev or on any.
    pub(crate) fn find(&self, gid: Gid, ifindex: Option<u32>) -> Option<Own> {
        let table = self.table.lock();
        let mut matches = table.iter().filter(|own| own.gid == gid);
        matches
            .find(|own| ifindex.is_none_or(|ifindex| own.ifindex == ifindex))
            .copied()
    }

    /// Looks for an address on one netdev first. A VLAN and its parent often share a link-local one.
    pub(crate) fn find_near(&self, gid: Gid, ifindex: Option<u32>) -> Option<Own> {
        self.find(gid, ifindex).or_else(|| self.find(gid, None))
    }

    /// Returns whether a path leads to this device now, and notes that in it.
    #[inline]
    pub(crate) fn is_local(&self, path: &mut Path) -> bool {
        if path.generation != peek(&self.generation) {
            self.locate(path);
        }
        path.local
    }

    /// The generation is read first, so a change that the search misses leaves the path stale.
    #[cold]
    fn locate(&self, path: &mut Path) {
        let destination = path.envelope.destination;
        let link = destination.is_unicast_link_local().then_some(path.ifindex);
        path.generation = peek(&self.generation);
        path.local = self.find(destination, link).is_some();
    }

    /// Returns the way back for a packet that has come in on a netdev, unless that was to a group.
    pub(crate) fn reverse(&self, envelope: &Envelope, ifindex: Option<u32>) -> Option<Path> {
        let address = Address {
            destination: envelope.source,
            flow_label: envelope.flow_label,
            source_index: self.find_near(envelope.destination, ifindex)?.index as u8,
            hop_limit: u8::MAX,
            traffic_class: envelope.traffic_class,
            service_level: 0,
        };
        self.path(&address).ok()
    }

    /// Resolves an address vector. [`between`] then adds the QPs.
    pub(crate) fn path(&self, address: &Address) -> Result<Path> {
        let is_source = |own: &&Own| own.index == address.source_index.into();
        let source = *self.table.lock().iter().find(is_source).ok_or(EINVAL)?;
        let destination = address.destination;
        if source.gid.to_canonical().is_ipv4() != destination.to_canonical().is_ipv4() {
            return Err(EINVAL);
        }
        let mut path = Path {
            envelope: Envelope {
                source: source.gid,
                destination,
                flow_label: address.flow_label & 0xf_ffff,
                source_port: 0,
                traffic_class: address.traffic_class,
                hop_limit: address.hop_limit,
            },
            qp: Qpn::default(),
            ifindex: source.ifindex,
            service_level: address.service_level & 7,
            local: false,
            generation: 0,
        };
        self.locate(&mut path);
        Ok(path)
    }
}
