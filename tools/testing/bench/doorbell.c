// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: doorbell DEVICE SECONDS
 *
 * Rings the doorbell of a QP with an empty send queue, and prints the mean
 * microseconds for a call. The provider never does that by itself.
 */

#include <err.h>
#include <infiniband/verbs.h>
#include <rdma/ib_user_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define BATCH 1000

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static struct ibv_context *open_device(const char *name)
{
	struct ibv_device **device = ibv_get_device_list(NULL);

	for (; device && *device; device++)
		if (!strcmp(ibv_get_device_name(*device), name))
			return ibv_open_device(*device);
	return NULL;
}

static struct ibv_qp *ready_qp(struct ibv_context *context)
{
	static const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN,
	};
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_UD,
	};
	struct ibv_qp_attr attr = { .port_num = 1 };
	struct ibv_qp *qp = pd && cq ? ibv_create_qp(pd, &init) : NULL;

	for (attr.qp_state = IBV_QPS_INIT; qp && attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		if (ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]))
			return NULL;
	return qp;
}

int main(int argc, char **argv)
{
	struct ib_uverbs_post_send_resp response;
	struct {
		struct ib_uverbs_cmd_hdr header;
		struct ib_uverbs_post_send body;
	} command = {
		{ IB_USER_VERBS_CMD_POST_SEND, sizeof(command) / 4, sizeof(response) / 4 },
		{ .response = (uintptr_t)&response, .wqe_size = sizeof(struct ibv_send_wr) },
	};
	struct ibv_context *context;
	struct ibv_qp *qp;
	long calls = 0;
	double start;

	if (argc != 3)
		errx(2, "usage: doorbell DEVICE SECONDS");
	context = open_device(argv[1]);
	qp = context ? ready_qp(context) : NULL;
	if (!qp)
		errx(1, "cannot make a QP on %s", argv[1]);
	command.body.qp_handle = qp->handle;

	start = now();
	do {
		if (write(context->cmd_fd, &command, sizeof(command)) != sizeof(command))
			err(1, "doorbell");
	} while (++calls % BATCH || now() - start < atoi(argv[2]));
	printf("%f\n", (now() - start) * 1e6 / calls);
	return 0;
}
