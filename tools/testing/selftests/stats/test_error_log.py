# SPDX-License-Identifier: GPL-2.0
"""The completion error log, and vendor_err."""

import time

import pytest
from support.command import rdma
from support.names import State, Status, Type
from support.requests import invalidate, send, write
from support.verbs import Qp, join
from support.wait import wait_until


@pytest.fixture
def logged(kernel_log):
    """Repeats a failure until the rate limit lets it be logged; returns its result and lines."""

    def logged(provoke, count=1):
        def attempt():
            start = len(kernel_log.lines("roxe: "))
            result = provoke()
            lines = kernel_log.lines("roxe: ")[start:]
            if len(lines) >= count:
                return result, lines
            time.sleep(0.5)

        return wait_until(attempt, "the log's rate limit to pass")

    return logged


def test_one_line_says_it_all_and_flushes_say_nothing(host, logged):
    span, name = host.memory(8), host.device.name

    def provoke():
        a, _ = join(Qp(host), Qp(host))
        a.recv(times=3)
        a.post(*[write(span, span)] * 25, write(span[:9], span), send(), send())
        assert (len(a.scq.wait(28)), len(a.rcq.wait(3))) == (28, 3)
        return a

    qp, (line,) = logged(provoke)
    words = line.split()
    assert int(words[5]) in [cq["cqn"] for cq in rdma("resource", "show", "cq", "dev", name)]
    assert line == (
        f"roxe: {name}: qp {qp.number} cq {words[5]} wr_id 0x1a RDMA_WRITE: "
        f"status 4 (local protection error): lkey {span.lkey:#x} ends before the range does"
    )


def test_both_ends_report_a_receive_that_is_too_short(host, logged):
    span = host.memory(8)

    def provoke():
        a, b = join(Qp(host), Qp(host))
        b.recv(span[:4])
        a.attempt(send(span))
        b.rcq.next()

    _, lines = logged(provoke, 2)
    assert sorted(line.partition(" wr_id 0x1 ")[2] for line in lines) == [
        "RECV: status 1 (local length error): message longer than the buffer",
        "SEND: status 9 (remote invalid request error): the peer sent NAK 0x61",
    ]


def test_the_responder_names_the_key_that_it_refused(host, logged):
    span = host.memory(8, pd=host.new_pd())
    request = write(host.memory(8), span)
    _, lines = logged(lambda: join(Qp(host), Qp(host))[0].attempt(request), 2)
    assert any(line.endswith(f"rkey {span.rkey:#x} belongs to another PD") for line in lines)


def test_the_log_is_rate_limited(host, kernel_log):
    qp = Qp(host, Type.UD).connect()
    request = send(host.memory(8).but(lkey=0), to=qp.to(qp))
    start = time.monotonic()
    for _ in range(100):
        assert qp.attempt(request) == Status.LOC_PROT_ERR
        qp.modify(State.RTS)
    # Ten lines in five seconds.
    assert len(kernel_log.lines("wr_id")) <= 10 * ((time.monotonic() - start) // 5 + 2)


def test_vendor_err(host):
    span = host.memory(16)
    for request, code in [
        (write((), span), 0),
        (write([span.but(length=2**31), span], span), 0x05),
        (send(), 0x11),
        (write(span, span.but(rkey=0)), 0x13),
        (write(span.but(lkey=0), span), 0x21),
        (write(span[:17], span), 0x25),
        (invalidate(0), 0x41),
    ]:
        a, _ = join(Qp(host), Qp(host), rnr_retry=0)
        a.post(request, write((), span))
        assert [completion.vendor_err for completion in a.scq.wait(2)] == [code, 0]
