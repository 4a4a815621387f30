# SPDX-License-Identifier: GPL-2.0
"""A namespace that ends while ib_core is taking a device out of that namespace's sysfs."""

import os
import time

import pytest
from stress.forms import needs_debug_kernel
from support.command import Process, run
from support.lab import inside
from support.wait import wait_until

pytestmark = needs_debug_kernel
ON_ONE_CPU = ["taskset", "-c", 1]


@pytest.fixture
def bystander(lab, tmp_path):
    """The one reference to a namespace, and that namespace's sysfs, which does not hold it."""
    netns = lab.netns()
    with inside(netns):
        run("mount", "-t", "sysfs", "sysfs", tmp_path)
    with open(f"/run/netns/{netns}") as reference:
        run("ip", "netns", "del", netns)
        yield reference, tmp_path
    run("umount", tmp_path)


@pytest.mark.parametrize("removal", ["rdma link del {}", "rmmod roxe"])
def test_the_namespace_outlasts_the_removal(alone, lab, bystander, kernel_log, removal):
    (reference, sysfs), device = bystander, lab.link(lab.netdev())
    copy = sysfs / "class/infiniband" / device.name
    first_to_go = copy / "ports/1/gid_attrs/ndevs/0"
    assert first_to_go.exists()
    with (
        Process(*ON_ONE_CPU, "sh", "-c", "while :; do :; done") as hog,
        Process(*ON_ONE_CPU, *removal.format(device.name).split()) as remover,
    ):
        # Starve the removal once it has begun on the copy, and let the namespace overtake it.
        wait_until(lambda: not first_to_go.exists(), "the removal to begin")
        os.sched_setscheduler(remover.pid, os.SCHED_IDLE, os.sched_param(0))
        reference.close()
        time.sleep(15)
        assert remover.status is None
        hog.kill()
        remover.wait()
    assert not kernel_log.trouble()
