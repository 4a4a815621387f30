# SPDX-License-Identifier: GPL-2.0
"""Memory windows, and local and remote invalidation."""

import errno

import pytest
from pyverbs.base import inc_rkey
from pyverbs.mr import MWBind, MWBindInfo
from support.names import FULL, REMOTE, Access, Flag, State, Status, Type, WcFlag, WcOp
from support.requests import (
    bind,
    fetch_add,
    invalidate,
    pattern,
    read,
    send,
    send_invalidate,
    write,
)
from support.verbs import Qp, join, refused

BINDABLE = Access.LOCAL_WRITE | Access.MW_BIND
both_types = pytest.mark.parametrize("kind", [1, 2])


@pytest.fixture
def region(server):
    """Memory that the peer can reach through a window alone."""
    return server.memory(4096, BINDABLE)


@pytest.fixture
def source(client):
    return client.memory(pattern(64))


def try_bind(qp, window, span, access=REMOTE):
    """Returns the bind's completion, and the span as the peer would name it."""
    rkey = inc_rkey(window.rkey)
    if window.type == 1:
        info = MWBindInfo(span.mr, span.addr, span.length, access)
        qp.raw.bind_mw(window, MWBind(info, Flag.SIGNALED))
    else:
        qp.post(bind(window, span, access))
    return qp.scq.next(), span.but(rkey=rkey)


def bound(qp, window, span, access=REMOTE):
    done, view = try_bind(qp, window, span, access)
    assert (done.status, done.opcode) == (Status.SUCCESS, WcOp.BIND_MW)
    return view


@both_types
def test_a_window_opens_its_range(connect, region, source, kind):
    a, b = connect()
    view = bound(b, b.host.window(kind), region[128:192])
    back = a.host.memory(72)
    a.post(write(source, view), read(back[:64], view), fetch_add(back[64:], view, 0))
    assert a.scq.statuses(3) == [Status.SUCCESS] * 3
    assert back.data == source.data + source[:8].data
    assert region.data == bytes(128) + source.data + bytes(4096 - 192)


@both_types
def test_the_windows_own_bounds_and_rights_govern(connect, server, source, kind):
    region = server.memory(4096, FULL | BINDABLE)
    for shift, access in [(1, REMOTE), (-1, REMOTE), (0, Access.REMOTE_READ)]:
        a, b = connect()
        view = bound(b, server.window(kind), region[128:192], access)
        assert a.attempt(write(source, view[shift:])) == Status.REM_ACCESS_ERR
    assert region.data == bytes(4096)


@both_types
def test_a_windows_key_is_no_lkey(connect, region, kind):
    _, b = connect()
    view = bound(b, b.host.window(kind), region)
    assert b.attempt(send(view.but(lkey=view.rkey))) == Status.LOC_PROT_ERR


@both_types
def test_bad_binds(connect, server, region, kind):
    other = server.new_pd()
    spans = {
        "no MW_BIND": server.memory(64),
        "no local write": server.memory(64, Access.MW_BIND),
        "QP's PD": server.memory(64, BINDABLE, other),
        "beyond": region[1:4097],
        "before": region[-1:8],
    }
    if kind == 2:
        # For type 1, libibverbs itself refuses a window and a region of two PDs.
        spans |= {"empty": region[:0], "region's PD": spans["QP's PD"], "window's PD": region}
    for fault, span in spans.items():
        _, b = connect()
        window = server.window(kind, other if fault in ("QP's PD", "window's PD") else None)
        assert try_bind(b, window, span)[0].status == Status.MW_BIND_ERR, fault
        assert b.state == State.ERR


@both_types
def test_a_region_with_a_window_stays_until_the_window_goes(connect, region, source, kind):
    a, b = connect()
    window = b.host.window(kind)
    view = bound(b, window, region)
    with refused(errno.EBUSY):
        region.mr.close()
    a.do(write(source, view))
    window.close()
    region.mr.close()
    assert a.attempt(write(source, view)) == Status.REM_ACCESS_ERR


@both_types
def test_binding_on_uc(connect, region, source, kind):
    a, b = connect(Type.UC)
    b.recv()
    a.do(write(source, bound(b, b.host.window(kind), region), imm=1))
    assert (b.rcq.next().status, region[:64].data) == (Status.SUCCESS, source.data)


def test_type_1_serves_any_qp_is_rebound_and_is_unbound_by_length_0(connect, region, source):
    _, binder = connect()
    window = binder.host.window(1)

    def status(view):
        return connect()[0].attempt(write(source, view))

    first = bound(binder, window, region[:64])
    assert status(first) == Status.SUCCESS
    second = bound(binder, window, region[64:128])
    assert (status(first), status(second)) == (Status.REM_ACCESS_ERR, Status.SUCCESS)
    assert connect()[1].attempt(invalidate(second.rkey)) == Status.MW_BIND_ERR
    unbound = bound(binder, window, region[64:64])
    assert status(second) == status(unbound) == Status.REM_ACCESS_ERR
    region.mr.close()


def test_type_2_belongs_to_the_qp_that_bound_it(connect, region, source):
    a, b = connect()
    view = bound(b, b.host.window(2), region)
    assert connect()[0].attempt(write(source, view)) == Status.REM_ACCESS_ERR
    assert connect()[1].attempt(invalidate(view.rkey)) == Status.MW_BIND_ERR
    a.do(write(source, view))


def test_type_2_cannot_be_bound_twice(connect, region):
    _, b = connect()
    window = b.host.window(2)
    bound(b, window, region)
    assert try_bind(b, window, region)[0].status == Status.MW_BIND_ERR


def test_type_2_may_be_zero_based(connect, region, source):
    a, b = connect()
    view = bound(b, b.host.window(2), region[128:256], REMOTE | Access.ZERO_BASED)
    a.do(write(source, view.but(addr=64)))
    assert region[192:256].data == source.data
    assert a.attempt(write(source, view.but(addr=65))) == Status.REM_ACCESS_ERR


def test_type_2_outlives_its_qp_but_serves_no_other(connect, region, source):
    _, b = connect()
    view = bound(b, b.host.window(2), region)
    b.close()
    assert connect()[0].attempt(write(source, view)) == Status.REM_ACCESS_ERR


def test_local_invalidation_frees_the_window_for_another_bind(connect, region, source):
    a, b = connect()
    window = b.host.window(2)
    view = bound(b, window, region[:64])
    assert b.do(invalidate(view.rkey)).opcode == WcOp.LOCAL_INV
    assert a.attempt(write(source, view)) == Status.REM_ACCESS_ERR
    c, d = connect()
    c.do(write(source, bound(d, window, region[64:128])))
    assert region[:128].data == bytes(64) + source.data


def test_send_with_invalidate(connect, region, source):
    a, b = connect()
    view = bound(b, b.host.window(2), region)
    b.recv(region)
    a.do(send_invalidate(source, view.rkey))
    got = b.rcq.next()
    assert (got.status, got.flags, got.word) == (Status.SUCCESS, WcFlag.WITH_INV, view.rkey)
    assert (got.byte_len, region[:64].data) == (64, source.data)
    assert a.attempt(write(source, view)) == Status.REM_ACCESS_ERR


def test_an_invalidate_waits_for_the_requests_before_it(client, server, region, source):
    a, b = join(Qp(client), Qp(server))
    view = bound(b, server.window(2), region)
    b.post(send(), invalidate(view.rkey))
    a.do(write(source, view))
    a.recv()
    assert [c.opcode for c in b.scq.wait(2)] == [WcOp.SEND, WcOp.LOCAL_INV]
    assert a.attempt(write(source, view)) == Status.REM_ACCESS_ERR
