# SPDX-License-Identifier: GPL-2.0
"""Faults of calls, QPs, CQs, the port and the device."""

import errno
import os

import pytest
from pyverbs.device import Context
from support.names import Event, State, Status, Type
from support.requests import send, write
from support.tools import rping
from support.verbs import Cq, Host, Qp, Srq, join, refused

OK, FLUSHED = Status.SUCCESS, Status.WR_FLUSH_ERR
same_host = pytest.mark.parametrize("path", ["same-host"])


def a_write(a, b):
    return write(a.host.memory(8), b.host.memory(8))


@same_host
def test_the_nth_call_fails(rules, client):
    cq, srq, qp = Cq(client), Srq(client), Qp(client, Type.UD).connect()
    calls = {
        "open_device": lambda: Context(name=client.device.name).close(),
        "alloc_pd": client.new_pd,
        "alloc_mw": lambda: client.window(2),
        "reg_mr": lambda: client.memory(8),
        "create_ah": lambda: qp.to(qp),
        "create_cq": lambda: Cq(client),
        "create_qp": lambda: Qp(client, scq=cq, rcq=cq),
        "create_srq": lambda: Srq(client),
        "modify_qp": lambda: qp.modify(qkey=1),
        "modify_srq": lambda: srq.arm(1),
        "resize_cq": lambda: cq.raw.resize(500),
    }
    rules.add(*(f"pid={os.getpid()} op={op} skip=1 errno=ENOSPC" for op in calls))
    for call in calls.values():
        call()
        with refused(errno.ENOSPC):
            call()
        call()
    assert rules.hits() == [1] * len(calls)


@same_host
def test_calls_are_selected_by_size_and_by_peer(rules, client):
    ud, rc, peer = Qp(client, Type.UD).connect(), Qp(client), client.device.address()
    rules.add(
        "peer=192.0.2.1 errno=EIO", "size=1M- errno=ENOMEM", f"peer={peer} times=2 errno=EPERM"
    )
    client.memory((1 << 20) - 1)
    with refused(errno.ENOMEM):
        client.memory(1 << 20)
    for call in (lambda: ud.to(ud), lambda: rc.connect(rc)):
        with refused(errno.EPERM):
            call()
    assert (rc.state, rules.hits()) == (State.INIT, [0, 1, 2])


@same_host
def test_a_failed_modify_changes_nothing(rules, connect):
    a, b = connect()
    rules.add(f"qp={a.number} errno=ETIMEDOUT")
    b.modify(min_rnr_timer=1)
    with refused(errno.ETIMEDOUT):
        a.modify(State.ERR)
    a.do(a_write(a, b))


@same_host
def test_qp_fatal_at_once(rules, connect):
    a, b = connect()
    a.recv()
    rules.add(f"qp={a.number} qp_fatal")
    assert (a.state, b.state) == (State.ERR, State.RTS)
    assert (a.events(1), a.rcq.statuses(1)) == ([Event.QP_FATAL], [FLUSHED])


@same_host
def test_qp_fatal_waits_for_a_qp_that_is_not_there_yet(rules, connect):
    rules.add(f"pid={os.getpid()} qp_fatal")
    a, b = connect()
    assert (a.attempt(a_write(a, b)), a.events(1)) == (FLUSHED, [Event.QP_FATAL])


def test_qp_fatal_at_a_request(rules, connect):
    a, b = connect()
    rules.add("op=write skip=2 qp_fatal")
    a.post(*[a_write(a, b)] * 4)
    assert (a.scq.statuses(4), a.events(1)) == ([OK, OK, FLUSHED, FLUSHED], [Event.QP_FATAL])


def test_qp_fatal_at_a_receive(far_rules, connect):
    a, b = connect(timeout=8, retry_cnt=1)
    b.recv(times=2)
    far_rules.add("op=recv qp_fatal")
    assert a.attempt(send()) == Status.RETRY_EXC_ERR
    assert (b.rcq.statuses(2), b.events(1)) == ([FLUSHED, FLUSHED], [Event.QP_FATAL])


@same_host
@pytest.mark.parametrize(("when", "completed"), [("", 0), ("skip=2", 2)])
def test_cq_overrun_fails_all_of_its_qps(rules, client, when, completed):
    cq = Cq(client)
    a, b = join(Qp(client, scq=cq), Qp(client))
    sharing = Qp(client, Type.UD, rcq=cq).connect()
    rules.add(f"qp={a.number} {when} cq_overrun")
    a.post(*[a_write(a, b)] * 4)
    assert cq.events(1) == [Event.CQ_ERR]
    assert a.events(1) == sharing.events(1) == [Event.QP_FATAL]
    assert (a.state, sharing.state, b.state) == (State.ERR, State.ERR, State.RTS)
    assert [wc.status for wc in cq.poll()] == [OK] * completed


@pytest.mark.parametrize("undo", ["port_up", "clear", "remove port_down"])
def test_a_port_that_is_down_passes_nothing(rules, route, connect, undo):
    (a, b), (c, d) = connect(timeout=8, retry_cnt=1), connect()
    rules.add("port_down")
    assert a.host.wait_events() == [Event.PORT_ERR]
    assert "DOWN" in (route.client.port / "state").read_text()
    for sender, receiver in [(a, b), (b, a)]:
        target = receiver.host.memory(8)
        assert sender.attempt(write(sender.host.memory(b"1" * 8), target)) == Status.RETRY_EXC_ERR
        assert target.number == 0
    rules.add(undo)
    assert a.host.wait_events() == [Event.PORT_ACTIVE]
    c.do(a_write(c, d))


@same_host
def test_rc_rides_out_a_port_that_flaps_at_a_request(rules, connect):
    a, b = connect(timeout=18)
    rules.add("op=write skip=1 port_down")
    a.post(*[a_write(a, b)] * 3)
    assert a.host.wait_events() == [Event.PORT_ERR]
    assert len(a.scq.poll()) == 1
    rules.add("port_up")
    assert (a.scq.statuses(2), a.host.wait_events()) == ([OK, OK], [Event.PORT_ACTIVE])


@pytest.mark.parametrize(("when", "first"), [("", FLUSHED), ("skip=1", OK)])
def test_device_fatal(lab, rules_of, when, first):
    route = lab.same_host()
    with Host(route.client) as host:
        a, b = join(Qp(host), Qp(host))
        b.recv()
        rules_of(route.client).add(f"{when} device_fatal")
        a.post(*[a_write(a, b)] * 2)
        assert host.wait_events() == [Event.DEVICE_FATAL]
        assert (a.scq.statuses(2), b.rcq.statuses(1)) == ([first, FLUSHED], [FLUSHED])
    assert "ping data" in rping(route, count=1)
