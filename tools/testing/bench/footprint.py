# SPDX-License-Identifier: GPL-2.0
"""The kernel memory of an idle RC QP and of an MR, from how much the whole kernel's grows.

That finds memory whichever allocator it came from, and whether or not a cgroup was charged.
"""

import array
import itertools
import math
import mmap
import re
import time
from dataclasses import dataclass
from pathlib import Path

import rig
from rig import KIB, MIB
from traffic import Traffic, traffic
from trial import Metric, Row, Trial

PAGE = mmap.PAGESIZE
QPS = 512
# These send queues have 4 and 8 slots, and either's ring is one page.
SHALLOW, DEEP = 3, 7
# What the memory manager keeps for each mapping, in a process or in the kernel.
MAPPING_CACHES = ("vm_area_struct", "maple_node", "vmap_area")
MR_BYTES, MRS = 32 * MIB, 32
# A page of the core's scatter list has this many entries, and a link to the next.
SCATTER_ENTRIES = PAGE // 32 - 1


@dataclass(frozen=True)
class Usage:
    """Bytes of kernel memory."""

    total: int
    #: The part that is page tables and descriptions of mappings.
    mappings: int


def _usage() -> Usage:
    """Take what is neither free nor a program's, and count slabs by their live objects."""
    Path("/proc/sys/vm/stat_refresh").write_text("1")
    meminfo, zones, slabs = (
        Path(f"/proc/{name}info").read_text() for name in ("mem", "zone", "slab")
    )
    size = {name: int(kib) * KIB for name, kib in re.findall(r"(\w+): +(\d+) kB", meminfo)}
    total = size["MemTotal"] - sum(size[n] for n in ("MemFree", "AnonPages", "Cached", "Buffers"))
    total -= PAGE * sum(map(int, re.findall(r"count: +(\d+)", zones)))  # free, but held by a CPU
    mappings = size["PageTables"]
    for cache in map(str.split, slabs.splitlines()[2:]):
        live = int(cache[1]) * int(cache[3])
        total += live - int(cache[5]) * int(cache[14]) * PAGE
        mappings += live * (cache[0] in MAPPING_CACHES)
    return Usage(total, mappings)


def _settled_usage() -> Usage:
    """Wait for deferred frees to end, and have the slabs give up the objects that CPUs hold."""
    caches = [path for path in Path("/sys/kernel/slab").iterdir() if not path.is_symlink()]
    deadline, last = time.monotonic() + rig.TIME_LIMIT, None
    while time.monotonic() < deadline:
        for cache in caches:
            (cache / "shrink").write_text("1")
        usage = _usage()
        if last and abs(usage.total - last.total) <= 4 * PAGE:
            return usage
        last = usage
        time.sleep(0.1)
    raise rig.RunError("the kernel's use of memory does not settle")


def _ring_bytes(program: Traffic) -> int:
    maps = Path(f"/proc/{program.process.pid}/maps").read_text()
    spans = re.findall(r"^(\w+)-(\w+) .*/uverbs\d+$", maps, re.MULTILINE)
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def _qp(link: rig.Link, driver: str, _seconds: int) -> list[float]:
    """Return the bytes of a QP in RTS: all of them, and those that the target is about.

    The second figure leaves out the pages of the rings that the process maps, and the cost of
    mapping them. The QPs ask for no replay slots. The private copy of a ring grows with its
    slots, so QPs of two depths give by extrapolation the size of one that has none.
    """
    with link.devices(driver), traffic(link) as program:
        program.connect(2, DEEP)  # what only the first QP needs
        totals, rests = [], []
        for depth in (None, SHALLOW, DEEP):
            if depth:
                program.connect(QPS, depth)
            rings, usage = _ring_bytes(program), _settled_usage()
            totals.append(usage.total)
            rests.append(usage.total - usage.mappings - rings)
    shallow, deep = ((after - before) / QPS for before, after in itertools.pairwise(rests))
    return [(totals[1] - totals[0]) / QPS, 2 * shallow - deep]


def _scatter_list_bytes(program: Traffic, address: int) -> int:
    """Return the size of the core's list for an MR: an entry for each physically contiguous run."""
    frames = array.array("Q")
    with open(f"/proc/{program.process.pid}/pagemap", "rb") as pagemap:
        pagemap.seek(address // PAGE * frames.itemsize)
        frames.fromfile(pagemap, MR_BYTES // PAGE)
    runs = 1 + sum(after != before + 1 for before, after in itertools.pairwise(frames))
    return math.ceil(runs / SCATTER_ENTRIES) * PAGE


def _mr(link: rig.Link, driver: str, _seconds: int) -> list[float]:
    """Return the bytes for each page of large MRs in small pages, less the core's scatter list."""
    with link.devices(driver), traffic(link) as program:
        address = program.map(MR_BYTES)
        program.register(1)  # pinning may move pages
        core = _scatter_list_bytes(program, address)
        before = _settled_usage()
        program.register(MRS)
        grown = _settled_usage().total - before.total
    return [(grown / MRS - core) / (MR_BYTES // PAGE)]


QP = Trial([Row(f"memory/{n}", Metric.BYTES) for n in ("qp-total", "qp")], ("roxe", "rxe"), _qp)
MR = Trial([Row("memory/mr-page", Metric.BYTES)], ("roxe", "rxe"), _mr)
