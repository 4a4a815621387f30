// SPDX-License-Identifier: GPL-2.0

//! The device's copy of its GID table, and paths made from it.

use kernel::{
    prelude::*,
    sync::{
        new_spinlock_irq,
        SpinLockIrq, //
    },
};
use roxe_kernel::{
    net::Flow,
    rdma::{
        self,
        Address,
        GidEntry, //
    },
};
use roxe_proto::{
    number::Qpn,
    wire::{
        Envelope,
        Gid, //
    },
};

/// One of the device's addresses.
#[derive(Clone, Copy)]
pub(crate) struct Own {
    index: u16,
    gid: Gid,
    /// The netdev that has it, or 0 if that is in another namespace.
    ifindex: u32,
    pub(crate) vlan: Option<u16>,
}

/// The way to a QP.
#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) envelope: Envelope,
    pub(crate) qp: Qpn,
    ifindex: u32,
    /// Whether the destination is this device.
    pub(crate) local: bool,
}

impl Path {
    /// Returns the same way from one QP to another.
    #[must_use]
    pub(crate) fn between(mut self, from: Qpn, to: Qpn) -> Self {
        let label = self.envelope.flow_label;
        self.envelope.source_port = rdma::udp_source_port(label, from.get(), to.get());
        self.qp = to;
        self
    }

    pub(crate) fn flow(&self) -> Flow {
        Flow {
            source: self.envelope.source,
            destination: self.envelope.destination,
            ifindex: self.ifindex,
            traffic_class: self.envelope.traffic_class,
        }
    }

    /// Returns whether packets along both paths can share their IP and UDP headers.
    pub(crate) fn is_beside(&self, other: &Self) -> bool {
        self.envelope == other.envelope && self.ifindex == other.ifindex
    }

    /// Returns whether a packet in `envelope` comes back along this path.
    pub(crate) fn is_reverse_of(&self, envelope: &Envelope) -> bool {
        self.envelope.source == envelope.destination && self.envelope.destination == envelope.source
    }
}

/// The GIDs. All methods work in any context, but for `add`.
#[pin_data]
pub(crate) struct Gids {
    #[pin]
    table: SpinLockIrq<KVec<Own>>,
}

impl Gids {
    pub(super) fn new() -> impl PinInit<Self, Error> {
        let len = <super::Device as rdma::Device>::GID_TABLE_LEN;
        try_pin_init!(Self {
            table <- new_spinlock_irq!(KVec::with_capacity(len.into(), GFP_KERNEL)?, "Gids::table"),
        })
    }

    pub(super) fn add(&self, entry: &GidEntry<'_>, ifindex: u32) -> Result {
        Ok(self.table.lock().push_within_capacity(Own {
            index: entry.index,
            gid: entry.gid,
            ifindex,
            vlan: entry.vlan,
        })?)
    }

    pub(super) fn remove(&self, index: u16) {
        self.table.lock().retain(|own| own.index != index);
    }

    /// Looks for an address, on one netdev or on any.
    pub(crate) fn find(&self, gid: Gid, ifindex: Option<u32>) -> Option<Own> {
        let table = self.table.lock();
        let mut matches = table.iter().filter(|own| own.gid == gid);
        matches
            .find(|own| ifindex.is_none_or(|ifindex| own.ifindex == ifindex))
            .copied()
    }

    /// Resolves an address vector. [`Path::between`] then adds the QPs.
    pub(crate) fn path(&self, address: &Address) -> Result<Path> {
        let index = u16::from(address.source_index);
        let source = self
            .table
            .lock()
            .iter()
            .find(|own| own.index == index)
            .copied();
        let source = source.ok_or(EINVAL)?;
        let destination = address.destination;
        if source.gid.to_canonical().is_ipv4() != destination.to_canonical().is_ipv4() {
            return Err(EINVAL);
        }
        let link = destination
            .is_unicast_link_local()
            .then_some(source.ifindex);
        Ok(Path {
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
            local: self.find(destination, link).is_some(),
        })
    }
}
