// SPDX-License-Identifier: GPL-2.0

#include <linux/crc32.h>
#include <linux/if_vlan.h>
#include <linux/skbuff.h>
#include <net/route.h>

struct sk_buff *roxe_skb_alloc(unsigned int len)
{
	unsigned int size = SKB_HEAD_ALIGN(NET_SKB_PAD + len);
	struct sk_buff *skb = NULL;
	void *head;

	if (size > PAGE_SIZE) {
		skb = alloc_skb(NET_SKB_PAD + len, GFP_ATOMIC | __GFP_NOWARN);
	} else if ((head = netdev_alloc_frag(size))) {
		skb = build_skb(head, size);
		if (!skb)
			skb_free_frag(head);
	}
	if (skb)
		skb_reserve(skb, NET_SKB_PAD);
	return skb;
}

/*
 * Adds at least one and at most `*len` bytes to the end of an skb that is being built, and returns
 * them. A few come from the CPU's page fragments, which are reused without being cleared.
 */
void *roxe_skb_extend(struct sk_buff *skb, u32 *len)
{
	int frags = skb_shinfo(skb)->nr_frags;
	struct page_frag frag = {};
	void *room;

	if (*len > 4 * PAGE_SIZE) {
		if (!skb_page_frag_refill(PAGE_SIZE, &frag, GFP_ATOMIC | __GFP_NOWARN))
			return NULL;
	} else {
		frag.size = min(*len, PAGE_SIZE);
		room = netdev_alloc_frag(frag.size);
		if (!room)
			return NULL;
		frag.page = virt_to_head_page(room);
		frag.offset = room - page_address(frag.page);
	}
	*len = min(*len, frag.size);
	if (skb_can_coalesce(skb, frags, frag.page, frag.offset)) {
		skb_coalesce_rx_frag(skb, frags - 1, *len, frag.size);
		put_page(frag.page);
	} else if (frags < MAX_SKB_FRAGS) {
		skb_add_rx_frag(skb, frags, frag.page, frag.offset, *len, frag.size);
	} else {
		put_page(frag.page);
		return NULL;
	}
	return page_address(frag.page) + frag.offset;
}

int roxe_skb_trim(struct sk_buff *skb, unsigned int len)
{
	return pskb_trim(skb, len);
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

/* Contiguous bytes of an skb, from offset `start` up to `end`. */
struct roxe_skb_piece {
	const u8 *data;
	u32 start;
	u32 end;
};

/* Returns the piece that has the byte at `offset`, or an empty one if that cannot be read. */
struct roxe_skb_piece roxe_skb_piece(const struct sk_buff *skb, u32 offset)
{
	struct roxe_skb_piece piece = { skb->data, 0, skb_headlen(skb) };
	const struct sk_buff *next;
	u32 start;
	int i;

	for (i = 0; offset >= piece.end && i < skb_shinfo(skb)->nr_frags; i++) {
		const skb_frag_t *frag = &skb_shinfo(skb)->frags[i];

		piece.data = skb_frag_address_safe(frag);
		piece.start = piece.end;
		piece.end += skb_frag_size(frag);
	}
	if (offset < piece.end)
		return piece.data ? piece : (struct roxe_skb_piece) {};

	start = piece.end;
	skb_walk_frags(skb, next) {
		if (offset - start < next->len) {
			piece = roxe_skb_piece(next, offset - start);
			piece.start += start;
			piece.end += start;
			return piece;
		}
		start += next->len;
	}
	return (struct roxe_skb_piece) {};
}

/* What the driver needs of a received skb. */
struct roxe_skb_info {
	/* The netdev that it came in on, or the one under it if that is a VLAN. */
	struct net_device *real_dev;
	struct roxe_skb_piece head;
	u32 len;
	u32 ifindex;
	/* The size of its datagrams if it is a batch, or else 0. */
	u16 batch;
	bool loopback;
};

/* Moves the data of an skb from a UDP tunnel back to its IP header, and describes it. */
struct roxe_skb_info roxe_skb_received(struct sk_buff *skb)
{
	const struct skb_shared_info *shared = skb_shinfo(skb);
	struct net_device *dev = skb->dev;

	__skb_push(skb, -skb_network_offset(skb));
	return (struct roxe_skb_info) {
		.real_dev = is_vlan_dev(dev) ? vlan_dev_real_dev(dev) : dev,
		.head = { skb->data, 0, skb_headlen(skb) },
		.len = skb->len,
		.ifindex = dev->ifindex,
		.batch = shared->gso_type & SKB_GSO_UDP_L4 ? shared->gso_size : 0,
		.loopback = dev->flags & IFF_LOOPBACK,
	};
}
