# SPDX-License-Identifier: GPL-2.0
"""The adapter that a checked program sees. These tests put their own contexts under check."""

import errno

import pytest
from checks.scope import checking
from faults.rules import Rules
from support.names import State, Status
from support.requests import fetch_add, pattern, read, send, write
from support.verbs import Cq, Host, Qp, Srq, join, refused


@pytest.fixture
def checked(host, device):
    """A checked context, beside the unchecked one of `host`. It must get no finding."""
    with checking("--device", device.name) as run, Host(device) as checked:
        yield checked
    assert (run.status, run.findings) == (0, []), str(run)


def capacities(host):
    """Return what creation grants and what queries show, each for a request of 5."""
    qp, srq, cq = Qp(host, depth=5, sge=5, inline=5), Srq(host, 5, sge=5), Cq(host, 5)
    fields = "max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data".split()
    of_qp = [getattr(cap, field) for cap in (qp.granted, qp.query().cap) for field in fields]
    return [*of_qp, srq.granted.max_wr, srq.raw.query().max_wr, srq.raw.query().max_sge, cq.raw.cqe]


def test_capacities_are_exactly_those_asked_for(checked, host):
    assert set(capacities(checked)) == {5}
    assert capacities(host)[0] == capacities(host)[-1] == 7


def test_the_extended_query_shows_the_limits_of_common_hardware(checked, host):
    limits = {"max_sge": 30, "max_srq_sge": 30, "max_qp_rd_atom": 16, "max_qp_init_rd_atom": 16}
    limits |= {"max_qp_wr": 32768, "max_srq_wr": 32767}
    ours, others = (each.raw.query_device_ex().orig_attr for each in (checked, host))
    assert {name: getattr(ours, name) for name in limits} == limits
    assert all(getattr(others, name) > limit for name, limit in limits.items())
    # The plain query cannot tell the two apart, so what it shows must be granted.
    assert Qp(checked, sge=checked.raw.query_device().max_sge).granted.max_send_sge == 32


@pytest.mark.parametrize("shared", [False, True], ids=["qp", "srq"])
def test_a_receive_queue_takes_no_more_than_asked_for(checked, shared):
    srq = Srq(checked, 5) if shared else None
    a, b = join(Qp(checked), Qp(checked, depth=5, srq=srq))
    queue = srq or b
    queue.recv(times=5)
    # Twice round the ring, with one place free at a time.
    for _ in range(16):
        with refused(errno.ENOMEM):
            queue.recv()
        a.do(send())
        assert b.rcq.next().status == Status.SUCCESS
        queue.recv()


def undefined_fields(host):
    """Return those of a WRITE's completion, a SEND's, and a flushed receive's."""
    a, b = join(Qp(host), Qp(host))
    memory = host.memory(64)
    b.recv(memory, times=2)
    lengths = [a.do(request).byte_len for request in (write(memory, memory), send(memory))]
    b.modify(State.ERR)
    good, bad = b.rcq.wait(2)
    assert (good.status, good.byte_len) == (Status.SUCCESS, 64)
    assert (bad.status, bad.wr_id, bad.qp_num) == (Status.WR_FLUSH_ERR, 2, b.number)
    return [*lengths, bad.opcode, bad.byte_len, bad.word, bad.src_qp, bad.flags]


def test_the_seed_decides_the_garbage(device):
    def garbage(seed):
        with checking("--seed", seed, "--device", device.name), Host(device) as checked:
            return undefined_fields(checked)

    first, again, other = map(garbage, (1, 1, 2))
    assert first == again
    assert all(ours != theirs for ours, theirs in zip(first, other, strict=True)), (first, other)


def test_fault_rules_work_on_a_checked_qp(checked, device):
    a, b = join(Qp(checked), Qp(checked))
    request, rules = write(checked.memory(64), checked.memory(64)), Rules(device)
    rules.add(f"qp={a.number} skip=1 status=rem_access_err")
    try:
        a.post(request, request, request)
        assert a.scq.statuses(3) == [Status.SUCCESS, Status.REM_ACCESS_ERR, Status.WR_FLUSH_ERR]
    finally:
        rules.clear()


def test_a_checked_responder_costs_its_peer_no_retry(route, client):
    deltas, data = route.deltas(), pattern(65536)
    with checking("--device", route.server.name) as run, Host(route.server) as server:
        a, b = join(Qp(client), Qp(server), retry_cnt=0, rnr_retry=0)
        source, copy, far = client.memory(data), client.memory(len(data)), server.memory(len(data))
        b.recv(far, times=10)
        mix = [fetch_add(copy[:8], far[:8]), write(source, far), send(source), read(copy, far)]
        for request in mix:
            a.do(request)
        a.post(*mix * 9)
        assert a.scq.statuses(36) == [Status.SUCCESS] * 36
        assert b.rcq.statuses(10) == [Status.SUCCESS] * 10
        assert copy.data == data
    assert (run.status, run.findings) == (0, []), str(run)
    deltas.expect(resent_pkts=0, out_of_sequence=0, duplicate_request=0)
