// SPDX-License-Identifier: GPL-2.0
/*
 * Words: rnr|huge|doorbells|stream
 *
 * Asks as much of the device as it can until it is killed. Errors do not stop it, so it keeps its
 * objects and goes on calling while the device is taken away.
 */

#include "rig.h"

static struct host hosts[2];

static void make_pair(struct ibv_qp *qps[2], int depth, int sges)
{
	for (int side = CLIENT; side <= SERVER; side++)
		qps[side] = make_qp(&hosts[side], IBV_QPT_RC, make_cq(&hosts[side], depth), NULL, depth,
				    sges);
	join(hosts, qps, 22);
}

/* SENDs that find no receive, retried for ever after the shortest wait. */
static void rnr(void)
{
	struct ibv_mr *mr = make_mr(&hosts[CLIENT], 64 * KIB);
	struct ibv_qp *qps[32][2];

	for (int i = 0; i < ARRAY_SIZE(qps); i++)
		make_pair(qps[i], 1, 1);
	for (int i = 0; i < ARRAY_SIZE(qps); i++)
		succeed(post(qps[i][CLIENT], 0, IBV_WR_SEND, part(mr, 0, mr->length), part(mr, 0, 0)));
	pause();
}

/* SENDs of 2 GiB: one buffer, 32 times over. */
static void huge(void)
{
	uint8_t *memory = map(64 * MIB, MAP_PRIVATE);
	struct ibv_sge sges[2][32];
	struct ibv_send_wr *bad_send, send = { 0, NULL, sges[CLIENT], 32, IBV_WR_SEND };
	struct ibv_recv_wr *bad_receive, receive = { 0, NULL, sges[SERVER], 32 };
	struct ibv_qp *qps[2];

	make_pair(qps, 1, 32);
	for (int side = CLIENT; side <= SERVER; side++) {
		struct ibv_mr *mr = must(ibv_reg_mr(hosts[side].pd, memory, 64 * MIB, FULL));

		for (int i = 0; i < 32; i++)
			sges[side][i] = part(mr, 0, mr->length);
	}
	for (;;) {
		succeed(ibv_post_recv(qps[SERVER], &receive, &bad_receive));
		succeed(ibv_post_send(qps[CLIENT], &send, &bad_send));
		next_success(qps[CLIENT]->send_cq);
		next_success(qps[SERVER]->recv_cq);
	}
}

struct writer {
	struct ibv_qp *qps[2];
	struct ibv_sge local, remote;
	bool naps;
};

/* Posts whether or not the queue has room: the provider rings the doorbell either way. */
static void *keep_posting(void *argument)
{
	struct writer *writer = argument;
	struct ibv_qp *qp = writer->qps[CLIENT];
	struct ibv_wc wcs[16];

	for (long i = 0;; i++) {
		ibv_poll_cq(qp->send_cq, ARRAY_SIZE(wcs), wcs);
		if (post(qp, 0, i % 3 ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, writer->local,
			 writer->remote) && writer->naps)
			usleep(5000);
	}
	return NULL;
}

static void post_from_threads(int count, int depth, size_t size, bool naps)
{
	struct writer writers[count];

	for (int i = 0; i < count; i++) {
		writers[i].local = part(make_mr(&hosts[CLIENT], size), 0, size);
		writers[i].remote = part(make_mr(&hosts[SERVER], size), 0, size);
		writers[i].naps = naps;
		make_pair(writers[i].qps, depth, 1);
	}
	for (int i = 0; i < count; i++)
		spawn(keep_posting, &writers[i]);
	puts("posting");
	pause();
}

int main(int argc, char **argv)
{
	start(argc, argv);
	must(argc == 8);
	hosts[CLIENT] = open_host(CLIENT);
	hosts[SERVER] = open_host(SERVER);
	if (!strcmp(words[0], "rnr"))
		rnr();
	if (!strcmp(words[0], "huge"))
		huge();
	if (!strcmp(words[0], "doorbells"))
		post_from_threads(4, 1023, 4 * KIB, false);
	if (!strcmp(words[0], "stream"))
		post_from_threads(1, 7, 512 * KIB, true);
	fail("there is no load '%s'", words[0]);
}
