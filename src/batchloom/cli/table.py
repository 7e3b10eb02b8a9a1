"""A data file's columns, and the choice among them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchloom.core.errors import BatchError


@dataclass
class Table:
    """`lines[i]` is the line on which row `i` starts; a file without lines has `None`."""

    path: Path
    columns: dict[str, list[Any]]
    lines: list[int] | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), []))

    def where(self, row: int) -> str:
        return f"{self.path}, row {row + 1}" if self.lines is None else f"{self.path}, line {self.lines[row]}"

    def named(self, name: str, flag: str) -> str:
        """The column with this name, exactly or else apart from capitals and spacing."""
        found = [name] if name in self.columns else self._like([name])
        if len(found) != 1:
            raise BatchError(f"{self.path} has no column {name!r}; it has {list(self.columns)}. Correct {flag}.")
        return found[0]

    def usual(self, names: Sequence[str], role: str, flag: str, otherwise: Sequence[str] = ()) -> str:
        """The one column that has one of the usual names, or else the one in `otherwise`."""
        found = self._like(names) or list(otherwise)
        if len(found) != 1:
            problem = f"any of {found} could be" if found else "no column has a usual name for"
            raise BatchError(
                f"{self.path}: {problem} the {role}. The columns are {list(self.columns)}. Name it with {flag}."
            )
        return found[0]

    def has(self, name: str) -> bool:
        return bool(self._like([name]))

    def _like(self, names: Sequence[str]) -> list[str]:
        wanted = set(map(_plain, names))
        return [column for column in self.columns if _plain(column) in wanted]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()
