// SPDX-License-Identifier: GPL-2.0
/*
 * Builds every notification in the connection's one send buffer. When two follow
 * each other closely, the second overwrites the first in flight. Mooncake had a
 * bug of this shape. The correction gives each pending send a buffer of its own.
 */
#include "gallery.h"

#define PENDING 2

static void example(void)
{
	struct ibv_mr *staging[PENDING], *inbox[PENDING];
	struct connection qp = connect_qps();

	for (int i = 0; i < PENDING; i++) {
		staging[i] = buffer(&client);
		inbox[i] = buffer(&server);
	}
	for (int first = 1; first <= TRIES; first += PENDING) {
		for (int i = 0; i < PENDING; i++) {
			struct ibv_mr *notification = staging[fixed ? i : 0];

			post_receive(qp.server, inbox[i]);
			fill(notification, first + i);
			post_send(qp.client, notification, IBV_SEND_SIGNALED);
		}
		for (int i = 0; i < PENDING; i++) {
			complete(qp.client->send_cq);
			complete(qp.server->recv_cq);
			expect(holds(inbox[i], first + i));
		}
	}
}
