# SPDX-License-Identifier: GPL-2.0
"""The fault rules of a device, or of the scope that this process is in."""

import os
import re
from pathlib import Path

from support.device import Device

NODE = "/dev/infiniband/roxe"


class Rules:
    def __init__(self, device: Device | None = None) -> None:
        self.path = device.debugfs / "faults" if device else Path(NODE)

    def add(self, *lines: str) -> None:
        """Write the lines with one system call."""
        fd = os.open(self.path, os.O_WRONLY)
        try:
            os.write(fd, "\n".join(lines).encode())
        finally:
            os.close(fd)

    def clear(self) -> None:
        self.add("clear")

    def listed(self) -> list[str]:
        """Return the rules without their counts."""
        return [line.rpartition(" # ")[0] for line in self.path.read_text().splitlines()]

    def hits(self) -> list[int]:
        return [int(hits) for hits in re.findall(r"# hits=(\d+)", self.path.read_text())]
