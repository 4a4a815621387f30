// SPDX-License-Identifier: GPL-2.0
/*
 * Takes the first completion after a request to be the send's, and the second to
 * be the reply's. The two queues of a QP complete in no order, even on one CQ.
 */
#include "gallery.h"

static void example(void)
{
	struct ibv_mr *request = buffer(&client), *answer = buffer(&client);
	struct ibv_mr *echo = buffer(&server);
	struct ibv_cq *cq = make_cq(&client, DEPTH);
	struct connection qp = connect_qps(.send_cq = cq, .recv_cq = cq);

	for (int try = 1; try <= TRIES; try++) {
		struct ibv_wc first, second, *reply;

		post_receive(qp.server, echo);
		post_receive(qp.client, answer);
		post_send(qp.client, request, IBV_SEND_SIGNALED);

		complete(qp.server->recv_cq);
		post_send(qp.server, echo, IBV_SEND_SIGNALED);

		first = complete(cq);
		second = complete(cq);
		reply = fixed && first.wr_id == RECEIVE_ID ? &first : &second;
		expect(reply->opcode == IBV_WC_RECV && reply->byte_len == size);
		complete(qp.server->send_cq);
	}
}
