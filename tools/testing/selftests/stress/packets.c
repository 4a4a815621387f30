// SPDX-License-Identifier: GPL-2.0
/*
 * Words: mutate|flood PEER_GID
 *
 * Plays the peer of the client's QPs, from the namespace that has PEER_GID. It knows their PSNs and
 * keys, and gives every packet a valid ICRC. IPv4 packets go one by one through a raw socket. IPv6
 * has no ID to predict, so its packets go through UDP, in batches where their lengths allow.
 *
 * mutate: sends good requests, and good responses to the QPs' own, and damages one packet in five.
 * flood:  repeats a long READ request without end.
 */

#include "rig.h"

#include <arpa/inet.h>
#include <netinet/udp.h>

#define PORT 4791
#define SIZE (256 * KIB)
#define MTU 256
#define DEPTH 8
#define BTH 12
#define RECEIVE (1UL << 63)

/* The low five bits of the opcodes. Those of a message's packets follow its FIRST. */
enum {
	SEND_FIRST = 0x00, SEND_ONLY = 0x04, WRITE_FIRST = 0x06, READ = 0x0c, DATA_FIRST = 0x0d,
	ACK = 0x11, ATOMIC_ACK = 0x12, COMPARE_SWAP = 0x13, FETCH_ADD = 0x14,
	SEND_ONLY_INVALIDATE = 0x17, FLUSH = 0x1c, ATOMIC_WRITE = 0x1d,
};
enum { RC, UC, UD, KINDS };

static struct target {
	struct ibv_qp *qp;
	uint8_t opcode_base;
	/* The requests and the receives. */
	uint64_t posted[2], completed[2];
} targets[KINDS] = { [UC].opcode_base = 0x20, [UD].opcode_base = 0x60 };

static struct host host;
static struct ibv_mr *pinned, *on_demand;
static union ibv_gid peer;
static bool ipv6, mutating;
static int sender, listener;
static long sent, damaged, heard, failures, successes;

/* The packet being built, from its BTH on. */
static uint8_t packet[8 * KIB];
static size_t length;

static void put(uint64_t value, int bytes)
{
	while (bytes--)
		packet[length++] = value >> 8 * bytes;
}

static uint32_t get(const uint8_t *from, int bytes)
{
	return bytes ? get(from, bytes - 1) << 8 | from[bytes - 1] : 0;
}

static uint32_t crc32(uint32_t crc, const uint8_t *bytes, size_t count)
{
	static uint32_t table[256];

	for (int byte = table[255] ? 256 : 0; byte < 256; byte++) {
		table[byte] = byte;
		for (int bit = 0; bit < 8; bit++)
			table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xedb88320 : 0);
	}
	while (count--)
		crc = table[(uint8_t)crc ^ *bytes++] ^ crc >> 8;
	return crc;
}

static void damage(void)
{
	size_t word = below(length < 44 ? length / 4 : 11) * 4, end = length;

	switch (below(6)) {
	case 0:
		packet[0] = any_of(roll(), (packet[0] & 0xe0) | below(32));
		break;
	case 1:
		packet[word + below(4)] ^= 1 << below(8);
		break;
	case 2:
		length = word;
		put(any_of(0, 1, -1, 1U << 31, (1U << 31) + 1, SIZE + 1, roll()), 4);
		length = end;
		break;
	case 3:
		length = word;
		put(get(packet + word, 4) + any_of(1, -1, 8, -8, MTU, PAGE, -PAGE, 1 << 23), 4);
		length = end;
		break;
	case 4:
		length = BTH + below(length - BTH + 1);
		break;
	default:
		length += any_of(1, 4, MTU);
	}
}

static uint8_t batch[60 * KIB];
static int batched, stride;

static void send_batch(void)
{
	struct sockaddr_in6 to = { AF_INET6, htons(PORT) };

	if (!batched)
		return;
	memcpy(&to.sin6_addr, host.gid.raw, 16);
	must(!setsockopt(listener, SOL_UDP, UDP_SEGMENT, &stride, sizeof(stride)));
	if (sendto(listener, batch, batched, 0, (void *)&to, sizeof(to)) > 0)
		sent += (batched + stride - 1) / stride;
	batched = 0;
}

