// SPDX-License-Identifier: GPL-2.0
/*
 * Polls, arms the CQ and sleeps. A completion that comes between the poll and the
 * arming raises no event, so a program must poll once more before it sleeps.
 */
#include "gallery.h"
#include <poll.h>

/* A real program would sleep for ever. */
#define PATIENCE_MS 3000

/* Takes a completion, and returns false if the program slept through it. */
static bool sleep_for_completion(struct ibv_cq *cq)
{
	struct pollfd channel = { cq->channel->fd, POLLIN };
	struct ibv_wc wc;
	void *context;

	while (!ibv_poll_cq(cq, 1, &wc)) {
		succeed(ibv_req_notify_cq(cq, 0));
		if (fixed && ibv_poll_cq(cq, 1, &wc))
			break;
		while (!poll(&channel, 1, PATIENCE_MS))
			if (ibv_poll_cq(cq, 1, &wc))
				return false;
		must(!ibv_get_cq_event(cq->channel, &cq, &context));
		ibv_ack_cq_events(cq, 1);
	}
	return true;
}

static void example(void)
{
	struct ibv_comp_channel *channel = must(ibv_create_comp_channel(client.context));
	struct ibv_cq *cq = must(ibv_create_cq(client.context, DEPTH, NULL, channel, 0));
	struct ibv_mr *source = buffer(&client), *target = buffer(&server);
	struct connection qp = connect_qps(.send_cq = cq);

	for (int try = 1; try <= TRIES && !wrong; try++) {
		post_write(qp.client, source, target, IBV_SEND_SIGNALED);
		expect(sleep_for_completion(cq));
	}
}
