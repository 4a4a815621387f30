# SPDX-License-Identifier: GPL-2.0
"""An SRP disk: ib_srp logs in to ib_srpt through rdma_cm, on one device."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from support.command import run
from support.device import Device
from support.wait import wait_until

PORT = 5555
PAGES = 4096
_TARGET = Path("/sys/kernel/config/target")


def _make(undo: contextlib.ExitStack, directory: Path) -> Path:
    directory.mkdir()
    undo.callback(directory.rmdir)
    return directory


def _link(undo: contextlib.ExitStack, link: Path, target: Path) -> None:
    link.symlink_to(target)
    undo.callback(link.unlink)


def _export(undo: contextlib.ExitStack, device: Device) -> None:
    """Offer a RAM disk to initiators at the device's own address."""
    disk = _make(undo, _make(undo, _TARGET / "core/rd_mcp_0") / "roxe")
    (disk / "control").write_text(f"rd_pages={PAGES}")
    (disk / "enable").write_text("1")

    fabric = _make(undo, _TARGET / "srpt")
    (fabric / "discovery_auth/rdma_cm_port").write_text(str(PORT))
    # A port is named after the second half of its first GID, and an initiator after its address.
    guid = (device.port / "gids/0").read_text().strip().split(":", 4)[4]
    group = _make(undo, _make(undo, fabric / guid) / "tpgt_1")
    lun = _make(undo, group / "lun/lun_0")
    _link(undo, lun / "disk", disk)
    initiator = _make(undo, group / "acls" / device.address())
    _link(undo, _make(undo, initiator / "lun_0") / "lun", lun)
    (group / "enable").write_text("1")
    undo.callback((group / "enable").write_text, "0")


def _find_disk() -> Path | None:
    for block in Path("/sys/class/srp_host").glob("*/device/target*/*/block/*"):
        disk = Path("/dev", block.name)
        with contextlib.suppress(OSError), disk.open("rb"):
            return disk
    return None


def _remove_initiator() -> None:
    for port in Path("/sys/class/srp_remote_ports").iterdir():
        (port / "delete").write_text("1")
    users = Path("/sys/module/ib_srp/refcnt")
    wait_until(lambda: int(users.read_text()) == 0, "the SRP disk to be closed")
    run("rmmod", "ib_srp")


@contextlib.contextmanager
def srp_disk(device: Device) -> Iterator[Path]:
    """Set up both ends, and give the block device."""
    with contextlib.ExitStack() as undo:
        run("modprobe", "-a", "sd_mod", "ib_srpt")
        undo.callback(run, "rmmod", "ib_srpt")
        _export(undo, device)

        run("modprobe", "ib_srp", "reconnect_delay=1")
        undo.callback(_remove_initiator)
        guid = Path("/sys/module/ib_srpt/parameters/srpt_service_guid").read_text().strip()
        login = f"id_ext={guid},ioc_guid={guid},dest={device.address()}:{PORT}"
        Path(f"/sys/class/infiniband_srp/srp-{device.name}-1/add_target").write_text(login)
        yield wait_until(_find_disk, "the SRP disk")
