# SPDX-License-Identifier: GPL-2.0
"""Packets as roxe sends them, and the forms of them that it accepts.

The peer checks every packet's lengths, ICRC and fixed fields as it arrives.
"""

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from support.command import run
from support.names import QKEY, Flag, Status, Type, e
from support.requests import (
    Destination,
    compare_swap,
    fetch_add,
    pattern,
    read,
    send,
    send_invalidate,
    write,
)
from support.verbs import Qp
from wire.packets import UC, Opcode, Packet, icrc, message, seal
from wire.peer import MTU, P, ack, adding, answer, read_data, reading, sending, writing

both_ips = pytest.mark.parametrize("ip", [4, 6])

# The immediate is opaque: these are the same four bytes in memory and on the wire.
IN_MEMORY, ON_WIRE = 0x04030201, 0x01020304


@both_ips
@pytest.mark.parametrize("type", [Type.RC, Type.UC], ids=lambda type: type.name)
def test_messages_are_cut_padded_and_marked(peer, memory, far, type):
    qp, source, psn = peer.connect(type), memory(pattern(3 * MTU)), P
    transport = {"transport": UC if type == Type.UC else 0}
    marked = {"suffix": "_IMM", "imm": ON_WIRE, "solicited": True} | transport
    for size in (0, 1, 2, 3, MTU, MTU + 1, 3 * MTU):
        local, data = source[:size] if size else (), source[:size].data
        for request, expected in [
            (send(local), lambda psn, d=data: sending(psn, d, **transport)),
            (send(local, IN_MEMORY), lambda psn, d=data: sending(psn, d, **marked)),
            (write(local, far), lambda psn, d=data: writing(psn, d, far, **transport)),
            (write(local, far, IN_MEMORY), lambda psn, d=data: writing(psn, d, far, **marked)),
        ]:
            # A WRITE without immediate has no receive to solicit.
            plain_send = request.remote is None and not request.word
            qp.post(request if plain_send else request.flagged(Flag.SOLICITED))
            arrivals = peer.expect(expected(psn))
            assert type == Type.RC or not any(arrival.packet.ack for arrival in arrivals)
            psn += len(arrivals)
    if type == Type.RC:
        peer.send(ack(psn - 1))
    assert qp.scq.statuses(28) == [Status.SUCCESS] * 28
    peer.counted()


def test_send_with_invalidate(peer, memory):
    qp, source = peer.connect(), memory(pattern(MTU + 5))
    qp.post(send_invalidate(source[:5], 0x1234567), send_invalidate(source, 0x7654321))
    peer.expect(
        sending(P, source[:5].data, suffix="_INV", rkey=0x1234567),
        sending(P + 1, source.data, suffix="_INV", rkey=0x7654321),
    )


@both_ips
def test_read_takes_a_psn_for_each_response(peer, memory, far):
    qp, sink, data = peer.connect(), memory(2 * MTU + 1), pattern(2 * MTU + 1)
    qp.post(read(sink, far), read((), far), send())
    peer.expect(reading(P, far[: len(data)]), reading(P + 3, far[:0]), sending(P + 4))
    peer.send(read_data(P, data), read_data(P + 3, b""), ack(P + 4))
    assert qp.scq.statuses(3) == [Status.SUCCESS] * 3
    assert sink.data == data
    peer.counted()


def test_atomics_are_big_endian_on_the_wire_and_native_in_memory(peer, memory, far):
    qp, results = peer.connect(), memory(16)
    a, b = 0x0102030405060708, 0x1112131415161718
    qp.post(compare_swap(results[:8], far, compare=a, swap=b), fetch_add(results[8:], far, a))
    peer.expect(
        Packet(Opcode.COMPARE_SWAP, P, addr=far.addr, rkey=far.rkey, swap=b, compare=a),
        adding(P + 1, far, a),
    )
    peer.send(
        Packet(Opcode.ATOMIC_ACK, P, original=a), Packet(Opcode.ATOMIC_ACK, P + 1, original=b)
    )
    assert qp.scq.statuses(2) == [Status.SUCCESS] * 2
    assert (results[:8].number, results[8:].number) == (a, b)


def test_flush_and_atomic_write_wait_for_an_empty_read_response(peer, far):
    ops = e.IBV_QP_EX_WITH_FLUSH | e.IBV_QP_EX_WITH_ATOMIC_WRITE
    qp = peer.connect(qp=Qp(peer.host, send_ops=ops, inline=8), max_rd_atomic=1)
    target = {"addr": far.addr, "rkey": far.rkey}
    qp.raw.wr_start()
    qp.raw.wr_flags = Flag.SIGNALED
    qp.raw.wr_flush(far.rkey, far.addr, 4096, e.IBV_FLUSH_GLOBAL, e.IBV_FLUSH_MR)
    qp.raw.wr_atomic_write(far.rkey, far.addr, b"8 bytes!")
    qp.raw.wr_complete()
    for expected in [
        Packet(Opcode.FLUSH, P, feth=0x11, length=4096, **target),
        Packet(Opcode.ATOMIC_WRITE, P + 1, b"8 bytes!", length=8, **target),
    ]:
        peer.expect(expected)
        peer.silence()
        assert qp.scq.poll() == []
        peer.send(read_data(expected.psn, b""))
        assert qp.scq.next().status == Status.SUCCESS


