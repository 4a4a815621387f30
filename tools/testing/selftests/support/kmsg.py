# SPDX-License-Identifier: GPL-2.0
"""The kernel log."""

import os
import re

from support.wait import wait_until

_TROUBLE = re.compile(
    r"WARNING:|BUG:|kernel BUG|Oops|Call [Tt]race:|UBSAN:|blocked for more than|detected stall"
    r"|rust_kernel: panicked|waiting for \S+ to become free|hard LOCKUP|ODEBUG:"
)


class KernelLog:
    """The messages logged since this object was made."""

    def __init__(self) -> None:
        self._fd = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        os.lseek(self._fd, 0, os.SEEK_END)
        self._lines: list[str] = []

    def close(self) -> None:
        os.close(self._fd)

    def lines(self, pattern: str = "") -> list[str]:
        """Return the messages so far that match a regular expression."""
        while True:
            try:
                record = os.read(self._fd, 8192).decode(errors="replace")
            except BlockingIOError:
                return [line for line in self._lines if re.search(pattern, line)]
            except BrokenPipeError:
                self._lines.append("WARNING: the log overflowed")
            else:
                self._lines.append(record.partition(";")[2].partition("\n")[0])

    def wait_for(self, pattern: str) -> list[str]:
        return wait_until(lambda: self.lines(pattern), f"a kernel message matching {pattern!r}")

    def forget(self) -> None:
        """Forget the messages so far, once a test has checked a report that it provoked."""
        self.lines()
        self._lines.clear()

    def trouble(self) -> list[str]:
        """Return the messages that report a kernel bug."""
        return self.lines(_TROUBLE.pattern)
