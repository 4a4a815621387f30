# SPDX-License-Identifier: GPL-2.0
"""Netdevs, the RDMA devices on them, and their counters."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv6Address
from pathlib import Path

from support.command import Word, rdma, run
from support.wait import wait_until


@dataclass(frozen=True)
class Netdev:
    name: str
    netns: str | None = None
    ipv4: str = ""
    ipv6: str = ""

    def address(self, ip: int = 4) -> str:
        return self.ipv4 if ip == 4 else self.ipv6

    def set(self, *words: Word) -> None:
        """Change the netdev, as in `set("down")` or `set("mtu", 9000)`."""
        run("ip", "link", "set", self.name, *words, netns=self.netns)


def gid_of(address: str) -> str:
    """Return the GID of an IP address, written as sysfs and pyverbs write it."""
    return IPv6Address(address if ":" in address else f"::ffff:{address}").packed.hex(":", 2)


@dataclass(frozen=True)
class Device:
    """An RDMA device. It is visible from every namespace, wherever its netdev is."""

    name: str
    netdev: Netdev
    driver: str

    @property
    def netns(self) -> str | None:
        return self.netdev.netns

    @property
    def sysfs(self) -> Path:
        return Path("/sys/class/infiniband", self.name)

    @property
    def port(self) -> Path:
        return self.sysfs / "ports/1"

    @property
    def debugfs(self) -> Path:
        return Path("/sys/kernel/debug/roxe", self.name)

    def _read(self, file: str) -> str:
        """Read a file of the port. Under emulation, pathlib takes many times as long."""
        fd = os.open(f"/sys/class/infiniband/{self.name}/ports/1/{file}", os.O_RDONLY)
        try:
            return os.read(fd, 256).decode().strip()
        finally:
            os.close(fd)

    def exists(self) -> bool:
        return self.sysfs.exists()

    def address(self, ip: int = 4) -> str:
        return self.netdev.address(ip)

    def gid(self, ip: int = 4) -> str:
        return gid_of(self.address(ip))

    def find_gid(self, address: str) -> int | None:
        """Return the index of an address among the first GIDs, if it is there now."""
        gid = gid_of(address)
        for index in range(32):
            with contextlib.suppress(OSError):
                if self._read(f"gids/{index}") == gid:
                    return index
        return None

    def gid_index(self, ip: int = 4, address: str = "") -> int:
        """Return the index of the netdev's address, or of `address`, once it is in the table."""
        address = address or self.address(ip)

        def probe() -> list[int]:
            index = self.find_gid(address)
            return [] if index is None else [index]

        return wait_until(probe, f"the GID of {address} on {self.name}")[0]

    def counters(self) -> dict[str, int]:
        """Return the port's counters as `rdma statistic` shows them."""
        (port,) = rdma("statistic", "show", "link", f"{self.name}/1")
        return {name: port[name] for name in port.keys() - {"ifindex", "ifname", "port"}}

    def counter(self, name: str) -> int:
        """Return one counter from sysfs, which is much quicker than `counters`."""
        return int(self._read(f"hw_counters/{name}"))

    def sysfs_counters(self, directory: str = "hw_counters") -> dict[str, int]:
        names = set(os.listdir(self.port / directory)) - {"lifespan"}
        return {name: int(self._read(f"{directory}/{name}")) for name in names}

    @contextlib.contextmanager
    def setting(self, file: str, value: object) -> Iterator[None]:
        """Change a debugfs file, such as `loopback_packets`, for the length of a `with` block."""
        path = self.debugfs / file
        before = path.read_text()
        path.write_text(f"{value}\n")
        try:
            yield
        finally:
            path.write_text(before)


class Deltas:
    """How far the counters of some devices, summed, have moved since this object was made."""

    def __init__(self, *devices: Device) -> None:
        self._devices = set(devices)
        self._start = self._totals()

    def _totals(self) -> dict[str, int]:
        ports = [device.counters() for device in self._devices]
        return {name: sum(port[name] for port in ports) for name in ports[0]}

    def __getitem__(self, name: str) -> int:
        return sum(device.counter(name) for device in self._devices) - self._start[name]

    def moved(self) -> dict[str, int]:
        """Return every counter that has moved."""
        deltas = {name: value - self._start[name] for name, value in self._totals().items()}
        return {name: delta for name, delta in deltas.items() if delta}

    def expect(self, **expected: int) -> None:
        """Wait until each named counter has moved by exactly that much."""

        def actual() -> dict[str, int]:
            return {name: self[name] for name in expected}

        with contextlib.suppress(AssertionError):
            wait_until(lambda: all(n >= expected[name] for name, n in actual().items()), "", 5)
        if (seen := actual()) != expected:
            raise AssertionError(f"expected {expected}, got {seen}; all: {self.moved()}")
