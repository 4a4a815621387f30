# SPDX-License-Identifier: GPL-2.0
"""What the rules of a scope do to its members, and that no one else notices."""

import errno
import io
import os
import threading
import traceback
from pathlib import Path

import pytest
from faults.rules import NODE, Rules
from support.names import Event, State, Status, Type
from support.requests import send, write
from support.verbs import Host, Qp, join, refused
from support.wait import wait_until

OK, FLUSHED, LOST = Status.SUCCESS, Status.WR_FLUSH_ERR, Status.RETRY_EXC_ERR
ACTIVE, DOWN = 4, 1
same_host = pytest.mark.parametrize("path", ["same-host"])


@pytest.fixture
def in_scope(route):
    """Runs `scenario(rules, member, near, far)` in a child, whose scope this process holds.

    The child opens `near` and `far` before the scope starts, and `member` on the near device after.
    """

    def in_scope(scenario):
        with io.FileIO(NODE, "r+") as node:
            if not (child := os.fork()):
                try:
                    with Host(route.client) as near, Host(route.server) as far:
                        node.write(b"run seed=0")
                        with Host(route.client) as member:
                            scenario(Rules(), member, near, far)
                    os._exit(0)
                finally:
                    os.write(2, traceback.format_exc().encode())
                    os._exit(1)
            assert os.waitpid(child, 0)[1] == 0

    return in_scope


def attempt(a, b):
    return a.attempt(write(a.host.memory(8), b.host.memory(8)))


def test_rules_select_members_alone_and_clear_no_one_elses(in_scope, rules):
    def scenario(own, member, near, far):
        ours, theirs = join(Qp(member), Qp(far)), join(Qp(near), Qp(far))
        assert attempt(*ours) == OK
        own.add(f"qp={theirs[0].number} qp_fatal", "times=all status=rem_op_err", "errno=EIO")
        assert attempt(*theirs) == OK
        with refused(errno.EIO):
            member.new_pd()
        own.add("remove errno=EIO")
        assert attempt(*ours) == Status.REM_OP_ERR
        assert own.hits() == [0, 1]
        own.clear()
        assert not own.listed()

    rules.add("op=read drop")
    in_scope(scenario)
    assert rules.listed() == ["op=read times=1 drop"]


@same_host
def test_a_thread_is_selected_by_its_name(in_scope):
    def scenario(rules, member, near, far):
        def work():
            Path("/proc/thread-self/comm").write_text("worker")
            made.append(Qp(member))

        made = [Qp(member)]
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        join(*made)
        rules.add("comm=worker times=all qp_fatal")
        assert [qp.state for qp in made] == [State.RTS, State.ERR]

    in_scope(scenario)


@pytest.mark.parametrize("when", ["", "op=write"])
def test_a_port_is_down_for_the_scope_alone(in_scope, route, when):
    def scenario(rules, member, near, far):
        out, back, later = (join(Qp(member), Qp(far), timeout=8, retry_cnt=1) for _ in range(3))
        for qp in later:
            qp.modify(State.RESET)
        inbox, sender = Qp(member, Type.UD).connect(), Qp(far, Type.UD).connect()
        inbox.recv(member.memory(64), times=2)

        rules.add("device=another port_down")
        assert member.raw.query_port(1).state == ACTIVE
        rules.add(f"{when} port_down")
        assert attempt(*out) == LOST
        assert (member.wait_events(), member.raw.query_port(1).state) == ([Event.PORT_ERR], DOWN)
        assert attempt(*reversed(back)) == LOST
        sender.do(send(imm=1, to=sender.to(inbox)))
        assert attempt(*join(Qp(near), Qp(far))) == OK

        rules.add("port_up")
        assert member.wait_events() == [Event.PORT_ACTIVE]
        assert attempt(*join(*later)) == OK
        sender.do(send(imm=2, to=sender.to(inbox)))
        assert inbox.rcq.next().word == 2
        assert not near.take_events()
        rules.add("port_down")

    deltas = route.deltas()
    in_scope(scenario)
    deltas.expect(link_downed=0)
    assert "ACTIVE" in (route.client.port / "state").read_text()


@same_host
@pytest.mark.parametrize(("when", "first"), [("", FLUSHED), ("skip=1", OK)])
def test_a_device_fails_for_the_scope_alone(in_scope, when, first):
    def scenario(rules, member, near, far):
        ours, idle, theirs = (join(Qp(host), Qp(far)) for host in (member, member, near))
        rules.add(f"{when} device_fatal")
        assert [attempt(*ours), attempt(*ours)] == [first, FLUSHED]
        assert member.wait_events() == [Event.DEVICE_FATAL]
        wait_until(lambda: idle[0].state == State.ERR, "the idle QP to fail")
        assert (attempt(*theirs), idle[1].state, near.take_events()) == (OK, State.RTS, [])
        assert attempt(*join(Qp(member), Qp(far))) == OK

    in_scope(scenario)


@same_host
def test_a_scope_holds_back_a_bounded_number_of_packets(in_scope, device):
    def scenario(rules, member, near, far):
        rules.add("times=all delay=60s")
        message, target = member.memory(1 << 20), far.memory(1 << 20)
        for _ in range(5):
            join(Qp(member, Type.UC), Qp(far, Type.UC))[0].do(write(message, target))

    before = device.counter("tx_drop_refused")
    in_scope(scenario)
    assert device.counter("tx_drop_refused") - before == 5 * 1024 - 4096
