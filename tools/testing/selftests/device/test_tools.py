# SPDX-License-Identifier: GPL-2.0
"""The stock tools of rdma-core and perftest."""

import re

import pytest
from support.command import run
from support.tools import perftest, pingpong, rping

pytestmark = pytest.mark.slow

both_families = pytest.mark.parametrize("ip", [4, 6])
COUNTERS = {
    "send": "rdma_recvs",
    "write": "rx_write_requests",
    "read": "rx_read_requests",
    "atomic": "rx_atomic_requests",
}


def test_ibv_devinfo(device):
    output = run("ibv_devinfo", "-v", "-d", device.name)
    for line in [
        r"state:\s+PORT_ACTIVE",
        r"link_layer:\s+Ethernet",
        r"active_mtu:\s+1024",
        r"max_msg_sz:\s+0x80000000",
        r"MEM_MGT_EXTENSIONS",
        r"MEM_WINDOW_TYPE_2B",
        r"SRQ_RESIZE",
        r"GID\[\s*0\]:\s+fe80:",
        rf"::ffff:{device.address()}, RoCE v2",
    ]:
        assert re.search(line, output), line


@both_families
@pytest.mark.parametrize("kind", ["rc", "ud"])
def test_pingpong(route, kind, ip):
    deltas = route.deltas()
    events = ["-e"] if ip == 6 else []
    size = 1024 if kind == "ud" else 9000
    outputs = pingpong(route, kind, "-c", "-n", 10, "-s", size, *events, ip=ip)
    assert "invalid data" not in "".join(outputs)
    deltas.expect(rdma_recvs=20)


@both_families
def test_rping(route, ip):
    deltas = route.deltas()
    assert rping(route, 3, ip).count("ping data: rdma-ping-") == 3
    deltas.expect(rx_read_requests=3, rx_write_requests=3)


def perftest_cases():
    for operation in COUNTERS:
        for path in ("same-host", "wire"):
            for kind in ("bw", "lat"):
                for cm in ([], ["-R"]):
                    # In the short form each tool runs once, and each operation with and without CM.
                    short = path == "same-host" and (kind == "bw") == bool(cm)
                    short |= (operation, path, kind) == ("write", "wire", "bw")
                    marks = [] if short else [pytest.mark.long]
                    name = "-".join([operation, kind, path, *cm])
                    yield pytest.param(path, operation, kind, cm, marks=marks, id=name)


@pytest.mark.parametrize("path, operation, kind, cm", list(perftest_cases()))
def test_perftest(route, operation, kind, cm):
    deltas = route.deltas()
    size = [] if operation == "atomic" else ["-s", 2000]
    output = perftest(route, f"{operation}_{kind}", "-n", 20, *size, *cm)
    assert re.search(r"^ (2000|8) +20 ", output, re.MULTILINE), output
    assert deltas[COUNTERS[operation]] >= 20
