// SPDX-License-Identifier: GPL-2.0
/*
 * Words: the code of the ACK timeout, and the file of the server's network namespace
 *
 * Threads make ROUNDS connections in all, run batches of mixed requests over each, and end it.
 * Every byte and every completion is checked. rdma_cm makes every other connection. The rest are
 * made by hand, with PSNs that are about to wrap.
 */

#include "cm.h"

#define THREADS 4
#define BATCH 8
#define SLOT (16 * KIB)
/* After the slots lies the word that the atomics count in. */
#define COUNTER (BATCH * SLOT)

struct request {
	enum ibv_wr_opcode opcode;
	size_t offset, length;
	const uint8_t *content;
};

struct connection {
	struct ibv_qp *qps[2];
	struct ibv_mr *mrs[2];
	uint64_t next_id, count;
};

static struct host hosts[2];
static uint8_t noise[4 * SLOT];
static atomic_long next_round, connections, through_cm, requests, bytes;

static bool takes_receive(struct request *request)
{
	return request->opcode == IBV_WR_SEND || request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

/* Returns the side whose memory the request changes. */
static int receiver_of(struct request *request)
{
	return request->opcode == IBV_WR_RDMA_WRITE || takes_receive(request) ? SERVER : CLIENT;
}

static void issue(struct connection *link, struct request *request, int slot)
{
	struct ibv_sge spans[2];
	uint64_t id = link->next_id + slot;

	request->opcode = any_of(IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
				 IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD);
	request->length = 1 + below(any_of(64, 2 * KIB, SLOT - 128));
	request->offset = slot * SLOT + 8 + below(64);
	request->content = noise + below(sizeof(noise) - SLOT);
	if (request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		request->length = 8;
	for (int side = CLIENT; side <= SERVER; side++) {
		spans[side] = part(link->mrs[side], request->offset, request->length);
		if (side == receiver_of(request))
			memset((void *)spans[side].addr - 1, 0, request->length + 2);
		else
			memcpy((void *)spans[side].addr, request->content, request->length);
	}
	if (request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		spans[SERVER] = part(link->mrs[SERVER], COUNTER, 8);

	/* A receive that comes late costs an RNR NAK. */
	if (takes_receive(request) && !one_in(8)) {
		succeed(post_receive(link->qps[SERVER], id, spans[SERVER]));
		succeed(post(link->qps[CLIENT], id, request->opcode, spans[CLIENT], spans[SERVER]));
		return;
	}
	succeed(post(link->qps[CLIENT], id, request->opcode, spans[CLIENT], spans[SERVER]));
	if (takes_receive(request))
		succeed(post_receive(link->qps[SERVER], id, spans[SERVER]));
}

static void verify(struct connection *link, struct request *request)
{
	uint8_t *landed = link->mrs[receiver_of(request)]->addr + request->offset;
	uint64_t id = link->next_id++;

	must(next_success(link->qps[CLIENT]->send_cq).wr_id == id);
	if (takes_receive(request)) {
		struct ibv_wc wc = next_success(link->qps[SERVER]->recv_cq);

		must(wc.wr_id == id && wc.byte_len == request->length);
		must(request->opcode == IBV_WR_SEND || wc.imm_data == id);
	}
	if (request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		must(!memcmp(landed, &link->count, 8));
		link->count++;
	} else {
		must(!memcmp(landed, request->content, request->length));
	}
	must(!landed[-1] && !landed[request->length]);
	requests++;
	bytes += request->length;
}

static void exercise(struct connection *link)
{
	struct request batch[BATCH];

	for (int left = any_of(1, 2, 4, 16); left; left--) {
		int count = 1 + below(BATCH);

		for (int i = 0; i < count; i++)
			issue(link, &batch[i], i);
		for (int i = 0; i < count; i++)
			verify(link, &batch[i]);
	}
}

/* `cm` is NULL for a connection by hand. */
static void use_connection(struct exchange *cm, uint8_t *memory[2])
{
	struct ibv_qp_init_attr attrs[2];
	struct connection link = {};
	struct ibv_wc wc;

	for (int side = CLIENT; side <= SERVER; side++) {
		struct host *host = &hosts[side];

		link.mrs[side] = must(ibv_reg_mr(host->pd, memory[side], COUNTER + 8, FULL));
		attrs[side] = qp_shape(IBV_QPT_RC, make_cq(host, 2 * BATCH), NULL, BATCH, 1);
	}
	memset(memory[SERVER] + COUNTER, 0, 8);

	if (cm) {
		call(cm, attrs, atoi(words[0]), link.qps);
		exercise(&link);
		hang_up(cm, any_of(CLIENT, SERVER));
		through_cm++;
	} else {
		for (int side = CLIENT; side <= SERVER; side++)
			link.qps[side] = must(ibv_create_qp(hosts[side].pd, &attrs[side]));
		join(hosts, link.qps, atoi(words[0]));
		exercise(&link);
		for (int side = CLIENT; side <= SERVER; side++)
			succeed(ibv_destroy_qp(link.qps[side]));
	}

	for (int side = CLIENT; side <= SERVER; side++) {
		must(!ibv_poll_cq(attrs[side].send_cq, 1, &wc));
		succeed(ibv_destroy_cq(attrs[side].send_cq));
		succeed(ibv_dereg_mr(link.mrs[side]));
	}
	must(!memcmp(memory[SERVER] + COUNTER, &link.count, 8));
	connections++;
}

static void *churn(void *unused)
{
	uint8_t *memory[2] = { map(COUNTER + 8, MAP_PRIVATE), map(COUNTER + 8, MAP_PRIVATE) };
	struct exchange cm = open_exchange(hosts, words[1]);

	for (long round; (round = next_round++) < rounds;) {
		choose_stream(round);
		use_connection(round % 2 ? &cm : NULL, memory);
	}
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t threads[THREADS];

	start(argc, argv);
	must(argc == 9);
	for (size_t i = 0; i < sizeof(noise); i++)
		noise[i] = roll();
	hosts[CLIENT] = open_cm_host(CLIENT);
	hosts[SERVER] = open_cm_host(SERVER);
	for (int i = 0; i < THREADS; i++)
		threads[i] = spawn(churn, NULL);
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	printf("connections=%ld through_cm=%ld requests=%ld bytes=%ld\n", connections, through_cm,
	       requests, bytes);
	return 0;
}
