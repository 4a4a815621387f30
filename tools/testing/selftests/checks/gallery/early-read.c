// SPDX-License-Identifier: GPL-2.0
/* Uses a READ's buffer as soon as the READ is posted. The data is there only at its completion. */
#include "gallery.h"

static void example(void)
{
	struct ibv_mr *copy = buffer(&client), *original = buffer(&server);
	struct connection qp = connect_qps();

	for (int try = 1; try <= TRIES; try++) {
		fill(original, try);
		post_read(qp.client, copy, original, IBV_SEND_SIGNALED);
		if (fixed) {
			complete(qp.client->send_cq);
			expect(holds(copy, try));
		} else {
			expect(holds(copy, try));
			complete(qp.client->send_cq);
		}
	}
}
