"""Many batches from one plain Arrow table: it is read once, and each batch is then one gather a field."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from batchloom.batching.batch import Batch
from batchloom.batching.collator import Collator
from batchloom.batching.plain import PlainRows
from batchloom.batching.plain_values import Lists, NotPlainError, read_plain
from batchloom.core.errors import BatchError


class PreparedTable:
    """Gives the batch that `collator(table.take(ids))` gives."""

    def __init__(self, collator: Any, table: pa.RecordBatch) -> None:
        if type(collator) is not Collator or collator.packing is not None:
            raise NotPlainError
        try:
            columns = read_plain(table, collator.fields)
        except BatchError:  # The collator will raise it again, for a batch.
            raise NotPlainError from None
        self._collator, self._table = collator, table
        self._rows = PlainRows({name: _without_ones(column) for name, column in columns.items()}, collator)

    def collate(self, row_ids: list[int]) -> Batch:
        ids = np.array(row_ids, np.int64)
        try:
            batch = self._rows.batch(ids)
        except NotPlainError:
            return self._collator(self._table.take(ids))
        return self._collator.apply_objective(batch)


def _without_ones(column: Any) -> Any:
    """The attention mask of unpadded rows is all ones, so their lengths are all that there is to gather."""
    values = column.values if isinstance(column, Lists) else None
    if values is not None and values.dtype.kind == "i" and len(values) and values[0] == 1 and (values == 1).all():
        return Lists(column.lengths, None)
    return column
