"""CSV and TSV. Every cell stays text, so `NA` and `007` are what they were."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

from batchloom.cli.data.table import Block, file_block
from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError, count

MAX_CELL_CHARACTERS = 2**24
Records = list[tuple[int, list[str]]]


def read_delimited(path: Path, text: str, default: str, delimiter: str | None, quotes: bool | None) -> Block:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    if hint := re.match(r"sep=(.)(?=\r|\n)", text):  # Excel's way to name the delimiter.
        delimiter, text = delimiter or hint[1], text[hint.end() :]
    delimiter = delimiter or _find_delimiter(text, default)
    if quotes is None:
        quotes = delimiter != "\t" or _uses_quoting(path, text)
    records = _parse(path, text, delimiter, quotes)
    filled = [(line, cells) for line, cells in records if any(map(str.strip, cells))]
    if not filled:
        raise BatchError(f"{path} is empty. It needs a header line and at least one row.")
    start = _find_header(filled)
    (header_line, header), body = filled[start], filled[start + 1 :]
    if start:
        note(f"{path}: taking line {header_line} as the header, and skipping {count(start, 'line')} above it.")
    if blank := sum(header_line < line < filled[-1][0] for line, _ in records) - max(len(body) - 1, 0):
        note(f"{path}: skipped {count(blank, 'empty row')}.")

    names = [name.strip() for name in header]
    while not names[-1]:
        names.pop()
    names = [name or f"column {place + 1}" for place, name in enumerate(names)]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise BatchError(f"{path}, line {header_line}: two columns are named {repeated[0]!r}. Rename one.")
    for line, cells in body:
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise BatchError(
                f"{path}, line {line}: {count(len(cells), 'cell')} when split at {delimiter!r}, but the header has "
                f"{len(names)}. Fix the line, or set --delimiter or {'--no-quotes' if quotes else '--quotes'}."
            )
    columns = {name: [cells[place] for _, cells in body] for place, name in enumerate(names)}
    return file_block(path, columns, [line for line, _ in body])


def _reader(text: str, delimiter: str, quotes: bool, strict: bool = True) -> Any:
    return csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=quotes and delimiter != " ",
        strict=strict,
    )


def _parse(path: Path, text: str, delimiter: str, quotes: bool) -> Records:
    reader, records, line = _reader(text, delimiter, quotes), [], 1
    try:
        for cells in reader:
            records.append((line, [cell.replace("\r\n", "\n") for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        if "limit" in str(error):
            raise BatchError(f"{path}, line {line}: a cell has more than {MAX_CELL_CHARACTERS:,} characters.") from None
        raise BatchError(
            f"{path}, line {line}: a quoted cell does not end as it should ({error}). "
            "Fix the line, or pass --no-quotes if quotes in this file are plain text."
        ) from None
    return records


def _find_delimiter(text: str, default: str) -> str:
    """The one that splits most of the first lines into the same number of cells."""

    def agreeing(delimiter: str) -> int:
        rows = islice(_reader(text[:65536], delimiter, delimiter != "\t", strict=False), 100)
        return max(Counter(len(cells) for cells in rows if len(cells) > 1).values(), default=0)

    return max(dict.fromkeys(default + ",;\t|"), key=agreeing)


def _uses_quoting(path: Path, text: str) -> bool:
    """Spreadsheets quote the cells of a TSV file. Most data sets do not, and their quotes are part of the text."""
    if '"' not in text:
        return False
    quoted_cell = re.compile(r'(?<![^\t\r\n])"[^"]*(?:""[^"]*)*"(?![^\t\r\n])')
    cells = quoted_cell.findall(text)
    if '"' in quoted_cell.sub("", text):
        return False  # A program that quotes would have quoted that cell too.
    widths = {len(cells) for cells in _reader(text, "\t", False) if any(map(str.strip, cells))}
    spans_lines = any("\n" in cell or "\r" in cell for cell in cells)
    if len(widths) > 1 or text.startswith('"') or (not spans_lines and any('"' in cell[1:-1] for cell in cells)):
        return True
    line = text.count("\n", 0, text.index('"')) + 1
    raise BatchError(
        f"{path}, line {line}: the quotes around {cells[0][:40]!r} could mark a cell or be part of its text. "
        "Pass --quotes or --no-quotes."
    )


def _find_header(records: Records) -> int:
    """A title above the header fills one cell, where the table has several."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in records[:50]]
    if Counter(filled).most_common(1)[0][0] < 2:
        return 0
    return next(place for place, cells in enumerate(filled) if cells >= 2)
