# SPDX-License-Identifier: GPL-2.0
"""A bad packet is dropped, counted under its reason, and changes nothing else."""

import random

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP, IPOption_NOP
from scapy.layers.inet6 import IPv6ExtHdrDestOpt
from support.command import run
from support.names import QKEY, State, Status, Type
from support.requests import pattern, send
from support.verbs import Qp
from wire.packets import UC, Opcode, Packet, seal
from wire.peer import P, ack, answer, sending, writing

both_ips = pytest.mark.parametrize("ip", [4, 6])


class Victim:
    """A connection with a receive posted and a SEND outstanding, and a WRITE to spoil."""

    def __init__(self, peer):
        self.peer, self.qp, self.target = peer, peer.connect(), peer.host.memory(16)
        self.qp.recv(self.target)
        self.qp.post(send())
        peer.expect(sending(P))
        (self.write,) = writing(P, pattern(13), self.target, suffix="_IMM")

    def layers(self, **envelope):
        return self.peer.layers(self.write, **envelope)

    def spoilt(self, **fields):
        """Return the WRITE with other values in its BTH, and a good ICRC."""
        layers = self.layers()
        for name, value in fields.items():
            setattr(layers[BTH], name, value)
        return seal(layers)

    def cut(self, size):
        """Return the first bytes of the WRITE as a UDP datagram of their own."""
        return self.peer.envelope.layers() / bytes(self.layers()[BTH])[:size]

    def drops(self, counter, *packets):
        """Send the packets, and show that the connection then goes on as if they had not come."""
        peer, qp = self.peer, self.qp
        peer.inject(*packets)
        peer.counted(completions=0, **{counter: len(packets)})
        assert (self.target.data, qp.state, qp.events()) == (bytes(16), State.RTS, [])

        peer.send(self.write, ack(P))
        peer.expect(answer(P, 1))
        assert (qp.rcq.next().status, qp.scq.next().status) == (Status.SUCCESS, Status.SUCCESS)
        assert self.target[:13].data == pattern(13)
        peer.counted(rx_write_requests=1)


@pytest.fixture
def victim(peer):
    return Victim(peer)


@both_ips
def test_any_changed_byte_of_the_transport_fails_the_icrc(victim, ip):
    good, udp = seal(victim.layers()), 20 if ip == 4 else 40
    # The source port, and all from the BTH on but its congestion byte.
    places = [udp, udp + 1, *(at for at in range(udp + 8, len(good)) if at != udp + 12)]
    bits = random.Random(1)
    spoilt = [bytearray(good) for _ in places]
    for packet, at in zip(spoilt, places, strict=True):
        packet[at] ^= 1 << bits.randrange(8)
    victim.drops("rx_icrc_encapsulated", *spoilt)


def test_changed_ipv4_id_fails_the_icrc(victim):
    layers = victim.layers()
    good = seal(layers)
    layers[IP].id += 1
    victim.drops("rx_icrc_encapsulated", bytes(layers)[:-4] + good[-4:])


@both_ips
def test_truncated(victim):
    """The BTH, the RETH, the immediate, the pad and the ICRC take 39 bytes."""
    too_short_for_icrc = [bytes(victim.cut(size)) for size in (0, 1, 11, 12, 15)]
    sealed = [seal(victim.cut(size)) for size in (16, 20, 32, 36, 41, 42, 43)]
    victim.drops("rx_drop_malformed", *too_short_for_icrc, *sealed)


@both_ips
def test_ip_options_and_extension_headers(victim, ip):
    layers = victim.layers()
    if ip == 4:
        layers.options = [IPOption_NOP()] * 4
    else:
        udp = layers[UDP]
        layers.remove_payload()
        layers = layers / IPv6ExtHdrDestOpt() / udp
    victim.drops("rx_drop_malformed", seal(layers))


def test_ack_with_a_payload(victim):
    acks = [Packet(opcode, P, b"data") for opcode in (Opcode.ACK, Opcode.ATOMIC_ACK)]
    victim.drops("rx_drop_malformed", *(seal(victim.peer.layers(packet)) for packet in acks))


def test_transport_version(victim):
    victim.drops("rx_drop_version", victim.spoilt(version=1), victim.spoilt(version=8))


def test_partition_key(victim):
    before = victim.peer.host.raw.query_port(1).bad_pkey_cntr
    victim.drops("rx_drop_pkey", *(victim.spoilt(pkey=key) for key in (0, 0x8000, 0xFFFE)))
    assert victim.peer.host.raw.query_port(1).bad_pkey_cntr == before + 3


def test_unknown_qp(victim):
    gone = Qp(victim.peer.host)
    gone.close()
    numbers = (0, gone.number, victim.qp.number ^ 0x800000, 0xFFFFFE)
    victim.drops("rx_drop_unknown_qp", *(victim.spoilt(dqpn=number) for number in numbers))


def test_opcode_of_another_transport(victim):
    # UC, reserved in UC, RD, UD, reserved in UD, XRC and a manufacturer's own.
    opcodes = (0x2B, 0x2C, 0x4B, 0x64, 0x60, 0xAB, 0xFF)
    victim.drops("rx_drop_transport", *(victim.spoilt(opcode=opcode) for opcode in opcodes))


@pytest.mark.parametrize(("type", "other"), [(Type.UC, Opcode.DATAGRAM), (Type.UD, UC + 4)])
def test_unreliable_qp_takes_only_its_own_opcodes(peer, memory, type, other):
    peer.connect(type).recv(memory(64))
    peer.send(sending(P), ack(P), Packet(other, P))
    peer.counted(rx_drop_transport=3, completions=0)


@both_ips
def test_source_that_is_not_the_connections(victim):
    stranger = victim.peer.envelope.source + "0"
    forged_ack = victim.peer.layers(ack(P), source=stranger)
    victim.drops("rx_drop_address", seal(victim.layers(source=stranger)), seal(forged_ack))


def test_peers_address_of_the_other_family(victim, cable):
    other = victim.layers(source=cable.far.ipv6, destination=cable.near.ipv6)
    victim.drops("rx_drop_address", seal(other))


def test_destination_that_is_not_the_connections(victim, cable):
    second = cable.near.ipv4 + "0"
    words = [f"{second}/24", "dev", cable.near.name]
    run("ip", "address", "add", *words)
    try:
        cable.device.gid_index(address=second)
        victim.drops("rx_drop_address", seal(victim.layers(destination=second)))
    finally:
        run("ip", "address", "del", *words)


def test_datagram_for_an_address_that_is_not_the_devices(peer, memory, lab):
    peer.connect(Type.UD).recv(memory(64))
    packet = Packet(Opcode.DATAGRAM, 0, qkey=QKEY)
    peer.inject(seal(peer.layers(packet, destination=lab.netdev().ipv4)))
    peer.counted(rx_drop_address=1, completions=0)


@pytest.mark.parametrize("type", Type, ids=lambda type: type.name)
def test_qp_that_is_not_receiving(peer, memory, type):
    packet = {
        Type.RC: sending(P),
        Type.UC: sending(P, transport=UC),
        Type.UD: Packet(Opcode.DATAGRAM, P, qkey=QKEY),
    }[type]
    qp = peer.connect(type, until=State.RESET)

    def dropped():
        peer.send(packet)
        peer.counted(rx_drop_qp_state=1, rdma_recvs=0)

    dropped()
    peer.connect(qp=qp, until=State.INIT).recv(memory(64))
    dropped()
    peer.connect(qp=qp).modify(State.ERR)
    dropped()
    qp.modify(State.RESET)
    dropped()
