# SPDX-License-Identifier: GPL-2.0
"""Rings that hold what no provider would write."""

import ctypes
import errno
import mmap
import os
import random
import struct
import time
from pathlib import Path

import pytest
from support import native
from support.names import Flag, Op, State, Status, Type
from support.requests import pattern, send, write
from support.verbs import Cq, Host, Qp, join
from support.wait import wait_until

# Offsets in the header of a ring, in a send slot and in a receive slot (rdma_user_rxe.h).
SHIFT, MASK, PRODUCER, CONSUMER, SLOTS = 0, 4, 128, 256, 384
OPCODE, FLAGS, AH_NUMBER, LENGTH, SGE_COUNT, SGES = 12, 16, 36, 184, 196, 208
RECV_SGE_COUNT = 28
REG_MR = 0x20


class Ring:
    def __init__(self, address):
        self.address = address
        self.slot_size, self.mask = 1 << self[SHIFT], self[MASK]

    def __getitem__(self, offset):
        return ctypes.c_uint32.from_address(self.address + offset).value

    def __setitem__(self, offset, value):
        ctypes.c_uint32.from_address(self.address + offset).value = value

    def push(self, slot):
        index = self[PRODUCER]
        ctypes.memmove(self.address + SLOTS + index * self.slot_size, bytes(slot), len(slot))
        self[PRODUCER] = (index + 1) & self.mask


def maps():
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if "/uverbs" in line]


def mapped():
    return {int(line.partition("-")[0], 16) for line in maps()}


def with_rings(make):
    """Returns what `make` makes, and its rings in the order of their slot sizes."""
    before = mapped()
    thing = make()
    return thing, *sorted(map(Ring, mapped() - before), key=lambda ring: ring.slot_size)


def exposed(host, type=Type.RC):
    """Returns a QP, its receive ring and its send ring."""
    cqs = {"scq": Cq(host), "rcq": Cq(host)}
    return with_rings(lambda: Qp(host, type, depth=15, **cqs))


