// SPDX-License-Identifier: GPL-2.0
/*
 * Inline functions and macros that Rust cannot call, and fields of structures that the bindings
 * keep opaque.
 */

#include <linux/crc32.h>
#include <linux/ethtool.h>
#include <linux/hmm.h>
#include <linux/if_vlan.h>
#include <linux/igmp.h>
#include <linux/inetdevice.h>
#include <linux/vmalloc.h>
#include <net/addrconf.h>
#include <net/inet_dscp.h>
#include <net/ip6_route.h>
#include <net/udp_tunnel.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_umem_odp.h>
#include <rdma/ib_verbs.h>
#include <rdma/rdma_netlink.h>
#include <rdma/uverbs_ioctl.h>

/* Synchronisation */

void roxe_bh_disable(void)
{
	local_bh_disable();
}

void roxe_bh_enable(void)
{
	local_bh_enable();
}

void roxe_rwlock_init(rwlock_t *lock)
{
	rwlock_init(lock);
}

bool roxe_read_trylock(rwlock_t *lock)
{
	return read_trylock(lock);
}

void roxe_read_unlock(rwlock_t *lock)
{
	read_unlock(lock);
}

unsigned long roxe_write_lock_irqsave(rwlock_t *lock)
{
	unsigned long flags;

	write_lock_irqsave(lock, flags);
	return flags;
}

void roxe_write_unlock_irqrestore(rwlock_t *lock, unsigned long flags)
{
	write_unlock_irqrestore(lock, flags);
}

void roxe_cond_resched(void)
{
	cond_resched();
}

void *roxe_alloc_workqueue(const char *name, bool reclaim)
{
	return alloc_workqueue("%s", WQ_UNBOUND | (reclaim ? WQ_MEM_RECLAIM : 0), 0, name);
}

/* Tables. The lock is IRQ-safe because connection management makes AHs in any context. */

void roxe_xa_init(struct xarray *xa)
{
	xa_init_flags(xa, XA_FLAGS_ALLOC | XA_FLAGS_LOCK_IRQ | XA_FLAGS_ACCOUNT);
}

int roxe_xa_reserve_cyclic(struct xarray *xa, u32 *id, u32 min, u32 max, u32 *next)
{
	return xa_alloc_cyclic_irq(xa, id, NULL, XA_LIMIT(min, max), next, GFP_KERNEL);
}

int roxe_xa_reserve_exact(struct xarray *xa, u32 id)
{
	return xa_insert_irq(xa, id, NULL, GFP_KERNEL);
}

/* Fills or erases a slot that was reserved, so this allocates nothing. */
void *roxe_xa_replace(struct xarray *xa, u32 id, void *entry)
{
	unsigned long flags;
	void *old;

	xa_lock_irqsave(xa, flags);
	old = entry ? __xa_store(xa, id, entry, GFP_ATOMIC) : __xa_erase(xa, id);
	xa_unlock_irqrestore(xa, flags);
	return old;
}

void roxe_xa_mark(struct xarray *xa, u32 id, bool marked)
{
	unsigned long flags;

	xa_lock_irqsave(xa, flags);
	if (marked)
		__xa_set_mark(xa, id, XA_MARK_1);
	else
		__xa_clear_mark(xa, id, XA_MARK_1);
	xa_unlock_irqrestore(xa, flags);
}

void *roxe_xa_load(struct xarray *xa, u32 id)
{
	return xa_load(xa, id);
}

void *roxe_xa_find(struct xarray *xa, unsigned long *index, bool marked)
{
	return xa_find(xa, index, U32_MAX, marked ? XA_MARK_1 : XA_PRESENT);
}

void roxe_xa_destroy(struct xarray *xa)
{
	xa_destroy(xa);
}

/* Per-CPU counters. The pointers have lost their address space on the way through Rust. */

u64 *roxe_percpu_alloc(size_t count)
{
	return (u64 *)(unsigned long)__alloc_percpu_gfp(count * sizeof(u64), SMP_CACHE_BYTES,
							GFP_KERNEL | __GFP_NOWARN);
}

void roxe_percpu_free(u64 *base)
{
	free_percpu((u64 __percpu __force *)(unsigned long)base);
}

u64 *roxe_percpu_this(u64 *base)
{
	return this_cpu_ptr((u64 __percpu __force *)(unsigned long)base);
}

void roxe_percpu_add(u64 *counter, u64 amount)
{
	this_cpu_add(*(u64 __percpu __force *)(unsigned long)counter, amount);
}

u64 roxe_percpu_sum(u64 *counter)
{
	u64 sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += READ_ONCE(*per_cpu_ptr((u64 __percpu __force *)(unsigned long)counter, cpu));
	return sum;
}

/* Memory */

/*
 * Copies as a device would: either side may change meanwhile, and the last bytes land last,
 * because programs poll on them.
 */
