// SPDX-License-Identifier: GPL-2.0
/* Polls once after a post, as if ibv_poll_cq() waited. It returns 0 until the work is done. */
#include "gallery.h"

static void example(void)
{
	struct ibv_mr *source = buffer(&client), *target = buffer(&server);
	struct connection qp = connect_qps();

	for (int try = 1; try <= TRIES; try++) {
		struct ibv_wc wc;
		int found;

		post_write(qp.client, source, target, IBV_SEND_SIGNALED);
		do {
			found = ibv_poll_cq(qp.client->send_cq, 1, &wc);
		} while (fixed && !found);

		/* The next try must not find this one's completion. */
		if (!expect(found == 1))
			complete(qp.client->send_cq);
	}
}
