# SPDX-License-Identifier: GPL-2.0
"""Request faults: statuses and RNR NAKs."""

import time

import pytest
from support.names import Event, State, Status, Type
from support.requests import fetch_add, invalidate, read, send, write

OK, FLUSHED = Status.SUCCESS, Status.WR_FLUSH_ERR
same_host = pytest.mark.parametrize("path", ["same-host"])


def make(kind, a, b):
    """Return a request, and the memory at the responder that it would change."""
    local, remote = a.host.memory(b"12345678"), b.host.memory(8)
    requests = {
        "send": send(local),
        "write": write(local, remote),
        "write_imm": write(local, remote, imm=1),
        "read": read(local, remote),
        "atomic": fetch_add(local, remote),
        "local_inv": invalidate(0),
    }
    return requests[kind], remote


@pytest.mark.parametrize(
    ("kind", "status", "at_responder"),
    [
        ("send", Status.LOC_LEN_ERR, None),
        ("write", Status.LOC_QP_OP_ERR, None),
        ("read", Status.LOC_PROT_ERR, None),
        ("write", Status.WR_FLUSH_ERR, None),
        ("local_inv", Status.MW_BIND_ERR, None),
        ("atomic", Status.BAD_RESP_ERR, None),
        ("write", Status.RETRY_EXC_ERR, None),
        ("write_imm", Status.RNR_RETRY_EXC_ERR, None),
        ("send", Status.FATAL_ERR, None),
        ("send", Status.GENERAL_ERR, None),
        ("send", Status.REM_INV_REQ_ERR, Status.LOC_LEN_ERR),
        ("atomic", Status.REM_INV_REQ_ERR, Event.QP_REQ_ERR),
        ("write_imm", Status.REM_ACCESS_ERR, Status.LOC_ACCESS_ERR),
        ("read", Status.REM_ACCESS_ERR, Event.QP_ACCESS_ERR),
        ("send", Status.REM_OP_ERR, Status.LOC_QP_OP_ERR),
        ("write", Status.REM_OP_ERR, Event.QP_FATAL),
    ],
    ids=lambda value: getattr(value, "name", None),
)
@same_host
def test_a_status_and_what_follows(rules, connect, kind, status, at_responder):
    a, b = connect()
    request, remote = make(kind, a, b)
    a.recv()
    b.recv(remote, times=2)
    rules.add(f"qp={a.number} status={status.name}")
    a.post(request.unsignalled(), send())
    assert a.scq.statuses(2) == [status, FLUSHED]
    assert (a.state, a.rcq.statuses(1), remote.number) == (State.ERR, [FLUSHED], 0)
    events = [Event.QP_FATAL] if status == Status.FATAL_ERR else []
    assert a.events(len(events)) == events

    assert b.state == (State.RTS if at_responder is None else State.ERR)
    if isinstance(at_responder, Event):
        assert (b.events(1), b.rcq.statuses(2)) == ([at_responder], [FLUSHED, FLUSHED])
    elif at_responder:
        assert (b.rcq.statuses(2), b.events()) == ([at_responder, FLUSHED], [])


def test_earlier_requests_complete_first(rules, connect):
    a, b = connect()
    big = read(a.host.memory(300_000), b.host.memory(300_000))
    rules.add(f"qp={a.number} skip=2 status=rem_op_err")
    a.post(*[big] * 4)
    assert a.scq.statuses(4) == [OK, OK, Status.REM_OP_ERR, FLUSHED]


@same_host
@pytest.mark.parametrize("kind", [Type.UC, Type.UD])
def test_unreliable_qps_stop_in_sqe_and_have_no_remote_errors(rules, connect, kind):
    a, b = connect(kind)
    request = send(to=a.to(b) if kind == Type.UD else None)
    rules.add("status=rem_op_err", "rnr", "skip=1 status=loc_prot_err")
    a.post(*[request] * 3)
    assert (a.scq.statuses(3), a.state) == ([OK, Status.LOC_PROT_ERR, FLUSHED], State.SQE)
    a.modify(State.RTS)
    a.do(request)
    assert rules.hits() == [0, 0, 1]


