# SPDX-License-Identifier: GPL-2.0
"""The QP state machine, flushing, and the events that go with them."""

import errno

import pytest
from support.names import GRH, Event, State, Status, Type, e
from support.requests import read, send, write
from support.verbs import DEFAULTS, Qp, join, refused
from support.wait import wait_until

FLUSHED = Status.WR_FLUSH_ERR


def results(cq, count):
    return [(c.wr_id, c.status) for c in cq.wait(count)]


def qp_in(host, state):
    qp = Qp(host)
    qp.connect(qp, until=min(state, State.RTS))
    if state > State.RTS:
        qp.modify(state)
    return qp


def test_query_returns_what_was_set(host):
    values = DEFAULTS | {"sq_psn": 77, "rq_psn": 88, "timeout": 9, "retry_cnt": 3, "rnr_retry": 2}
    del values["qkey"]
    qp = Qp(host)
    attr = qp.connect(qp, **values).query()
    assert {name: getattr(attr, name) for name in values} == values
    assert (attr.dest_qp_num, attr.ah_attr.dgid) == (qp.number, host.device.gid())
    assert Qp(host, Type.UD).connect(qkey=5).query().qkey == 5


@pytest.mark.parametrize(
    "state, forbidden",
    [
        (State.RESET, "INIT RTR RTS SQD SQE ERR"),
        (State.INIT, "RTR RTS SQD SQE"),
        (State.RTR, "INIT RTR RTS SQD SQE"),
        (State.RTS, "INIT RTR SQE"),
        (State.SQD, "INIT RTR SQE"),
        (State.ERR, "INIT RTR RTS SQD SQE"),
    ],
)
def test_moves_that_are_forbidden_or_lack_attributes(host, state, forbidden):
    qp = qp_in(host, state)
    for name in forbidden.split():
        with refused(errno.EINVAL):
            qp.modify(State[name])
        assert qp.state == state
    qp.modify(State.RESET)
    qp.connect(qp).recv()
    qp.do(send())


@pytest.mark.parametrize(
    "bad",
    [
        {"port_num": 2},
        {"pkey_index": 1},
        {"path_mtu": 0},
        {"path_mtu": e.IBV_MTU_4096 + 1},
        {"max_dest_rd_atomic": 129},
        {"min_rnr_timer": 32},
        {"max_rd_atomic": 129},
        {"timeout": 32},
        {"retry_cnt": 8},
        {"rnr_retry": 8},
    ],
    ids=str,
)
def test_a_bad_attribute_is_refused_and_changes_nothing(host, kernel_log, bad):
    qp = Qp(host)
    with refused(errno.EINVAL):
        qp.connect(qp, **bad)
    assert qp.state < State.RTS
    qp.connect(qp).recv()
    qp.do(send())
    assert kernel_log.lines("roxe: ") == []


@pytest.mark.parametrize("state", [State.RESET, State.INIT, State.RTR])
def test_a_send_before_rts_is_refused_and_never_sent(host, state):
    qp = qp_in(host, state)
    with refused(errno.EINVAL):
        qp.post(send(imm=1))
    qp.connect(qp).recv(times=2)
    assert qp.do(send(imm=2)).wr_id == 2
    assert qp.rcq.next().word == 2


@pytest.mark.parametrize("type", [Type.RC, Type.UC])
def test_rtr_serves_receives_posted_in_init_and_raises_comm_est_once(client, server, type):
    a, b = Qp(client, type), Qp(server, type)
    b.connect(a, until=State.INIT).recv(times=2)
    b.connect(a, until=State.RTR)
    a.connect(b).post(send(), send())
    assert b.rcq.statuses(2) == a.scq.statuses(2) == [Status.SUCCESS] * 2
    assert (b.events(1), a.events(), b.state) == ([Event.COMM_EST], [], State.RTR)


@pytest.mark.parametrize("state", [State.RESET, State.ERR])
def test_packets_are_dropped_in(connect, route, state):
    a, b = connect(timeout=0)
    b.modify(state)
    deltas = route.deltas()
    a.post(send())
    deltas.expect(rx_drop_qp_state=1, sent_pkts=1)


