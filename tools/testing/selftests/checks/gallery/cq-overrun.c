// SPDX-License-Identifier: GPL-2.0
/*
 * Posts more receives than their CQ has entries, and is busy while the messages
 * arrive. A CQ that overflows fails, and so does every QP that uses it.
 */
#include "gallery.h"

#define RECEIVES 5

static void example(void)
{
	struct ibv_mr *inbox = buffer(&client), *message = buffer(&server);
	struct ibv_cq *cq = make_cq(&client, fixed ? RECEIVES : RECEIVES - 1);
	struct connection qp = connect_qps(.recv_cq = cq);

	for (int i = 0; i < RECEIVES; i++) {
		post_receive(qp.client, inbox);
		post_send(qp.server, message, IBV_SEND_SIGNALED);
	}
	for (int i = 0; i < RECEIVES; i++)
		complete(qp.server->send_cq);
	for (int i = 0; i < RECEIVES; i++)
		expect(complete(cq).byte_len == size);
}
