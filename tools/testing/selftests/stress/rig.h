/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What the stress programs share. Each is run as
 *
 *	PROGRAM SEED ROUNDS CLIENT GID_INDEX SERVER GID_INDEX [WORD...]
 *
 * and ends by printing its figures as NAME=NUMBER, or fails with a message.
 */
#ifndef RIG_H
#define RIG_H

#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define KIB 1024L
#define MIB (KIB * KIB)
#define PAGE getpagesize()
#define QKEY 0x11111111
#define SECOND 1000000000L
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define REMOTE (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define FULL (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | REMOTE)

#define fail(format, ...)                                                                     \
	(fprintf(stderr, "%s:%d: seed %lu: " format "\n", __FILE_NAME__, __LINE__, seed,      \
		 ##__VA_ARGS__),                                                              \
	 _exit(1))
/* Yields a value that must not be 0. */
#define must(value)                                                                           \
	({                                                                                    \
		__auto_type value_ = (value);                                                 \
		if (!value_)                                                                  \
			fail("not true: %s (errno: %m)", #value);                             \
		value_;                                                                       \
	})
/* Makes a call that returns 0 or an errno. */
#define succeed(call) must(!(errno = (call)))

enum { CLIENT, SERVER };

static unsigned long seed, rounds;
static char **arguments, **words;

/* Random numbers, a stream for each thread. */

static __thread uint64_t dice;

static inline uint64_t roll(void)
{
	dice = dice * 6364136223846793005UL + 1442695040888963407UL;
	return (dice ^ dice >> 32) * 0x9e3779b97f4a7c15UL ^ dice >> 29;
}

static inline void choose_stream(uint64_t number)
{
	dice = seed << 32 ^ number;
	dice = roll();
}

static inline uint64_t below(uint64_t limit)
{
	return roll() % limit;
}

#define one_in(n) (!below(n))
#define any_of(...) ({ uint64_t all_[] = { __VA_ARGS__ }; all_[below(ARRAY_SIZE(all_))]; })

static inline void start(int argc, char **argv)
{
	must(argc >= 7);
	seed = strtoul(argv[1], NULL, 0);
	rounds = strtoul(argv[2], NULL, 0);
	arguments = argv;
	words = argv + 7;
	choose_stream(0);
	setvbuf(stdout, NULL, _IOLBF, 0);
}

static inline long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * SECOND + time.tv_nsec;
}

static inline void raise_to(atomic_long *most, long value)
{
	long old = *most;

	while (old < value && !atomic_compare_exchange_weak(most, &old, value))
		;
}

static inline pthread_t spawn(void *(*work)(void *), void *argument)
{
	pthread_t thread;

	succeed(pthread_create(&thread, NULL, work, argument));
	return thread;
}

static inline uint8_t *map(size_t size, int flags)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);

	must(memory != MAP_FAILED);
	return memory;
}

static inline bool is_all(const uint8_t *memory, size_t size, uint8_t byte)
{
	return memory[0] == byte && !memcmp(memory, memory + 1, size - 1);
}

/* Memory that no request may touch is full of this byte. */
#define SECRET 0x5e

static inline bool shows_secret(const void *memory, size_t size)
{
	uint8_t sample[8];

	memset(sample, SECRET, sizeof(sample));
	return memmem(memory, size, sample, sizeof(sample));
}

/* A context and a PD on one of the two devices. */
struct host {
	struct ibv_context *context;
	struct ibv_pd *pd;
	union ibv_gid gid;
	int gid_index;
};

static inline struct ibv_device *find_device(int side)
{
	struct ibv_device **device = must(ibv_get_device_list(NULL));

	while (strcmp(ibv_get_device_name(must(*device)), arguments[3 + 2 * side]))
		device++;
	return *device;
}

static inline struct host host_in(struct ibv_context *context, int side)
{
	struct host host = { .context = context, .gid_index = atoi(arguments[4 + 2 * side]) };

	host.pd = must(ibv_alloc_pd(context));
	must(!ibv_query_gid(context, 1, host.gid_index, &host.gid));
	return host;
}

static inline struct host open_host(int side)
{
	return host_in(must(ibv_open_device(find_device(side))), side);
}

static inline struct ibv_cq *make_cq(struct host *host, int depth)
{
	return must(ibv_create_cq(host->context, depth, NULL, NULL, 0));
}

/* Registers private memory with all rights. */
static inline struct ibv_mr *make_mr(struct host *host, size_t size)
{
	return must(ibv_reg_mr(host->pd, map(size, MAP_PRIVATE), size, FULL));
}

/* Registers memory between two pages of secrets. */
static inline struct ibv_mr *make_guarded_mr(struct host *host, size_t size, int access)
{
	uint8_t *memory = map(size + 2 * PAGE, MAP_PRIVATE) + PAGE;

	memset(memory - PAGE, SECRET, PAGE);
	memset(memory + size, SECRET, PAGE);
	return must(ibv_reg_mr(host->pd, memory, size, access));
}

static inline void check_guards(struct ibv_mr *mr)
{
	must(is_all(mr->addr - PAGE, PAGE, SECRET) && is_all(mr->addr + mr->length, PAGE, SECRET));
	must(!shows_secret(mr->addr, mr->length));
}

