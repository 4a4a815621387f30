# SPDX-License-Identifier: GPL-2.0
"""What an RC requester does with ACKs, sequence NAKs and gaps in its responses."""

import pytest
from pyverbs.base import inc_rkey
from support.names import FULL, Access, Flag, State, Status, e
from support.requests import bind, fetch_add, invalidate, pattern, read, send, write
from wire.packets import ACK_NO_CREDITS, NAK_ACCESS, NAK_SEQUENCE, RNR, Opcode, Packet
from wire.peer import MTU, P, ack, adding, answer, read_data, reading, sending, writing

OK = Status.SUCCESS


def completed(qp, count):
    """Return the wr_ids of the next `count` completions, all good, and require no more."""
    completions = qp.scq.wait(count)
    assert [c.status for c in completions] == [OK] * count
    assert qp.scq.poll() == []
    return [c.wr_id for c in completions]


def test_ack_covers_all_up_to_its_psn_whatever_its_credits(peer, memory, far):
    qp, source = peer.connect(), memory(pattern(2 * MTU))
    qp.post(send(), write(source, far), send(), send())
    peer.expect(sending(P), writing(P + 1, source.data, far), sending(P + 3), sending(P + 4))
    peer.send(ack(P + 1))
    assert completed(qp, 1) == [1]
    peer.send(ack(P + 3, 0x05))
    assert completed(qp, 2) == [2, 3]
    peer.send(ack(P + 4, ACK_NO_CREDITS))
    assert completed(qp, 1) == [4]
    peer.counted(ack_deferred=3, rdma_sends=3)


def test_stale_unsent_and_reserved_responses_are_ignored(peer):
    qp = peer.connect(retry_cnt=0, rnr_retry=0)
    qp.post(send(), send())
    peer.take(2)
    peer.send(ack(P))
    assert completed(qp, 1) == [1]

    syndromes = (0, RNR, NAK_SEQUENCE, NAK_ACCESS)
    noise = [ack(psn, syndrome) for psn in (P, P + 2, P + 0x800001) for syndrome in syndromes]
    noise += [ack(P + 1, reserved) for reserved in (0x40, 0x5F, 0x64, 0x7F, 0x80, 0xFF)]
    noise += [*read_data(P, b"late"), Packet(Opcode.ATOMIC_ACK, P + 2)]
    peer.send(noise)
    peer.counted(rx_drop_response=len(noise))
    assert qp.scq.poll() == []

    peer.send(ack(P + 1))
    assert completed(qp, 1) == [2]


def test_sequence_nak_resends_from_its_psn_with_the_same_opcodes(peer, memory, far):
    qp, source = peer.connect(), memory(pattern(3 * MTU + 1))
    qp.post(send(), write(source, far, imm=0), read(memory(8), far), send(source))
    stream = [
        *sending(P),
        *writing(P + 1, source.data, far, suffix="_IMM"),
        reading(P + 5, far[:8]),
        *sending(P + 6, source.data),
    ]
    peer.expect(stream)

    peer.send(ack(P + 2, NAK_SEQUENCE))
    peer.expect(stream[2:])
    assert completed(qp, 1) == [1]
    peer.counted(packet_seq_err=1, rcvd_seq_err=1, completer_retry_err=1, resent_pkts=8)

    peer.send(read_data(P + 5, bytes(8)), ack(P + 9))
    assert completed(qp, 3) == [2, 3, 4]
    peer.counted()


@pytest.mark.parametrize("retry_cnt", [0, 2, 7])
def test_each_sequence_nak_uses_one_retry(peer, retry_cnt):
    qp = peer.connect(retry_cnt=retry_cnt)
    qp.post(send().unsignalled(), send().unsignalled())
    for _ in range(retry_cnt + 1):
        peer.expect(sending(P), sending(P + 1))
        peer.send(ack(P, NAK_SEQUENCE))
    assert qp.scq.statuses(2) == [Status.RETRY_EXC_ERR, Status.WR_FLUSH_ERR]
    assert qp.state == State.ERR
    peer.counted(packet_seq_err=retry_cnt, req_transport_retries_exceeded=1, req_cqe_error=2)


def test_progress_reloads_the_retries(peer):
    qp = peer.connect(retry_cnt=1)
    qp.post(*[send()] * 3)
    peer.take(3)
    for number in range(3):
        peer.send(ack(P + number, NAK_SEQUENCE))
        peer.expect(*(sending(P + n) for n in range(number, 3)))
    peer.send(ack(P + 2))
    assert completed(qp, 3) == [1, 2, 3]
    peer.counted(packet_seq_err=3)


@pytest.mark.parametrize("resumed", [Opcode.DATA_FIRST, Opcode.DATA_MIDDLE], ids=["mlx5", "rxe"])
def test_gap_in_a_read_asks_once_for_the_rest(peer, memory, far, resumed):
    data = pattern(4 * MTU + 9)
    qp, sink = peer.connect(), memory(len(data))
    qp.post(read(sink, far))
    peer.expect(reading(P, far[: len(data)]))

    responses = read_data(P, data)
    peer.send(responses[:2], responses[3:])
    peer.expect(reading(P + 2, far[2 * MTU : len(data)]))
    peer.counted(implied_nak_err=1, implied_nak_seq_err=1, rx_drop_response=2)
    assert sink.data == data[: 2 * MTU].ljust(len(data), b"\0")

    peer.send(Packet(resumed, P + 2, responses[2].payload), responses[3:])
    assert completed(qp, 1) == [1]
    assert sink.data == data
    peer.counted()


