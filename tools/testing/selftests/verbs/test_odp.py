# SPDX-License-Identifier: GPL-2.0
"""On-demand paging."""

import mmap

import pytest
from support import native
from support.names import FULL, GRH, Access, Status, Type, e
from support.requests import fetch_add, pattern, read, send, write
from support.wait import wait_until

SIZE = 70_000
PAGE = mmap.PAGESIZE


def on_demand(host, size=SIZE):
    """Registers memory that has never been touched."""
    return host.register(host.map(size + 3) + 3, size, FULL | Access.ON_DEMAND)


def discard(span):
    assert native.libc.madvise(span.addr & -PAGE, span.length, mmap.MADV_DONTNEED) == 0


def test_capabilities(host):
    caps = host.raw.query_device_ex().odp_caps
    two_sided = e.IBV_ODP_SUPPORT_SEND | e.IBV_ODP_SUPPORT_RECV | e.IBV_ODP_SUPPORT_SRQ_RECV
    rc = two_sided | e.IBV_ODP_SUPPORT_WRITE | e.IBV_ODP_SUPPORT_READ | e.IBV_ODP_SUPPORT_ATOMIC
    assert caps.general_caps == e.IBV_ODP_SUPPORT
    assert (caps.rc_odp_caps & rc, caps.ud_odp_caps & two_sided) == (rc, two_sided)


@pytest.mark.parametrize("operation", ["send", "write", "read"])
def test_both_sides_fault_their_pages_in(connect, route, operation):
    a, b = connect()
    local, remote = on_demand(a.host), on_demand(b.host)
    source, target = (remote, local) if operation == "read" else (local, remote)
    request = {"send": send(local), "write": write(local, remote), "read": read(local, remote)}
    b.recv(remote, times=3)
    deltas = route.deltas()
    for seed in range(2):
        source.fill(pattern(SIZE, seed))
        a.do(request[operation])
        assert target.data == pattern(SIZE, seed)
        # The region must let go of these pages, and find the new ones.
        discard(source)
        discard(target)
    target.fill(pattern(SIZE))
    a.do(request[operation])
    assert target.data == bytes(SIZE)
    assert deltas["page_faults"] >= 5


def test_an_atomic_runs_once(connect):
    a, b = connect()
    result, word = on_demand(a.host)[5:13], on_demand(b.host)[5:13]
    a.post(fetch_add(result, word, 7), fetch_add(result, word, 7))
    assert a.scq.statuses(2) == [Status.SUCCESS] * 2
    assert (result.number, word.number) == (7, 14)


def test_a_datagram_waits_for_its_page(connect):
    a, b = connect(Type.UD)
    source, inbox = on_demand(a.host, 1000), on_demand(b.host, GRH + 1000)
    source.fill(pattern(1000))
    b.recv(inbox)
    a.do(send(source, to=a.to(b)))
    assert (b.rcq.next().status, inbox[GRH:].data) == (Status.SUCCESS, source.data)


def test_the_region_follows_a_new_mapping(connect):
    a, b = connect()
    source, target = a.host.memory(pattern(SIZE)), on_demand(b.host)
    a.do(write(source, target))
    native.map_memory(SIZE + 3, mmap.MAP_PRIVATE | native.MAP_FIXED, target.addr - 3)
    a.do(write(source[:100], target))
    assert target.data == source[:100].data + bytes(SIZE - 100)


@pytest.mark.parametrize("change", ["munmap", "mprotect"])
@pytest.mark.parametrize("side", ["local", "remote"])
def test_memory_that_has_gone_fails_only_its_qp(connect, change, side):
    (a, b), (other, _) = connect(), connect()
    local, remote = on_demand(a.host), on_demand(b.host)
    request = read(local, remote) if side == "local" else write(local, remote)
    a.do(request)
    page = ((local if side == "local" else remote).addr + 2 * PAGE) & -PAGE
    if change == "munmap":
        native.libc.munmap(page, PAGE)
    else:
        native.libc.mprotect(page, PAGE, mmap.PROT_READ)
    status = a.attempt(request)
    # The hole is filled again, or the host would later unmap what came to lie there.
    native.map_memory(PAGE, mmap.MAP_PRIVATE | native.MAP_FIXED, page)
    assert status == (Status.LOC_PROT_ERR if side == "local" else Status.REM_ACCESS_ERR)
    other.do(request)


def test_other_qps_run_on_while_pages_are_faulted_in(connect, route):
    (a, b), (c, d) = connect(), connect()
    chunk = 1 << 18
    source, target = a.host.memory(pattern(chunk)), on_demand(b.host, 16 * chunk)
    small = write(c.host.memory(8), d.host.memory(8))
    deltas = route.deltas()
    a.post(*(write(source, target[n * chunk :]) for n in range(16)))
    wait_until(lambda: deltas["page_faults"], "the first fault")
    done = []
    while len(done) < 16:
        c.do(small)
        discard(target[:chunk])
        done += a.scq.poll()
    assert {completion.status for completion in done} == {Status.SUCCESS}
    assert target[chunk:].data == source.data * 15
