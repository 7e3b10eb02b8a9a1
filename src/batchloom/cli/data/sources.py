"""Reading a data file, whatever its format."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from batchloom.cli.data.decoding import read_text
from batchloom.cli.data.delimited import read_delimited
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.table import Block, Table, file_block
from batchloom.core.errors import BatchError

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_JSON_LINES = (".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")


def open_table(names: Sequence[str], dialect: Dialect) -> Table:
    parts = [_read(Path(name), dialect) for name in names]
    columns, start = list(dict.fromkeys(name for part in parts for name in part.columns)), 0
    for part in parts:
        part.start, part.columns, start = start, columns, start + len(part)
    return Table(", ".join(map(str, names)), columns, parts)


def _read(path: Path, dialect: Dialect) -> Block:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise BatchError(f"{path} is {'a folder, not a file' if path.is_dir() else 'not there'}. Check the path.")
    delimiter = "\t" if dialect.delimiter in ("\\t", "tab") else dialect.delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise BatchError(f"--delimiter takes one character, or the word tab, but got {delimiter!r}.")
    try:
        if suffix in _PARQUET:
            table = _read_parquet(path)
        elif suffix in _JSON_LINES:
            table = _read_json_lines(path, read_text(path, dialect.encoding))
        elif suffix in _DELIMITERS or delimiter is not None:
            text = read_text(path, dialect.encoding)
            table = read_delimited(path, text, _DELIMITERS.get(suffix, ","), delimiter, dialect.quotes)
        else:
            raise BatchError(
                f"{path}: cannot tell the format from the ending {suffix!r}. "
                "Use .csv, .tsv, .jsonl or .parquet, or pass --delimiter."
            )
    except OSError as error:
        raise BatchError(f"{path} cannot be read: {error.strerror or error}.") from None
    if not len(table):
        raise BatchError(f"{path} has no rows.")
    return table


def _read_parquet(path: Path) -> Block:
    try:
        rows = parquet.read_table(path)
        return Block(0, rows.column_names, str(path), "row", range(1, len(rows) + 1), {}, rows)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise BatchError(f"{path} is not a whole Parquet file: {error}") from None


def _read_json_lines(path: Path, text: str) -> Block:
    rows: list[dict[str, Any]] = []
    lines = []
    # Not `splitlines`, which also splits at separators that JSON allows inside a string.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, at character {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise BatchError(f"{path}, line {number}: not valid JSON ({cause}). Put one object on each line.") from None
        if not isinstance(row, dict):
            raise BatchError(f"{path}, line {number}: expected an object, but found a {type(row).__name__}.")
        rows.append(row)
        lines.append(number)
    names = dict.fromkeys(name for row in rows for name in row)
    return file_block(path, {name: [row.get(name) for row in rows] for name in names}, lines)
