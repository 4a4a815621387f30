// SPDX-License-Identifier: GPL-2.0
/*
 * Three mistakes in handling errors, for `roxe sweep` to find, unless they are --fixed. The
 * arguments are those of the gallery.
 */

#include "../checks/gallery/gallery.h"

static void example(void)
{
	struct connection qp = connect_qps();
	struct ibv_mr *source = buffer(&client);
	struct ibv_mr *target = ibv_reg_mr(server.pd, map(NULL), size, ACCESS);

	if (fixed)
		must(target);
	fill(target, 0);
	fill(source, 1);

	post_write(qp.client, source, target, IBV_SEND_SIGNALED);
	if (fixed)
		complete(qp.client->send_cq);
	while (!holds(target, 1))
		usleep(1000);

	post_read(qp.server, target, source, IBV_SEND_SIGNALED);
	if (fixed)
		complete(qp.server->send_cq);
	else if (next_completion(qp.server->send_cq).status)
		abort();
}
