# SPDX-License-Identifier: GPL-2.0
"""What one CPU can do at best: copy, checksum, and enter the driver."""

import functools
import os
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import rig


def _rate(work: Callable[[], object], size: int, seconds: int) -> float:
    """Repeat work on that many bytes, and return MiB/s."""
    start, done = time.monotonic(), 0
    while (elapsed := time.monotonic() - start) < seconds:
        work()
        done += size
    return done / elapsed / rig.MIB


def copy_rate(size: int, seconds: int) -> float:
    """Let the kernel copy from one set of pages to another, by reading a file in memory."""
    buffer = bytearray(size)
    with tempfile.TemporaryFile(dir="/dev/shm", buffering=0) as file:
        file.write(os.urandom(size))
        return _rate(lambda: os.preadv(file.fileno(), [buffer], 0), size, seconds)


def crc_rate(size: int, seconds: int) -> float:
    """Run zlib's CRC-32. It has the ICRC's polynomial, but is not the kernel's code."""
    data = os.urandom(size)
    return _rate(lambda: zlib.crc32(data), size, seconds)


@functools.cache
def _doorbell_program() -> str:
    program = str(Path(tempfile.mkdtemp(), "doorbell"))
    rig.run("gcc", "-o", program, str(Path(__file__).with_name("doorbell.c")), "-libverbs")
    return program


def doorbell_time(end: rig.End, seconds: int) -> float:
    """Return the microseconds that a doorbell takes when nothing was posted."""
    return float(rig.run(_doorbell_program(), end.device, str(seconds)))
