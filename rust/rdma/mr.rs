// SPDX-License-Identifier: GPL-2.0

//! Memory regions and memory windows.
//!
//! See [`super::device`] for the contract of the callbacks.

use super::{
    context::PdObject,
    object::{
        status,
        Object, //
    },
    Device,
    Sge, //
};
use crate::{
    bindings,
    compat::ib_core,
    mem::{
        Fetch,
        ScatterList, //
    },
    prelude::*,
};
use core::slice;
use kernel::error::from_result;

/// A memory region. `access` is a set of `enum ib_access_flags`.
pub trait Mr<D: Device>: Sized + Send + Sync {
    /// Registers `len` bytes of the current process at `start`, to be addressed from `iova`.
    fn register(pd: &D::Pd, start: u64, len: u64, iova: u64, access: u32) -> Result<Self>;

    /// Creates the region through which a kernel consumer names its buffers by address.
    fn for_kernel(pd: &D::Pd, access: u32) -> Result<Self>;

    /// Creates a fast-registration region for up to `pages`.
    fn allocate(pd: &D::Pd, pages: u32) -> Result<Self>;

    /// Makes ranges of on-demand regions resident: before returning, if the user will `wait`.
    fn prefetch(
        pd: &D::Pd,
        ranges: impl ExactSizeIterator<Item = Sge>,
        fetch: Fetch,
        wait: bool,
    ) -> Result;

    /// Returns the L_Key, which is the R_Key too.
    fn key(&self) -> u32;

    /// Hands `list` to the [`StagedPages`](crate::mem::StagedPages) of a fast-registration region,
    /// in any context.
    fn map(&self, list: ScatterList<'_>) -> Result;

    /// Ends all access, or refuses to. The region is dropped unless this fails.
    ///
    /// `asked` says that a user calls, and not a kernel consumer or the clean-up after a context.
    fn deregister(&self, asked: bool) -> Result;
}

/// A memory window.
pub trait Mw<D: Device>: Sized + Send + Sync {
    /// Creates an unbound window of type 1 or 2.
    fn create(pd: &D::Pd, type_2: bool) -> Result<Self>;

