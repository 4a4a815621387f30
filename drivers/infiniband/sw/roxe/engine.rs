// SPDX-License-Identifier: GPL-2.0

//! The engine: gives QPs their turns, and carries runs between them.
//!
//! A doorbell, a worker and an arriving packet each start a [`Turn`](turn::Turn), which is bounded
//! in bytes and in steps. Within it, a [`Visit`](turn::Visit) works on one QP and collects the
//! handlers that are due, to call them once the locks are dropped.
//!
//! A run for a QP of the same device is handed over by a call (`direct`). Any other becomes packets
//! (`transmit`), and packets that arrive become runs (`arrival`). Both ways lead through the same
//! requester and responder, so checks, errors and counters cannot differ.

mod alarm;
mod arrival;
mod batch;
mod describe;
mod direct;
mod inject;
mod modify;
mod parked;
mod qp;
mod receiving;
mod requester_host;
mod responder_host;
mod sending;
mod start;
mod stream;
mod tamper;
mod transmit;
mod turn;

pub(crate) use self::{
    arrival::{
        destination_of,
        receive, //
    },
    qp::{
        Parts,
        Qp,
        State, //
    },
};