@pytest.mark.parametrize("code", range(2, 6), ids=lambda code: str(128 << code))
def test_path_mtu_holds_both_ways(peer, memory, code):
    mtu = 128 << code
    qp, source, sink = peer.connect(path_mtu=code), memory(pattern(mtu + 9)), memory(mtu + 9)
    packets = message("SEND", P, source.data, mtu)
    qp.post(send(source))
    peer.expect(packets)
    qp.recv(sink)
    peer.send(packets)
    peer.expect(answer(P + 1, 1))
    assert sink.data == source.data


def test_each_direction_has_its_own_psns(peer):
    qp = peer.connect(sq_psn=0x123456, rq_psn=0xABCDEF)
    qp.recv()
    qp.post(send())
    peer.expect(sending(0x123456))
    peer.send(sending(0xABCDEF))
    peer.expect(answer(0xABCDEF, 1))


@pytest.fixture
def hop_limit(peer, cable):
    """The RDMA core replaces an address vector's hop limit with that of the IP route."""
    words = [peer.envelope.source, "dev", cable.near.name, "hoplimit", 7]
    run("ip", "route", "add", *words)
    yield 7
    run("ip", "route", "del", *words)


@pytest.mark.parametrize(("ip", "flow_label"), [(4, 0xFACE5), (6, 0xFACE5), (6, 0)])
def test_path_gives_tos_hop_limit_flow_label_and_source_port(peer, hop_limit, flow_label):
    """The peer compares these fields of each packet with the route."""
    route = {"traffic_class": 0xB8, "hop_limit": hop_limit, "flow_label": flow_label}
    qp = peer.connect(route=route)
    qp.recv()
    qp.post(send())
    peer.expect(sending(P))
    peer.send(sending(P))
    peer.expect(answer(P, 1))

    peer.connect(Type.UC, route).post(send())
    peer.expect(sending(P, transport=UC))

    qp = peer.connect(Type.UD, route)
    qp.post(send(to=Destination(peer.host.ah(peer.envelope.source, **route), peer.number)))
    peer.expect(Packet(Opcode.DATAGRAM, P, qkey=QKEY, source_qp=qp.number))


@both_ips
def test_scapy_computes_the_same_icrc(peer, memory, ip):
    qp = peer.connect(route={"traffic_class": 0x2A, "flow_label": 0x12345})
    qp.post(send(memory(pattern(77))))
    (arrival,) = peer.take(1)
    layers = (IP if ip == 4 else IPv6)(arrival.data)
    layers[BTH].icrc = None
    assert bytes(layers) == arrival.data


@both_ips
def test_what_other_senders_and_routers_vary_is_accepted(peer, memory, ip):
    qp, sink = peer.connect(), memory(8)
    variations = [
        (BTH, {"migreq": 0}),
        (BTH, {"fecn": 1, "becn": 1}),
        (BTH, {"resv6": 0x3F, "resv7": 0x7F}),
        (BTH, {"pkey": 0x7FFF}),
        (UDP, {"sport": 53}),
        (UDP, {"sport": 0}),
        (IP, {"tos": 0xFE, "ttl": 1}) if ip == 4 else (IPv6, {"tc": 0xFE, "hlim": 1}),
        (IP, {"flags": 0, "id": 0}) if ip == 4 else (IPv6, {"fl": 0xFFFFF}),
        (UDP, {"chksum": None}),
    ]
    for number, (layer, fields) in enumerate(variations):
        data = pattern(7, number)
        layers = peer.layers(*sending(P + number, data))
        for name, value in fields.items():
            setattr(layers[layer], name, value)
        # The UDP checksum covers the ICRC, so that comes first.
        layers[BTH].icrc = int.from_bytes(icrc(bytes(layers)))
        qp.recv(sink)
        peer.inject(bytes(layers))
        peer.expect(answer(P + number, number + 1))
        assert (qp.rcq.next().byte_len, sink.data) == (7, data + b"\0"), fields
    peer.counted()


@both_ips
def test_packets_and_bytes_are_counted_from_ip_header_to_icrc(peer, memory):
    qp = peer.connect()
    qp.recv(memory(600))
    qp.recv()
    # The last is short enough for Ethernet to pad it.
    packets = [seal(peer.layers(p)) for p in sending(P, pattern(599)) + sending(P + 3)]
    peer.inject(*packets[:3])
    peer.expect(answer(P + 2, 1))
    peer.inject(packets[3])
    peer.expect(answer(P + 3, 2))
    peer.counted(rcvd_pkts=4, rcvd_bytes=sum(map(len, packets)), rdma_recvs=2)
