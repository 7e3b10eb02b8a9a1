"""What every executor is: batches go in, and finished rows come out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch

from batchloom.core.layout import Bools
from batchloom.core.tree import Path
from batchloom.results.chunk import Cells, Chunk
from batchloom.running.inputs.prepared import PreparedBatch


class Executor(Protocol):
    """A way to compute rows. `tests/running/test_executors.py` holds each one to this contract.

    - Every row that is submitted comes out of `finished` once, in any order, with the results that it has alone.
    - A caller may stop reading `finished` at any point, and call it again later.
    - After it has raised, an executor holds no rows. The caller submits the unfinished ones again if it wants them.
    - It raises `CannotBatchError` for rows that it cannot run together, and a `BatchError` for what it can explain.
    """

    def submit(self, batch: PreparedBatch) -> None:
        """Take rows on. The work is done in `finished`, so that one batch's outputs are freed before the next runs."""

    def finished(self, wait: bool) -> Iterator[Rows]:
        """With `wait`, all remaining rows. Without it, some may stay on the device until a later call."""


class SharingExecutor(Executor, Protocol):
    """The top rung, on which rows share what they compute. It checks itself, and raises `NotSharedError` for any fault.

    Attributes:
        name: How rows run on it, for the stats.
        cost: How they run without it, for a notice.
    """

    name: str
    cost: str

    def can_run(self, batch: PreparedBatch) -> Bools:
        """Which of the rows may be submitted."""

    def drop(self) -> None:
        """Forget the rows that have not come out yet."""


class CannotBatchError(Exception):
    """These rows have no right result together. With `needs_alone`, not even rows of equal shape would have."""

    def __init__(self, reason: str, *, needs_alone: bool = False) -> None:
        super().__init__(reason)
        self.needs_alone = needs_alone


class CoupledLossError(CannotBatchError):
    """The loss of a row depends on the others in its batch, so it has none alone."""

    def __init__(self) -> None:
        super().__init__("the loss compares the rows of a batch with each other, and depends on the batch")


class NotSharedError(CannotBatchError):
    """These rows cannot run on the top rung.

    With `is_wrong`, a check has failed, which puts earlier rows in doubt. With `is_sudden`, the model raised after it
    had passed its first trial, so a bad row may be the cause.
    """

    def __init__(self, reason: str, *, is_wrong: bool = False, is_sudden: bool = False) -> None:
        super().__init__(reason)
        self.is_wrong, self.is_sudden = is_wrong, is_sudden


class Logits(NamedTuple):
    """A part of one row's logits, for the check. In generation they are by step, beside the `tokens` chosen."""

    values: torch.Tensor
    tokens: torch.Tensor | None = None


class RowValues(NamedTuple):
    """What the check compares of one row. `is_coarse` is whether it was computed in less than float32."""

    outputs: dict[Path, Any]
    logits: Logits | None
    is_coarse: bool


@dataclass(eq=False)
class Rows:
    """Finished rows.

    Attributes:
        chunk: Their results.
        outputs: The model's outputs for them, which the check compares.
        logits: By row id, if the batch `is_checked`.
        alone: By row id, the values of rows that the executor has run alone for a reason of its own.
    """

    chunk: Chunk
    outputs: dict[Path, Cells]
    logits: dict[int, Logits] = field(default_factory=dict)
    is_coarse: bool = False
    alone: dict[int, RowValues] = field(default_factory=dict)

    @cached_property
    def row_ids(self) -> list[int]:
        return self.chunk.row_ids.tolist()  # type: ignore[no-any-return]

    def values(self, row_id: int) -> RowValues:
        position = self.row_ids.index(row_id)
        outputs = {path: cells[position] for path, cells in self.outputs.items()}
        return RowValues(outputs, self.logits.get(row_id), self.is_coarse)


class Pending:
    """The batches that an executor has been given, and which of their rows it has not yet finished."""

    def __init__(self) -> None:
        self._batches: list[tuple[PreparedBatch, set[int]]] = []

    def add(self, batch: PreparedBatch) -> None:
        self._batches.append((batch, set(batch.row_ids)))

    def finish(self, rows: Rows) -> Rows:
        ids = rows.row_ids
        for _, unfinished in self._batches:
            unfinished.difference_update(ids)
        self._batches = [entry for entry in self._batches if entry[1]]
        return rows

    def batch_of(self, row_id: int) -> PreparedBatch:
        return next(batch for batch, unfinished in self._batches if row_id in unfinished)

    def take_back(self) -> list[PreparedBatch]:
        """The unfinished rows, which are then forgotten."""
        entries, self._batches = self._batches, []
        rest = [(batch, [at for at, row in enumerate(batch.row_ids) if row in ids]) for batch, ids in entries]
        return [batch if len(positions) == len(batch) else batch.take(positions) for batch, positions in rest]
