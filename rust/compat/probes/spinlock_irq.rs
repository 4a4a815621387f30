// SPDX-License-Identifier: GPL-2.0

//! Linux 7.3 has a spinlock that disables interrupts.

pub use kernel::sync::{
    new_spinlock_irq,
    SpinLockIrq, //
};
