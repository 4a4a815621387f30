// SPDX-License-Identifier: GPL-2.0

//! What many files of the driver take from the crates below it.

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
        verbs as ib,
        Completion,
        Events,
        Link,
        QpAttributes,
        QpChange,
        Sge,
        UserData,
        WrId, //
    },
    sync::{
        peek,
        Bh,
        SpinLockBh,
        Table, //
    },
    system,
    trace, //
};
pub(crate) use roxe_proto::{
    faults::{
        Interest,
        Op, //
    },
    prelude::*,
    route::Route, //
};
