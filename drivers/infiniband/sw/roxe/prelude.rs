// SPDX-License-Identifier: GPL-2.0

//! What nearly every file of the driver takes from the crates below it.

pub(crate) use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Acquire,
            Atomic,
            Full,
            Relaxed,
            Release, //
        },
        new_mutex,
        new_spinlock,
        new_spinlock_irq,
        Arc,
        ArcBorrow,
        Mutex,
        SpinLockIrq, //
    },
};
pub(crate) use roxe_kernel::{
    rdma::{
        self,
        verbs as ib, //
    },
    sync::{
        peek,
        Bh,
        SpinLockBh, //
    },
    system,
    trace, //
};
pub(crate) use roxe_proto::prelude::*;
