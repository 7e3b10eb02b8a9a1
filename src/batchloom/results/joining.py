"""Results as further columns of the rows that they came from."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from batchloom.core.errors import BatchError, count


def joined(data: Any, gained: pa.Table) -> Any:
    """Data of the same kind, or for a map-style dataset a list."""
    if isinstance(data, (str, Mapping)) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise BatchError(f"join takes a list, a table or a dataset with a length, but got a {type(data).__name__}.")
    if len(data) != len(gained):
        raise BatchError(
            f"the results have {count(len(gained), 'row')} and the data {len(data):,}. Pass the same rows."
        )
    datasets, pandas = sys.modules.get("datasets"), sys.modules.get("pandas")
    if isinstance(data, (pa.Table, pa.RecordBatch)):
        _require_new(gained, data.column_names)
        return pa.table([*data.columns, *gained.columns], [*data.column_names, *gained.column_names])
    if datasets and isinstance(data, datasets.Dataset):
        _require_new(gained, data.column_names)
        # Without a fingerprint, `datasets` would make one by hashing every value.
        parts, layout = [data.with_format(None), datasets.Dataset(gained, fingerprint=uuid.uuid4().hex)], data.format
        whole = datasets.concatenate_datasets(parts, axis=1, split=data.split)
        shown = [*layout["columns"], *gained.column_names]
        return whole.with_format(layout["type"], shown, layout["output_all_columns"], **layout["format_kwargs"])
    if pandas and isinstance(data, pandas.DataFrame):
        _require_new(gained, data.columns)
        return data.assign(**gained.to_pydict())
    rows = [data[index] for index in range(len(data))]
    if (odd := next((index for index, row in enumerate(rows) if not isinstance(row, Mapping)), None)) is not None:
        raise BatchError(f"join adds fields to mappings, but the row is a {type(rows[odd]).__name__}.", row=odd)
    _require_new(gained, {name for row in rows for name in row})
    return [{**row, **fields} for row, fields in zip(rows, gained.to_pylist(), strict=True)]


def _require_new(gained: pa.Table, names: Any) -> None:
    for name in gained.column_names:
        if name in names:
            raise BatchError("the rows have it already. Give the results' names a prefix=.", field=name)
