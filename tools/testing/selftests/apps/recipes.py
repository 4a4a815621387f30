# SPDX-License-Identifier: GPL-2.0
"""Runs the manual's shell recipes exactly as they are printed.

A recipe is a block of this form in a page of Documentation/::

    .. code-block:: sh
       :name: a-name

       commands, with $VARIABLES for whatever the reader must fill in
"""

import re
import textwrap
from collections.abc import Callable
from pathlib import Path

from support.command import Process, Word, listens_on_tcp, run, run_pair
from support.device import Device
from support.lab import Route

CHECKOUT = Path(__file__).resolve().parents[4]

_BLOCK = re.compile(r"^( *)\.\. code-block:: sh\n(?:\1 +:name: (\S+)\n)?((?:\n|\1 +.*\n)+)", re.M)


def variables_of(device: Device) -> dict[str, Word]:
    """Return the variables that describe the local end."""
    return {
        "DEVICE": device.name,
        "NETDEV": device.netdev.name,
        "ADDRESS": device.address(),
        "GID": device.gid_index(),
    }


class Page:
    """The recipes of one page. Each runs in bash and stops at the first command that fails."""

    def __init__(self, name: str) -> None:
        self.recipes: dict[str, str] = {}
        for _, label, body in _BLOCK.findall((CHECKOUT / "Documentation" / name).read_text()):
            if not label or label in self.recipes:
                raise ValueError(f"{name}: this block needs a :name: of its own:{body}")
            self.recipes[label] = textwrap.dedent(body).strip()

    def command(self, recipe: str, on: Device | None = None, **variables: Word) -> list[str]:
        """Return the words that run a recipe.

        bash gives its process ID to the last command, unless that has a redirection.
        """
        variables = (variables_of(on) if on else {}) | variables
        settings = [f"{name}={value}" for name, value in variables.items()]
        return ["env", *settings, "bash", "-euo", "pipefail", "-c", self.recipes[recipe]]

    def start(self, recipe: str, on: Device | None = None, **variables: Word) -> Process:
        """Start a recipe; with `on`, in that device's namespace and with its variables."""
        return Process(*self.command(recipe, on, **variables), netns=on.netns if on else None)

    def run(self, recipe: str, on: Device | None = None, **variables: Word) -> str:
        """Like `start`, but wait for success and return the output."""
        words = self.command(recipe, on, **variables)
        return run(*words, netns=on.netns if on else None, timeout=300)

    def run_pair(
        self,
        name: str,
        route: Route,
        ready: Callable[[Process], object] = listens_on_tcp,
        **variables: Word,
    ) -> tuple[str, str]:
        """Run NAME-server, then NAME-client with $SERVER set; return the output of each."""
        server, client = route.server, route.client
        return run_pair(
            self.command(f"{name}-server", server, **variables),
            self.command(f"{name}-client", client, SERVER=server.address(), **variables),
            ready=ready,
            server_netns=server.netns,
            client_netns=client.netns,
        )


APPLICATIONS = Page("applications.rst")
