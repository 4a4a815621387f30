# SPDX-License-Identifier: GPL-2.0
"""scripts/ci runs a program from outside the checkout against roxe."""

import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[3]

PROGRAM = """#!/bin/sh -e
"$1" "$ROXE_ADDRESS" "$ROXE_DEVICE"
cat "/sys/class/infiniband/$ROXE_DEVICE/ports/1/gids/$ROXE_GID_INDEX" >"$ROXE_RESULTS/$2"
exit 42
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


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "name the program"),
        (["--results"], "needs a value"),
        (["--results", "plain/below", "true"], "cannot create"),
        (["--packages", "a;reboot", "true"], "not the name of a Debian package"),
        (["--packages", "make-", "true"], "not the name of a Debian package"),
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