@pytest.mark.parametrize("awaited", ["read", "atomic"])
@pytest.mark.parametrize("beyond", ["ack", "nak", "data"])
def test_response_beyond_an_awaited_one_is_an_implied_nak(peer, memory, far, awaited, beyond):
    qp, sink = peer.connect(), memory(16)
    if awaited == "read":
        request, asking, reply = read, reading(P + 1, far[:8]), read_data(P + 1, b"\1" * 8)
    else:
        request, asking = fetch_add, adding(P + 1, far)
        reply = Packet(Opcode.ATOMIC_ACK, P + 1, original=0x0101010101010101)
    qp.post(send(), request(sink[:8], far), send(), read(sink[8:], far))
    rest, last = [asking, *sending(P + 2), reading(P + 3, far[:8])], read_data(P + 3, b"\2" * 8)
    peer.expect(sending(P), rest)

    peer.send({"ack": ack(P + 2), "nak": ack(P + 2, NAK_SEQUENCE), "data": last}[beyond])
    peer.expect(rest)
    assert completed(qp, 1) == [1]
    assert sink.data == bytes(16)
    peer.counted(implied_nak_err=1, rx_drop_response=1)

    peer.send(reply, last)
    assert completed(qp, 3) == [2, 3, 4]
    assert sink.data == b"\1" * 8 + b"\2" * 8


def test_each_new_gap_counts(peer, memory, far):
    qp, data = peer.connect(retry_cnt=1), pattern(4 * MTU)
    qp.post(read(memory(len(data)), far))
    peer.take(1)
    for have in (1, 2):
        responses = read_data(P + have - 1, data[(have - 1) * MTU :])
        peer.send(responses[0], responses[2])
        peer.expect(reading(P + have, far[have * MTU : len(data)]))
    peer.counted(implied_nak_err=2, rx_drop_response=2)


def test_implied_nak_uses_a_retry(peer, memory, far):
    qp = peer.connect(retry_cnt=0)
    qp.post(read(memory(8), far), send())
    peer.take(2)
    peer.send(ack(P + 1))
    assert qp.scq.statuses(2) == [Status.RETRY_EXC_ERR, Status.WR_FLUSH_ERR]
    peer.counted(req_transport_retries_exceeded=1, rx_drop_response=1)


def test_ack_does_not_complete_a_read(peer, memory, far):
    qp = peer.connect()
    qp.post(read(memory(8), far))
    peer.take(1)
    peer.send(ack(P))
    peer.expect(reading(P, far[:8]))
    assert qp.scq.poll() == []
    peer.counted(implied_nak_err=1, rx_drop_response=1)


def test_max_rd_atomic_blocks_the_queue(peer, memory, far):
    qp, sink = peer.connect(max_rd_atomic=2), memory(8)
    qp.post(read(sink, far), fetch_add(sink, far), send(), read(sink, far), send())
    peer.expect(reading(P, far[:8]), adding(P + 1, far), sending(P + 2))
    peer.silence()
    peer.send(read_data(P, bytes(8)))
    peer.expect(reading(P + 3, far[:8]), sending(P + 4))


def test_fence_waits_for_reads_and_atomics_only(peer, memory, far):
    qp, buffer = peer.connect(), memory(16)
    fenced = send(buffer).flagged(Flag.FENCE)
    qp.post(send(), send().flagged(Flag.FENCE))
    qp.post(read(buffer[:8], far), fetch_add(buffer[8:], far), fenced)
    peer.expect(sending(P), sending(P + 1), reading(P + 2, far[:8]), adding(P + 3, far))
    peer.send(read_data(P + 2, b"fetched!"))
    assert completed(qp, 3) == [1, 2, 3]
    peer.silence()
    peer.send(Packet(Opcode.ATOMIC_ACK, P + 3, original=1))
    peer.expect(sending(P + 4, b"fetched!\1" + bytes(7)))


def test_bind_acts_at_once_and_local_invalidate_in_its_turn(peer, memory):
    qp, target = peer.connect(), memory(8, FULL | Access.MW_BIND)
    window = peer.host.window(e.IBV_MW_TYPE_2)
    through = target.but(rkey=inc_rkey(window.rkey))
    qp.post(send(), bind(window, target), send(), invalidate(through.rkey))
    peer.expect(sending(P), sending(P + 1))

    # A resend makes neither key change again.
    peer.send(ack(P, NAK_SEQUENCE))
    peer.expect(sending(P), sending(P + 1))
    peer.send(writing(P, b"in time", through))
    peer.expect(answer(P, 1))

    peer.send(ack(P + 1))
    assert completed(qp, 4) == [1, 2, 3, 4]
    peer.send(writing(P + 1, b"too late", through))
    peer.expect(answer(P + 1, 1, NAK_ACCESS))
    assert target.data == b"in time\0"


def test_draining_queue_still_resends_what_it_began(peer):
    qp = peer.connect()
    qp.post(send())
    peer.expect(sending(P))
    qp.modify(State.SQD)
    qp.post(send())
    peer.send(ack(P, NAK_SEQUENCE))
    peer.expect(sending(P))
    peer.send(ack(P))
    assert completed(qp, 1) == [1]
    peer.counted(packet_seq_err=1)
    qp.modify(State.RTS)
    peer.expect(sending(P + 1))
