# SPDX-License-Identifier: GPL-2.0
"""Counter sets that are bound to QPs."""

import os

import pytest
from support.command import rdma, run
from support.device import Deltas
from support.lab import Route
from support.names import GRH, Status, Type
from support.requests import send, write
from support.tools import endless_pingpong
from support.verbs import Host, Qp, join
from support.wait import wait_until


def statistic(verb, device, *words):
    run("rdma", "statistic", "qp", verb, "link", f"{device.name}/1", *words)


def sets(device):
    return rdma("statistic", "qp", "show", "link", f"{device.name}/1")


@pytest.fixture
def auto(device):
    """Sets the automatic mode. List it before the fixtures that hold QPs."""
    yield lambda criteria: statistic("set", device, "auto", criteria, "on")
    statistic("set", device, "auto", "off")


def test_a_bound_set_counts_its_own_qps_and_the_port_counts_all(device, host):
    (a, b), (c, _) = join(Qp(host), Qp(host)), join(Qp(host), Qp(host))
    request = write(host.memory(8), host.memory(8))
    deltas = Deltas(device)
    a.do(request)
    statistic("bind", device, "lqpn", a.number)
    for qp in (a, a, c):
        qp.do(request)
    (bound,) = sets(device)
    assert (bound["lqpn"], bound["total_send_wrs"], bound["rx_write_requests"]) == (
        [a.number],
        2,
        0,
    )

    statistic("bind", device, "lqpn", b.number, "cntn", bound["cntn"])
    a.do(request)
    statistic("unbind", device, "cntn", bound["cntn"], "lqpn", a.number)
    a.do(request)
    (bound,) = sets(device)
    assert (bound["lqpn"], bound["total_send_wrs"], bound["rx_write_requests"]) == (
        [b.number],
        3,
        2,
    )
    deltas.expect(total_send_wrs=6, rx_write_requests=6)

    b.close()
    assert sets(device) == []
    deltas.expect(total_send_wrs=6, rx_write_requests=6)


def test_port_totals_stay_exact_when_sets_come_and_go_under_traffic(connect, route):
    a, b = connect(depth=255)
    request = write(a.host.memory(1 << 16), b.host.memory(1 << 16))
    deltas = route.deltas()
    for _ in range(2):
        for verb in ("bind", "unbind"):
            words = ["cntn", sets(route.server)[0]["cntn"]] if verb == "unbind" else []
            a.post(*[request] * 50)
            statistic(verb, route.server, *words, "lqpn", b.number)
    assert a.scq.statuses(200) == [Status.SUCCESS] * 200
    deltas.expect(rx_write_requests=200, total_send_wrs=200)
    assert deltas["sent_bytes"] == deltas["rcvd_bytes"]


def test_automatic_sets_by_type(device, auto):
    auto("type")
    deltas = Deltas(device)
    with Host(device) as host:
        a, b = join(Qp(host), Qp(host))
        ud = Qp(host, Type.UD).connect()
        b.recv(times=2)
        ud.recv(host.memory(GRH))
        for qp, request in [(a, send()), (a, send()), (ud, send(to=ud.to(ud)))]:
            qp.do(request)
        found = {tuple(sorted(item["lqpn"])): item["rdma_recvs"] for item in sets(device)}
        assert found == {tuple(sorted([a.number, b.number])): 2, (ud.number,): 1}
    assert sets(device) == []
    deltas.expect(rdma_recvs=3)


def test_automatic_sets_by_pid(device, auto):
    auto("pid")
    with endless_pingpong(Route(device, device), "-e") as programs, Host(device) as host:
        join(Qp(host), Qp(host))
        found = {item["pid"]: (len(item["lqpn"]), item["rdma_recvs"] > 0) for item in sets(device)}
        assert found == {os.getpid(): (2, False)} | {p.pid: (1, True) for p in programs}
    wait_until(lambda: sets(device) == [], "the sets to go")


def test_a_link_goes_with_sets_bound(lab):
    route = lab.same_host()
    statistic("set", route.client, "auto", "pid", "on")
    with endless_pingpong(route, "-e"):
        assert len(sets(route.client)) == 2
        run("rdma", "link", "del", route.client.name)
    assert not route.client.exists()
