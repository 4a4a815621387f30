# SPDX-License-Identifier: GPL-2.0
"""A thin layer over pyverbs with which a test reads as a scenario.

Each wrapper keeps its pyverbs object in `raw`.
"""

import contextlib
import ctypes
import itertools
import mmap
import select
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv6Address
from typing import Any, Self

from pyverbs.addr import AH, GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ, CompChannel
from pyverbs.device import Context
from pyverbs.mr import MR, MW
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs.qp import QP, QPAttr, QPCap, QPEx, QPInitAttr, QPInitAttrEx
from pyverbs.srq import SRQ, SrqAttr, SrqInitAttr
from pyverbs.wr import SGE, RecvWR

from support import native
from support.device import Device, gid_of
from support.names import FULL, QKEY, Access, Event, State, Status, Type, WcFlag, e
from support.requests import Destination, Request, Span, Spans, sges
from support.wait import wait_until

#: What `Qp.connect` sets unless told otherwise. The PSNs wrap at the third packet, and the ACK
#: timeout (4 s) is too long to expire by chance on a busy machine.
DEFAULTS = {
    "pkey_index": 0,
    "port_num": 1,
    "qp_access_flags": FULL | Access.FLUSH_GLOBAL,
    "qkey": QKEY,
    "path_mtu": e.IBV_MTU_1024,
    "rq_psn": 0xFFFFFE,
    "sq_psn": 0xFFFFFE,
    "max_dest_rd_atomic": 16,
    "max_rd_atomic": 16,
    "min_rnr_timer": 20,
    "timeout": 20,
    "retry_cnt": 7,
    "rnr_retry": 7,
}
_MASKS = {
    "qp_state": e.IBV_QP_STATE,
    "pkey_index": e.IBV_QP_PKEY_INDEX,
    "port_num": e.IBV_QP_PORT,
    "qp_access_flags": e.IBV_QP_ACCESS_FLAGS,
    "qkey": e.IBV_QP_QKEY,
    "ah_attr": e.IBV_QP_AV,
    "dest_qp_num": e.IBV_QP_DEST_QPN,
    "path_mtu": e.IBV_QP_PATH_MTU,
    "rq_psn": e.IBV_QP_RQ_PSN,
    "sq_psn": e.IBV_QP_SQ_PSN,
    "max_dest_rd_atomic": e.IBV_QP_MAX_DEST_RD_ATOMIC,
    "max_rd_atomic": e.IBV_QP_MAX_QP_RD_ATOMIC,
    "min_rnr_timer": e.IBV_QP_MIN_RNR_TIMER,
    "timeout": e.IBV_QP_TIMEOUT,
    "retry_cnt": e.IBV_QP_RETRY_CNT,
    "rnr_retry": e.IBV_QP_RNR_RETRY,
    "en_sqd_async_notify": e.IBV_QP_EN_SQD_ASYNC_NOTIFY,
}
_INIT = "pkey_index port_num"
_RTR = "ah_attr dest_qp_num path_mtu rq_psn"
#: The attributes that INIT, RTR and RTS require.
_STEPS = {
    Type.RC: (
        f"{_INIT} qp_access_flags",
        f"{_RTR} max_dest_rd_atomic min_rnr_timer",
        "sq_psn max_rd_atomic timeout retry_cnt rnr_retry",
    ),
    Type.UC: (f"{_INIT} qp_access_flags", _RTR, "sq_psn"),
    Type.UD: (f"{_INIT} qkey", "", "sq_psn"),
}


@contextlib.contextmanager
def refused(code: int) -> Iterator[None]:
    """Require that the block's verb fails with that errno."""
    try:
        yield
    except PyverbsRDMAError as error:
        if error.error_code != code:
            raise
    else:
        raise AssertionError(f"succeeded, but should have failed with errno {code}")


@dataclass(frozen=True)
class Completion:
    wr_id: int
    status: Status
    opcode: int
    byte_len: int
    #: The immediate, as it lies in memory, or the key that was invalidated.
    word: int
    flags: WcFlag
    qp_num: int
    src_qp: int
    vendor_err: int


