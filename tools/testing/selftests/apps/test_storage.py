# SPDX-License-Identifier: GPL-2.0
"""The kernel's consumers: NVMe over Fabrics, SRP and NFS."""

import signal

import pytest
from apps.nvme import nvme_disk
from apps.recipes import APPLICATIONS
from apps.srp import srp_disk
from apps.traffic import carries
from support.command import Process, run
from support.lab import Route
from support.wait import DEBUG_KERNEL

MIB = 1 << 20


def test_nvme_verify(local_route):
    with nvme_disk(local_route) as disk, carries(local_route, to_server=4 * MIB, to_client=4 * MIB):
        output = APPLICATIONS.run("nvme-verify", DISK=disk.path)
    assert "err= 0" in output


@pytest.mark.slow
@pytest.mark.parametrize("resets", [1, pytest.param(20, marks=pytest.mark.long)])
@pytest.mark.timeout(300)
def test_nvme_reset_under_load(local_route, resets, kernel_log):
    def wait_for_traffic():
        deltas = local_route.deltas()
        fio.wait_for(lambda _: deltas["rcvd_bytes"] > 3 * MIB)

    with nvme_disk(local_route) as disk, APPLICATIONS.start("nvme-load", DISK=disk.path) as fio:
        for _ in range(resets):
            wait_for_traffic()
            APPLICATIONS.run("nvme-reset", CONTROLLER=disk.controller)
        wait_for_traffic()
        assert disk.state() == "live"
        fio.send_signal(signal.SIGINT)
        output = fio.wait(check=False)
    assert "err= 0" in output and "READ:" in output and "verify:" not in output, output
    assert len(kernel_log.lines(r"creating \d+ I/O queues")) == 1 + resets


@pytest.mark.slow
@pytest.mark.parametrize("path", ["same-host", "loopback"])
@pytest.mark.timeout(300)
@pytest.mark.skipif(DEBUG_KERNEL, reason="the debug kernel has no SCSI")
def test_srp_verify(route, kernel_log):
    """The initiator maps a region again while its unsignalled LOCAL_INV is still in the queue."""
    loops = 4
    job = f"""--name=verify --direct=1 --ioengine=libaio --rw=randwrite --bsrange=4k-256k
        --iodepth=16 --size=16m --loops={loops} --verify=crc32c --verify_fatal=1
        --verify_state_save=0 --thread""".split()
    size = loops * 16 * MIB
    with (
        srp_disk(route.client) as disk,
        carries(route, to_server=size, to_client=size) as deltas,
        Process("fio", *job, f"--filename={disk}") as fio,
    ):
        # The initiator would hide an error from fio, by logging in again.
        fio.wait_for(lambda _: fio.status is not None or deltas["req_cqe_error"], timeout=200)
        assert not kernel_log.lines("LOCAL_INV")
        assert deltas["req_cqe_error"] == 0
        assert "err= 0" in fio.wait()


@pytest.mark.slow
def test_nfs(route, tmp_path):
    # The server's mounts must outlast its recipe, which `ip netns exec` would not let them.
    route = Route(client=route.server, server=route.client)
    places = {"EXPORT": tmp_path / "export", "MOUNT": tmp_path / "mount"}
    client = route.client.address()
    try:
        APPLICATIONS.run("nfs-server", route.server, CLIENT=client, **places)
        with carries(route, to_server=4 * MIB, to_client=4 * MIB):
            APPLICATIONS.run("nfs-client", route.client, SERVER=route.server.address(), **places)
        run("cmp", tmp_path / "export/copy", tmp_path / "mount.original")
    finally:
        APPLICATIONS.run("nfs-stop", CLIENT=client, **places)
