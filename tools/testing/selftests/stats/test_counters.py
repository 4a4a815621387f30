# SPDX-License-Identifier: GPL-2.0
"""Each operation and each error moves exactly its counters."""

import pytest
from support.command import run
from support.device import Deltas
from support.names import GRH, State, Status, Type
from support.requests import compare_swap, fetch_add, read, send, write
from support.tools import rping
from support.verbs import Qp, Srq, join

RXE_NAMES = """sent_pkts rcvd_pkts duplicate_request out_of_seq_request rcvd_rnr_err send_rnr_err
    rcvd_seq_err ack_deferred retry_exceeded_err retry_rnr_exceeded_err completer_retry_err
    send_err link_downed rdma_sends rdma_recvs sent_bytes rcvd_bytes""".split()
MLX5_NAMES = """rx_write_requests rx_read_requests rx_atomic_requests out_of_buffer out_of_sequence
    rnr_nak_retry_err packet_seq_err implied_nak_err implied_nak_seq_err local_ack_timeout_err
    req_transport_retries_exceeded req_rnr_retries_exceeded req_cqe_error resp_cqe_error
    req_cqe_flush_error resp_cqe_flush_error req_remote_invalid_request req_remote_access_errors
    resp_remote_access_errors resp_local_length_error rx_icrc_encapsulated""".split()
RETH, AETH, DETH, IMMEDIATE, ATOMIC_ETH, ATOMIC_ACK = 16, 4, 8, 4, 28, 8
ONE_REQUEST = {"total_send_wrs": 1, "send_doorbell_updates": 1, "completions": 1}
RECEIVED = {"total_recv_wrs": 1, "rdma_recvs": 1, "completions": 2}


def traffic(ip, packets, extra):
    """The counts for packets that hold `extra` bytes beside IP, UDP, BTH and ICRC."""
    size = packets * ((20 if ip == 4 else 40) + 8 + 12 + 4) + extra
    return {"sent_pkts": packets, "rcvd_pkts": packets, "sent_bytes": size, "rcvd_bytes": size}


def test_sysfs_and_netlink_agree_and_have_the_known_names(device):
    counters = device.counters()
    assert counters == device.sysfs_counters()
    assert counters.keys() >= {*RXE_NAMES, *MLX5_NAMES}
    assert "pacing_alerts" in run("rdma", "statistic", "show")


@pytest.mark.parametrize("ip", [4, 6])
def test_an_operation_moves_these_counters_and_no_other(connect, route, ip):
    (a, b), (uc, uc_peer), (ud, ud_peer) = connect(), connect(Type.UC), connect(Type.UD)
    local, remote = a.host.memory(2501), b.host.memory(2501 + GRH)
    for peer in (b, b, uc_peer, ud_peer):
        peer.recv(remote)
    sent, written = RECEIVED | {"rdma_sends": 1}, {"rx_write_requests": 1}
    atomic = (2, ATOMIC_ETH + AETH + ATOMIC_ACK, 1, {"rx_atomic_requests": 1})
    for qp, request, packets, extra, responses, own in [
        (a, send(local), 4, 2504 + AETH, 1, sent),
        (a, write(local, remote), 4, RETH + 2504 + AETH, 1, written),
        (a, write((), remote, imm=1), 2, RETH + IMMEDIATE + AETH, 1, written | RECEIVED),
        (a, read(local, remote), 4, RETH + 2504 + 2 * AETH, 3, {"rx_read_requests": 1}),
        (a, fetch_add(local[:8], remote), *atomic),
        (a, compare_swap(local[:8], remote), *atomic),
        (uc, write(local, remote), 3, RETH + 2504, 0, written),
        (uc, send(local), 3, 2504, 0, sent),
        (ud, send(local[:5], to=ud.to(ud_peer)), 1, DETH + 8, 0, sent),
    ]:
        expected = ONE_REQUEST | own | traffic(ip, packets, extra)
        expected |= {"ack_deferred": responses} if responses else {}
        deltas = route.deltas()
        qp.do(request)
        deltas.expect(**expected)
        assert deltas.moved() == expected