class Host:
    """A context and a PD on a device. Closing it destroys all that it made."""

    def __init__(self, device: Device, ip: int = 4) -> None:
        self.device, self.ip = device, ip
        self.raw = Context(name=device.name)
        self.pd = PD(self.raw)
        self.gid_index = device.gid_index(ip)
        self._events: list[tuple[Event, int | None]] = []
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            self._undo.close()
        finally:
            self.raw.close()

    def keep[T](self, thing: T) -> T:
        """Close a pyverbs object with the host, before those that were made earlier."""
        self._undo.callback(thing.close)
        return thing

    def defer(self, call: Any, *arguments: Any) -> None:
        """Make a call at that point of closing the host."""
        self._undo.callback(call, *arguments)

    def map(self, size: int, flags: int = mmap.MAP_PRIVATE) -> int:
        address = native.map_memory(size or 1, flags)
        self._undo.callback(native.libc.munmap, address, size or 1)
        return address

    def register(self, address: int, size: int, access: int = FULL, pd: PD | None = None) -> Span:
        mr = self.keep(MR(pd or self.pd, size, access, address))
        return Span(address, size, mr.lkey, mr.rkey, mr)

    def memory(self, content: int | bytes, access: int = FULL, pd: PD | None = None) -> Span:
        """Register that many zeroes, or those bytes, starting at a page boundary."""
        size = content if isinstance(content, int) else len(content)
        span = self.register(self.map(size), size or 1, access, pd)[:size]
        if isinstance(content, bytes):
            span.fill(content)
        return span

    def new_pd(self) -> PD:
        return self.keep(PD(self.raw))

    def window(self, kind: int, pd: PD | None = None) -> MW:
        """Allocate a memory window. Make it after its region, so that it is freed first."""
        return self.keep(MW(pd or self.pd, kind))

    def av(self, address: str, hop_limit: int = 64, **route: int) -> AHAttr:
        gid = GID(gid_of(address))
        grh = GlobalRoute(gid, sgid_index=self.gid_index, hop_limit=hop_limit, **route)
        return AHAttr(is_global=1, gr=grh)

    def ah(self, address: str, pd: PD | None = None, **route: int) -> AH:
        return self.keep(AH(pd or self.pd, attr=self.av(address, **route)))

    def take_events(self, source: Any = None) -> list[Event]:
        """Return and forget the asynchronous events so far: all, or one pyverbs object's."""
        fd = native.field(self.raw, native.ASYNC_FD)
        event = native.AsyncEvent()
        while select.select([fd], [], [], 0)[0]:
            if native.ibverbs.ibv_get_async_event(native.pointer(self.raw), ctypes.byref(event)):
                break
            native.ibverbs.ibv_ack_async_event(ctypes.byref(event))
            self._events.append((Event(event.type), event.element))
        element = source and native.pointer(source).value
        taken = [item for item in self._events if source is None or item[1] == element]
        self._events = [item for item in self._events if item not in taken]
        return [kind for kind, _ in taken]

    def wait_events(self, count: int = 1, source: Any = None) -> list[Event]:
        """Like `take_events`, but wait until there are at least `count`."""
        events: list[Event] = []

        def enough() -> bool:
            events.extend(self.take_events(source))
            return len(events) >= count

        wait_until(enough, f"{count} asynchronous events")
        return events


class _Object:
    host: Host
    raw: Any

    def events(self, count: int = 0) -> list[Event]:
        """Return and forget this object's events, once there are at least `count`."""
        return self.host.wait_events(count, self.raw)

    def close(self) -> None:
        self.raw.close()


class Cq(_Object):
    def __init__(self, host: Host, depth: int = 255, channel: bool = False, vector: int = 0):
        self.host = host
        self.channel = host.keep(CompChannel(host.raw)) if channel else None
        self.raw = host.keep(CQ(host.raw, depth, None, self.channel, vector))

    def poll(self, most: int = 1 << 30) -> list[Completion]:
        """Return the completions that are there now."""
        return [
            Completion(
                *(wc.wr_id, Status(wc.status), wc.opcode, wc.byte_len, wc.imm_data & 0xFFFFFFFF),
                *(WcFlag(wc.wc_flags), wc.qp_num, wc.src_qp, wc.vendor_err),
            )
            for wc in self.raw.poll(most)[1]
        ]

    def wait(self, count: int, timeout: float = 20) -> list[Completion]:
        """Return the next `count` completions."""
        found: list[Completion] = []

        def enough() -> bool:
            found.extend(self.poll(count - len(found)))
            return len(found) == count

        try:
            wait_until(enough, f"{count} completions", timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}; got {len(found)}, ending {found[-4:]}") from None
        return found

    def next(self, timeout: float = 20) -> Completion:
        return self.wait(1, timeout)[0]

    def statuses(self, count: int) -> list[Status]:
        return [completion.status for completion in self.wait(count)]

    def notified(self) -> bool:
        """Take one notification from the channel, if there is one."""
        if not select.select([native.field(self.channel, native.CHANNEL_FD)], [], [], 0)[0]:
            return False
        self.channel.get_cq_event(self.raw)
        return True


class _Receiver(_Object):
    _recv_ids: Iterator[int]

    def recv(self, spans: Spans = (), times: int = 1) -> None:
        """Post receives. Their wr_ids count up from 1."""
        local = sges(spans)
        wr = RecvWR(0, len(local) or 1, local or [SGE(0, 0, 0)])
        wr.num_sge = len(local)
        for _ in range(times):
            wr.wr_id = next(self._recv_ids)
            self.raw.post_recv(wr)


