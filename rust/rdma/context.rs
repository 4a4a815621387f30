// SPDX-License-Identifier: GPL-2.0

//! User contexts, what a user's call brings with it, and protection domains.
//!
//! See [`super::device`] for the contract of the callbacks.

use super::{
    device,
    object::{
        status,
        Object, //
    },
    ContextEvents,
    Device, //
};
use crate::bindings;
use core::{
    marker::PhantomData,
    ptr::NonNull, //
};
use kernel::{
    error::to_result,
    mm::virt::VmaNew,
    prelude::*,
    sync::Arc,
    uaccess::{
        UserSlice,
        UserSliceReader, //
    },
};

/// One open of the device by a process.
pub trait Context<D: Device>: Sized + Send + Sync {
    /// Creates a context.
    fn create(device: &Arc<D>, events: Arc<ContextEvents>) -> Result<Self>;

    /// Maps what the driver has offered at `page_offset`.
    fn mmap(&self, page_offset: usize, vma: &VmaNew) -> Result;
}

/// A protection domain.
pub trait Pd<D: Device>: Sized + Send + Sync {
    /// Creates a PD, for a user or for a kernel consumer.
    fn create(device: &Arc<D>, user: Option<UserData<'_, D>>) -> Result<Self>;
}

/// Revokes a context's events as it is dropped.
pub(super) struct Revocation(Arc<ContextEvents>);

impl Drop for Revocation {
    fn drop(&mut self) {
        self.0.revoke();
    }
}

pub(super) type ContextObject<D> =
    Object<bindings::ib_ucontext, (<D as Device>::Context, Revocation)>;
pub(super) type PdObject<D> = Object<bindings::ib_pd, <D as Device>::Pd>;

/// The driver's own part of a user's command.
///
/// # Invariants
///
/// `raw` belongs to a command on a context of a `D`, which runs in the current task during `'a`.
pub struct UserData<'a, D> {
    raw: NonNull<bindings::ib_udata>,
    _call: PhantomData<&'a D>,
}

impl<'a, D: Device> UserData<'a, D> {
    /// # Safety
    ///
    /// `raw` is null or meets the invariant.
    pub(super) unsafe fn from_raw(raw: *mut bindings::ib_udata) -> Option<Self> {
        let _call = PhantomData;
        NonNull::new(raw).map(|raw| Self { raw, _call })
    }

    /// Returns the caller's context.
    pub fn context(&self) -> &'a D::Context {
        // SAFETY: By the invariant the command has a context, which outlives it.
        &unsafe { ContextObject::<D>::get(bindings::roxe_udata_context(self.raw.as_ptr())) }.0
    }

    /// Returns what the provider sent.
    pub fn request(&self) -> UserSliceReader {
        // SAFETY: By the invariant the command that owns `raw` is running in this task.
        let raw = unsafe { self.raw.as_ref() };
        UserSlice::new(UserPtr::from_addr(raw.inbuf as usize), raw.inlen).reader()
    }

    /// Answers the provider, or fails with `EINVAL` if it left too little room.
    pub fn respond(&self, response: &[u8]) -> Result {
        let raw = self.raw.as_ptr();
        // SAFETY: By the invariant the command that owns `raw` is running in this task.
        if unsafe { (*raw).outlen } < response.len() {
            return Err(EINVAL);
        }
        // SAFETY: As above. The core reads `response.len()` bytes, and checks the user's address.
        to_result(unsafe {
            bindings::_ib_respond_udata(raw, response.as_ptr().cast(), response.len())
        })
    }
}

pub(super) fn install<D: Device>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_ucontext = ContextObject::<D>::SIZE;
    ops.alloc_ucontext = Some(alloc_ucontext::<D>);
    ops.dealloc_ucontext = Some(dealloc_ucontext::<D>);
    ops.disassociate_ucontext = Some(disassociate_ucontext);
    ops.mmap = Some(mmap::<D>);
    ops.size_ib_pd = PdObject::<D>::SIZE;
    ops.alloc_pd = Some(alloc_pd::<D>);
    ops.dealloc_pd = Some(dealloc_pd::<D>);
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn alloc_ucontext<D: Device>(
    context: *mut bindings::ib_ucontext,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the contract. The events are revoked if this fails, or else by `dealloc_ucontext`.
    unsafe {
        let device = device::data::<D>((*context).device);
        ContextObject::<D>::create(context, || {
            let events = Revocation(ContextEvents::new(context)?);
            Ok((D::Context::create(device, events.0.clone())?, events))
        })
    }
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn dealloc_ucontext<D: Device>(context: *mut bindings::ib_ucontext) {
    // SAFETY: By the contract.
    drop(unsafe { ContextObject::<D>::take(context) });
}

/// Mapped rings are ordinary pages that outlive the device, so there is nothing to take away. But
/// without this callback, removing the device would wait for every process to close it.
extern "C" fn disassociate_ucontext(_: *mut bindings::ib_ucontext) {}

/// # Safety
///
/// The contract.
unsafe extern "C" fn mmap<D: Device>(
    context: *mut bindings::ib_ucontext,
    vma: *mut bindings::vm_area_struct,
) -> c_int {
    let vma = vma.cast::<kernel::bindings::vm_area_struct>();
    // SAFETY: By the contract, and the VMA is being set up.
    status(unsafe {
        ContextObject::<D>::get(context)
            .0
            .mmap((*vma).vm_pgoff, VmaNew::from_raw(vma))
    })
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn alloc_pd<D: Device>(
    pd: *mut bindings::ib_pd,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the contract.
    unsafe {
        let (device, user) = (device::data::<D>((*pd).device), UserData::from_raw(udata));
        PdObject::<D>::create(pd, || D::Pd::create(device, user))
    }
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn dealloc_pd<D: Device>(
    pd: *mut bindings::ib_pd,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the contract.
    drop(unsafe { PdObject::<D>::take(pd) });
    0
}
