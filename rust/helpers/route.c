// SPDX-License-Identifier: GPL-2.0

#include <net/inet_dscp.h>
#include <net/ip6_route.h>
#include <net/udp_tunnel.h>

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
