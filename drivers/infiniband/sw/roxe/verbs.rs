// SPDX-License-Identifier: GPL-2.0

//! The verbs objects, as ib_core holds them. Dropping one destroys it.

pub(crate) mod ah;
pub(crate) mod context;
pub(crate) mod cq;
pub(crate) mod mr;
pub(crate) mod mw;
pub(crate) mod pd;
pub(crate) mod qp;
pub(crate) mod srq;
