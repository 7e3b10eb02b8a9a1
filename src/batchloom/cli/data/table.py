"""The rows of one or more files, and the choice among their columns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from batchloom.core.errors import BatchError

BLOCK_ROWS = 4096


@dataclass
class Block:
    """Consecutive rows of one file. `start` is the index of the first among all the table's rows."""

    start: int
    columns: list[str]
    file: str
    unit: str
    places: Sequence[int]
    values: dict[str, list[Any]]
    arrow: pa.Table | None = None

    def __len__(self) -> int:
        return len(self.places)

    def column(self, name: str) -> list[Any]:
        if self.arrow is not None and name in self.arrow.column_names:
            return list(self.arrow[name].to_pylist())
        return self.values.get(name, [None] * len(self))

    def rows(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*map(self.column, self.columns), strict=True)]

    def where(self, position: int) -> str:
        return f"{self.file}, {self.unit} {self.places[position]}"


@dataclass
class Table:
    name: str
    columns: list[str]
    parts: list[Block]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def blocks(self) -> Iterator[Block]:
        return iter(self.parts)

    def where(self, row: int) -> str:
        return next(block.where(row - block.start) for block in self.blocks() if row < block.start + len(block))

    def number(self, value: Any) -> float | None:
        try:
            return float(value.replace(",", ".") if isinstance(value, str) else value)
        except (TypeError, ValueError):
            return None

    def named(self, name: str, flag: str) -> str:
        """The column with this name, exactly or else apart from capitals and spacing."""
        found = [name] if name in self.columns else self._like([name])
        if len(found) != 1:
            raise BatchError(f"{self.name} has no column {name!r}; it has {self.columns}. Correct {flag}.")
        return found[0]

    def usual(self, names: Sequence[str], role: str, flag: str, otherwise: Sequence[str] = ()) -> str:
        """The one column that has one of the usual names, or else the one in `otherwise`."""
        found = self._like(names) or list(otherwise)
        if len(found) != 1:
            problem = f"any of {found} could be" if found else "no column has a usual name for"
            raise BatchError(f"{self.name}: {problem} the {role}. The columns are {self.columns}. Name it with {flag}.")
        return found[0]

    def has(self, name: str) -> bool:
        return bool(self._like([name]))

    def _like(self, names: Sequence[str]) -> list[str]:
        wanted = set(map(_plain, names))
        return [column for column in self.columns if _plain(column) in wanted]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def file_block(file: object, values: dict[str, list[Any]], lines: list[int]) -> Block:
    return Block(0, list(values), str(file), "line", lines, values)
