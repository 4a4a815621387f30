// SPDX-License-Identifier: GPL-2.0

//! How much of a sender's packets the host's queues still hold.
//!
//! Each skb is charged to a socket that is never bound or used otherwise. Freeing one then runs
//! only the kernel's own code, so a netdev may keep it after the sender and the module have gone.

use crate::bindings;
use core::ptr;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Full,
            Release, //
        },
        Arc, //
    },
    types::Opaque,
};

/// Who waits for packets to leave.
pub trait Waiter: Send + Sync {
    /// Learns that enough have, with interrupts disabled and perhaps under a qdisc's lock.
    fn wake(&self);
}

/// # Invariants
///
/// The value owns the socket.
struct Socket(*mut bindings::socket);

impl Drop for Socket {
    fn drop(&mut self) {
        // SAFETY: By the invariant. The skbs that are charged to it keep what they need.
        unsafe { bindings::sock_release(self.0) };
    }
}

/// The packets of one sender. Dropping it may sleep.
///
/// # Invariants
///
/// `entry` is on the socket's wait queue, or is about to be or has just been, if `waiting` is set.
/// Otherwise it is an empty list.
#[pin_data(PinnedDrop)]
pub struct SendBuffer<W: Waiter> {
    /// Who is woken.
    pub waiter: W,
    socket: Socket,
    sock: *mut bindings::sock,
    waiting: Atomic<bool>,
    #[pin]
    entry: Opaque<bindings::wait_queue_entry>,
}

// SAFETY: A socket may be released from any task, and `W` is `Send`.
unsafe impl<W: Waiter> Send for SendBuffer<W> {}

// SAFETY: Shared access uses the socket's atomic count, and the entry under its queue's lock.
unsafe impl<W: Waiter> Sync for SendBuffer<W> {}

impl<W: Waiter> SendBuffer<W> {
    /// Creates an empty buffer, which is charged to the caller's cgroup. May sleep.
    pub fn new(waiter: W) -> Result<Arc<Self>> {
        let mut socket = ptr::null_mut();
        // SAFETY: The first namespace is static, and so outlives any packet. Routes do not come
        // from the socket, so its namespace and its family do not matter.
        to_result(unsafe {
            let (net, udp) = (&raw mut bindings::init_net, bindings::ROXE_IPPROTO_UDP);
            let (family, kind) = (bindings::AF_INET as c_int, bindings::SOCK_DGRAM as c_int);
            bindings::sock_create_kern(net, family, kind, udp.into(), &mut socket)
        })?;
        // SAFETY: The socket is new and ours.
        let (sock, socket) = (unsafe { bindings::roxe_socket_sk(socket) }, Socket(socket));
        let buffer = pin_init!(Self {
            waiter,
            socket,
            sock,
            waiting: Atomic::new(false),
            // SAFETY: `slot` is valid for writes and pinned.
            entry <- Opaque::ffi_init(|slot: *mut bindings::wait_queue_entry| unsafe {
                let list = &raw mut (*slot).entry;
                slot.write(bindings::wait_queue_entry {
                    func: Some(Self::woken),
                    entry: bindings::list_head { next: list, prev: list },
                    ..Default::default()
                });
            }),
        });
        Arc::pin_init(buffer, GFP_KERNEL_ACCOUNT)
    }

    pub(super) fn sock(&self) -> *mut bindings::sock {
        self.sock
    }

    /// Returns the memory of the packets that have not left.
    #[inline]
    pub fn queued(&self) -> u32 {
        // SAFETY: We hold the socket.
        unsafe { bindings::roxe_sk_wmem_alloc_get(self.sock) as u32 }
    }

    /// Has the waiter woken once less than `bytes` are queued. Returns `false` if that is so
    /// already, and then it may be woken or not.
    pub fn wake_below(&self, bytes: u32) -> bool {
        // SAFETY: We hold the socket, and by the invariant whoever sets `waiting` has the entry.
        // A socket is writable below half its buffer, in which it counts one byte for itself.
        unsafe {
            let size = bytes
                .saturating_add(1)
                .saturating_mul(2)
                .min(c_int::MAX as u32);
            bindings::roxe_sk_set_sndbuf(self.sock, size as c_int);
            if !self.waiting.xchg(true, Full) {
                bindings::add_wait_queue(bindings::roxe_sk_sleep(self.sock), self.entry.get());
            }
        }
        // Pairs with the barrier in `skwq_has_sleeper`.
        crate::sync::smp_mb();
        self.queued() >= bytes
    }

    /// # Safety
    ///
    /// The wait queue calls this under its lock, for the entry of a `SendBuffer<W>`.
    unsafe extern "C" fn woken(
        entry: *mut bindings::wait_queue_entry,
        _mode: c_uint,
        _flags: c_int,
        _key: *mut c_void,
    ) -> c_int {
        // SAFETY: By the safety requirements. Dropping the buffer takes the same lock first.
        let (waiting, waiter) = unsafe {
            bindings::roxe_list_del_init(&raw mut (*entry).entry);
            let this = kernel::container_of!(Opaque::cast_from(entry), Self, entry);
            (&(*this).waiting, &(*this).waiter)
        };
        waiting.store(false, Release);
        waiter.wake();
        0
    }
}

#[pinned_drop]
impl<W: Waiter> PinnedDrop for SendBuffer<W> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: We hold the socket, and by the invariant the entry is on its queue or on none.
        unsafe {
            bindings::remove_wait_queue(bindings::roxe_sk_sleep(self.sock), self.entry.get())
        };
    }
}
