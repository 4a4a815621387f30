// SPDX-License-Identifier: GPL-2.0

//! The one table of counters.
//!
//! The names are an interface: monitoring reads them from `hw_counters/` and `rdma statistic`.
//! `Documentation/counters.rst` explains each.

use core::ffi::CStr;

macro_rules! counters {
    ($($(#[$meaning:meta])+ $counter:ident = $($name:literal)|+,)+) => {
        /// An event that the device counts.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Counter {
            $($(#[$meaning])+ $counter,)+
        }

        impl Counter {
            /// The number of counters.
            pub const COUNT: usize = [$(Self::$counter),+].len();

            /// Every published name with its counter. Where other drivers know an event by
            /// another name, the counter has both.
            pub const NAMES: &'static [(&'static CStr, Self)] = &[
                $($(($name, Self::$counter),)+)+
            ];
        }
    };
}

counters! {
    /// The FIFO check ran because occupancy passed the alarm level.
    PacingAlerts = c"pacing_alerts",
    /// The pacing monitor ran and re-armed itself.
    PacingReschedule = c"pacing_reschedule",
    /// The pacing monitor returned to idle.
    PacingComplete = c"pacing_complete",
    /// A gauge: the work requests that were rung and wait for a worker.
    FifoOccupancy = c"db_fifo_register",
    /// A doorbell paused.
    PacingPauses = c"pacing_pauses",
    /// Microseconds that doorbells spent paused.
    PacingPauseUs = c"pacing_pause_us",

    /// A WRITE message was executed, RC or UC, with or without immediate.
    RxWriteRequests = c"rx_write_requests",
    /// A READ request was accepted.
    RxReadRequests = c"rx_read_requests",
    /// A compare-swap or fetch-add was executed.
    RxAtomicRequests = c"rx_atomic_requests",
    /// A packet found no receive WQE.
    OutOfBuffer = c"out_of_buffer",
    /// The responder saw a new gap in the PSNs and sent a sequence NAK.
    OutOfSequence = c"out_of_sequence" | c"out_of_seq_request",
    /// A request packet arrived that had already been executed.
    DuplicateRequest = c"duplicate_request",
    /// An RNR NAK arrived within the retry limit.
    RnrNakRetry = c"rnr_nak_retry_err",
    /// A sequence NAK arrived within the retry limit.
    PacketSeqErr = c"packet_seq_err",
    /// A response lay beyond an awaited READ or atomic response, within the retry limit.
    ImpliedNak = c"implied_nak_err" | c"implied_nak_seq_err",
    /// The ACK timer expired within the retry limit.
    LocalAckTimeout = c"local_ack_timeout_err",

    /// A request used up `retry_cnt`.
    RetriesExceeded = c"req_transport_retries_exceeded" | c"retry_exceeded_err",
    /// A request used up `rnr_retry`.
    RnrRetriesExceeded = c"req_rnr_retries_exceeded" | c"retry_rnr_exceeded_err",
    /// A send completed in error, flushes included.
    ReqCqeError = c"req_cqe_error",
    /// A receive completed in error, flushes included.
    RespCqeError = c"resp_cqe_error",
    /// A send was flushed.
    ReqCqeFlushError = c"req_cqe_flush_error",
    /// A receive was flushed.
    RespCqeFlushError = c"resp_cqe_flush_error",
    /// The requester got an invalid request NAK.
    ReqRemoteInvalidRequest = c"req_remote_invalid_request",
    /// The requester got a remote access NAK.
    ReqRemoteAccessErrors = c"req_remote_access_errors",
    /// The responder sent a remote access NAK.
    RespRemoteAccessErrors = c"resp_remote_access_errors",
    /// A SEND was longer than its receive buffer, on RC.
    RespLocalLengthError = c"resp_local_length_error",

    /// A packet arrived marked CE.
    EcnMarked = c"np_ecn_marked_roce_packets",
    /// A CNP was sent.
    CnpSent = c"np_cnp_sent",
    /// A CNP arrived for a QP that had something to slow down.
    CnpHandled = c"rp_cnp_handled",

    /// Packets sent, or delivered on the direct route.
    SentPackets = c"sent_pkts",
    /// Bytes of those packets, from the IP header to the ICRC.
    SentBytes = c"sent_bytes",
    /// Packets received with good headers and ICRC, or delivered on the direct route.
    ReceivedPackets = c"rcvd_pkts",
    /// Bytes of those packets, from the IP header to the ICRC.
    ReceivedBytes = c"rcvd_bytes",
    /// An RNR NAK arrived, within the retry limit or not.
    ReceivedRnr = c"rcvd_rnr_err",
    /// The responder answered with an RNR NAK.
    SentRnr = c"send_rnr_err",
    /// A sequence NAK arrived that also acknowledged earlier packets.
    ReceivedSeqErr = c"rcvd_seq_err",
    /// A response packet was handed to a requester.
    Responses = c"ack_deferred",
    /// The requester went back to resend, after a timeout, a sequence NAK or an implied NAK.
    Retries = c"completer_retry_err",
    /// A packet could not be sent, for either `tx_drop_` reason.
    SendErr = c"send_err",
    /// The port went down.
    LinkDowned = c"link_downed",
    /// A SEND finished without error.
    Sends = c"rdma_sends",
    /// A receive completed without error.
    Receives = c"rdma_recvs",
    /// Request packets sent more than once.
    ResentPackets = c"resent_pkts",
    /// A requester on a lossy path resent before its ACK timeout.
    EarlyResends = c"roce_adp_retrans",
    /// A QP paused because the netdev's queue was full or memory was short.
    TxStalls = c"tx_stalls",
    /// A worker faulted in pages of an on-demand region.
    PageFaults = c"page_faults",

    /// Dropped: a bad ICRC.
    DropIcrc = c"rx_icrc_encapsulated",
    /// Dropped: truncated, with lengths that disagree, or with IP options.
    DropMalformed = c"rx_drop_malformed",
    /// Dropped: a transport version other than 0.
    DropVersion = c"rx_drop_version",
    /// Dropped: a P_Key outside the default partition.
    DropPkey = c"rx_drop_pkey",
    /// Dropped: a CNP for a QP that had nothing to slow down.
    CnpIgnored = c"rp_cnp_ignored" | c"rx_drop_cnp",
    /// Dropped: no QP has that number.
    DropUnknownQp = c"rx_drop_unknown_qp",
    /// Dropped: the opcode is not of the QP's transport.
    DropTransport = c"rx_drop_transport",
    /// Dropped: the QP is not in a state to receive.
    DropQpState = c"rx_drop_qp_state",
    /// Dropped: the addresses are not the connection's, or not the device's.
    DropAddress = c"rx_drop_address",
    /// Dropped: a datagram with the wrong Q_Key.
    DropQkey = c"rx_drop_qkey",
    /// Dropped: no QP is attached to the multicast group.
    DropNoGroup = c"rx_drop_no_group",
    /// Dropped: ahead of the expected PSN on RC, or part of a broken message on UC.
    DropOutOfSequence = c"rx_drop_out_of_sequence",
    /// Dropped: a duplicate READ or atomic that cannot be replayed.
    DropNoReplay = c"rx_drop_no_replay",
    /// Dropped: a response that is stale, reserved, beyond a gap, or for a PSN never sent.
    DropResponse = c"rx_drop_response",
    /// Dropped: a UC or UD packet of the wrong length, or too long for its buffer.
    DropLength = c"rx_drop_length",
    /// Dropped: a UC WRITE that its key, its range or the QP does not allow.
    DropAccess = c"rx_drop_access",
    /// Dropped: too many packets wait for an on-demand page.
    DropBacklog = c"rx_drop_backlog",
    /// Not sent: there is no route, or the port is down.
    TxDropNoRoute = c"tx_drop_no_route",
    /// Not sent: the network stack refused the packet.
    TxDropRefused = c"tx_drop_refused",

    /// Work requests taken from send queues.
    SendWrs = c"total_send_wrs",
    /// Send doorbells: `post_send` calls.
    SendDoorbells = c"send_doorbell_updates",
    /// Work requests taken from receive queues and SRQs.
    RecvWrs = c"total_recv_wrs",
    /// `post_recv` and `post_srq_recv` calls by kernel consumers.
    RecvDoorbells = c"recv_doorbell_updates",
    /// `poll_cq` calls by kernel consumers.
    Polls = c"polls",
    /// Those of them that found nothing.
    IdlePolls = c"idle_polls",
    /// CQEs written.
    Completions = c"completions",

    /// A fault rule hit.
    InjectedFaults = c"injected_faults",
}
