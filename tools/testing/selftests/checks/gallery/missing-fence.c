// SPDX-License-Identifier: GPL-2.0
/*
 * Reads a buffer and writes it onward, on one QP. An adapter starts the WRITE
 * without waiting for the READ's data, unless the WRITE has a fence.
 */
#include "gallery.h"

static void example(void)
{
	struct ibv_mr *original = buffer(&server), *copy = buffer(&server);
	struct ibv_mr *relay = buffer(&client);
	struct connection qp = connect_qps();

	for (int try = 1; try <= TRIES / 4; try++) {
		fill(original, try);
		post_read(qp.client, relay, original, 0);
		post_write(qp.client, relay, copy, IBV_SEND_SIGNALED | (fixed ? IBV_SEND_FENCE : 0));
		complete(qp.client->send_cq);
		expect(holds(copy, try));
	}
}