/* All datagrams of a batch have one size, but the last may be shorter. */
static void add_to_batch(const uint8_t *datagram, int size)
{
	if (batched && (size > stride || batched % stride || batched / stride == 64 ||
			batched + size > sizeof(batch)))
		send_batch();
	if (!batched)
		stride = size;
	memcpy(batch + batched, datagram, size);
	batched += size;
}

/* Puts the packet into IP and UDP. The fields that the ICRC takes as ones are filled in last. */
static void transmit(void)
{
	static uint8_t frame[8 + 48 + sizeof(packet) + 4];
	size_t ip_length = ipv6 ? 40 : 20;
	uint8_t *ip = frame + 8, *udp = ip + ip_length, *bth = udp + 8;
	struct sockaddr_in to = { AF_INET };
	uint32_t icrc;

	if (mutating && one_in(5)) {
		damaged++;
		for (int left = any_of(1, 1, 2, 3); left; left--)
			damage();
	}

	memset(frame, 0xff, 8 + 48);
	*(struct udphdr *)udp = (struct udphdr) {
		.source = htons(PORT), .dest = htons(PORT), .len = htons(8 + length + 4), .check = -1,
	};
	if (ipv6) {
		ip[0] = 0x6f;
		memcpy(ip + 4, udp + 4, 2);
		ip[6] = IPPROTO_UDP;
		memcpy(ip + 8, peer.raw, 16);
		memcpy(ip + 24, host.gid.raw, 16);
	} else {
		ip[0] = 0x45;
		*(uint16_t *)(ip + 2) = htons(28 + length + 4);
		*(uint16_t *)(ip + 6) = htons(0x4000);
		ip[9] = IPPROTO_UDP;
		memcpy(ip + 12, peer.raw + 12, 4);
		memcpy(ip + 16, host.gid.raw + 12, 4);
	}
	memcpy(bth, packet, length);
	bth[4] = 0xff;
	icrc = ~crc32(-1, frame, bth + length - frame);
	memcpy(bth + length, &icrc, 4);
	bth[4] = packet[4];
	udp[6] = udp[7] = 0;

	memcpy(&to.sin_addr, host.gid.raw + 12, 4);
	if (ipv6)
		add_to_batch(bth, length + 4);
	else
		sent += sendto(sender, ip, bth + length + 4 - ip, 0, (void *)&to, sizeof(to)) > 0;
}

static void begin(uint8_t opcode, uint32_t qpn, uint32_t psn, size_t payload)
{
	length = 0;
	put(opcode, 1);
	put((-payload & 3) << 4, 1);
	put(0xffff, 2);
	put(qpn, 4);
	put((one_in(2) ? 1U << 31 : 0) | (psn & 0xffffff), 4);
}

static void finish(size_t payload)
{
	memset(packet + length, 0x11, payload + 3);
	length += (payload + 3) & ~3;
	transmit();
}

/* Chooses a range, more often than by chance at an edge of its region. */
static struct ibv_sge any_part(int kind, size_t size)
{
	struct ibv_mr *mr = kind == RC && one_in(4) ? on_demand : pinned;

	return part(mr, any_of(0, SIZE - size, below(SIZE - size)) & ~7, size);
}

static void put_reth(struct ibv_sge span)
{
	put(span.addr, 8);
	put(span.lkey, 4);
	put(span.length, 4);
}

static void send_message(int kind, uint32_t psn, int first, size_t size)
{
	struct target *target = &targets[kind];
	bool immediate = one_in(3);
	size_t done = 0;

	do {
		size_t payload = size - done < MTU ? size - done : MTU;
		bool last = done + payload == size;
		int place = last ? (done ? 2 : 4) + immediate : done > 0;

		begin(target->opcode_base | (first + place), target->qp->qp_num, psn++, payload);
		if (first == WRITE_FIRST && !done)
			put_reth(any_part(kind, size));
		if (kind == UD)
			put((uint64_t)QKEY << 32 | 77, 8);
		if (last && immediate)
			put(0, 4);
		finish(payload);
		done += payload;
	} while (done < size);
}

