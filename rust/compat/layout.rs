// SPDX-License-Identifier: GPL-2.0

//! The network's fields that lie in anonymous unions, which bindgen names by their position.
//!
//! They are on the path of every packet, where a call into C for each would cost too much.

use crate::bindings::{
    self,
    dst_entry,
    net_device,
    sk_buff, //
};

/// The group of an skb's fields that has its header offsets, its protocol and its priority.
pub(crate) type SkbHeaders = bindings::sk_buff__bindgen_ty_4__bindgen_ty_1;

/// Returns a pointer to that group.
#[inline]
pub(crate) fn skb_headers(skb: *mut sk_buff) -> *mut SkbHeaders {
    let offset = core::mem::offset_of!(sk_buff, __bindgen_anon_4);
    skb.wrapping_byte_add(offset).cast()
}

/// Says where a checksum starts, from the skb's head, and how far from there it is to be stored.
#[inline]
pub(crate) fn set_checksum_place(headers: &mut SkbHeaders, start: u16, offset: u16) {
    headers.__bindgen_anon_1.__bindgen_anon_1.csum_start = start;
    headers.__bindgen_anon_1.__bindgen_anon_1.csum_offset = offset;
}

/// # Safety
///
/// `skb` is valid, and is being received.
#[inline]
pub(crate) unsafe fn skb_dev(skb: *mut sk_buff) -> *mut net_device {
    // SAFETY: By the safety requirements the union holds the netdev.
    unsafe {
        (*skb)
            .__bindgen_anon_1
            .__bindgen_anon_1
            .__bindgen_anon_1
            .dev
    }
}

/// # Safety
///
/// `skb` is valid, and is on another's fragment list.
#[inline]
pub(crate) unsafe fn skb_next(skb: *mut sk_buff) -> *mut sk_buff {
    // SAFETY: By the safety requirements the union holds the list's links.
    unsafe { (*skb).__bindgen_anon_1.__bindgen_anon_1.next }
}

/// Returns the netdev of a route, which is valid for the current RCU read-side section.
///
/// # Safety
///
/// `dst` is valid.
#[inline]
pub(crate) unsafe fn dst_dev(dst: *mut dst_entry) -> *mut net_device {
    // SAFETY: By the safety requirements. A volatile load is what `rcu_dereference` makes.
    unsafe { (&raw const (*dst).__bindgen_anon_1.dev).read_volatile() }
}

/// Says which CPU XPS is to take an skb to be from.
#[inline]
#[cfg_attr(not(CONFIG_XPS), expect(unused_variables))]
pub(crate) fn set_sender_cpu(headers: &mut SkbHeaders, cpu: u32) {
    #[cfg(CONFIG_XPS)]
    {
        headers.__bindgen_anon_3.sender_cpu = cpu.wrapping_add(1);
    }
}
