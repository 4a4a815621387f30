# SPDX-License-Identifier: GPL-2.0
"""Packet faults, from which the real transport recovers."""

import re
import time
from pathlib import Path

import pytest
from support.names import State, Status, Type
from support.requests import fetch_add, pattern, read, send, write
from support.tools import rping
from support.verbs import Cq, Qp

#: Four packets.
DATA = pattern(4096)


@pytest.mark.parametrize(
    ("action", "counters"),
    [
        ("drop", {"out_of_seq_request": 1, "packet_seq_err": 1, "rx_icrc_encapsulated": 0}),
        ("corrupt", {"out_of_seq_request": 1, "packet_seq_err": 1, "rx_icrc_encapsulated": 1}),
        ("duplicate", {"duplicate_request": 1, "resent_pkts": 0}),
    ],
)
def test_a_write_survives(rules, route, connect, action, counters):
    a, b = connect()
    target, deltas = b.host.memory(len(DATA)), route.deltas()
    rules.add(f"qp={a.number} op=write skip=1 {action}")
    a.do(write(a.host.memory(DATA), target))
    assert target.data == DATA
    deltas.expect(injected_faults=1, rx_write_requests=1, **counters)


def test_a_marked_packet_arrives_and_draws_a_cnp(rules, route, connect):
    a, b = connect()
    target, deltas = b.host.memory(len(DATA)), route.deltas()
    rules.add(f"qp={a.number} op=write skip=1 mark")
    a.do(write(a.host.memory(DATA), target))
    assert target.data == DATA
    deltas.expect(injected_faults=1, np_ecn_marked_roce_packets=1, np_cnp_sent=1, resent_pkts=0)


def test_a_lost_read_response_is_asked_for_again(far_rules, route, connect):
    a, b = connect()
    target, deltas = a.host.memory(len(DATA)), route.deltas()
    far_rules.add(f"qp={b.number} op=read_response skip=1 drop")
    a.do(read(target, b.host.memory(DATA)))
    assert target.data == DATA
    deltas.expect(injected_faults=1, implied_nak_seq_err=1)


def test_an_atomic_whose_answer_is_lost_runs_once(far_rules, route, connect):
    a, b = connect(timeout=16)
    counter, deltas = b.host.memory(8), route.deltas()
    far_rules.add(f"qp={b.number} op=atomic_ack drop")
    a.do(fetch_add(a.host.memory(8), counter))
    assert counter.number == 1
    assert deltas["local_ack_timeout_err"] >= 1 and deltas["duplicate_request"] >= 1


def test_losing_every_packet_uses_up_the_retries(rules, route, connect):
    a, _ = connect(timeout=8, retry_cnt=3)
    deltas = route.deltas()
    rules.add(f"qp={a.number} times=all drop")
    assert a.attempt(send()) == Status.RETRY_EXC_ERR
    deltas.expect(injected_faults=4, local_ack_timeout_err=3, retry_exceeded_err=1)


@pytest.mark.parametrize(
    ("kind", "rule", "arrivals"),
    [
        (Type.UC, "skip=1 drop", [1, 3, 4]),
        (Type.UD, "skip=1 drop", [1, 3, 4]),
        (Type.UD, "skip=1 duplicate", [1, 2, 2, 3, 4]),
        (Type.UD, "skip=1 reorder", [1, 3, 2, 4]),
        (Type.UD, "times=all reorder", [2, 1, 4, 3]),
    ],
)
def test_unreliable_qps_see_the_fault(rules, connect, kind, rule, arrivals):
    a, b = connect(kind)
    b.recv(b.host.memory(64), times=8)
    to = a.to(b) if kind == Type.UD else None
    rules.add(f"qp={a.number} {rule}")
    a.post(*(send(imm=number, to=to) for number in (1, 2, 3, 4)))
    assert [wc.word for wc in b.rcq.wait(len(arrivals))] == arrivals
    assert not b.rcq.poll()


@pytest.mark.parametrize(("action", "seconds"), [("delay=300ms", 0.3), ("reorder", 0.05)])
def test_a_held_packet_leaves_by_itself(rules, connect, action, seconds):
    a, b = connect(timeout=0)
    b.recv()
    rules.add(f"qp={a.number} {action}")
    start = time.monotonic()
    a.post(send())
    rules.clear()
    assert a.scq.statuses(1) == [Status.SUCCESS]
    assert time.monotonic() - start >= seconds