static void send_rc_request(uint32_t psn, int opcode, size_t size)
{
	struct ibv_sge word = any_part(RC, 8);

	begin(opcode, targets[RC].qp->qp_num, psn, 0);
	if (opcode == FLUSH)
		put(any_of(0x01, 0x11, 0x02), 4);
	if (opcode == READ || opcode == FLUSH)
		put_reth(any_part(RC, size));
	if (opcode == ATOMIC_WRITE)
		put_reth(word);
	if (opcode == SEND_ONLY_INVALIDATE)
		put(word.lkey, 4);
	if (opcode == COMPARE_SWAP || opcode == FETCH_ADD) {
		put(word.addr, 8);
		put(word.lkey, 4);
		put(1, 8);
		put(0, 8);
	}
	finish(opcode == ATOMIC_WRITE ? 8 : 0);
}

/* Asks the performance agent behind QP 1 for an attribute. */
static void send_management_datagram(void)
{
	begin(targets[UD].opcode_base | SEND_ONLY, 1, 0, 0);
	put(0x8001000000000001, 8);
	put(0x0104010100000000, 8);
	put(roll(), 8);
	put(any_of(0x01, 0x12, 0x1d, below(64)) << 48, 8);
	finish(256 - 24);
}

/* Answers a request of the RC QP, as a responder that remembers nothing. */
static void answer(const uint8_t *request)
{
	uint32_t qpn = targets[RC].qp->qp_num, psn = get(request + 9, 3);
	size_t size = get(request + 24, 4), done = 0;
	bool atomic = request[0] == FETCH_ADD;

	if (request[0] != READ) {
		begin(atomic ? ATOMIC_ACK : ACK, qpn, psn, 0);
		put((one_in(20) ? any_of(0x21, 0x60, 0x60, below(128)) : 0x1f) << 24, 4);
		finish(atomic ? 8 : 0);
		return;
	}
	do {
		size_t payload = size - done < MTU ? size - done : MTU;
		int place = done + payload == size ? (done ? 2 : 3) : done > 0;

		begin(DATA_FIRST + place, qpn, psn++, payload);
		if (place != 1)
			put(0x1f << 24, 4);
		finish(payload);
		done += payload;
	} while (done < size);
}

/* Whatever the device sends must show no secret, and have zeros where it is reserved or padded. */
static void listen_to_device(void)
{
	uint8_t got[8 * KIB];

	for (int left = 64; left; left--) {
		ssize_t size = recv(listener, got, sizeof(got), MSG_DONTWAIT);
		int pad;

		if (size < 0)
			return;
		pad = got[1] >> 4 & 3;
		heard++;
		must(size >= BTH + 4 && size % 4 == 0 && !shows_secret(got, size));
		must(!(got[4] & 0x3f) && !(got[8] & 0x7f));
		must(!pad || is_all(got + size - 4 - pad, pad, 0));
		if (got[0] <= READ || got[0] == FETCH_ADD)
			answer(got);
	}
}

static void account_for(struct target *target, struct ibv_wc wc)
{
	bool receive = wc.wr_id & RECEIVE;

	must((wc.wr_id & ~RECEIVE) == target->completed[receive]++);
	must(target->completed[receive] <= target->posted[receive]);
	must(wc.status || wc.byte_len <= SIZE);
	successes += !wc.status;
}

static void keep_busy(int kind)
{
	struct target *target = &targets[kind];
	struct ibv_wc wc;

	while (ibv_poll_cq(target->qp->send_cq, 1, &wc))
		account_for(target, wc);
	for (uint64_t *id = &target->posted[1]; *id - target->completed[1] < 2; ++*id)
		succeed(post_receive(target->qp, RECEIVE | *id,
				     any_part(kind, any_of(1500, 1500, 300))));
	if (kind == RC && target->posted[0] - target->completed[0] < DEPTH && one_in(2)) {
		int opcode = any_of(IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
				    IBV_WR_ATOMIC_FETCH_AND_ADD);
		struct ibv_sge span = any_part(RC, opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ?
							   8 : below(1200));

		succeed(post(target->qp, target->posted[0]++, opcode, span, span));
	}
}

