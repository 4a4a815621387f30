# SPDX-License-Identifier: GPL-2.0
"""The short and the long form of a stress test, and how its programs are run."""

import re
from dataclasses import dataclass

import pytest
from support import native
from support.command import Process, Word
from support.lab import Route
from support.memory import Cgroup
from support.wait import DEBUG_KERNEL, SLOWDOWN

DAY = 24 * 3600
SHORT = [pytest.mark.timeout(600)]
LONG = [pytest.mark.long, pytest.mark.timeout(DAY)]
short_only = pytest.mark.parametrize("length", [pytest.param("short", marks=SHORT)])
needs_debug_kernel = pytest.mark.skipif(not DEBUG_KERNEL, reason="needs scripts/vm --debug")


@dataclass(frozen=True)
class Form:
    long: bool
    seed: int
    effort: float
    #: Holds every program that the test starts.
    cgroup: Cgroup
    #: What the test has measured, for the summary.
    figures: dict[str, int]

    def size(self, short: int, long: int, scaled: bool = True) -> int:
        """Return how much to do. If `scaled`, the debug kernel does less in the same time."""
        factor = self.effort / (SLOWDOWN if scaled else 1)
        return max(short, int(long * factor)) if self.long else short

    def limit(self, short: int, long: int) -> int:
        """Turn seconds into a limit in ms. The short form's must allow for a slow, busy host."""
        return 1000 * SLOWDOWN * (long if self.long else short)

    def start(
        self, name: str, route: Route, rounds: int, *words: Word, ip: int = 4, netns: str = ""
    ) -> Process:
        """Start one of the programs that rig.h describes."""
        ends = [word for d in (route.client, route.server) for word in (d.name, d.gid_index(ip))]
        command = [native.program(f"stress/{name}.c"), self.seed, rounds, *ends, *words]
        entering = ["nsenter", f"--net=/run/netns/{netns}"] if netns else []
        return Process(*self.cgroup.entering(), *entering, *command)

    def run(self, name: str, route: Route, rounds: int, *words: Word, **options) -> dict[str, int]:
        """Run such a program to its end, and return its figures."""
        with self.start(name, route, rounds, *words, **options) as program:
            output = program.wait(DAY if self.long else 400)
        figures = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", output)}
        self.figures.update(figures)
        return figures
