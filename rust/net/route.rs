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
    ptr::{
        self,
        NonNull, //
    },
};
use kernel::{
    cpu::{
        nr_cpu_ids,
        CpuId, //
    },
    error::from_err_ptr,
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
    /// Changes with the host's addresses. Gaining one outdates no IPv6 route that led to it.
    pub generation: u32,
}

impl Flow {
    #[inline]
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
        let oif = flow.ifindex as c_int;
        let common = |oif| bindings::flowi_common {
            flowic_oif: oif,
            flowic_proto: bindings::ROXE_IPPROTO_UDP,
            ..Default::default()
        };
        if flow.is_ipv6() {
            // SAFETY: By the safety requirements. The look-up returns an error, or a reference to
            // the `dst_entry` that starts an `rt6_info`.
            return unsafe {
                let mut key = bindings::flowi6 {
                    __fl_common: common(oif),
                    saddr: in6_addr(flow.source),
                    daddr: in6_addr(flow.destination),
                    flowlabel: bindings::roxe_ip6_make_flowinfo(flow.traffic_class.into(), 0),
                    ..Default::default()
                };
                let dst = bindings::ip6_dst_lookup_flow(net, ptr::null(), &mut key, ptr::null());
                let dst = NonNull::new(from_err_ptr(dst).ok()?)?;
                let cookie = bindings::roxe_rt6_get_cookie(dst.as_ptr().cast());
                Some(Self { flow, dst, cookie })
            };
        }

        let [saddr, daddr] = [flow.source, flow.destination].map(|a| (a.to_bits() as u32).to_be());
        let through = |oif| {
            let mut key = bindings::flowi4 {
                __fl_common: common(oif),
                saddr,
                daddr,
                ..Default::default()
            };
            // SAFETY: By the safety requirements. The look-up returns an error, or a reference to
            // an `rtable`, which starts with its `dst_entry`.
            unsafe {
                key.__fl_common.flowic_dscp =
                    bindings::roxe_inet_dsfield_to_dscp(flow.traffic_class);
                let table = bindings::ip_route_output_flow(net, &mut key, ptr::null());
                let dst = NonNull::new(from_err_ptr(table).ok()?)?.cast();
                let local = (*table).rt_type == bindings::ROXE_RTN_LOCAL;
                let cookie = 0;
                Some((Self { flow, dst, cookie }, local))
            }
        };
        // Bound to a netdev, IPv4 would send to another netdev's address over the wire, where the
        // host then refuses its own source address.
        let local = through(0).filter(|(_, local)| *local);
        local.or_else(|| through(oif)).map(|(route, _)| route)
    }

    #[inline]
    fn is_current(&self) -> bool {
        let dst = self.dst.as_ptr();
        // SAFETY: By the invariant we hold the route, and its namespace holds its operations.
        // Others may mark it obsolete, so that is read as `READ_ONCE` would.
        unsafe {
            (&raw const (*dst).obsolete).read_volatile() == 0
                || (*(*dst).ops)
                    .check
                    .is_some_and(|check| !check(dst, self.cookie).is_null())
        }
    }

    #[inline]
    fn serves(&self, flow: &Flow) -> bool {
        // A multicast route says whether the host is a member, and a join does not outdate it.
        self.flow == *flow && !flow.destination.to_canonical().is_multicast() && self.is_current()
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        // SAFETY: By the invariant we own a reference, and `find` was promised a live namespace.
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
