# SPDX-License-Identifier: GPL-2.0
"""ACK timeouts and RNR waits. A slow machine makes them late, so only "never early" is tested."""

import itertools
from pathlib import Path

import pytest
from support.names import State, Status
from support.requests import pattern, read, send
from support.wait import SLOWDOWN, wait_until
from wire.packets import NAK_SEQUENCE, RNR
from wire.peer import MTU, P, ack, read_data, reading, sending

RNR_MS = [
    *(655.36, 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12),
    *(0.16, 0.24, 0.32, 0.48, 0.64, 0.96, 1.28, 1.92),
    *(2.56, 3.84, 5.12, 7.68, 10.24, 15.36, 20.48, 30.72),
    *(40.96, 61.44, 81.92, 122.88, 163.84, 245.76, 327.68, 491.52),
]

#: A timeout that the script can beat: about a second, and more under the checkers.
PATIENT = 17 + SLOWDOWN.bit_length()


def timeout_ns(code):
    return 4096 << code


@pytest.mark.parametrize(("code", "retry_cnt"), [(1, 7), (8, 7), (12, 3), (15, 1), (10, 0)])
def test_silent_peer_gets_retry_cnt_resends_and_none_early(peer, code, retry_cnt):
    qp = peer.connect(timeout=code, retry_cnt=retry_cnt)
    qp.post(send())
    times = [arrival.time for arrival in peer.expect(sending(P) * (retry_cnt + 1))]
    assert all(b - a >= timeout_ns(code) for a, b in itertools.pairwise(times))
    assert qp.scq.next().status == Status.RETRY_EXC_ERR
    assert qp.state == State.ERR
    peer.counted(
        local_ack_timeout_err=retry_cnt,
        resent_pkts=retry_cnt,
        req_transport_retries_exceeded=1,
        retry_exceeded_err=1,
    )


def test_timeout_0_waits_for_ever(peer):
    qp = peer.connect(timeout=0, retry_cnt=0)
    qp.post(send())
    peer.expect(sending(P))
    peer.silence(0.3)
    peer.send(ack(P))
    assert qp.scq.next().status == Status.SUCCESS
    peer.counted()


def test_progress_restarts_the_timer_and_the_last_ack_stops_it(peer, memory, far):
    data = pattern(2 * MTU)
    qp, sink = peer.connect(timeout=PATIENT), memory(len(data))
    qp.post(read(sink, far), send())
    peer.take(2)
    peer.silence(0.1)

    progress = peer.send(read_data(P, data)[0])
    resent, _ = peer.expect(reading(P + 1, far[MTU : 2 * MTU]), sending(P + 2))
    assert resent.time - progress >= timeout_ns(PATIENT)

    peer.send(read_data(P + 1, data[MTU:]), ack(P + 2))
    assert qp.scq.statuses(2) == [Status.SUCCESS] * 2
    assert sink.data == data
    peer.silence(1.1 * timeout_ns(PATIENT) / 1e9)
    peer.counted(local_ack_timeout_err=1)


def test_timeouts_and_naks_share_the_retries(peer):
    qp = peer.connect(timeout=PATIENT, retry_cnt=1)
    qp.post(send())
    peer.expect(sending(P))
    peer.send(ack(P, NAK_SEQUENCE))
    peer.expect(sending(P))
    assert qp.scq.next().status == Status.RETRY_EXC_ERR
    peer.counted(packet_seq_err=1, req_transport_retries_exceeded=1)


def test_timer_has_high_resolution(peer):
    """/proc/timer_list shows hrtimers, and not timers that count jiffies."""

    def timers():
        return Path("/proc/timer_list").read_text().count("[roxe]")

    qp, idle = peer.connect(timeout=25), timers()
    qp.post(send())
    wait_until(lambda: timers() > idle, "an hrtimer of roxe")


def test_no_rnr_wait_is_early_and_7_retries_never_run_out(peer):
    qp = peer.connect(retry_cnt=0, rnr_retry=7)
    qp.post(send())
    peer.expect(sending(P))
    for code, milliseconds in enumerate(RNR_MS):
        refused = peer.send(ack(P, RNR | code))
        (resent,) = peer.expect(sending(P))
        assert resent.time - refused >= milliseconds * 1e6, f"code {code}"
    peer.send(ack(P))
    assert qp.scq.next().status == Status.SUCCESS
    peer.counted(rnr_nak_retry_err=32, rcvd_rnr_err=32)


@pytest.mark.parametrize("rnr_retry", [0, 1, 6])
def test_rnr_retries_run_out(peer, rnr_retry):
    qp = peer.connect(rnr_retry=rnr_retry)
    qp.post(send(), send())
    for _ in range(rnr_retry + 1):
        peer.expect(sending(P), sending(P + 1))
        peer.send(ack(P, RNR | 1))
    assert qp.scq.statuses(2) == [Status.RNR_RETRY_EXC_ERR, Status.WR_FLUSH_ERR]
    assert qp.state == State.ERR
    peer.counted(
        rnr_nak_retry_err=rnr_retry,
        rcvd_rnr_err=rnr_retry + 1,
        req_rnr_retries_exceeded=1,
        retry_rnr_exceeded_err=1,
    )


def test_rnr_nak_acknowledges_what_came_before_and_progress_reloads(peer):
    qp = peer.connect(rnr_retry=1)
    qp.post(*[send()] * 3)
    peer.take(3)
    for number in range(3):
        peer.send(ack(P + number, RNR | 1))
        peer.expect(*(sending(P + n) for n in range(number, 3)))
    assert qp.scq.statuses(2) == [Status.SUCCESS] * 2
    peer.counted(rnr_nak_retry_err=3)


def test_rnr_wait_stops_the_ack_timer(peer):
    qp = peer.connect(timeout=PATIENT, retry_cnt=0)
    qp.post(send())
    peer.expect(sending(P))
    # The ACK timer would expire during the wait of 655 ms.
    peer.silence(timeout_ns(PATIENT) / 1e9 - 0.6)
    peer.send(ack(P, RNR | 0))
    peer.expect(sending(P))
    peer.send(ack(P))
    assert qp.scq.next().status == Status.SUCCESS


def test_sequence_nak_that_rxe_sends_after_an_rnr_nak_is_ignored(peer):
    qp = peer.connect(retry_cnt=0)
    qp.post(send(), send())
    peer.take(2)
    refused = peer.send(ack(P, RNR | 0), ack(P, NAK_SEQUENCE))
    resent, _ = peer.expect(sending(P), sending(P + 1))
    assert resent.time - refused >= RNR_MS[0] * 1e6
    peer.counted(rnr_nak_retry_err=1, rx_drop_response=1)
