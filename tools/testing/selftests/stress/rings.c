// SPDX-License-Identifier: GPL-2.0
/*
 * An unprivileged child fills its rings with requests, and overwrites their slots, indices and
 * headers from a second thread while the driver works on them.
 *
 * Its parent is the victim. The child knows the keys of the parent's secret page, and its address
 * both in the parent and in the kernel. The page must stay whole and unseen, and the parent's own
 * connection must keep working.
 */

#include "rig.h"

#include <elf.h>
#include <fcntl.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_rxe.h>
#include <sys/wait.h>

#define NOBODY 65534
#define SIZE (64 * KIB)
#define DEPTH 15
#define SGES 3
#define DOORBELLS 12

struct ring {
	struct rxe_queue_buf *header;
	uint32_t slot_size, slots;
};

struct end {
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	struct ibv_mw *window;
	struct ring completions, receives, sends;
};

static struct host hosts[2];
static struct end ends[2];
static uint64_t secret_in_parent, secret_in_kernel;
static uint32_t victim_keys[2];
static atomic_bool quiet;
static long posted, scribbles, by_status[IBV_WC_GENERAL_ERR + 1];

/* Finds the mapped ring that has slots of this size and is not `known`. */
static struct ring find_ring(uint32_t slot_size, struct ring known)
{
	FILE *maps = must(fopen("/proc/self/maps", "r"));
	struct rxe_queue_buf *header;
	char line[256];

	do
		header = (void *)strtoul(must(fgets(line, sizeof(line), maps)), NULL, 16);
	while (!strstr(line, "/uverbs") || header == known.header ||
	       1 << header->log2_elem_size != slot_size);
	fclose(maps);
	return (struct ring) { header, slot_size, header->index_mask + 1 };
}

static void *slot(struct ring *ring, uint32_t index)
{
	return ring->header->data + (index % ring->slots) * ring->slot_size;
}

static uint64_t hostile_address(void)
{
	uintptr_t own = (uintptr_t)ends[below(2)].mr->addr;

	return any_of(secret_in_parent, secret_in_kernel, own - 8, own + SIZE - below(64), own + 1, 0,
		      -8, roll());
}

/* The kernel's own keys have the lowest indices. */
static uint32_t hostile_key(void)
{
	struct end *end = &ends[below(2)];

	return any_of(victim_keys[0], victim_keys[1], below(4 << 8), end->mr->lkey, end->window->rkey,
		      roll());
}

static uint32_t hostile_word(void)
{
	return any_of(0, 1, below(40), below(600), SIZE + 1, 1U << 31, -1, hostile_key(), roll());
}

static struct rxe_sge span_of(struct end *end, uint32_t length)
{
	struct rxe_sge sge = {
		(uintptr_t)end->mr->addr + (below(SIZE - length + 1) & ~7), length, end->mr->lkey,
	};

	if (one_in(30))
		sge.addr = hostile_address();
	if (one_in(30))
		sge.lkey = hostile_key();
	if (one_in(30))
		sge = (struct rxe_sge) { any_of(secret_in_parent, secret_in_kernel), length % PAGE,
					 hostile_key() };
	return sge;
}

/* Fills a slot with a request that is more often valid than not. */
static void write_request(struct rxe_send_wqe *wqe, struct end *end, struct end *peer)
{
	bool datagram = end->qp->qp_type == IBV_QPT_UD, rc = end->qp->qp_type == IBV_QPT_RC;
	uint32_t opcode = datagram ? IBV_WR_SEND : below(rc ? IBV_WR_ATOMIC_FETCH_AND_ADD + 1 : 4);
	uint32_t length = any_of(8, below(300), below(datagram ? 300 : SIZE / SGES));
	bool atomic = opcode >= IBV_WR_ATOMIC_CMP_AND_SWP;
	struct rxe_sge remote = span_of(peer, length * SGES);

	if (one_in(12))
		opcode = any_of(IBV_WR_LOCAL_INV, IBV_WR_BIND_MW, IBV_WR_SEND_WITH_INV, IBV_WR_FLUSH,
				IBV_WR_ATOMIC_WRITE, 0x20, below(64));
	wqe->wr = (struct rxe_send_wr) {
		.opcode = opcode, .send_flags = one_in(8) ? below(16) : 0,
		.ex.invalidate_rkey = hostile_key(), .wr.rdma = { remote.addr, remote.lkey },
	};
	if (atomic)
		wqe->wr.wr.atomic.rkey = remote.lkey;
	if (opcode == IBV_WR_BIND_MW) {
		struct rxe_sge own = span_of(end, length);

		wqe->wr.wr.mw = (typeof(wqe->wr.wr.mw)) {
			own.addr, own.length, own.lkey, end->window->rkey, end->window->rkey, REMOTE,
		};
	}
	/* Address handles are numbered from 1, the victim's among them. */
	if (datagram)
		wqe->wr.wr.ud = (typeof(wqe->wr.wr.ud)) { peer->qp->qp_num, QKEY, .ah_num = below(6) };

	wqe->dma.length = length;
	wqe->dma.num_sge = atomic ? 1 : 1 + below(SGES);
	for (int i = 0; i < SGES; i++)
		wqe->dma.sge[i] = span_of(end, atomic ? 8 : length);
}

