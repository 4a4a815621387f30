# SPDX-License-Identifier: GPL-2.0
"""Where the kernel's memory goes: cgroups, its own totals, and kmemleak."""

import itertools
import re
import time
from pathlib import Path
from typing import Self

from support.command import Word, run
from support.wait import DEBUG_KERNEL

_ROOT = Path("/sys/fs/cgroup")
_serial = itertools.count(1)
KMEMLEAK = Path("/sys/kernel/debug/kmemleak")
#: A radix_tree_insert() that fails halfway leaves empty nodes, which uverbs_destroy_api() never
#: frees. Any driver's registration can meet that.
_LEAK_OF_IB_UVERBS = re.compile(r"radix_tree_insert\S+\s+uapi_merge_def")


def table(file: Path | str) -> dict[str, int]:
    """Read a file such as /proc/meminfo, whose lines start with a name and a number."""
    rows = map(str.split, Path(file).read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


class Cgroup:
    """A cgroup with the memory and rdma controllers, for the length of a `with` block."""

    def __init__(self) -> None:
        (_ROOT / "cgroup.subtree_control").write_text("+memory +rdma")
        self.path = _ROOT / f"roxe{next(_serial)}"
        self.path.mkdir()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pid in (self.path / "cgroup.procs").read_text().split():
            (_ROOT / "cgroup.procs").write_text(pid)
        self.path.rmdir()

    def set(self, file: str, value: object) -> None:
        (self.path / file).write_text(str(value))

    def entering(self) -> list[Word]:
        """Return the words that run the command after them in this cgroup."""
        return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', self.path / "cgroup.procs"]

    def refund(self) -> None:
        """Drop the charge for bytes that the cgroup has paid for in advance and does not use.

        The kernel settles those at the first allocation after the per-CPU stocks are drained.
        """
        for limit in (0, "max"):
            self.set("memory.high", limit)
        run(*self.entering(), "true")

    def kernel_objects(self) -> int:
        """Return the bytes of rings and of other kernel objects that are charged to it."""
        stat = table(self.path / "memory.stat")
        return stat["kernel"] - stat["slab_reclaimable"]


def kernel_memory() -> int:
    """Return the bytes that the kernel holds and cannot reclaim."""
    for setting in ("4", "2"):  # the first keeps the second out of the log
        Path("/proc/sys/vm/drop_caches").write_text(setting)
    if DEBUG_KERNEL:
        # KASAN holds freed objects in quarantine until their cache is shrunk.
        for cache in {path.resolve() for path in Path("/sys/kernel/slab").iterdir()}:
            (cache / "shrink").write_text("1")
    info = table("/proc/meminfo")
    return (info["SUnreclaim"] + info["VmallocUsed"] + info["Percpu"]) << 10


def leaks() -> str:
    """Return what kmemleak finds that it had not found before. Needs the debug kernel."""
    # It reports an object that is five seconds old, and has not changed since the scan before.
    time.sleep(5)
    for _ in range(2):
        KMEMLEAK.write_text("scan")
    report = KMEMLEAK.read_text()
    KMEMLEAK.write_text("clear")
    objects = re.split("(?=unreferenced object)", report)
    return "".join(text for text in objects if not _LEAK_OF_IB_UVERBS.search(text))
