# SPDX-License-Identifier: GPL-2.0
"""ibv_advise_mr on on-demand regions."""

import ctypes
import errno
import mmap
import os
import struct
from enum import IntEnum

import pytest
from support import native
from support.names import FULL, Access
from support.requests import pattern, read, write
from support.wait import wait_until

PAGE = mmap.PAGESIZE
#: More than the driver fetches at once.
SIZE = (2 << 20) + 8 * PAGE
Advice = IntEnum("Advice", "READ WRITE NO_FAULT", start=0)

same_host = pytest.mark.parametrize("path", ["same-host"])


def advise(host, advice, *spans, wait=True):
    """Returns 0 or an errno. This is the call that the provider makes since rdma-core 59."""
    sges = b"".join(struct.pack("QII", span.addr, span.length, span.lkey) for span in spans)
    pd = native.pointer(host.pd)
    return native.ibverbs.ibv_cmd_advise_mr(pd, int(advice), int(wait), sges, len(spans))


def on_demand(host, size=SIZE, access=FULL, pd=None):
    """Registers memory that has never been touched, and whose pages come one by one."""
    address = host.map(size)
    native.libc.madvise(address, size, mmap.MADV_NOHUGEPAGE)
    return host.register(address, size, access | Access.ON_DEMAND, pd)


def present(span):
    """Returns the numbers of the pages that the process has mapped."""
    pages = ctypes.create_string_buffer(span.length // PAGE)
    assert native.libc.mincore(ctypes.c_void_p(span.addr), ctypes.c_size_t(span.length), pages) == 0
    return [number for number, state in enumerate(pages.raw) if state & 1]


@same_host
@pytest.mark.parametrize("advice", [Advice.READ, Advice.WRITE])
def test_prefetched_pages_need_no_fault(connect, route, advice):
    a, b = connect()
    local, region = a.host.memory(pattern(SIZE)), on_demand(b.host)
    first, second = region[PAGE + 5 : 2 * PAGE + 5], region[4 * PAGE :]
    assert advise(b.host, advice, first, region[:0], second) == 0
    assert present(region) == [1, 2, *range(4, SIZE // PAGE)]

    deltas = route.deltas()
    for part in first, second:
        a.do(read(a.host.memory(part.length), part))
    assert deltas["page_faults"] == 0
    a.do(write(local[: second.length], second))
    assert second.data == local[: second.length].data
    assert (deltas["page_faults"] == 0) == (advice == Advice.WRITE)


@same_host
def test_no_fault_takes_the_pages_that_are_there(connect, route):
    a, b = connect()
    local, region = a.host.memory(pattern(PAGE)), on_demand(b.host, 4 * PAGE)
    written, absent, only_read, last = (region[n * PAGE :][:PAGE] for n in range(4))
    written.fill(b"x")
    last.fill(b"x")
    assert only_read.data == bytes(PAGE)
    assert advise(b.host, Advice.NO_FAULT, region) == 0
    assert present(region) == [0, 2, 3]

    deltas = route.deltas()
    a.do(write(local, written))
    a.do(write(local, last))
    a.do(read(a.host.memory(PAGE), only_read))
    assert deltas["page_faults"] == 0
    a.do(write(local, absent))
    a.do(write(local, only_read))
    deltas.expect(page_faults=2)
    assert region.data == local.data * 4


def test_without_the_flush_flag_the_pages_come_later(host):
    """There are more calls than workers, and one region goes meanwhile."""
    doomed, region = on_demand(host, 16 * SIZE), on_demand(host, 64 * PAGE)
    for _ in range(20):
        assert advise(host, Advice.READ, doomed, wait=False) == 0
    for page in range(64):
        assert advise(host, Advice.WRITE, region[page * PAGE :][:PAGE], wait=False) == 0
    doomed.mr.close()
    wait_until(lambda: len(present(region)) == 64, "the pages")


@pytest.mark.parametrize("wait", [True, False])
def test_bad_advice_fetches_nothing(host, wait):
    good = on_demand(host, PAGE)
    for code, bad in [
        (errno.ENOENT, good.but(lkey=good.lkey ^ 1)),
        (errno.ENOENT, good.but(lkey=0)),
        (errno.EPERM, on_demand(host, PAGE, pd=host.new_pd())),
        (errno.EPERM, on_demand(host, PAGE, Access.REMOTE_READ)),
        (errno.EINVAL, host.memory(PAGE)),
        (errno.EFAULT, good[-1:]),
        (errno.EFAULT, good[: PAGE + 1]),
    ]:
        assert advise(host, Advice.WRITE, good, bad, wait=wait) == code, bad
    huge = on_demand(host, 1 << 30)
    too_many = PAGE * os.sysconf("SC_PHYS_PAGES") // huge.length + 1
    assert advise(host, Advice.READ, good, *[huge] * too_many, wait=wait) == errno.ENOMEM
    assert advise(host, len(Advice), good, wait=wait) == errno.EOPNOTSUPP
    assert present(good) == []


def test_memory_that_cannot_be_faulted_in(host):
    region = on_demand(host, PAGE)
    native.libc.mprotect(region.addr, PAGE, 0)
    results = [advise(host, advice, region) for advice in Advice]
    assert results == [errno.EFAULT, errno.EFAULT, 0]
