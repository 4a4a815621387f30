// SPDX-License-Identifier: GPL-2.0
/*
 * Tells its flushed receives from sends by their opcode, to free their buffers. In
 * a failed completion only wr_id, status, qp_num and vendor_err mean anything.
 */
#include "gallery.h"

static void example(void)
{
	struct ibv_qp_attr closing = { .qp_state = IBV_QPS_ERR };
	struct ibv_mr *inbox = buffer(&server);
	struct connection qp = connect_qps();

	for (int i = 0; i < TRIES; i++)
		post_receive(qp.server, inbox);
	succeed(ibv_modify_qp(qp.server, &closing, IBV_QP_STATE));

	for (int i = 0; i < TRIES; i++) {
		struct ibv_wc wc = next_completion(qp.server->recv_cq);

		expect(fixed ? wc.wr_id == RECEIVE_ID : wc.opcode == IBV_WC_RECV);
	}
}