@pytest.mark.parametrize(
    ("kind", "status", "at_requester"),
    [
        ("send", Status.LOC_LEN_ERR, Status.REM_INV_REQ_ERR),
        ("send", Status.LOC_PROT_ERR, Status.REM_OP_ERR),
        ("write_imm", Status.LOC_ACCESS_ERR, Status.REM_ACCESS_ERR),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_failed_receive_draws_a_nak(far_rules, connect, kind, status, at_requester):
    a, b = connect()
    request, remote = make(kind, a, b)
    b.recv(remote, times=3)
    far_rules.add(f"qp={b.number} op=recv skip=1 status={status.name}")
    a.post(*[request] * 3)
    assert b.rcq.statuses(3) == [OK, status, FLUSHED]
    assert a.scq.statuses(3) == [OK, at_requester, FLUSHED]


@pytest.mark.parametrize("op", ["send", "recv"])
@pytest.mark.parametrize(("times", "status"), [(2, OK), (3, Status.RNR_RETRY_EXC_ERR)])
def test_rnr_spends_rnr_retry(rules, far_rules, route, connect, op, times, status):
    a, b = connect(rnr_retry=2, min_rnr_timer=22)
    b.recv(b.host.memory(3000))
    request, deltas = send(a.host.memory(3000)), route.deltas()
    (rules if op == "send" else far_rules).add(f"op={op} times={times} rnr")
    start = time.monotonic()
    assert a.attempt(request) == status
    assert time.monotonic() - start >= 2 * 0.02048
    unseen = op == "send" and route.client != route.server
    deltas.expect(
        injected_faults=times,
        rnr_nak_retry_err=2,
        retry_rnr_exceeded_err=times - 2,
        out_of_buffer=0 if unseen else times,
        rdma_recvs=int(status == OK),
    )


@same_host
def test_a_hundred_runs_give_the_same_completions(rules, connect):
    (a, b), (c, d) = connect(), connect(Type.UD)
    buffer, to = b.host.memory(64), c.to(d)
    datagrams = [send(imm=number, to=to) for number in range(16)]
    text = [
        f"qp={c.number} chance=25% seed=7 drop",
        f"qp={c.number} chance=25% seed=7 duplicate",
        f"qp={a.number} chance=30% seed=1 duplicate",
        f"qp={a.number} chance=30% seed=2 rnr",
        f"qp={a.number} skip=4 chance=40% seed=3 times=1 status=rem_op_err",
    ]

    def run(psn):
        for qp, peer in [(a, b), (b, a)]:
            qp.modify(State.RESET)
            qp.connect(peer, min_rnr_timer=1, sq_psn=psn, rq_psn=psn)
        rules.add("clear", *text)
        b.recv(times=12)
        a.post(*[send()] * 12)
        statuses = (*a.scq.statuses(12), *b.rcq.statuses(12))
        c.post(*datagrams)
        c.scq.wait(16)
        dropped, doubled, *_ = hits = rules.hits()
        arrivals = tuple(wc.word for wc in d.rcq.wait(16 - dropped + doubled))
        d.recv(buffer, times=len(arrivals))
        return statuses, arrivals, tuple(hits)

    d.recv(buffer, times=32)
    # A duplicate from one run must not pass for a packet of the next.
    ((statuses, _, hits),) = {run(psn=1000 * number) for number in range(100)}
    assert Status.REM_OP_ERR in statuses and all(hits)


@pytest.mark.parametrize("path", ["same-host"])
def test_chance_depends_on_no_other_rule(rules, connect):
    def first_failure(before=(), meanwhile=()):
        a, b = connect()
        rules.add("clear", *before, f"qp={a.number} op=write chance=1% seed=7 status=general_err")
        request = write(a.host.memory(8), b.host.memory(8))
        for number in range(1, 1000):
            if number == 10:
                rules.add(*meanwhile)
            if a.attempt(request) != Status.SUCCESS:
                return number

    others = ["qp=999999 chance=50% seed=7 drop", "chance=9% seed=7 duplicate", "op=read qp_fatal"]
    assert first_failure() == first_failure(before=others) == first_failure(meanwhile=others) == 51
