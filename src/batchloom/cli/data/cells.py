"""Splitting lines into cells."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from batchloom.cli.data import limits
from batchloom.cli.data.decoding import Text
from batchloom.core.errors import BatchError

DELIMITERS = "\t,;|"
# Each record that is not empty, with the line on which it starts.
Sample = list[tuple[int, list[str]]]


class Records:
    """Each record's cells. `line` is where the latest one starts, and `raw` has its lines as they stand in the file."""

    def __init__(
        self, name: str, lines: Iterable[str], first_line: int, delimiter: str, quotes: bool, **options: Any
    ) -> None:
        self.line, self.size, self._name = first_line, 0, name
        self.raw: list[str] = []
        csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.ROW_CHARACTERS))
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
            if self.size > limits.ROW_CHARACTERS + 1:
                raise limits.row_too_long(f"{self._name}, line {self.line}", "Close its quote, or pass --no-quotes")
            yield line


def sample_lines(text: Text, first_line: int = 1) -> list[str]:
    """The first lines, by which a file's form is judged."""
    lines, room = [], 2**20
    for line in islice(text.lines(), first_line - 1, first_line + 2000):
        lines.append(line)
        if (room := room - len(line)) <= 0:
            break
    return lines


def sample_records(
    lines: Sequence[str], delimiter: str, quotes: bool | None = None, first_line: int = 1, spaced: bool = False
) -> Sample:
    quotes = delimiter != "\t" if quotes is None else quotes
    records = Records("", lines, first_line, delimiter, quotes, skipinitialspace=spaced)
    sample: Sample = []
    with suppress(csv.Error, BatchError):
        sample.extend(
            islice(
                ((records.line, cells[: limits.COLUMNS + 1]) for cells in records if any(map(str.strip, cells))), 100
            )
        )
    return sample


def usual_width(records: Sequence[Sequence[str]]) -> tuple[int, int]:
    """The commonest number of cells, above one, and how many records have it. In a tie, later records win."""
    widths = Counter(len(cells) for cells in reversed(records) if len(cells) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)
