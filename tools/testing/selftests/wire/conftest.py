# SPDX-License-Identifier: GPL-2.0
"""Fixtures for the tests that play roxe's peer."""

import pytest
from support.requests import Span
from support.verbs import Host


@pytest.fixture(scope="session")
def cables():
    """Holds the one cable that the scripted tests share, for as long as its device lasts."""
    held = []
    yield held
    for cable in held:
        cable.close()


@pytest.fixture
def unplugged(cables, alone):
    """Like `alone`, and without the cable's namespace."""
    while cables:
        cables.pop().close()


@pytest.fixture
def cable(cables, driver):
    from wire.peer import Cable  # scapy takes seconds to import

    if cables and not cables[0].device.exists():
        cables.pop().close()
    if not cables:
        cables.append(Cable(driver))
    return cables[0]


@pytest.fixture
def peer(cable, ip):
    from wire.peer import Peer

    with Host(cable.device, ip) as host:
        yield Peer(cable, host)


@pytest.fixture
def memory(peer):
    """Registers memory on the device under test."""
    return peer.host.memory


@pytest.fixture
def far():
    """Memory that the scripted peer pretends to have."""
    return Span(0x7F12_3456_7800, 1 << 31, lkey=0, rkey=0x89ABCDEF, mr=None)
