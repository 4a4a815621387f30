// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: doorbell DEVICE SECONDS
 *
 * Rings the doorbell of a QP with an empty send queue, and prints the mean
 * microseconds for a call. The provider never does that by itself.
 */

#include <rdma/ib_user_verbs.h>
#include <unistd.h>

#include "common.h"

static void ring(void *argument)
{
	struct ibv_qp *qp = argument;
	struct ib_uverbs_post_send_resp response;
	struct {
		struct ib_uverbs_cmd_hdr header;
		struct ib_uverbs_post_send body;
	} command = {
		{ IB_USER_VERBS_CMD_POST_SEND, sizeof(command) / 4, sizeof(response) / 4 },
		{
			.response = (uintptr_t)&response,
			.qp_handle = qp->handle,
			.wqe_size = sizeof(struct ibv_send_wr),
		},
	};

	if (write(qp->context->cmd_fd, &command, sizeof(command)) != sizeof(command))
		err(1, "doorbell");
}

int main(int argc, char **argv)
{
	static const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN,
	};
	struct ibv_context *context;
	struct ibv_qp *qp;

	if (argc != 3)
		errx(2, "usage: doorbell DEVICE SECONDS");
	context = open_device(argv[1]);
	qp = create_qp(need(ibv_alloc_pd(context)), need(ibv_create_cq(context, 1, NULL, NULL, 0)),
		       IBV_QPT_UD, 1);
	make_ready(qp, (struct ibv_qp_attr){}, masks);
	time_step(ring, qp, atoi(argv[2]));
	return 0;
}
