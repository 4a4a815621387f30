// SPDX-License-Identifier: GPL-2.0

//! A software RoCEv2 device with one port, as ib_core sees it.
//!
//! A driver implements [`Device`] and one trait for each kind of verbs object, and creates a
//! [`Registration`]. The callbacks here convert pointers, call the trait, and convert the result.
//! Methods may sleep unless they say otherwise, and several may run on one object at once.
//!
//! # What is trusted
//!
//! A kernel consumer lends its buffers and its `wr_id` as it would to hardware: until the request
//! completes or its QP is destroyed, and a region's pages until it is invalidated. Safe code
//! cannot forge an [`Sge`], a [`WrId`] or a [`PageList`](crate::mem::PageList) that stands for
//! such memory, and a completion reaches a consumer only on the live QP and the CQ that its request
//! belongs to. But no type bounds or ends the loan. That a driver honours each element's L_Key and
//! direction, completes each request once and truthfully, and touches nothing of it afterwards, is
//! the verbs contract, which this crate takes on trust.

mod ah;
mod client;
mod context;
mod context_events;
mod counters;
mod cq;
mod device;
mod events;
mod link;
mod mr;
mod object;
mod qp;
mod registration;
mod srq;
mod sysfs;
mod wr;

pub(crate) use self::object::PORT;
pub use self::{
    ah::{
        udp_source_port,
        Address,
        Ah, //
    },
    context::{
        Context,
        Pd,
        UserData, //
    },
    context_events::ContextEvents,
    counters::{
        CounterName,
        CounterSet, //
    },
    cq::{
        status_text,
        Completion,
        Cq,
        PollBuffer, //
    },
    device::{
        Device,
        GidEntry,
        Mad, //
    },
    events::Events,
    link::Link,
    mr::{
        Mr,
        Mw, //
    },
    qp::{
        Qp,
        QpAttributes,
        QpChange,
        QpInit, //
    },
    registration::Registration,
    srq::Srq,
    wr::{
        RecvList,
        SendList,
        SendOperands,
        SendRequest,
        Sge,
        WrId, //
    },
};

/// The constants and plain structures of the verbs.
pub mod verbs {
    pub use crate::bindings::{
        ib_device_attr as DeviceAttributes,
        ib_event_type as Event,
        ib_port_attr as PortAttributes,
        ib_qp_cap as QpCapacity,
        ib_srq_attr as SrqAttributes,
        IBK_ALLOW_USER_UNREG,
        IBK_ON_DEMAND_PAGING,
        IB_ATOMIC_HCA,
        IB_DEVICE_ATOMIC_WRITE,
        IB_DEVICE_BAD_PKEY_CNTR,
        IB_DEVICE_BAD_QKEY_CNTR,
        IB_DEVICE_CURR_QP_STATE_MOD,
        IB_DEVICE_FLUSH_GLOBAL,
        IB_DEVICE_FLUSH_PERSISTENT,
        IB_DEVICE_MEM_MGT_EXTENSIONS,
        IB_DEVICE_MEM_WINDOW,
        IB_DEVICE_MEM_WINDOW_TYPE_2B,
        IB_DEVICE_PORT_ACTIVE_EVENT,
        IB_DEVICE_RC_RNR_NAK_GEN,
        IB_DEVICE_SRQ_RESIZE,
        IB_DEVICE_SYS_IMAGE_GUID,
        IB_EVENT_COMM_EST,
        IB_EVENT_CQ_ERR,
        IB_EVENT_DEVICE_FATAL,
        IB_EVENT_PORT_ACTIVE,
        IB_EVENT_PORT_ERR,
        IB_EVENT_QP_ACCESS_ERR,
        IB_EVENT_QP_FATAL,
        IB_EVENT_QP_LAST_WQE_REACHED,
        IB_EVENT_QP_REQ_ERR,
        IB_EVENT_SQ_DRAINED,
        IB_EVENT_SRQ_LIMIT_REACHED,
        IB_ODP_SUPPORT,
        IB_ODP_SUPPORT_ATOMIC,
        IB_ODP_SUPPORT_ATOMIC_WRITE,
        IB_ODP_SUPPORT_FLUSH,
        IB_ODP_SUPPORT_READ,
        IB_ODP_SUPPORT_RECV,
        IB_ODP_SUPPORT_SEND,
        IB_ODP_SUPPORT_SRQ_RECV,
        IB_ODP_SUPPORT_WRITE,
        IB_PORT_ACTIVE,
        IB_PORT_CM_SUP,
        IB_PORT_DOWN,
        IB_PORT_PHYS_STATE_DISABLED,
        IB_PORT_PHYS_STATE_LINK_UP,
        IB_PORT_PHYS_STATE_POLLING,
        IB_QPT_GSI,
        IB_QPT_RC,
        IB_QPT_UC,
        IB_QPT_UD,
        IB_SPEED_DDR,
        IB_SPEED_EDR,
        IB_SPEED_FDR10,
        IB_SPEED_HDR,
        IB_SPEED_NDR,
        IB_SPEED_SDR,
        IB_WC_GRH,
        IB_WC_RECV,
        IB_WC_RECV_RDMA_WITH_IMM,
        IB_WC_WITH_IMM,
        IB_WC_WITH_INVALIDATE,
        IB_WIDTH_1X,
        IB_WIDTH_4X,
        RDMA_DRIVER_RXE, //
    };
}
