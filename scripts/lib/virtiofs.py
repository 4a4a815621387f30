# SPDX-License-Identifier: GPL-2.0
"""Shared directories over virtiofs, in which a deleted file stays usable while it is open."""

import os
import socket
import subprocess
from pathlib import Path

DAEMON = Path("/usr/libexec/virtiofsd")


def is_available(kernel: Path) -> bool:
    lists = (kernel / "modules" / name for name in ("modules.builtin", "modules.order"))
    return DAEMON.exists() and any("/virtiofs.ko" in file.read_text() for file in lists)


def serve(directories: list[str], memory: str) -> list[str]:
    """Start a daemon for each directory, which ends with QEMU, and return QEMU's options."""
    # QEMU does not see the daemon overwrite code that it has translated. That is safe only because
    # Debian's kernels clear each page as they allocate it.
    size = f"{memory}M" if memory.isdigit() else memory
    options = ["-object", f"memory-backend-memfd,id=memory,size={size},share=on"]
    options += ["-machine", "memory-backend=memory"]
    daemon = [str(DAEMON), "--sandbox=none", "--seccomp=none", "--log-level=error"]
    if os.geteuid():  # only root can make files for others
        daemon += [f"--translate-uid=squash-guest:0:{os.geteuid()}:{2**32 - 1}"]
        daemon += [f"--translate-gid=squash-guest:0:{os.getegid()}:{2**32 - 1}"]
    for number, directory in enumerate(directories):
        tag = f"share{number}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"/run/{tag}")
            listener.listen()
            subprocess.Popen(
                [*daemon, f"--fd={listener.fileno()}", f"--shared-dir={directory}"],
                stdin=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
            )
        options += ["-chardev", f"socket,id={tag},path=/run/{tag}"]
        options += ["-device", f"vhost-user-fs-pci,chardev={tag},tag={tag}"]
    return options
