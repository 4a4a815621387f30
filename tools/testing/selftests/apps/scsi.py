# SPDX-License-Identifier: GPL-2.0
"""SRP and iSER disks, set up by the manual's recipes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from apps.recipes import APPLICATIONS
from support.command import run
from support.lab import Route
from support.wait import wait_until

IQN = "iqn.2014-08.org.example:roxe"


def _find_disk() -> Path | None:
    for block in Path("/sys/class/scsi_disk").glob("*/device/block/*"):
        disk = Path("/dev", block.name)
        with contextlib.suppress(OSError), disk.open("rb"):
            return disk
    return None


def _unload(module: str) -> None:
    users = Path("/sys/module", module, "refcnt")
    wait_until(lambda: int(users.read_text()) == 0, f"the last user of {module} to go")
    run("rmmod", module)


def _srp(undo: contextlib.ExitStack, route: Route) -> None:
    APPLICATIONS.run("srp-target", route.server)
    undo.callback(_unload, "ib_srpt")
    undo.callback(APPLICATIONS.run, "srp-remove")
    guid = Path("/sys/module/ib_srpt/parameters/srpt_service_guid").read_text().strip()
    APPLICATIONS.run("srp-login", route.client, GUID=guid, SERVER=route.server.address())
    undo.callback(_unload, "ib_srp")
    undo.callback(APPLICATIONS.run, "srp-logout")


def _iser(undo: contextlib.ExitStack, route: Route) -> None:
    APPLICATIONS.run("iser-target", route.server, IQN=IQN)
    undo.callback(_unload, "ib_isert")
    undo.callback(APPLICATIONS.run, "iser-remove", IQN=IQN)
    iscsid = undo.enter_context(APPLICATIONS.start("iscsid"))
    iscsid.wait_for(lambda _: "@ISCSIADM" in Path("/proc/net/unix").read_text())
    APPLICATIONS.run("iser-login", IQN=IQN, SERVER=route.server.address())
    undo.callback(_unload, "ib_iser")
    undo.callback(APPLICATIONS.run, "iser-logout", IQN=IQN)


@contextlib.contextmanager
def scsi_disk(protocol: str, route: Route) -> Iterator[Path]:
    """Set up both ends of "srp" or "iser" in the first namespace, and give the block device."""
    with contextlib.ExitStack() as undo:
        APPLICATIONS.run("scsi-create")
        undo.callback(APPLICATIONS.run, "scsi-remove")
        {"srp": _srp, "iser": _iser}[protocol](undo, route)
        yield wait_until(_find_disk, "the SCSI disk")
