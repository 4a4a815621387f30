// SPDX-License-Identifier: GPL-2.0
/*
 * Fails the first allocation of a verb, then the second, and so on until the verb needs no more,
 * for each verb of a script. Every attempt is a new process, which runs the script up to that verb.
 *
 * Only one allocation in ROUNDS is failed, and the seed says which.
 *
 * The verb may fail or succeed. Then the rest of the script must work, with the verb called again
 * if it failed. The kernel counts copies to and from userspace as allocations, so those fail too.
 */

#include "rig.h"

#include <fcntl.h>
#include <sys/wait.h>

#define SIZE (64 * KIB)

/* How an attempt ends. A process that finds a bug ends with 1. */
enum outcome { NOTHING_FAILED = 10, REFUSED, SURVIVED, SCRIPT_OVER };

static int fail_nth, verbs_seen, chosen_verb, nth;
static enum outcome outcome = SCRIPT_OVER;

static bool arm(void)
{
	if (verbs_seen++ != chosen_verb)
		return false;
	must(dprintf(fail_nth, "%d", nth) > 0);
	return true;
}

/* Returns whether the verb must be called again. */
static bool disarm(const char *verb, int error)
{
	char left[16] = "";
	bool spent;

	/* Until the fault is spent, it may hit these calls instead. */
	spent = pread(fail_nth, left, sizeof(left) - 1, 0) > 0 && !atoi(left);
	while (write(fail_nth, "0", 1) != 1)
		;
	if (error && !spent)
		fail("%s, fault %d: %s", verb, nth, strerror(error));
	outcome = error ? REFUSED : spent ? SURVIVED : NOTHING_FAILED;
	return error;
}

/* Calls a verb that returns 0 or an errno. `again` says what to do if it failed. */
#define try(call, again)                                                                     \
	do {                                                                                 \
		if (!arm())                                                                  \
			succeed(call);                                                       \
		else if (disarm(#call, call))                                                \
			again;                                                               \
	} while (0)
/* For a verb that has no effect if it fails. */
#define verb(call) try(call, succeed(call))
#define create(object, call) verb((object = call) ? 0 : errno)
/*
 * For a verb that may have had its effect before its answer could not be delivered, or after which
 * the provider has lost its ring. The kernel must clean up after the process.
 */
#define final(call) try(call, exit(outcome))

static int query_all(struct host *host, struct ibv_qp *qp)
{
	struct ibv_qp_init_attr init;
	struct ibv_port_attr port;
	struct ibv_srq_attr srq;
	struct ibv_qp_attr attr;

	return ibv_query_port(host->context, 1, &port) ?: ibv_query_srq(qp->srq, &srq) ?:
	       ibv_query_qp(qp, &attr, IBV_QP_STATE, &init);
}

/* The RC QP talks to itself, by packets if the device has loopback_packets set. */
static void run_script(void)
{
	struct host host = { .gid_index = atoi(arguments[4]) };
	struct ibv_srq_init_attr srq_init = { .attr = { 15, 2, 0 } };
	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_RC, .cap = { 15, 15, 2, 2, 64 }, .sq_sig_all = 1,
	};
	union ibv_gid group = { .raw = { 0xff, 0x0e, [15] = 7 } };
	struct ibv_device *device = find_device(CLIENT);
	uint8_t *memory = map(2 * SIZE, MAP_PRIVATE | MAP_POPULATE);
	struct ibv_mr *pinned, *on_demand;
	struct ibv_comp_channel *channel;
	struct ibv_qp *qp, *datagrams;
	struct ibv_qp_attr attr;
	struct ibv_mw *window;
	struct ibv_srq *srq;
	struct ibv_ah *ah;
	struct ibv_cq *cq;

	create(host.context, ibv_open_device(device));
	must(!ibv_query_gid(host.context, 1, host.gid_index, &host.gid));
	create(host.pd, ibv_alloc_pd(host.context));
	create(pinned, ibv_reg_mr(host.pd, memory, SIZE, FULL));
	create(on_demand, ibv_reg_mr(host.pd, memory + SIZE, SIZE, FULL | IBV_ACCESS_ON_DEMAND));
	create(window, ibv_alloc_mw(host.pd, IBV_MW_TYPE_2));
	create(channel, ibv_create_comp_channel(host.context));
	create(cq, ibv_create_cq(host.context, 15, NULL, channel, 0));
	create(srq, ibv_create_srq(host.pd, &srq_init));
	init.send_cq = init.recv_cq = cq;
	create(qp, ibv_create_qp(host.pd, &init));
	init.qp_type = IBV_QPT_UD;
	init.srq = srq;
	create(datagrams, ibv_create_qp(host.pd, &init));

	attr = connection(&host, host.gid, qp->qp_num);
	attr.timeout = 16;
	create(ah, ibv_create_ah(host.pd, &attr.ah_attr));
	verb(step_to(qp, attr, IBV_QPS_INIT));
	verb(step_to(qp, attr, IBV_QPS_RTR));
	verb(step_to(qp, attr, IBV_QPS_RTS));
	verb(ibv_attach_mcast(datagrams, &group, 0));
	verb(query_all(&host, datagrams));
	final(ibv_resize_cq(cq, 500));
	final(ibv_modify_srq(srq, &(struct ibv_srq_attr) { .max_wr = 500 }, IBV_SRQ_MAX_WR));
	verb(ibv_req_notify_cq(cq, 0));

	memset(memory, 0x11, 4 * KIB);
	final(post(qp, 1, IBV_WR_RDMA_WRITE, part(pinned, 0, 4 * KIB), part(pinned, SIZE / 2, 0)));
	next_success(cq);
	final(post(qp, 2, IBV_WR_RDMA_WRITE, part(pinned, 0, 4 * KIB), part(on_demand, 0, 0)));
	next_success(cq);
	must(is_all(on_demand->addr, 4 * KIB, 0x11));

	verb(ibv_detach_mcast(datagrams, &group, 0));
	final(ibv_destroy_ah(ah));
	final(ibv_destroy_qp(qp));
	succeed(ibv_destroy_qp(datagrams));
	final(ibv_destroy_srq(srq));
	final(ibv_destroy_cq(cq));
	final(ibv_dealloc_mw(window));
	final(ibv_dereg_mr(pinned));
	final(ibv_dereg_mr(on_demand));
	final(ibv_dealloc_pd(host.pd));
}

static enum outcome attempt(void)
{
	pid_t child = fork();
	int status;

	if (!child) {
		fail_nth = open("/proc/thread-self/fail-nth", O_RDWR);
		must(fail_nth >= 0);
		run_script();
		exit(outcome);
	}
	must(waitpid(child, &status, 0) == child);
	if (!WIFEXITED(status) || WEXITSTATUS(status) < NOTHING_FAILED)
		fail("verb %d, fault %d: status %#x", chosen_verb, nth, status);
	return WEXITSTATUS(status);
}

int main(int argc, char **argv)
{
	long counts[SCRIPT_OVER + 1] = {};

	start(argc, argv);
	find_device(CLIENT);
	for (;; chosen_verb++) {
		enum outcome result;

		nth = 1 + below(rounds);
		for (; (result = attempt()) == REFUSED || result == SURVIVED; nth += rounds)
			counts[result]++;
		if (result == SCRIPT_OVER)
			break;
	}
	printf("verbs=%d refused=%ld survived=%ld\n", chosen_verb, counts[REFUSED], counts[SURVIVED]);
	return 0;
}