    /// Returns the first R_Key.
    fn key(&self) -> u32;
}

/// Unlike other objects, an MR is allocated by the driver.
type MrObject<D> = Object<bindings::ib_mr, <D as Device>::Mr>;
type MwObject<D> = Object<bindings::ib_mw, <D as Device>::Mw>;

pub(super) fn install<D: Device>(ops: &mut bindings::ib_device_ops) {
    ops.reg_user_mr = Some(reg_user_mr::<D>);
    ops.get_dma_mr = Some(get_dma_mr::<D>);
    ops.alloc_mr = Some(alloc_mr::<D>);
    ops.map_mr_sg = Some(map_mr_sg::<D>);
    ops.advise_mr = Some(advise_mr::<D>);
    ops.dereg_mr = Some(dereg_mr::<D>);
    ops.size_ib_mw = MwObject::<D>::SIZE;
    ops.alloc_mw = Some(alloc_mw::<D>);
    ops.dealloc_mw = Some(dealloc_mw::<D>);
}

/// Finishes a callback that creates an MR. Allocates first, since only `dereg_mr` undoes `create`.
fn new_mr<D: Device>(create: impl FnOnce() -> Result<D::Mr>) -> *mut bindings::ib_mr {
    let object = || {
        let slot = KBox::new_uninit(GFP_KERNEL_ACCOUNT)?;
        let mr = create()?;
        let core = bindings::ib_mr {
            lkey: mr.key(),
            rkey: mr.key(),
            ..Default::default()
        };
        Ok(KBox::into_raw(slot.write(MrObject::<D>::new(core, mr))).cast())
    };
    object().unwrap_or_else(Error::to_ptr)
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn reg_user_mr<D: Device>(
    pd: *mut bindings::ib_pd,
    start: u64,
    len: u64,
    iova: u64,
    access: c_int,
    dma_handle: *mut bindings::ib_dmah,
    _: *mut bindings::ib_udata,
) -> *mut bindings::ib_mr {
    if !dma_handle.is_null() {
        return EOPNOTSUPP.to_ptr();
    }
    // SAFETY: By the contract.
    let pd = unsafe { PdObject::<D>::get(pd) };
    new_mr::<D>(|| D::Mr::register(pd, start, len, iova, access as u32))
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn get_dma_mr<D: Device>(
    pd: *mut bindings::ib_pd,
    access: c_int,
) -> *mut bindings::ib_mr {
    // SAFETY: By the contract.
    let pd = unsafe { PdObject::<D>::get(pd) };
    new_mr::<D>(|| D::Mr::for_kernel(pd, access as u32))
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn alloc_mr<D: Device>(
    pd: *mut bindings::ib_pd,
    kind: bindings::ib_mr_type,
    pages: u32,
) -> *mut bindings::ib_mr {
    if kind != bindings::IB_MR_TYPE_MEM_REG {
        return EINVAL.to_ptr();
    }
    // SAFETY: By the contract.
    let pd = unsafe { PdObject::<D>::get(pd) };
    new_mr::<D>(|| D::Mr::allocate(pd, pages))
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn map_mr_sg<D: Device>(
    mr: *mut bindings::ib_mr,
    first: *mut bindings::scatterlist,
    entries: c_int,
    offset: *mut c_uint,
) -> c_int {
    let mut mapped = None;
    // INVARIANT: These are the arguments of this call.
    let list = ScatterList {
        mr,
        first,
        entries,
        offset,
        mapped: &mut mapped,
    };
    // SAFETY: By the contract.
    let result = unsafe { MrObject::<D>::get(mr) }.map(list);
    from_result(|| result.and(mapped.ok_or(EINVAL)))
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn advise_mr<D: Device>(
    pd: *mut bindings::ib_pd,
    advice: bindings::ib_uverbs_advise_mr_advice,
    flags: u32,
    first: *mut bindings::ib_sge,
    count: u32,
    _: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    let fetch = match advice {
        bindings::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH => Fetch::Read,
        bindings::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE => Fetch::Write,
        bindings::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => Fetch::Present,
        _ => return EOPNOTSUPP.to_errno(),
    };
    // SAFETY: By the contract. The list is the core's own copy, and is never empty.
    let (pd, list) = unsafe {
        let list = slice::from_raw_parts(first, count as usize);
        (PdObject::<D>::get(pd), list)
    };
    let ranges = list
        .iter()
        .map(|sge| Sge::user(sge.addr, sge.length, sge.lkey));
    let wait = flags & bindings::IB_UVERBS_ADVISE_MR_FLAG_FLUSH != 0;
    status(D::Mr::prefetch(pd, ranges, fetch, wait))
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn dereg_mr<D: Device>(
    mr: *mut bindings::ib_mr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the contract. `new_mr` allocated the MR, and the core forgets it on success.
    status(unsafe {
        MrObject::<D>::get(mr)
            .deregister(ib_core::is_command(udata))
            .map(|()| {
                drop(MrObject::<D>::take(mr));
                drop(KBox::from_raw(mr.cast::<MrObject<D>>()));
            })
    })
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn alloc_mw<D: Device>(
    raw: *mut bindings::ib_mw,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the contract.
    unsafe {
        let pd = PdObject::<D>::get((*raw).pd);
        MwObject::<D>::create(raw, || {
            let window = D::Mw::create(pd, (*raw).type_ == bindings::IB_MW_TYPE_2)?;
            (*raw).rkey = window.key();
            Ok(window)
        })
    }
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn dealloc_mw<D: Device>(raw: *mut bindings::ib_mw) -> c_int {
    // SAFETY: By the contract.
    drop(unsafe { MwObject::<D>::take(raw) });
    0
}
