"""Checks that take more than one batch to make."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from batchloom.batching.batch import Batch
from batchloom.batching.field import Field, field_for
from batchloom.core.errors import BatchError, count, dataset_row, warn
from batchloom.core.tree import Path, name_of


class PassChecks:
    """Sees every batch of one pass.

    A collator notices a missing field only when another row of the batch has it. Without this check, the batch size
    would decide whether an unlabelled row is refused or quietly left out of the loss.
    """

    def __init__(self, collator: Any) -> None:
        self._fields: Mapping[str, Field] = getattr(collator, "fields", {})
        self._first_row_with: dict[tuple[frozenset[Path], frozenset[Path]], int] = {}
        self._last_read: dict[Path, bool] | None = None
        self.truncated_rows = 0
        self._first_truncated: int | None = None

    def see(self, batch: Any) -> None:
        if not isinstance(batch, Batch) or not batch.row_ids:
            return
        if batch.truncated_rows:
            first = min(batch.row_ids[position] for position in batch.truncated_rows)
            self._first_truncated = first if self._first_truncated is None else min(first, self._first_truncated)
            self.truncated_rows += len(batch.truncated_rows)
        # Lists that are all empty could be of anything, strings included.
        read = {p.source: 0 not in p.widths for p in batch.known_placements.values() if p.source}
        read |= {listed.source: True for listed in batch.known_lists.values()}
        if read != self._last_read:
            self._last_read = read
            self._compare((frozenset(read), frozenset(filter(read.get, read))), batch.row_ids[0])

    def _compare(self, names: tuple[frozenset[Path], frozenset[Path]], row: int) -> None:
        if names not in self._first_row_with:
            for (had, had_numbers), other_row in self._first_row_with.items():
                self._require(had_numbers - names[0], row, other_row)
                self._require(names[1] - had, other_row, row)
            self._first_row_with[names] = row

    def join(self, share: Callable[[Any], list[Any]]) -> None:
        """Take in what every rank has seen."""
        seen = [[list(had), list(numbers), row] for (had, numbers), row in self._first_row_with.items()]
        everyones = share([seen, self.truncated_rows, self._first_truncated])
        self._first_row_with.clear()
        for had, numbers, row in (batches for theirs in everyones for batches in theirs[0]):
            self._compare((frozenset(had), frozenset(numbers)), row)
        self.truncated_rows = sum(theirs[1] for theirs in everyones)
        self._first_truncated = min((theirs[2] for theirs in everyones if theirs[1]), default=None)

    def _require(self, missing: frozenset[Any], row: int, other_row: int) -> None:
        for path in sorted(missing, key=name_of):
            if not field_for(self._fields, path).may_be_absent:
                raise BatchError(
                    f"missing, None or not numeric, but it is numeric in {dataset_row(other_row)}. "
                    "Fix the row, or allow missing values with Field(optional=True).",
                    field=name_of(path),
                    row=row,
                )

    def report(self) -> None:
        if self._first_truncated is not None:
            warn(
                f"truncated {count(self.truncated_rows, 'row')} to max_length; "
                f"the first is {dataset_row(self._first_truncated)}."
            )
