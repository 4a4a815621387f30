# SPDX-License-Identifier: GPL-2.0
"""Doorbell pacing: a flood is paced, nothing else is, and the settings refuse nonsense."""

import errno

import pytest
from support.device import Deltas
from support.lab import Route
from support.names import State, Status
from support.requests import send, write
from support.tools import perftest
from support.verbs import Cq, Host, Qp, join
from support.wait import wait_until

EPISODE = ["pacing_alerts", "pacing_reschedule", "pacing_complete"]
PAUSES = ["pacing_pauses", "pacing_pause_us"]


def setting(device, name):
    return int((device.debugfs / "pacing" / name).read_text())


def settings(device):
    return {file.name: int(file.read_text()) for file in (device.debugfs / "pacing").iterdir()}


def wait_calm(device, deltas):
    wait_until(lambda: deltas["pacing_complete"], "the end of an episode")
    wait_until(
        lambda: setting(device, "probability") == setting(device, "idle_probability"), "calm"
    )
    assert device.counter("db_fifo_register") == 0


def backlog(host, count):
    """Rings for `count` long writes at once, and returns their QP."""
    a, _ = join(Qp(host, depth=count, scq=Cq(host, count)), Qp(host))
    a.post(*[write(host.memory(1 << 20), host.memory(1 << 20))] * count)
    return a


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_flood_is_paced_and_then_the_monitor_stops(device, host):
    deltas = Deltas(device)
    perftest(Route(device, device), "write_bw", "-q", 64, "-s", 1 << 20, "-n", 32, timeout=300)
    wait_calm(device, deltas)
    moved = deltas.moved()
    assert all(moved.get(name) for name in EPISODE + PAUSES), moved
    assert moved["rx_write_requests"] == 64 * 32
    assert moved["pacing_complete"] <= moved["pacing_alerts"]

    # While another timer, of 67 ms, runs out, the monitor's does not fire.
    calm = Deltas(device)
    assert Qp(host).connect(Qp(host), timeout=14, retry_cnt=0).attempt(send()) != Status.SUCCESS
    calm.expect(**dict.fromkeys(EPISODE, 0))


def test_light_traffic_is_never_paced(connect, route):
    a, b = connect()
    request = write(a.host.memory(65536), b.host.memory(65536))
    deltas = route.deltas()
    with route.client.setting("pacing/idle_probability", 0xFFFF):
        for _ in range(3):
            for _ in range(30):
                a.post(request)
            assert a.scq.statuses(30) == [Status.SUCCESS] * 30
    deltas.expect(**dict.fromkeys(EPISODE + PAUSES, 0))


def test_requests_that_wait_for_a_peer_are_no_backlog(host):
    deltas = Deltas(host.device)
    stuck = Qp(host, depth=1023).connect(Qp(host), timeout=0)
    stuck.post(*[send()] * 1000)
    wait_calm(host.device, deltas)

    waiting = Deltas(host.device)
    with host.device.setting("pacing/idle_probability", 0xFFFF):
        stuck.post(send())
    waiting.expect(send_doorbell_updates=1, **dict.fromkeys(EPISODE + PAUSES, 0))


@pytest.mark.parametrize("enabled", [1, 0])
def test_only_the_owner_of_the_backlog_pauses_and_only_if_enabled(device, host, enabled):
    with (
        device.setting("pacing/idle_probability", 0xFFFF),
        device.setting("pacing/enabled", enabled),
        Host(device) as neighbour,
    ):
        light, _ = join(Qp(neighbour), Qp(neighbour))
        small = write(neighbour.memory(8), neighbour.memory(8))
        deltas = Deltas(device)
        heavy = backlog(host, 8000)
        assert 500 < device.counter("db_fifo_register") <= 8000

        pauses = deltas["pacing_pauses"]
        for _ in range(5):
            light.do(small)
        assert deltas["pacing_pauses"] == pauses
        heavy.post(write((), host.memory(8)))
        assert deltas["pacing_pauses"] == pauses + enabled
        assert (deltas["pacing_pause_us"] > 0) == enabled

        wait_until(lambda: deltas["pacing_alerts"] and deltas["pacing_reschedule"], "an episode")
        heavy.modify(State.RESET)
    wait_calm(device, deltas)


NONSENSE = {
    "enabled": [2],
    "threshold": [0, 500, 2**32],
    "alarm": [0, 250, 2**24 + 1],
    "idle_probability": [0, 0x10000],
    "max_pause_us": [0, 10**6],
    "period_ms": [0, 10**4],
}


def test_nonsense_is_refused_and_changes_nothing(device):
    before = settings(device)
    for name, values in NONSENSE.items():
        for text in [*values, -1, " ", "x", "1x", "1 1", "1.5", "9" * 100, "\xff"]:
            with pytest.raises(OSError) as refusal:
                (device.debugfs / "pacing" / name).write_text(f"{text}\n")
            assert refusal.value.errno in (errno.EINVAL, errno.ERANGE), (name, text)
    with pytest.raises(OSError):
        (device.debugfs / "pacing/probability").write_text("1\n")
    assert settings(device) == before


def test_settings_are_taken_as_people_type_them(device):
    with device.setting("pacing/threshold", 250):
        for value, text in enumerate(["11", "12\n", " 13 \r\n"], 11):
            (device.debugfs / "pacing/threshold").write_text(text)
            assert setting(device, "threshold") == value
