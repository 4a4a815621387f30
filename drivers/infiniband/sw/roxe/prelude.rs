// SPDX-License-Identifier: GPL-2.0

//! What many files of the driver take from the crates below it.

pub(crate) use kernel::sync::{
    atomic::{
        Acquire,
        Atomic,
        Full,
        Relaxed,
        Release, //
    },
    new_mutex,
    new_spinlock,
    Arc,
    ArcBorrow,
    Mutex, //
};
pub(crate) use roxe_kernel::{
    prelude::*,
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
        new_spinlock_irq,
        peek,
        Bh,
        SpinLockBh,
        SpinLockIrq,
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
