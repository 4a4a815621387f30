# SPDX-License-Identifier: GPL-2.0
"""The recipes of Documentation/faults.rst, as they are printed."""

import contextlib
import shutil
from pathlib import Path

import pytest
from apps.nvme import nvme_disk
from apps.recipes import CHECKOUT, Page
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
def test_exhausting_retries(route):
    with pingpong_client("retries", route) as client:
        assert "transport retry counter exceeded" in client.wait(check=False)
    assert "hits=8 " in client.output


@same_host
def test_an_rnr_storm(route):
    deltas = route.deltas()
    with pingpong_client("rnr", route) as client:
        assert "10 iters in" in client.wait()
    assert "hits=100 " in client.output
    deltas.expect(rnr_nak_retry_err=100)


@wire
def test_a_lost_read_response(route):
    deltas = route.deltas()
    with on_first_cpu():  # veth reorders what different CPUs send, which looks like another gap
        output = COOKBOOK.run_pair("read", route, listens_on_cm)[1]
    assert "mismatch" not in output and "hits=1 " in output
    deltas.expect(implied_nak_seq_err=1)


@wire
def test_trouble_while_connecting(route):
    with COOKBOOK.start("read-server", route.server) as server:
        server.wait_for(listens_on_cm)
        output = COOKBOOK.run("connect-client", route.client, SERVER=route.server.address())
    assert output.count("hits=1 ") == 2, output


def test_every_failure_in_turn(device):
    assert "0 of 1 run crashed or hung; 1 failed" in COOKBOOK.run("sweep", device)


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("recipe", "hits"), [("pytest", 2), ("cargo", 1)])
def test_suites_that_break_their_own_tests(device, tmp_path, recipe, hits):
    if not shutil.which(recipe):
        pytest.skip("a guest of another architecture has no Rust compiler")
    shutil.copytree(CHECKOUT / "Documentation/examples", tmp_path / "Documentation/examples")
    with contextlib.chdir(tmp_path):
        output = COOKBOOK.run(recipe, device, CARGO_HOME=tmp_path)
    assert "2 passed" in output and output.count("# hits=1 ") == hits, output


@same_host
@pytest.mark.timeout(300)
def test_nvme_reconnects(rules, route, kernel_log):
    with nvme_disk(route) as disk:
        output = COOKBOOK.run("nvme", route.client, DISK=disk.path, CONTROLLER=disk.controller)
        kernel_log.wait_for("Successfully reconnected")
    assert "err= 0" in output and "READ:" in output and "hits=1 " in output, output
    assert not rules.listed()


def test_every_recipe_has_a_test():
    source = Path(__file__).read_text()
    for name in COOKBOOK.recipes:
        assert f'"{name}"' in source or f'"{name.rpartition("-")[0]}"' in source, name
