// SPDX-License-Identifier: GPL-2.0

//! The netfilter hook that has batches reach a tunnel socket whole.

use crate::{
    bindings,
    net::skb::{
        ip_header_len,
        shared_info,
        Piece,
        UDP_HEADER_LEN, //
    },
};
use core::slice;
use kernel::{
    error::to_result,
    prelude::*,
    types::Opaque, //
};

/// UDP splits a batch before a tunnel sees it, unless it is marked as a tunnel's. This marks those
/// for one port, once the firewall has let them pass. Dropping it may sleep.
///
/// # Invariants
///
/// `ops` is registered in `net`, which is live.
pub(in crate::net) struct Hook {
    net: *mut bindings::net,
    ops: Pin<KBox<Opaque<bindings::nf_hook_ops>>>,
}

impl Hook {
    /// # Safety
    ///
    /// `net` is live until the value is dropped.
    pub(in crate::net) unsafe fn new(
        net: *mut bindings::net,
        port: u16,
        ipv6: bool,
    ) -> Result<Self> {
        let ops = bindings::nf_hook_ops {
            hook: Some(mark),
            priv_: usize::from(port) as *mut c_void,
            pf: match ipv6 {
                true => bindings::ROXE_NFPROTO_IPV6,
                false => bindings::ROXE_NFPROTO_IPV4,
            },
            hooknum: bindings::NF_INET_LOCAL_IN,
            priority: c_int::MAX - 1,
            ..Default::default()
        };
        let ops = KBox::pin(Opaque::new(ops), GFP_KERNEL)?;
        // SAFETY: By the safety requirements. `ops` is pinned, and outlives its registration.
        to_result(unsafe { bindings::nf_register_net_hook(net, ops.get()) })?;
        Ok(Self { net, ops })
    }
}

impl Drop for Hook {
    fn drop(&mut self) {
        // SAFETY: By the invariant. Netfilter may read `ops` for another grace period.
        unsafe {
            bindings::nf_unregister_net_hook(self.net, self.ops.get());
            bindings::synchronize_rcu_expedited();
        }
    }
}

/// Returns the destination port of a packet that starts with a plain IP header and a UDP header.
fn udp_port(head: &[u8], ipv6: bool) -> Option<u16> {
    let protocol = match ipv6 {
        true => head.get(6)?,
        false => head.get(9).filter(|_| head.first() == Some(&0x45))?,
    };
    let udp = head.get(ip_header_len(ipv6).into()..)?;
    let [_, _, high, low, ..] = *udp.first_chunk::<{ UDP_HEADER_LEN as usize }>()?;
    (*protocol == bindings::ROXE_IPPROTO_UDP).then_some(u16::from_be_bytes([high, low]))
}

/// A clone shares the mark with an skb that may be on its way out of the host, so it is left to be
/// split.
///
/// # Safety
///
/// Netfilter calls this for a [`Hook`], with an skb that starts at its IP header.
unsafe extern "C" fn mark(
    port: *mut c_void,
    skb: *mut bindings::sk_buff,
    state: *const bindings::nf_hook_state,
) -> c_uint {
    // SAFETY: By the safety requirements. No one else has the head or the shared information of an
    // skb that is neither cloned nor shared.
    unsafe {
        let shared = shared_info(skb);
        if (*shared).gso_type == bindings::ROXE_SKB_GSO_UDP_L4
            && !bindings::roxe_skb_cloned(skb)
            && !bindings::roxe_skb_shared(skb)
        {
            let head = Piece::head(skb, 0);
            let head = slice::from_raw_parts(head.data, head.end as usize);
            if udp_port(head, (*state).pf == bindings::ROXE_NFPROTO_IPV6) == Some(port as u16) {
                (*shared).gso_type |= bindings::ROXE_SKB_GSO_UDP_TUNNEL;
            }
        }
    }
    bindings::NF_ACCEPT
}
