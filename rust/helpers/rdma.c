// SPDX-License-Identifier: GPL-2.0

#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_verbs.h>
#include <rdma/rdma_netlink.h>
#include <rdma/uverbs_ioctl.h>

struct ib_device *roxe_ib_device_get(struct ib_device *device)
{
	get_device(&device->dev);
	return device;
}

void roxe_ib_device_put(struct ib_device *device)
{
	put_device(&device->dev);
}

bool roxe_ib_device_try_get(struct ib_device *device)
{
	return ib_device_try_get(device);
}

/* An unregistration holds the lock, and has no users left by the time it removes sysfs entries. */
void roxe_ib_device_outwait_removal(struct ib_device *device)
{
	if (refcount_read(&device->refcount))
		return;
	mutex_lock(&device->unregistration_lock);
	mutex_unlock(&device->unregistration_lock);
}

void roxe_ib_device_prepare(struct ib_device *device)
{
	ib_mark_name_assigned_by_user(device);
	device->num_comp_vectors = num_possible_cpus();
}

/*
 * Frees a device that failed to register. If its port's cache was what failed, the core empties
 * the GID table, but goes on filling it until ib_dealloc_device(). Each GID holds its netdev.
 */
void roxe_ib_device_discard(struct ib_device *device)
{
	get_device(&device->dev);
	ib_dealloc_device(device);

	if (device->port_data && device->port_data[1].cache.gid) {
		for (int i = 0; i < device->port_data[1].immutable.gid_tbl_len; i++) {
			const struct ib_gid_attr *gid = rdma_get_gid_attr(device, 1, i);
			struct net_device *netdev;

			if (IS_ERR(gid))
				continue;
			netdev = rcu_access_pointer(gid->ndev);
			rdma_put_gid_attr(gid);
			roce_del_all_netdev_gids(device, 1, netdev);
		}
	}
	put_device(&device->dev);
}

/* The core does not say whether it took the type, and unregistering one that it refused oopses. */
bool roxe_link_register(struct rdma_link_ops *ops)
{
	rdma_link_register(ops);
	return READ_ONCE(ops->list.next);
}

struct ib_ucontext *roxe_udata_context(struct ib_udata *udata)
{
	return rdma_udata_to_uverbs_attr_bundle(udata)->context;
}

struct ib_udata *roxe_bundle_udata(struct uverbs_attr_bundle *bundle)
{
	return &bundle->driver_udata;
}

u16 roxe_udp_sport(u32 flow_label, u32 local_qpn, u32 remote_qpn)
{
	return rdma_get_udp_sport(flow_label, local_qpn, remote_qpn);
}

static ssize_t parent_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	struct net_device *netdev = ib_device_get_netdev(rdma_device_to_ibdev(dev), 1);
	ssize_t len = netdev ? sysfs_emit(buf, "%s\n", netdev->name) : -ENODEV;

	dev_put(netdev);
	return len;
}
static DEVICE_ATTR_RO(parent);

static struct attribute *roxe_device_attrs[] = {
	&dev_attr_parent.attr,
	NULL
};

const struct attribute_group roxe_device_group = {
	.attrs = roxe_device_attrs,
};

/* The log. Each `args` is a `core::fmt::Arguments`. */

void roxe_log_debug(const struct ib_device *device, const void *args)
{
	pr_debug("roxe: %.*s: %pA\n", IB_DEVICE_NAME_MAX, device->name, args);
}

void roxe_log_ratelimited(const struct ib_device *device, const void *args)
{
	pr_info_ratelimited("roxe: %.*s: %pA\n", IB_DEVICE_NAME_MAX, device->name, args);
}
