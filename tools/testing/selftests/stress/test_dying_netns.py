# SPDX-License-Identifier: GPL-2.0
"""A link and a namespace go at once. Either may delete the device's copy in that namespace."""

import contextlib
import errno
import os
import time
from pathlib import Path

import pytest
from stress.forms import needs_debug_kernel
from support.command import Process, run
from support.lab import inside

pytestmark = needs_debug_kernel

#: The file of a copy that its deletion removes first.
FIRST_TO_GO = "ports/1/gid_attrs/ndevs/0"


@pytest.fixture
def device(alone, lab):
    return lab.link(lab.netdev())


@pytest.fixture
def reference(lab, tmp_path):
    """The one reference to a namespace. Its sysfs, on `tmp_path`, does not hold it."""
    netns = lab.netns()
    with inside(netns):
        run("mount", "-t", "sysfs", "sysfs", tmp_path)
    with open(f"/run/netns/{netns}") as reference:
        run("ip", "netns", "del", netns)
        yield reference
    run("umount", tmp_path)


@pytest.fixture
def copy(device, reference, tmp_path):
    """The device, as that namespace sees it."""
    copy = tmp_path / "class/infiniband" / device.name
    assert (copy / FIRST_TO_GO).exists()
    return copy


def wait_for_deletion_to_begin(copy):
    while (copy / FIRST_TO_GO).exists():  # a nap could outlast the deletion
        pass


@contextlib.contextmanager
def in_time():
    """Skips the test if a task or a file has gone before the block could use it."""
    try:
        yield
    except (FileNotFoundError, ProcessLookupError):
        pytest.skip("the deletion was too quick to be starved")


@contextlib.contextmanager
def busy_cpus():
    """Yields a function that starves a task until the end of the block."""
    with contextlib.ExitStack() as undo:
        for cpu in os.sched_getaffinity(0):
            undo.enter_context(Process("taskset", "-c", cpu, "sh", "-c", "while :; do :; done"))

        def starve(pid):
            os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))
            undo.callback(os.sched_setscheduler, pid, os.SCHED_OTHER, os.sched_param(0))

        yield starve


@pytest.mark.parametrize("removal", ["rdma link del {}", "rmmod roxe"])
def test_the_namespace_outlasts_the_links_removal(device, reference, copy, kernel_log, removal):
    with busy_cpus() as starve:
        remover = Process(*removal.format(device.name).split())
        wait_for_deletion_to_begin(copy)
        with in_time():
            starve(remover.pid)
            copy.stat()
        reference.close()
        time.sleep(15)
    remover.wait()
    assert not kernel_log.trouble()


def test_a_copy_that_outlasts_the_link_gives_errors(device, reference, copy):
    workers = [Path("/proc", pid) for pid in run("pgrep", "kworker/u").split()]
    with busy_cpus() as starve:
        reference.close()
        wait_for_deletion_to_begin(copy)
        for worker in workers:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # idle ones exit
                if "+netns" in (worker / "comm").read_text():
                    starve(int(worker.name))
        run("rdma", "link", "del", device.name)
        for name in ("ports/1/state", "parent"):
            with in_time(), open(copy / name) as file, pytest.raises(OSError) as refusal:
                file.read()
            assert refusal.value.errno == errno.ENODEV
