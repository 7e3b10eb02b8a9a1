"""The part of a loader that runs in its workers: a job's rows are fetched and collated."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from batchloom.batching.batch import Batch
from batchloom.batching.collator import Collator, caller_reports_truncation
from batchloom.batching.prepared import NotPlainError, PreparedTable
from batchloom.batching.reading import ARROW_TABLES, Rows
from batchloom.core.errors import BatchError
from batchloom.loading.sources import ArrowRows, IndexedRows, Source


class Fetched(NamedTuple):
    row_ids: list[int]
    rows: Rows | PreparedTable


class RowFetcher(Dataset[Any]):
    """The loader's `dataset`. It holds no stream: the main process reads that, so workers cannot repeat its rows."""

    def __init__(self, source: Source) -> None:
        self._indexed = source if isinstance(source, IndexedRows) else None
        self._prepared: PreparedTable | None = None

    def prepare(self, collator: Any) -> None:
        """Before a pass and its workers start: take the quick way to batches, if the data and the collator allow."""
        self._prepared = None
        if isinstance(self._indexed, ArrowRows) and (table := self._indexed.in_one_piece()) is not None:
            with suppress(NotPlainError):
                self._prepared = PreparedTable(collator, table)

    def _source(self) -> IndexedRows:
        if self._indexed is None:
            raise TypeError("a stream has no length, and its rows have no index")
        return self._indexed

    def __len__(self) -> int:
        return len(self._source())

    def __getitem__(self, index: int) -> Any:
        rows = self._source().take([range(len(self))[index]])
        return (rows.to_pylist() if isinstance(rows, ARROW_TABLES) else rows)[0]

    def __getitems__(self, job: list[int]) -> Fetched:
        rows = getattr(job, "rows", None) or self._prepared
        return Fetched(list(job), self._source().take(list(job)) if rows is None else rows)


class CollateWithIds:
    """The loader's `collate_fn`: the user's collator, plus dataset rows on its batches and its errors."""

    def __init__(self, collator: Callable[[Any], Any]) -> None:
        self.collator = collator

    def __call__(self, fetched: Any) -> Any:
        if not isinstance(fetched, Fetched):
            return self.collator(fetched)
        row_ids, rows = fetched
        if isinstance(rows, ARROW_TABLES) and not isinstance(self.collator, Collator):
            rows = rows.to_pylist()
        token = caller_reports_truncation.set(True)
        try:
            batch = rows.collate(row_ids) if isinstance(rows, PreparedTable) else self.collator(rows)
        except BatchError as error:
            error.locate(row_ids)
            raise
        finally:
            caller_reports_truncation.reset(token)
        if isinstance(batch, Batch) and batch.num_rows == len(row_ids):
            batch.row_ids = row_ids
        return batch
