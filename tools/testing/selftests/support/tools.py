# SPDX-License-Identifier: GPL-2.0
"""The stock tools, as a server and a client on a route."""

import contextlib
from collections.abc import Iterator

from support.command import Process, Word, listens_on_cm, listens_on_tcp, run_pair
from support.device import Device
from support.lab import Route

type Commands = tuple[list[Word], list[Word]]


def _ends(route: Route, words: list[Word], gid_option: str, ip: int = 4) -> Commands:
    def end(device: Device) -> list[Word]:
        return [*words, "-d", device.name, gid_option, device.gid_index(ip)]

    return end(route.server), [*end(route.client), route.server.address()]


def pingpong_commands(route: Route, kind: str, *options: Word, ip: int = 4) -> Commands:
    return _ends(route, [f"ibv_{kind}_pingpong", *options], "-g", ip)


def pingpong(route: Route, kind: str, *options: Word, ip: int = 4) -> tuple[str, str]:
    commands = pingpong_commands(route, kind, *options, ip=ip)
    return run_pair(*commands, server_netns=route.server.netns)


def perftest(route: Route, test: str, *options: Word, timeout: float = 60) -> str:
    """Run a test such as `write_bw`, and return the client's output."""
    ready = listens_on_cm if "-R" in options else listens_on_tcp
    commands = _ends(route, [f"ib_{test}", "-F", *options], "-x")
    return run_pair(*commands, ready=ready, server_netns=route.server.netns, timeout=timeout)[1]


def rping(route: Route, count: int = 3, ip: int = 4) -> str:
    """Ping with the data checked, and return the client's output."""
    words: list[Word] = ["rping", "-a", route.server.address(ip), "-C", count, "-V", "-v"]
    server, client = [*words, "-s"], [*words, "-c"]
    return run_pair(server, client, ready=listens_on_cm, server_netns=route.server.netns)[1]


@contextlib.contextmanager
def endless_pingpong(route: Route, *options: Word) -> Iterator[tuple[Process, Process]]:
    """Run an RC ping-pong that has begun by the time the `with` block is entered."""
    server_words, client_words = pingpong_commands(route, "rc", "-n", 1 << 30, *options)
    before = route.client.counter("rdma_recvs")
    with Process(*server_words, netns=route.server.netns) as server:
        server.wait_for(listens_on_tcp)
        with Process(*client_words) as client:
            client.wait_for(lambda _: route.client.counter("rdma_recvs") > before + 2)
            yield server, client
