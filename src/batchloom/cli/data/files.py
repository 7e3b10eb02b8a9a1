"""A file's bytes, as often as they are wanted, whether it is gzipped or came through a pipe."""

from __future__ import annotations

import gzip
import os
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from batchloom.cli.data import limits
from batchloom.core.errors import BatchError

CHUNK_BYTES = 2**18
_HEAD_BYTES = 4096


class DataFile:
    """`name` is for messages, and `path` is where the bytes lie."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path.absolute()
        try:
            self.size, self._changed_at = self._stamp()
            with self.path.open("rb") as stream:
                self.is_gzip = stream.read(3) == b"\x1f\x8b\x08"
        except OSError as error:
            raise self._unreadable(error) from None

    @classmethod
    def spooled(cls, name: str, chunks: Iterable[bytes]) -> DataFile:
        """A temporary copy, which is removed with the object."""
        path = None
        try:
            descriptor, path = tempfile.mkstemp(prefix="batchloom-")
            with os.fdopen(descriptor, "wb") as stream:
                stream.writelines(chunks)
            file = cls(name, Path(path))
            weakref.finalize(file, _remove, file.path, os.getpid())
            path = None
        except OSError as error:
            raise BatchError(
                f"{name} cannot be copied to a temporary file: {error.strerror or error}. Free space, or set TMPDIR."
            ) from None
        finally:
            if path is not None:
                Path(path).unlink()
        return file

    def unpacked(self) -> DataFile:
        """The file in a form that can be read at any place."""
        return self.spooled(self.name, self.chunks()) if self.is_gzip else self

    @cached_property
    def head(self) -> bytes:
        head = b""
        for chunk in self.chunks():
            if len(head := head + chunk) >= _HEAD_BYTES:
                break
        return head[:_HEAD_BYTES]

    def chunks(self) -> Iterator[bytes]:
        total = 0
        try:
            with gzip.open(self.path) if self.is_gzip else self.path.open("rb") as stream:
                while chunk := stream.read(CHUNK_BYTES):
                    self.check_unchanged()
                    if (total := total + len(chunk)) > limits.allowed(limits.GZIP_BYTES, self.size):
                        raise BatchError(
                            f"{self.name} unpacks from {self.size:,} bytes to over {total:,}, which is past the limit. "
                            "If you trust it, unpack it with gunzip first."
                        )
                    yield chunk
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise BatchError(f"{self.name} is not a whole gzip file ({error}). Fetch or pack it again.") from None
        except OSError as error:
            raise self._unreadable(error) from None
        self.check_unchanged()

    def check_unchanged(self) -> None:
        """The rows are read several times, and each time they must be the same rows."""
        try:
            if self._stamp() != (self.size, self._changed_at):
                raise BatchError(f"{self.name} changed while it was being read. Run again once it is complete.")
        except OSError as error:
            raise self._unreadable(error) from None

    def _stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _unreadable(self, error: OSError) -> BatchError:
        return BatchError(f"{self.name} cannot be read: {error.strerror or error}. Check the path and its permissions.")


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker holds a copy of the object, but not of the file.
        path.unlink(missing_ok=True)
