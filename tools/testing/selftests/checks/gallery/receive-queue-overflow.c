// SPDX-License-Identifier: GPL-2.0
/*
 * Posts one receive more than it asked room for. That works on an adapter that
 * happens to round the depth up. Another returns ENOMEM.
 */
#include "gallery.h"

#define RECEIVES 5

static void example(void)
{
	struct connection qp = connect_qps(.recv_depth = fixed ? RECEIVES : RECEIVES - 1);
	struct ibv_sge inbox = whole(buffer(&client));
	struct ibv_recv_wr *bad, wr = { .sg_list = &inbox, .num_sge = 1 };
	int error = 0;

	for (int i = 0; i < RECEIVES && !error; i++)
		error = ibv_post_recv(qp.client, &wr, &bad);
	expect(!error);
}
