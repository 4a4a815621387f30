// SPDX-License-Identifier: GPL-2.0

#include <rdma/ib_umem.h>

struct ib_umem *roxe_umem_get(struct ib_device *device, unsigned long addr, size_t len, int access)
{
	return ib_umem_get_va(device, addr, len, access);
}
