# SPDX-License-Identifier: GPL-2.0
"""A scripted RoCEv2 peer at the far end of a veth pair.

It does only what a test tells it to, in the manner of a ConnectX: MigReq is set, ACKs give zero
credits, and the IPv4 ID is not zero.
"""

import contextlib
import itertools
import os
import select
import socket
import struct
import time

from support.command import run
from support.lab import Lab, inside
from support.names import Type
from support.verbs import DEFAULTS, Qp
from support.wait import SLOWDOWN, wait_until
from wire.packets import (
    ACK_NO_CREDITS,
    ACK_ZERO_CREDITS,
    CE,
    CNP,
    CNP_TOS,
    PORT,
    Envelope,
    Opcode,
    Packet,
    is_roce,
    message,
    parse,
    seal,
    source_port,
)
from wire.traffic import UNUSED_TYPE, keep_order, on_first_cpu, qdisc

#: The first PSN in both directions, so that every test crosses the wrap.
P = DEFAULTS["sq_psn"]
MTU = 256

ETH_P_IP, ETH_P_IPV6 = 0x0800, 0x86DD
SO_RCVBUFFORCE, SO_TIMESTAMPNS, UDP_SEGMENT = 33, 35, 103

#: With the drop counters, these may move only when a test says so.
WATCHED = """
    rx_write_requests rx_read_requests rx_atomic_requests out_of_buffer out_of_sequence
    duplicate_request rnr_nak_retry_err packet_seq_err implied_nak_err local_ack_timeout_err
    req_transport_retries_exceeded req_rnr_retries_exceeded req_remote_invalid_request
    req_remote_access_errors resp_remote_access_errors resp_local_length_error
    rx_icrc_encapsulated
""".split()

_numbers = itertools.count(0xA14410)


def ack(psn, syndrome=ACK_ZERO_CREDITS):
    """Return an ACK or a NAK for the peer to send."""
    return Packet(Opcode.ACK, psn, syndrome=syndrome)


def answer(psn, msn, syndrome=ACK_NO_CREDITS):
    """Return an ACK or a NAK as roxe must send it."""
    return Packet(Opcode.ACK, psn, syndrome=syndrome, msn=msn)


def notice():
    return Packet(CNP, 0, bytes(16))


def sending(psn, data=b"", **options):
    return message("SEND", psn, data, MTU, **options)


def writing(psn, data, span, **options):
    return message("WRITE", psn, data, MTU, **{"addr": span.addr, "rkey": span.rkey} | options)


def reading(psn, span):
    return Packet(Opcode.READ, psn, ack=True, addr=span.addr, rkey=span.rkey, length=span.length)


def adding(psn, span, amount=1):
    return Packet(Opcode.FETCH_ADD, psn, ack=True, addr=span.addr, rkey=span.rkey, swap=amount)


def read_data(psn, data):
    """Return a READ's responses for the peer to send."""
    return message("DATA", psn, data, MTU)


def served(psn, data, msn):
    """Return a READ's responses as roxe must send them."""
    return message("DATA", psn, data, MTU, syndrome=ACK_NO_CREDITS, msn=msn)


def found(psn, value, msn):
    """Return an atomic's response as roxe must send it."""
    return Packet(Opcode.ATOMIC_ACK, psn, syndrome=ACK_NO_CREDITS, msn=msn, original=value)


def flatten(packets):
    return [p for item in packets for p in (item if isinstance(item, list) else [item])]


@contextlib.contextmanager
def batch_sender(envelope, netns):
    """Give a function that sends IPv6 packets of one length as one skb, through a UDP socket.

    Over IPv6 there is no ID for their ICRCs to predict.
    """

    def send(packets):
        sender.setsockopt(socket.IPPROTO_UDP, UDP_SEGMENT, len(packets[0]) - 48)
        sender.sendto(b"".join(packet[48:] for packet in packets), (envelope.destination, PORT))

    with inside(netns):
        sender = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    with sender:
        sender.bind((envelope.source, envelope.source_port))
        yield send


