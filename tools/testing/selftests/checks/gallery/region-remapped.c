// SPDX-License-Identifier: GPL-2.0
/*
 * Keeps a registration, as a cache would, after its memory was unmapped and the
 * address used again. The region still holds the old pages, and sends their data.
 */
#include "gallery.h"

static void example(void)
{
	struct ibv_mr *cached = buffer(&client), *target = buffer(&server);
	struct connection qp = connect_qps();
	void *address = cached->addr;

	fill(cached, 1);
	map(address);
	if (fixed) {
		succeed(ibv_dereg_mr(cached));
		cached = register_at(&client, address);
	}

	fill(cached, 2);
	post_write(qp.client, cached, target, IBV_SEND_SIGNALED);
	complete(qp.client->send_cq);
	expect(holds(target, 2));
}
