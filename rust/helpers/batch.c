// SPDX-License-Identifier: GPL-2.0
/*
 * Batches: datagrams of one size that cross the IP stack as one skb, by UDP segmentation offload.
 */

#include <linux/netfilter.h>
#include <net/ip6_checksum.h>
#include <net/sch_generic.h>
#include <net/udp.h>

static bool roxe_is_tapped(const struct net_device *dev)
{
	return dev_nit_active_rcu(dev) || !list_empty(&dev->ptype_specific) ||
	       !list_empty(&dev_net_rcu(dev)->ptype_specific);
}

/*
 * Returns whether a route hands an skb straight to another netdev of this host, past no qdisc and
 * no packet socket. Those would take a batch for one packet, and a NIC would give its datagrams
 * UDP checksums, and IPv4 IDs of its own choice.
 */
bool roxe_dst_takes_batches(struct dst_entry *dst)
{
	struct net_device *dev, *peer = NULL;

	guard(rcu)();
	dev = dst_dev_rcu(dst);
	if (dev->flags & IFF_LOOPBACK)
		peer = dev;
	else if (dev->netdev_ops->ndo_get_peer_dev)
		peer = dev->netdev_ops->ndo_get_peer_dev(dev);

	return peer && (dev->features & NETIF_F_GSO_UDP_L4) && !dst_xfrm(dst) &&
	       qdisc_txq_has_no_queue(netdev_get_tx_queue(dev, 0)) &&
	       !roxe_is_tapped(dev) && !roxe_is_tapped(peer);
}

/* Declares what follows the UDP header of an addressed skb to be datagrams of `size` bytes. */
void roxe_skb_batch(struct sk_buff *skb, u16 size)
{
	unsigned int len = skb->len - skb_transport_offset(skb);
	struct udphdr *udp = udp_hdr(skb);

	udp->len = htons(len);
	if (skb->protocol == htons(ETH_P_IPV6))
		udp->check = ~udp_v6_check(len, &ipv6_hdr(skb)->saddr, &ipv6_hdr(skb)->daddr, 0);
	else
		udp->check = ~udp_v4_check(len, ip_hdr(skb)->saddr, ip_hdr(skb)->daddr, 0);
	skb->ip_summed = CHECKSUM_PARTIAL;
	skb->csum_start = skb_transport_header(skb) - skb->head;
	skb->csum_offset = offsetof(struct udphdr, check);
	skb_shinfo(skb)->gso_type = SKB_GSO_UDP_L4;
	skb_shinfo(skb)->gso_size = size;
	skb_shinfo(skb)->gso_segs = DIV_ROUND_UP(len - sizeof(*udp), size);
}

#ifdef CONFIG_NETFILTER

/*
 * UDP splits a batch before a tunnel sees it, unless it is marked as a tunnel's. This marks those
 * for the port in `priv`, once the firewall has let them pass. A clone shares the mark with an skb
 * that may be on its way out of the host, so it is left to be split.
 */
static unsigned int roxe_mark_batch(void *priv, struct sk_buff *skb,
				    const struct nf_hook_state *state)
{
	bool ipv6 = state->pf == NFPROTO_IPV6;
	const struct udphdr *udp;
	struct udphdr copy;

	if (skb_shinfo(skb)->gso_type != SKB_GSO_UDP_L4 || skb_cloned(skb) || skb_shared(skb))
		return NF_ACCEPT;
	if (ipv6 ? ipv6_hdr(skb)->nexthdr != IPPROTO_UDP :
		   ip_hdr(skb)->protocol != IPPROTO_UDP || ip_hdr(skb)->ihl != 5)
		return NF_ACCEPT;
	udp = skb_header_pointer(skb, ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr),
				 sizeof(copy), &copy);
	if (udp && ntohs(udp->dest) == (unsigned long)priv)
		skb_shinfo(skb)->gso_type |= SKB_GSO_UDP_TUNNEL;
	return NF_ACCEPT;
}

/* Has batches reach a tunnel socket whole. Returns what roxe_batches_split() takes. */
void *roxe_batches_keep(struct sock *sk)
{
	struct nf_hook_ops *hook = kzalloc(sizeof(*hook), GFP_KERNEL);
	int err;

	if (!hook)
		return ERR_PTR(-ENOMEM);
	hook->hook = roxe_mark_batch;
	hook->priv = (void *)(unsigned long)sk->sk_num;
	hook->pf = sk->sk_family == AF_INET6 ? NFPROTO_IPV6 : NFPROTO_IPV4;
	hook->hooknum = NF_INET_LOCAL_IN;
	hook->priority = INT_MAX - 1;
	err = nf_register_net_hook(sock_net(sk), hook);
	if (err) {
		kfree(hook);
		return ERR_PTR(err);
	}
	udp_set_bit(ACCEPT_L4, sk);
	return hook;
}

/* The hook may run for another grace period. */
void roxe_batches_split(struct sock *sk, void *kept)
{
	struct nf_hook_ops *hook = kept;

	if (!hook)
		return;
	nf_unregister_net_hook(sock_net(sk), hook);
	kfree_rcu(hook, rcu);
}

#else

void *roxe_batches_keep(struct sock *sk)
{
	return NULL;
}

void roxe_batches_split(struct sock *sk, void *kept)
{
}

#endif
