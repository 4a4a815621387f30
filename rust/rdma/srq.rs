// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.
//!
//! See [`super::device`] for the contract of the callbacks.

use super::{
    context::PdObject,
    events::{
        self,
        Target,
        WithEvents, //
    },
    object::{
        status,
        Object, //
    },
    verbs::SrqAttributes,
    wr::QueueId,
    Device,
    Events,
    RecvList,
    UserData, //
};
use crate::{
    bindings,
    prelude::*, //
};
use kernel::sync::Arc;

/// A shared receive queue.
pub trait Srq<D: Device>: Sized + Send + Sync {
    /// Creates an SRQ that holds at least what `attributes` asks for.
    fn create(
        pd: &D::Pd,
        attributes: SrqAttributes,
        events: Arc<Events>,
        user: Option<UserData<'_, D>>,
    ) -> Result<Self>;

    /// Returns what the SRQ really holds, and its limit.
    fn query(&self) -> SrqAttributes;

    /// Changes the size, the limit or both.
    fn modify(
        &self,
        max_wr: Option<u32>,
        limit: Option<u32>,
        user: Option<UserData<'_, D>>,
    ) -> Result;

    /// Takes a kernel consumer's receives, in any context.
    fn post_recv(&self, list: &mut RecvList<'_>) -> Result;
}

pub(super) struct SrqData<D: Device> {
    pub(super) srq: D::Srq,
    /// `None` for a user's.
    pub(super) queue: Option<QueueId>,
}

pub(super) type SrqObject<D> = Object<bindings::ib_srq, WithEvents<SrqData<D>>>;

pub(super) fn install<D: Device>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_srq = SrqObject::<D>::SIZE;
    ops.create_srq = Some(create_srq::<D>);
    ops.destroy_srq = Some(events::destroy::<_, SrqData<D>>);
    ops.modify_srq = Some(modify_srq::<D>);
    ops.query_srq = Some(query_srq::<D>);
    ops.post_srq_recv = Some(post_srq_recv::<D>);
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn create_srq<D: Device>(
    raw: *mut bindings::ib_srq,
    init: *mut bindings::ib_srq_init_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the contract.
    unsafe {
        if (*init).srq_type != bindings::IB_SRQT_BASIC {
            return EOPNOTSUPP.to_errno();
        }
        let (pd, user) = (PdObject::<D>::get((*raw).pd), UserData::from_raw(udata));
        WithEvents::create(raw, Target::Srq(raw), |events| {
            let queue = user.is_none().then(QueueId::new);
            let srq = D::Srq::create(pd, (*init).attr, events, user)?;
            (*init).attr = srq.query();
            Ok(SrqData::<D> { srq, queue })
        })
    }
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn modify_srq<D: Device>(
    raw: *mut bindings::ib_srq,
    attributes: *mut SrqAttributes,
    mask: bindings::ib_srq_attr_mask,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: By the contract.
    let (srq, attributes, user) = unsafe {
        (
            &SrqObject::<D>::data(raw).srq,
            attributes,
            UserData::from_raw(udata),
        )
    };
    if mask & !(bindings::IB_SRQ_MAX_WR | bindings::IB_SRQ_LIMIT) != 0 {
        return EINVAL.to_errno();
    }
    // SAFETY: By the contract the fields that the mask names are initialised.
    let (max_wr, limit) = unsafe {
        (
            (mask & bindings::IB_SRQ_MAX_WR != 0).then(|| (*attributes).max_wr),
            (mask & bindings::IB_SRQ_LIMIT != 0).then(|| (*attributes).srq_limit),
        )
    };
    status(srq.modify(max_wr, limit, user))
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn query_srq<D: Device>(
    raw: *mut bindings::ib_srq,
    attributes: *mut SrqAttributes,
) -> c_int {
    // SAFETY: By the contract.
    unsafe { attributes.write(SrqObject::<D>::data(raw).srq.query()) };
    0
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn post_srq_recv<D: Device>(
    raw: *mut bindings::ib_srq,
    first: *const bindings::ib_recv_wr,
    bad: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: By the contract.
    unsafe {
        let SrqData { srq, queue } = SrqObject::<D>::data(raw);
        RecvList::post(first, bad, (*queue, false), |list| srq.post_recv(list))
    }
}
