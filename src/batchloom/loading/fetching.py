"""The part of a loader that runs in its workers: a job's rows are fetched and collated."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from batchloom.batching.batch import Batch
from batchloom.batching.collator import Collator, PreparedTable, caller_reports_truncation
from batchloom.batching.fast_path import NotPlainError
from batchloom.batching.names import IGNORE, LABELS
from batchloom.batching.reading import ARROW_TABLES, Rows
from batchloom.core.errors import BatchError
from batchloom.core.tree import Path
from batchloom.loading.sources import ArrowRows, IndexedRows, Source

_SAMPLE_ROWS = 32


class Fetched(NamedTuple):
    row_ids: list[int]
    rows: Rows | PreparedTable
    is_filler: bool = False
    not_per_token: frozenset[Path] = frozenset()


class RowFetcher(Dataset[Any]):
    """The loader's `dataset`. It holds no stream: the main process reads that, so workers cannot repeat its rows."""

    def __init__(self, source: Source) -> None:
        self.indexed = source if isinstance(source, IndexedRows) else None
        self._prepared: PreparedTable | None = None

    def prepare(self, collator: Any) -> None:
        """Before a pass and its workers start: take the fast path to batches, if the data and the collator allow."""
        self._prepared = None
        if isinstance(self.indexed, ArrowRows) and (table := self.indexed.in_one_piece()) is not None:
            with suppress(NotPlainError):
                self._prepared = PreparedTable(collator, table)

    def _source(self) -> IndexedRows:
        if self.indexed is None:
            raise TypeError("a stream has no length, and its rows have no index")
        return self.indexed

    def __len__(self) -> int:
        return len(self._source())

    def __getitem__(self, index: int) -> Any:
        rows = self._source().take([range(len(self))[index]])
        return (rows.to_pylist() if isinstance(rows, ARROW_TABLES) else rows)[0]

    def __getitems__(self, job: list[int]) -> Fetched:
        rows = getattr(job, "rows", None) or self._prepared
        rows = self._source().take(list(job)) if rows is None else rows
        return Fetched(list(job), rows, getattr(job, "is_filler", False), getattr(job, "not_per_token", frozenset()))


class CollateWithIds:
    """The loader's `collate_fn`: the user's collator, plus dataset rows on its batches and its errors."""

    def __init__(self, collator: Callable[[Any], Any]) -> None:
        self.collator = collator

    def __call__(self, fetched: Any) -> Any:
        if not isinstance(fetched, Fetched):
            return self.collator(fetched)
        row_ids, rows, is_filler, not_per_token = fetched
        collator = self.collator.knowing(not_per_token) if not_per_token else self.collator  # type: ignore[attr-defined]
        if isinstance(rows, ARROW_TABLES) and not isinstance(self.collator, Collator):
            rows = rows.to_pylist()
        token = caller_reports_truncation.set(True)
        try:
            batch = rows.collate(row_ids) if isinstance(rows, PreparedTable) else collator(rows)
        except BatchError as error:
            error.locate(row_ids)
            raise
        except StopIteration as error:  # It would end the pass as if the data had ended.
            raise RuntimeError("the collator raised StopIteration") from error
        finally:
            caller_reports_truncation.reset(token)
        if isinstance(batch, Batch) and batch.num_rows == len(row_ids):
            batch.row_ids = row_ids
        if is_filler and type(batch) is dict and getattr(self.collator, "heeds_weight", False):
            batch = Batch(batch)
        return _weightless(batch) if is_filler else batch


def _weightless(batch: Any) -> Any:
    """A row again, so that the rank can take its step, but with nothing to learn from."""
    labels = batch.get(LABELS) if isinstance(batch, MutableMapping) else None
    if torch.is_tensor(labels) and labels.dtype in (torch.int32, torch.int64):
        batch[LABELS] = torch.full_like(labels, IGNORE)
    elif not isinstance(batch, Batch):
        raise BatchError(
            "a rank needs a filler batch, but this collator's batches cannot be marked as one. Use a Collator."
        )
    if isinstance(batch, Batch):
        batch.weight, batch.row_ids, batch.truncated_rows = 0.0, [], []
    return batch


def informed(collator: Any, source: Source | None) -> Any:
    """The collator after a look at some rows, if it has an option for which that matters.

    A stream cannot be looked into beforehand. Each of its windows is, and its jobs bring along what that showed.
    """
    if not isinstance(collator, Collator) or not isinstance(source, IndexedRows) or not len(source):
        return collator
    if not (collator.multiple_of or collator.max_length or collator.packing):
        return collator
    return collator.informed_by(source.sample(_SAMPLE_ROWS))
