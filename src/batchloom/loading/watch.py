"""Checks that take more than one batch to make."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchloom.batching.batch import Batch
from batchloom.batching.field import Field, field_for
from batchloom.core.errors import BatchError, count, warn
from batchloom.core.tree import Path, name_of


class Watch:
    """Sees every batch of one pass.

    A collator notices a missing field only when another row of the batch has it. Without this check, the batch size
    would decide whether an unlabelled row is refused or quietly left out of the loss.
    """

    def __init__(self, collator: Any) -> None:
        self._fields: Mapping[str, Field] = getattr(collator, "fields", {})
        self._first_row_with: dict[tuple[frozenset[Path], frozenset[Path]], int] = {}
        self.truncated_rows = 0
        self._first_truncated: int | None = None

    def see(self, batch: Any) -> None:
        if not isinstance(batch, Batch) or batch.row_ids is None:
            return
        if batch.truncated_rows:
            first = min(batch.row_ids[position] for position in batch.truncated_rows)
            self._first_truncated = first if self._first_truncated is None else min(first, self._first_truncated)
            self.truncated_rows += len(batch.truncated_rows)
        read = [placement for placement in batch.known_placements.values() if placement.source is not None]
        # Lists that are all empty could be of anything, strings included.
        key = frozenset(p.source for p in read), frozenset(p.source for p in read if 0 not in p.widths)
        if key not in self._first_row_with:
            for (had, had_numbers), row in self._first_row_with.items():
                self._require(had_numbers - key[0], batch.row_ids[0], row)
                self._require(key[1] - had, row, batch.row_ids[0])
            self._first_row_with[key] = batch.row_ids[0]  # type: ignore[index]

    def _require(self, missing: frozenset[Any], row: int, other_row: int) -> None:
        for path in sorted(missing, key=name_of):
            if not field_for(self._fields, path).optional:
                raise BatchError(
                    f"missing, None or not numeric, but it is numeric in dataset row {other_row}. "
                    "Fix the row, or allow missing values with Field(optional=True).",
                    field=name_of(path),
                    row=row,
                )

    def report(self) -> None:
        if self.truncated_rows:
            warn(
                f"truncated {count(self.truncated_rows, 'row')} to max_length; "
                f"the first is dataset row {self._first_truncated}."
            )