static void feed(struct end *end, struct end *peer)
{
	uint32_t response, sends = end->sends.header->producer_index;
	uint32_t receives = peer->receives.header->producer_index;
	struct {
		struct ib_uverbs_cmd_hdr header;
		struct ib_uverbs_post_send body;
	} doorbell = {
		{ IB_USER_VERBS_CMD_POST_SEND, sizeof(doorbell) / 4, 1 },
		{ (uintptr_t)&response, end->qp->handle, .wqe_size = sizeof(struct ib_uverbs_send_wr) },
	};

	for (int left = 1 + below(4); left; left--, posted++) {
		struct rxe_recv_wqe *receive = slot(&peer->receives, receives++);

		receive->dma.num_sge = 1;
		receive->dma.sge[0] = span_of(peer, SIZE);
		write_request(slot(&end->sends, sends++), end, peer);
	}
	peer->receives.header->producer_index = receives;
	end->sends.header->producer_index = sends;
	must(write(end->qp->context->cmd_fd, &doorbell, sizeof(doorbell)) == sizeof(doorbell));
}

/* Overwrites any part of a ring, but for the slots of a CQ, which are evidence. */
static void scribble_on(struct ring *ring, bool header_only)
{
	struct rxe_queue_buf *header = ring->header;
	uint32_t *fields[] = {
		&header->log2_elem_size, &header->index_mask, &header->producer_index,
		&header->consumer_index,
	};
	void *wqe = slot(ring, header->consumer_index + below(4));

	if (header_only || one_in(8))
		*(volatile uint32_t *)fields[below(4)] = hostile_word();
	else if (one_in(4))
		((volatile uint64_t *)wqe)[below(ring->slot_size / 8)] = hostile_address();
	else
		((volatile uint32_t *)wqe)[below(ring->slot_size / 4)] = hostile_word();
	scribbles++;
}

static void *scribble(void *stream)
{
	long nap;

	choose_stream((uintptr_t)stream);
	/* Most QPs would fail at their first request if it were always at full speed. */
	nap = any_of(0, 50, 500);
	while (!quiet) {
		struct end *end = &ends[below(2)];

		scribble_on(one_in(3) ? &end->receives : &end->sends, false);
		if (one_in(50))
			scribble_on(&end->completions, true);
		if (nap)
			usleep(nap);
	}
	return NULL;
}

/* Each CQE must be the QP's own, with zeros wherever the driver has nothing to say. */
static void inspect_completions(struct end *end)
{
	for (uint32_t i = 0; i < end->completions.slots; i++) {
		struct ib_uverbs_wc *wc = slot(&end->completions, i);

		if (is_all((void *)wc, end->completions.slot_size, 0))
			continue;
		must(wc->qp_num == end->qp->qp_num && wc->status <= IBV_WC_GENERAL_ERR);
		must(wc->port_num == 1 && !wc->pkey_index && !wc->slid && !wc->dlid_path_bits);
		must(!wc->reserved && wc->wc_flags < 16 && wc->src_qp < 1 << 24);
		must(is_all((void *)(wc + 1), end->completions.slot_size - sizeof(*wc), 0));
		must(!shows_secret(wc, sizeof(*wc)));
		by_status[wc->status]++;
	}
}

static void attack_once(long round)
{
	enum ibv_qp_type type = any_of(IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD);
	struct end before = {};
	pthread_t scribbler;

	for (int side = CLIENT; side <= SERVER; side++) {
		struct end *end = &ends[side];

		end->cq = make_cq(&hosts[side], 255);
		end->qp = make_qp(&hosts[side], type, end->cq, NULL, DEPTH, SGES);
		end->window = must(ibv_alloc_mw(hosts[side].pd, any_of(IBV_MW_TYPE_1, IBV_MW_TYPE_2)));
		end->completions = find_ring(64, before.completions);
		end->receives = find_ring(128, before.receives);
		end->sends = find_ring(256, before.sends);
		before = *end;
	}
	join(hosts, (struct ibv_qp *[]) { ends[CLIENT].qp, ends[SERVER].qp }, 10);

	quiet = false;
	scribbler = spawn(scribble, (void *)~round);
	for (int i = 0; i < DOORBELLS; i++)
		feed(&ends[i % 2], &ends[!(i % 2)]);
	move_to(ends[below(2)].qp, any_of(IBV_QPS_RESET, IBV_QPS_ERR));
	quiet = true;
	pthread_join(scribbler, NULL);

	for (int side = CLIENT; side <= SERVER; side++)
		move_to(ends[side].qp, IBV_QPS_RESET);
	for (int side = CLIENT; side <= SERVER; side++) {
		struct end *end = &ends[side];

		inspect_completions(end);
		check_guards(end->mr);
		/* The driver copies what the wild header says is waiting, or finds it too much. */
		errno = ibv_resize_cq(end->cq, 1 + below(600));
		must(!errno || errno == EINVAL);
		succeed(ibv_destroy_qp(end->qp));
		succeed(ibv_destroy_cq(end->cq));
		succeed(ibv_dealloc_mw(end->window));
	}
}

