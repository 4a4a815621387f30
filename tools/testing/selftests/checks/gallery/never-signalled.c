// SPDX-License-Identifier: GPL-2.0
/*
 * Never asks for a send's completion. An adapter frees send slots only when a
 * completion is polled, so the queue fills up, however slowly the program sends.
 */
#include "gallery.h"

#define SLOTS 4

static void example(void)
{
	struct ibv_mr *message = buffer(&client), *inbox = buffer(&server);
	struct connection qp = connect_qps(.send_depth = SLOTS);

	for (int sent = 1; sent <= 2 * SLOTS; sent++) {
		bool signalled = fixed && sent % SLOTS == 0;

		post_receive(qp.server, inbox);
		post_send(qp.client, message, signalled ? IBV_SEND_SIGNALED : 0);
		expect(complete(qp.server->recv_cq).byte_len == size);
		if (signalled)
			complete(qp.client->send_cq);
	}
}
