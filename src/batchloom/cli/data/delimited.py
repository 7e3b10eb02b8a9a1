"""CSV and TSV. Every cell stays text, so `NA` and `007` are what they were."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from batchloom.cli.data.files import ROW_CHARACTERS, DataFile, row_too_long
from batchloom.cli.data.names import are_names, is_name, usual_names
from batchloom.cli.data.numbers import readings
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.part import MAX_COLUMNS, Part, Record, Skipped, check_columns, part_of_records
from batchloom.cli.terminal import note, warning
from batchloom.core.errors import BatchError, count

DELIMITERS = "\t,;|"
# Each record that is not empty, with the line on which it starts.
Sample = list[tuple[int, list[str]]]
_NO_VALUE = re.compile(r"[\s=\-\u2013\u2014]*")
_TOTAL = re.compile(r"\s*((grand |sub)?totals?|sum|average|mean):?\s*", re.IGNORECASE)


def read(file: DataFile, dialect: Dialect) -> Part:
    first, delimiter = dialect.header_line or 1, dialect.delimiter
    if hint := re.match(r'"?sep=([^"\r\n])"?[,;\t]*[\r\n]', file.first_text):  # Excel's way to name it.
        delimiter, first = delimiter or hint[1], max(first, 2)
    lines = file.first_lines(first)
    default = "\t" if dialect.format == "tsv" else ","
    delimiter = delimiter or _find_delimiter(file, lines, default, dialect.quotes)
    quotes = (delimiter != "\t" or _uses_quoting(file, first)) if dialect.quotes is None else dialect.quotes
    as_written, trimmed = (sample_records(lines, delimiter, quotes, first, spaced) for spaced in (False, True))
    if dialect.header_line and (not trimmed or trimmed[0][0] != first):
        raise BatchError(f"{file.where(dialect.header_line)}: there is no header here. Correct --header-line.")
    if not trimmed:
        raise BatchError(f"{file.name} is empty. It needs a header line and at least one row.")
    place = 0 if dialect.header_line or dialect.names else _find_header(file, trimmed)
    line = trimmed[place][0]
    if place:
        note(
            f"{file.name}: taking line {line} as the header, and skipping {count(place, 'line')} above it. "
            "If that is wrong, pass --header-line."
        )
    spaced = _is_spaced([record for record in as_written if record[0] >= line], trimmed[place:])
    reader = _Reader(
        file, delimiter, quotes, spaced, line, dialect.names, bool(dialect.header_line or not dialect.names)
    )
    part = part_of_records(file, reader.rows)
    only = part.columns or [cell.strip() for cell in trimmed[place][1]]
    if len(only) == 1 and not (dialect.header_line or dialect.names or usual_names(only)):
        warning(
            f"{file.name}: line {line}, {only[0][:40]!r}, is taken as the header of the only column. "
            f"If it is a row, pass --column-names text; if it is the header, --header-line {line} says so."
        )
    return replace(part, semicolons=delimiter == ";")


def _find_delimiter(file: DataFile, lines: Sequence[str], default: str, quotes: bool | None) -> str:
    """The one that gives a header of usual names, or else splits the most lines alike."""
    scores = {}
    for delimiter in DELIMITERS:
        records = [cells for _, cells in sample_records(lines, delimiter, quotes, spaced=True)]
        width, agreeing = usual_width(records)
        headers = [cells for cells in records[:20] if len(cells) > 1 and are_names(cells)]
        named = max((usual_names(cells) for cells in headers if len(cells) == width or cells is records[0]), default=0)
        if named or 2 * agreeing >= len(records) > 0:
            scores[delimiter] = (named, agreeing, delimiter == "\t", width)
        if records and len(records[0]) == 1 and usual_names(records[0]) and not named:
            scores.pop(delimiter, None)  # One column, whose texts happen to hold this mark.
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise BatchError(f"{file.where(1)}: the lines split alike at {best[0]!r} and at {best[1]!r}. Pass --delimiter.")
    return best[0] if best else default


def _uses_quoting(file: DataFile, first_line: int) -> bool:
    """Spreadsheets quote the cells of a TSV file. Most data sets do not, and their quotes are part of the text."""
    if not any(b'"' in chunk for chunk in file.chunks()):
        return False
    records = Records(file.name, islice(file.lines(), first_line - 1, None), first_line, "\t", True)
    first, proofs, strays, is_header = None, 0, 0, True
    try:
        for cells in records:
            if '"' in (raw := "".join(records.raw)):
                if not (quoted := _quoted_cells(raw, cells)):
                    strays += 1  # A program that quotes would have quoted that cell too.
                else:
                    first = first or (records.line, quoted[0])
                    splits_unevenly = any(line.count("\t") + 1 != len(cells) for line in records.raw)
                    escapes = len(records.raw) == 1 and any('"' in cell for cell in quoted)
                    proofs += splits_unevenly or escapes or (is_header and len(records.raw) == 1)
            is_header = is_header and sum(map(bool, cells)) < 2 and not usual_names(cells)
    except (csv.Error, BatchError):  # A quote that never closes. Any other fault is met again when the rows are read.
        strays += 1
    if first is None or strays >= max(proofs, 1):
        return False
    if proofs and not strays:
        return True
    raise BatchError(
        f"{file.where(first[0])}: the quotes around {first[1][:40]!r} could mark a cell or be part of its text. "
        "Pass --quotes or --no-quotes."
    )


def _quoted_cells(raw: str, cells: list[str]) -> list[str]:
    """The cells that stand in quotes in this record, or none if any quote is not where a program would put it."""
    quoted, at = [], 0
    for cell in cells:
        written = cell
        if '"' in cell or raw.startswith('"', at):
            written = '"' + cell.replace('"', '""') + '"'
            quoted.append(cell)
        if not raw.startswith(written, at):
            return []
        at += len(written) + 1
    return quoted


def _find_header(file: DataFile, sample: Sample) -> int:
    """The header's place in the sample. A title above it is narrower than the table, or less like a header."""
    records = [cells for _, cells in sample]
    width, agreeing = usual_width(records)

    def is_wide(cells: list[str]) -> bool:
        filled = [bool(cell.strip()) for cell in cells]
        # pandas leaves its index column without a name.
        return sum(filled) >= 2 or (len(cells) == 2 and filled[1])

    wide = [place for place, cells in enumerate(records[:50]) if is_wide(cells)]
    if not wide or (2 * agreeing < len(records) and not usual_names(records[wide[0]])):
        wide = list(range(len(records)))  # One column.
    fitting = next((place for place in wide if len(records[place]) == width), wide[0])
    # A narrow line of names above a wider table is its header still, and the rows are at fault.
    found = wide[0] if are_names(records[wide[0]]) and sample[wide[0]][0] + 1 in dict(sample) else fitting
    # Notes above a table can be as wide as it is. Then the usual names of columns show where it starts.
    named: dict[int, int] = {}
    for place in wide[:20]:
        names, after_gap = usual_names(records[place]), place > 0 and sample[place][0] > sample[place - 1][0] + 1
        may_follow_notes = are_names(records[place]) and (names > 1 or after_gap)
        if names and (place <= found or (may_follow_notes and (not named or place <= found + 2))):
            named[place] = names
    if named:
        return max(named, key=named.__getitem__)
    if usual_names(records[0]) and sum(bool(cell.strip()) for cell in records[0]) == 1:
        return 0
    _refuse_a_row_as_header(file, sample[found][0], records[found], records[found + 1 :])
    return found


