# SPDX-License-Identifier: GPL-2.0
"""libibverbs's constants under short names, so that scenarios and failures read well."""

from enum import EnumType, IntEnum, IntFlag
from types import SimpleNamespace

try:
    import pyverbs.enums as e
except ImportError:
    # Later releases keep each constant in the class of its enum.
    from pyverbs import libibverbs_enums

    kinds = [kind for kind in vars(libibverbs_enums).values() if isinstance(kind, EnumType)]
    e = SimpleNamespace(**{name: int(n) for kind in kinds for name, n in kind.__members__.items()})


def _members(prefix: str, names: str) -> dict[str, int]:
    return {name: int(getattr(e, prefix + name)) for name in names.split()}


Type = IntEnum("Type", _members("IBV_QPT_", "RC UC UD"))
State = IntEnum("State", _members("IBV_QPS_", "RESET INIT RTR RTS SQD SQE ERR"))
Flag = IntFlag("Flag", _members("IBV_SEND_", "FENCE SIGNALED SOLICITED INLINE"))
WcFlag = IntFlag("WcFlag", _members("IBV_WC_", "GRH WITH_IMM WITH_INV"))
Access = IntFlag(
    "Access",
    _members(
        "IBV_ACCESS_",
        """LOCAL_WRITE REMOTE_WRITE REMOTE_READ REMOTE_ATOMIC MW_BIND ZERO_BASED ON_DEMAND HUGETLB
        FLUSH_GLOBAL FLUSH_PERSISTENT""",
    ),
)
Op = IntEnum(
    "Op",
    _members(
        "IBV_WR_",
        """RDMA_WRITE RDMA_WRITE_WITH_IMM SEND SEND_WITH_IMM RDMA_READ ATOMIC_CMP_AND_SWP
        ATOMIC_FETCH_AND_ADD LOCAL_INV BIND_MW SEND_WITH_INV FLUSH ATOMIC_WRITE""",
    ),
)
WcOp = IntEnum(
    "WcOp",
    _members(
        "IBV_WC_",
        """SEND RDMA_WRITE RDMA_READ COMP_SWAP FETCH_ADD BIND_MW LOCAL_INV FLUSH ATOMIC_WRITE RECV
        RECV_RDMA_WITH_IMM""",
    ),
)
Status = IntEnum(
    "Status",
    _members(
        "IBV_WC_",
        """SUCCESS LOC_LEN_ERR LOC_QP_OP_ERR LOC_PROT_ERR WR_FLUSH_ERR MW_BIND_ERR BAD_RESP_ERR
        LOC_ACCESS_ERR REM_INV_REQ_ERR REM_ACCESS_ERR REM_OP_ERR RETRY_EXC_ERR RNR_RETRY_EXC_ERR
        REM_ABORT_ERR FATAL_ERR RESP_TIMEOUT_ERR GENERAL_ERR""",
    ),
)
Event = IntEnum(
    "Event",
    _members(
        "IBV_EVENT_",
        """CQ_ERR QP_FATAL QP_REQ_ERR QP_ACCESS_ERR COMM_EST SQ_DRAINED PATH_MIG PATH_MIG_ERR
        DEVICE_FATAL PORT_ACTIVE PORT_ERR LID_CHANGE PKEY_CHANGE SM_CHANGE SRQ_ERR
        SRQ_LIMIT_REACHED QP_LAST_WQE_REACHED CLIENT_REREGISTER GID_CHANGE""",
    ),
)

REMOTE = Access.REMOTE_WRITE | Access.REMOTE_READ | Access.REMOTE_ATOMIC
FULL = Access.LOCAL_WRITE | REMOTE
GRH = 40
QKEY = 0x11223344
