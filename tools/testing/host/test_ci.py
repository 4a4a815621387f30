# SPDX-License-Identifier: GPL-2.0
"""scripts/ci runs a program from outside the checkout against roxe."""

import json
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[3]

PROGRAM = """#!/bin/sh -e
"$1" "$ROXE_ADDRESS" "$ROXE_DEVICE"
cat "/sys/class/infiniband/$ROXE_DEVICE/ports/1/gids/$ROXE_GID_INDEX" >"$ROXE_RESULTS/$2"
exit 42
"""

# Posts three sends to a queue of two, and polls for none.
OVERFLOW = """#!/usr/bin/python3
import os
from pyverbs import addr, cq, device, enums, mr, pd, qp, wr

context = device.Context(name=os.environ["ROXE_DEVICE"])
index = int(os.environ["ROXE_GID_INDEX"])
completions = cq.CQ(context, 8)
init = qp.QPInitAttr(enums.IBV_QPT_RC, scq=completions, rcq=completions, cap=qp.QPCap(2))
domain = pd.PD(context)
queue = qp.QP(domain, init)
memory = mr.MR(domain, 1, 0)
route = addr.GlobalRoute(dgid=context.query_gid(1, index), sgid_index=index)
attr = qp.QPAttr()
attr.ah_attr = addr.AHAttr(gr=route, is_global=1)
attr.dest_qp_num = queue.qp_num
attr.rnr_retry = 7
queue.to_rts(attr)
for _ in range(3):
    queue.post_send(wr.SendWR(num_sge=1, sg=[wr.SGE(memory.buf, 1, memory.lkey)]))
"""


def ci(directory, *args):
    command = [CHECKOUT / "scripts/ci", *args]
    return subprocess.run(command, cwd=directory, input="", capture_output=True, text=True)


def program(path, text=PROGRAM):
    path.write_text(text)
    path.chmod(0o755)


def test_the_device_the_results_and_the_status(tmp_path):
    project = tmp_path / "my project"
    project.mkdir()
    program(project / "test")
    options = ["--packages", "Iproute2, rdmacm-utils\r", "--results=../out/a b", "--timeout=600"]

    result = ci(project, *options, "./test", CHECKOUT / "tools/testing/install/ping", "$gid; x")

    assert result.returncode == 42, result.stderr
    assert result.stdout.count("ping data") == 3
    assert (tmp_path / "out/a b/$gid; x").read_text().endswith(":ffff:c000:0201\n")


def test_check_fails_a_program_that_succeeds_with_a_bug(tmp_path):
    program(tmp_path / "test", OVERFLOW)

    result = ci(tmp_path, "--check", "--seed=7", "--results=out", "--timeout=600", "./test")

    assert result.returncode == 66, result.stderr
    assert "\nroxe: send-queue-overflow: " in result.stderr
    report = json.loads((tmp_path / "out/roxe-check.json").read_text())
    assert report["seed"] == 7
    assert [finding["kind"] for finding in report["findings"]] == ["send-queue-overflow"]


def test_check_passes_a_script_for_rxe(tmp_path):
    script = 'rdma link add rxe0 type rxe netdev "$ROXE_NETDEV"; ibv_devinfo -d rxe0'
    options = ["--check", "--runs=2", "--replace-rxe", "--timeout=600"]

    result = ci(tmp_path, *options, "sh", "-c", script)

    assert result.returncode == 0, result.stderr
    assert result.stdout.count("hca_id:\trxe0") == 2


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "name the program"),
        (["--results"], "needs a value"),
        (["--results", "plain/below", "true"], "cannot create"),
        (["--packages", "a;reboot", "true"], "not the name of a Debian package"),
        (["--packages", "make-", "true"], "not the name of a Debian package"),
        (["--seed", "7", "true"], "--seed needs --check"),
        (["--check", "--runs", "many", "true"], "whole number"),
        (["./missing"], "no program"),
        (["./plain"], "not executable"),
        (["./crlf"], "CRLF"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, args, cause):
    (tmp_path / "plain").touch()
    program(tmp_path / "crlf", PROGRAM.replace("\n", "\r\n"))
    result = ci(tmp_path, *args)
    assert result.returncode == 125
    assert cause in result.stderr
