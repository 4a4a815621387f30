# SPDX-License-Identifier: GPL-2.0
"""On-demand regions over memory that is not plain and anonymous."""

import contextlib
import ctypes
import mmap
import os

import pytest
from support import native
from support.names import FULL, Access, Status
from support.requests import pattern, read, write

PAGE = mmap.PAGESIZE
MADV_PAGEOUT = 21
SYS_MEMFD_SECRET = 447


@contextlib.contextmanager
def shared(host, fd, size):
    """Maps a file and registers it on demand."""
    os.ftruncate(fd, size)
    with mmap.mmap(fd, size) as mapping:
        os.close(fd)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        yield host.register(address, size, FULL | Access.ON_DEMAND)


def test_a_write_to_a_clean_page_survives_reclaim(connect):
    a, b = connect()
    size = 64 * PAGE
    source = a.host.memory(pattern(size))
    with shared(b.host, os.memfd_create("odp"), size) as target:
        # Reading a hole maps a clean page that may be written without another fault.
        assert target.data == bytes(size)
        a.do(write(source, target))
        assert native.libc.madvise(target.addr, size, MADV_PAGEOUT) == 0
        assert target.data == source.data


def test_a_refused_range_does_not_fail_another_qp(connect):
    (a, b), (other, _) = connect(), connect()
    source = a.host.memory(pattern(3 * PAGE))
    target = b.host.register(b.host.map(3 * PAGE), 3 * PAGE, FULL | Access.ON_DEMAND)
    assert native.libc.mprotect(target.addr, PAGE, mmap.PROT_READ) == 0
    assert a.attempt(write(source, target)) == Status.REM_ACCESS_ERR
    other.do(read(source[:8], target))
    other.do(write(source[:8], target[2 * PAGE :]))


def test_secret_memory_is_refused(connect):
    fd = native.libc.syscall(SYS_MEMFD_SECRET, 0)
    if fd < 0:
        pytest.skip("the kernel has no memfd_secret")
    a, b = connect()
    with shared(b.host, fd, PAGE) as secret:
        secret.fill(b"secret")
        inbox = a.host.memory(6)
        assert a.attempt(read(inbox, secret)) == Status.REM_ACCESS_ERR
        assert inbox.data == bytes(6)