@pytest.mark.parametrize("path", ["same-host"])
def test_held_packets_are_bounded_and_a_reset_frees_them(rules, route, client):
    qp = Qp(client, Type.UD, depth=1030, scq=Cq(client, 1030)).connect()
    deltas, request = route.deltas(), send(to=qp.to(qp))
    rules.add(f"qp={qp.number} times=all delay=60s")
    for rounds in (1, 2):
        qp.post(*[request.unsignalled()] * 1029, request)
        qp.scq.next()
        deltas.expect(tx_drop_refused=6 * rounds, rcvd_pkts=0)
        qp.modify(State.RESET)
        qp.connect()


@pytest.mark.parametrize("path", ["same-host"])
def test_only_selected_connections_leave_the_direct_path(rules, connect):
    def goes_as_packets(a, b):
        before = loopback.read_text()
        a.do(write(a.host.memory(8), b.host.memory(8)))
        return loopback.read_text() != before

    loopback = Path("/sys/class/net/lo/statistics/tx_packets")
    selected, other = connect(), connect()
    rules.add(f"qp={selected[1].number} op=ack skip=1 delay=1us")
    assert not goes_as_packets(*other)
    assert [goes_as_packets(*selected) for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize("path", ["wire"])
@pytest.mark.parametrize("packets", ["requests", "responses"])
@pytest.mark.parametrize(
    ("rule", "batched"),
    [
        pytest.param("qp=999999 drop", True, id="another QP"),
        pytest.param("comm=another drop", True, id="another program"),
        pytest.param("qp={qp} duplicate", True, id="spent"),
        pytest.param("qp={qp} skip=9999 status=general_err", True, id="request fault"),
        pytest.param("op=create_srq errno=ENOMEM", True, id="call fault"),
        pytest.param("qp={qp} skip=9999 drop", False, id="live"),
    ],
)
def test_only_a_live_packet_rule_ends_a_qps_batches(rules, route, connect, packets, rule, batched):
    a, b = connect()
    count, data = 256, pattern(256 * 1024)
    source, target = a.host.memory(data), b.host.memory(len(data))
    rules.add(rule.format(qp=a.number))
    # This packet spends a rule that is due at once.
    a.do(write((), target))

    # The netdev counts a batch as one packet.
    sent = Path("/sys/class/net", route.client.netdev.name, "statistics/tx_packets")
    before = int(sent.read_text())
    if packets == "requests":
        a.do(write(source, target))
    else:
        b.do(read(target, source))
    skbs = int(sent.read_text()) - before
    assert target.data == data
    if batched:
        assert skbs < count / 2
    else:
        assert skbs >= count


def test_data_is_intact_under_every_fault_at_once(rules, far_rules, connect):
    a, b = connect(timeout=16)
    data = pattern(256 << 10)
    there, back = b.host.memory(len(data)), a.host.memory(len(data))
    actions = ["drop", "duplicate", "reorder", "corrupt", "delay=1ms"]
    for side, qp in [(rules, a), (far_rules, b)]:
        side.add(*(f"qp={qp.number} chance=4% times=4 {action}" for action in actions))
    a.do(write(a.host.memory(data), there), timeout=60)
    a.do(read(back, there), timeout=60)
    assert back.data == data
    assert all(rules.hits() + far_rules.hits())


def test_packets_are_selected_by_their_requests_size_and_by_peer(rules, route, connect):
    a, b = connect()
    peer = route.server.address()
    rules.add("peer=192.0.2.1 times=all drop", f"peer={peer} size=3000 times=all duplicate")
    for size in (2999, 3000, 3001):
        a.do(write(a.host.memory(size), b.host.memory(size)))
    assert rules.hits() == [0, 3]


def test_cm_messages_are_selected_by_port_and_by_their_process(rules, far_rules, route):
    ours, theirs = ["cm_request", "cm_ready", "cm_disconnect"], ["cm_reply"]
    for side, ops in [(rules, ours), (far_rules, theirs)]:
        side.add(*(f"port={port} op={op} delay=1ms" for op in ops for port in (7175, 7174)))
    rules.add("qp=1 comm=other delay=1ms", "qp=1 comm=rping times=all chance=0% drop")
    assert "ping data" in rping(route, count=1)
    listing = rules.path.read_text() + far_rules.path.read_text()
    for op in ours + theirs:
        assert f"port=7174 op={op} times=1 delay=1ms # hits=1 " in listing
        assert f"port=7175 op={op} times=1 delay=1ms # hits=0 matches=0" in listing
    assert "comm=other times=1 delay=1ms # hits=0" in listing
    assert re.search("comm=rping .* matches=[1-9]", listing)