def _refuse_a_row_as_header(file: DataFile, line: int, header: list[str], rows: list[list[str]]) -> None:
    if [cell.strip() for cell in header if cell.strip()] == [str(place) for place in range(sum(map(bool, header)))]:
        return  # The names that pandas gives to columns without any.
    for place, name in enumerate(header):
        below = [row[place] for row in rows if place < len(row) and row != header]
        if name.strip() and (readings(name) or name in below or (len(header) == 1 and not is_name(name))):
            raise BatchError(
                f"{file.where(line)}: this looks like a row, not a header, since it has {name[:40]!r}. "
                f"Pass --column-names for a file with no header, or --header-line with the header's line."
            )


def _is_spaced(as_written: Sample, trimmed: Sample) -> bool:
    """Whether the spaces after the delimiters are the typist's. Otherwise they are text, and change its tokens."""
    spaces = [[cell.startswith(" ") for cell in cells[1:] if cell] for _, cells in as_written]
    if spaces and spaces[0] and all(spaces[0]) and 2 * sum(map(any, spaces[1:])) >= len(spaces) - 1:
        return True
    agreeing = [usual_width([cells for _, cells in sample])[1] for sample in (as_written, trimmed)]
    return agreeing[1] > agreeing[0]


@dataclass
class _Reader:
    file: DataFile
    delimiter: str
    quotes: bool
    spaced: bool
    first_line: int
    names: list[str] | None
    has_header: bool

    def rows(self, skipped: Skipped) -> Iterator[Record]:
        lines = islice(self.file.lines(), self.first_line - 1, None)
        options = {"strict": True, "skipinitialspace": self.spaced and self.delimiter != " "}
        records = Records(self.file.name, lines, self.first_line, self.delimiter, self.quotes, **options)
        try:
            yield from self._rows(records, skipped)
        except csv.Error as error:
            raise BatchError(
                f"{self.file.where(records.line)}: a quoted cell does not end as it should ({error}). "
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
            if empty:  # Empty rows are reported only if a row follows them.
                skipped.add("empty row", first_empty, empty)
                empty = 0
            if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
                can_quote = len(cells) > width and (self.quotes or self.delimiter == "\t")
                fix = f"Put double quotes around a text that holds {self.delimiter!r}" if can_quote else "Fix it"
                raise BatchError(
                    f"{self.file.where(records.line)}: {count(len(cells), 'cell')} when split at {self.delimiter!r}, "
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
        where, names = self.file.where(self.first_line), [name.strip() for name in header]
        while names and not names[-1]:
            names.pop()
        check_columns(len(names), where)
        names = [name or f"column {place + 1}" for place, name in enumerate(names)]
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise BatchError(f"{where}: two columns are named {repeated[0][:40]!r}. Rename one.")
        return names


class Records:
    """Each record's cells. `line` is where the latest one starts, and `raw` has its lines as they stand in the file."""

    def __init__(
        self, name: str, lines: Iterable[str], first_line: int, delimiter: str, quotes: bool, **options: Any
    ) -> None:
        self.line, self.size, self._name = first_line, 0, name
        self.raw: list[str] = []
        csv.field_size_limit(max(csv.field_size_limit(), 2 * ROW_CHARACTERS))
        quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
        self._reader = csv.reader(self._counted(lines), delimiter=delimiter, quoting=quoting, **options)

    def __iter__(self) -> Iterator[list[str]]:
        for cells in self._reader:
            yield cells
            self.line, self.size, self.raw = self.line + len(self.raw), 0, []

    def _counted(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            self.raw.append(line)
            self.size += len(line)
            if self.size > ROW_CHARACTERS + 1:
                raise row_too_long(f"{self._name}, line {self.line}", "Close its quote, or pass --no-quotes")
            yield line


def sample_records(
    lines: Sequence[str], delimiter: str, quotes: bool | None = None, first_line: int = 1, spaced: bool = False
) -> Sample:
    quotes = delimiter != "\t" if quotes is None else quotes
    records = Records("", lines, first_line, delimiter, quotes, skipinitialspace=spaced)
    filled = ((records.line, cells[: MAX_COLUMNS + 1]) for cells in records if any(map(str.strip, cells)))
    sample: Sample = []
    with suppress(csv.Error, BatchError):  # The wrong delimiter can break a sound file. What came before still counts.
        sample.extend(islice(filled, 100))
    return sample


def usual_width(records: Sequence[Sequence[str]]) -> tuple[int, int]:
    """The commonest number of cells, above one, and how many records have it. In a tie, later records win."""
    widths = Counter(len(cells) for cells in reversed(records) if len(cells) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)
