# SPDX-License-Identifier: GPL-2.0
"""An NVMe-oF disk, set up by the manual's recipes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from apps.recipes import APPLICATIONS
from support.lab import Route
from support.wait import wait_until

NQN = "nqn.2014-08.org.example:roxe"


@dataclass(frozen=True)
class Disk:
    #: The block device, as in /dev/nvme0n1.
    path: Path
    #: The controller, as in /dev/nvme0.
    controller: Path

    def state(self) -> str:
        """Return the controller's state: "live", "resetting", "connecting" and so on."""
        return Path("/sys/class/nvme", self.controller.name, "state").read_text().strip()


def _find_disk() -> Disk | None:
    for subsystem in Path("/sys/class/nvme-subsystem").iterdir():
        if (subsystem / "subsysnqn").read_text().strip() == NQN:
            for namespace in subsystem.glob("nvme*n*"):
                controller = next(entry for entry in subsystem.glob("nvme*") if entry.is_symlink())
                disk = Disk(Path("/dev", namespace.name), Path("/dev", controller.name))
                with contextlib.suppress(OSError), disk.path.open("rb"):
                    return disk
    return None


@contextlib.contextmanager
def nvme_target(route: Route) -> Iterator[None]:
    """Export 64 MiB of memory from the route's server.

    The kernel's NVMe drivers work in the first network namespace alone, so the route is a
    same-host one or comes from `wire_in_one_namespace`.
    """
    APPLICATIONS.run("nvme-target", route.server, NQN=NQN)
    try:
        yield
    finally:
        APPLICATIONS.run("nvme-remove", NQN=NQN)


@contextlib.contextmanager
def nvme_host(route: Route) -> Iterator[Disk]:
    """Connect the route's client to the target."""
    APPLICATIONS.run("nvme-connect", route.client, NQN=NQN, SERVER=route.server.address())
    try:
        yield wait_until(_find_disk, "the NVMe disk")
    finally:
        APPLICATIONS.run("nvme-disconnect", NQN=NQN)


@contextlib.contextmanager
def nvme_disk(route: Route) -> Iterator[Disk]:
    """Set up both ends."""
    with nvme_target(route), nvme_host(route) as disk:
        yield disk
