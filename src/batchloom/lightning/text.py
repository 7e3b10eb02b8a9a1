"""Text files to rows of token ids, a line or a block to the row."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchloom.batching.names import IDS
from batchloom.core.errors import BatchError, count, warn
from batchloom.text.tokens import Tokenised, special_ends

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_LINES_AT_ONCE = 4096


def token_table(files: Files, tokenizer: Any, max_length: int, line_by_line: bool) -> pa.Table:
    """Every row has the tokenizer's opening and closing tokens, and no token of the text is left out."""
    paths = [Path(files)] if isinstance(files, (str, os.PathLike)) else list(map(Path, files))
    opening, closing = special_ends(tokenizer)
    room = max_length - len(opening) - len(closing)
    if room < 1:
        raise BatchError(f"max_length={max_length} leaves no room for text beside the special tokens. Raise it.")
    lines, parts, rest, long_lines = chain.from_iterable(map(_lines, paths)), [], np.zeros(0, np.int32), 0
    while texts := list(islice(lines, _LINES_AT_ONCE)):
        encoded = Tokenised(tokenizer, texts).ids
        if line_by_line:
            long_lines += sum(len(ids) > room for ids in encoded)
        else:
            joined = np.concatenate([rest, np.fromiter(chain.from_iterable(encoded), np.int32)])
            whole, rest = np.split(joined, [len(joined) // room * room])
            encoded = [whole.tolist()]
        rows = [[*opening, *ids[at : at + room], *closing] for ids in encoded for at in range(0, len(ids), room)]
        parts.append(pa.array(rows, pa.list_(pa.int32())))
    if len(rest):
        parts.append(pa.array([[*opening, *rest.tolist(), *closing]], pa.list_(pa.int32())))
    if not sum(map(len, parts)):
        raise BatchError(f"there is no text in {', '.join(map(str, paths)) or 'an empty list of files'}.")
    if long_lines:
        warn(f"split {count(long_lines, 'line')} of more than max_length={max_length} tokens into several rows.")
    return pa.table({IDS: pa.chunked_array(parts)})


def _lines(path: Path) -> Iterator[str]:
    """The lines that are not blank."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                try:
                    is_text = b"\0" not in line.encode()
                except UnicodeEncodeError:
                    is_text = False
                if not is_text:
                    raise BatchError(f"{path}, line {number}: expected UTF-8 text. Save the file as UTF-8.")
                if line := line.strip():
                    yield line
    except OSError as error:
        raise BatchError(f"{path} cannot be read: {error.strerror or error}.") from None
