// SPDX-License-Identifier: GPL-2.0
/*
 * Counts its send slots free when the peer's message acknowledges them. That
 * message may pass the sends' own completions, and only those free the slots.
 * brpc had a bug of this shape. The correction waits for both.
 */
#include "gallery.h"

#define WINDOW 2

static void example(void)
{
	struct ibv_mr *message = buffer(&client), *inbox = buffer(&server);
	struct ibv_cq *cq = make_cq(&client, DEPTH);
	struct connection qp = connect_qps(.send_depth = WINDOW, .send_cq = cq, .recv_cq = cq);
	int incomplete = 0;

	for (int sent = 0; sent < TRIES; sent += WINDOW) {
		bool acknowledged = false;

		post_receive(qp.client, NULL);
		for (int i = 0; i < WINDOW; i++, incomplete++) {
			post_receive(qp.server, inbox);
			post_send(qp.client, message, IBV_SEND_SIGNALED);
		}

		for (int i = 0; i < WINDOW; i++)
			expect(complete(qp.server->recv_cq).byte_len == size);
		post_send(qp.server, NULL, 0);

		while (!acknowledged || (fixed && incomplete)) {
			if (complete(cq).opcode == IBV_WC_RECV)
				acknowledged = true;
			else
				incomplete--;
		}
	}
}
