// SPDX-License-Identifier: GPL-2.0
/*
 * Creates the tracepoints, and gives Rust a function to call for each.
 */

#ifndef __BINDGEN__
#define CREATE_TRACE_POINTS
#endif
#include "trace.h"

void roxe_trace_doorbell(const struct ib_device *dev, u32 qpn, u32 backlog)
{
	trace_roxe_doorbell(dev, qpn, backlog);
}

void roxe_trace_pacing(const struct ib_device *dev, const char *step, u64 occupancy,
		       u32 probability)
{
	trace_roxe_pacing(dev, step, occupancy, probability);
}

void roxe_trace_packet(const struct ib_device *dev, u32 qpn, const char *dir, const char *op,
		       u32 psn, u32 packets, u32 len)
{
	trace_roxe_packet(dev, qpn, dir, op, psn, packets, len);
}

void roxe_trace_drop(const struct ib_device *dev, u32 qpn, const char *reason)
{
	trace_roxe_drop(dev, qpn, reason);
}

void roxe_trace_resend(const struct ib_device *dev, u32 qpn, const char *reason)
{
	trace_roxe_resend(dev, qpn, reason);
}

void roxe_trace_fault(const struct ib_device *dev, u32 qpn, const char *reason)
{
	trace_roxe_fault(dev, qpn, reason);
}

void roxe_trace_completion(const struct ib_device *dev, u32 qpn, u32 opcode, u32 status, u32 len)
{
	trace_roxe_completion(dev, qpn, opcode, status, len);
}

void roxe_trace_qp_state(const struct ib_device *dev, u32 qpn, u32 from, u32 to)
{
	trace_roxe_qp_state(dev, qpn, from, to);
}
