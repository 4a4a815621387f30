// SPDX-License-Identifier: GPL-2.0
/*
 * Inline functions and macros that Rust cannot call, and fields of structures that the bindings
 * keep opaque. Each helper wraps one of them, and decides nothing.
 */

#include "compat/helpers.c"
#include "helpers/mem.c"
#include "helpers/netdev.c"
#include "helpers/rdma.c"
#include "helpers/route.c"
#include "helpers/skb.c"
#include "helpers/sync.c"
#include "helpers/system.c"
