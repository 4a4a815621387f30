# SPDX-License-Identifier: GPL-2.0
"""Each detector of the debug kernel finds a bug that tools/testing/planted commits on purpose.

The reports fail the guest's run, so `scripts/stress detectors` gives these a guest of their own.
"""

import functools
import os
from pathlib import Path

import pytest
from stress.forms import LONG
from support.command import run
from support.memory import leaks

MODULE = os.environ.get("ROXE_PLANTED")
pytestmark = [*LONG, pytest.mark.skipif(not MODULE, reason="needs scripts/stress detectors")]

HUNG_TASK = {"/proc/sys/kernel/hung_task_timeout_secs": 2}
LOCKUP = {"/proc/sys/kernel/watchdog_thresh": 2}
WORK = {"/sys/module/workqueue/parameters/watchdog_thresh": 2}

#: In the module's order. Lockdep comes first, since any other report switches it off.
BUGS = {
    "lock_inversion": ("possible circular locking dependency", {}),
    "sleep_in_atomic": ("sleeping function called from invalid context", {}),
    "free_of_active_timer": ("ODEBUG: free active", {}),
    "use_after_free": (r"KASAN: slab-use-after-free in .*planted", {}),
    "leak": (None, {}),
    "hung_task": (r"task insmod:\d+ blocked for more than", HUNG_TASK),
    "soft_lockup": ("BUG: soft lockup", LOCKUP),
    "stalled_work": ("BUG: workqueue lockup", WORK),
    "hard_lockup": ("hard LOCKUP", LOCKUP),
}


@pytest.fixture(scope="module")
def no_leaks():
    """Replaces the check after the last test, which may find more of the planted leak."""


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_reported(request, kernel_log, bug):
    report, thresholds = BUGS[bug]
    for name, seconds in thresholds.items():
        request.addfinalizer(functools.partial(Path(name).write_text, Path(name).read_text()))
        Path(name).write_text(str(seconds))
    run("insmod", MODULE, f"bug={list(BUGS).index(bug)}")
    request.addfinalizer(functools.partial(run, "rmmod", "planted"))
    if report:
        assert kernel_log.wait_for(report) and kernel_log.trouble()
    else:
        assert "[planted]" in leaks()
    kernel_log.forget()