static inline struct ibv_qp_init_attr qp_shape(enum ibv_qp_type type, struct ibv_cq *cq,
					       struct ibv_srq *srq, int depth, int sges)
{
	return (struct ibv_qp_init_attr) {
		.qp_type = type, .send_cq = cq, .recv_cq = cq, .srq = srq, .sq_sig_all = 1,
		.cap = { depth, depth, sges, sges, 0 },
	};
}

static inline struct ibv_qp *make_qp(struct host *host, enum ibv_qp_type type, struct ibv_cq *cq,
				     struct ibv_srq *srq, int depth, int sges)
{
	struct ibv_qp_init_attr attr = qp_shape(type, cq, srq, depth, sges);

	return must(ibv_create_qp(host->pd, &attr));
}

static inline struct ibv_ah_attr path_to(struct host *from, union ibv_gid to)
{
	return (struct ibv_ah_attr) {
		.is_global = 1, .port_num = 1,
		.grh = { .dgid = to, .sgid_index = from->gid_index, .hop_limit = 64 },
	};
}

/* The attributes of a connection. The PSNs soon wrap, and no timer expires by chance. */
static inline struct ibv_qp_attr connection(struct host *from, union ibv_gid to, uint32_t qpn)
{
	return (struct ibv_qp_attr) {
		.port_num = 1, .qp_access_flags = REMOTE | IBV_ACCESS_FLUSH_GLOBAL, .qkey = QKEY,
		.ah_attr = path_to(from, to), .dest_qp_num = qpn, .path_mtu = IBV_MTU_1024,
		.rq_psn = 0xfffff0, .sq_psn = 0xfffff0, .max_dest_rd_atomic = 16,
		.max_rd_atomic = 16, .min_rnr_timer = 1, .timeout = 20, .retry_cnt = 7,
		.rnr_retry = 7,
	};
}

/* Takes a QP one state further, to INIT, RTR or RTS. Returns 0 or an errno. */
static inline int step_to(struct ibv_qp *qp, struct ibv_qp_attr attr, enum ibv_qp_state state)
{
	bool rc = qp->qp_type == IBV_QPT_RC, ud = qp->qp_type == IBV_QPT_UD;
	int mask = IBV_QP_STATE;

	if (state == IBV_QPS_INIT)
		mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
	if (state == IBV_QPS_RTR && !ud)
		mask |= IBV_QP_AV | IBV_QP_DEST_QPN | IBV_QP_PATH_MTU | IBV_QP_RQ_PSN;
	if (state == IBV_QPS_RTR && rc)
		mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	if (state == IBV_QPS_RTS)
		mask |= IBV_QP_SQ_PSN;
	if (state == IBV_QPS_RTS && rc)
		mask |= IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			IBV_QP_RNR_RETRY;
	attr.qp_state = state;
	return ibv_modify_qp(qp, &attr, mask);
}

static inline void bring_up(struct ibv_qp *qp, struct ibv_qp_attr attr)
{
	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		succeed(step_to(qp, attr, state));
}

/* Moves a QP to RESET or to ERR. */
static inline void move_to(struct ibv_qp *qp, enum ibv_qp_state state)
{
	succeed(ibv_modify_qp(qp, &(struct ibv_qp_attr) { .qp_state = state }, IBV_QP_STATE));
}

static inline struct ibv_qp_attr query(struct ibv_qp *qp)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	succeed(ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_RQ_PSN | IBV_QP_SQ_PSN, &init));
	return attr;
}

static inline void join(struct host hosts[2], struct ibv_qp *qps[2], int timeout)
{
	for (int side = CLIENT; side <= SERVER; side++) {
		struct ibv_qp_attr attr = connection(&hosts[side], hosts[!side].gid,
						     qps[!side]->qp_num);

		attr.timeout = timeout;
		bring_up(qps[side], attr);
	}
}

/* A part of a region, with a key that serves both for local and for remote access. */
static inline struct ibv_sge part(struct ibv_mr *mr, size_t offset, size_t length)
{
	return (struct ibv_sge) { (uintptr_t)mr->addr + offset, length, mr->lkey };
}

/* Posts one request, whose immediate is its ID. An atomic adds 1. Returns 0 or an errno. */
static inline int post(struct ibv_qp *qp, uint64_t id, enum ibv_wr_opcode opcode,
		       struct ibv_sge local, struct ibv_sge remote)
{
	struct ibv_send_wr *bad, wr = {
		.wr_id = id, .imm_data = id, .opcode = opcode, .sg_list = &local, .num_sge = 1,
		.wr.rdma = { remote.addr, remote.lkey },
	};

	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.compare_add = 1;
		wr.wr.atomic.rkey = remote.lkey;
	}
	return ibv_post_send(qp, &wr, &bad);
}

static inline int post_receive(struct ibv_qp *qp, uint64_t id, struct ibv_sge buffer)
{
	struct ibv_recv_wr *bad, wr = { .wr_id = id, .sg_list = &buffer, .num_sge = 1 };

	return qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad);
}

/* Waits for a completion. The test's time limit catches one that is lost. */
static inline struct ibv_wc next(struct ibv_cq *cq)
{
	struct ibv_wc wc;

	for (int nap = 100; !ibv_poll_cq(cq, 1, &wc); nap += nap < 5000 ? nap : 0)
		usleep(nap);
	return wc;
}

static inline struct ibv_wc next_success(struct ibv_cq *cq)
{
	struct ibv_wc wc = next(cq);

	if (wc.status)
		fail("request %lu: %s", wc.wr_id, ibv_wc_status_str(wc.status));
	return wc;
}

#endif
