// SPDX-License-Identifier: GPL-2.0

//! The error log: one rate-limited line for each failure that is not a flush.

use crate::{
    engine::Qp,
    queue::CompletionQueue, //
};
use kernel::{
    fmt::Adapter,
    prelude::*, //
};
use roxe_kernel::{
    rdma::{
        self,
        WrId, //
    },
    sync::Bh,
};
use roxe_proto::{
    error::Cause,
    responder::Event, //
};

/// Reports a request that completed in error. `kind` is its opcode's name, or "RECV".
#[cold]
pub(crate) fn completion(
    qp: &Qp,
    cq: &CompletionQueue,
    bh: &Bh,
    wr_id: WrId,
    kind: &str,
    cause: Cause,
) {
    let status = cause.status() as u32;
    qp.device.link.log_ratelimited(format_args!(
        "qp {} cq {} wr_id {} {kind}: status {status} ({}): {cause}",
        qp.number.get(),
        cq.events.cq_number(bh).unwrap_or(0),
        Adapter(&wr_id),
        Adapter(&rdma::status_text(status)),
    ));
}

/// Reports a peer's request that failed the QP without a completion to show for it.
#[cold]
pub(crate) fn refused_request(qp: &Qp, event: Event) {
    let (link, number) = (&qp.device.link, qp.number.get());
    match event {
        Event::Access(Some(denial)) => link.log_ratelimited(format_args!(
            "qp {number} refused a request: {}",
            Cause::RemoteKey(denial)
        )),
        Event::Access(None) => link.log_ratelimited(fmt!(
            "qp {number} refused a request: bad length or alignment, or above max_dest_rd_atomic"
        )),
        Event::InvalidRequest => link.log_ratelimited(fmt!(
            "qp {number} refused a request: bad opcode, or not allowed by qp_access_flags"
        )),
    }
}
