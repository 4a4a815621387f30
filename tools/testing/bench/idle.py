# SPDX-License-Identifier: GPL-2.0
"""What a device costs when its QPs are in RTS, have each sent a message, and now do nothing.

idle/work and idle/timers are the driver's work items and timers that ran. idle/cpu is the time
for which any task of the machine ran, so its "cpu" column shows the same with no device.
"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import rig
import tracing
from traffic import traffic
from trial import Metric, Row, Suite, Trial

QPS = 64
# Long enough for the last message's retransmission timer, of 67 ms, to run out.
SETTLE_SECONDS = 0.5


@dataclass(frozen=True)
class Watched:
    link: rig.Link
    work: tracing.Tally
    timers: tracing.Tally


@contextmanager
def _watched() -> Iterator[Watched]:
    work = tracing.callbacks("workqueue/workqueue_execute_start")
    timers = tracing.callbacks("timer/timer_expire_entry", "timer/hrtimer_expire_entry")
    with rig.dummy(9000) as link, tracing.armed(work, timers) as tallies:
        yield Watched(link, *tallies)


def _busy_nanoseconds() -> int:
    lines = re.findall(r"^cpu\d+ (.*)", Path("/proc/schedstat").read_text(), re.MULTILINE)
    return sum(int(line.split()[6]) for line in lines)


def _load(seconds: int) -> float:
    """Sleep, and return the microseconds in each second for which tasks ran."""
    time.sleep(0.01)  # a task's time is added only when it leaves the CPU
    before = _busy_nanoseconds()
    time.sleep(seconds)
    return (_busy_nanoseconds() - before) / 1000 / seconds


def _with_device(stage: Watched, driver: str, seconds: int) -> list[float]:
    with stage.link.devices(driver), traffic(stage.link) as program:
        program.connect(QPS, 1)
        program.write(64, active=QPS, least=QPS)
        time.sleep(SETTLE_SECONDS)
        work, timers = stage.work(driver), stage.timers(driver)
        load = _load(seconds)
        work, timers = stage.work(driver) - work, stage.timers(driver) - timers
        return [work / seconds, timers / seconds, load]


def _without_device(_stage: Watched, _driver: str, seconds: int) -> list[float]:
    time.sleep(SETTLE_SECONDS)
    return [_load(seconds)]


CPU = Row("idle/cpu", Metric.LOAD)
CALLBACKS = [Row(f"idle/{name}", Metric.PER_SECOND) for name in ("work", "timers")]
SUITE = Suite(
    _watched,
    [
        Trial([*CALLBACKS, CPU], ("roxe", "rxe"), _with_device),
        Trial([CPU], ["cpu"], _without_device),
    ],
)
