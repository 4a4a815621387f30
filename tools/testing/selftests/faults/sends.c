// SPDX-License-Identifier: GPL-2.0
/* Sends until one fails, and says which that was. The arguments are those of the gallery. */

#include "../checks/gallery/gallery.h"

static void example(void)
{
	struct connection qp = connect_qps();
	struct ibv_mr *message = buffer(&client), *inbox = buffer(&server);

	for (int number = 1; number <= 400; number++) {
		post_receive(qp.server, inbox);
		post_send(qp.client, message, IBV_SEND_SIGNALED);
		if (next_completion(qp.client->send_cq).status)
			errx(3, "send %d failed", number);
		complete(qp.server->recv_cq);
	}
}
