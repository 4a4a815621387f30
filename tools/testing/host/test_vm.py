# SPDX-License-Identifier: GPL-2.0
"""scripts/vm keeps its promises. Each boot takes a while, so each checks several."""

import os
import random
import subprocess
from pathlib import Path

import pytest

VM = Path(__file__).resolve().parents[3] / "scripts/vm"


def vm(*args, stdin=b"", **env):
    env = {**os.environ, "ROXE_MODULE": "none", **env}
    return subprocess.run([VM, *args], input=stdin, capture_output=True, env=env, timeout=1800)


def test_arguments_streams_shares_and_status_pass_through(tmp_path):
    share = tmp_path / "a b,c"
    share.mkdir()
    data = random.Random(1).randbytes(300_000)
    words = ["two words", "", "it's", "$HOME", "a\nb", "--", "--debug", "é"]
    script = 'cat; printf "[%s]" "$@" >/dev/stderr; nproc >"$0/cpus"; sleep 9999 & exit 7'
    store = "modprobe -a nfit nd_pmem; until [ -b /dev/pmem0 ]; do :; done; echo kept >/dev/pmem0;"
    nvdimm = share / "nvdimm"
    nvdimm.write_bytes(bytes(16 << 20))
    env = {"ROXE_VM_CPUS": "1", "ROXE_VM_NVDIMM": str(nvdimm)}

    result = vm("--share", share, "sh", "-c", store + script, share, *words, stdin=data, **env)

    assert result.returncode == 7
    assert result.stdout == data
    assert result.stderr.decode().endswith("".join(f"[{word}]" for word in words))
    assert (share / "cpus").read_text() == "1\n"
    assert nvdimm.read_bytes().startswith(b"kept\n")


def test_kernel_warning_fails_a_command_that_succeeded():
    result = vm("sh", "-c", "echo '<4>WARNING: planted' >/dev/kmsg")
    assert result.returncode == 123
    assert b"WARNING: planted" in result.stderr


def test_panic_is_printed():
    result = vm("sh", "-c", "echo c >/proc/sysrq-trigger")
    assert result.returncode == 123
    assert b"Kernel panic" in result.stderr


def test_timeout_stops_the_guest():
    result = vm("--timeout", "2", "sleep", "9999")
    assert result.returncode == 124
    assert b"timed out after 2 s" in result.stderr


@pytest.mark.parametrize(
    ("args", "env", "cause"),
    [
        (["--frobnicate"], {}, "--frobnicate"),
        (["--timeout", "soon"], {}, "whole number of seconds"),
        (["--timeout", "0"], {}, "whole number of seconds"),
        (["--console", "/no/such"], {}, "/no/such"),
        (["--owner", "me"], {}, "a user's number"),
        (["--share"], {}, "not a directory"),
        (["--share", "/no/such"], {}, "/no/such"),
        ([], {"ROXE_VM_CPUS": "many"}, "ROXE_VM_CPUS"),
        ([], {"ROXE_VM_MEMORY": "lots"}, "ROXE_VM_MEMORY"),
        ([], {"ROXE_VM_LINK": "socket"}, "listen:SOCKET"),
        ([], {"ROXE_VM_NVDIMM": "/no/such"}, "/no/such"),
        ([], {"ROXE_VM_NVDIMM": str(VM)}, "16 MiB"),
        ([], {"ROXE_MODULE": "/no/such.ko"}, "/no/such.ko"),
        ([], {"ROXE_LISTS": "nosuch"}, "nosuch.list"),
    ],
)
def test_bad_input_names_its_cause(args, env, cause):
    result = vm(*args, **env)
    assert result.returncode == 125
    assert cause in result.stderr.decode()
