# SPDX-License-Identifier: GPL-2.0
"""NVMe-oF writes through the page cache while memory is short, so that reclaim needs the device."""

import contextlib

import pytest
from apps.nvme import nvme_host, nvme_target
from apps.traffic import wire_in_one_namespace
from support.command import run
from support.memory import table

MIB = 1 << 20


@contextlib.contextmanager
def memory_short(directory):
    """Leave no more memory than the disk has blocks."""
    size = (table("/proc/meminfo")["MemAvailable"] << 10) - 64 * MIB
    run("mount", "-t", "tmpfs", "-o", f"size={size}", "ballast", directory)
    try:
        run("fallocate", "-l", size, directory / "ballast", timeout=600)
        yield
    finally:
        run("umount", directory)


@pytest.mark.slow
def test_nvme_makes_progress(form, lab, path, tmp_path):
    route = wire_in_one_namespace(lab) if path == "wire" else lab.same_host()
    job = ["--name=short", "--rw=randwrite", "--bs=64k", f"--loops={form.size(1, 16)}", "--thread"]
    job += ["--verify=crc32c", "--verify_fatal=1", "--verify_state_save=0"]
    with nvme_target(route):
        with nvme_host(route) as disk:
            # The target's pages must exist before memory is short.
            run("dd", "if=/dev/zero", "of=/dev/ram0", "bs=1M", "count=64", "conv=fsync")
            with memory_short(tmp_path):
                before = table("/proc/vmstat")
                output = run("fio", *job, f"--filename={disk.path}", timeout=3600)
                after = table("/proc/vmstat")
        # With any driver, lockdep objects when nvmet closes a listener. This closes it first.
        run("rdma", "link", "del", route.server.name)
    reclaimed = sum(after[name] - before[name] for name in ("pgsteal_kswapd", "pgsteal_direct"))
    form.figures.update(reclaimed_pages=reclaimed)
    assert "err= 0" in output and reclaimed > 0 and after["oom_kill"] == before["oom_kill"]
