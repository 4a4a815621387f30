# SPDX-License-Identifier: GPL-2.0
"""UC: no acknowledgement, and a bad message costs only itself."""

import pytest
from support.names import Access, State, Status, Type, WcOp
from support.requests import fetch_add, pattern, read, send, write
from support.verbs import Qp


@pytest.mark.parametrize("ip", [4, 6])
def test_send_and_write(connect):
    a, b = connect(Type.UC)
    source = a.host.memory(pattern(5001))
    inbox, first, second = (b.host.memory(5001) for _ in range(3))
    b.recv(inbox, times=2)
    a.post(write(source, first), send(source, imm=1), write(source, second, imm=2))
    assert a.scq.statuses(3) == [Status.SUCCESS] * 3
    assert [(c.opcode, c.word, c.byte_len) for c in b.rcq.wait(2)] == [
        (WcOp.RECV, 1, 5001),
        (WcOp.RECV_RDMA_WITH_IMM, 2, 5001),
    ]
    assert inbox.data == first.data == second.data == source.data


def test_a_message_is_taken_at_any_psn(client, server):
    a, b = Qp(client, Type.UC), Qp(server, Type.UC)
    a.connect(b, sq_psn=1000)
    b.connect(a, rq_psn=5)
    b.recv(server.memory(3000))
    a.do(send(client.memory(3000)))
    assert b.rcq.next().byte_len == 3000


def test_a_send_without_a_receive_is_dropped(connect, route):
    a, b = connect(Type.UC)
    deltas = route.deltas()
    a.do(send(a.host.memory(3000), imm=1))
    deltas.expect(out_of_buffer=1, rcvd_pkts=3, sent_pkts=3, send_rnr_err=0)
    b.recv()
    a.do(send(imm=2))
    assert b.rcq.next().word == 2


@pytest.mark.parametrize("fault", ["key", "rights", "too long"])
def test_a_bad_message_is_dropped_and_the_receive_is_kept(connect, route, fault):
    a, b = connect(Type.UC)
    source, target = a.host.memory(pattern(64)), b.host.memory(64, Access.LOCAL_WRITE)
    bad, counter = {
        "key": (write(source, target.but(rkey=target.rkey ^ 1), imm=1), "rx_drop_access"),
        "rights": (write(source, target), "rx_drop_access"),
        "too long": (send(source), "rx_drop_length"),
    }[fault]
    deltas = route.deltas()
    b.recv(target[:8])
    a.post(bad, send(imm=2))
    assert a.scq.statuses(2) == [Status.SUCCESS] * 2
    got = b.rcq.next()
    assert (got.wr_id, got.status, got.word) == (1, Status.SUCCESS, 2)
    assert (b.state, b.events(), target.data) == (State.RTS, [], bytes(64))
    deltas.expect(**{counter: 1})


@pytest.mark.parametrize("operation", [read, fetch_add])
def test_reads_and_atomics_are_invalid(connect, operation):
    a, b = connect(Type.UC)
    assert a.attempt(operation(a.host.memory(8), b.host.memory(8))) == Status.LOC_QP_OP_ERR
    a.wait_state(State.SQE)
