// SPDX-License-Identifier: GPL-2.0

//! An endpoint's hold on its netdev, through which it sends.

use super::{
    route::Routes,
    Flow,
    Frame,
    NetDevice,
    Rtnl, //
};
use crate::{
    bindings,
    sync::{
        Bh,
        RcuCell, //
    },
};
use core::net::IpAddr;
use kernel::{
    prelude::*,
    sync::{
        aref::ARef,
        rcu, //
    },
};

/// Why a packet did not leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Undelivered {
    /// There is no route, or no netdev.
    NoRoute,
    /// A queue is full, or memory is short. A later attempt may succeed.
    Full,
    /// The stack refused it, for its size or by a firewall rule.
    Refused,
}

/// What must not outlive the netdev's stay in its namespace.
pub(super) struct Attachment {
    pub(super) netdev: ARef<NetDevice>,
    pub(super) routes: Routes,
}

/// The way to a netdev. It leads nowhere before [`Registry::attach`](super::Registry::attach),
/// and once the netdev has left its namespace.
///
/// # Invariants
///
/// Only the registry fills the cell, and it empties it before the netdev leaves its namespace.
/// The cell holds the only reference to the attachment.
pub struct Port(pub(super) RcuCell<Attachment>);

impl Default for Port {
    fn default() -> Self {
        Self(RcuCell::new(None))
    }
}

impl Port {
    /// Returns the netdev.
    pub fn netdev(&self) -> Option<ARef<NetDevice>> {
        let section = rcu::read_lock();
        Some(self.0.get(&section)?.netdev.clone())
    }

    /// Returns the index of `netdev` for a [`Flow`], or 0 if it is in another namespace.
    pub fn ifindex_of(&self, netdev: &NetDevice) -> u32 {
        let section = rcu::read_lock();
        match self.0.get(&section) {
            Some(attachment) if attachment.routes.net() == netdev.net() => netdev.info().ifindex,
            _ => 0,
        }
    }

    /// Joins or leaves a multicast group on the netdev.
    pub fn set_membership(&self, rtnl: &Rtnl, group: IpAddr, join: bool) -> Result {
        let netdev = self.netdev().ok_or(ENODEV)?;
        netdev.set_membership(rtnl, group, join)
    }

    /// Sends a complete IP packet that belongs to `flow`. The stack does not change its ID.
    pub fn transmit(&self, bh: &Bh, flow: &Flow, mut frame: Frame) -> Result<(), Undelivered> {
        let routes = &self.0.get(bh).ok_or(Undelivered::NoRoute)?.routes;
        let ipv6 = flow.is_ipv6();
        if !frame.is_complete(ipv6) {
            return Err(Undelivered::Refused);
        }
        let dst = routes.get(bh, flow).ok_or(Undelivered::NoRoute)?;
        let (skb, no_socket) = (frame.into_raw(), core::ptr::null_mut());
        // SAFETY: The skb is ours and holds a whole packet of the route's family. The route is
        // valid until the skb has its own reference, and the namespace for the read-side section.
        let status = unsafe {
            bindings::roxe_skb_address(skb, dst.as_ptr(), ipv6, flow.traffic_class);
            match ipv6 {
                true => bindings::ip6_local_out(routes.net(), no_socket, skb),
                false => bindings::ip_local_out(routes.net(), no_socket, skb),
            }
        };
        match u32::try_from(status) {
            Ok(bindings::NET_XMIT_SUCCESS | bindings::NET_XMIT_CN) => Ok(()),
            Ok(_) => Err(Undelivered::Full),
            Err(_) if [ENOBUFS, ENOMEM].contains(&Error::from_errno(status)) => {
                Err(Undelivered::Full)
            }
            Err(_) => Err(Undelivered::Refused),
        }
    }
}
