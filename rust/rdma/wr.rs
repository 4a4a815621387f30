// SPDX-License-Identifier: GPL-2.0

//! The work requests of kernel consumers, and the tokens that stand for their pointers.
//!
//! See "What is trusted" in [`super`].

use super::{
    ah::AhObject,
    object::status,
    Device, //
};
use crate::{
    bindings,
    mem::{
        Range,
        RangeMut, //
    },
};
use core::{
    marker::PhantomData,
    num::NonZeroU64,
    slice, //
};
use kernel::{
    fmt,
    prelude::*,
    sync::atomic::{
        Atomic,
        Relaxed, //
    },
};

/// Names a kernel consumer's send queue, receive queue or SRQ. No two ever have the same name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct QueueId(NonZeroU64);

impl QueueId {
    pub(super) fn new() -> Self {
        static ISSUED: Atomic<u64> = Atomic::new(0);

        Self(NonZeroU64::MIN.saturating_add(ISSUED.fetch_add(1, Relaxed)))
    }
}

/// A request's `wr_id`. A kernel consumer's is a pointer that the core calls through.
#[derive(Clone, Copy, Default)]
pub struct WrId {
    id: u64,
    /// The queue that a kernel consumer posted it to.
    pub(super) queue: Option<QueueId>,
}

impl WrId {
    /// Wraps a user's `wr_id`. It will never be given to a kernel consumer.
    pub const fn user(id: u64) -> Self {
        Self { id, queue: None }
    }

    /// Returns the number.
    pub fn get(&self) -> u64 {
        self.id
    }
}

/// Prints the number in hex, hashed as `%p` does if it may be a kernel address.
impl fmt::Display for WrId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.queue.is_some() {
            true => f.write_fmt(fmt!("{:p}", self.id as *const u8)),
            false => f.write_fmt(fmt!("{:#x}", self.id)),
        }
    }
}

/// A scatter/gather element.
///
/// # Invariants
///
/// If `kernel` is set, a kernel consumer posted the element.
#[derive(Clone, Copy, Default)]
pub struct Sge {
    addr: u64,
    len: u32,
    lkey: u32,
    kernel: bool,
}

impl Sge {
    /// Wraps a user's element. Its address will never be taken for a kernel pointer.
    pub fn user(addr: u64, len: u32, lkey: u32) -> Self {
        Self {
            addr,
            len,
            lkey,
            kernel: false,
        }
    }

    /// Returns the address, the length and the L_Key.
    #[inline]
    pub fn parts(&self) -> (u64, u32, u32) {
        (self.addr, self.len, self.lkey)
    }

    /// Returns the buffer of a kernel consumer's element that is inline, or whose key is that of
    /// a region from [`Mr::for_kernel`](super::Mr::for_kernel).
    #[inline]
    pub fn kernel_buffer(&self, offset: usize, len: usize) -> Option<RangeMut<'_>> {
        if !self.kernel {
            return None;
        }
        // SAFETY: By the invariant a kernel consumer posted the element. That the driver asks only
        // for such an element is trusted, and with virtual DMA its address is a kernel pointer.
        unsafe {
            let buffer = Range::linear(self.addr as *const u8, self.len as usize);
            Some(RangeMut::new(buffer.slice(offset, len)?))
        }
    }
}

/// # Safety
///
/// A kernel consumer posted `count` elements at `first`, which are valid during `'a`.
unsafe fn sges<'a>(
    first: *const bindings::ib_sge,
    count: c_int,
) -> Result<impl ExactSizeIterator<Item = Sge> + 'a> {
    let list = match usize::try_from(count)? {
        0 => &[],
        // SAFETY: By the safety requirements.
        count => unsafe { slice::from_raw_parts(first, count) },
    };
    Ok(list.iter().map(|sge| Sge {
        kernel: true,
        ..Sge::user(sge.addr, sge.length, sge.lkey)
    }))
}

/// The part of a send request that depends on its opcode.
pub enum SendOperands<'a, D: Device> {
    /// The opcode has none, or is not known.
    None,
    /// For a WRITE or a READ: the remote address and key.
    Remote(u64, u32),
    /// For an atomic: those, the value to compare or add, and the value to swap.
    Atomic(u64, u32, u64, u64),
    /// For a SEND on UD: the address handle, the QP and the Q_Key.
    Datagram(&'a D::Ah, u32, u32),
    /// For a fast registration.
    Register {
        /// The new key.
        key: u32,
        /// A set of `enum ib_access_flags`.
        access: u32,
        /// The address of the first byte.
        iova: u64,
        /// The length.
        len: u64,
    },
}

/// A kernel consumer's send request.
pub struct SendRequest<'a, D: Device> {
    /// The consumer's name for it.
    pub wr_id: WrId,
    /// An `enum ib_wr_opcode`.
    pub opcode: u32,
    /// A set of `enum ib_send_flags`.
    pub flags: u32,
    /// The immediate data or the key to invalidate, as it lies in memory.
    pub extra: [u8; 4],
    /// The rest.
    pub operands: SendOperands<'a, D>,
}

