# SPDX-License-Identifier: GPL-2.0
"""Fixtures for the stress tests. Each test must leave no memory behind."""

import pytest
from stress.forms import LONG, SHORT, Form
from support.lab import Route
from support.memory import Cgroup, leaks
from support.wait import DEBUG_KERNEL, wait_until

#: What a cgroup's processes may leave in the kernel's caches. One ring takes 8 KiB or more.
SLACK = 64 << 10


@pytest.fixture(params=[pytest.param("short", marks=SHORT), pytest.param("long", marks=LONG)])
def length(request):
    return request.param


@pytest.fixture
def form(request, length):
    """The form of the test. In the end, nothing may be left of its programs."""
    seed, effort = map(request.config.getoption, ("seed", "effort"))
    figures = {}
    request.node.user_properties.append(("figures", figures))
    with Cgroup() as cgroup:
        yield Form(length == "long", seed, effort, cgroup, figures)
        if cgroup.kernel_objects() >= SLACK:
            cgroup.refund()
        wait_until(lambda: cgroup.kernel_objects() < SLACK, "the programs' memory to come back")


@pytest.fixture
def facing(lab):
    """A route with one device, and the netdev at the far end of its veth, which has none."""
    near, far = lab.veth(far=lab.netns())
    device = lab.link(near)
    return Route(device, device), far


@pytest.fixture(scope="module", autouse=True)
def no_leaks():
    yield
    if DEBUG_KERNEL:
        assert not leaks()


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        if figures := dict(report.user_properties).get("figures"):
            pairs = " ".join(f"{name}={value}" for name, value in figures.items())
            terminalreporter.write_line(f"{report.head_line}: {report.duration:.0f} s, {pairs}")
