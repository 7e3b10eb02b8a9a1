"""One writer a folder."""

from __future__ import annotations

import errno
import os
import sys
import threading
from pathlib import Path

from batchloom.core.errors import BatchError
from batchloom.results.shard import unless_unsupported

LOCK_NAME = "writer.lock"

_held: set[Path] = set()
_held_lock = threading.Lock()


class WriterLock:
    """The system frees it when its process ends, however that happens.

    It is a POSIX record lock, because loader workers would inherit a `flock` and hold it after their parent is killed.
    A record lock does not bar its own process, so `_held` does that. On a file system without locks, as some
    clusters mount theirs, only `_held` guards the folder.
    """

    def __init__(self, folder: Path) -> None:
        self._file = folder.resolve() / LOCK_NAME
        busy = BatchError(f"another run is writing to {folder}. Wait for it to end, or choose another folder.")
        with _held_lock:
            if self._file in _held:
                raise busy
            self._descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                with unless_unsupported(errno.ENOLCK):
                    _lock(self._descriptor)
            except OSError as error:
                os.close(self._descriptor)
                raise busy if isinstance(error, (BlockingIOError, PermissionError)) else error from None
            _held.add(self._file)

    def release(self) -> None:
        with _held_lock:
            os.close(self._descriptor)
            _held.discard(self._file)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
