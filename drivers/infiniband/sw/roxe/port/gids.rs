// SPDX-License-Identifier: GPL-2.0

//! The device's copy of its GID table, and paths made from it.

use crate::prelude::*;
use core::num::NonZeroU32;
use roxe_kernel::{
    net::is_foreign,
    rdma::{
        Address,
        GidEntry, //
    },
};
use roxe_proto::wire::Envelope;

/// One of the device's addresses.
#[derive(Clone, Copy)]
pub(crate) struct Own {
    index: u16,
    gid: Gid,
    /// The netdev that has it.
    ifindex: u32,
    pub(crate) vlan: Option<u16>,
}

/// Returns the same path from one QP to another.
pub(crate) fn between(mut path: Path, from: Qpn, to: Qpn) -> Path {
    let label = path.envelope.flow_label;
    path.envelope.source_port = rdma::udp_source_port(label, from.get(), to.get());
    Path { qp: to, ..path }
}

/// Returns whether what comes back along a path may do so on a netdev. Other namespaces can have
/// the same addresses, so a foreign netdev stands in for no other.
#[inline]
pub(crate) fn may_arrive_on(path: &Path, ifindex: u32) -> bool {
    !is_foreign(path.ifindex | ifindex) || path.ifindex == ifindex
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

    /// Looks for an address, on one netdev or on any in the port's namespace.
    pub(crate) fn find(&self, gid: Gid, ifindex: Option<u32>) -> Option<Own> {
        let table = self.table.lock();
        let mut matches = table.iter().filter(|own| own.gid == gid);
        matches
            .find(|own| ifindex.map_or(!is_foreign(own.ifindex), |ifindex| own.ifindex == ifindex))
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
        path.local.is_some()
    }

    #[cold]
    fn locate(&self, path: &mut Path) {
        let (table, from) = (self.table.lock(), path.ifindex);
        let with = |gid: Gid| table.iter().filter(move |own| own.gid == gid);
        let source = with(path.envelope.source).find(|own| own.ifindex == from);
        let in_reach = |own: &&Own| match is_foreign(from | own.ifindex) {
            // Nothing routes between namespaces within the device, and a pod may have died.
            true => source.is_some_and(|source| source.vlan == own.vlan),
            false => own.ifindex == from || !own.gid.is_unicast_link_local(),
        };
        let candidates = with(path.envelope.destination).filter(in_reach);
        let nearest = candidates.min_by_key(|own| (own.ifindex != from, is_foreign(own.ifindex)));
        path.local = nearest.and_then(|own| NonZeroU32::new(own.ifindex));
        path.generation = peek(&self.generation);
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
            local: None,
            generation: 0,
        };
        self.locate(&mut path);
        Ok(path)
    }
}
