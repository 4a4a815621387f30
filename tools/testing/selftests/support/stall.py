# SPDX-License-Identifier: GPL-2.0
"""On-demand memory whose page faults block until a test lets them go on."""

import contextlib
import ctypes
import mmap
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from support.command import run
from support.names import FULL, Access
from support.requests import Span
from support.verbs import Host

DISK_SIZE = 1 << 20
_NAME = "roxe-stall"


def _dmsetup(verb: str, *words: str) -> str:
    return run("dmsetup", "--noudevsync", verb, _NAME, *words).strip()


@contextlib.contextmanager
def suspendable_disk() -> Iterator[Path]:
    """Make the device-mapper disk that `stalled` needs."""
    run("modprobe", "-a", "loop", "dm_mod")
    with contextlib.ExitStack() as undo:
        file = undo.enter_context(tempfile.NamedTemporaryFile())
        file.truncate(DISK_SIZE)
        loop = run("losetup", "--find", "--show", file.name).strip()
        undo.callback(run, "losetup", "--detach", loop)
        _dmsetup("create", "--table", f"0 {DISK_SIZE // 512} linear {loop} 0")
        undo.callback(_dmsetup, "remove")
        yield Path("/dev", _dmsetup("info", "--columns", "--noheadings", "-o", "blkdevname"))


@contextlib.contextmanager
def _registered_by_a_child(host: Host, address: int, size: int) -> Iterator[Span]:
    """Register a shared mapping in the host's PD, through a child's address space.

    A fault holds the mmap lock of the process that registered the region. Were that this one,
    its next mmap() would wait for the stall that only it can end.
    """

    def hold() -> None:
        ours.close()
        span = host.register(address, size, FULL | Access.ON_DEMAND)
        theirs.send((span.lkey, span.rkey))
        theirs.poll(None)
        span.mr.close()

    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=hold)
    with theirs:
        child.start()
    try:
        yield Span(address, size, *ours.recv(), mr=None)
    finally:
        ours.close()
        child.join()


@dataclass
class Stall:
    #: Reading its `data` blocks too, until the release.
    memory: Span
    held: bool = True

    def release(self) -> None:
        if self.held:
            _dmsetup("resume")
            self.held = False


@contextlib.contextmanager
def stalled(disk: Path, host: Host, content: int | bytes) -> Iterator[Stall]:
    """Register that many zeroes, or those bytes, on pages that a suspended disk has to read."""
    data = bytes(content)
    with disk.open("r+b", buffering=0) as file:
        file.write(data)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with mmap.mmap(file.fileno(), len(data)) as mapping:
            address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
            with _registered_by_a_child(host, address, len(data)) as memory:
                stall = Stall(memory)
                try:
                    _dmsetup("suspend", "--nolockfs")
                    yield stall
                finally:
                    stall.release()