class Tap:
    """Sees the frames that arrive at a netdev, and sends frames from it."""

    def __init__(self, netdev):
        with inside(netdev.netns):
            self.socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
            self.socket.bind((netdev.name, socket.ETH_P_ALL))
        self.socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
        self.socket.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self.mac = self.socket.getsockname()[4]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def frames(self, patience=0):
        """Yield each IP frame and its time, until `patience` seconds are over and none is left."""
        deadline = time.monotonic() + patience
        while select.select([self.socket], [], [], max(0, deadline - time.monotonic()))[0]:
            frame, ((_, _, stamp),), _, (_, protocol, kind, *_) = self.socket.recvmsg(9100, 64)
            if kind != socket.PACKET_OUTGOING and protocol in (ETH_P_IP, ETH_P_IPV6):
                seconds, nanoseconds = struct.unpack("qq", stamp)
                yield frame, seconds * 10**9 + nanoseconds

    def arrivals(self, patience=0):
        """Like `frames`, but yield RoCE packets, checked."""
        for frame, when in self.frames(patience):
            if is_roce(frame[14:]):
                yield parse(frame[14:], when)


class Cable:
    """A device whose veth leads to a namespace without one. The kernel there answers ARP and ND."""

    def __init__(self, driver):
        with contextlib.ExitStack() as undo:
            lab = undo.enter_context(Lab(driver))
            self.near, self.far = lab.veth(far=lab.netns(), mtu=4200)
            keep_order(self.near)
            keep_order(self.far)
            self.device = lab.link(self.near)
            self.tap = undo.enter_context(Tap(self.far))
            with Tap(self.near) as tap:
                self.mac = tap.mac
            with inside(self.far.netns):
                # With the port bound, the far kernel sends no ICMP errors.
                undo.enter_context(socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)).bind(
                    ("", PORT)
                )
            self._counters = {
                file.name: undo.enter_context(file.open("rb", buffering=0)).fileno()
                for file in (self.device.port / "hw_counters").iterdir()
            }
            self.close = undo.pop_all().close

    def counters(self):
        """Return all counters. The files stay open, since this is done hundreds of times."""
        return {name: int(os.pread(fd, 32, 0)) for name, fd in self._counters.items()}


