# SPDX-License-Identifier: GPL-2.0
"""RoCEv2 packets, built and checked without any of the driver's code.

scapy builds them. Parsing uses `struct`, because an emulated guest reads thousands.
"""

import enum
import socket
import struct
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6

PORT = 4791
PSN_MASK = 0xFFFFFF
MULTICAST_QP = 0xFFFFFF

# What to add to an RC opcode for the other transports.
UC, UD = 0x20, 0x60
CNP = 0x81

# The ECN field of the TOS, and the TOS of a CNP.
ECT, CE, CNP_TOS = 2, 3, 48 << 2

# Syndromes. A ConnectX gives zero credits in an ACK; roxe gives none.
ACK_ZERO_CREDITS, ACK_NO_CREDITS, RNR = 0x00, 0x1F, 0x20
NAK_SEQUENCE, NAK_INVALID, NAK_ACCESS, NAK_OPERATION = range(0x60, 0x64)


class Opcode(enum.IntEnum):
    SEND_FIRST = 0x00
    SEND_MIDDLE = 0x01
    SEND_LAST = 0x02
    SEND_LAST_IMM = 0x03
    SEND_ONLY = 0x04
    SEND_ONLY_IMM = 0x05
    WRITE_FIRST = 0x06
    WRITE_MIDDLE = 0x07
    WRITE_LAST = 0x08
    WRITE_LAST_IMM = 0x09
    WRITE_ONLY = 0x0A
    WRITE_ONLY_IMM = 0x0B
    READ = 0x0C
    DATA_FIRST = 0x0D
    DATA_MIDDLE = 0x0E
    DATA_LAST = 0x0F
    DATA_ONLY = 0x10
    ACK = 0x11
    ATOMIC_ACK = 0x12
    COMPARE_SWAP = 0x13
    FETCH_ADD = 0x14
    SEND_LAST_INV = 0x16
    SEND_ONLY_INV = 0x17
    FLUSH = 0x1C
    ATOMIC_WRITE = 0x1D
    DATAGRAM = 0x64
    DATAGRAM_IMM = 0x65


# The extension headers, as the bytes that each field takes.
RETH = {"addr": 8, "rkey": 4, "length": 4}
AETH = {"syndrome": 1, "msn": 3}
ATOMIC_ETH = {"addr": 8, "rkey": 4, "swap": 8, "compare": 8}
DETH = {"qkey": 4, "source_qp": 4}
IMMEDIATE = {"imm": 4}
IETH = {"rkey": 4}

EXTENSIONS = {
    Opcode.SEND_LAST_IMM: IMMEDIATE,
    Opcode.SEND_ONLY_IMM: IMMEDIATE,
    Opcode.WRITE_FIRST: RETH,
    Opcode.WRITE_LAST_IMM: IMMEDIATE,
    Opcode.WRITE_ONLY: RETH,
    Opcode.WRITE_ONLY_IMM: RETH | IMMEDIATE,
    Opcode.READ: RETH,
    Opcode.DATA_FIRST: AETH,
    Opcode.DATA_LAST: AETH,
    Opcode.DATA_ONLY: AETH,
    Opcode.ACK: AETH,
    Opcode.ATOMIC_ACK: AETH | {"original": 8},
    Opcode.COMPARE_SWAP: ATOMIC_ETH,
    Opcode.FETCH_ADD: ATOMIC_ETH,
    Opcode.SEND_LAST_INV: IETH,
    Opcode.SEND_ONLY_INV: IETH,
    Opcode.FLUSH: {"feth": 4} | RETH,
    Opcode.ATOMIC_WRITE: RETH,
    Opcode.DATAGRAM: DETH,
    Opcode.DATAGRAM_IMM: DETH | IMMEDIATE,
}


def extensions(opcode):
    return EXTENSIONS.get(opcode - UC if UC <= opcode < 2 * UC else opcode, {})


class Envelope(NamedTuple):
    """The IP and UDP fields."""

    source: str
    destination: str
    tos: int = 0
    hop_limit: int = 64
    flow_label: int = 0
    source_port: int = 0xC123

    @property
    def ipv6(self):
        return ":" in self.destination

    def layers(self):
        """Return scapy's IP and UDP layers, as an adapter fills them."""
        ends = {"src": self.source, "dst": self.destination}
        if self.ipv6:
            ip = IPv6(**ends, tc=self.tos, hlim=self.hop_limit, fl=self.flow_label)
        else:
            ip = IP(**ends, tos=self.tos, ttl=self.hop_limit, flags="DF", id=0x9D4E)
        return ip / UDP(sport=self.source_port, dport=PORT, chksum=0)


class Packet:
    """One packet. `fields` holds the extension headers; one that is not given is zero."""

    def __init__(self, opcode, psn, payload=b"", *, ack=False, solicited=False, **fields):
        layout = extensions(opcode)
        assert fields.keys() <= layout.keys(), f"opcode {opcode:#x} has only {list(layout)}"
        self.opcode, self.psn, self.payload = opcode, psn & PSN_MASK, bytes(payload)
        self.ack, self.solicited = ack, solicited
        self.fields = dict.fromkeys(layout, 0) | fields

    def __eq__(self, other):
        """AckReq is the sender's choice on most packets, so tests look at it separately."""
        return vars(self) | {"ack": None} == vars(other) | {"ack": None}

    def __repr__(self):
        name = Opcode(self.opcode).name if self.opcode in Opcode else hex(self.opcode)
        words = [name, f"psn={self.psn:#x}", *(f"{k}={v:#x}" for k, v in self.fields.items())]
        words += ["AckReq"] * self.ack + ["SE"] * self.solicited
        return f"<{' '.join(words)} {len(self.payload)} bytes {self.payload[:4].hex()}>"

    def layers(self, envelope, qpn):
        """Return the packet as scapy's layers, with the ICRC still to be filled by `seal`."""
        pad = -len(self.payload) % 4
        bth = BTH(
            opcode=self.opcode,
            solicited=self.solicited,
            migreq=1,
            padcount=pad,
            dqpn=qpn,
            ackreq=self.ack,
            psn=self.psn,
            icrc=0,
        )
        headers = b"".join(self.fields[k].to_bytes(n) for k, n in extensions(self.opcode).items())
        return envelope.layers() / bth / (headers + self.payload + bytes(pad))


