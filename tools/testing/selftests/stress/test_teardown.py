# SPDX-License-Identifier: GPL-2.0
"""Taking objects, processes, netdevs and the module away while traffic flows."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.command import Process
from support.lab import Lab, Route, unload
from support.memory import kernel_memory
from support.wait import wait_until


def test_objects(form, route):
    got = form.run("teardown", route, form.size(40, 5000))
    assert got["interrupted"] > 0
    assert got["slowest_ms"] < form.limit(10, 5)


def attempt(*words, netns=None):
    """Returns an action that runs a command. It may fail, if another has come first."""
    return lambda: Process(*words, netns=netns).wait(check=False)


def blows(route, programs, elsewhere, dice):
    device, program = dice.choice([route.client, route.server]), dice.choice(programs)
    netdev, netns = device.netdev.name, device.netns
    return {
        "kill": program.kill,
        "stop": lambda: dice.choice(programs).send_signal(signal.SIGSTOP),
        "link_del": attempt("rdma", "link", "del", device.name),
        "netdev_down": attempt("ip", "link", "set", netdev, "down", netns=netns),
        "netdev_del": attempt("ip", "link", "del", netdev, netns=netns),
        "netdev_move": attempt("ip", "link", "set", netdev, "netns", elsewhere, netns=netns),
        "netns_del": attempt("ip", "netns", "del", route.server.netns),
        "rmmod": attempt("rmmod", "roxe"),
        "rxe": attempt("sh", "-c", "modprobe rdma_rxe && rmmod rdma_rxe"),
    }


def strike(form, dice):
    """Deals every blow once, three at a time. Notes the longest that each has taken."""

    def timed(name):
        began = time.monotonic()
        actions[name]()
        took = int(1000 * (time.monotonic() - began))
        form.figures[f"{name}_ms"] = max(took, form.figures.get(f"{name}_ms", 0))

    with Lab() as lab:
        route, elsewhere = lab.wire(), lab.netns()
        with (
            form.start("greed", route, 0, "stream") as far,
            form.start("greed", Route(route.server, route.server), 0, "stream") as near,
        ):
            for program in (far, near):
                program.wait_for(lambda program: "posting" in program.output)
            actions = blows(route, [far, near], elsewhere, dice)
            order = dice.sample(list(actions), len(actions))
            print(*order)
            with ThreadPoolExecutor(3) as threads:
                list(threads.map(timed, order))
            wait_until(lambda: not route.client.exists() and not route.server.exists(), "no link")
            # One program still has its context open.
            unload("roxe")


@pytest.mark.slow
def test_surroundings(form, alone):
    dice, rounds = random.Random(form.seed), form.size(2, 100)
    strike(form, dice)
    level = kernel_memory()
    for _ in range(rounds - 1):
        strike(form, dice)
    wait_until(lambda: kernel_memory() < level + (2 << 20), "the kernel's memory to come back")
    assert max(form.figures.values()) < form.limit(45, 5)
    form.figures.update(rounds=rounds)
