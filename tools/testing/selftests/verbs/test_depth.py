# SPDX-License-Identifier: GPL-2.0
"""What is granted is exactly what a queue holds."""

import errno

import pytest
from support.device import Deltas
from support.names import Flag, State, Status
from support.requests import pattern, send
from support.verbs import Cq, Qp, Srq, refused

DEPTHS = {1: 1, 2: 3, 7: 7, 8: 15, 100: 127}


@pytest.mark.parametrize("asked, granted", DEPTHS.items())
@pytest.mark.parametrize("shared", [False, True], ids=["rq", "srq"])
def test_queues_hold_what_was_granted(host, asked, granted, shared):
    srq = Srq(host, asked) if shared else None
    a = Qp(host, depth=asked, scq=Cq(host, asked))
    b = Qp(host, depth=asked, rcq=Cq(host, asked), srq=srq)
    if srq:
        assert srq.granted.max_wr == srq.raw.query().max_wr == granted
    else:
        assert b.granted.max_recv_wr == b.query().cap.max_recv_wr == granted
    assert a.granted.max_send_wr == a.query().cap.max_send_wr == a.scq.raw.cqe == granted
    a.connect(b, timeout=0).post(*[send()] * granted)
    with refused(errno.ENOMEM):
        a.post(send())
    a.modify(State.RESET)

    receiver = srq or b
    b.connect(a)
    receiver.recv(times=granted)
    with refused(errno.ENOMEM):
        receiver.recv()

    # Both CQs fill to the brim without an overrun.
    deltas = Deltas(host.device)
    a.connect(b).post(*[send()] * granted)
    deltas.expect(completions=2 * granted)
    assert a.scq.statuses(granted) == b.rcq.statuses(granted) == [Status.SUCCESS] * granted
    assert host.take_events() == []


@pytest.mark.parametrize("sge, inline", [(1, 0), (3, 48), (4, 49), (1, 305), (20, 0), (32, 512)])
def test_slots_hold_the_sges_and_inline_bytes_that_were_granted(host, sge, inline):
    qp = Qp(host, depth=1, sge=sge, inline=inline)
    cap = qp.connect(qp).granted
    assert min(cap.max_send_sge, cap.max_recv_sge) >= sge and cap.max_inline_data >= inline

    size = cap.max_send_sge * cap.max_recv_sge
    source, inbox = host.memory(pattern(size)), host.memory(size)

    def split(span, parts):
        return [span[n * size // parts : (n + 1) * size // parts] for n in range(parts)]

    for _ in range(2):
        inbox.fill(bytes(size))
        qp.recv(split(inbox, cap.max_recv_sge))
        qp.do(send(split(source, cap.max_send_sge)))
        assert inbox.data == source.data

    source, inbox = host.memory(pattern(cap.max_inline_data)), host.memory(cap.max_inline_data)
    qp.recv(inbox)
    qp.do(send(source).flagged(Flag.INLINE))
    assert inbox.data == source.data


def test_a_slot_is_free_by_the_time_its_completion_shows(connect):
    a, b = connect(depth=1)
    for _ in range(50):
        b.recv()
        a.post(send())
        assert b.rcq.next().status == a.scq.next().status == Status.SUCCESS