class Peer:
    """One test's script: the QP under test is `qp`, and the peer's own is `number`."""

    def __init__(self, cable, host):
        self.cable, self.host = cable, host
        self.number = next(_numbers)
        self.envelope = Envelope(cable.far.address(host.ip), cable.near.address(host.ip))
        self.qp = None
        #: What the peer has received since the counters were last checked.
        self._arrived = []
        for _ in cable.tap.frames():
            pass
        self._start = cable.counters()

    def connect(self, type=Type.RC, route=None, qp=None, **values):
        """Connect a new QP to the peer. Unless a test sets one, it has no ACK timeout."""
        self.qp, self.route = qp or Qp(self.host, type), {"hop_limit": 64} | (route or {})
        av = self.host.av(self.envelope.source, **self.route)
        values = {"path_mtu": 1, "timeout": 0} | values
        return self.qp.connect(ah_attr=av, dest_qp_num=self.number, **values)

    def layers(self, packet, **envelope):
        return packet.layers(self.envelope._replace(**envelope), self.qp.number)

    def inject(self, *packets, mac=None):
        """Send IP packets as they are, and return a time just before the first left."""
        link = (mac or self.cable.mac) + self.cable.tap.mac
        frames = [
            link + (ETH_P_IPV6 if p[0] >> 4 == 6 else ETH_P_IP).to_bytes(2) + p for p in packets
        ]
        before = time.time_ns()
        for frame in frames:
            self.cable.tap.socket.send(frame.ljust(60, b"\0"))
        return before

    def send(self, *packets):
        """Send packets, or lists of them, to the QP."""
        return self.inject(*(seal(self.layers(packet)) for packet in flatten(packets)))

    def send_marked(self, *packets):
        """The same, through a queue that marks them."""
        return self.inject(*(seal(self.layers(packet, tos=CE)) for packet in flatten(packets)))

    @contextlib.contextmanager
    def burst(self):
        """Hold back what the block sends, and then let it all arrive before a worker can run."""
        far, tap = self.cable.far, self.cable.tap
        filler = (self.cable.mac + tap.mac + UNUSED_TYPE.to_bytes(2)).ljust(1000)
        with on_first_cpu(), qdisc(far, "tbf rate 8kbit burst 1500 limit 10m"):
            for _ in range(30):
                tap.socket.send(filler)
            yield
            fast = f"qdisc change dev {far.name} root tbf rate 10gbit burst 10m limit 10m"
            run("tc", *fast.split(), netns=far.netns)
            tap.socket.send(filler)
            show = ["tc", "-s", "qdisc", "show", "dev", far.name]
            wait_until(lambda: "backlog 0b" in run(*show, netns=far.netns), "the burst to leave")

    def take(self, count):
        """Return the next `count` packets from roxe, having checked the path's fields in each."""
        arrivals = list(itertools.islice(self.cable.tap.arrivals(10 * SLOWDOWN), count))
        self._arrived += arrivals
        assert len(arrivals) == count, f"only {[a.packet for a in arrivals]}; {self.moved()}"
        label = self.route.get("flow_label", 0)
        path = Envelope(
            source=self.envelope.destination,
            destination=self.envelope.source,
            tos=self.route.get("traffic_class", 0),
            hop_limit=self.route["hop_limit"],
            flow_label=label if self.envelope.ipv6 else 0,
            source_port=source_port(label, self.qp.number, self.number),
        )
        for arrival in arrivals:
            tos = CNP_TOS if arrival.packet.opcode == CNP else path.tos
            assert (arrival.qpn, arrival.envelope) == (self.number, path._replace(tos=tos))
        return arrivals

    def expect(self, *packets):
        """Require exactly these packets next. AckReq must be set where they have it."""
        packets = flatten(packets)
        arrivals = self.take(len(packets))
        assert [arrival.packet for arrival in arrivals] == packets
        for arrival, packet in zip(arrivals, packets, strict=True):
            assert arrival.packet.ack or not packet.ack, f"no AckReq on {packet}"
        return arrivals

    def drain(self, quiet=0.1):
        """Return all that roxe sends until it has been quiet for that many seconds."""
        arrivals = []
        while more := list(self.cable.tap.arrivals(quiet)):
            arrivals += more
        self._arrived += arrivals
        return arrivals

    def silence(self, seconds=0.05):
        assert [arrival.packet for arrival in self.drain(seconds)] == []

    def moved(self):
        deltas = {name: n - self._start[name] for name, n in self.cable.counters().items()}
        return {name: delta for name, delta in deltas.items() if delta}

    def counted(self, **expected):
        """Require that these counters, and no watched one, have moved since the last call.

        roxe must also have sent nothing but what the script took, and have counted that.
        """
        expected |= {
            "sent_pkts": len(self._arrived),
            "sent_bytes": sum(len(arrival.data) for arrival in self._arrived),
        }

        def reached():
            moved = self.moved()
            return all(moved.get(name, 0) >= amount for name, amount in expected.items())

        with contextlib.suppress(AssertionError):
            wait_until(reached, "the counters", 5)
        self.silence(0.01)
        moved = self.moved()
        seen = {n: d for n, d in moved.items() if n in expected or n in WATCHED or "_drop_" in n}
        assert seen == {name: amount for name, amount in expected.items() if amount}
        assert expected.keys() <= self._start.keys()
        self._start = {name: n + moved.get(name, 0) for name, n in self._start.items()}
        self._arrived = []
