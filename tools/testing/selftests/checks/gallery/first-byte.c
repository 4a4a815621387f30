// SPDX-License-Identifier: GPL-2.0
/*
 * Watches the first byte of a buffer to learn that a WRITE has come, when the rest
 * may still be on its way. The verbs promise no order, but common adapters place
 * the last byte last, and many programs rely on that.
 */
#include "gallery.h"

static void example(void)
{
	struct ibv_mr *source = buffer(&client), *target = buffer(&server);
	char *flag = (char *)target->addr + (fixed ? size - 1 : 0);
	struct connection qp = connect_qps();

	for (int try = 1; try <= TRIES; try++) {
		fill(source, try);
		post_write(qp.client, source, target, IBV_SEND_SIGNALED);

		while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) != try)
			sched_yield();
		expect(holds(target, try));
		complete(qp.client->send_cq);
	}
}