/// A kernel consumer's chain of requests.
///
/// # Invariants
///
/// `next` is null, or the first request not yet taken of a chain that is valid during `'a`.
pub struct List<'a, W, D> {
    next: *const W,
    queue: Option<QueueId>,
    /// Whether SENDs are `ib_ud_wr`.
    datagram: bool,
    _call: PhantomData<&'a D>,
}

/// A chain of send requests.
pub type SendList<'a, D> = List<'a, bindings::ib_send_wr, D>;
/// A chain of receive requests.
pub type RecvList<'a> = List<'a, bindings::ib_recv_wr, ()>;

impl<W, D> List<'_, W, D> {
    /// Runs a post callback, and points `bad` at the first request not taken if it fails.
    ///
    /// # Safety
    ///
    /// `first` and `bad` are the arguments of such a callback. `queue` names the queue that it
    /// posts to, unless that is a user's. `datagram` is set for a UD or GSI QP.
    pub(super) unsafe fn post(
        first: *const W,
        bad: *mut *const W,
        (queue, datagram): (Option<QueueId>, bool),
        post: impl FnOnce(&mut List<'_, W, D>) -> Result,
    ) -> c_int {
        let mut list = List {
            next: first,
            queue,
            datagram,
            _call: PhantomData,
        };
        // The core forwards a user's chain too. Its addresses must not pass for the kernel's.
        let result = match queue {
            None => Err(EINVAL),
            Some(_) => post(&mut list),
        };
        if result.is_err() {
            // SAFETY: By the safety requirements.
            unsafe { bad.write(list.next) };
        }
        status(result)
    }

    fn wr_id(&self, id: u64) -> WrId {
        let queue = self.queue;
        WrId { id, queue }
    }
}

impl RecvList<'_> {
    /// Hands each request to `take`, with its elements, until that fails.
    pub fn take_each(
        &mut self,
        mut take: impl FnMut(WrId, &mut dyn ExactSizeIterator<Item = Sge>) -> Result,
    ) -> Result {
        // SAFETY: By the invariant the requests and their elements are valid.
        unsafe {
            while let Some(wr) = self.next.as_ref() {
                let wr_id = self.wr_id(wr.__bindgen_anon_1.wr_id);
                take(wr_id, &mut sges(wr.sg_list, wr.num_sge)?)?;
                self.next = wr.next;
            }
        }
        Ok(())
    }
}

impl<D: Device> SendList<'_, D> {
    /// Hands each request to `take`, with its elements, until that fails.
    pub fn take_each(
        &mut self,
        mut take: impl FnMut(SendRequest<'_, D>, &mut dyn ExactSizeIterator<Item = Sge>) -> Result,
    ) -> Result {
        // SAFETY: By the invariant the requests and their elements are valid.
        unsafe {
            while let Some(wr) = self.next.as_ref() {
                let request = SendRequest {
                    wr_id: self.wr_id(wr.__bindgen_anon_1.wr_id),
                    opcode: wr.opcode,
                    flags: wr.send_flags as u32,
                    extra: wr.ex.imm_data.to_ne_bytes(),
                    operands: self.operands(wr.opcode),
                };
                // Consumers leave the list uninitialised where the opcode has no use for it.
                let count = match wr.opcode {
                    bindings::IB_WR_REG_MR | bindings::IB_WR_LOCAL_INV => 0,
                    _ => wr.num_sge,
                };
                take(request, &mut sges(wr.sg_list, count)?)?;
                self.next = wr.next;
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `self.next` is not null, and has this opcode.
    unsafe fn operands(&self, opcode: bindings::ib_wr_opcode) -> SendOperands<'_, D> {
        // SAFETY: The opcode and the type of the QP say which structure the request starts. The
        // objects that it points at are of this device and live during the call.
        unsafe {
            match opcode {
                bindings::IB_WR_SEND | bindings::IB_WR_SEND_WITH_IMM if self.datagram => {
                    let wr = &*self.next.cast::<bindings::ib_ud_wr>();
                    match wr.ah.is_null() {
                        true => SendOperands::None,
                        false => SendOperands::Datagram(
                            AhObject::<D>::get(wr.ah),
                            wr.remote_qpn,
                            wr.remote_qkey,
                        ),
                    }
                }
                bindings::IB_WR_RDMA_WRITE
                | bindings::IB_WR_RDMA_WRITE_WITH_IMM
                | bindings::IB_WR_RDMA_READ => {
                    let wr = &*self.next.cast::<bindings::ib_rdma_wr>();
                    SendOperands::Remote(wr.remote_addr, wr.rkey)
                }
                bindings::IB_WR_ATOMIC_CMP_AND_SWP | bindings::IB_WR_ATOMIC_FETCH_AND_ADD => {
                    let wr = &*self.next.cast::<bindings::ib_atomic_wr>();
                    SendOperands::Atomic(wr.remote_addr, wr.rkey, wr.compare_add, wr.swap)
                }
                bindings::IB_WR_REG_MR => {
                    let wr = &*self.next.cast::<bindings::ib_reg_wr>();
                    SendOperands::Register {
                        key: wr.key,
                        access: wr.access as u32,
                        iova: (*wr.mr).iova,
                        len: (*wr.mr).length,
                    }
                }
                _ => SendOperands::None,
            }
        }
    }
}
