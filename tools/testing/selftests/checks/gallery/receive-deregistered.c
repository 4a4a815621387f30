// SPDX-License-Identifier: GPL-2.0
/*
 * Replaces a receive buffer while a receive still names it. A receive cannot be
 * taken back: the next message meets the old key, and fails the QP.
 */
#include "gallery.h"

static void example(void)
{
	struct ibv_mr *message = buffer(&client), *old_inbox = buffer(&server);
	struct connection qp = connect_qps();

	post_receive(qp.server, old_inbox);
	post_receive(qp.server, buffer(&server));
	if (!fixed)
		succeed(ibv_dereg_mr(old_inbox));

	post_send(qp.client, message, 0);
	expect(next_completion(qp.server->recv_cq).status == IBV_WC_SUCCESS);
	if (fixed)
		succeed(ibv_dereg_mr(old_inbox));
}
