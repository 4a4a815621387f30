// SPDX-License-Identifier: GPL-2.0

//! Routes, and a small cache of them for each CPU.

use super::device::in6_addr;
use crate::{
    bindings,
    sync::{
        irqs_disabled,
        Bh, //
    },
};
use core::{
    cell::UnsafeCell,
    net::Ipv6Addr,
    ptr::NonNull, //
};
use kernel::{
    cpu::{
        nr_cpu_ids,
        CpuId, //
    },
    prelude::*,
};

/// What decides a route. IPv4 addresses are mapped into IPv6 ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Flow {
    /// The source address.
    pub source: Ipv6Addr,
    /// The destination address. Its family is the flow's.
    pub destination: Ipv6Addr,
    /// The netdev that has the source address.
    pub ifindex: u32,
    /// The traffic class or TOS.
    pub traffic_class: u8,
}

impl Flow {
    #[inline(always)]
    pub(super) fn is_ipv6(&self) -> bool {
        self.destination.to_bits() >> 32 != 0xffff
    }
}

/// # Invariants
///
/// The value owns a reference to `dst`, a route for `flow`.
struct Route {
    flow: Flow,
    dst: NonNull<bindings::dst_entry>,
    cookie: u32,
}

impl Route {
    /// # Safety
    ///
    /// `net` is a live namespace that outlives the route, and has IPv6 if the flow needs it.
    unsafe fn find(net: *mut bindings::net, flow: Flow) -> Option<Self> {
        let (oif, class) = (flow.ifindex as c_int, flow.traffic_class);
        let route = |dst, cookie| NonNull::new(dst).map(|dst| Self { flow, dst, cookie });
        if flow.is_ipv6() {
            let (from, to) = (in6_addr(flow.source), in6_addr(flow.destination));
            let mut cookie = 0;
            // SAFETY: The namespace is live and has IPv6, and the pointers are valid.
            let dst = unsafe { bindings::roxe_route6(net, oif, &from, &to, class, &mut cookie) };
            return route(dst, cookie);
        }

        let [from, to] = [flow.source, flow.destination].map(|a| (a.to_bits() as u32).to_be());
        let through = |oif| {
            // SAFETY: The namespace is live.
            let dst = unsafe { bindings::roxe_route4(net, oif, from, to, class) };
            route(dst, 0)
        };
        // Bound to a netdev, IPv4 would send to another netdev's address over the wire, where the
        // host then refuses its own source address.
        through(0)
            // SAFETY: The route is a valid IPv4 one.
            .filter(|route| unsafe { bindings::roxe_route4_is_local(route.dst.as_ptr()) })
            .or_else(|| through(oif))
    }

    #[inline(always)]
    fn serves(&self, flow: &Flow) -> bool {
        // A multicast route says whether the host is a member, and a join does not outdate it.
        self.flow == *flow
            && !flow.destination.to_canonical().is_multicast()
            // SAFETY: We hold a reference to the route.
            && unsafe { bindings::roxe_dst_is_current(self.dst.as_ptr(), self.cookie) }
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        // SAFETY: We own a reference, and the route's namespace is live.
        unsafe { bindings::dst_release(self.dst.as_ptr()) };
    }
}

const SLOT_BITS: u32 = 4;
type Slots = [Option<Route>; 1 << SLOT_BITS];

/// The routes that each CPU used last. They belong to the port, not to QPs, so that they can all
/// be dropped before their namespace goes.
///
/// # Invariants
///
/// - `net` is live, and has IPv6 if `ipv6` is set.
/// - Each element of `per_cpu` is used only by its CPU, with bottom halves disabled and
///   interrupts enabled.
pub(super) struct Routes {
    net: *mut bindings::net,
    ipv6: bool,
    per_cpu: KVVec<UnsafeCell<Slots>>,
}

// SAFETY: Routes may be released from any thread.
unsafe impl Send for Routes {}

// SAFETY: No two CPUs use the same slots.
unsafe impl Sync for Routes {}

impl Routes {
    /// # Safety
    ///
    /// `net` is live until the value is dropped, and has IPv6 if `ipv6` is set.
    pub(super) unsafe fn new(net: *mut bindings::net, ipv6: bool) -> Result<Self> {
        let mut per_cpu = KVVec::with_capacity(nr_cpu_ids() as usize, GFP_KERNEL)?;
        for _ in 0..nr_cpu_ids() {
            per_cpu.push(UnsafeCell::default(), GFP_KERNEL)?;
        }
        Ok(Self { net, ipv6, per_cpu })
    }

    pub(super) fn net(&self) -> *mut bindings::net {
        self.net
    }

    /// Returns a route, which is valid until the next call on this CPU.
    ///
    /// There is none while interrupts are disabled, for the IP stack must not run then.
    pub(super) fn get(&self, _bh: &Bh, flow: &Flow) -> Option<NonNull<bindings::dst_entry>> {
        const GOLDEN_RATIO: u32 = 0x61c8_8647;

        if flow.ifindex == 0 || (flow.is_ipv6() && !self.ipv6) || irqs_disabled() {
            return None;
        }
        let slots = self.per_cpu.get(CpuId::current().as_u32() as usize)?;
        // SAFETY: The slots are this CPU's. `_bh` keeps softirqs out, a hard interrupt has returned
        // above, and nothing below comes back here.
        let slots = unsafe { &mut *slots.get() };
        let key = (flow.destination.to_bits() ^ flow.source.to_bits() << 8) as u32;
        let hash = (key ^ u32::from(flow.traffic_class)).wrapping_mul(GOLDEN_RATIO);
        let slot = slots.get_mut((hash >> (u32::BITS - SLOT_BITS)) as usize)?;
        if !slot.as_ref().is_some_and(|route| route.serves(flow)) {
            // SAFETY: By the invariant, and the check for IPv6 above.
            *slot = unsafe { Route::find(self.net, *flow) };
        }
        slot.as_ref().map(|route| route.dst)
    }
}
