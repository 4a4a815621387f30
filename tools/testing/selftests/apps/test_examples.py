# SPDX-License-Identifier: GPL-2.0
"""rdma-core's example programs."""

from pathlib import Path

import pytest
from apps.recipes import APPLICATIONS
from apps.traffic import carries
from support.command import listens_on_cm

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["uc", "srq"])
def test_pingpong(route, kind):
    with carries(route, to_server=20 * 8192, to_client=20 * 8192) as deltas:
        outputs = APPLICATIONS.run_pair(kind, route)
    assert deltas["rdma_recvs"] >= 40
    for output in outputs:
        assert "20 iters in" in output
        assert "invalid data" not in output


def test_rstream(route):
    with carries(route, to_server=8 * 65536, to_client=8 * 65536):
        outputs = APPLICATIONS.run_pair("rstream", route, listens_on_cm)
    for output in outputs:
        assert "custom" in output
        assert "verification failed" not in output


@pytest.mark.parametrize("program", ["ucmatose", "udaddy"])
def test_connection_manager(route, program):
    with carries(route, to_server=2 * 10 * 1000, to_client=2 * 10 * 1000):
        outputs = APPLICATIONS.run_pair(program, route, listens_on_cm)
    for output in outputs:
        assert "data transfers complete" in output


def has_joined(mckey):
    """mckey starts its second thread once it is attached to the group."""
    return len(list(Path(f"/proc/{mckey.pid}/task").iterdir())) == 2


def test_mckey(route):
    with carries(route, to_server=10 * 1000):
        receiver, _ = APPLICATIONS.run_pair("mckey", route, has_joined)
    assert "data transfers complete" in receiver
