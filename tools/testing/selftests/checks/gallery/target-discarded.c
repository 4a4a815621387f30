// SPDX-License-Identifier: GPL-2.0
/*
 * Clears a registered buffer by giving its pages back, as allocators do with free
 * memory. The peer's WRITE lands in the old pages, which the program cannot see.
 */
#include "gallery.h"

static void example(void)
{
	struct ibv_mr *source = buffer(&client), *target = buffer(&server);
	struct connection qp = connect_qps();

	if (fixed)
		fill(target, 0);
	else
		must(!madvise(target->addr, size, MADV_DONTNEED));

	fill(source, 1);
	post_write(qp.client, source, target, IBV_SEND_SIGNALED);
	complete(qp.client->send_cq);
	expect(holds(target, 1));
}
