// SPDX-License-Identifier: GPL-2.0
/*
 * Posts one receive more than it asked room for. That works on an adapter that
 * happens to round the depth up. Another returns ENOMEM.
 */
#include "gallery.h"

#define RECEIVES 5

static void example(void)
{
	struct ibv_mr *inbox = buffer(&client), *message = buffer(&server);
	struct connection qp = connect_qps(.recv_depth = fixed ? RECEIVES : RECEIVES - 1);

	for (int i = 0; i < RECEIVES; i++)
		post_receive(qp.client, inbox);
	post_send(qp.server, message, 0);
	expect(complete(qp.client->recv_cq).byte_len == size);
}
