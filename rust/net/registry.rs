// SPDX-License-Identifier: GPL-2.0

//! The endpoints that are attached to netdevs, and the notifier that detaches them in time.

use super::{
    port::Attachment,
    route::Routes,
    sockets::{
        Receiver,
        Sockets, //
    },
    NetDevice,
    NetDeviceInfo,
    Port,
    Rtnl,
    Skb, //
};
use crate::{
    bindings,
    sync::{
        Bh,
        Entry, //
    },
};
use core::ptr;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        aref::ARef,
        new_mutex,
        Arc,
        Mutex, //
    },
    types::Opaque,
};

/// Something that sends and receives on a UDP port of one netdev.
pub trait Endpoint: Send + Sync + 'static {
    /// The port.
    const UDP_PORT: u16;

    /// Returns whether a packet that did not come in on the netdev is for this endpoint.
    fn has_address_of(&self, skb: &Skb) -> bool;

    /// Takes a packet, in softirq context.
    fn receive(&self, skb: &Skb, bh: &Bh);

    /// Learns the state of the netdev, at first and whenever it may have changed.
    ///
    /// The RTNL is held, and perhaps the netdev's own lock, which queries of the netdev take too.
    fn netdev_changed(&self, info: NetDeviceInfo);

    /// Learns that its port is about to lead nowhere.
    fn detaching(&self, rtnl: &Rtnl);
}

/// An attached endpoint. The fields are dropped in this order.
struct Member<T: Endpoint> {
    endpoint: Arc<T>,
    port: Arc<Port>,
    _receiver: Entry<Receiver<T>>,
    sockets: Arc<Sockets<T>>,
    netdev: ARef<NetDevice>,
}

impl<T: Endpoint> Drop for Member<T> {
    fn drop(&mut self) {
        drop(self.port.0.replace(None));
    }
}

/// The attached endpoints. It binds the UDP port in each namespace while that has one.
///
/// # Invariants
///
/// - `notifier` is registered once the value is constructed.
/// - `members` changes only under the RTNL. A member is dropped when its netdev is unregistered
///   or leaves its namespace at the latest, so the namespace outlives its sockets and routes.
#[pin_data(PinnedDrop)]
pub struct Registry<T: Endpoint> {
    #[pin]
    members: Mutex<KVec<Member<T>>>,
    #[pin]
    notifier: Opaque<bindings::notifier_block>,
}

// SAFETY: The notifier may be unregistered from any task.
unsafe impl<T: Endpoint> Send for Registry<T> {}

// SAFETY: Only the network core touches the notifier, under its own lock.
unsafe impl<T: Endpoint> Sync for Registry<T> {}

impl<T: Endpoint> Registry<T> {
    /// Creates an empty registry. It may sleep, as may all its methods and dropping it.
    pub fn new() -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            members <- new_mutex!(KVec::new()),
            notifier <- Opaque::try_ffi_init(|slot: *mut bindings::notifier_block| {
                let notifier = bindings::notifier_block {
                    notifier_call: Some(Self::notify),
                    ..Default::default()
                };
                // SAFETY: `slot` is valid and pinned, and `members`, which is all that the
                // callback uses, is initialised.
                to_result(unsafe {
                    slot.write(notifier);
                    bindings::register_netdevice_notifier(slot)
                })
            }),
        })
    }

    /// Attaches an endpoint, and makes its `port` lead to `netdev`.
    ///
    /// Fails with `EEXIST` if the netdev or the port has one already, and with `EADDRINUSE` if
    /// someone else holds the UDP port in the netdev's namespace.
    pub fn attach(&self, netdev: &NetDevice, endpoint: Arc<T>, port: Arc<Port>) -> Result {
        Rtnl::with(|_| {
            let mut members = self.members.lock();
            let (info, net) = (netdev.info(), netdev.net());
            if !info.registered {
                return Err(ENODEV);
            }
            if port.netdev().is_some() || members.iter().any(|m| ptr::eq(&*m.netdev, netdev)) {
                return Err(EEXIST);
            }
            members.reserve(1, GFP_KERNEL)?;

            let sockets = match members.iter().find(|member| member.netdev.net() == net) {
                Some(neighbour) => neighbour.sockets.clone(),
                // SAFETY: The netdev is registered, so by the invariant its namespace outlives
                // the members, which hold the only references.
                None => Arc::new(unsafe { Sockets::bind(net) }?, GFP_KERNEL)?,
            };
            let attachment = Attachment {
                netdev: netdev.into(),
                // SAFETY: As above: dropping the member drops the routes.
                routes: unsafe { Routes::new(net, sockets.has_ipv6()) }?,
            };
            let attachment = Arc::new(attachment, GFP_KERNEL)?;
            let member = Member {
                _receiver: sockets.serve(netdev, endpoint.clone())?,
                endpoint,
                port,
                sockets,
                netdev: netdev.into(),
            };
            drop(member.port.0.replace(Some(attachment)));
            member.endpoint.netdev_changed(info);
            Ok(members.push(member, GFP_KERNEL)?)
        })
    }

    /// Detaches an endpoint, if it is attached. No call to it is running afterwards.
    pub fn detach(&self, endpoint: &T) {
        Rtnl::with(|rtnl| Self::remove(&self.members, rtnl, |m| ptr::eq(&*m.endpoint, endpoint)));
    }

    fn remove(members: &Mutex<KVec<Member<T>>>, rtnl: &Rtnl, which: impl Fn(&Member<T>) -> bool) {
        let mut members = members.lock();
        while let Some(index) = members.iter().position(&which) {
            let Ok(member) = members.remove(index) else {
                break;
            };
            member.endpoint.detaching(rtnl);
            drop(member);
            // SAFETY: Waiting for a grace period needs only a context that may sleep.
            unsafe { bindings::synchronize_rcu_expedited() };
        }
    }

    /// # Safety
    ///
    /// The network core calls this with the RTNL held, for the notifier of a `Registry<T>`.
    unsafe extern "C" fn notify(
        notifier: *mut bindings::notifier_block,
        event: c_ulong,
        info: *mut c_void,
    ) -> c_int {
        // SAFETY: By the safety requirements. The information starts with the netdev's address.
        let (members, netdev, rtnl) = unsafe {
            let this = kernel::container_of!(Opaque::cast_from(notifier), Self, notifier);
            let netdev = NetDevice::from_raw(*info.cast());
            (&(*this).members, netdev, Rtnl::assume_held())
        };
        let is_on_netdev = |member: &Member<T>| ptr::eq(&*member.netdev, netdev);
        match event as bindings::netdev_cmd {
            bindings::NETDEV_UNREGISTER => Self::remove(members, &rtnl, is_on_netdev),
            bindings::NETDEV_UP
            | bindings::NETDEV_DOWN
            | bindings::NETDEV_CHANGE
            | bindings::NETDEV_CHANGEMTU => {
                if let Some(member) = members.lock().iter().find(|member| is_on_netdev(member)) {
                    member.endpoint.netdev_changed(netdev.info());
                }
            }
            _ => {}
        }
        kernel::bindings::NOTIFY_DONE as c_int
    }
}

#[pinned_drop]
impl<T: Endpoint> PinnedDrop for Registry<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The notifier is registered. The core sends it `NETDEV_UNREGISTER` for every
        // netdev on the way, so no member is left.
        unsafe { bindings::unregister_netdevice_notifier(self.notifier.get()) };
    }
}