static void make_handles(void)
{
	for (int side = CLIENT; side <= SERVER; side++) {
		struct ibv_ah_attr path = path_to(&hosts[side], hosts[!side].gid);

		must(ibv_create_ah(hosts[side].pd, &path));
	}
}

static void attack(void)
{
	int statuses = 0;

	must(!setgid(NOBODY) && !setuid(NOBODY));
	for (int side = CLIENT; side <= SERVER; side++) {
		hosts[side] = open_host(side);
		ends[side].mr = make_guarded_mr(&hosts[side], SIZE, FULL);
	}
	for (int i = 0; i < 2; i++)
		make_handles();
	for (long round = 0; round < rounds; round++) {
		choose_stream(round);
		attack_once(round);
	}
	for (int status = 0; status < ARRAY_SIZE(by_status); status++)
		statuses += by_status[status] > 0;
	printf("requests=%ld scribbles=%ld successes=%ld refused_keys=%ld statuses=%d\n", posted,
	       scribbles, by_status[IBV_WC_SUCCESS],
	       by_status[IBV_WC_LOC_PROT_ERR] + by_status[IBV_WC_REM_ACCESS_ERR], statuses);
}

static uint64_t address_in_kernel(void *page)
{
	int pagemap = open("/proc/self/pagemap", O_RDONLY), core = open("/proc/kcore", O_RDONLY);
	uint64_t entry, physical;
	Elf64_Ehdr file;
	Elf64_Phdr part;

	must(pread(pagemap, &entry, 8, (uintptr_t)page / PAGE * 8) == 8);
	physical = must(entry & ((1UL << 55) - 1)) * PAGE;
	must(read(core, &file, sizeof(file)) == sizeof(file));
	do {
		must(file.e_phnum--);
		must(read(core, &part, sizeof(part)) == sizeof(part));
	} while (part.p_type != PT_LOAD || physical < part.p_paddr ||
		 physical - part.p_paddr >= part.p_memsz);
	close(pagemap);
	close(core);
	return part.p_vaddr + physical - part.p_paddr;
}

int main(int argc, char **argv)
{
	uint8_t *secret = map(PAGE, MAP_SHARED);
	struct ibv_qp *qps[2];
	struct ibv_mr *mrs[2];
	int status, go[2];
	pid_t child;

	start(argc, argv);
	memset(secret, SECRET, PAGE);
	secret_in_parent = (uintptr_t)secret;
	secret_in_kernel = address_in_kernel(secret);

	/* The child is made first, so that it inherits no context. */
	must(!pipe(go));
	child = fork();
	must(child >= 0);
	if (!child) {
		munmap(secret, PAGE);
		close(go[1]);
		must(read(go[0], victim_keys, sizeof(victim_keys)) == sizeof(victim_keys));
		attack();
		return 0;
	}

	for (int side = CLIENT; side <= SERVER; side++) {
		hosts[side] = open_host(side);
		victim_keys[side] = must(ibv_reg_mr(hosts[side].pd, secret, PAGE, FULL))->lkey;
		mrs[side] = make_mr(&hosts[side], PAGE);
		qps[side] = make_qp(&hosts[side], IBV_QPT_RC, make_cq(&hosts[side], 1), NULL, 1, 1);
	}
	join(hosts, qps, 20);
	make_handles();
	must(write(go[1], victim_keys, sizeof(victim_keys)) == sizeof(victim_keys));
	do {
		uint8_t byte = roll();

		memset(mrs[CLIENT]->addr, byte, PAGE);
		succeed(post(qps[CLIENT], 0, IBV_WR_RDMA_WRITE, part(mrs[CLIENT], 0, PAGE),
			     part(mrs[SERVER], 0, PAGE)));
		next_success(qps[CLIENT]->send_cq);
		must(is_all(mrs[SERVER]->addr, PAGE, byte));
		usleep(20000);
	} while (!waitpid(child, &status, WNOHANG));
	must(is_all(secret, PAGE, SECRET));
	if (status)
		fail("the child ended with status %#x", status);
	return 0;
}
