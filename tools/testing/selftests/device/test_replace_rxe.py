# SPDX-License-Identifier: GPL-2.0
"""Standing in for Soft-RoCE: the parameter, the modprobe.d snippet, and the kernel's selftests."""

import os
import re
from pathlib import Path

import pytest
from support.command import Process, rdma, run, run_failing
from support.lab import load, loaded, unload
from support.wait import wait_until

SWITCH = Path(__file__).resolve().parents[4] / "packaging/sbin/roxe-replace-rxe"
KERNEL_SELFTESTS = Path(os.environ["ROXE_KERNEL_SOURCE"], "tools/testing/selftests/rdma")


def adding(netdev):
    return "rdma", "link", "add", "rxe0", "type", "rxe", "netdev", netdev.name


def description():
    return Path("/sys/class/infiniband/rxe0/node_desc").read_text().strip()


def drivers():
    return [driver for driver in ("roxe", "rxe") if loaded(driver)]


def files():
    """Return the names in rxe0's sysfs directory, but for the GID tables, whose lengths differ."""
    top = "/sys/class/infiniband/rxe0/"
    return set(run("find", top, "-name", "gid*", "-prune", "-o", "-printf", "%P\n").split())


@pytest.fixture
def snippet(alone):
    run(SWITCH, "on")
    yield
    run(SWITCH, "off")


def test_type_rxe_is_served_only_by_choice_and_with_all_of_its_files(alone, lab, kernel_log):
    netdev = lab.netdev()
    load("roxe")
    run(*adding(netdev))
    assert (description(), drivers()) == ("rxe", ["roxe", "rxe"])
    theirs = files()
    assert {"parent", "ports/1/hw_counters/sent_pkts"} <= theirs

    unload("roxe")
    assert "busy" in run_failing("modprobe", "roxe", "replace_rxe=1")
    kernel_log.wait_for("roxe: .*replace_rxe.*rmmod rdma_rxe")
    assert (description(), drivers()) == ("rxe", ["rxe"])

    unload("rxe")
    run("modprobe", "roxe", "replace_rxe=1")
    run(*adding(netdev))
    assert (description(), drivers()) == ("roxe", ["roxe"])
    # rxe has files for unicast and multicast packets, but counts nothing in them.
    assert [name for name in theirs - files() if "cast_" not in name] == []


def test_rdma_rxe_is_kept_out_until_roxe_goes(alone, lab, kernel_log):
    run("modprobe", "roxe", "replace_rxe=1")
    run(*adding(lab.netdev()))
    assert "busy" in run_failing("modprobe", "rdma_rxe")
    kernel_log.wait_for("roxe: .*rdma_rxe.*rmmod roxe")
    assert (description(), drivers()) == ("roxe", ["roxe"])
    unload("roxe")
    load("rxe")
    assert drivers() == ["rxe"]


@pytest.mark.slow
def test_the_snippet_leads_rxes_commands_to_roxe(snippet, lab):
    run(*adding(lab.netdev()))
    run("modprobe", "rdma_rxe")
    assert (description(), drivers()) == ("roxe", ["roxe"])
    run("modprobe", "-r", "rdma_rxe")
    assert (rdma("link", "show"), drivers()) == ([], [])
    run("modprobe", "rdma_rxe")
    assert drivers() == ["roxe"]

    assert "rmmod roxe" in run(SWITCH, "OFF")
    unload("roxe")
    run("modprobe", "rdma_rxe")
    assert drivers() == ["rxe"]
    assert "rmmod rdma_rxe" in run(SWITCH, "on")
    assert "on, off or status" in run_failing(SWITCH, "maybe")


# Some of them give a server one second to start, which a busy host may not allow.
@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("script", sorted(path.name for path in KERNEL_SELFTESTS.glob("*.sh")))
def test_the_kernels_selftest(snippet, kernel_log, script):
    # One of them changes the namespace mode, which takes the last test's namespaces to be gone.
    def has_one_namespace():
        with Process("rdma", "system", "set", "netns", "exclusive") as attempt:
            attempt.wait(check=False)
        return attempt.status == 0

    wait_until(has_one_namespace, "other namespaces to go")
    run("rdma", "system", "set", "netns", "shared")
    Path("/sys/kernel/tracing/trace").write_text("")
    Path("/sys/kernel/tracing/events/module/module_load/enable").write_text("1")
    try:
        output = run("bash", KERNEL_SELFTESTS / script, timeout=500)
    finally:
        Path("/sys/kernel/tracing/events/module/module_load/enable").write_text("0")
    print(output)

    loads = re.findall(r"module_load: (\w+)", Path("/sys/kernel/tracing/trace").read_text())
    assert "roxe" in loads and "rdma_rxe" not in loads
    # Debian 13's `rdma dev set` cannot move and rename in one command.
    skipped = re.findall(r"^ok \d+ (.*) # SKIP", output, re.MULTILINE)
    assert set(skipped) <= {"move with requested destination name succeeds"}
