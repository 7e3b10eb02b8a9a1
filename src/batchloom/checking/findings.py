"""What is wrong with which rows. A finding takes a few bytes, since all of a million rows may have one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchloom.core.errors import BatchError
from batchloom.core.layout import Array, Ints

# Each kind of finding, and how it reads after "3 rows".
KINDS = {
    "unreadable": "cannot be read",
    "refused": "cannot be collated",
    "input": "without the model's inputs",
    "missing": "with no value",
    "extra": "with a field that most lack",
    "type": "of another type",
    "shape": "of another shape",
    "misaligned": "without one entry for each token",
    "placeholders": "whose placeholders and pictures disagree",
    "vocabulary": "with ids past the vocabulary",
    "label": "with a wrong label",
    "nan": "with NaN",
    "context": "past the context",
    "max_length": "longer than max_length",
    "empty": "with no tokens",
    "unscored": "with nothing to score",
    "notice": "to look at",
    "setup": "",
}
_NO_ROW = -1


@dataclass(frozen=True)
class Finding:
    """`row` is the dataset index. It and `field` are `None` where the finding is about no one row or field."""

    kind: str
    field: str | None
    row: int | None
    problem: str

    def __str__(self) -> str:
        return str(BatchError(self.problem, self.field, self.row))


@dataclass(frozen=True, eq=False)
class FindingGroup:
    """The findings of one kind in one field, by row. Row `rows[i]` has the problem `problems[which[i]]`."""

    is_fault: bool
    kind: str
    field: str | None
    rows: Ints
    which: Ints
    problems: list[str]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Finding]:
        for row, which in zip(self.rows, self.which, strict=True):
            yield Finding(self.kind, self.field, None if row == _NO_ROW else int(row), self.problems[which])

    @property
    def has_rows(self) -> bool:
        return bool(self.rows[0] != _NO_ROW)


class Findings:
    def __init__(self) -> None:
        self._parts: dict[tuple[bool, str, str | None], list[tuple[Ints, Ints]]] = {}
        self._problems: dict[str, int] = {}

    def add(
        self,
        kind: str,
        field: str | None,
        rows: Ints,
        problem: str | Callable[[Any], str],
        values: Array | None = None,
        *,
        is_fault: bool = True,
    ) -> None:
        """`problem` is one text for all these rows, or a function of each row's entry in `values`."""
        if not len(rows):
            return
        distinct, which = np.zeros(1), np.zeros_like(rows)
        if values is not None:
            distinct, which = np.unique(values, return_inverse=True)
        texts = [problem if isinstance(problem, str) else problem(value) for value in distinct.tolist()]
        numbers = np.array([self._problems.setdefault(text, len(self._problems)) for text in texts])
        self._parts.setdefault((is_fault, kind, field), []).append((rows, numbers[which]))

    def add_error(self, kind: str, rows: Ints, error: Exception) -> None:
        if isinstance(error, BatchError):
            self.add(kind, error.field, rows, " ".join(error.problem.splitlines()))
        else:
            self.add(kind, None, rows, f"{type(error).__name__}: {' '.join(str(error).splitlines())[:400]}")

    def add_setup(self, field: str | None, problem: str, *, is_fault: bool = True) -> None:
        """Something that no one row is to blame for."""
        self.add("setup", field, np.array([_NO_ROW]), problem, is_fault=is_fault)

    def groups(self) -> list[FindingGroup]:
        """The faults, then the warnings. Where one cause was found twice over, the plainer finding stays."""
        joined = {key: np.concatenate(parts, axis=1) for key, parts in self._parts.items()}
        groups, problems = [], list(self._problems)
        for key, (rows, which) in joined.items():
            if key[1] != "setup":
                covered = [found[0] for other, found in joined.items() if other != key and _covers(other, key)]
                rows, first = np.unique(rows, return_index=True)
                kept = ~np.isin(rows, np.concatenate([rows[:0], *covered]))
                rows, which = rows[kept], which[first][kept]
            if len(rows):
                groups.append(FindingGroup(*key, rows, which, problems))
        return sorted(groups, key=lambda group: (not group.is_fault, group.rows[0], list(KINDS).index(group.kind)))


def _covers(one: tuple[bool, str, str | None], other: tuple[bool, str, str | None]) -> bool:
    is_fault, kind, field = one
    if kind == "empty" and other[1] == "unscored":
        return True
    if other[1] == "input":  # A missing input is reported only if the row has no more exact fault.
        return is_fault
    if not is_fault or field != other[2]:
        return False
    if kind == "refused":
        return not other[0] or other[1] == "misaligned"
    return not other[0] or (other[1] == "refused" and kind in ("missing", "extra", "type", "shape"))
