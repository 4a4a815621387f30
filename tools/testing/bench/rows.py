# SPDX-License-Identifier: GPL-2.0
"""What the benchmark measures, and how one figure is taken."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum

import limits
import rig
from rig import KIB, MIB

SIZES = {64: "64", 64 * KIB: "64k", MIB: "1m"}
LATENCY_ITERATIONS = 300


class Metric(Enum):
    """A kind of figure; the value is its unit."""

    LAT = "us"
    RATE = "kmsg/s"
    BW = "MiB/s"


@dataclass(frozen=True)
class Topology:
    name: str
    drivers: tuple[str, ...]
    mtu: int
    wire: bool = True
    loss_percent: int = 0

    def build(self) -> AbstractContextManager[rig.Link]:
        return rig.veth(self.mtu, self.loss_percent) if self.wire else rig.dummy(self.mtu)


@dataclass(frozen=True)
class Row:
    topology: Topology
    verb: str
    metric: Metric
    size: int

    @property
    def name(self) -> str:
        return f"{self.topology.name}/{self.verb}-{self.metric.name.lower()}-{SIZES[self.size]}"

    @property
    def drivers(self) -> tuple[str, ...]:
        """TCP has only one way to move data, so it stands in the write rows alone."""
        return tuple(d for d in self.topology.drivers if d != "tcp" or self.verb == "write")

    def measure(self, link: rig.Link, driver: str, seconds: int) -> float:
        if driver == "tcp":
            return self._qperf(link, seconds)
        with link.devices(driver):
            return self._perftest(link, seconds)

    def _perftest(self, link: rig.Link, seconds: int) -> float:
        if self.metric is Metric.LAT:
            command = [f"ib_{self.verb}_lat", "-n", str(LATENCY_ITERATIONS)]
        else:
            command = [f"ib_{self.verb}_bw", "-D", str(seconds)]
        command += ["-F", "-s", str(self.size)]
        if self.size == MIB:
            command += ["-t", "16"]  # or posting alone could fill the timed second
        if self.topology.wire:
            output = link.verbs_pair(*command)
        else:  # siw connects only through rdma_cm
            output = link.verbs_pair(*command, "-R", gid_option=None)
        return perftest_column(output, self.metric)

    def _qperf(self, link: rig.Link, seconds: int) -> float:
        port = rig.next_port()
        test = "tcp_lat" if self.metric is Metric.LAT else "tcp_bw"
        qperf = ["qperf", "--listen_port", str(port)]
        options = f"--time {seconds} --msg_size {self.size} --unify_units --precision 6 -v".split()
        output = link.converse(qperf, [*qperf, link.server.address, *options, test, "quit"], port)
        field, unit = {
            Metric.LAT: ("latency", 1000),
            Metric.RATE: ("msg_rate", 1000),
            Metric.BW: ("bw", MIB),
        }[self.metric]
        match = re.search(rf"^ +{field} += +([\d.]+)", output, re.MULTILINE)
        if not match:
            raise rig.RunError(f"qperf printed no {field}:\n{output}")
        return float(match[1]) / unit


class Limit(Row):
    """A row that shows what the machine allows, whatever the driver does."""

    @property
    def name(self) -> str:
        return f"limit/{self.verb}"

    @property
    def drivers(self) -> tuple[str, ...]:
        return ("roxe", "rxe") if self.verb == "doorbell" else ("cpu",)

    def measure(self, link: rig.Link, driver: str, seconds: int) -> float:
        if driver == "cpu":
            rate = limits.copy_rate if self.verb == "copy" else limits.crc_rate
            return rate(self.size, seconds)
        with link.devices(driver):
            return limits.doorbell_time(link.client, seconds)


def perftest_column(output: str, metric: Metric) -> float:
    """Return the median latency, the message rate or the mean bandwidth from perftest's table."""
    match = re.search(r"^ *#bytes.*\n(?:.*\n)*? *(\d+\s+\d+\s+[\d.].*)", output, re.MULTILINE)
    if not match:
        raise rig.RunError(f"perftest printed no result:\n{output}")
    column, scale = {Metric.LAT: (4, 1), Metric.RATE: (4, 1000), Metric.BW: (3, 1)}[metric]
    return float(match[1].split()[column]) * scale


def _small(topology: Topology) -> list[Row]:
    latencies = [Row(topology, verb, Metric.LAT, 64) for verb in ("send", "write", "read")]
    return [*latencies, Row(topology, "write", Metric.RATE, 64)]


def _rows() -> list[Row]:
    device = Topology("device", ("roxe", "rxe", "siw"), 9000, wire=False)
    rows: list[Row] = [Limit(device, work, Metric.BW, MIB) for work in ("copy", "crc")]
    rows += [Limit(device, "doorbell", Metric.LAT, 0), *_small(device)]
    for size in (64 * KIB, MIB):
        rows += [Row(device, verb, Metric.BW, size) for verb in ("write", "read", "send")]
    for mtu in (9000, 1500):
        clean = Topology(f"veth{mtu}", ("roxe", "rxe", "tcp"), mtu)
        lossy = Topology(f"loss{mtu}", clean.drivers, mtu, loss_percent=1)
        rows += _small(clean)
        rows += [Row(clean, verb, Metric.BW, 64 * KIB) for verb in ("write", "read")]
        rows.append(Row(lossy, "write", Metric.BW, 64 * KIB))
    return rows


ROWS = _rows()
