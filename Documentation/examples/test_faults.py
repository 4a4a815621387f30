# SPDX-License-Identifier: GPL-2.0
"""Tests that break their own connection. Run them with `roxe run pytest`."""

import os
from pathlib import Path

import pytest
from pyverbs.addr import AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPInitAttr
from pyverbs.wr import SGE, SendWR

# Each release of pyverbs has its own place for these.
IBV_QPT_RC, IBV_WR_RDMA_WRITE, IBV_WC_SUCCESS, IBV_WC_RETRY_EXC_ERR = 2, 0, 0, 12


@pytest.fixture
def fault():
    """Adds rules, and removes them after the test."""
    if "ROXE_FAULTS" not in os.environ:
        pytest.skip("not under roxe run")
    file, added = Path(os.environ["ROXE_FAULTS"]), []

    def add(rule):
        file.write_text(rule)
        added.append(rule)

    yield add
    file.write_text("".join(f"remove {rule}\n" for rule in added))


class Loop:
    """An RC QP that is connected to itself, and gives up on a request after 4 s."""

    def __init__(self, context: Context, gid_index: int) -> None:
        pd, self.cq = PD(context), CQ(context, 1)
        self.memory = MR(pd, 8, 7)
        self.qp = QP(pd, QPInitAttr(IBV_QPT_RC, scq=self.cq, rcq=self.cq))
        route = GlobalRoute(context.query_gid(1, gid_index), sgid_index=gid_index)
        attr = QPAttr()
        attr.ah_attr, attr.dest_qp_num = AHAttr(is_global=1, gr=route), self.qp.qp_num
        attr.qp_access_flags, attr.timeout, attr.retry_cnt = 7, 17, 7
        self.qp.to_rts(attr)

    def write(self) -> int:
        piece = SGE(self.memory.buf, 8, self.memory.lkey)
        request = SendWR(opcode=IBV_WR_RDMA_WRITE, num_sge=1, sg=[piece])
        request.set_wr_rdma(self.memory.rkey, self.memory.buf)
        self.qp.post_send(request)
        while not (completions := self.cq.poll()[1]):
            pass
        return completions[0].status


@pytest.fixture
def loop():
    with Context(name=os.environ["DEVICE"]) as context:
        yield Loop(context, int(os.environ["GID"]))


def test_a_lost_packet_is_sent_again(loop, fault):
    fault(f"qp={loop.qp.qp_num} op=write drop")
    assert loop.write() == IBV_WC_SUCCESS


def test_a_connection_that_breaks(loop, fault):
    assert loop.write() == IBV_WC_SUCCESS
    fault(f"qp={loop.qp.qp_num} status=retry_exc_err")
    assert loop.write() == IBV_WC_RETRY_EXC_ERR
