"""Keeps a process group's connections out of forked children.

A rank's death shows on other hosts when its connections close, and a child's copies would keep them
open. The child has no use for them, since the group's threads do not survive a fork.
"""

import contextlib
import os
import socket
from collections.abc import Collection, Iterable
from typing import NamedTuple


class Connection(NamedTuple):
    descriptor: int
    inode: int
    ends: str
    """The two addresses, written the same way at both ends."""


_disowned: set[Connection] = set()


def candidates() -> list[Connection]:
    """This process's TCP connections that do not block, as a group's do and a store's does not."""
    found = []
    for number in map(int, os.listdir("/proc/self/fd")):
        # Most files are not connected sockets, and another thread may close any of them.
        with contextlib.suppress(OSError):
            if os.get_blocking(number):
                continue
            borrowed = socket.socket(fileno=number)
            try:
                if borrowed.family in (socket.AF_INET, socket.AF_INET6):
                    ends = sorted([borrowed.getsockname()[:2], borrowed.getpeername()[:2]])
                    found.append(Connection(number, os.fstat(number).st_ino, repr(ends)))
            finally:
                borrowed.detach()
    return found


def disown_in_children(own: Iterable[Connection], of_other_ranks: Collection[str]) -> None:
    """Applies to those of this process's connections whose other end a rank has listed."""
    _disowned.update(each for each in own if each.ends in of_other_ranks)


def _drop_copies() -> None:
    while _disowned:
        number, inode, _ = _disowned.pop()
        with contextlib.suppress(OSError):
            # The group still takes the number for its own, so no other file may get it.
            if os.fstat(number).st_ino == inode:
                with open(os.devnull) as nothing:
                    os.dup2(nothing.fileno(), number, inheritable=False)


os.register_at_fork(after_in_child=_drop_copies)
