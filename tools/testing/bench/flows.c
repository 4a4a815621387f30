// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: flows SIZE TRAFFIC_CLASS FLOW...
 *
 * Holds both ends of some flows, and keeps each as busy as it can without
 * polling. A FLOW names its sender first:
 *
 * tcp SOCKET SOCKET
 *	Two descriptors that are connected to each other.
 * write DEVICE GID_INDEX DEVICE GID_INDEX
 * read DEVICE GID_INDEX DEVICE GID_INDEX
 *	An RC connection with 8 MiB posted. The receiver posts the READs.
 *
 * For each line on standard input it prints the clock, and the bytes that have
 * reached each receiver. Those include the pages of unfinished messages, so that
 * a short run on a slow link is measured as exactly as a long one.
 */

#include <pthread.h>
#include <stdbool.h>
#include <unistd.h>

#include "common.h"

#define MAX_FLOWS 8
#define POSTED (8 << 20)
#define PAGE 4096
#define ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)

struct end {
	int socket;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	union ibv_gid gid;
	int gid_index;
};

/* The sender's memory has no zeros, and the receiver's pages start with one until they arrive. */
static struct flow {
	struct end sender, receiver;
	bool reads;
	pthread_mutex_t lock;
	long finished;
} flows[MAX_FLOWS];
static int size, traffic_class;

static void *filled(size_t bytes, int value)
{
	return memset(need(aligned_alloc(PAGE, bytes)), value, bytes);
}

static void *send_stream(void *argument)
{
	struct flow *flow = argument;
	void *buffer = filled(size, 1);

	while (write(flow->sender.socket, buffer, size) > 0)
		;
	err(1, "sending");
}

static void *receive_stream(void *argument)
{
	struct flow *flow = argument;
	void *buffer = filled(size, 0);
	ssize_t bytes;

	while ((bytes = read(flow->receiver.socket, buffer, size)) > 0) {
		pthread_mutex_lock(&flow->lock);
		flow->finished += bytes;
		pthread_mutex_unlock(&flow->lock);
	}
	err(1, "receiving");
}

static void open_end(struct end *end, char **words, void *memory, size_t bytes)
{
	struct ibv_context *context = open_device(words[0]);
	struct ibv_comp_channel *channel = need(ibv_create_comp_channel(context));
	struct ibv_cq *cq = need(ibv_create_cq(context, POSTED / size, NULL, channel, 0));
	struct ibv_pd *pd = need(ibv_alloc_pd(context));

	end->qp = create_qp(pd, cq, IBV_QPT_RC, POSTED / size);
	end->mr = need(ibv_reg_mr(pd, memory, bytes, ACCESS));
	end->gid_index = atoi(words[1]);
	if (ibv_query_gid(context, 1, end->gid_index, &end->gid))
		errx(1, "cannot query %s", words[0]);
}

static void join(const struct end *end, const struct end *peer)
{
	struct ibv_global_route route = {
		.dgid = peer->gid, .sgid_index = end->gid_index, .traffic_class = traffic_class,
	};
	struct ibv_device_attr device;

	if (ibv_query_device(end->qp->context, &device))
		errx(1, "cannot query a device");
	connect_rc(end->qp, peer->qp->qp_num, route, IBV_MTU_4096, device.max_qp_rd_atom);
}

static void post(const struct flow *flow, size_t offset)
{
	const struct ibv_mr *from = flow->sender.mr, *to = flow->receiver.mr;
	uintptr_t source = (uintptr_t)from->addr, target = (uintptr_t)to->addr + offset;
	bool reads = flow->reads;
	struct ibv_sge sge = { reads ? target : source, size, (reads ? to : from)->lkey };
	struct ibv_send_wr *refused, request = {
		.wr_id = offset,
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { reads ? source : target, (reads ? from : to)->rkey },
	};

	errno = ibv_post_send(reads ? flow->receiver.qp : flow->sender.qp, &request, &refused);
	if (errno)
		err(1, "ibv_post_send");
}

static void finish(struct flow *flow, const struct ibv_wc *done)
{
	char *message = (char *)flow->receiver.mr->addr + done->wr_id;

	if (done->status)
		errx(1, "a request failed: %s", ibv_wc_status_str(done->status));
	pthread_mutex_lock(&flow->lock);
	for (char *page = message; page < message + size; page += PAGE) {
		if (!*page)
			errx(1, "a request completed without its data");
		*page = 0;
	}
	flow->finished += size;
	pthread_mutex_unlock(&flow->lock);
}

static void *request(void *argument)
{
	struct flow *flow = argument;
	struct ibv_cq *cq = (flow->reads ? flow->receiver : flow->sender).qp->send_cq;
	struct ibv_wc done;
	void *context;

	for (size_t offset = 0; offset < POSTED; offset += size)
		post(flow, offset);
	while (!ibv_req_notify_cq(cq, 0)) {
		while (ibv_poll_cq(cq, 1, &done) > 0) {
			finish(flow, &done);
			post(flow, done.wr_id);
		}
		if (ibv_get_cq_event(cq->channel, &cq, &context))
			break;
	}
	err(1, "waiting for a completion");
}

static long arrived(struct flow *flow)
{
	const struct ibv_mr *mr = flow->receiver.mr;
	long bytes;

	pthread_mutex_lock(&flow->lock);
	bytes = flow->finished;
	for (size_t offset = 0; mr && offset < POSTED; offset += PAGE)
		bytes += ((char *)mr->addr)[offset] ? PAGE : 0;
	pthread_mutex_unlock(&flow->lock);
	return bytes;
}

/* Returns how many words the flow took. */
static int prepare(struct flow *flow, char **words, int count)
{
	pthread_mutex_init(&flow->lock, NULL);
	if (count >= 3 && !strcmp(words[0], "tcp")) {
		flow->sender.socket = atoi(words[1]);
		flow->receiver.socket = atoi(words[2]);
		return 3;
	}
	flow->reads = !strcmp(words[0], "read");
	if (count < 5 || (!flow->reads && strcmp(words[0], "write")))
		errx(2, "not a flow: %s", words[0]);
	open_end(&flow->sender, words + 1, filled(size, 1), size);
	open_end(&flow->receiver, words + 3, filled(POSTED, 0), POSTED);
	join(&flow->sender, &flow->receiver);
	join(&flow->receiver, &flow->sender);
	return 5;
}

static void start(void *(*work)(void *), struct flow *flow)
{
	pthread_t thread;

	errno = pthread_create(&thread, NULL, work, flow);
	if (errno)
		err(1, "pthread_create");
}

int main(int argc, char **argv)
{
	struct flow *flow, *end = flows;
	char line[8];

	if (argc < 4 || (size = atoi(argv[1])) < PAGE || POSTED % size)
		errx(2, "usage: flows SIZE TRAFFIC_CLASS FLOW...");
	traffic_class = atoi(argv[2]);
	for (int word = 3; word < argc; end++) {
		if (end == flows + MAX_FLOWS)
			errx(2, "too many flows");
		word += prepare(end, argv + word, argc - word);
	}
	for (flow = flows; flow < end; flow++) {
		if (flow->sender.qp) {
			start(request, flow);
		} else {
			start(receive_stream, flow);
			start(send_stream, flow);
		}
	}

	while (puts("") >= 0 && !fflush(stdout) && fgets(line, sizeof(line), stdin)) {
		printf("%f", now());
		for (flow = flows; flow < end; flow++)
			printf(" %ld", arrived(flow));
	}
	return 0;
}
