// SPDX-License-Identifier: GPL-2.0

#include <linux/ethtool.h>
#include <linux/if_vlan.h>
#include <linux/igmp.h>
#include <linux/inetdevice.h>
#include <net/addrconf.h>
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

/* Returns NULL if the namespace is dying. */
struct net *roxe_dev_get_net(const struct net_device *dev)
{
	guard(rcu)();
	return maybe_get_net(dev_net_rcu(dev));
}

void roxe_put_net(struct net *net)
{
	put_net(net);
}

/* What the driver follows of a netdev. */
struct roxe_netdev_info {
	u32 ifindex;
	/* An enum ib_mtu, or 0 if no RoCE packet fits. */
	u32 roce_mtu;
	bool registered;
	bool vlan;
	bool up;
	bool active;
	bool has_mac;
	u8 mac[ETH_ALEN];
};

struct roxe_netdev_info roxe_netdev_info(struct net_device *dev)
{
	struct roxe_netdev_info info = {
		.ifindex = dev->ifindex,
		.roce_mtu = iboe_get_mtu(READ_ONCE(dev->mtu)),
		.registered = READ_ONCE(dev->reg_state) == NETREG_REGISTERED,
		.vlan = is_vlan_dev(dev),
		.up = netif_running(dev),
		.active = ib_get_curr_port_state(dev) == IB_PORT_ACTIVE,
		.has_mac = dev->addr_len == ETH_ALEN && !is_zero_ether_addr(dev->dev_addr),
	};

	if (info.has_mac)
		memcpy(info.mac, dev->dev_addr, ETH_ALEN);
	return info;
}

/* In Mb/s, or 0 if it is not known. The caller holds the RTNL. */
u32 roxe_netdev_speed(struct net_device *dev)
{
	struct ethtool_link_ksettings settings;

	if (dev->reg_state != NETREG_REGISTERED || __ethtool_get_link_ksettings(dev, &settings))
		return 0;
	return settings.base.speed == (u32)SPEED_UNKNOWN ? 0 : settings.base.speed;
}

void roxe_mc4_membership(struct net_device *dev, __be32 group, bool join)
{
	struct in_device *in_dev = __in_dev_get_rtnl(dev);

	if (in_dev && join)
		ip_mc_inc_group(in_dev, group);
	else if (in_dev)
		ip_mc_dec_group(in_dev, group);
}

int roxe_mc6_membership(struct net_device *dev, const struct in6_addr *group, bool join)
{
	return join ? ipv6_dev_mc_inc(dev, group) : ipv6_dev_mc_dec(dev, group);
}
