// SPDX-License-Identifier: GPL-2.0
/*
 * Writes data on one QP, and says "done" on another. Only the requests of one QP
 * keep their order, so "done" must wait for the WRITE's completion.
 */
#include "gallery.h"

static void example(void)
{
	struct ibv_mr *source = buffer(&client), *target = buffer(&server);
	struct connection data = connect_qps(), control = connect_qps();

	for (int try = 1; try <= TRIES; try++) {
		post_receive(control.server, NULL);
		fill(source, try);
		post_write(data.client, source, target, IBV_SEND_SIGNALED);
		if (fixed)
			complete(data.client->send_cq);
		post_send(control.client, NULL, 0);

		complete(control.server->recv_cq);
		expect(holds(target, try));
		if (!fixed)
			complete(data.client->send_cq);
	}
}
