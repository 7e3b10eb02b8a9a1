"""The rows of one or more files, and the choice among their columns."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

from batchloom.cli.data import numbers
from batchloom.cli.data.names import inside, names_inside, plain
from batchloom.cli.data.part import Block, Part, block_rows, check_columns
from batchloom.cli.terminal import warning
from batchloom.core.errors import BatchError, count

__all__ = ["Block", "Table"]

_SAMPLE_ROWS = 200


class Table:
    """Rows that stay in their files, and are read a block at a time, as often as they are wanted."""

    def __init__(self, name: str, parts: Sequence[Part], decimal: str | None = None) -> None:
        self.name, self._parts, self._decimal = name, parts, decimal
        self.columns, self._renames = _join_columns(parts)
        check_columns(len(self.columns), name)
        self.group_keys = parts[0].group_keys
        self._places: dict[str, list[int]] = {}  # By plain name, so that a look-up does not visit every column.
        for place, column in enumerate(self.columns):
            self._places.setdefault(plain(column), []).append(place)
        self.slicing: set[str] = set()  # The columns of --by and --cluster, which are the last to be given a role.
        self._last: Block | None = None
        self._nested: dict[str, tuple[str, list[str]]] = {}

    def __len__(self) -> int:
        return sum(part.rows for part in self._parts)

    def blocks(self) -> Iterator[Block]:
        start = 0
        for part, renames in zip(self._parts, self._renames, strict=True):
            for block in self._blocks_of(part, start):
                yield block.renamed(renames) if renames else block
            start += part.rows

    def where(self, row: int) -> str:
        """The file and line of the row with this index. It may read the file again, so prefer `Block.where`."""
        start = 0
        for part in self._parts:
            if start <= row < start + part.rows:
                if not part.has_lines:
                    return f"{part.name}, row {row - start + 1}"
                if self._last is None or not 0 <= row - self._last.start < len(self._last):
                    self._last = next(b for b in self._blocks_of(part, start) if row < b.start + len(b))
                return self._last.where(row - self._last.start)
            start += part.rows
        raise IndexError(f"there is no row {row} in a table of {len(self)} rows")

    def number(self, value: Any) -> float | None:
        """A cell as a finite number, or `None` if it is not one."""
        if isinstance(value, (int, float, Decimal)):
            number = float(Decimal(value))  # A huge int becomes infinite this way, and does not raise.
            return number if math.isfinite(number) else None
        found = numbers.readings(value) if isinstance(value, str) else {}
        if self._decimal is not None:
            return found.get(self._decimal)
        if len(set(found.values())) < 2:
            return next(iter(found.values()), None)
        if len(self._decimal_marks) != 1:
            raise BatchError(
                f"{self._where_is(value)}: {value!r} is {found['.']:g} with a decimal point and {found[',']:g} with a "
                "decimal comma, and the other numbers do not show which is meant. Pass --decimal point or comma."
            )
        return found[next(iter(self._decimal_marks))]

    def class_names(self, column: str) -> list[str] | None:
        """The names that a data set gives to the ids in this column, if it gives any."""
        given = [
            {renames.get(name, name): names for name, names in part.class_names.items()}.get(column)
            for part, renames in zip(self._parts, self._renames, strict=True)
        ]
        if any(names != given[0] for names in given):
            raise BatchError(f"{self.name}: the files name the ids in {column!r} differently. Read them one at a time.")
        return given[0]

    def named(self, name: str, flag: str) -> str:
        """The column with this name, exactly or else apart from capitals and spacing. Dots reach inside one."""
        alike = self._like([name])
        found = [name] if name in alike else alike
        if not found and self.reaches(name):
            return name
        if len(found) != 1:
            raise BatchError(f"{self.name} has no column {name!r}; it has {self.listing()}. Correct {flag}.")
        return found[0]

    def reaches(self, name: str) -> bool:
        """Whether any row has a value under this dotted name. If so, blocks give it as a column."""
        for column in () if name in self._nested else self.columns:
            if name.startswith(f"{column}."):
                keys = name[len(column) + 1 :].split(".")
                if any(inside(cell, keys) is not None for block in self.blocks() for cell in block.column(column)):
                    self._nested[name] = column, keys
                    break
        return name in self._nested

    def sample(self, name: str) -> list[Any]:
        """A column's first cells, to judge it by. One that cannot be read is an error only when it is used."""
        try:
            return self._head.column(name)
        except BatchError:
            return []

    def listing(self) -> str:
        """The columns for a message, with the dotted names inside them."""
        cells = ((column, cell) for column in self.columns for cell in self.sample(column)[:1])
        dotted = [name for column, cell in cells for name in names_inside(column, cell)]
        return f"{self.columns}" + (f", and inside them {dotted[:20]}" if dotted else "")

    def usual(self, names: Sequence[str], role: str, flag: str, otherwise: Sequence[str] = ()) -> str:
        """The one column that has one of the usual names, or else the one in `otherwise`."""
        found = self._like(names) or list(otherwise)
        found = [name for name in found if name not in self.slicing] or found
        if len(found) != 1:
            problem = f"any of {found} could be" if found else "no column has a usual name for"
            raise BatchError(
                f"{self.name}: {problem} the {role}. The columns are {self.listing()}. Name it with {flag}."
            )
        return found[0]

    @cached_property
    def tools(self) -> str | None:
        """The column with the tools of each row's chat, if there is one."""
        return self.named("tools", "the header") if self.has("tools") else None

    def has(self, name: str) -> bool:
        return bool(self._like([name]))

    def _like(self, names: Sequence[str]) -> list[str]:
        places = {place for name in names for place in self._places.get(plain(name), ())}
        return [self.columns[place] for place in sorted(places)]

    def _blocks_of(self, part: Part, start: int) -> Iterator[Block]:
        for block in part.blocks(block_rows(len(self.columns))):
            block.start, block.columns, block.nested = start, self.columns, self._nested
            start += len(block)
            yield block

    @cached_property
    def _head(self) -> Block:
        return next(filter(len, self.blocks())).cut(0, _SAMPLE_ROWS)

    @cached_property
    def _decimal_marks(self) -> set[str]:
        return set().union(*map(numbers.decimal_marks, self._parts))

    def _where_is(self, value: str) -> str:
        columns = ((block, block.column(name)) for block in self.blocks() for name in self.columns)
        return next((block.where(cells.index(value)) for block, cells in columns if value in cells), self.name)


def _join_columns(parts: Sequence[Part]) -> tuple[list[str], list[dict[str, str]]]:
    """All the files' columns, and for each file the names that it spells otherwise than an earlier one does."""
    columns: dict[str, None] = {}
    renames = []
    for part in parts:
        own, alike = set(part.columns), Counter(map(plain, part.columns))
        earlier = {plain(name): name for name in columns if name not in own}
        new = [name for name in part.columns if name not in columns and alike[plain(name)] == 1]
        renames.append({name: earlier[plain(name)] for name in new if plain(name) in earlier})
        columns.update(dict.fromkeys(renames[-1].get(name, name) for name in part.columns))
    for part, renamed in zip(parts, renames, strict=True):
        own = {*part.columns, *renamed.values()}
        if lacking := [name for name in columns if name not in own]:
            warning(f"{part.name} lacks {count(len(lacking), 'column')} that other files have: {lacking[:5]}.")
    return list(columns), renames
