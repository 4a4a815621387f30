// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: datagram FROM_NAMESPACE TO_NAMESPACE TO_ADDRESS SECONDS
 *
 * Sends 64 bytes of UDP from one network namespace, given as a file, and
 * receives them in another. One thread does both, so nothing is woken. Prints
 * the mean microseconds for a datagram.
 */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <sched.h>

#include "common.h"

struct path {
	int from, to;
};

static int socket_in(const char *namespace)
{
	int fd;

	if (setns(open(namespace, O_RDONLY), CLONE_NEWNET))
		err(1, "%s", namespace);
	fd = socket(AF_INET, SOCK_DGRAM, 0);
	if (fd < 0)
		err(1, "socket");
	return fd;
}

static void trip(void *argument)
{
	const struct path *path = argument;
	static char data[64];

	if (send(path->from, data, sizeof(data), 0) != sizeof(data) ||
	    recv(path->to, data, sizeof(data), 0) != sizeof(data))
		err(1, "datagram");
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	socklen_t length = sizeof(address);
	struct path path;

	if (argc != 5 || !inet_aton(argv[3], &address.sin_addr))
		errx(2, "usage: datagram FROM_NAMESPACE TO_NAMESPACE TO_ADDRESS SECONDS");
	path.from = socket_in(argv[1]);
	path.to = socket_in(argv[2]);
	if (bind(path.to, &address, length) || getsockname(path.to, &address, &length) ||
	    connect(path.from, &address, length))
		err(1, "%s", argv[3]);
	trip(&path); /* waits for ARP */
	time_step(trip, &path, atoi(argv[4]));
	return 0;
}
