// SPDX-License-Identifier: GPL-2.0

#include <linux/crc32.h>
#include <linux/if_vlan.h>
#include <linux/skbuff.h>
#include <net/route.h>

struct sk_buff *roxe_skb_alloc(unsigned int len)
{
	struct sk_buff *skb = alloc_skb(NET_SKB_PAD + len, GFP_ATOMIC | __GFP_NOWARN);

	if (skb)
		skb_reserve(skb, NET_SKB_PAD);
	return skb;
}

/* Makes an skb that holds a whole IP packet ready for ip_local_out() or ip6_local_out(). */
void roxe_skb_address(struct sk_buff *skb, struct dst_entry *dst, bool ipv6, u8 tos)
{
	skb_reset_network_header(skb);
	skb_set_transport_header(skb, ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr));
	skb->protocol = htons(ipv6 ? ETH_P_IPV6 : ETH_P_IP);
	skb->priority = rt_tos2priority(tos);
	skb_dst_set(skb, dst_clone(dst));
}

/* What the driver needs of a received skb. */
struct roxe_skb_info {
	/* The netdev that it came in on, or the one under it if that is a VLAN. */
	struct net_device *real_dev;
	u8 *data;
	u32 len;
	u32 head_len;
	u32 ifindex;
	bool loopback;
};

/* Moves the data of an skb from a UDP tunnel back to its IP header, and describes it. */
struct roxe_skb_info roxe_skb_received(struct sk_buff *skb)
{
	struct net_device *dev = skb->dev;

	__skb_push(skb, -skb_network_offset(skb));
	return (struct roxe_skb_info) {
		.real_dev = is_vlan_dev(dev) ? vlan_dev_real_dev(dev) : dev,
		.data = skb->data,
		.len = skb->len,
		.head_len = skb_headlen(skb),
		.ifindex = dev->ifindex,
		.loopback = dev->flags & IFF_LOOPBACK,
	};
}