def post_send_command(qp, requests=b""):
    """Rings the doorbell, which is a POST_SEND command with no requests."""
    response = ctypes.c_uint32()
    handle = native.field(qp.raw, native.QP_HANDLE)
    body = struct.pack("QIIII", ctypes.addressof(response), handle, bool(requests), 0, 56)
    body += requests
    os.write(qp.host.raw.cmd_fd, struct.pack("IHH", 28, (8 + len(body)) // 4, 1) + body)


def slot(local, remote, changes):
    """Returns a valid WRITE, but for the words that `changes` gives by offset."""
    wqe = bytearray(SGES + 16)
    struct.pack_into("Q4xII4xQI", wqe, 0, 7, Op.RDMA_WRITE, Flag.SIGNALED, remote.addr, remote.rkey)
    struct.pack_into(
        "I8xI8xQII", wqe, LENGTH, local.length, 1, local.addr, local.length, local.lkey
    )
    for offset, value in changes.items():
        struct.pack_into("I", wqe, offset, value)
    return wqe


@pytest.fixture
def bystander(connect, client, server):
    """Checks at the end that another connection of the same contexts still works."""
    a, _ = connect()
    yield
    target = server.memory(8)
    a.do(write(client.memory(pattern(8)), target))
    assert target.data == pattern(8)


pytestmark = pytest.mark.usefixtures("bystander")
same_host = pytest.mark.parametrize("path", ["same-host"])
INLINE = Flag.SIGNALED | Flag.INLINE


@same_host
@pytest.mark.parametrize(
    "changes, status",
    [
        ({}, Status.SUCCESS),
        ({at: 0xFFFFFFFF for at in (*range(56, SGE_COUNT, 4), 200, 204)}, Status.SUCCESS),
        ({OPCODE: REG_MR}, Status.LOC_QP_OP_ERR),
        ({OPCODE: 11}, Status.LOC_QP_OP_ERR),
        ({OPCODE: 0xFFFFFFFF}, Status.LOC_QP_OP_ERR),
        ({SGE_COUNT: 33}, Status.LOC_QP_OP_ERR),
        ({SGE_COUNT: 0x10000001}, Status.LOC_QP_OP_ERR),
        ({FLAGS: INLINE, LENGTH: 513}, Status.LOC_LEN_ERR),
        ({SGE_COUNT: 0, LENGTH: 0xFFFFFFFF}, Status.LOC_LEN_ERR),
        ({SGES + 8: 0xFFFFFFFF}, Status.LOC_LEN_ERR),
        ({SGES + 4: 0xFFFF8880}, Status.LOC_PROT_ERR),
        ({OPCODE: Op.ATOMIC_FETCH_AND_ADD, SGES + 8: 4}, Status.LOC_LEN_ERR),
        ({OPCODE: Op.BIND_MW}, Status.MW_BIND_ERR),
    ],
)
def test_a_send_slot(client, server, changes, status):
    a, _, sq = exposed(client)
    _, b = join(a, Qp(server))
    source, target = client.memory(pattern(64)), server.memory(128)
    sq.push(slot(source, target, changes))
    post_send_command(a)
    done = a.scq.next()
    assert (done.wr_id, done.status, b.state) == (7, status, State.RTS)
    assert target.data == (source.data if status == Status.SUCCESS else b"").ljust(128, b"\0")


@same_host
@pytest.mark.parametrize("number", [0, 0xFFFF, 0xFFFFFFFF])
def test_a_datagram_with_no_address_handle(client, number):
    a, _, sq = exposed(client, Type.UD)
    local = client.memory(8)
    a.connect()
    sq.push(slot(local, local, {OPCODE: Op.SEND, AH_NUMBER: number}))
    post_send_command(a)
    assert a.scq.next().status == Status.LOC_QP_OP_ERR


@pytest.mark.parametrize("count", [33, 0xFFFFFFFF])
def test_a_receive_slot_with_too_many_sges(client, server, count):
    b, rq, _ = exposed(server)
    a, _ = join(Qp(client), b)
    rq.push(struct.pack(f"Q{RECV_SGE_COUNT - 8}xI", 7, count))
    assert a.attempt(send()) == Status.REM_OP_ERR
    got = b.rcq.next()
    assert (got.wr_id, got.status) == (7, Status.LOC_QP_OP_ERR)
    b.wait_state(State.ERR)


@same_host
def test_the_geometry_in_a_header_is_not_believed(client, server):
    a, _, sq = exposed(client)
    join(a, Qp(server))
    source, target = client.memory(pattern(64)), server.memory(64)
    for _ in range(40):
        sq.push(slot(source, target, {}))
        sq[SHIFT], sq[MASK], sq[CONSUMER] = 31, 0xFFFFFFFF, 0x7FFFFFF0
        sq[PRODUCER] |= 0xFFFF0000
        post_send_command(a)
        assert a.scq.next().status == Status.SUCCESS
        sq[PRODUCER] &= sq.mask
    assert (a.scq.poll(), target.data) == ([], source.data)


@same_host
def test_a_producer_that_goes_back_cannot_complete_more_than_a_ring(client, server):
    a, _, sq = exposed(client)
    a.connect(Qp(server), timeout=0).post(*[send()] * 10)
    sq[PRODUCER] = 3
    post_send_command(a)
    a.modify(State.ERR)
    assert [c.wr_id for c in a.scq.wait(3)] == [1, 2, 3]
    a.close()
    assert len(a.scq.poll()) <= 2 * sq.mask
    assert client.device.counter("db_fifo_register") == 0


@same_host
def test_a_wild_cq_header_misplaces_no_completion(client, server):
    cq, ring = with_rings(lambda: Cq(client, 7))
    a, _ = join(Qp(client, scq=cq), Qp(server))
    request = write(client.memory(8), server.memory(8))
    for index in range(20):
        ring[SHIFT], ring[MASK], ring[PRODUCER] = 31, 0xFFFFFFFF, 0x7FFFFFF0
        ring[CONSUMER] = 0xFFFFFF00 | index
        a.post(request)
        wait_until(lambda: ring[PRODUCER] != 0x7FFFFFF0, "the completion")
        assert ring[PRODUCER] == (index + 1) & 7
        assert ring[SLOTS + (index & 7) * ring.slot_size] == index + 1


@same_host
def test_requests_in_the_command_itself_are_refused(connect):
    a, _ = connect()
    with pytest.raises(OSError) as refusal:
        post_send_command(a, bytes(56))
    assert refusal.value.errno == errno.EINVAL


@pytest.mark.parametrize("type", Type)
def test_random_slots_each_complete_once_and_touch_no_other_memory(client, server, type):
    dice = random.Random(int(type))
    a, _, sq = exposed(client, type)
    b = Qp(server, type)
    guarded = [host.memory(pattern(4096), 0) for host in (client, server)]
    local = client.register(guarded[0].addr + 1024, 1024)
    remote = server.register(guarded[1].addr + 1024, 1024)
    words = [*range(20, 56, 4), LENGTH, SGE_COUNT, *range(SGES, SGES + 16, 4)]
    for _ in range(25):
        a.modify(State.RESET)
        b.modify(State.RESET)
        join(a, b, rnr_retry=0, timeout=10, retry_cnt=0)
        for _ in range(4):
            changes = {dice.choice(words): dice.getrandbits(dice.choice([1, 4, 11, 32]))}
            changes |= {OPCODE: dice.choice(list(Op)), FLAGS: dice.getrandbits(4) | Flag.SIGNALED}
            sq.push(slot(local[: dice.choice([0, 8, 1024])], remote, changes))
        post_send_command(a)
        assert [c.wr_id for c in a.scq.wait(4)] == [7] * 4
    assert a.scq.poll() == []
    for page in guarded:
        assert page[:1024].data + page[2048:].data == pattern(4096)[:1024] + pattern(4096)[2048:]


@same_host
def test_a_ring_outlives_its_qp_and_cannot_be_mapped_from_elsewhere(client, server):
    a, _, sq = exposed(client)
    line = next(line for line in maps() if line.startswith(f"{sq.address:x}-"))
    start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
    size, offset = end - start, int(line.split()[2], 16)
    with pytest.raises(OSError):
        mmap.mmap(client.raw.cmd_fd, size + 4096, offset=offset)
    with Host(client.device) as stranger, pytest.raises(OSError):
        mmap.mmap(stranger.raw.cmd_fd, size, offset=offset)

    with mmap.mmap(client.raw.cmd_fd, size, offset=offset) as again:
        a.close()
        again[:] = pattern(size)
        # The ring is freed a grace period later. That must leave no trace in it either.
        time.sleep(0.5)
        Qp(client)
        kept, written = again[:], pattern(size)
    assert [at for at in range(size) if kept[at] != written[at]] == []
