# SPDX-License-Identifier: GPL-2.0
"""Each kind of netdev carries RC, UD and connection management, in both IP versions."""

from ipaddress import IPv6Address

import pytest
from support.command import run, run_failing
from support.device import Netdev
from support.lab import Route
from support.names import Status
from support.requests import send
from support.verbs import Qp, join
from wire.traffic import at_address, exchange, hosts, ip_batch, qdisc, rping

pytestmark = pytest.mark.slow

SUBNET = 0xF001


def works(route, cm=4):
    """Check the data, and that neither device dropped a packet."""
    deltas = route.deltas()
    exchange(route, 4)
    exchange(route, 6)
    if cm:
        rping(route, cm)
    moved = deltas.moved()
    # veth may reorder packets that different CPUs send.
    excused = ("rx_drop_out_of_sequence", "rx_drop_response")
    assert [name for name in moved if "_drop_" in name and name not in excused] == []
    assert "rx_icrc_encapsulated" not in moved


@pytest.fixture
def stacked(lab):
    """Returns a function that runs `ip` commands to make a netdev named `upper` above the veth
    `lower`, and then gives a route from it to the other end of the veth."""
    near, far = lab.netns(), lab.netns()

    def stack(*lines):
        ip_batch(near, f"link add lower type veth peer name other netns {far}", *lines)
        ends = lab.adopt("upper", near, SUBNET, 1), lab.adopt("other", far, SUBNET, 2)
        return Route(*map(lab.link, ends))

    return stack


@pytest.mark.parametrize("path", ["wire"])
def test_veth(route):
    works(route)
    rping(route, 6)


@pytest.mark.parametrize("path", ["wire"])
def test_link_local(route):
    ends = route.client, route.server
    addresses = [IPv6Address((end.port / "gids/0").read_text().strip()) for end in ends]
    assert all(address.is_link_local for address in addresses)
    local = Route(*(at_address(end, ipv6=str(a)) for end, a in zip(ends, addresses, strict=True)))
    exchange(local, 6)
    rping(local, 6, scope=[f"%{end.netdev.name}" for end in ends])


def test_bridge(stacked):
    works(stacked("link add upper type bridge", "link set lower master upper up"), cm=6)


def test_bond_and_its_failover(stacked):
    route = stacked(
        "link add upper type bond mode active-backup",
        "link add spare type dummy",
        "link set lower master upper",
        "link set spare master upper",
    )
    works(route)
    with hosts(route) as (client, server):
        qp, other = join(Qp(client), Qp(server), timeout=18)
        other.recv()
        deltas = route.deltas()
        route.client.netdev.set("type", "bond", "active_slave", "spare")
        qp.post(send())
        route.client.netdev.set("type", "bond", "active_slave", "lower")
        assert qp.scq.next().status == Status.SUCCESS
        assert deltas["local_ack_timeout_err"] > 0


def test_vlan_is_served_from_its_parent(lab):
    parents, ends = lab.wire(), []
    for host, device in enumerate((parents.client, parents.server), 1):
        words = ["link", device.netdev.name, "tagged", "type", "vlan", "id", 7]
        run("ip", "link", "add", *words, netns=device.netns)
        vlan = lab.adopt("tagged", device.netns, SUBNET, host)
        ends.append(at_address(device, ipv4=vlan.ipv4, ipv6=vlan.ipv6))
    route = Route(*ends)
    works(route)
    exchange(parents)

    with hosts(route) as (client, server), qdisc(Netdev("tagged"), "netem loss 100%"):
        qp, _ = join(Qp(client), Qp(server), timeout=10, retry_cnt=0)
        assert qp.attempt(send()) == Status.RETRY_EXC_ERR, "the packet bypassed the VLAN"

    words = ["link", "add", "on_vlan", "type", lab.driver, "netdev", "tagged"]
    assert "Operation not permitted" in run_failing("rdma", *words)


@pytest.mark.parametrize("path", ["same-host", "loopback"])
def test_dummy(route):
    works(route)


@pytest.mark.parametrize("loopback_packets", [0, 1])
def test_lo_by_gid_but_not_by_rdma_cm(lab, loopback_packets):
    device = lab.link(Netdev("lo", lab.netns(), "127.0.0.1", "::1"))
    with device.setting("loopback_packets", loopback_packets):
        works(Route(device, device), cm=None)
    output = run_failing("rping", "-c", "-a", "127.0.0.1", "-C", 1, netns=device.netns)
    assert "RDMA_CM_EVENT_ADDR_ERROR" in output or "rdma_resolve_" in output


def test_lo_gets_the_gid_of_a_later_address(lab):
    device = lab.link(Netdev("lo", lab.netns(), "127.0.0.1", "::1"))
    later = at_address(device, ipv4="192.0.2.1", ipv6="2001:db8::1")
    for ip in (4, 6):
        ip_batch(device.netns, f"address add {later.address(ip)} dev lo")
        exchange(Route(device, later), ip)


def test_two_devices_in_one_namespace_exchange_real_packets(lab):
    netns = lab.netns()
    route = Route(*map(lab.link, lab.veth(netns, netns)))
    # The RDMA core resolves the peer by ARP, and the request comes from a local address.
    run("tee", "/proc/sys/net/ipv4/conf/all/accept_local", stdin="1", netns=netns)
    works(route)
    assert route.client.counter("rx_write_requests") < route.server.counter("rx_write_requests")

    # Packets for an address of the same namespace travel over lo.
    with hosts(route) as (client, server), qdisc(Netdev("lo", netns), "netem loss 100%"):
        qp, _ = join(Qp(client), Qp(server), timeout=10, retry_cnt=0)
        assert qp.attempt(send()) == Status.RETRY_EXC_ERR
