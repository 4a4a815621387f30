# SPDX-License-Identifier: GPL-2.0
"""The calls of libc and libibverbs that Python and pyverbs do not offer, and programs in C."""

import ctypes
import functools
import mmap
import os
from ctypes import c_int, c_long, c_size_t, c_void_p
from pathlib import Path

from pyverbs.base import PyverbsCM

from support.command import run

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = c_void_p
libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
libc.munmap.argtypes = [c_void_p, c_size_t]
libc.madvise.argtypes = libc.mprotect.argtypes = [c_void_p, c_size_t, c_int]
ibverbs = ctypes.CDLL("libibverbs.so.1", use_errno=True)

MAP_FIXED = 0x10
MAP_HUGETLB = 0x40000

# Where libibverbs's public structures keep the fields that pyverbs hides.
ASYNC_FD = 268
CHANNEL_FD = 8
MR_KEYS = 36
QP_HANDLE = 48


class AsyncEvent(ctypes.Structure):
    _fields_ = [("element", c_void_p), ("type", c_int)]


def pointer(wrapper: PyverbsCM) -> c_void_p:
    """Return the C object of a context, channel, PD, CQ, QP or SRQ: its wrapper's first field."""
    return c_void_p(c_void_p.from_address(id(wrapper) + PyverbsCM.__basicsize__).value)


def field(wrapper: PyverbsCM, offset: int) -> int:
    return c_int.from_address((pointer(wrapper).value or 0) + offset).value


def map_memory(size: int, flags: int = mmap.MAP_PRIVATE, at: int | None = None) -> int:
    """Map anonymous memory, and return its address."""
    rights = mmap.PROT_READ | mmap.PROT_WRITE
    address: int = libc.mmap(at, size, rights, flags | mmap.MAP_ANONYMOUS, -1, 0)
    if address == c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


@functools.cache
def program(source: str) -> Path:
    """Build a file of the selftests, as in "device/bulk.c". Any user may run the result.

    Compiling is slow under emulation, so scripts/selftests does it first, in $ROXE_PROGRAMS.
    """
    ready = os.environ.get("ROXE_PROGRAMS")
    built = Path(ready or "/run/programs", source).with_suffix("")
    if not ready:
        run("make", "-C", Path(__file__).parents[1], "O=/run/programs", built, timeout=300)
    return built
