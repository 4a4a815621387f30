/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What bindgen reads. The helpers include every header that the abstractions need.
 */

/* Complete before its first use, or bindgen gives the enum the wrong type. */
#include <linux/hrtimer_types.h>

#include "helpers.c"
#include "trace.c"

/* Macros that bindgen cannot evaluate. */
const u32 ROXE_CORE_PORT_ROCE_V2 = RDMA_CORE_PORT_IBA_ROCE_UDP_ENCAP;
const unsigned long ROXE_HMM_PFN_WRITE = HMM_PFN_WRITE;
