// SPDX-License-Identifier: GPL-2.0

//! The tracepoints of `trace.h`. Each is a no-op instruction until it is enabled.

use crate::{
    bindings,
    rdma::Link, //
};
use core::convert::identity;
use kernel::prelude::*;

/// An argument of type `T`, or a closure that makes it only if the tracepoint is enabled.
pub trait Argument<T> {
    /// Returns the argument.
    fn get(self) -> T;
}

impl<T, F: FnOnce() -> T> Argument<T> for F {
    fn get(self) -> T {
        self()
    }
}

/// A type that C takes.
trait ToC {
    type C;

    fn to_c(self) -> Self::C;
}

macro_rules! argument_types {
    ($($ty:ty => $c:ty, $convert:expr;)+) => {$(
        impl Argument<$ty> for $ty {
            fn get(self) -> $ty {
                self
            }
        }

        impl ToC for $ty {
            type C = $c;

            fn to_c(self) -> $c {
                $convert(self)
            }
        }
    )+};
}

argument_types! {
    u32 => u32, identity;
    u64 => u64, identity;
    &'static CStr => *const c_char, CStr::as_char_ptr;
}

macro_rules! tracepoints {
    ($($(#[$doc:meta])+ fn $name:ident($($arg:ident: $ty:ty),+) = $key:ident, $emit:ident;)+) => {$(
        $(#[$doc])+
        #[inline]
        pub fn $name(link: &Link, $($arg: impl Argument<$ty>),+) {
            #[cfg(CONFIG_TRACEPOINTS)]
            // SAFETY: The symbol is a tracepoint, whose key is a static branch.
            let enabled = unsafe {
                kernel::jump_label::static_branch_unlikely!(
                    keys::$key,
                    kernel::bindings::tracepoint,
                    key
                )
            };
            #[cfg(not(CONFIG_TRACEPOINTS))]
            let enabled = false;

            if enabled {
                // SAFETY: The device is valid by the invariant of `Link`, and the strings are
                // static.
                unsafe { bindings::$emit(link.as_raw(), $($arg.get().to_c()),+) };
            }
        })+

        /// The tracepoints with the `kernel` crate's type, which its static branches need.
        #[cfg(CONFIG_TRACEPOINTS)]
        mod keys {
            #[allow(improper_ctypes)]
            extern "C" {
                $(pub(super) static $key: kernel::bindings::tracepoint;)+
            }
        }
    };
}

tracepoints! {
    /// A send doorbell rang.
    fn doorbell(qpn: u32, backlog: u32) = __tracepoint_roxe_doorbell, roxe_trace_doorbell;
    /// Pacing took a step.
    fn pacing(step: &'static CStr, occupancy: u64, probability: u32)
        = __tracepoint_roxe_pacing, roxe_trace_pacing;
    /// A run of packets left or arrived.
    fn packet(qpn: u32, dir: &'static CStr, op: &'static CStr, psn: u32, packets: u32, len: u32)
        = __tracepoint_roxe_packet, roxe_trace_packet;
    /// A packet was dropped.
    fn drop(qpn: u32, reason: &'static CStr) = __tracepoint_roxe_drop, roxe_trace_drop;
    /// A requester went back to resend.
    fn resend(qpn: u32, reason: &'static CStr) = __tracepoint_roxe_resend, roxe_trace_resend;
    /// A fault rule hit.
    fn fault(qpn: u32, reason: &'static CStr) = __tracepoint_roxe_fault, roxe_trace_fault;
    /// A CQE was written.
    fn completion(qpn: u32, opcode: u32, status: u32, len: u32)
        = __tracepoint_roxe_completion, roxe_trace_completion;
    /// A QP changed its state.
    fn qp_state(qpn: u32, from: u32, to: u32) = __tracepoint_roxe_qp_state, roxe_trace_qp_state;
}
