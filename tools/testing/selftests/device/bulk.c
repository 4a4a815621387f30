// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: bulk DEVICE KIND COUNT
 *
 * Creates objects of one kind until there are COUNT or the device refuses, and
 * prints how many there are and the errno. The kernel cleans up after it.
 */

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;

static void *make_pd(void)
{
	return ibv_alloc_pd(context);
}

static void *make_cq(void)
{
	return ibv_create_cq(context, 1, NULL, NULL, 0);
}

static void *make_qp(void)
{
	struct ibv_qp_init_attr attr = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 },
	};

	return ibv_create_qp(pd, &attr);
}

static void *make_srq(void)
{
	struct ibv_srq_init_attr attr = { .attr = { 1, 1, 0 } };

	return ibv_create_srq(pd, &attr);
}

static void *make_mr(void)
{
	static char byte;

	return ibv_reg_mr(pd, &byte, 1, IBV_ACCESS_LOCAL_WRITE);
}

static void *make_mw(void)
{
	return ibv_alloc_mw(pd, IBV_MW_TYPE_2);
}

/* A multicast address needs no neighbour. */
static void *make_ah(void)
{
	struct ibv_ah_attr attr = {
		.is_global = 1, .port_num = 1, .grh = { .dgid.raw = { 0xff, 0x0e }, .hop_limit = 1 },
	};

	return ibv_create_ah(pd, &attr);
}

static const struct {
	const char *name;
	void *(*make)(void);
} kinds[] = {
	{ "pd", make_pd }, { "cq", make_cq }, { "qp", make_qp }, { "srq", make_srq },
	{ "mr", make_mr }, { "mw", make_mw }, { "ah", make_ah },
};

int main(int argc, char **argv)
{
	struct ibv_device **device = ibv_get_device_list(NULL);
	void *(*make)(void) = NULL;
	long made = 0, count;

	if (argc != 4 || !device)
		return 2;
	count = atol(argv[3]);
	for (size_t i = 0; i < sizeof(kinds) / sizeof(kinds[0]); i++)
		if (!strcmp(kinds[i].name, argv[2]))
			make = kinds[i].make;
	for (; *device; device++)
		if (!strcmp(ibv_get_device_name(*device), argv[1]))
			context = ibv_open_device(*device);
	if (!make || !context)
		return 2;
	if (make != make_pd && !(pd = make_pd()))
		return 1;
	if (make != make_cq && !(cq = make_cq()))
		return 1;

	while (made < count && make())
		made++;
	printf("%ld %d\n", made, made < count ? errno : 0);
	return 0;
}
