# SPDX-License-Identifier: GPL-2.0
"""Where the kernel's memory goes: cgroups, its own totals, and kmemleak."""

import itertools
import time
from pathlib import Path
from typing import Self

from support.command import Word

_ROOT = Path("/sys/fs/cgroup")
_serial = itertools.count(1)
KMEMLEAK = Path("/sys/kernel/debug/kmemleak")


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

    def kernel_objects(self) -> int:
        """Return the bytes of rings and of other kernel objects that are charged to it."""
        stat = table(self.path / "memory.stat")
        return stat["kernel"] - stat["slab_reclaimable"]


def kernel_memory() -> int:
    """Return the bytes that the kernel holds and cannot reclaim."""
    Path("/proc/sys/vm/drop_caches").write_text("2")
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
    return report