def icrc(data):
    """Return the ICRC for a packet, from its IP header up to and with the place of the ICRC."""
    masked = bytearray(data[:-4])
    if data[0] >> 4 == 6:
        udp = 40
        masked[:4], masked[7] = b"\x6f\xff\xff\xff", 0xFF
    else:
        udp = (data[0] & 15) * 4
        masked[1], masked[8], masked[10:12] = 0xFF, 0xFF, b"\xff\xff"
    masked[udp + 6 : udp + 8] = b"\xff\xff"
    if len(masked) > udp + 12:
        masked[udp + 12] = 0xFF
    return zlib.crc32(b"\xff" * 8 + masked).to_bytes(4, "little")


def seal(layers):
    """Return the bytes of a packet, with the right ICRC in the last four."""
    data = bytes(layers)
    return data[:-4] + icrc(data)


def is_roce(data):
    """Return whether an IP packet is for RoCEv2's port."""
    protocol, udp = (data[6], 40) if data[0] >> 4 == 6 else (data[9], (data[0] & 15) * 4)
    return protocol == 17 and data[udp + 2 : udp + 4] == PORT.to_bytes(2)


def parse_ip(data):
    """Check an IP header, and return its fields, its length and that of the whole packet."""
    if data[0] >> 4 == 6:
        word, length, protocol, hops, *ends = struct.unpack_from("!IHBB16s16s", data)
        tos, label, header, length = word >> 20 & 0xFF, word & 0xFFFFF, 40, length + 40
    else:
        first, tos, length, fragment, hops, protocol, *ends = struct.unpack_from(
            "!BBH2xHBB2x4s4s", data
        )
        assert first == 0x45, "the IPv4 header has options"
        assert fragment == 0x4000, "DF is clear, or this is a fragment"
        assert sum(struct.unpack_from("!10H", data)) % 0xFFFF == 0, "bad IPv4 checksum"
        label, header = 0, 20
    assert protocol == 17
    family = socket.AF_INET6 if header == 40 else socket.AF_INET
    source, destination = (socket.inet_ntop(family, end) for end in ends)
    return Envelope(source, destination, tos, hops, label), header, length


@dataclass
class Arrival:
    """A packet that roxe sent."""

    packet: Packet
    qpn: int
    envelope: Envelope
    data: bytes = field(repr=False)
    #: When the kernel saw it, in nanoseconds of `time.time_ns`.
    time: int = 0


def parse(data, time=0):
    """Parse an IP packet, and check all that holds for every packet that roxe sends."""
    envelope, udp, length = parse_ip(data)
    assert length == len(data) and length % 4 == 0
    source_port, port, udp_length, checksum = struct.unpack_from("!4H", data, udp)
    assert (port, udp_length, checksum) == (PORT, length - udp, 0)
    assert source_port >= 0xC000
    assert data[-4:] == icrc(data), "bad ICRC"

    opcode, flags, pkey, qpn, psn = struct.unpack_from("!BBHII", data, udp + 8)
    assert (flags & 15, pkey) == (0, 0xFFFF), "bad version or P_Key"
    becn = 0x40 if opcode == CNP else 0
    assert (qpn >> 24, psn >> 24 & 0x7F) == (becn, 0), "wrong congestion or reserved bits"
    qpn &= 0xFFFFFF
    at, fields = udp + 20, {}
    for name, size in extensions(opcode).items():
        fields[name] = int.from_bytes(data[at : at + size])
        at += size
    end = length - 4 - (flags >> 4 & 3)
    assert at <= end and not any(data[end:-4]), "the pad is missing or not zero"
    packet = Packet(
        opcode, psn, data[at:end], ack=bool(psn >> 31), solicited=bool(flags >> 7), **fields
    )
    return Arrival(packet, qpn, envelope._replace(source_port=source_port), data, time)


def source_port(flow_label, qpn=0, other_qpn=0):
    """Return the UDP source port of a flow, as `rdma_get_udp_sport()` has it."""
    if not flow_label:
        product = qpn * other_qpn
        product ^= product >> 20
        flow_label = (product ^ product >> 40) & 0xFFFFF
    return 0xC000 | (flow_label & 0x3FFF) ^ flow_label >> 14


def message(kind, psn, data, mtu, *, transport=0, suffix="", solicited=False, **fields):
    """Return the packets of a SEND, a WRITE or a READ's DATA. The last request asks for an ACK.

    `suffix` is "_IMM" or "_INV". Each packet takes those of `fields` that its opcode has.
    """
    pieces = [data[at : at + mtu] for at in range(0, len(data) or 1, mtu)]
    fields = {"length": len(data)} | fields
    packets = []
    for number, piece in enumerate(pieces):
        first, last = number == 0, number == len(pieces) - 1
        place = ("MIDDLE", "FIRST", f"LAST{suffix}", f"ONLY{suffix}")[first + 2 * last]
        opcode = Opcode[f"{kind}_{place}"] + transport
        own = {name: fields[name] for name in extensions(opcode) if name in fields}
        ack = last and kind != "DATA" and not transport
        packets.append(
            Packet(opcode, psn + number, piece, ack=ack, solicited=solicited and last, **own)
        )
    return packets
