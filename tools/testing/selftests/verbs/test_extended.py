# SPDX-License-Identifier: GPL-2.0
"""The ibv_wr_* and extended CQ interfaces, and FLUSH and ATOMIC WRITE, which need them."""

import contextlib
import errno
import socket

import pytest
from pyverbs.cq import CQEX, CqInitAttrEx, PollCqAttr
from support.names import FULL, GRH, Access, Event, Flag, Status, Type, WcOp, e
from support.requests import pattern, send, sges
from support.verbs import Cq, Qp, join
from support.wait import wait_until

NAMES = """SEND SEND_WITH_IMM RDMA_WRITE RDMA_WRITE_WITH_IMM RDMA_READ ATOMIC_CMP_AND_SWP
    ATOMIC_FETCH_AND_ADD FLUSH ATOMIC_WRITE""".split()
RC_OPS = sum(int(getattr(e, f"IBV_QP_EX_WITH_{name}")) for name in NAMES)


@contextlib.contextmanager
def batch(qp):
    qp.raw.wr_start()
    qp.raw.wr_flags = Flag.SIGNALED
    yield qp.raw
    qp.raw.wr_complete()


@pytest.fixture
def pair(connect):
    return connect(send_ops=RC_OPS, inline=64)


def test_a_batch_of_each_operation(pair):
    a, b = pair
    local, remote = a.host.memory(pattern(8) + bytes(24)), b.host.memory(24)
    b.recv(remote[:8])
    with batch(a) as wr:
        wr.wr_send_imm(5)
        wr.wr_set_sge(local[:8].sge())
        wr.wr_rdma_write(remote.rkey, remote.addr + 8)
        wr.wr_set_sge(local[:8].sge())
        wr.wr_rdma_read(remote.rkey, remote.addr + 8)
        wr.wr_set_sge(local[8:16].sge())
        wr.wr_atomic_fetch_add(remote.rkey, remote.addr + 16, 3)
        wr.wr_set_sge(local[16:24].sge())
        wr.wr_atomic_cmp_swp(remote.rkey, remote.addr + 16, 3, 4)
        wr.wr_set_sge(local[24:].sge())
    assert a.scq.statuses(5) == [Status.SUCCESS] * 5
    assert b.rcq.next().word == socket.htonl(5)
    assert remote[:16].data == local[:16].data == pattern(8) * 2
    assert (local[16:24].number, local[24:].number, remote[16:].number) == (0, 3, 4)


def test_the_length_of_an_sge_list_is_its_sum(pair):
    a, b = pair
    source, inbox = a.host.memory(pattern(3000)), b.host.memory(3000)
    b.recv(inbox)
    with batch(a) as wr:
        wr.wr_send()
        wr.wr_set_sge_list(3, sges([source[:10], source[10:2000], source[2000:]]))
    assert (b.rcq.next().byte_len, inbox.data) == (3000, source.data)


def test_inline_data(pair):
    a, b = pair
    source, inbox = a.host.memory(pattern(64)), b.host.memory(64)
    b.recv(inbox)
    with batch(a) as wr:
        wr.wr_send()
        wr.wr_set_inline_data(source.addr, 64)
    assert (b.rcq.next().byte_len, inbox.data) == (64, source.data)


def test_datagrams(connect):
    a, b = connect(Type.UD, send_ops=e.IBV_QP_EX_WITH_SEND)
    source, inbox, to = a.host.memory(pattern(64)), b.host.memory(GRH + 64), a.to(b)
    b.recv(inbox)
    with batch(a) as wr:
        wr.wr_send()
        wr.wr_set_ud_addr(to.ah, to.qpn, to.qkey)
        wr.wr_set_sge(source.sge())
    assert (b.rcq.next().src_qp, inbox[GRH:].data) == (a.number, source.data)


def test_a_misaligned_atomic(pair):
    a, b = pair
    word = b.host.memory(16)
    with batch(a) as wr:
        wr.wr_atomic_fetch_add(word.rkey, word.addr + 4, 1)
        wr.wr_set_sge(a.host.memory(8).sge())
    assert a.scq.next().status == Status.REM_INV_REQ_ERR
    assert (b.events(1), word.number) == ([Event.QP_ACCESS_ERR], 0)


@pytest.mark.parametrize(
    "offset, access, status",
    [
        (8, FULL, Status.SUCCESS),
        (4, FULL, Status.REM_INV_REQ_ERR),
        (16, FULL, Status.REM_ACCESS_ERR),
        (8, FULL & ~Access.REMOTE_WRITE, Status.REM_ACCESS_ERR),
    ],
)
def test_atomic_write(pair, offset, access, status):
    a, b = pair
    target = b.host.memory(16, access)
    with batch(a) as wr:
        wr.wr_atomic_write(target.rkey, target.addr + offset, b"abcdefgh")
    done = a.scq.next()
    assert done.status == status
    if status == Status.SUCCESS:
        assert (done.opcode, target.data) == (WcOp.ATOMIC_WRITE, bytes(8) + b"abcdefgh")
    else:
        assert target.data == bytes(16)


@pytest.mark.parametrize(
    "length, level, access, status",
    [
        (3000, e.IBV_FLUSH_RANGE, Access.FLUSH_GLOBAL, Status.SUCCESS),
        (0, e.IBV_FLUSH_MR, Access.FLUSH_GLOBAL, Status.SUCCESS),
        (3001, e.IBV_FLUSH_RANGE, Access.FLUSH_GLOBAL, Status.REM_ACCESS_ERR),
        (3000, e.IBV_FLUSH_RANGE, 0, Status.REM_ACCESS_ERR),
    ],
)
def test_flush(pair, length, level, access, status):
    a, b = pair
    source, target = a.host.memory(pattern(3000)), b.host.memory(3000, FULL | access)
    with batch(a) as wr:
        wr.wr_rdma_write(target.rkey, target.addr)
        wr.wr_set_sge(source.sge())
        wr.wr_flush(target.rkey, target.addr, length, e.IBV_FLUSH_GLOBAL, level)
    written, flushed = a.scq.wait(2)
    assert (written.status, flushed.status, target.data) == (Status.SUCCESS, status, source.data)
    assert status != Status.SUCCESS or flushed.opcode == WcOp.FLUSH


def test_polling_an_extended_cq(client, server):
    cq = Cq(server)
    fields = e.IBV_WC_EX_WITH_BYTE_LEN | e.IBV_WC_EX_WITH_QP_NUM
    cq.raw = server.keep(CQEX(server.raw, CqInitAttrEx(wc_flags=fields)))
    a, b = join(Qp(client), Qp(server, rcq=cq))
    b.recv(server.memory(64), times=2)
    for number, size in enumerate((5, 64), 1):
        a.do(send(client.memory(size)))
        wait_until(lambda: cq.raw.start_poll(PollCqAttr()) != errno.ENOENT, "a completion")
        seen = (cq.raw.wr_id, cq.raw.status, cq.raw.read_byte_len(), cq.raw.read_qp_num())
        cq.raw.end_poll()
        assert seen == (number, Status.SUCCESS, size, b.number)
