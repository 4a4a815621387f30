# SPDX-License-Identifier: GPL-2.0
"""Requests that draw a fatal NAK, and responses that fail a request."""

import pytest
from support.names import FULL, REMOTE, Access, Event, State, Status
from support.requests import fetch_add, pattern, read, send, write
from wire.packets import NAK_ACCESS, NAK_INVALID, NAK_OPERATION, RNR, Opcode, Packet
from wire.peer import MTU, P, ack, adding, answer, read_data, reading, sending, served, writing

FULL_PACKET = b"\xaa" * MTU


def cases(table):
    return pytest.mark.parametrize("script", table.values(), ids=table.keys())


def at(span, **fields):
    return {"addr": span.addr, "rkey": span.rkey, "length": span.length} | fields


def write_first(span):
    """Begins a WRITE of all of `span`, with what it already holds."""
    return Packet(Opcode.WRITE_FIRST, P, bytes(MTU), **at(span))


def refuse(peer, packets, nak, event=None, status=None, **counters):
    """Send packets of which the last is fatal, and check all that follows from it."""
    qp = peer.qp
    qp.recv()
    peer.send(packets)
    peer.expect(answer(packets[-1].psn, 0, nak))
    statuses = [status, Status.WR_FLUSH_ERR] if status else [Status.WR_FLUSH_ERR]
    assert qp.rcq.statuses(len(statuses)) == statuses
    assert qp.events(1 if event else 0) == ([event] if event else [])
    assert qp.state == State.ERR
    peer.send(sending(packets[-1].psn))
    peer.counted(rx_drop_qp_state=1, **counters)


@pytest.fixture
def target(memory):
    """Three packets' worth of zeros, which the test must leave as they are."""
    span = memory(3 * MTU, FULL | Access.FLUSH_GLOBAL)
    yield span
    assert span.data == bytes(3 * MTU)


@cases(
    {
        "reserved-15": lambda t: [Packet(0x15, P)],
        "reserved-1f": lambda t: [Packet(0x1F, P, b"data")],
        "send-middle": lambda t: [Packet(Opcode.SEND_MIDDLE, P, FULL_PACKET)],
        "write-last": lambda t: [Packet(Opcode.WRITE_LAST, P, b"data")],
        "first-in-write": lambda t: [write_first(t), writing(P + 1, FULL_PACKET * 2, t)[0]],
        "send-in-write": lambda t: [write_first(t), Packet(Opcode.SEND_LAST, P + 1, b"data")],
        "read-in-write": lambda t: [write_first(t), reading(P + 1, t)],
        "flush-of-no-kind": lambda t: [Packet(Opcode.FLUSH, P, feth=0, **at(t))],
    }
)
def test_bad_opcode_or_sequence(peer, target, script):
    peer.connect()
    refuse(peer, script(target), NAK_INVALID, Event.QP_REQ_ERR)


@cases(
    {
        "only": lambda t: sending(P + 1),
        "write": lambda t: [Packet(Opcode.WRITE_LAST, P + 1, b"data")],
        "empty-last": lambda t: [Packet(Opcode.SEND_LAST, P + 1)],
        "short-middle": lambda t: [Packet(Opcode.SEND_MIDDLE, P + 1, b"data")],
    }
)
def test_bad_packet_within_a_send_fails_its_receive(peer, target, script):
    peer.connect().recv(target)
    packets = [Packet(Opcode.SEND_FIRST, P, bytes(MTU)), *script(target)]
    refuse(peer, packets, NAK_INVALID, status=Status.REM_INV_REQ_ERR)


REQUESTS = {
    Access.REMOTE_WRITE: lambda span: writing(P, b"8 bytes!", span),
    Access.REMOTE_READ: lambda span: [reading(P, span[:8])],
    Access.REMOTE_ATOMIC: lambda span: [adding(P, span)],
}
each_right = pytest.mark.parametrize("right", REQUESTS, ids=lambda right: right.name)


@each_right
def test_qp_access_flags_are_checked_before_the_key(peer, far, right):
    peer.connect(qp_access_flags=REMOTE & ~right)
    refuse(peer, REQUESTS[right](far), NAK_INVALID, Event.QP_REQ_ERR)


