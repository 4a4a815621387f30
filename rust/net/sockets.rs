// SPDX-License-Identifier: GPL-2.0

//! The UDP sockets of one namespace, and finding the endpoint that a packet is for.

use super::{
    is_foreign,
    Endpoint,
    NetDevice,
    Skb, //
};
use crate::{
    bindings,
    prelude::*,
    sync::{
        Bh,
        Entry,
        Table, //
    },
};
use core::ptr::{
    self,
    NonNull, //
};
use kernel::{
    error::to_result,
    sync::Arc, //
};

/// An endpoint as the receive path sees it.
pub(super) struct Receiver<T> {
    /// The address of its netdev, only to compare.
    netdev: usize,
    /// The index of that netdev for the endpoint's port.
    ifindex: u32,
    endpoint: Arc<T>,
}

/// The endpoints whose own netdev is in the namespace, and those that have a foreign one there.
struct Receivers<T> {
    own: Arc<Table<Receiver<T>>>,
    foreign: Arc<Table<Receiver<T>>>,
}

/// # Invariants
///
/// The value owns the UDP socket, whose namespace is live.
struct Socket {
    sock: NonNull<bindings::sock>,
    #[cfg(CONFIG_NETFILTER)]
    batches: Option<super::batch::Hook>,
}

// SAFETY: A socket may be released from any task.
unsafe impl Send for Socket {}

// SAFETY: There is no shared access.
unsafe impl Sync for Socket {}

impl Socket {
    /// Binds a tunnel socket. May sleep.
    ///
    /// # Safety
    ///
    /// `net` is live until the value is dropped, and the callbacks of `tunnel` are valid with its
    /// user data for a grace period longer.
    unsafe fn bind(
        net: *mut bindings::net,
        port: u16,
        ipv6: bool,
        tunnel: &mut bindings::udp_tunnel_sock_cfg,
    ) -> Result<Self> {
        let mut config = bindings::udp_port_cfg {
            family: match ipv6 {
                true => bindings::AF_INET6,
                false => bindings::AF_INET,
            } as u8,
            local_udp_port: port.to_be(),
            ..Default::default()
        };
        config.set_ipv6_v6only(ipv6.into());
        let mut socket = ptr::null_mut();
        // SAFETY: By the safety requirements. On success `socket` is a new UDP socket.
        unsafe {
            to_result(bindings::roxe_udp_sock_create(
                net,
                &mut config,
                &mut socket,
            ))?;
            let sock = bindings::roxe_socket_sk(socket);
            #[cfg_attr(not(CONFIG_NETFILTER), expect(unused_mut))]
            let mut this = Self {
                sock: NonNull::new(sock).ok_or(ENOMEM)?,
                #[cfg(CONFIG_NETFILTER)]
                batches: None,
            };
            bindings::setup_udp_tunnel_sock(net, sock, tunnel);
            #[cfg(CONFIG_NETFILTER)]
            {
                this.batches = Some(super::batch::Hook::new(net, port, ipv6)?);
                bindings::roxe_udp_set_accept_l4(sock);
                bindings::roxe_udp_set_gro_enabled(sock);
            }
            Ok(this)
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // While the socket holds the port, no one else can receive what the hook marks.
        #[cfg(CONFIG_NETFILTER)]
        drop(self.batches.take());
        // SAFETY: By the invariant we own the socket. The release clears its user data.
        unsafe { bindings::udp_tunnel_sock_release(self.sock.as_ptr()) };
    }
}

/// The port in one namespace. Dropping it may sleep.
///
/// # Invariants
///
/// The user data of each socket points at `receivers`, which outlives it by a grace period.
pub(super) struct Sockets<T: Endpoint> {
    ipv4: Option<Socket>,
    ipv6: Option<Socket>,
    receivers: Arc<Receivers<T>>,
    /// The address of the namespace, only to compare.
    net: usize,
}

impl<T: Endpoint> Sockets<T> {
    /// Binds the port for IPv4, and for IPv6 if the kernel runs it. May sleep.
    ///
    /// # Safety
    ///
    /// `net` is live until the value is dropped.
    pub(super) unsafe fn bind(net: *mut bindings::net) -> Result<Self> {
        let receivers = Receivers {
            own: Table::new(0..=u32::MAX - 1)?,
            foreign: Table::new(0..=u32::MAX - 1)?,
        };
        let mut this = Self {
            ipv4: None,
            ipv6: None,
            receivers: Arc::new(receivers, GFP_KERNEL)?,
            net: net as usize,
        };
        let mut config = bindings::udp_tunnel_sock_cfg {
            sk_user_data: Arc::as_ptr(&this.receivers).cast_mut().cast(),
            encap_type: 1,
            encap_rcv: Some(Self::receive),
            ..Default::default()
        };
        // SAFETY: By the safety requirements. The user data is what `receive` expects, and by the
        // invariant it outlives the sockets by a grace period.
        let mut bind = |ipv6| unsafe { Socket::bind(net, T::UDP_PORT, ipv6, &mut config) };
        this.ipv4 = Some(bind(false)?);
        this.ipv6 = match bind(true) {
            Err(error) if error == EAFNOSUPPORT => None,
            other => Some(other?),
        };
        Ok(this)
    }

