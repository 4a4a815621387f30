// SPDX-License-Identifier: GPL-2.0

#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_verbs.h>
#include <rdma/rdma_netlink.h>
#include <rdma/uverbs_ioctl.h>

struct ib_device *roxe_ib_device_get(struct ib_device *device)
{
	return container_of(get_device(&device->dev), struct ib_device, dev);
}

void roxe_ib_device_put(struct ib_device *device)
{
	put_device(&device->dev);
}

bool roxe_ib_device_try_get(struct ib_device *device)
{
	return ib_device_try_get(device);
}

void roxe_ib_mark_name_assigned_by_user(struct ib_device *device)
{
	ib_mark_name_assigned_by_user(device);
}

struct ib_device *roxe_rdma_device_to_ibdev(struct device *device)
{
	return rdma_device_to_ibdev(device);
}

enum ib_mtu roxe_iboe_get_mtu(int mtu)
{
	return iboe_get_mtu(mtu);
}

enum ib_port_state roxe_ib_get_curr_port_state(struct net_device *dev)
{
	return ib_get_curr_port_state(dev);
}

struct ib_ucontext *roxe_udata_context(struct ib_udata *udata)
{
	return rdma_udata_to_uverbs_attr_bundle(udata)->context;
}

struct ib_ucontext *roxe_udata_file_context(struct ib_udata *udata)
{
	return ib_uverbs_get_ucontext(rdma_udata_to_uverbs_attr_bundle(udata));
}

struct ib_udata *roxe_bundle_udata(struct uverbs_attr_bundle *bundle)
{
	return &bundle->driver_udata;
}

u16 roxe_udp_sport(u32 flow_label, u32 local_qpn, u32 remote_qpn)
{
	return rdma_get_udp_sport(flow_label, local_qpn, remote_qpn);
}

/* The log. Each `args` is a `core::fmt::Arguments`. */

void roxe_log_debug(const struct ib_device *device, const void *args)
{
	pr_debug("roxe: %.*s: %pA\n", IB_DEVICE_NAME_MAX, device->name, args);
}

void roxe_log_ratelimited(const struct ib_device *device, const void *args)
{
	pr_info_ratelimited("roxe: %.*s: %pA\n", IB_DEVICE_NAME_MAX, device->name, args);
}
