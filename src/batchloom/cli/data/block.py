"""Some consecutive rows of one file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from batchloom.cli.data.nested import inside
from batchloom.core.errors import BatchError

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
