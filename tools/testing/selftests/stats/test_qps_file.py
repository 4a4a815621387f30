# SPDX-License-Identifier: GPL-2.0
"""The debugfs file `qps`."""

from support.names import Flag, State, Type
from support.requests import read, send, write
from support.verbs import Qp, join
from support.wait import wait_until


def lines(device):
    text = (device.debugfs / "qps").read_text()
    records = [dict(word.split("=") for word in line.split()) for line in text.splitlines()]
    return {int(record["qp"]): record for record in records}


def shows(qp, **expected):
    def matches():
        line = lines(qp.host.device)[qp.number]
        print(line)
        return all(line[name] == str(value) for name, value in expected.items())

    wait_until(matches, str(expected))


def test_there_is_a_line_for_each_qp(host):
    qp = Qp(host, Type.UC)
    assert lines(host.device).keys() == {1, qp.number}
    shows(qp, type="UC", state="RESET")
    qp.close()
    assert lines(host.device).keys() == {1}


def test_psns_and_queue_fill(host):
    a, b = join(Qp(host), Qp(host), sq_psn=100, rq_psn=100, timeout=0, retry_cnt=5, rnr_retry=4)
    b.recv(host.memory(3000), times=3)
    a.do(send(host.memory(3000)))
    shows(a, type="RC", state="RTS", peer=b.number, sq_psn=103, sq="0/63", waiting="nothing")
    shows(b, rq_psn=103, rq="2/63")

    b.close()
    a.post(send(), send())
    shows(a, sq_psn=105, unacked_psn=103, sq="2/63", retries=5, rnr_retries=4, waiting="response")


def test_what_a_qp_waits_for(host):
    span = host.memory(8)
    for reason, requests in {
        "read_depth": [read(span, span)] * 2,
        "fence": [read(span, span), write(span, span).flagged(Flag.FENCE)],
        "window": [write(big := host.memory(8 << 20), big)],
    }.items():
        qp = Qp(host).connect(Qp(host), timeout=0, max_rd_atomic=1)
        qp.post(*requests)
        shows(qp, waiting=reason)

    a, _ = join(Qp(host), Qp(host), min_rnr_timer=0)
    a.post(send())
    shows(a, waiting="rnr")

    a, _ = join(Qp(host), Qp(host))
    a.modify(State.SQD)
    a.post(send())
    shows(a, state="SQD", sq="1/63", waiting="drain")
