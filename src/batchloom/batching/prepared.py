"""Many batches from one plain Arrow table: it is read once, and each batch is then one gather a field."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from batchloom.batching.batch import Batch
from batchloom.batching.collator import Collator
from batchloom.batching.plain import Lists, NotPlainError, assemble_plain, read_plain
from batchloom.core.errors import BatchError
from batchloom.core.layout import Ints, offsets_of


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
        self._columns = {name: _indexed(column) for name, column in columns.items()}

    def collate(self, row_ids: list[int]) -> Batch:
        ids = np.array(row_ids, np.int64)
        try:
            batch = assemble_plain({name: _take(column, ids) for name, column in self._columns.items()}, self._collator)
        except NotPlainError:
            return self._collator(self._table.take(ids))
        return self._collator.apply_objective(batch)


def _indexed(column: Any) -> Any:
    if not isinstance(column, Lists):
        return column
    values = column.values
    # The attention mask of unpadded rows is all ones, so their lengths are all that there is to gather.
    if values is not None and values.dtype.kind == "i" and len(values) and values[0] == 1 and (values == 1).all():
        return Lists(column.lengths, None)
    return Lists(column.lengths, values, offsets_of(column.lengths)[:-1])


def _take(column: Any, ids: Ints) -> Any:
    if isinstance(column, Lists):
        return Lists(column.lengths[ids], column.values, None if column.starts is None else column.starts[ids])
    return column.take(ids)
