// SPDX-License-Identifier: GPL-2.0
/*
 * Registers a buffer for one WRITE, and deregisters it once that is posted. An
 * adapter looks the key up later, and then fails the request and the QP.
 */
#include "gallery.h"

static void example(void)
{
	struct ibv_mr *target = buffer(&server);
	struct connection qp = connect_qps();
	void *memory = map(NULL);

	for (int try = 1; try <= TRIES && !wrong; try++) {
		struct ibv_mr *source = register_at(&client, memory);

		post_write(qp.client, source, target, IBV_SEND_SIGNALED);
		if (!fixed)
			succeed(ibv_dereg_mr(source));
		expect(next_completion(qp.client->send_cq).status == IBV_WC_SUCCESS);
		if (fixed)
			succeed(ibv_dereg_mr(source));
	}
}
