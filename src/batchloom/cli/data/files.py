"""A file's bytes or lines, as often as they are wanted, whether it is gzipped or came through a pipe."""

from __future__ import annotations

import gzip
import io
import math
import os
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer

from batchloom.cli.terminal import warning
from batchloom.core.errors import BatchError

ROW_CHARACTERS = 2**24
GZIP_BYTES = (2**28, 100)
CHUNK_BYTES = 2**18
ENCODING_BYTES = 2**24  # So much of a file decides its encoding.
# In order of preference. Offered more code pages, charset-normalizer takes Western text for Central European.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252", "utf_16_le", "utf_16_be"]
_MOST_CHAOS = 0.2  # The library's own limit for text that looks garbled.


class DataFile:
    """`name` is for messages, and `path` is where the bytes lie. An `encoding` of `None` is found when it is needed."""

    def __init__(self, name: str, path: Path, encoding: str | None = None) -> None:
        self.name, self.path, self._encoding = name, path.absolute(), encoding
        with self._naming_faults(), self.path.open("rb") as stream:
            self.size, self._changed_at = self._stamp()
            self.is_gzip = stream.read(3) == b"\x1f\x8b\x08"
        # Unpacking is far quicker than parsing, so a bomb or a cut end is refused at once.
        total = 0
        for chunk in self.chunks() if self.is_gzip else ():
            if (total := total + len(chunk)) > allowed(GZIP_BYTES, self.size):
                raise BatchError(
                    f"{name} unpacks from {self.size:,} bytes to over {total:,}, which is past the limit. "
                    "If you trust it, unpack it with gunzip first."
                )

    @classmethod
    def temporary(cls, name: str, chunks: Iterable[bytes], encoding: str | None = None) -> DataFile:
        """A file of these bytes, which is removed with the object."""
        try:
            with tempfile.NamedTemporaryFile(prefix="batchloom-", delete=False) as stream:
                try:
                    stream.writelines(chunks)
                    stream.flush()
                    file = cls(name, Path(stream.name), encoding)
                except BaseException:
                    Path(stream.name).unlink()
                    raise
        except OSError as error:
            raise BatchError(
                f"{name} cannot be copied to a temporary file: {error.strerror or error}. Free space, or set TMPDIR."
            ) from None
        weakref.finalize(file, _remove, file.path, os.getpid())
        return file

    def where(self, line: int) -> str:
        return f"{self.name}, line {line}"

    @contextmanager
    def open(self) -> Iterator[Any]:
        """The unpacked bytes."""
        self.check_unchanged()
        with self._naming_faults(), gzip.open(self.path) if self.is_gzip else self.path.open("rb") as stream:
            yield stream
        self.check_unchanged()

    def chunks(self) -> Iterator[bytes]:
        with self.open() as stream:
            yield from iter(partial(stream.read, CHUNK_BYTES), b"")

    @cached_property
    def first_bytes(self) -> bytes:
        with self.open() as stream:
            return bytes(stream.read(4096))

    @cached_property
    def encoding(self) -> str:
        if self._encoding is not None:
            return self._encoding
        with self.open() as stream:
            sample = stream.read(ENCODING_BYTES + 1)
        end = min(len(sample), ENCODING_BYTES)
        while 4 < end < len(sample) and sample[end - 1] > 127:  # Not in the middle of a character.
            end -= 4
        options: dict[str, Any] = {"cp_isolation": _ENCODINGS, "threshold": math.inf, "preemptive_behaviour": False}
        readings = filter(_is_text, charset_normalizer.from_bytes(sample[:end], **options))
        found = min((reading.encoding for reading in readings), key=_ENCODINGS.index, default=None)
        if found is None:
            raise _not_text(self.name, "UTF-8, UTF-16, UTF-32 or Windows-1252 text")
        if found == "cp1252":
            warning(f"{self.name} is not UTF-8; reading it as Windows-1252. If that is wrong, pass --encoding.")
        return "utf-8" if found == "ascii" else found.replace("_", "-")

    def pieces(self, longest: int) -> Iterator[str]:
        """The lines, with each longer one in pieces. Each ends in LF, or in a lone CR, which may be part of a cell."""
        return _without_windows_marks(self._decoded(longest))

    def _decoded(self, longest: int) -> Iterator[str]:
        encoding, line = self.encoding, 1
        with self.open() as stream, io.TextIOWrapper(stream, encoding, newline="") as text:
            try:
                while piece := text.readline(longest):
                    if "\0" in piece:
                        raise BatchError(f"{self.where(line)}: a NUL byte is not text. Remove it, or pass --encoding.")
                    yield piece
                    line += piece.endswith("\n")
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):  # The decoder is some lines ahead.
                    line += error.object.count(b"\n", 0, error.start)
                raise _not_text(self.where(line), f"{encoding} text") from None

    def lines(self) -> Iterator[str]:
        for number, line in enumerate(self.pieces(ROW_CHARACTERS + 3), 1):  # Room for a mark and a CRLF.
            if len(line) > ROW_CHARACTERS and len(line.rstrip("\r\n")) > ROW_CHARACTERS:
                raise row_too_long(self.where(number))
            yield line

    def first_lines(self, start: int = 1) -> list[str]:
        """The lines by which a file's form is judged."""
        lines, room = [], 2**20
        for line in islice(self.lines(), start - 1, start + 2000):
            lines.append(line)
            if (room := room - len(line)) <= 0:
                break
        return lines

    @cached_property
    def first_text(self) -> str:
        """The same for a file that may be one endless line."""
        return "".join(islice(self.pieces(1024), 64))

    def check_unchanged(self) -> None:
        """The rows are read several times, and each time they must be the same rows."""
        with self._naming_faults():
            if self._stamp() != (self.size, self._changed_at):
                raise BatchError(f"{self.name} changed while it was being read. Run again once it is complete.")

    def _stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise BatchError(f"{self.name} is not a whole gzip file ({error}). Fetch or pack it again.") from None
        except OSError as error:
            raise BatchError(
                f"{self.name} cannot be read: {error.strerror or error}. Check the path and its permissions."
            ) from None


