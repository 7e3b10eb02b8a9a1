"""Noticing a host that has been cut off.

A process that dies closes its connections, but a lost host sends nothing, and gloo then waits for its whole timeout.
That timeout must be long, since a rank may wait for another's slow step. TCP's keepalive tells the two apart: the other
host's kernel answers it however busy the rank is.
"""

from __future__ import annotations

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SILENT_SECONDS, _PROBE_SECONDS = 60, 10


def _sockets() -> set[tuple[int, int]]:
    """Each one's descriptor and inode, since descriptors are used again. There are none without Linux's /proc."""
    found = set()
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            found |= {(int(link.name), link.stat().st_ino)} if link.is_socket() else set()
    return found


@contextmanager
def noticing_lost_hosts() -> Iterator[None]:
    """Connections that are made inside fail once the other host has been silent for a minute."""
    before = _sockets()
    yield
    for descriptor, _ in _sockets() - before:
        # It may have been closed since, or not be TCP.
        with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as own:
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENT_SECONDS * 1000)
            own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
