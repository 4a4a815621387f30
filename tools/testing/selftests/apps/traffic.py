# SPDX-License-Identifier: GPL-2.0
"""Routes for applications, and the proof that their data took them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from support.device import Deltas
from support.lab import Lab, Route


def wire_in_one_namespace(lab: Lab) -> Route:
    """Make two devices joined by veth, for programs that cannot span namespaces."""
    ends = lab.veth()
    for end in ends:
        # Each end hears from an address of its own host.
        Path(f"/proc/sys/net/ipv4/conf/{end.name}/accept_local").write_text("1")
    return Route(*map(lab.link, ends))


@contextlib.contextmanager
def carries(route: Route, *, to_server: int = 0, to_client: int = 0) -> Iterator[Deltas]:
    """Check that the devices count at least these many bytes each way during a `with` block.

    Libraries fall back to TCP or shared memory in silence, so their success alone proves nothing.
    """
    both = route.deltas()
    if route.client == route.server:
        flows = [(both, both, to_server + to_client)]
    else:
        client, server = Deltas(route.client), Deltas(route.server)
        flows = [(client, server, to_server), (server, client, to_client)]
    yield both
    for sender, receiver, size in flows:
        assert sender["sent_bytes"] >= size, f"under {size} bytes sent: {sender.moved()}"
        assert receiver["rcvd_bytes"] >= size, f"under {size} bytes received: {receiver.moved()}"
