# SPDX-License-Identifier: GPL-2.0
"""UD multicast on the wire: group addresses, and real IGMP and MLD reports."""

import socket

import pytest
from scapy.layers.inet6 import ICMPv6MLReport2
from scapy.layers.l2 import Ether
from support.names import GRH, QKEY, Type
from support.requests import Destination, pattern, send
from support.wait import SLOWDOWN
from wire.packets import MULTICAST_QP, Opcode, Packet, is_roce, parse, seal
from wire.peer import P

pytestmark = pytest.mark.parametrize("ip", [4, 6])

GROUPS = {4: "239.129.2.3", 6: "ff0e::1234:5678"}
MACS = {4: bytes.fromhex("01005e010203"), 6: bytes.fromhex("333312345678")}

# The kinds of record in IGMPv3 and MLDv2 reports.
LEAVE, JOIN = 3, 4


def records(frame):
    """Return the kind and the group of each record, if the frame is a membership report."""
    if frame[12:14] == b"\x86\xdd":
        report = Ether(frame).getlayer(ICMPv6MLReport2)
        return [(record.rtype, record.dst) for record in report.records] if report else []
    igmp = frame[14 + (frame[14] & 15) * 4 :]
    if frame[23] != socket.IPPROTO_IGMP or igmp[0] != 0x22:
        return []
    return [(igmp[at], socket.inet_ntoa(igmp[at + 4 : at + 8])) for at in range(8, len(igmp), 8)]


def reported(cable, record, patience=10 * SLOWDOWN):
    return any(record in records(frame) for frame, _ in cable.tap.frames(patience))


def multicast(peer, ip, data):
    packet = Packet(Opcode.DATAGRAM, 0, data, qkey=QKEY, source_qp=peer.number)
    layers = packet.layers(peer.envelope._replace(destination=GROUPS[ip]), MULTICAST_QP)
    peer.inject(seal(layers), mac=MACS[ip])


def member(peer, ip, receives=2, **values):
    qp, inbox = peer.connect(Type.UD, **values), peer.host.memory(GRH + 50)
    qp.recv(inbox, times=receives)
    assert qp.attach(GROUPS[ip]) == 0
    return qp, inbox


def test_first_attach_joins_and_last_detach_leaves(peer, cable, ip):
    group = GROUPS[ip]
    first, _ = member(peer, ip)
    assert reported(cable, (JOIN, group))
    second, _ = member(peer, ip)
    assert first.detach(group) == 0
    assert not reported(cable, (LEAVE, group), patience=0.3)
    assert second.detach(group) == 0
    assert reported(cable, (LEAVE, group))


def test_each_member_gets_one_copy_by_its_own_qkey_and_receive(peer, ip):
    members, data = [member(peer, ip) for _ in range(2)], pattern(50)
    others = [member(peer, ip, qkey=QKEY ^ 1)[0], member(peer, ip, receives=0)[0]]
    multicast(peer, ip, data)
    for qp, inbox in members:
        assert (qp.rcq.next().src_qp, inbox[GRH:].data) == (peer.number, data)
    peer.counted(rdma_recvs=2, rx_drop_qkey=1, out_of_buffer=1)
    assert all(qp.rcq.poll() == [] for qp in others)


def test_group_that_only_a_socket_has_joined(peer, cable, ip):
    index = socket.if_nametoindex(cable.near.name).to_bytes(4, "little")
    family, level, option, interface = {
        4: (socket.AF_INET, socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, bytes(4) + index),
        6: (socket.AF_INET6, socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, index),
    }[ip]
    with socket.socket(family, socket.SOCK_DGRAM) as listener:
        listener.setsockopt(level, option, socket.inet_pton(family, GROUPS[ip]) + interface)
        multicast(peer, ip, b"nobody")
        peer.counted(rx_drop_no_group=1)


def test_send_reaches_the_groups_mac_and_local_members_once(peer, cable, ip):
    (qp, _), (local, inbox), data = member(peer, ip), member(peer, ip), pattern(50)
    to = Destination(peer.host.ah(GROUPS[ip]), MULTICAST_QP)
    qp.do(send(peer.host.memory(data), to=to))

    frame = next(f for f, _ in cable.tap.frames(10 * SLOWDOWN) if is_roce(f[14:]))
    arrival = parse(frame[14:])
    assert (frame[:6], arrival.qpn) == (MACS[ip], MULTICAST_QP)
    assert arrival.envelope[:2] == (cable.near.address(ip), GROUPS[ip])
    assert arrival.packet == Packet(Opcode.DATAGRAM, P, data, qkey=QKEY, source_qp=qp.number)

    assert (local.rcq.next().src_qp, inbox[GRH:].data) == (qp.number, data)
    assert qp.rcq.next().src_qp == qp.number
    peer.silence()
    assert local.rcq.poll() == qp.rcq.poll() == []