    pub(super) fn net(&self) -> *mut bindings::net {
        self.net as *mut bindings::net
    }

    pub(super) fn has_ipv6(&self) -> bool {
        self.ipv6.is_some()
    }

    /// Hands `endpoint` the packets of a netdev, which its port knows by `ifindex`, until a grace
    /// period after the entry is dropped.
    pub(super) fn serve(
        &self,
        netdev: &NetDevice,
        ifindex: u32,
        endpoint: Arc<T>,
    ) -> Result<Entry<Receiver<T>>> {
        let table = match is_foreign(ifindex) {
            true => &self.receivers.foreign,
            false => &self.receivers.own,
        };
        let netdev = netdev.as_raw() as usize;
        table.insert(Arc::new(
            Receiver {
                netdev,
                ifindex,
                endpoint,
            },
            GFP_KERNEL,
        )?)
    }

    /// # Safety
    ///
    /// UDP calls this under RCU for a socket that [`Self::bind`] made, and gives us the skb.
    unsafe extern "C" fn receive(sock: *mut bindings::sock, skb: *mut bindings::sk_buff) -> c_int {
        // SAFETY: By the safety requirements. The user data is null or valid by the invariant.
        let (skb, receivers) = unsafe {
            let receivers = bindings::roxe_sk_user_data(sock).cast::<Receivers<T>>();
            (
                NonNull::new(skb).map(|skb| Skb::from_tunnel(skb)),
                receivers.as_ref(),
            )
        };
        if let (Some(mut skb), Some(receivers)) = (skb, receivers) {
            receivers.dispatch(&mut skb, &Bh::disable());
        }
        0
    }
}

impl<T: Endpoint> Receivers<T> {
    fn dispatch(&self, skb: &mut Skb, bh: &Bh) {
        let all = || self.own.entries(bh).map(|(_, receiver)| receiver);
        // A packet for a local address comes in on the loopback device, and one for a bond on the
        // bond. Only its address tells whose it is.
        let on_netdev = all().find(|receiver| receiver.netdev == skb.real_device() as usize);
        let receiver = on_netdev
            .filter(|_| skb.ifindex().is_some())
            .or_else(|| all().find(|receiver| receiver.endpoint.has_address_of(skb)))
            .or_else(|| self.find_foreign(skb, bh))
            .or(on_netdev);
        if let Some(receiver) = receiver {
            receiver.endpoint.receive(skb, bh);
        }
    }

    /// Finds the endpoint that a packet reaches through a foreign netdev, and notes that in it.
    #[inline(never)]
    fn find_foreign<'a>(&'a self, skb: &mut Skb, bh: &'a Bh) -> Option<&'a Receiver<T>> {
        let (arrival, mut on_netdev) = (skb.ifindex(), None);
        for (_, receiver) in self.foreign.entries(bh) {
            if arrival.is_none() || receiver.netdev == skb.device() as usize {
                skb.set_ifindex(Some(receiver.ifindex));
                // A netdev on a bond is on top of each slave, but only one has its addresses.
                if receiver.endpoint.has_address_of(skb) {
                    return Some(receiver);
                }
                on_netdev = on_netdev.or(arrival.and(Some(receiver)));
            }
        }
        skb.set_ifindex(on_netdev.map(|receiver| receiver.ifindex).or(arrival));
        on_netdev
    }
}

impl<T: Endpoint> Drop for Sockets<T> {
    fn drop(&mut self) {
        (self.ipv4, self.ipv6) = (None, None);
        // SAFETY: Waiting for a grace period needs only a context that may sleep.
        unsafe { bindings::synchronize_rcu_expedited() };
    }
}
