# SPDX-License-Identifier: GPL-2.0
"""The recipes of Documentation/faults.rst, as they are printed."""

import contextlib
from pathlib import Path

import pytest
from apps.nvme import nvme_disk
from apps.recipes import Page
from support.command import listens_on_cm, listens_on_tcp
from wire.traffic import on_first_cpu

pytestmark = pytest.mark.slow

COOKBOOK = Page("faults.rst")
wire = pytest.mark.parametrize("path", ["wire"])
same_host = pytest.mark.parametrize("path", ["same-host"])


@contextlib.contextmanager
def pingpong_client(recipe, route):
    with COOKBOOK.start("pingpong-server", route.server) as server:
        server.wait_for(listens_on_tcp)
        with COOKBOOK.start(recipe, route.client, SERVER=route.server.address()) as client:
            yield client


@wire
def test_exhausting_retries(rules, route):
    with pingpong_client("retries", route) as client:
        assert "transport retry counter exceeded" in client.wait(check=False)
    assert "hits=8 " in COOKBOOK.run("clear", route.client)
    assert not rules.listed()


@same_host
def test_an_rnr_storm(rules, route):
    deltas = route.deltas()
    with pingpong_client("rnr", route) as client:
        assert "10 iters in" in client.wait()
    assert rules.hits() == [100]
    deltas.expect(rnr_nak_retry_err=100)


@wire
def test_a_lost_read_response(rules, route):
    deltas = route.deltas()
    with on_first_cpu():  # veth reorders what different CPUs send, which looks like another gap
        assert "mismatch" not in COOKBOOK.run_pair("read", route, listens_on_cm)[1]
    assert rules.hits() == [1]
    deltas.expect(implied_nak_seq_err=1)


@same_host
def test_a_failing_reg_mr(rules, route):
    with COOKBOOK.start("reg-mr", route.client) as program:
        assert "Couldn't register MR" in program.wait(check=False)
    assert rules.hits() == [1]


@same_host
@pytest.mark.timeout(300)
def test_nvme_reconnects(rules, route, kernel_log):
    with nvme_disk(route) as disk:
        output = COOKBOOK.run("nvme", route.client, DISK=disk.path, CONTROLLER=disk.controller)
        kernel_log.wait_for("Successfully reconnected")
    assert "err= 0" in output and "READ:" in output, output
    assert rules.hits() == [1]


def test_every_recipe_has_a_test():
    source = Path(__file__).read_text()
    for name in COOKBOOK.recipes:
        assert f'"{name}"' in source or f'"{name.rpartition("-")[0]}"' in source, name