static void connect_target(struct target *target)
{
	struct ibv_qp_attr attr = connection(&host, peer, 77);

	attr.path_mtu = IBV_MTU_256;
	attr.timeout = 12;
	attr.rq_psn = any_of(0xfffff0, below(1 << 24));
	attr.sq_psn = any_of(0xfffff0, below(1 << 24));
	bring_up(target->qp, attr);
}

/* Each request must complete exactly once, whatever the peer has done. */
static void flush(struct target *target)
{
	struct ibv_wc wc;

	move_to(target->qp, IBV_QPS_ERR);
	while (memcmp(target->posted, target->completed, sizeof(target->posted)))
		account_for(target, next(target->qp->send_cq));
	move_to(target->qp, IBV_QPS_RESET);
	must(!ibv_poll_cq(target->qp->send_cq, 1, &wc));
	check_guards(pinned);
	check_guards(on_demand);
}

static void mutate_once(void)
{
	int kind = any_of(RC, RC, RC, RC, UC, UD);
	struct ibv_qp_attr attr = query(targets[kind].qp);
	uint32_t psn = attr.rq_psn - (one_in(10) ? below(20) : 0);
	size_t size = any_of(0, MTU, below(MTU), below(5 * MTU));

	if (attr.qp_state != IBV_QPS_RTS) {
		failures++;
		flush(&targets[kind]);
		connect_target(&targets[kind]);
		return;
	}
	keep_busy(kind);
	if (kind == UD && one_in(3))
		send_management_datagram();
	else if (kind == UD)
		send_message(UD, psn, SEND_FIRST, size % MTU);
	else if (kind == UC || one_in(2))
		send_message(kind, psn, any_of(SEND_FIRST, WRITE_FIRST), size);
	else if (one_in(20))
		send_rc_request(psn, SEND_ONLY_INVALIDATE, 0);
	else
		send_rc_request(psn, any_of(READ, READ, COMPARE_SWAP, FETCH_ADD, FLUSH, ATOMIC_WRITE),
				size);
	if (one_in(100))
		must(!madvise(on_demand->addr, SIZE, MADV_DONTNEED));
	listen_to_device();
	send_batch();
}

static void open_sockets(void)
{
	struct sockaddr_in6 any = { AF_INET6, htons(PORT) };
	int on = 1;

	sender = socket(AF_INET, SOCK_RAW, IPPROTO_RAW);
	listener = socket(AF_INET6, SOCK_DGRAM, 0);
	must(sender >= 0 && !setsockopt(listener, SOL_UDP, UDP_NO_CHECK6_RX, &on, sizeof(on)));
	must(!bind(listener, (void *)&any, sizeof(any)));
}

int main(int argc, char **argv)
{
	enum ibv_qp_type types[KINDS] = { IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD };

	start(argc, argv);
	must(argc == 9 && inet_pton(AF_INET6, words[1], &peer) == 1);
	mutating = !strcmp(words[0], "mutate");
	ipv6 = !IN6_IS_ADDR_V4MAPPED(&peer);
	open_sockets();
	host = open_host(CLIENT);
	pinned = make_guarded_mr(&host, SIZE, FULL | IBV_ACCESS_FLUSH_GLOBAL);
	on_demand = make_guarded_mr(&host, SIZE, FULL | IBV_ACCESS_ON_DEMAND);
	for (int kind = RC; kind < KINDS; kind++) {
		targets[kind].qp = make_qp(&host, types[kind], make_cq(&host, 63), NULL, DEPTH, 1);
		connect_target(&targets[kind]);
	}

	while (!mutating) {
		uint32_t psn = query(targets[RC].qp).rq_psn;

		for (int i = 0; i < 1000; i++)
			send_rc_request(psn, READ, SIZE / 2);
	}
	while (sent < rounds)
		mutate_once();
	for (int kind = RC; kind < KINDS; kind++)
		flush(&targets[kind]);
	printf("packets=%ld damaged=%ld heard=%ld failed_qps=%ld successes=%ld\n", sent, damaged,
	       heard, failures, successes);
	return 0;
}
