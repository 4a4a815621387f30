# SPDX-License-Identifier: GPL-2.0
"""Failing each allocation in turn. kmemleak then looks for what the error paths have left."""

import errno
import itertools
import os
import socket
import struct
from pathlib import Path

import pytest
from stress.forms import needs_debug_kernel
from support.command import Process, rdma, run
from support.lab import Route, load
from support.tools import pingpong
from support.wait import wait_until

pytestmark = needs_debug_kernel

NETLINK_RDMA, NEWLINK = 20, 5 << 10 | 3
REQUEST_WITH_ACK = 5
DEV_NAME, NDEV_NAME, LINK_TYPE = 2, 51, 65


@pytest.fixture(autouse=True)
def any_allocation_may_fail():
    """The defaults spare allocations that may sleep, and print a call trace for each fault."""
    for file in [
        *(f"{kind}/verbose" for kind in ("failslab", "fail_page_alloc", "fail_usercopy")),
        *(f"{kind}/ignore-gfp-wait" for kind in ("failslab", "fail_page_alloc")),
        *(f"fail_page_alloc/{name}" for name in ("ignore-gfp-highmem", "min-order")),
    ]:
        Path("/sys/kernel/debug", file).write_text("0")


@pytest.mark.parametrize("path", ["same-host", "loopback"])
def test_every_verb(form, route):
    before = rdma("resource", "show", route.client.name)
    got = form.run("allocations", route, 1 if form.long else 4)
    assert got["refused"] > got["verbs"] > 25
    wait_until(lambda: rdma("resource", "show", route.client.name) == before, "the objects to go")


def add_link(name, netdev, nth):
    """Returns the errno, and whether the call had an `nth` allocation to fail."""
    body = b""
    for kind, text in [(DEV_NAME, name), (LINK_TYPE, "roxe"), (NDEV_NAME, netdev.name)]:
        body += struct.pack(f"HH{len(text) + 4 & ~3}s", 5 + len(text), kind, text.encode())
    request = struct.pack("IHH8x", 16 + len(body), NEWLINK, REQUEST_WITH_ACK) + body
    with (
        socket.socket(
            socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, NETLINK_RDMA
        ) as nl,
        open("/proc/thread-self/fail-nth", "r+b", buffering=0) as fail_nth,
    ):
        nl.bind((0, 0))
        fail_nth.write(b"%d" % nth)
        try:
            nl.send(request)
            spent = int(os.pread(fail_nth.fileno(), 16, 0)) == 0
            fail_nth.write(b"0")
            return -struct.unpack_from("i", nl.recv(4096), 16)[0], spent
        except OSError as error:
            return error.errno, True


def test_link_creation(form, alone, lab):
    netdev, refused = lab.netdev(), 0
    exists = Path("/sys/class/infiniband/frail").exists
    load("roxe")
    # The driver's own allocations come first. Most of the rest make sysfs files for 256 GIDs.
    early, late = (1, max(1, round(8 / form.effort))) if form.long else (6, 400)
    places = itertools.chain(range(1 + form.seed % early, 150, early), itertools.count(150, late))
    for tried, nth in enumerate(places, 1):
        error, spent = add_link("frail", netdev, nth)
        if exists():
            # Only the answer may be lost once the link is there.
            assert error in (0, errno.ENOBUFS, errno.EFAULT), nth
            run("rdma", "link", "del", "frail")
        else:
            assert error and spent, nth
            refused += 1
        form.figures.update(faults=tried, last=nth, refused=refused)
        assert os.listdir("/sys/kernel/debug/roxe") == [], nth
        assert ":12B7 " not in Path("/proc/net/udp").read_text(), nth
        if not spent:
            break
    assert refused > 50 / early
    device = lab.link(netdev)
    pingpong(Route(device, device), "rc", "-c", "-n", 3)


@pytest.fixture
def only_96_byte_allocations():
    """The size that serves an ib_port_attr. The number of the other allocations varies."""
    switches = ["/sys/kernel/debug/failslab/cache-filter", "/sys/kernel/slab/kmalloc-96/failslab"]
    Path("/sys/kernel/debug/fail_page_alloc/min-order").write_text("99")
    for switch in switches:
        Path(switch).write_text("1")
    yield
    for switch in switches:
        Path(switch).write_text("0")


def test_link_creation_beside_gid_updates(form, alone, lab, kernel_log, only_96_byte_allocations):
    """ib_core goes on updating the GIDs of a device whose port it could not cache."""
    netdev = lab.netdev()
    load("roxe")

    def fails_the_cache(nth):
        before = len(kernel_log.lines("P_Key/GID cache"))
        add_link("frail", netdev, nth)
        if Path("/sys/class/infiniband/frail").exists():
            run("rdma", "link", "del", "frail")
        return len(kernel_log.lines("P_Key/GID cache")) > before

    nth = next(filter(fails_the_cache, range(1, 30)), None)
    assert nth, "no fault hit the port's cache"
    # A new MAC address has each GID deleted and added again.
    changes = "".join(f"link set {netdev.name} address 2:0:0:0:0:{n:x}\n" for n in range(256))
    with Process("sh", "-c", 'while echo "$0"; do :; done | ip -batch -', changes) as churn:
        refused = sum(fails_the_cache(nth) for _ in range(form.size(100, 10_000)))
        assert churn.status is None, churn
    form.figures.update(refused=refused)
    assert refused > 50 and not kernel_log.trouble()
