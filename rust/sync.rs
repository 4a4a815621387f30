// SPDX-License-Identifier: GPL-2.0

//! Locks, tables and work for code that runs in softirq context.

mod bh;
mod cell;
mod gate;
mod percpu;
mod table;
mod work;

pub use self::{
    bh::{
        Bh,
        ReadSection,
        SpinLockBh, //
    },
    cell::RcuCell,
    gate::Gate,
    percpu::{
        LocalCounters,
        PerCpuCounters, //
    },
    table::{
        Entry,
        Table, //
    },
    work::{
        disable_delayed_work,
        reschedule_delayed_work,
        WorkQueue, //
    },
};

use kernel::sync::ArcBorrow;

/// Returns what `borrow` points at, for its whole lifetime. `Deref` gives only a shorter one.
#[inline]
pub fn target_of<T>(borrow: ArcBorrow<'_, T>) -> &T {
    // SAFETY: An `ArcBorrow` keeps its target alive and shared for its lifetime.
    unsafe { &*core::ptr::from_ref::<T>(&borrow) }
}
