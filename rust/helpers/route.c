// SPDX-License-Identifier: GPL-2.0

#include <linux/netfilter.h>
#include <net/inet_dscp.h>
#include <net/ip6_route.h>
#include <net/udp_tunnel.h>

int roxe_udp_sock_create(struct net *net, struct udp_port_cfg *config, struct socket **socket)
{
	return udp_sock_create(net, config, socket);
}

struct sock *roxe_socket_sk(const struct socket *socket)
{
	return socket->sk;
}

void *roxe_sk_user_data(struct sock *sk)
{
	return rcu_dereference_sk_user_data(sk);
}

void roxe_udp_set_accept_l4(struct sock *sk)
{
	udp_set_bit(ACCEPT_L4, sk);
}

dscp_t roxe_inet_dsfield_to_dscp(u8 dsfield)
{
	return inet_dsfield_to_dscp(dsfield);
}

__be32 roxe_ip6_make_flowinfo(unsigned int tclass, __be32 flow_label)
{
	return ip6_make_flowinfo(tclass, flow_label);
}

u32 roxe_rt6_get_cookie(const struct rt6_info *route)
{
	return rt6_get_cookie(route);
}

struct dst_entry *roxe_dst_clone(struct dst_entry *dst)
{
	return dst_clone(dst);
}
