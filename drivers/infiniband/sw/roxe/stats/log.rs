// SPDX-License-Identifier: GPL-2.0

//! The error log: one rate-limited line for each failure that is not a flush.

use super::Stats;
use crate::prelude::*;
use kernel::fmt::Adapter;
use roxe_proto::responder::Event;

/// Reports a request that completed in error. `kind` is its opcode's name, or "RECV".
#[cold]
pub(crate) fn completion(stats: &Stats<'_>, cq: u32, wr_id: WrId, kind: &str, cause: Cause) {
    let status = cause.status() as u32;
    stats.link.log_ratelimited(format_args!(
        "qp {} cq {cq} wr_id {} {kind}: status {status} ({}): {cause}",
        stats.qp.get(),
        Adapter(&wr_id),
        Adapter(&rdma::status_text(status)),
    ));
}

/// Reports a peer's request that failed the QP without a completion to show for it.
#[cold]
pub(crate) fn refused_request(stats: &Stats<'_>, event: Event) {
    let (link, number) = (stats.link, stats.qp.get());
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
