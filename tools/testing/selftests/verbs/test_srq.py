# SPDX-License-Identifier: GPL-2.0
"""Shared receive queues."""

import errno

import pytest
from support.names import GRH, Event, State, Status, Type
from support.requests import pattern, send, write
from support.verbs import Qp, Srq, join, refused
from support.wait import wait_until


@pytest.fixture
def sharing(client, server):
    """Returns two joined QPs, of which the second receives from that SRQ."""
    return lambda srq, type=Type.RC: join(Qp(client, type), Qp(server, type, srq=srq))


def test_qps_of_every_type_take_receives_in_order(client, server, sharing):
    srq = Srq(server, sge=2)
    source = client.memory(pattern(500))
    for number, type in enumerate(Type, 1):
        a, b = sharing(srq, type)
        inbox = server.memory(GRH + 500)
        srq.recv([inbox[:99], inbox[99:]])
        a.do(send(source, to=a.to(b) if type == Type.UD else None))
        got = b.rcq.next()
        assert (got.wr_id, got.status, got.qp_num) == (number, Status.SUCCESS, b.number)
        assert inbox[: got.byte_len].data.endswith(source.data)


def test_long_messages_of_two_qps_do_not_mix(client, server, sharing):
    srq, size = Srq(server), 400_000
    inboxes = [server.memory(size) for _ in range(2)]
    for inbox in inboxes:
        srq.recv(inbox)
    pairs = [(*sharing(srq), client.memory(pattern(size, seed))) for seed in range(2)]
    for a, _, source in pairs:
        a.post(send(source))
    for _, b, source in pairs:
        assert inboxes[b.rcq.next().wr_id - 1].data == source.data


def test_buffers_belong_to_the_srqs_pd(client, server, sharing):
    pd = server.new_pd()
    srq = Srq(server, pd=pd)
    a, b = sharing(srq)
    srq.recv(server.memory(8, pd=pd))
    srq.recv(server.memory(8))
    a.post(*[send(client.memory(8))] * 2)
    assert b.rcq.statuses(2) == [Status.SUCCESS, Status.LOC_PROT_ERR]


def test_an_empty_srq_makes_the_sender_wait(server, sharing, route):
    srq = Srq(server)
    a, b = sharing(srq)
    deltas = route.deltas()
    a.post(send())
    wait_until(lambda: deltas["out_of_buffer"], "an RNR NAK")
    srq.recv()
    assert a.scq.next().status == b.rcq.next().status == Status.SUCCESS


def test_the_limit_fires_once_and_disarms(server, sharing):
    srq = Srq(server)
    a, _ = sharing(srq)
    srq.recv(times=5)
    srq.arm(3)
    a.do(send())
    a.do(send())
    assert (srq.events(), srq.raw.query().srq_limit) == ([], 3)
    a.do(send())
    assert (srq.events(1), srq.raw.query().srq_limit) == ([Event.SRQ_LIMIT_REACHED], 0)
    a.do(send())
    assert srq.events() == []
    with refused(errno.EINVAL):
        srq.arm(srq.granted.max_wr + 1)


def test_resizing_keeps_the_receives_and_refuses_to_lose_any(server, sharing):
    srq, inbox = Srq(server, 7), server.memory(8)
    a, b = sharing(srq)
    srq.recv(inbox, times=6)
    for _ in range(4):
        a.do(send())
    srq.recv(inbox, times=4)
    with refused(errno.EINVAL):
        srq.resize(3)
    srq.resize(12)
    assert srq.raw.query().max_wr == 15
    srq.recv(inbox, times=9)
    with refused(errno.ENOMEM):
        srq.recv(inbox)
    a.post(*[send(a.host.memory(pattern(8)))] * 15)
    assert [c.wr_id for c in b.rcq.wait(19)] == list(range(1, 20))
    assert inbox.data == pattern(8)


@pytest.mark.parametrize("cause", ["modify", "peer"])
def test_a_failed_qp_raises_last_wqe_once_and_leaves_the_srq_alone(server, sharing, cause):
    srq = Srq(server)
    (a, b), (c, d) = sharing(srq), sharing(srq)
    srq.recv(times=2)
    expected = [Event.QP_LAST_WQE_REACHED]
    if cause == "peer":
        a.attempt(write(a.host.memory(8), server.memory(8).but(rkey=0)))
        expected.insert(0, Event.QP_ACCESS_ERR)
    else:
        b.modify(State.ERR)
    assert b.events(len(expected)) == expected
    b.modify(State.ERR)
    c.do(send())
    assert (d.rcq.next().wr_id, b.rcq.poll(), b.events()) == (1, [], [])


def test_a_failed_qp_flushes_the_receive_that_it_had_taken(client, server):
    srq, inbox = Srq(server), server.memory(1024)
    a, b = join(Qp(client, Type.UC), Qp(server, Type.UC, srq=srq))
    srq.recv(inbox, times=2)
    # The message is abandoned after its first packet, and the QP keeps the receive.
    a.do(send(client.memory(pattern(2048))))
    wait_until(lambda: inbox.data == pattern(2048)[:1024], "the first packet")
    b.modify(State.ERR)
    assert b.events(1) == [Event.QP_LAST_WQE_REACHED]
    assert [(c.wr_id, c.status) for c in b.rcq.poll()] == [(1, Status.WR_FLUSH_ERR)]
