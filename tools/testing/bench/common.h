/* SPDX-License-Identifier: GPL-2.0 */
/* What the benchmark's programs share. Each of them ends at its first error. */

#ifndef BENCH_COMMON_H
#define BENCH_COMMON_H

#include <err.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Evaluates to a call's result, which must not be NULL. */
#define need(call) ({ __auto_type made = (call); if (!made) err(1, "%s", #call); made; })

static inline double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* Repeats a step for that long, and prints its mean time in microseconds. */
static inline void time_step(void (*step)(void *), void *argument, int seconds)
{
	double start = now();
	long steps = 0;

	do
		step(argument);
	while (++steps % 1000 || now() - start < seconds);
	printf("%f\n", (now() - start) * 1e6 / steps);
}

static inline struct ibv_context *open_device(const char *name)
{
	for (struct ibv_device **device = need(ibv_get_device_list(NULL)); *device; device++)
		if (!strcmp(ibv_get_device_name(*device), name))
			return need(ibv_open_device(*device));
	errx(1, "there is no device %s", name);
}

static inline struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_cq *cq,
				       enum ibv_qp_type type, int sends)
{
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .cap = { sends, 1, 1, 1 }, .qp_type = type,
	};

	return need(ibv_create_qp(pd, &init));
}

/* Takes a new QP to RTS. masks says which of the attributes each state takes. */
static inline void make_ready(struct ibv_qp *qp, struct ibv_qp_attr attr, const int masks[])
{
	attr.port_num = 1;
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++) {
		errno = ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]);
		if (errno)
			err(1, "moving a QP to state %d", attr.qp_state);
	}
}

/* Connects a new RC QP, with room for that many READs each way. */
static inline void connect_rc(struct ibv_qp *qp, int peer, struct ibv_global_route route,
			      enum ibv_mtu mtu, int reads)
{
	static const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
				IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
	};
	struct ibv_qp_attr attr = {
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | (reads ? IBV_ACCESS_REMOTE_READ : 0),
		.ah_attr = { .grh = route, .is_global = 1, .port_num = 1 },
		.path_mtu = mtu,
		.dest_qp_num = peer,
		.max_rd_atomic = reads, .max_dest_rd_atomic = reads,
		/* As perftest has them. */
		.min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
	};

	attr.ah_attr.grh.hop_limit = 64;
	make_ready(qp, attr, masks);
}

#endif
