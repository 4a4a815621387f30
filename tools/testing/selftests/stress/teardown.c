// SPDX-License-Identifier: GPL-2.0
/*
 * Tears connections down while requests are under way. A thread for each end takes its steps in
 * random order, and several connections do so at once.
 *
 * As soon as a region is deregistered, its owner fills it with a poison of its own. The poison must
 * stay whole, and must not reach the other end.
 */

#include "rig.h"

#define CONNECTIONS 2
#define DEPTH 24
#define SIZE (128 * KIB)
#define DATA 0x11

enum step { RESET, FAIL, DESTROY, DEREGISTER, RESIZE_CQ, RESIZE_SRQ, DROP_PAGES, STEPS };

struct end {
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t *memory, poison, foreign_poison;
	uint64_t stream;
	pthread_barrier_t *ready;
	struct ibv_sge remote;
};

static struct host hosts[2];
static atomic_long steps, interrupted, slowest;

static void set_up(struct end *end, struct host *host, enum ibv_qp_type type)
{
	struct ibv_srq_init_attr srq = { .attr = { DEPTH, 1, 0 } };
	int access = FULL | (type == IBV_QPT_RC && one_in(3) ? IBV_ACCESS_ON_DEMAND : 0);

	memset(end->memory, DATA, SIZE);
	end->mr = must(ibv_reg_mr(host->pd, end->memory, SIZE, access));
	end->cq = make_cq(host, 4 * DEPTH);
	end->srq = one_in(2) ? must(ibv_create_srq(host->pd, &srq)) : NULL;
	end->qp = make_qp(host, type, end->cq, end->srq, DEPTH, 1);
}

static void post_traffic(struct end *end)
{
	int opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
			  IBV_WR_RDMA_READ };
	struct ibv_send_wr *bad, wrs[DEPTH];
	struct ibv_sge sges[DEPTH];

	for (int i = 0; i < DEPTH; i++) {
		sges[i] = part(end->mr, 0, any_of(SIZE, SIZE, below(SIZE), 64));
		wrs[i] = (struct ibv_send_wr) {
			.next = i + 1 < DEPTH ? &wrs[i + 1] : NULL,
			.opcode = opcodes[below(end->qp->qp_type == IBV_QPT_RC ? 4 : 3)],
			.sg_list = &sges[i], .num_sge = 1,
			.wr.rdma = { end->remote.addr, end->remote.lkey },
		};
	}
	succeed(ibv_post_send(end->qp, wrs, &bad));
}

static void deregister(struct end *end)
{
	succeed(ibv_dereg_mr(end->mr));
	end->mr = NULL;
	if (memchr(end->memory, end->foreign_poison, SIZE))
		fail("a region was read after its deregistration");
	memset(end->memory, end->poison, SIZE);
}

static void take(struct end *end, enum step step)
{
	struct ibv_srq_attr srq = { .max_wr = DEPTH << below(4) };

	if (step == RESET && end->qp) {
		move_to(end->qp, IBV_QPS_RESET);
	} else if (step == FAIL && end->qp && end->qp->state != IBV_QPS_RESET) {
		move_to(end->qp, IBV_QPS_ERR);
	} else if (step == DESTROY) {
		succeed(ibv_destroy_qp(end->qp));
		end->qp = NULL;
	} else if (step == DEREGISTER) {
		deregister(end);
	} else if (step == RESIZE_CQ) {
		succeed(ibv_resize_cq(end->cq, 4 * DEPTH << below(4)));
	} else if (step == RESIZE_SRQ && end->srq) {
		succeed(ibv_modify_srq(end->srq, &srq, IBV_SRQ_MAX_WR));
	} else if (step == DROP_PAGES && end->mr) {
		must(!madvise(end->memory, SIZE, MADV_DONTNEED));
	} else {
		return;
	}
	steps++;
}

static void *tear_down(void *argument)
{
	struct end *end = argument;
	enum step order[STEPS] = {};
	struct ibv_wc wc;
	int sent = 0;

	choose_stream(end->stream);
	for (int i = 1; i < STEPS; i++) {
		int other = below(i + 1);

		order[i] = order[other];
		order[other] = i;
	}
	pthread_barrier_wait(end->ready);
	post_traffic(end);
	for (int i = 0; i < STEPS; i++) {
		long began;

		if (one_in(2))
			usleep(below(2000));
		began = now();
		take(end, order[i]);
		raise_to(&slowest, now() - began);
	}

	while (ibv_poll_cq(end->cq, 1, &wc))
		sent += !wc.status && !(wc.opcode & IBV_WC_RECV);
	must(sent <= DEPTH);
	interrupted += sent > 0 && sent < DEPTH;
	succeed(ibv_destroy_cq(end->cq));
	if (end->srq)
		succeed(ibv_destroy_srq(end->srq));
	return NULL;
}

static void *connect_and_tear_down(void *number)
{
	pthread_barrier_t ready;
	struct end ends[2];

	pthread_barrier_init(&ready, NULL, 2);
	for (int side = CLIENT; side <= SERVER; side++)
		ends[side] = (struct end) {
			.memory = map(SIZE, MAP_PRIVATE), .ready = &ready,
			.poison = 0xe0 + side, .foreign_poison = 0xe0 + !side,
		};

	for (long round = (long)number; round < rounds; round += CONNECTIONS) {
		enum ibv_qp_type type;
		pthread_t server;

		choose_stream(round);
		type = one_in(5) ? IBV_QPT_UC : IBV_QPT_RC;
		for (int side = CLIENT; side <= SERVER; side++) {
			set_up(&ends[side], &hosts[side], type);
			ends[side].stream = roll();
			ends[!side].remote = part(ends[side].mr, 0, SIZE);
		}
		/* Short timeouts and missing receives keep timers running. */
		join(hosts, (struct ibv_qp *[]) { ends[CLIENT].qp, ends[SERVER].qp },
		     any_of(6, 10, 14, 20));
		for (int side = CLIENT; side <= SERVER; side++)
			for (int left = below(DEPTH); left; left--)
				succeed(post_receive(ends[side].qp, 0, part(ends[side].mr, 0, SIZE)));

		server = spawn(tear_down, &ends[SERVER]);
		tear_down(&ends[CLIENT]);
		pthread_join(server, NULL);
		for (int side = CLIENT; side <= SERVER; side++)
			if (!is_all(ends[side].memory, SIZE, ends[side].poison))
				fail("round %ld: a region was written after its deregistration", round);
	}
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t threads[CONNECTIONS];

	start(argc, argv);
	hosts[CLIENT] = open_host(CLIENT);
	hosts[SERVER] = open_host(SERVER);
	for (long i = 0; i < CONNECTIONS; i++)
		threads[i] = spawn(connect_and_tear_down, (void *)i);
	for (int i = 0; i < CONNECTIONS; i++)
		pthread_join(threads[i], NULL);
	printf("steps=%ld interrupted=%ld slowest_ms=%ld\n", steps, interrupted, slowest / 1000000);
	return 0;
}
