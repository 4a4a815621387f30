// SPDX-License-Identifier: GPL-2.0
/*
 * Clears a buffer as soon as its send is posted. An adapter reads the buffer at
 * any time until the completion, so the server may get zeroes.
 */
#include "gallery.h"

static void example(void)
{
	struct ibv_mr *message = buffer(&client), *inbox = buffer(&server);
	struct connection qp = connect_qps();

	for (int try = 1; try <= TRIES; try++) {
		post_receive(qp.server, inbox);
		fill(message, try);
		post_send(qp.client, message, IBV_SEND_SIGNALED);
		if (fixed) {
			complete(qp.client->send_cq);
			fill(message, 0);
		} else {
			fill(message, 0);
			complete(qp.client->send_cq);
		}
		complete(qp.server->recv_cq);
		expect(holds(inbox, try));
	}
}
