"""A text file's bytes to text and lines."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from weakref import WeakKeyDictionary

from batchloom.cli.data import limits
from batchloom.cli.data.files import DataFile
from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FOUND: WeakKeyDictionary[DataFile, str] = WeakKeyDictionary()


class Text:
    """A file as text, in which CRLF has become LF. It can be read any number of times."""

    def __init__(self, file: DataFile, encoding: str | None) -> None:
        self.name, self._file = file.name, file
        if encoding is None and file not in _FOUND:
            _FOUND[file] = _find_encoding(file)
        self._encoding = _FOUND[file] if encoding is None else encoding
        try:
            "".encode(self._encoding)
        except (LookupError, ValueError):
            raise BatchError(f"there is no text encoding {encoding!r}. Correct --encoding.") from None

    def where(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def start(self) -> str:
        """The first characters, enough to tell a file's form by."""
        start = ""
        for chunk in self.chunks():
            if len(start := start + chunk) >= 2**16:
                break
        return start

    def chunks(self) -> Iterator[str]:
        decoder, line, held, last = codecs.getincrementaldecoder(self._encoding)(), 1, "", "\n"
        for raw in chain(self._file.chunks(), [b""]):
            state = decoder.getstate()
            try:
                text = held + decoder.decode(raw, final=not raw)
            except UnicodeError as error:
                decoder.setstate(state)
                line += line_ends(_plain_ends(held + _sound_start(decoder, raw)))
                what = f"the byte {error.object[error.start]:#04x}" if isinstance(error, UnicodeDecodeError) else "it"
                raise BatchError(
                    f"{self.where(line)}: {what} is not valid {self._encoding}. "
                    "Save the file as UTF-8, or pass --encoding or --format."
                ) from None
            # The end of a chunk waits for the next: it may be half of a line's end, or Windows' end-of-file mark.
            cut = max(len(text.rstrip("\r\x1a")), len(text) - 2) if raw else len(text.removesuffix("\x1a"))
            text, held = _plain_ends(text[:cut]), text[cut:]
            if "\ufeff" in text:  # Joined files have a byte-order mark at each joint.
                text = re.sub("(?<=\n)\ufeff+", "", last + text)[1:]
            if "\0" in text:
                raise BatchError(
                    f"{self.where(line + line_ends(text[: text.index(chr(0))]))}: a NUL byte, so this is not "
                    f"{self._encoding} text. Check the file, or pass --format or --encoding."
                )
            if text:
                line, last = line + line_ends(text), text[-1]
                yield text

    def lines(self) -> Iterator[str]:
        """Each line with its end, which is LF or CR. Not `splitlines`, which also splits at marks that are text."""
        number, rest = 1, ""
        for chunk in self.chunks():
            lines = io.StringIO(chunk, newline="").readlines()
            lines[0] = rest + lines[0]
            if len(lines[0]) - lines[0].endswith(("\n", "\r")) > limits.ROW_CHARACTERS:
                raise limits.row_too_long(self.where(number))
            rest = "" if lines[-1].endswith(("\n", "\r")) else lines.pop()
            number += len(lines)
            yield from lines
        if rest:
            yield rest


def _sound_start(decoder: codecs.IncrementalDecoder, raw: bytes) -> str:
    """The text before the first byte that cannot be decoded."""
    pieces = []
    with suppress(UnicodeError):
        for place in range(len(raw)):
            pieces.append(decoder.decode(raw[place : place + 1]))
    return "".join(pieces)


def _plain_ends(text: str) -> str:
    """CRCRLF is what becomes of CRLF that is written as text on Windows."""
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n") if "\r" in text else text


def line_ends(text: str) -> int:
    return text.count("\n") + text.count("\r")


def _find_encoding(file: DataFile) -> str:
    head = file.head
    if marked := next((name for mark, name in _MARKS if head.startswith(mark)), None):
        return marked
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8 + 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    # The one byte that is not UTF-8 may be the file's last, so all of it is looked at.
    decoder, broken = codecs.getincrementaldecoder("utf-8")("surrogateescape"), False
    for raw in chain(file.chunks(), [b""]):
        text = decoder.decode(raw, final=not raw)
        # Western text has no long runs of accents. Those are of another script, whose encoding must be named.
        if "\0" in text or (not text.isascii() and re.search("[^\0-\x7f\udc80-\udcff]|[\udc80-\udcff]{5}", text)):
            return "utf-8"
        broken = broken or not text.isascii()
    if broken:
        note(f"{file.name} is not UTF-8; reading it as Windows-1252. If that is wrong, pass --encoding.")
    return "cp1252" if broken else "utf-8"
