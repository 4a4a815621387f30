// SPDX-License-Identifier: GPL-2.0

//! Netdevs, and the lock that guards their configuration.

use crate::bindings;
use core::{
    net::IpAddr,
    ptr::NonNull, //
};
use kernel::{
    error::to_result,
    prelude::*,
    sync::aref::AlwaysRefCounted,
    types::{
        NotThreadSafe,
        Opaque, //
    },
};

pub use crate::bindings::roxe_netdev_info as NetDeviceInfo;

/// Proof that the RTNL is held.
///
/// # Invariants
///
/// The current task holds the RTNL.
pub struct Rtnl(NotThreadSafe);

impl Rtnl {
    /// Runs `locked` with the RTNL held. May sleep.
    pub fn with<R>(locked: impl FnOnce(&Rtnl) -> R) -> R {
        // SAFETY: `rtnl_lock` only sleeps.
        unsafe { bindings::rtnl_lock() };
        let result = locked(&Self(NotThreadSafe));
        // SAFETY: We took the lock above.
        unsafe { bindings::rtnl_unlock() };
        result
    }

    /// # Safety
    ///
    /// The current task holds the RTNL for as long as the value exists.
    pub(super) unsafe fn assume_held() -> Self {
        Self(NotThreadSafe)
    }
}

/// A `struct net_device`.
#[repr(transparent)]
pub struct NetDevice(Opaque<bindings::net_device>);

// SAFETY: A netdev may be used and released from any thread.
unsafe impl Send for NetDevice {}

// SAFETY: The methods read fields that others read without a lock too, or ask for the RTNL.
unsafe impl Sync for NetDevice {}

// SAFETY: A netdev is not freed while it has references.
unsafe impl AlwaysRefCounted for NetDevice {
    fn inc_ref(&self) {
        // SAFETY: The netdev is valid.
        unsafe { bindings::roxe_dev_hold(self.as_raw()) };
    }

    unsafe fn dec_ref(this: NonNull<Self>) {
        // SAFETY: The caller gives up a reference.
        unsafe { bindings::roxe_dev_put(this.as_ptr().cast()) };
    }
}

impl NetDevice {
    /// # Safety
    ///
    /// `raw` is a netdev that stays valid during `'a`.
    pub(crate) unsafe fn from_raw<'a>(raw: *mut bindings::net_device) -> &'a Self {
        // SAFETY: The type is transparent, and the caller vouches for the lifetime.
        unsafe { &*raw.cast() }
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::net_device {
        self.0.get()
    }

    /// Returns the namespace, which is valid while the netdev is registered in it.
    pub(crate) fn net(&self) -> *mut bindings::net {
        // SAFETY: The netdev is valid.
        unsafe { bindings::roxe_dev_net(self.as_raw()) }
    }

    /// Runs `call` with the namespace, which stays live even if the netdev leaves it meanwhile.
    ///
    /// Fails with `ENODEV` if the namespace is dying.
    pub(crate) fn with_net(&self, call: impl FnOnce(*mut bindings::net) -> Result) -> Result {
        // SAFETY: The netdev is valid.
        let net = unsafe { bindings::roxe_dev_get_net(self.as_raw()) };
        if net.is_null() {
            return Err(ENODEV);
        }
        let result = call(net);
        // SAFETY: This gives up the reference taken above.
        unsafe { bindings::roxe_put_net(net) };
        result
    }

    /// Returns the state of the netdev.
    pub fn info(&self) -> NetDeviceInfo {
        // SAFETY: The netdev is valid.
        unsafe { bindings::roxe_netdev_info(self.as_raw()) }
    }

    /// Returns the speed of the link in Mb/s, if it is known.
    pub fn speed(&self, _rtnl: &Rtnl) -> Option<u32> {
        // SAFETY: The netdev is valid, and we hold the RTNL.
        Some(unsafe { bindings::roxe_netdev_speed(self.as_raw()) }).filter(|speed| *speed != 0)
    }

    /// Joins or leaves a multicast group, with IGMP or MLD.
    pub(super) fn set_membership(&self, _rtnl: &Rtnl, group: IpAddr, join: bool) -> Result {
        match group {
            IpAddr::V4(group) => {
                let group = u32::from_ne_bytes(group.octets());
                // SAFETY: The netdev is valid, and we hold the RTNL.
                unsafe { bindings::roxe_mc4_membership(self.as_raw(), group, join) };
                Ok(())
            }
            IpAddr::V6(group) => {
                let group = in6_addr(group);
                // SAFETY: The netdev and the address are valid.
                to_result(unsafe { bindings::roxe_mc6_membership(self.as_raw(), &group, join) })
            }
        }
    }
}

pub(super) fn in6_addr(address: core::net::Ipv6Addr) -> bindings::in6_addr {
    let mut raw = bindings::in6_addr::default();
    raw.in6_u.u6_addr8 = address.octets();
    raw
}
