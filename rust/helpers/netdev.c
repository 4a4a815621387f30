// SPDX-License-Identifier: GPL-2.0

#include <linux/ethtool.h>
#include <linux/if_vlan.h>
#include <linux/igmp.h>
#include <linux/inetdevice.h>
#include <net/addrconf.h>
#include <net/sch_generic.h>
#include <rdma/ib_addr.h>

void roxe_dev_hold(struct net_device *dev)
{
	dev_hold(dev);
}

void roxe_dev_put(struct net_device *dev)
{
	dev_put(dev);
}

struct net *roxe_dev_net(const struct net_device *dev)
{
	return dev_net(dev);
}

struct net *roxe_maybe_get_net(struct net *net)
{
	return maybe_get_net(net);
}

void roxe_put_net(struct net *net)
{
	put_net(net);
}

struct list_head *roxe_net_ptype_specific(struct net *net)
{
	return &net->ptype_specific;
}

bool roxe_netif_running(const struct net_device *dev)
{
	return netif_running(dev);
}

bool roxe_is_vlan_dev(const struct net_device *dev)
{
	return is_vlan_dev(dev);
}

struct net_device *roxe_vlan_dev_real_dev(const struct net_device *dev)
{
	return vlan_dev_real_dev(dev);
}

bool roxe_qdisc_txq_has_no_queue(const struct netdev_queue *queue)
{
	return qdisc_txq_has_no_queue(queue);
}

const char *roxe_txq_qdisc_id(const struct netdev_queue *queue)
{
	return rcu_dereference(queue->qdisc)->ops->id;
}

struct in_device *roxe_in_dev_get_rtnl(const struct net_device *dev)
{
	return __in_dev_get_rtnl(dev);
}

void roxe_ip_mc_dec_group(struct in_device *in_dev, __be32 group)
{
	ip_mc_dec_group(in_dev, group);
}