class Srq(_Receiver):
    def __init__(self, host: Host, depth: int = 63, sge: int = 1, pd: PD | None = None) -> None:
        self.host, self._recv_ids = host, itertools.count(1)
        self.granted = SrqInitAttr(SrqAttr(depth, sge))
        self.raw = host.keep(SRQ(pd or host.pd, self.granted))

    def arm(self, limit: int) -> None:
        self.raw.modify(SrqAttr(srq_limit=limit), e.IBV_SRQ_LIMIT)

    def resize(self, depth: int) -> None:
        self.raw.modify(SrqAttr(max_wr=depth), e.IBV_SRQ_MAX_WR)


class Qp(_Receiver):
    """A QP in RESET, with a send CQ and a receive CQ of its own unless they are given."""

    def __init__(
        self,
        host: Host,
        type: Type = Type.RC,
        *,
        depth: int = 63,
        recv_depth: int | None = None,
        sge: int = 4,
        inline: int = 0,
        scq: Cq | None = None,
        rcq: Cq | None = None,
        srq: Srq | None = None,
        signal_all: bool = False,
        send_ops: int = 0,
    ) -> None:
        self.host, self.type = host, type
        self.scq, self.rcq = scq or Cq(host), rcq or Cq(host)
        self._send_ids, self._recv_ids = itertools.count(1), itertools.count(1)
        cap = QPCap(depth, depth if recv_depth is None else recv_depth, sge, sge, inline)
        common = (type, None, self.scq.raw, self.rcq.raw, srq and srq.raw, cap, signal_all)
        if send_ops:
            mask = e.IBV_QP_INIT_ATTR_PD | e.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS
            init = QPInitAttrEx(*common, comp_mask=mask, pd=host.pd, send_ops_flags=send_ops)
            self.raw = host.keep(QPEx(host.raw, init))
        else:
            init = QPInitAttr(*common)
            self.raw = host.keep(QP(host.pd, init))
        self.granted: QPCap = init.cap
        self.number: int = self.raw.qp_num

    def modify(self, state: State | None = None, **values: Any) -> None:
        """Set exactly these fields of `ibv_qp_attr`."""
        if state is not None:
            values["qp_state"] = state
        attr = QPAttr()
        for name, value in values.items():
            setattr(attr, name, value)
        self.raw.modify(attr, sum(int(_MASKS[name]) for name in values))

    def connect(self, peer: "Qp | None" = None, until: State = State.RTS, **values: Any) -> Self:
        """Step up to a state. For a peer that is no `Qp`, give `ah_attr` and `dest_qp_num`."""
        values = DEFAULTS | values
        if peer:
            av = self.host.av(peer.host.device.address(self.host.ip))
            values = {"ah_attr": av, "dest_qp_num": peer.number} | values
        now = self.raw.qp_state
        for state, names in zip((State.INIT, State.RTR, State.RTS), _STEPS[self.type], strict=True):
            if now < state <= until:
                self.modify(state, **{name: values[name] for name in names.split()})
        return self

    def query(self) -> QPAttr:
        return self.raw.query(sum(map(int, _MASKS.values())) | e.IBV_QP_CAP)[0]

    @property
    def state(self) -> State:
        return State(self.query().qp_state)

    def wait_state(self, state: State) -> None:
        wait_until(lambda: self.state == state, f"QP {self.number} to enter {state.name}")

    def to(self, peer: "Qp", qkey: int = QKEY) -> Destination:
        address = peer.host.device.address(self.host.ip)
        return Destination(self.host.ah(address), peer.number, qkey)

    def post(self, *requests: Request) -> None:
        """Post sends with one doorbell. Their wr_ids count up from 1."""
        chain = [request.build(next(self._send_ids)) for request in requests]
        for wr, following in itertools.pairwise(chain):
            wr.next_wr = following
        self.raw.post_send(chain[0])

    def attempt(self, request: Request) -> Status:
        """Post one request, and return its status."""
        self.post(request)
        return self.scq.next().status

    def do(self, request: Request, timeout: float = 20) -> Completion:
        """Post one request that must succeed, and return its completion."""
        self.post(request)
        completion = self.scq.next(timeout)
        if completion.status != Status.SUCCESS:
            raise AssertionError(f"{request} ended in {completion}")
        return completion

    def _membership(self, call: Any, group: str, lid: int) -> int:
        return int(call(native.pointer(self.raw), IPv6Address(gid_of(group)).packed, lid))

    def attach(self, group: str, lid: int = 0) -> int:
        """Attach to the multicast group with that IP address; return 0 or an errno."""
        self.host._undo.callback(lambda: native.pointer(self.raw) and self.detach(group, lid))
        return self._membership(native.ibverbs.ibv_attach_mcast, group, lid)

    def detach(self, group: str, lid: int = 0) -> int:
        return self._membership(native.ibverbs.ibv_detach_mcast, group, lid)


def join(a: Qp, b: Qp, **values: Any) -> tuple[Qp, Qp]:
    """Bring two QPs to RTS, each with the other as its peer."""
    return a.connect(b, **values), b.connect(a, **values)