void roxe_copy(void *to, const void *from, size_t len)
{
	if (len > sizeof(u64)) {
		size_t body = len - sizeof(u64);

		memcpy(to, from, body);
		/* Pairs with the program's read of the last bytes. */
		smp_wmb();
		memcpy(to + body, from + body, sizeof(u64));
	} else {
		memcpy(to, from, len);
	}
}

void *roxe_vzalloc_account(size_t size)
{
	return __vmalloc(size, GFP_KERNEL_ACCOUNT | __GFP_ZERO | __GFP_NOWARN);
}

int roxe_vm_insert_vmalloc(struct vm_area_struct *vma, unsigned long addr, void *page)
{
	return vm_insert_page(vma, addr, vmalloc_to_page(page));
}

struct ib_umem *roxe_umem_get(struct ib_device *device, unsigned long addr, size_t len, int access)
{
	return ib_umem_get_va(device, addr, len, access);
}

struct scatterlist *roxe_sg_next(struct scatterlist *sg)
{
	return sg_next(sg);
}

void *roxe_sg_virt(struct scatterlist *sg)
{
	return sg_virt(sg);
}

void *roxe_hmm_pfn_address(unsigned long pfn)
{
	return page_address(hmm_pfn_to_page(pfn));
}

/*
 * Makes a page that HMM has just faulted in ready for access through the direct map, or returns
 * false if it is not in that map: unlike pinning, HMM lets secret memory through. No write of ours
 * goes through the process's page table, so the page must be dirtied here.
 */
bool roxe_hmm_pfn_prepare(unsigned long pfn, bool write)
{
	u8 byte;

	if (!(pfn & HMM_PFN_VALID) || (write && !(pfn & HMM_PFN_WRITE)) ||
	    copy_from_kernel_nofault(&byte, roxe_hmm_pfn_address(pfn), sizeof(byte)))
		return false;
	if (write)
		folio_mark_dirty(page_folio(hmm_pfn_to_page(pfn)));
	return true;
}

void roxe_odp_lock(struct ib_umem_odp *odp)
{
	mutex_lock(&odp->umem_mutex);
}

void roxe_odp_unlock(struct ib_umem_odp *odp)
{
	mutex_unlock(&odp->umem_mutex);
}

bool roxe_mmu_range_blockable(const struct mmu_notifier_range *range)
{
	return mmu_notifier_range_blockable(range);
}

void roxe_mmu_interval_set_seq(struct mmu_interval_notifier *notifier, unsigned long seq)
{
	mmu_interval_set_seq(notifier, seq);
}

/* Netdevs */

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

/* Sockets and routes */

struct sock *roxe_udp_bind(struct net *net, u16 port, bool ipv6)
{
	struct udp_port_cfg config = {
		.family = ipv6 ? AF_INET6 : AF_INET,
		.local_udp_port = htons(port),
		.ipv6_v6only = ipv6,
	};
	struct socket *sock;
	int err = udp_sock_create(net, &config, &sock);

	return err ? ERR_PTR(err) : sock->sk;
}

void *roxe_sk_user_data(struct sock *sk)
{
	return rcu_dereference_sk_user_data(sk);
}

struct dst_entry *roxe_route4(struct net *net, int oif, __be32 from, __be32 to, u8 tos)
{
	struct flowi4 flow = {
		.flowi4_oif = oif,
		.flowi4_dscp = inet_dsfield_to_dscp(tos),
		.flowi4_proto = IPPROTO_UDP,
		.saddr = from,
		.daddr = to,
	};
	struct rtable *route = ip_route_output_key(net, &flow);

	return IS_ERR(route) ? NULL : &route->dst;
}

bool roxe_route4_is_local(const struct dst_entry *dst)
{
	return dst_rtable(dst)->rt_type == RTN_LOCAL;
}

struct dst_entry *roxe_route6(struct net *net, int oif, const struct in6_addr *from,
			      const struct in6_addr *to, u8 tclass, u32 *cookie)
{
	struct flowi6 flow = {
		.flowi6_oif = oif,
		.flowi6_proto = IPPROTO_UDP,
		.flowlabel = ip6_make_flowinfo(tclass, 0),
		.saddr = *from,
		.daddr = *to,
	};
	struct dst_entry *dst = ip6_dst_lookup_flow(net, NULL, &flow, NULL);

	if (IS_ERR(dst))
		return NULL;
	*cookie = rt6_get_cookie(dst_rt6_info(dst));
	return dst;
}

bool roxe_dst_is_current(struct dst_entry *dst, u32 cookie)
{
	return !READ_ONCE(dst->obsolete) || dst->ops->check(dst, cookie);
}

/* Packets */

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

/* RDMA */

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

void roxe_ib_device_prepare(struct ib_device *device)
{
	ib_mark_name_assigned_by_user(device);
	device->num_comp_vectors = num_possible_cpus();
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

/* Tasks */

pid_t roxe_current_identity(char comm[TASK_COMM_LEN])
{
	strscpy_pad(comm, current->group_leader->comm, TASK_COMM_LEN);
	return task_tgid_nr(current);
}

u32 roxe_random(void)
{
	return get_random_u32();
}
