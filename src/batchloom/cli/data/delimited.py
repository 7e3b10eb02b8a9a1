"""CSV and TSV. Every cell stays text, so `NA` and `007` are what they were."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from batchloom.cli.data import limits, sniffing
from batchloom.cli.data.cells import Records, Sample, sample_lines, sample_records, usual_width
from batchloom.cli.data.decoding import Text
from batchloom.cli.data.files import DataFile
from batchloom.cli.data.names import usual_names
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.part import Part, Record, Skipped, part_of_records
from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError, count

_NO_VALUE = re.compile(r"[\s=\-\u2013\u2014]*")
_TOTAL = re.compile(r"\s*((grand |sub)?totals?|sum|average|mean):?\s*", re.IGNORECASE)


def read(file: DataFile, dialect: Dialect) -> Part:
    text, first, delimiter = Text(file, dialect.encoding), dialect.header_line or 1, dialect.delimiter
    if hint := re.match(r'"?sep=([^"\r\n])"?[,;\t]*[\r\n]', text.start()):  # Excel's way to name it.
        delimiter, first = delimiter or hint[1], max(first, 2)
    lines = sample_lines(text, first)
    default = "\t" if dialect.format == "tsv" else ","
    delimiter = delimiter or sniffing.find_delimiter(text, lines, default, dialect.quotes)
    quotes = (delimiter != "\t" or sniffing.uses_quoting(text, first)) if dialect.quotes is None else dialect.quotes
    as_written, trimmed = (sample_records(lines, delimiter, quotes, first, spaced) for spaced in (False, True))
    if dialect.header_line and (not trimmed or trimmed[0][0] != first):
        raise BatchError(f"{text.where(dialect.header_line)}: there is no header here. Correct --header-line.")
    if not trimmed:
        raise BatchError(f"{file.name} is empty. It needs a header line and at least one row.")
    place = 0 if dialect.header_line or dialect.names else sniffing.find_header(text, trimmed)
    line = trimmed[place][0]
    if place:
        note(
            f"{file.name}: taking line {line} as the header, and skipping {count(place, 'line')} above it. "
            "If that is wrong, pass --header-line."
        )
    spaced = _is_spaced([record for record in as_written if record[0] >= line], trimmed[place:])
    table = _Table(text, delimiter, quotes, spaced, line, dialect.names, bool(dialect.header_line or not dialect.names))
    part = part_of_records(file.name, table.rows)
    only = part.columns or [cell.strip() for cell in trimmed[place][1]]
    if len(only) == 1 and not (dialect.header_line or dialect.names or usual_names(only)):
        note(
            f"warning: {file.name}: line {line}, {only[0][:40]!r}, is taken as the header of the only column. "
            f"If it is a row, pass --column-names text; if it is the header, --header-line {line} says so."
        )
    return replace(part, semicolons=delimiter == ";")


def _is_spaced(as_written: Sample, trimmed: Sample) -> bool:
    """Whether the spaces after the delimiters are the typist's. Otherwise they are text, and change its tokens."""
    spaces = [[cell.startswith(" ") for cell in cells[1:] if cell] for _, cells in as_written]
    if spaces and spaces[0] and all(spaces[0]) and 2 * sum(map(any, spaces[1:])) >= len(spaces) - 1:
        return True
    agreeing = [usual_width([cells for _, cells in sample])[1] for sample in (as_written, trimmed)]
    return agreeing[1] > agreeing[0]


@dataclass
class _Table:
    text: Text
    delimiter: str
    quotes: bool
    spaced: bool
    first_line: int
    names: list[str] | None
    has_header: bool

    def rows(self, skipped: Skipped) -> Iterator[Record]:
        lines = islice(self.text.lines(), self.first_line - 1, None)
        options = {"strict": True, "skipinitialspace": self.spaced and self.delimiter != " "}
        records = Records(self.text.name, lines, self.first_line, self.delimiter, self.quotes, **options)
        try:
            yield from self._rows(records, skipped)
        except csv.Error as error:
            raise BatchError(
                f"{self.text.where(records.line)}: a quoted cell does not end as it should ({error}). "
                "Fix the line, or pass --no-quotes if quotes in this file are plain text."
            ) from None

    def _rows(self, records: Records, skipped: Skipped) -> Iterator[Record]:
        stream = iter(records)
        header = next(stream) if self.has_header else []
        names = self.names or self._names_in(header)
        width, empty, first_empty, last = len(names), 0, 0, None
        for cells in stream:
            if not any(map(str.strip, cells)):
                empty, first_empty = empty + 1, first_empty if empty else records.line
                continue
            if empty:  # Those at the end are not worth a word.
                skipped.add("empty row", first_empty, empty)
                empty = 0
            if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
                can_quote = len(cells) > width and (self.quotes or self.delimiter == "\t")
                fix = f"Put double quotes around a text that holds {self.delimiter!r}" if can_quote else "Fix it"
                raise BatchError(
                    f"{self.text.where(records.line)}: {count(len(cells), 'cell')} when split at {self.delimiter!r}, "
                    f"but {'--column-names' if self.names else f'the header on line {self.first_line}'} has {width}. "
                    f"{fix}, or set --delimiter, --header-line or {'--no-quotes' if self.quotes else '--quotes'}."
                )
            if cells == header and width > 1:  # Files that were joined end to end.
                skipped.add("repeated header", records.line)
            elif last is None and header and width > 1 and all(map(_NO_VALUE.fullmatch, cells)):
                skipped.add("ruled line", records.line)
            else:
                last = records.line, cells
                yield records.line, records.size, dict(zip(names, cells, strict=False))
        if last is not None and width > 1 and _TOTAL.fullmatch(next(filter(str.strip, last[1]))):
            skipped.doubt(last[0], "the last row looks like a total, but is read as a row. If it is one, remove it.")

    def _names_in(self, header: list[str]) -> list[str]:
        where, names = self.text.where(self.first_line), [name.strip() for name in header]
        while names and not names[-1]:
            names.pop()
        limits.check_columns(len(names), where)
        names = [name or f"column {place + 1}" for place, name in enumerate(names)]
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise BatchError(f"{where}: two columns are named {repeated[0][:40]!r}. Rename one.")
        return names
