"""What a format's reader hands back: a `Part`, which is one file's share of a table, and its rows in `Block`s."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from batchloom.cli.data.files import DataFile
from batchloom.cli.data.names import inside
from batchloom.cli.terminal import note, warning
from batchloom.core.errors import BatchError, count
from batchloom.core.tree import MAX_DEPTH

MAX_COLUMNS = 2**14
BLOCK_ROWS = 2**13
BLOCK_CELLS = 2**20
BLOCK_CHARACTERS = 2**22

# A row's line, how many characters it took, and its values.
Record = tuple[int, int, dict[str, Any]]
# A date past the year 9999 or an unknown time zone is sound Arrow, but has no Python value.
_NO_PYTHON_VALUE = (pa.ArrowException, ValueError, ArithmeticError, LookupError, OSError, ImportError, TypeError)


@dataclass
class Block:
    """The rows are in `arrow` for a columnar file, and otherwise in `records`.

    `places` has each row's line or row number in its file, and `start` is the first row's index in the whole table.
    `nested` has the column and the keys that each dotted name stands for.
    """

    file: str
    unit: str
    places: Sequence[int]
    records: Sequence[Mapping[str, Any]] = ()
    arrow: pa.Table | None = None
    start: int = 0
    columns: list[str] = field(default_factory=list)
    nested: Mapping[str, tuple[str, list[str]]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.places)

    def where(self, position: int) -> str:
        return f"{self.file}, {self.unit} {self.places[position]}"

    def column(self, name: str) -> list[Any]:
        """One Python value for each row, and `None` where it has none."""
        if name in self.nested:
            column, keys = self.nested[name]
            return [inside(cell, keys) for cell in self.column(column)]
        if self.arrow is None:
            return [record.get(name) for record in self.records]
        if self.arrow.schema.get_field_index(name) < 0:
            return [None] * len(self)
        try:
            return self.arrow[name].to_pylist()  # type: ignore[no-any-return]
        except _NO_PYTHON_VALUE:
            return [self._value(name, position, cell) for position, cell in enumerate(self.arrow[name])]

    def cut(self, start: int, stop: int) -> Block:
        part = slice(start, stop)
        arrow = None if self.arrow is None else self.arrow[part]
        return replace(
            self, start=self.start + start, places=self.places[part], records=self.records[part], arrow=arrow
        )

    def rows(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*map(self.column, self.columns), strict=True)]

    def renamed(self, names: Mapping[str, str]) -> Block:
        if self.arrow is not None:
            return replace(self, arrow=self.arrow.rename_columns([names.get(n, n) for n in self.arrow.column_names]))
        return replace(self, records=[{names.get(n, n): value for n, value in row.items()} for row in self.records])

    def _value(self, name: str, position: int, cell: pa.Scalar) -> Any:
        try:
            return cell.as_py()
        except _NO_PYTHON_VALUE as error:
            raise BatchError(
                f"{self.where(position)}: Python cannot hold the value in {name!r} ({error}). Fix or drop it."
            ) from None


@dataclass
class Part:
    """`blocks(most_rows)` reads the file anew. `semicolons` is set where they part the cells, as in much of Europe."""

    name: str
    columns: list[str]
    rows: int
    blocks: Callable[[int], Iterator[Block]]
    class_names: Mapping[str, list[str]] = field(default_factory=dict)
    has_lines: bool = False
    semicolons: bool = False
    group_keys: Sequence[str] = ()


class Skipped:
    """A count of the lines that give no row, by kind, and the lines that perhaps should give none."""

    def __init__(self) -> None:
        self._lines: Counter[str] = Counter()
        self._first: dict[str, int] = {}
        self._doubts: list[tuple[int, str]] = []

    def add(self, kind: str, line: int, lines: int = 1) -> None:
        self._lines[kind] += lines
        self._first.setdefault(kind, line)

    def doubt(self, line: int, why: str) -> None:
        self._doubts.append((line, why))

    def tell(self, name: str) -> None:
        for kind, lines in self._lines.items():
            note(f"{name}: skipped {count(lines, kind)}; the first is line {self._first[kind]}.")
        for line, why in self._doubts:
            warning(f"{name}, line {line}: {why}")


def filled_lines(lines: Iterator[str], skipped: Skipped) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Blank ones at the end are not worth a word."""
    last = 0
    for number, line in enumerate(lines, 1):
        if not line.isspace():
            if number > last + 1:
                skipped.add("blank line", last + 1, number - last - 1)
            last = number
            yield number, line


def part_of_records(file: DataFile | str, records: Callable[[Skipped], Iterator[Record]], unit: str = "line") -> Part:
    """Read the file through once, so that its faults and notices come now, and not hours into a run.

    Records that are made from another part's have only its name as their `file`.
    """
    name = file if isinstance(file, str) else file.name
    skipped, rows, seen = Skipped(), 0, dict[str, None]()
    for place, _, values in records(skipped):
        rows += 1
        if not values.keys() <= seen.keys():
            seen.update(dict.fromkeys(values))
            check_columns(len(seen), f"{name}, {unit} {place}")
    skipped.tell(name)

    def blocks(most_rows: int) -> Iterator[Block]:
        places, held, characters = [], [], 0
        for place, size, values in records(Skipped()):
            places.append(place)
            held.append(values)
            if (characters := characters + size) >= BLOCK_CHARACTERS or len(held) == most_rows:
                if not isinstance(file, str):
                    file.check_unchanged()
                yield Block(name, unit, places, held)
                places, held, characters = [], [], 0
        if held:
            yield Block(name, unit, places, held)

    return Part(name, list(seen), rows, blocks, has_lines=unit == "line")


def block_rows(columns: int) -> int:
    return max(min(BLOCK_ROWS, BLOCK_CELLS // max(columns, 1)), 1)


def check_columns(number: int, where: str) -> None:
    if number > MAX_COLUMNS:
        raise BatchError(
            f"{where}: more than {MAX_COLUMNS:,} columns, which is the limit. Put runs of values in lists."
        )


def too_deep(where: str) -> BatchError:
    return BatchError(
        f"{where}: values are nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten them."
    )
