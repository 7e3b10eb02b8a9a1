"""A text file's bytes to text."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, encoding: str | None) -> str:
    raw = path.read_bytes()
    chosen = encoding or next((name for mark, name in _MARKS if raw.startswith(mark)), None) or _unmarked(raw, path)
    try:
        text = raw.decode(chosen).removeprefix("\ufeff")
    except LookupError:
        raise BatchError(f"there is no text encoding {chosen!r}. Correct --encoding.") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(chosen, "replace").count("\n") + 1
        raise BatchError(
            f"{path}, line {line}: the byte {error.object[error.start]:#04x} is not valid {chosen}. "
            "Save the file as UTF-8, or name its encoding with --encoding."
        ) from None
    if "\0" in text:
        raise BatchError(f"{path} holds NUL bytes, so it is not {chosen} text. Check its format, or pass --encoding.")
    return text.removesuffix("\x1a")  # The end-of-file mark of some Windows programs.


def _unmarked(raw: bytes, path: Path) -> str:
    head = raw[:4096]
    if head.count(0) > len(head) // 4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    lenient = raw.decode("utf-8", "surrogateescape")
    broken, sound = re.search("[\udc80-\udcff]", lenient), re.search("[^\0-\x7f\udc80-\udcff]", lenient)
    if broken is None or sound is not None:
        return "utf-8"
    note(f"{path} is not UTF-8; reading it as Windows-1252. If that is wrong, pass --encoding.")
    return "cp1252"