@pytest.mark.parametrize("path", ["wire"])
def test_each_device_counts_its_own_side(connect, route):
    a, b = connect()
    near, far = Deltas(route.client), Deltas(route.server)
    a.do(write(a.host.memory(2501), b.host.memory(2501)))
    near.expect(sent_pkts=3, rcvd_pkts=1, rx_write_requests=0, total_send_wrs=1)
    far.expect(sent_pkts=1, rcvd_pkts=3, rx_write_requests=1, total_send_wrs=0)


@pytest.mark.parametrize("fault", ["rkey", "length", "lkey"])
def test_errors(connect, route, fault):
    a, b = connect()
    local, remote = a.host.memory(16), b.host.memory(8)
    request, counted = {
        "rkey": (
            write(local, remote),
            {"req_remote_access_errors": 1, "resp_remote_access_errors": 1}
            | {"resp_cqe_error": 3, "resp_cqe_flush_error": 3},
        ),
        "length": (
            send(local),
            {"req_remote_invalid_request": 1, "resp_local_length_error": 1}
            | {"resp_cqe_error": 3, "resp_cqe_flush_error": 2},
        ),
        "lkey": (send(local.but(lkey=0)), {}),
    }[fault]
    b.recv(remote, times=3)
    deltas = route.deltas()
    a.post(request, send())
    counted |= {"req_cqe_error": 2, "req_cqe_flush_error": 1, "rdma_sends": 0, "rdma_recvs": 0}
    deltas.expect(**dict.fromkeys(MLX5_NAMES, 0) | counted)


def test_a_sequence_nak_that_acknowledges_earlier_packets(client, server, route):
    a, b = Qp(client), Qp(server)
    a.connect(b, timeout=0, sq_psn=10)
    deltas = route.deltas()
    a.post(send(), send())
    deltas.expect(rx_drop_qp_state=2)
    b.connect(a, rq_psn=11).recv(times=2)
    a.post(send())
    assert a.scq.statuses(3) == [Status.SUCCESS] * 3
    deltas.expect(rcvd_seq_err=1, packet_seq_err=1)


def test_batching(client, server, route):
    srq = Srq(server)
    (a, b), (c, _) = join(Qp(client), Qp(server)), join(Qp(client), Qp(server, srq=srq))
    deltas = route.deltas()
    b.recv(times=12)
    srq.recv(times=5)
    a.post(*[send().unsignalled()] * 9, send())
    a.scq.next()
    for _ in range(3):
        c.do(send())
    deltas.expect(
        total_send_wrs=13,
        send_doorbell_updates=4,
        total_recv_wrs=13,
        completions=4 + 13,
        # The provider makes these calls without entering the kernel.
        recv_doorbell_updates=0,
        polls=0,
        idle_polls=0,
    )
    b.modify(State.ERR)
    deltas.expect(total_recv_wrs=15, completions=19)


def test_batching_of_a_kernel_consumer(lab):
    route = lab.same_host()
    deltas = route.deltas()
    rping(route, 1)
    moved = deltas.moved()
    # The connection manager replaces the receive of each of its messages, and polls until empty.
    assert moved["recv_doorbell_updates"] >= 3
    assert moved["polls"] > moved.get("idle_polls", 0)


def test_the_standard_port_counters(connect, route):
    a, b = connect()
    a.do(write(a.host.memory(2501), b.host.memory(2501)))
    for device in {route.client, route.server}:
        port, own = device.sysfs_counters("counters"), device.sysfs_counters()
        assert port["port_xmit_packets"] == own["sent_pkts"] > 0
        assert port["port_rcv_packets"] == own["rcvd_pkts"] > 0
        assert port["port_xmit_data"] == own["sent_bytes"] // 4
        assert port["port_rcv_data"] == own["rcvd_bytes"] // 4
