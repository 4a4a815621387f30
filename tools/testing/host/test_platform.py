# SPDX-License-Identifier: GPL-2.0
"""The choice of the guest's kernel, from archives that Debian has had or may have."""

import os
import re
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[3]
ARCH = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
KINDS = ("headers", "modules", "binary-unsigned")


def packages(release):
    """The names and versions of a release's packages. With `!`, one has not arrived yet."""
    version, _, variant = release.rstrip("!").partition("-")
    flavour = f"{variant}-{ARCH}".lstrip("-")
    names = [f"linux-source-{version.rpartition('.')[0]}"]
    names += [f"linux-{kind}-{version}+deb13-{flavour}" for kind in KINDS]
    return [(name, f"{version}-1~bpo13+1") for name in names[: 3 if "!" in release else 4]]


def choose(directory, archive, **env):
    """List the kernels that set-up would take, best first, if apt's index had those releases."""
    (directory / "sources.list").write_text("deb file:/archive ./\n")
    index = dict.fromkeys(package for release in archive.split() for package in packages(release))
    (directory / "_archive_._Packages").write_text(
        "".join(f"Package: {n}\nVersion: {v}\nArchitecture: {ARCH}\n\n" for n, v in index)
    )
    (directory / "apt.conf").write_text(f"""
        Dir::Etc {{ sourcelist "{directory}/sources.list"; sourceparts "-"; }};
        Dir::State {{ lists "{directory}"; status "/dev/null"; }};
        Dir::Cache "{directory}";""")
    script = """. scripts/lib/common.sh; . scripts/lib/debian.sh
        in_root() { "$@"; }
        complete_kernels"""
    env = {"PATH": os.environ["PATH"], "APT_CONFIG": directory / "apt.conf", **env}
    return subprocess.run(
        ["bash", "-c", script], cwd=CHECKOUT, env=env, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("archive", "wish", "chosen"),
    [
        ("7.2.12 7.3.8 7.3.10 7.3.11-cloud 7.40.1", "", "7.3.10"),
        ("7.2.12 7.3.8 7.3.10!", "", "7.3.8"),
        ("6.12.9 7.2.6 7.2.12 7.3.8!", "", "7.2.12"),
        ("6.12.9 7.100.1 7.40.1 7.40.2", "", "7.40.2"),
        ("7.2.6 7.2.12 7.3.8 7.20.1", " 7.2\r", "7.2.12"),
        ("7.2.1 7.2.12 7.3.8", "7.2.1", "7.2.1"),
        ("7.2.12-cloud 7.3.8-cloud 7.3.9", "Cloud", "7.3.8"),
        ("7.2.12-cloud 7.3.8-cloud", "7.2-cloud", "7.2.12"),
    ],
)
def test_the_kernel_that_is_chosen(tmp_path, archive, wish, chosen):
    release, version = choose(tmp_path, archive, ROXE_LINUX=wish).stdout.split()[:2]
    assert (release.partition("+")[0], version) == (chosen, f"{chosen}-1~bpo13+1")
    assert ("cloud" in release) == ("cloud" in wish.lower())


@pytest.mark.parametrize(
    ("archive", "env", "message"),
    [
        ("6.12.9 7.3.8!", {}, "no complete Linux 7.2 or later"),
        ("7.3.8", {"ROXE_LINUX": "7.2"}, "no complete Linux 7.2 .* leave the version out"),
        ("6.12.9", {"ROXE_LINUX": "6.12"}, "Linux 6.12 is not supported"),
        ("7.3.8", {"ROXE_LINUX": "newest"}, "ROXE_LINUX must be .* not 'newest'"),
        ("7.3.8", {"ROXE_LINUX": "16k", "ROXE_ARCH": "x86_64"}, "set ROXE_ARCH=arm64"),
        ("7.3.8", {"ROXE_ARCH": "riscv64"}, "amd64 or arm64, not 'riscv64'"),
        ("7.3.8", {"ROXE_SUITE": "trixie forky"}, "one of: trixie forky; not"),
    ],
)
def test_no_kernel_fits(tmp_path, archive, env, message):
    result = choose(tmp_path, archive, **env)
    assert result.returncode == 125 and re.search(message, result.stderr)
