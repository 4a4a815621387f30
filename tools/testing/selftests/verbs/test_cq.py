# SPDX-License-Identifier: GPL-2.0
"""CQs: notification, overrun, resizing and vectors."""

import errno
import os

import pytest
from support.names import Event, Flag, State, Status
from support.requests import send, write
from support.verbs import Cq, Qp, join, refused
from support.wait import wait_until


@pytest.fixture
def receiving_on(client, server):
    """Returns two joined QPs, of which the second has that receive CQ."""
    return lambda cq: join(Qp(client, depth=255), Qp(server, depth=255, rcq=cq))


def test_arming_gives_one_notification(server, receiving_on):
    cq = Cq(server, channel=True)
    a, b = receiving_on(cq)
    b.recv(times=4)
    a.do(send())
    assert not cq.notified()
    for _ in range(2):
        cq.poll()
        cq.raw.req_notify()
        a.do(send())
        wait_until(cq.notified, "the notification")
    a.do(send())
    assert not cq.notified()


def test_solicited_only(server, receiving_on):
    cq = Cq(server, channel=True)
    a, b = receiving_on(cq)
    b.recv(times=4)
    for request in (send(), write((), server.memory(8), imm=1)):
        cq.raw.req_notify(True)
        a.do(request.flagged(Flag.SOLICITED))
        wait_until(cq.notified, "the solicited notification")

    cq.raw.req_notify(True)
    a.do(send())
    assert not cq.notified()
    b.modify(State.ERR)
    wait_until(cq.notified, "the notification of an error")


def test_solicited_only_does_not_narrow_an_earlier_arming(server, receiving_on):
    cq = Cq(server, channel=True)
    a, b = receiving_on(cq)
    b.recv()
    cq.raw.req_notify()
    cq.raw.req_notify(True)
    a.do(send())
    wait_until(cq.notified, "the notification")


def test_overrun_fails_the_cq_and_its_qps_alone(server, receiving_on, connect):
    cq = Cq(server, 3)
    (a, b), (_, idle), (c, d) = receiving_on(cq), receiving_on(cq), connect()
    b.recv(times=6)
    a.post(*[send()] * 6)
    assert cq.events(1) == [Event.CQ_ERR]
    for qp in (b, idle):
        assert qp.events(1) == [Event.QP_FATAL]
        qp.wait_state(State.ERR)
    assert [(c.wr_id, c.status) for c in cq.poll()] == [(n, Status.SUCCESS) for n in (1, 2, 3)]

    d.recv()
    c.do(send())
    assert (d.rcq.next().status, server.take_events(), cq.poll()) == (Status.SUCCESS, [], [])


def test_resizing_keeps_the_entries_and_refuses_to_lose_any(server, receiving_on):
    cq = Cq(server, 7)
    a, b = receiving_on(cq)
    b.recv(times=20)
    for count in (5, 5):
        cq.poll()
        a.post(*[send()] * count)
        a.scq.wait(count)
    with refused(errno.EINVAL):
        cq.raw.resize(3)
    cq.raw.resize(12)
    assert cq.raw.cqe == 15
    a.post(*[send()] * 10)
    a.scq.wait(10)
    assert [c.wr_id for c in cq.poll(13)] == list(range(6, 19))
    cq.raw.resize(2)
    assert (cq.raw.cqe, [c.wr_id for c in cq.poll()]) == (3, [19, 20])


def test_resizing_under_traffic(server, receiving_on, client):
    cq = Cq(server, 255)
    a, b = receiving_on(cq)
    b.recv(server.memory(32768), times=200)
    a.post(*[send(client.memory(32768))] * 200)
    got = []
    for size in (1023, 255) * 10:
        cq.raw.resize(size)
        got += cq.poll(5)
    got += cq.wait(200 - len(got))
    assert [(c.wr_id, c.status) for c in got] == [(n, Status.SUCCESS) for n in range(1, 201)]


def test_one_vector_per_cpu(host):
    assert host.raw.num_comp_vectors == os.cpu_count()
    for vector in range(os.cpu_count()):
        qp = Qp(host, scq=Cq(host, channel=True, vector=vector))
        qp.connect(qp).recv()
        qp.scq.raw.req_notify()
        qp.post(send())
        wait_until(qp.scq.notified, f"a notification on vector {vector}")
    with refused(errno.EINVAL):
        Cq(host, vector=os.cpu_count())
