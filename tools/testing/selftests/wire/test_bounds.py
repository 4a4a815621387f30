# SPDX-License-Identifier: GPL-2.0
"""There is a limit to what a peer can make the device keep."""

import mmap

import pytest
from support import native
from support.names import FULL, Access
from wire.packets import seal
from wire.peer import P, batch_sender, writing
from wire.traffic import workers_starved

MAX_PARKED, MAX_PARKED_ON_DEVICE = 512, 8192
BATCH_PACKETS = 64


def test_more_packets_than_may_wait_for_a_page(peer):
    peer.connect()
    target = peer.host.register(peer.host.map(4096), 4096, FULL | Access.ON_DEMAND)
    (write,) = writing(P, b"data", target)
    write.ack = False
    packets = [seal(peer.layers(write))] * (MAX_PARKED + 8)
    with workers_starved():
        peer.inject(*packets)
    peer.counted(rx_write_requests=1, duplicate_request=MAX_PARKED - 1, rx_drop_backlog=8)
    assert target[:4].data == b"data"


@pytest.mark.parametrize("ip", [6])
def test_more_packets_than_may_wait_on_a_device(peer):
    full, batches = MAX_PARKED_ON_DEVICE // MAX_PARKED, []
    target = peer.host.register(peer.host.map(4096), 4096, FULL | Access.ON_DEMAND)
    (write,) = writing(P, b"data", target)
    write.ack = False
    for _ in range(full + 1):
        peer.connect()
        batches += [[seal(peer.layers(write))] * BATCH_PACKETS] * (MAX_PARKED // BATCH_PACKETS)
    with batch_sender(peer.envelope, peer.cable.far.netns) as send:
        with workers_starved():
            for batch in batches:
                send(batch)
        duplicates = full * (MAX_PARKED - 1)
        peer.counted(
            rx_write_requests=full, duplicate_request=duplicates, rx_drop_backlog=MAX_PARKED
        )

        # The places are free again.
        assert native.libc.madvise(target.addr, 4096, mmap.MADV_DONTNEED) == 0
        send(batches[-1])
        peer.counted(rx_write_requests=1, duplicate_request=BATCH_PACKETS - 1)