@cases(
    {
        "short-first": lambda t: [Packet(Opcode.WRITE_FIRST, P, b"data", **at(t))],
        "long-only": lambda t: [Packet(Opcode.WRITE_ONLY, P, FULL_PACKET * 3, **at(t))],
        "more-than-reth": lambda t: writing(P, b"8 bytes!", t, length=4),
        "less-than-reth": lambda t: writing(P, b"8 bytes!", t, length=9),
        "first-is-all": lambda t: [Packet(Opcode.WRITE_FIRST, P, FULL_PACKET, **at(t[:MTU]))],
        "early-last": lambda t: [write_first(t), Packet(Opcode.WRITE_LAST, P + 1, FULL_PACKET)],
        "write-over-2g": lambda t: [write_first(t[: 2**31 + 1])],
        "read-over-2g": lambda t: [reading(P, t[: 2**31 + 1])],
        "read-with-data": lambda t: [Packet(Opcode.READ, P, b"data", **at(t))],
        "atomic-write-of-4": lambda t: [Packet(Opcode.ATOMIC_WRITE, P, b"8 bytes!", **at(t[:4]))],
        "misaligned": lambda t: [adding(P, t[4:])],
        "misaligned-and-bad-key": lambda t: [adding(P, t[4:].but(rkey=0))],
        "misaligned-write": lambda t: [Packet(Opcode.ATOMIC_WRITE, P, b"8 bytes!", **at(t[1:9]))],
    }
)
def test_wrong_length_or_alignment(peer, target, script):
    peer.connect()
    refuse(peer, script(target), NAK_INVALID, Event.QP_ACCESS_ERR)


def test_read_with_no_slot_at_all(peer, target):
    peer.connect(max_dest_rd_atomic=0)
    refuse(peer, [reading(P, target)], NAK_INVALID, Event.QP_ACCESS_ERR)


def test_one_request_more_than_max_dest_rd_atomic(peer, memory, target):
    qp, source = peer.connect(max_dest_rd_atomic=1), memory(pattern(600 * MTU))
    with peer.burst():
        peer.send(reading(P, source), adding(P + 600, target))
    peer.expect(served(P, source.data, 1), answer(P + 600, 1, NAK_INVALID))
    assert (qp.events(1), qp.state) == ([Event.QP_ACCESS_ERR], State.ERR)
    peer.counted(rx_read_requests=1)


def test_receive_is_looked_for_before_lengths_and_keys(peer, far):
    peer.connect(min_rnr_timer=1)
    for packet in [Packet(Opcode.SEND_FIRST, P, b"short"), writing(P, b"x", far, suffix="_IMM")]:
        peer.send(packet)
        peer.expect(answer(P, 0, RNR | 1))
    peer.counted(out_of_buffer=2)


@pytest.mark.parametrize("size", [9, MTU + 9])
def test_send_longer_than_the_buffer(peer, memory, size):
    inbox = memory(size)
    peer.connect().recv(inbox[: size - 1])
    packets = sending(P, b"\xaa" * size)
    refuse(peer, packets, NAK_INVALID, status=Status.LOC_LEN_ERR, resp_local_length_error=1)
    assert inbox.data[-1] == 0


@each_right
@pytest.mark.parametrize("fault", ["variant", "range", "wrap", "rights", "domain"])
def test_bad_remote_key(peer, target, right, fault):
    peer.connect()
    register = peer.host.register
    span = {
        "variant": lambda: target.but(rkey=target.rkey ^ 1),
        "range": lambda: register(target.addr, 7),
        "wrap": lambda: target.but(addr=2**64 - 8),
        "rights": lambda: register(target.addr, 8, FULL & ~right),
        "domain": lambda: register(target.addr, 8, pd=peer.host.new_pd()),
    }[fault]()
    packets = REQUESTS[right](span)
    refuse(peer, packets, NAK_ACCESS, Event.QP_ACCESS_ERR, resp_remote_access_errors=1)


def test_write_that_would_end_out_of_range_writes_nothing(peer, target):
    peer.connect()
    packets = writing(P, FULL_PACKET * 3, target[1:])[:1]
    refuse(peer, packets, NAK_ACCESS, Event.QP_ACCESS_ERR, resp_remote_access_errors=1)


