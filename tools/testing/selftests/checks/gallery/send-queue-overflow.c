// SPDX-License-Identifier: GPL-2.0
/*
 * Posts one request more than it asked room for, before it polls. That works on
 * an adapter that happens to round the depth up. Another returns ENOMEM.
 */
#include "gallery.h"

#define BURST 5

static void example(void)
{
	struct ibv_mr *source = buffer(&client), *target = buffer(&server);
	struct connection qp = connect_qps(.send_depth = fixed ? BURST : BURST - 1);

	for (int i = 0; i < BURST; i++)
		post_write(qp.client, source, target, IBV_SEND_SIGNALED);
	for (int i = 0; i < BURST; i++)
		expect(next_completion(qp.client->send_cq).status == IBV_WC_SUCCESS);
}