def test_err_flushes_everything_once_and_in_order(connect):
    a, b = connect(depth=7, max_rd_atomic=1, timeout=0)
    b.modify(State.RESET)
    local, remote = a.host.memory(8), b.host.memory(8)
    a.recv(times=7)
    a.post(*[read(local, remote).unsignalled()] * 3, *[send()] * 4)
    a.modify(State.ERR)
    a.modify(State.ERR)
    assert results(a.scq, 7) == results(a.rcq, 7) == [(n, FLUSHED) for n in range(1, 8)]

    # The slots are free again, and a receive is flushed although it rings no doorbell.
    a.recv(times=7)
    assert results(a.rcq, 7) == [(n, FLUSHED) for n in range(8, 15)]
    a.post(*[send().unsignalled()] * 7)
    assert results(a.scq, 7) == [(n, FLUSHED) for n in range(8, 15)]
    assert a.scq.poll() == a.rcq.poll() == a.events() == []

    # So is the read depth.
    a.modify(State.RESET)
    join(a, b, max_rd_atomic=1)
    a.do(read(local, remote))


def test_no_success_follows_a_flush_under_traffic(connect):
    a, b = connect()
    a.post(*[write(a.host.memory(1 << 20), b.host.memory(1 << 20))] * 60)
    a.modify(State.ERR)
    done = results(a.scq, 60)
    good = sum(status == Status.SUCCESS for _, status in done)
    assert done == [(n, Status.SUCCESS if n <= good else FLUSHED) for n in range(1, 61)]
    assert a.scq.poll() == []


def test_reset_discards_requests_without_completions(connect):
    a, b = connect()
    a.recv(times=3)
    a.post(send(imm=1), send(imm=2))
    a.modify(State.RESET)
    b.modify(State.RESET)
    join(a, b, sq_psn=500, rq_psn=500)
    a.recv()
    b.recv()
    assert a.do(send(imm=3)).wr_id == 3
    b.do(send())
    assert (b.rcq.next().word, a.rcq.next().wr_id) == (3, 4)


def test_destroying_busy_qps_leaves_the_device_idle(connect, route):
    a, b = connect()
    local, remote = a.host.memory(1 << 20), b.host.memory(1 << 20)
    a.post(*[write(local, remote), read(local, remote)] * 30)
    b.close()
    a.close()
    for device in (route.client, route.server):
        assert device.counter("db_fifo_register") == 0
    connect()[0].do(write(local[:8], remote))


@pytest.mark.parametrize("notify", [1, 0])
def test_sqd_finishes_what_was_begun_and_holds_the_rest(connect, route, notify):
    a, b = connect()
    deltas = route.deltas()
    a.post(send(imm=1))
    wait_until(lambda: deltas["rnr_nak_retry_err"], "the send to begin")
    a.modify(State.SQD, en_sqd_async_notify=notify)
    a.post(send(imm=2))
    assert (a.state, a.query().sq_draining, a.events()) == (State.SQD, 1, [])

    b.recv(times=2)
    assert results(a.scq, 1) == [(1, Status.SUCCESS)]
    wait_until(lambda: not a.query().sq_draining, "the drain")
    assert a.events(notify) == [Event.SQ_DRAINED] * notify
    a.recv()
    b.do(send())
    assert [c.word for c in b.rcq.poll()] == [1]

    a.modify(State.RTS)
    assert results(a.scq, 1) == [(2, Status.SUCCESS)]
    assert a.events() == []


def test_an_idle_qp_is_drained_at_once(host):
    qp = qp_in(host, State.RTS)
    qp.modify(State.SQD, en_sqd_async_notify=1)
    assert qp.events(1) == [Event.SQ_DRAINED]


@pytest.mark.parametrize("type", [Type.UC, Type.UD])
def test_sqe_flushes_sends_serves_receives_and_returns_to_rts(connect, type):
    a, b = connect(type)
    there, back = (send(to=p.to(q) if type == Type.UD else None) for p, q in [(a, b), (b, a)])
    a.recv(a.host.memory(GRH))
    b.recv(b.host.memory(GRH), times=4)
    a.post(there.but(local=a.host.memory(8).but(lkey=0)), there.unsignalled())
    assert a.scq.statuses(2) == [Status.LOC_PROT_ERR, FLUSHED]
    assert (a.state, a.attempt(there)) == (State.SQE, FLUSHED)

    b.do(back)
    assert a.rcq.next().status == Status.SUCCESS

    a.modify(State.RTS)
    a.do(there.but(op=e.IBV_WR_SEND_WITH_IMM, word=9))
    assert b.rcq.next().word == 9
