# SPDX-License-Identifier: GPL-2.0
"""The tracepoints."""

from support.device import Deltas
from support.names import State, Status, WcOp
from support.requests import send, write
from support.verbs import Cq, Qp, join
from support.wait import wait_until


def test_the_way_of_a_request(traced, connect, route, path):
    a, b = connect(sq_psn=100, rq_psn=100)
    a.do(write(a.host.memory(64), b.host.memory(64)))
    a.modify(State.ERR)
    near = {"dev": route.client.name, "qp": a.number}
    far = {"dev": route.server.name, "qp": b.number}
    assert traced("qp_state", "from", "to", **near) == [
        "RESET INIT",
        "INIT RTR",
        "RTR RTS",
        "RTS ERR",
    ]
    assert len(traced("doorbell", "backlog", **near)) == 1
    tx, rx = ("tx", "rx") if path == "wire" else ("tx_direct", "rx_direct")
    fields = ("dir", "psn", "packets", "len")
    assert sorted(traced("packet", *fields, **near)) == [f"{rx} 100 1 0", f"{tx} 100 1 64"]
    assert sorted(traced("packet", *fields, **far)) == [f"{rx} 100 1 64", f"{tx} 100 1 0"]
    assert traced("completion", "opcode", "status", **near) == [f"{WcOp.RDMA_WRITE} 0"]


def test_drops_and_resends_name_their_counter(traced, connect, route):
    a, b = connect(rnr_retry=1)
    assert a.attempt(send()) == Status.RNR_RETRY_EXC_ERR
    assert traced("drop", "reason", dev=route.server.name, qp=b.number) == ["out_of_buffer"] * 2
    assert traced("resend", "reason", dev=route.client.name, qp=a.number) == ["rnr_nak_retry_err"]


def test_a_pacing_episode_matches_its_counters(traced, host):
    deltas = Deltas(host.device)
    a, _ = join(Qp(host, depth=1000, scq=Cq(host, 1000)), Qp(host))
    a.post(*[write(host.memory(1 << 20), host.memory(1 << 20))] * 1000)
    wait_until(lambda: deltas["pacing_reschedule"], "an episode")
    a.modify(State.RESET)
    wait_until(lambda: deltas["pacing_complete"], "its end")

    steps = traced("pacing", "step")
    assert traced("pacing", "step", "occupancy", "probability")[-1] == "complete 0 127"
    assert int(traced("pacing", "occupancy", step="alert")[0]) > 500
    deltas.expect(
        pacing_alerts=steps.count("alert"),
        pacing_reschedule=steps.count("reschedule"),
        pacing_complete=1,
    )
