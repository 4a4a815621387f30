/* SPDX-License-Identifier: GPL-2.0 */

#undef TRACE_SYSTEM
#define TRACE_SYSTEM roxe

#if !defined(_ROXE_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define _ROXE_TRACE_H

#include <linux/tracepoint.h>
#include <rdma/ib_verbs.h>

#define roxe_show_state(state) __print_symbolic(state, \
	{ 0, "RESET" }, { 1, "INIT" }, { 2, "RTR" }, { 3, "RTS" }, \
	{ 4, "SQD" }, { 5, "SQE" }, { 6, "ERR" })

TRACE_EVENT(roxe_doorbell,
	TP_PROTO(const struct ib_device *dev, u32 qpn, u32 backlog),
	TP_ARGS(dev, qpn, backlog),
	TP_STRUCT__entry(
		__string(dev, dev->name)
		__field(u32, qpn)
		__field(u32, backlog)
	),
	TP_fast_assign(
		__assign_str(dev);
		__entry->qpn = qpn;
		__entry->backlog = backlog;
	),
	TP_printk("dev=%s qp=%u backlog=%u", __get_str(dev), __entry->qpn, __entry->backlog)
);

TRACE_EVENT(roxe_pacing,
	TP_PROTO(const struct ib_device *dev, const char *step, u64 occupancy, u32 probability),
	TP_ARGS(dev, step, occupancy, probability),
	TP_STRUCT__entry(
		__string(dev, dev->name)
		__string(step, step)
		__field(u64, occupancy)
		__field(u32, probability)
	),
	TP_fast_assign(
		__assign_str(dev);
		__assign_str(step);
		__entry->occupancy = occupancy;
		__entry->probability = probability;
	),
	TP_printk("dev=%s step=%s occupancy=%llu probability=%u", __get_str(dev),
		  __get_str(step), __entry->occupancy, __entry->probability)
);

TRACE_EVENT(roxe_packet,
	TP_PROTO(const struct ib_device *dev, u32 qpn, const char *dir, const char *op, u32 psn,
		 u32 packets, u32 len),
	TP_ARGS(dev, qpn, dir, op, psn, packets, len),
	TP_STRUCT__entry(
		__string(dev, dev->name)
		__field(u32, qpn)
		__string(dir, dir)
		__string(op, op)
		__field(u32, psn)
		__field(u32, packets)
		__field(u32, len)
	),
	TP_fast_assign(
		__assign_str(dev);
		__entry->qpn = qpn;
		__assign_str(dir);
		__assign_str(op);
		__entry->psn = psn;
		__entry->packets = packets;
		__entry->len = len;
	),
	TP_printk("dev=%s qp=%u dir=%s op=%s psn=%u packets=%u len=%u", __get_str(dev),
		  __entry->qpn, __get_str(dir), __get_str(op), __entry->psn, __entry->packets,
		  __entry->len)
);

DECLARE_EVENT_CLASS(roxe_reason_class,
	TP_PROTO(const struct ib_device *dev, u32 qpn, const char *reason),
	TP_ARGS(dev, qpn, reason),
	TP_STRUCT__entry(
		__string(dev, dev->name)
		__field(u32, qpn)
		__string(reason, reason)
	),
	TP_fast_assign(
		__assign_str(dev);
		__entry->qpn = qpn;
		__assign_str(reason);
	),
	TP_printk("dev=%s qp=%u reason=%s", __get_str(dev), __entry->qpn, __get_str(reason))
);

DEFINE_EVENT(roxe_reason_class, roxe_drop,
	TP_PROTO(const struct ib_device *dev, u32 qpn, const char *reason),
	TP_ARGS(dev, qpn, reason)
);

DEFINE_EVENT(roxe_reason_class, roxe_resend,
	TP_PROTO(const struct ib_device *dev, u32 qpn, const char *reason),
	TP_ARGS(dev, qpn, reason)
);

DEFINE_EVENT(roxe_reason_class, roxe_fault,
	TP_PROTO(const struct ib_device *dev, u32 qpn, const char *reason),
	TP_ARGS(dev, qpn, reason)
);

TRACE_EVENT(roxe_completion,
	TP_PROTO(const struct ib_device *dev, u32 qpn, u32 opcode, u32 status, u32 len),
	TP_ARGS(dev, qpn, opcode, status, len),
	TP_STRUCT__entry(
		__string(dev, dev->name)
		__field(u32, qpn)
		__field(u32, opcode)
		__field(u32, status)
		__field(u32, len)
	),
	TP_fast_assign(
		__assign_str(dev);
		__entry->qpn = qpn;
		__entry->opcode = opcode;
		__entry->status = status;
		__entry->len = len;
	),
	TP_printk("dev=%s qp=%u opcode=%u status=%u len=%u", __get_str(dev), __entry->qpn,
		  __entry->opcode, __entry->status, __entry->len)
);

TRACE_EVENT(roxe_qp_state,
	TP_PROTO(const struct ib_device *dev, u32 qpn, u32 from, u32 to),
	TP_ARGS(dev, qpn, from, to),
	TP_STRUCT__entry(
		__string(dev, dev->name)
		__field(u32, qpn)
		__field(u32, from)
		__field(u32, to)
	),
	TP_fast_assign(
		__assign_str(dev);
		__entry->qpn = qpn;
		__entry->from = from;
		__entry->to = to;
	),
	TP_printk("dev=%s qp=%u from=%s to=%s", __get_str(dev), __entry->qpn,
		  roxe_show_state(__entry->from), roxe_show_state(__entry->to))
);

#endif /* _ROXE_TRACE_H */

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#define TRACE_INCLUDE_FILE trace
#include <trace/define_trace.h>
