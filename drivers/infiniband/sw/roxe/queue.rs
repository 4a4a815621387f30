// SPDX-License-Identifier: GPL-2.0

//! Send, receive and completion queues.
//!
//! A user's queue is a ring that the process can overwrite at any time. So the driver keeps its
//! own index and its own idea of the geometry, copies each WQE once, and checks the copy. A kernel
//! consumer's queue holds tokens for its pointers, and is never shared.
//!
//! Indices count entries and wrap at 2^32. Only a ring's header has them masked.

mod completion;
mod receive;
mod send;
mod store;

pub(crate) use self::{
    completion::{
        CompletionQueue,
        Pushed, //
    },
    receive::{
        Receive,
        RecvQueue, //
    },
    send::{
        Fetched,
        SendQueue,
        SendWqe, //
    },
    store::{
        array,
        total_len, //
    },
};

/// One of a QP's two work queues.
#[derive(Clone, Copy)]
pub(crate) enum Queue {
    Send,
    Receive,
}
