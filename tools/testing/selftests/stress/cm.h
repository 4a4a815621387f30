/* SPDX-License-Identifier: GPL-2.0 */
/* Connecting and disconnecting RC QPs through rdma_cm, with one thread playing both ends. */
#ifndef CM_H
#define CM_H

#include "rig.h"

#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <sched.h>

/* The longest wait for an address or a route, in ms. The test's own time limit is what counts. */
#define PATIENCE 60000

/* What a thread needs for one connection after another. */
struct exchange {
	struct host *hosts;
	struct rdma_event_channel *channels[2];
	struct rdma_cm_id *listener, *ids[2];
};

/* A QP of rdma_cm must have its PD in the library's own context. */
static inline struct host open_cm_host(int side)
{
	struct ibv_context **context = must(rdma_get_devices(NULL));

	while (must(*context)->device != find_device(side))
		context++;
	return host_in(*context, side);
}

/* Returns the IPv4 address in a host's GID. */
static inline struct sockaddr_in address_of(struct host *host, in_port_t port)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = port };

	memcpy(&address.sin_addr, host->gid.raw + 12, 4);
	return address;
}

static inline void enter(int netns)
{
	must(!setns(netns, CLONE_NEWNET));
	close(netns);
}

/* The client stays in this network namespace, and the server listens in that of the file. */
static inline struct exchange open_exchange(struct host hosts[2], const char *server_netns)
{
	struct sockaddr_in address = address_of(&hosts[SERVER], 0);
	int home = open("/proc/thread-self/ns/net", O_RDONLY);
	struct exchange cm = {
		hosts, { must(rdma_create_event_channel()), must(rdma_create_event_channel()) },
	};

	enter(open(server_netns, O_RDONLY));
	must(!rdma_create_id(cm.channels[SERVER], &cm.listener, NULL, RDMA_PS_TCP));
	enter(home);
	must(!rdma_bind_addr(cm.listener, (void *)&address) && !rdma_listen(cm.listener, 1));
	return cm;
}

/* Takes a side's next event, which must be of that type. Returns its identifier. */
static inline struct rdma_cm_id *await(struct exchange *cm, int side, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	must(!rdma_get_cm_event(cm->channels[side], &event));
	if (event->event != type)
		fail("%s with status %d, in place of %s", rdma_event_str(event->event),
		     event->status, rdma_event_str(type));
	id = event->id;
	must(!rdma_ack_cm_event(event));
	return id;
}

static inline struct ibv_qp *equip(struct exchange *cm, int side, struct ibv_qp_init_attr attr,
				   uint8_t timeout)
{
	struct rdma_cm_id *id = cm->ids[side];

	must(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	must(!rdma_create_qp(id, cm->hosts[side].pd, &attr));
	return id->qp;
}

/* Makes a QP for each side from its `attrs`, and connects the two. */
static inline void call(struct exchange *cm, struct ibv_qp_init_attr attrs[2], int timeout,
			struct ibv_qp *qps[2])
{
	struct sockaddr_in from = address_of(&cm->hosts[CLIENT], 0);
	struct sockaddr_in to = address_of(&cm->hosts[SERVER], rdma_get_src_port(cm->listener));
	struct rdma_conn_param terms = {
		.responder_resources = 16, .initiator_depth = 16,
		.retry_count = 7, .rnr_retry_count = 7,
	};

	must(!rdma_create_id(cm->channels[CLIENT], &cm->ids[CLIENT], NULL, RDMA_PS_TCP));
	must(!rdma_resolve_addr(cm->ids[CLIENT], (void *)&from, (void *)&to, PATIENCE));
	await(cm, CLIENT, RDMA_CM_EVENT_ADDR_RESOLVED);
	must(!rdma_resolve_route(cm->ids[CLIENT], PATIENCE));
	await(cm, CLIENT, RDMA_CM_EVENT_ROUTE_RESOLVED);
	qps[CLIENT] = equip(cm, CLIENT, attrs[CLIENT], timeout);
	must(!rdma_connect(cm->ids[CLIENT], &terms));

	cm->ids[SERVER] = await(cm, SERVER, RDMA_CM_EVENT_CONNECT_REQUEST);
	qps[SERVER] = equip(cm, SERVER, attrs[SERVER], timeout);
	must(!rdma_accept(cm->ids[SERVER], &terms));
	await(cm, CLIENT, RDMA_CM_EVENT_ESTABLISHED);
	await(cm, SERVER, RDMA_CM_EVENT_ESTABLISHED);

	/* rdma_cm makes the peer wait 655 ms after each RNR NAK. */
	succeed(ibv_modify_qp(qps[SERVER], &(struct ibv_qp_attr) { .min_rnr_timer = 1 },
			      IBV_QP_MIN_RNR_TIMER));
}

static inline void release(struct exchange *cm, int side)
{
	succeed(ibv_destroy_qp(cm->ids[side]->qp));
	must(!rdma_destroy_id(cm->ids[side]));
}

/* Ends the connection from the side `first`, and destroys both QPs. */
static inline void hang_up(struct exchange *cm, int first)
{
	must(!rdma_disconnect(cm->ids[first]));
	await(cm, !first, RDMA_CM_EVENT_DISCONNECTED);
	must(!rdma_disconnect(cm->ids[!first]));
	release(cm, !first);
	await(cm, first, RDMA_CM_EVENT_DISCONNECTED);
	release(cm, first);
}

#endif
