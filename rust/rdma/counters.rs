// SPDX-License-Identifier: GPL-2.0

//! Hardware counters: the port's, and the sets that QPs can be bound to.
//!
//! See [`super::device`] for the contract of the callbacks.

use super::{
    device,
    object::{
        status,
        Object, //
    },
    qp::QpObject,
    Device,
    Qp, //
};
use crate::bindings;
use core::{
    ptr,
    slice, //
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        Arc, //
    },
};

/// The name of a counter.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct CounterName(bindings::rdma_stat_desc);

// SAFETY: It points only at a static string.
unsafe impl Sync for CounterName {}

impl CounterName {
    /// Names a counter that is always on.
    pub const fn new(name: &'static CStr) -> Self {
        Self(bindings::rdma_stat_desc {
            name: name.as_ptr().cast(),
            flags: 0,
            priv_: ptr::null(),
        })
    }
}

/// Counters that QPs add to instead of the port's. The core adds them to the port's totals.
pub trait CounterSet<D>: Sized + Send + Sync + 'static {
    /// Creates a set of zeros.
    fn create(device: &D) -> Result<Arc<Self>>;

    /// Learns that no QP is bound to the set, nor will be again.
    fn retire(&self, device: &D);

    /// Reads the counters, in the order of [`Device::COUNTERS`].
    fn read(&self, values: &mut [u64]);
}

/// The set is made by the first bind: after a failure before that, the core would not free it.
/// The counter's mutex guards it.
type SetObject<D> = Object<bindings::rdma_counter, Option<Arc<<D as Device>::CounterSet>>>;

pub(super) fn install<D: Device>(ops: &mut bindings::ib_device_ops) {
    ops.alloc_hw_port_stats = Some(alloc_hw_port_stats::<D>);
    ops.get_hw_stats = Some(get_hw_stats::<D>);
    ops.size_rdma_counter = SetObject::<D>::SIZE;
    ops.counter_init = Some(counter_init::<D>);
    ops.counter_alloc_stats = Some(counter_alloc_stats::<D>);
    ops.counter_update_stats = Some(counter_update_stats::<D>);
    ops.counter_bind_qp = Some(counter_bind_qp::<D>);
    ops.counter_unbind_qp = Some(counter_unbind_qp::<D>);
    ops.counter_dealloc = Some(counter_dealloc::<D>);
}

fn alloc_stats<D: Device>() -> *mut bindings::rdma_hw_stats {
    /// Reading is cheap, so sysfs need not show values older than a tick.
    const LIFESPAN_MS: c_ulong = 0;

    let (names, count) = (D::COUNTERS.as_ptr().cast(), D::COUNTERS.len() as c_int);
    // SAFETY: The names are static, and `CounterName` is transparent.
    unsafe { bindings::rdma_alloc_hw_stats_struct(names, count, LIFESPAN_MS) }
}

/// # Safety
///
/// `stats` comes from [`alloc_stats`], and the core lets us write its values during `'a`.
unsafe fn values<'a, D: Device>(stats: *mut bindings::rdma_hw_stats) -> &'a mut [u64] {
    // SAFETY: By the safety requirements.
    unsafe { slice::from_raw_parts_mut((&raw mut (*stats).value).cast(), D::COUNTERS.len()) }
}

extern "C" fn alloc_hw_port_stats<D: Device>(
    _: *mut bindings::ib_device,
    _port: u32,
) -> *mut bindings::rdma_hw_stats {
    alloc_stats::<D>()
}

extern "C" fn counter_alloc_stats<D: Device>(
    _: *mut bindings::rdma_counter,
) -> *mut bindings::rdma_hw_stats {
    alloc_stats::<D>()
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn get_hw_stats<D: Device>(
    raw: *mut bindings::ib_device,
    stats: *mut bindings::rdma_hw_stats,
    _port: u32,
    _index: c_int,
) -> c_int {
    // SAFETY: By the contract.
    unsafe { device::data::<D>(raw).read_counters(values::<D>(stats)) };
    D::COUNTERS.len() as c_int
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn counter_init<D: Device>(counter: *mut bindings::rdma_counter) {
    /// The core files a set under the number that the driver gives it, and 0 stands for none.
    static NUMBERS: Atomic<u32> = Atomic::new(0);

    // SAFETY: By the contract, which leaves the number to the driver.
    unsafe {
        (*counter).id = NUMBERS.fetch_add(1, Relaxed) % u32::MAX + 1;
        SetObject::<D>::data_ptr(counter).write(None);
    }
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn counter_update_stats<D: Device>(
    counter: *mut bindings::rdma_counter,
) -> c_int {
    // SAFETY: By the contract, and the core holds the counter's mutex.
    unsafe {
        if let Some(set) = SetObject::<D>::get(counter) {
            set.read(values::<D>((*counter).stats));
        }
    }
    0
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn counter_bind_qp<D: Device>(
    counter: *mut bindings::rdma_counter,
    raw: *mut bindings::ib_qp,
    _port: u32,
) -> c_int {
    // SAFETY: By the contract, and the core holds the counter's mutex.
    let (slot, qp) = unsafe {
        (
            &mut *SetObject::<D>::data_ptr(counter),
            &QpObject::<D>::data(raw).qp,
        )
    };
    // SAFETY: By the contract.
    let device = unsafe { device::data::<D>((*counter).device) };
    let set = slot
        .take()
        .map_or_else(|| D::CounterSet::create(device), Ok);
    status(set.map(|set| {
        qp.bind_counters(Some(slot.insert(set).clone()));
        // SAFETY: By the contract this field is the driver's to set.
        unsafe { (*raw).counter = counter };
    }))
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn counter_unbind_qp<D: Device>(raw: *mut bindings::ib_qp, _port: u32) -> c_int {
    // SAFETY: By the contract.
    unsafe {
        QpObject::<D>::data(raw).qp.bind_counters(None);
        (*raw).counter = ptr::null_mut();
    }
    0
}

/// # Safety
///
/// The contract.
unsafe extern "C" fn counter_dealloc<D: Device>(counter: *mut bindings::rdma_counter) -> c_int {
    // SAFETY: By the contract.
    unsafe {
        if let Some(set) = SetObject::<D>::take(counter) {
            set.retire(device::data::<D>((*counter).device));
        }
    }
    0
}