def allowed(limit: tuple[int, int], file_size: int) -> int:
    """The limit is an allowance for any file, and so much more for each byte that the file has on disk."""
    return limit[0] + limit[1] * file_size


def row_too_long(where: str, fix: str = "Split it") -> BatchError:
    return BatchError(f"{where}: a row has more than {ROW_CHARACTERS:,} characters, which is the limit. {fix}.")


def _is_text(reading: charset_normalizer.CharsetMatch) -> bool:
    """Valid UTF-8 is UTF-8, however odd its text. Nearly any bytes decode as the others, so those must look right."""
    if reading.encoding in ("ascii", "utf_8") or reading.bom:
        return "\0" not in str(reading)[:2]  # That is UTF-16 without its mark.
    has_lines = reading.encoding == "cp1252" or "\n" in str(reading)
    return reading.chaos < _MOST_CHAOS and has_lines and "\0" not in str(reading)


def _not_text(where: str, expected: str) -> BatchError:
    return BatchError(f"{where}: this is not {expected}. Save the file as UTF-8, or pass --encoding or --format.")


def _without_windows_marks(pieces: Iterable[str]) -> Iterator[str]:
    """Make LF of CRLF and of CRCRLF, which is CRLF written as text. Drop Ctrl-Z, and joined files' byte-order marks."""
    held = ""
    for piece in pieces:
        if held.endswith("\r") and piece in ("\r\n", "\n"):
            held = held[:-1] + "\n"
            continue
        if held:
            yield held
        starts_line = not held or held[-1] in "\r\n"
        held = (piece.lstrip("\ufeff") if starts_line else piece).replace("\r\n", "\n")
    if held := held.removesuffix("\x1a"):
        yield held


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker holds a copy of the object, but not of the file.
        path.unlink(missing_ok=True)
