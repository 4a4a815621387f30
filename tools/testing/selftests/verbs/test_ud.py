# SPDX-License-Identifier: GPL-2.0
"""UD: addresses, Q_Keys and the GRH."""

import struct
from ipaddress import ip_address

import pytest
from pyverbs.addr import AH
from pyverbs.cq import WC
from support.names import GRH, QKEY, State, Status, Type, WcFlag
from support.requests import Destination, pattern, send, write


@pytest.mark.parametrize("ip", [4, 6])
def test_datagrams_arrive_behind_their_ip_header(connect, route, ip):
    a, b = connect(Type.UD)
    to = Destination(a.host.ah(route.server.address(ip), traffic_class=0x28), b.number)
    addresses = b"".join(ip_address(d.address(ip)).packed for d in (route.client, route.server))
    for size in (0, 1, 1024):
        source, inbox = a.host.memory(pattern(size)), b.host.memory(b"\xff" * (GRH + size))
        b.recv(inbox)
        a.do(send(source, imm=7, to=to))
        got = b.rcq.next()
        assert (got.status, got.byte_len, got.src_qp) == (Status.SUCCESS, GRH + size, a.number)
        assert (got.flags, got.word) == (WcFlag.GRH | WcFlag.WITH_IMM, 7)
        assert inbox[GRH:].data == source.data

        grh = inbox[:GRH].data
        udp_length = 8 + 12 + 8 + 4 + size + -size % 4 + 4
        assert grh.endswith(addresses)
        if ip == 4:
            assert grh[:20] == bytes(20)
            assert struct.unpack("!BBH4xBB", grh[20:30]) == (0x45, 0x28, 20 + udp_length, 64, 17)
            assert sum(struct.unpack("!10H", grh[20:])) % 0xFFFF == 0
        else:
            first, *rest = struct.unpack("!IHBB", grh[:8])
            assert (first >> 20, *rest) == (0x628, udp_length, 17, 64)


@pytest.mark.parametrize("ip", [4, 6])
def test_a_reply_can_be_addressed_from_the_completion(connect):
    a, b = connect(Type.UD)
    inbox = b.host.memory(GRH)
    b.recv(inbox)
    a.recv(a.host.memory(GRH))
    a.do(send(to=a.to(b)))
    got = b.rcq.next()
    ah = b.host.keep(AH(b.host.pd, wc=WC(wc_flags=got.flags), grh=inbox.addr, port_num=1))
    b.do(send(to=Destination(ah, got.src_qp)))
    assert a.rcq.next().src_qp == b.number


def test_a_qkey_with_its_top_bit_set_means_the_senders_own(connect):
    a, b = connect(Type.UD)
    b.recv(b.host.memory(GRH))
    a.do(send(to=a.to(b, qkey=1 << 31)))
    assert b.rcq.next().status == Status.SUCCESS


@pytest.mark.parametrize("fault", ["rx_drop_qkey", "rx_drop_length", "rx_drop_unknown_qp"])
def test_a_bad_datagram_is_dropped_and_the_receive_is_kept(connect, route, fault):
    a, b = connect(Type.UD)
    to = a.to(b)
    bad = {
        "rx_drop_qkey": send(to=a.to(b, QKEY + 1)),
        "rx_drop_length": send(a.host.memory(9), to=to),
        "rx_drop_unknown_qp": send(to=Destination(to.ah, 0xFFFFF0)),
    }[fault]
    violations = b.host.raw.query_port(1).qkey_viol_cntr
    deltas = route.deltas()
    b.recv(b.host.memory(GRH + 8))
    a.do(bad)
    deltas.expect(**{fault: 1})
    a.do(send(imm=2, to=to))
    got = b.rcq.next()
    assert (got.wr_id, got.status, got.word, b.state) == (1, Status.SUCCESS, 2, State.RTS)
    assert b.host.raw.query_port(1).qkey_viol_cntr - violations == (fault == "rx_drop_qkey")


def test_a_datagram_without_a_receive_is_counted(connect, route):
    a, b = connect(Type.UD)
    deltas = route.deltas()
    a.do(send(to=a.to(b)))
    deltas.expect(out_of_buffer=1, sent_pkts=1, send_rnr_err=0)


@pytest.mark.parametrize("fault", ["above the MTU", "foreign AH", "opcode", "lkey"])
def test_a_bad_send_sends_nothing_and_leads_to_sqe(connect, route, fault):
    a, b = connect(Type.UD)
    to, source = a.to(b), a.host.memory(1025)
    foreign = a.host.ah(route.server.address(), pd=a.host.new_pd())
    bad, status = {
        "above the MTU": (send(source, to=to), Status.LOC_LEN_ERR),
        "foreign AH": (send(to=Destination(foreign, b.number)), Status.LOC_QP_OP_ERR),
        "opcode": (write(source[:8], source).but(to=to), Status.LOC_QP_OP_ERR),
        "lkey": (send(source[:8].but(lkey=source.lkey ^ 1), to=to), Status.LOC_PROT_ERR),
    }[fault]
    deltas = route.deltas()
    assert a.attempt(bad) == status
    a.wait_state(State.SQE)
    assert deltas["sent_pkts"] == 0


def test_a_bad_receive_fails_the_qp(connect):
    a, b = connect(Type.UD)
    b.recv(b.host.memory(GRH, access=0))
    a.do(send(to=a.to(b)))
    assert b.rcq.next().status == Status.LOC_PROT_ERR
    b.wait_state(State.ERR)