def test_key_that_goes_in_the_middle_of_a_write(peer, target):
    peer.connect()
    brief, first = peer.host.register(target.addr, target.length), write_first(target)
    first.fields["rkey"], first.ack = brief.rkey, True
    peer.send(first)
    peer.expect(answer(P, 0))
    brief.mr.close()
    packets = [Packet(Opcode.WRITE_MIDDLE, P + 1, FULL_PACKET)]
    refuse(peer, packets, NAK_ACCESS, Event.QP_ACCESS_ERR, resp_remote_access_errors=1)


def test_bad_key_on_write_with_immediate_fails_the_receive(peer, far):
    peer.connect().recv()
    packets = writing(P, b"data", far, suffix="_IMM")
    refuse(peer, packets, NAK_ACCESS, status=Status.LOC_ACCESS_ERR, resp_remote_access_errors=1)


def test_bad_local_key_in_the_receive(peer, target):
    peer.connect().recv(target.but(lkey=target.lkey ^ 1))
    refuse(peer, sending(P, b"data"), NAK_OPERATION, status=Status.LOC_PROT_ERR)


def test_send_that_cannot_invalidate_gets_no_answer(peer, target):
    qp = peer.connect()
    qp.recv()
    peer.send(sending(P, suffix="_INV", rkey=target.rkey))
    assert qp.rcq.next().status == Status.MW_BIND_ERR
    qp.wait_state(State.ERR)
    peer.counted()


@pytest.mark.parametrize(
    ("nak", "status", "counters"),
    [
        (NAK_INVALID, Status.REM_INV_REQ_ERR, {"req_remote_invalid_request": 1}),
        (NAK_ACCESS, Status.REM_ACCESS_ERR, {"req_remote_access_errors": 1}),
        (NAK_OPERATION, Status.REM_OP_ERR, {}),
    ],
    ids=["61", "62", "63"],
)
def test_fatal_nak_fails_the_request_that_it_names(peer, target, far, nak, status, counters):
    qp = peer.connect()
    qp.post(send(), write(target, far).unsignalled(), send().unsignalled())
    peer.take(5)
    peer.send(ack(P + 2, nak))
    assert qp.scq.statuses(3) == [Status.SUCCESS, status, Status.WR_FLUSH_ERR]
    assert qp.state == State.ERR
    peer.counted(req_cqe_error=2, req_cqe_flush_error=1, **counters)


@cases(
    {
        "data-for-send": lambda t, far: (send(), *read_data(P, b"data")),
        "data-for-atomic": lambda t, far: (fetch_add(t[:8], far), *read_data(P, b"8 bytes!")),
        "value-for-read": lambda t, far: (read(t[:8], far), Packet(Opcode.ATOMIC_ACK, P)),
        "too-much": lambda t, far: (read(t[:4], far), *read_data(P, b"8 bytes!")),
        "too-little": lambda t, far: (read(t[:9], far), *read_data(P, b"8 bytes!")),
        "early-end": lambda t, far: (read(t, far), *read_data(P, FULL_PACKET)),
        "no-end": lambda t, far: (read(t[:MTU], far), Packet(Opcode.DATA_FIRST, P, FULL_PACKET)),
    }
)
def test_response_that_does_not_fit_the_request(peer, target, far, script):
    qp, (request, response) = peer.connect(), script(target, far)
    qp.post(request)
    peer.take(1)
    peer.send(response)
    assert (qp.scq.next().status, qp.state) == (Status.BAD_RESP_ERR, State.ERR)
    peer.counted()


@pytest.mark.parametrize(
    ("response", "status"),
    [(read_data(P, b"data"), Status.LOC_PROT_ERR), (ack(P, NAK_ACCESS), Status.REM_ACCESS_ERR)],
    ids=["data", "nak"],
)
def test_local_key_of_a_read_is_checked_when_the_data_arrives(peer, target, far, response, status):
    qp = peer.connect()
    qp.post(read(target[:4].but(lkey=target.lkey ^ 1), far))
    peer.expect(reading(P, far[:4]))
    peer.send(response)
    assert qp.scq.next().status == status
