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


def with_reads(host, count):
    qp = Qp(host)
    qp.connect(qp, State.RTR, max_dest_rd_atomic=count)


LIMITS = {
    "max_sge": (30, lambda host, n: Qp(host, sge=n)),
    "max_srq_sge": (30, lambda host, n: Srq(host, sge=n)),
    "max_qp_wr": (32768, lambda host, n: Qp(host, depth=n, recv_depth=1, sge=1)),
    "max_srq_wr": (32768, lambda host, n: Srq(host, n)),
    "max_qp_rd_atom": (16, with_reads),
}


@pytest.mark.parametrize("name", LIMITS)
def test_the_limits_are_those_of_common_hardware(checked, host, name):
    limit, create = LIMITS[name]
    assert getattr(checked.raw.query_device(), name) == limit
    create(checked, limit)
    with refused(errno.EINVAL):
        create(checked, limit + 1)

    assert getattr(host.raw.query_device(), name) > limit
    create(host, limit + 1)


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
        round = [fetch_add(copy[:8], far[:8]), write(source, far), send(source), read(copy, far)]
        for request in round:
            a.do(request)
        a.post(*round * 9)
        assert a.scq.statuses(36) + b.rcq.statuses(10) == [Status.SUCCESS] * 46
        assert copy.data == data
    assert (run.status, run.findings) == (0, []), str(run)
    deltas.expect(resent_pkts=0, out_of_sequence=0, duplicate_request=0)
