# SPDX-License-Identifier: GPL-2.0
"""The life of a link, also with programs running and beside rdma_rxe."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
from support.command import Process, rdma, run, run_failing
from support.device import Deltas
from support.lab import Route, load, loaded, unload
from support.names import Event, State, Status
from support.requests import send
from support.tools import endless_pingpong, pingpong
from support.verbs import Host, Qp
from support.wait import wait_until


def adding(name, netdev, driver="roxe"):
    return "rdma", "link", "add", name, "type", driver, "netdev", netdev.name


def works(device):
    with Host(device) as host:
        qp = Qp(host)
        qp.connect(qp).recv()
        return qp.attempt(send()) == Status.SUCCESS


def wait_gone(device):
    wait_until(lambda: not device.exists() and not device.debugfs.exists(), "the device to go")


def port_is_bound():
    return ":12B7 " in Path("/proc/net/udp").read_text()


def test_adding_loads_the_module_and_deleting_leaves_nothing(alone, lab):
    netdev = lab.netdev()
    run(*adding("first", netdev))
    (link,) = rdma("link", "show", "first/1")
    assert (loaded("roxe"), port_is_bound(), link["state"]) == (True, True, "ACTIVE")
    sysfs = Path("/sys/class/infiniband/first")
    identity = [(sysfs / name).read_text() for name in ("parent", "hca_type", "board_id")]
    assert identity == [f"{netdev.name}\n", "roxe\n", "software\n"]
    assert not (sysfs / "device").exists()
    run("rdma", "link", "del", "first")
    assert (rdma("link", "show"), port_is_bound()) == ([], False)
    assert os.listdir("/sys/kernel/debug/roxe") == []
    assert works(lab.link(netdev, name="first"))


def test_links_that_are_refused(lab, device):
    assert "File exists" in run_failing(*adding("second", device.netdev))
    assert "error" in run_failing(*adding(device.name, lab.netdev()))
    run("ip", "link", "add", "tagged", "link", lab.netdev().name, "type", "vlan", "id", 5)
    assert "Operation not permitted" in run_failing(*adding("second", lab.adopt("tagged")))
    assert works(device) and device.debugfs.exists()


def test_the_port_follows_its_netdev_and_qps_survive(lab):
    device = lab.same_host().client
    with Host(device) as host:
        qp = Qp(host)
        qp.connect(qp).recv()
        deltas = Deltas(device)
        for state, event, word in [
            ("down", Event.PORT_ERR, "DOWN"),
            ("up", Event.PORT_ACTIVE, "ACTIVE"),
        ]:
            device.netdev.set(state)
            wait_until(lambda event=event: event in host.take_events(), event.name)
            assert word in (device.port / "state").read_text()
        assert qp.state == State.RTS
        qp.do(send())
        deltas.expect(link_downed=1)
        assert device.sysfs_counters("counters")["link_downed"] == 1

        host.take_events()
        run("ip", "address", "add", "192.0.2.1/24", "dev", device.netdev.name)
        assert Event.GID_CHANGE in host.wait_events()


@pytest.mark.slow
@pytest.mark.parametrize("removal", ["link", "netdev", "module"])
def test_removal_with_programs_running(alone, lab, path, removal):
    route = lab.wire() if path == "wire" else lab.same_host()
    device = route.client
    with (
        Process("ibv_asyncwatch", "-d", device.name) as watcher,
        endless_pingpong(route, "-e", "-s", 1 << 18) as (_, client),
    ):
        watcher.wait_for(lambda watcher: "async event FD" in watcher.output)
        run(
            *{
                "link": ["rdma", "link", "del", device.name],
                "netdev": ["ip", "link", "del", device.netdev.name],
                "module": ["rmmod", "roxe"],
            }[removal]
        )
        wait_gone(device)
        watcher.wait_for(lambda watcher: "DEVICE_FATAL" in watcher.output)
        client.wait(check=False)
        unload("roxe")
    assert not port_is_bound()


def test_a_killed_program_leaves_nothing_behind(route):
    def resources():
        return [rdma("resource", "show", device.name) for device in (route.client, route.server)]

    before = resources()
    with endless_pingpong(route, "-s", 1 << 20):
        assert resources() != before
    wait_until(lambda: resources() == before, "the program's objects to go")
    assert route.client.counter("db_fifo_register") == 0


def test_a_debugfs_file_may_stay_open_across_an_unload(alone, lab):
    device = lab.same_host().client
    with open(device.debugfs / "qps") as qps, open(device.debugfs / "pacing/enabled") as setting:
        run("rdma", "link", "del", device.name)
        for file in (qps, setting):
            with pytest.raises(OSError):
                file.read()
        with Process("rmmod", "roxe") as rmmod:
            output = rmmod.wait(check=False)
        assert rmmod.status == 0 or "in use" in output


def test_beside_rdma_rxe(alone, lab):
    ours = lab.same_host().client
    load("rxe")
    # One driver has UDP port 4791 in each namespace.
    theirs = lab.link(lab.netdev(netns=lab.netns()), "rxe")
    assert "in use" in run_failing(*adding("third", theirs.netdev), netns=theirs.netns)
    for change in (["mtu", 9000], ["down"], ["up"]):
        ours.netdev.set(*change)
    pingpong(Route(ours, ours), "rc", "-c", "-n", 3)
    assert works(theirs)

    # rdma_rxe takes every device with its driver ID along.
    with endless_pingpong(Route(ours, ours), "-e"):
        unload("rxe")
        wait_gone(ours)
    assert not port_is_bound()
    # Setting the netdev down took its IPv6 address away.
    assert works(lab.link(replace(ours.netdev, ipv6="")))
