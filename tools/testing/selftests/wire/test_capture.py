# SPDX-License-Identifier: GPL-2.0
"""tcpdump and netem see roxe's packets, and tshark decodes them."""

import pytest
from support.command import run
from support.device import Netdev
from support.lab import Route
from support.names import Status, Type
from support.requests import compare_swap, pattern, send, write
from support.verbs import Qp, join
from wire.packets import NAK_ACCESS, RNR, UC, Opcode, parse
from wire.traffic import exchange, frames_in, hosts, qdisc, rping, tcpdump

pytestmark = pytest.mark.slow


@pytest.fixture
def looped(lab):
    """One device in a namespace of its own, and the netdev that its own packets cross."""
    device = lab.link(lab.netdev(netns=lab.netns()))
    return Route(device, device), Netdev("lo", device.netns)


def test_loopback_packets_shows_same_device_traffic_to_tcpdump(looped, tmp_path):
    (route, lo), file = looped, tmp_path / "capture"
    with tcpdump(lo, file), hosts(route) as (client, server):
        qp, other = join(Qp(client), Qp(server))
        other.recv(server.memory(3000), times=2)
        qp.do(send(client.memory(b"unseen")))
        with route.client.setting("loopback_packets", 1):
            qp.do(send(client.memory(pattern(3000))))
    *message, reply = (parse(frame[14:]).packet for frame in frames_in(file))
    assert b"".join(packet.payload for packet in message) == pattern(3000)
    assert reply.opcode == Opcode.ACK


def test_loopback_packets_shows_same_device_traffic_to_netem(looped):
    route, lo = looped
    with qdisc(lo, "netem loss 10% seed 1"):
        exchange(route, rounds=5, timeout=14)
        assert route.client.counter("resent_pkts") == 0
        with route.client.setting("loopback_packets", 1):
            exchange(route, rounds=5, size=10_000, datagrams=False, timeout=14)
    assert route.client.counter("resent_pkts") > 0
    assert route.client.counter("out_of_sequence") > 0


def rarer_packets(route):
    with hosts(route) as (client, server):
        source, target = client.memory(pattern(2049)), server.memory(2049)
        for type in (Type.UC, Type.RC):
            qp, other = join(Qp(client, type), Qp(server, type))
            other.recv(target, times=4)
            for local in (source, source[:1]):
                qp.do(send(local, imm=1))
                qp.do(write(local, target, imm=2))
        qp.do(compare_swap(source[:8], target))
        assert qp.attempt(write(source, target.but(rkey=0))) == Status.REM_ACCESS_ERR
        qp, _ = join(Qp(client), Qp(server), rnr_retry=0, min_rnr_timer=1)
        assert qp.attempt(send(source)) == Status.RNR_RETRY_EXC_ERR


@pytest.mark.parametrize("path", ["wire"])
def test_tshark_decodes_everything_without_complaint(route, tmp_path):
    file = tmp_path / "capture"
    with tcpdump(route.client.netdev, file):
        for ip in (4, 6):
            exchange(route, ip)
        rarer_packets(route)
        rping(route)

    arrivals = [parse(frame[14:]) for frame in frames_in(file)]
    opcodes = {arrival.packet.opcode for arrival in arrivals}
    assert len(opcodes) >= 25 and {Opcode.DATAGRAM, UC + Opcode.SEND_FIRST} <= opcodes
    assert {NAK_ACCESS, RNR | 1} <= {a.packet.fields.get("syndrome") for a in arrivals}

    fields = ["bth.opcode", "bth.destqp", "bth.psn", "invariant.crc", "mad.attributeid"]
    output = run(
        *("tshark", "-n", "-r", file, "-c", len(arrivals), "-T", "fields"),
        # tshark would try every short SEND as RPC over RDMA, and find that malformed.
        *("--disable-protocol", "rpcordma"),
        # RoCEv2 sends no UDP checksum, on IPv6 either.
        *("-o", "udp.ignore_ipv6_zero_checksum:TRUE", "-o", "ip.check_checksum:TRUE"),
        *(word for field in fields for word in ("-e", f"infiniband.{field}")),
        *("-e", "_ws.expert.message", "-e", "_ws.malformed"),
        timeout=100,
    )
    rows = [line.split("\t") for line in output.splitlines() if "\t" in line]
    assert [row for row in rows if any(row[5:])] == []
    assert [[int(value, 0) for value in row[:4]] for row in rows] == [
        [a.packet.opcode, a.qpn, a.packet.psn, int.from_bytes(a.data[-4:])] for a in arrivals
    ]
    # The connection's request, reply and ready-to-use.
    assert {0x10, 0x13, 0x14} <= {int(row[4], 0) for row in rows if row[4]}
