"""Many batches from one plain Arrow table: it is checked once, and each batch is then one gather a field."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from batchloom.batching import arrow_values
from batchloom.batching.batch import Batch, Meta
from batchloom.batching.collator import Collator
from batchloom.batching.field import field_for
from batchloom.batching.names import DECODER, IDS, LABELS, PER_TOKEN
from batchloom.batching.placement import Placement, round_up
from batchloom.batching.reading import raw_columns, read_column
from batchloom.core.errors import BatchError
from batchloom.core.layout import Array, Ints, Layout, offsets_of
from batchloom.core.ragged import Windows


class NotPlainError(Exception):
    """The table or the collator needs a decision for each batch, so the collator itself must make them."""


class PreparedTable:
    """Gives the batch that `collator(table.take(ids))` gives. A table is plain if its numeric columns are numbers or
    flat lists, without nulls, and no row is too long.
    """

    def __init__(self, collator: Any, table: pa.RecordBatch) -> None:
        if (
            type(collator) is not Collator
            or collator.packing
            or not all(field.meta for field in collator.fields.values())
        ):
            raise NotPlainError
        self._collator, self._table = collator, table
        self._lengths: list[Ints] = []
        self._numbers: dict[str, tuple[int | None, Any]] = {}
        self._objects: dict[str, pa.Array] = {}
        try:
            self._template = collator.pad(table.slice(0, 1))
            for path, array in raw_columns(table, collator.fields):
                if len(path) > 1 or pa.types.is_struct(array.type):
                    raise NotPlainError
                if field_for(collator.fields, path).meta or not arrow_values.is_numeric(array.type):
                    self._objects[str(path[0])] = array
                else:
                    self._numbers[str(path[0])] = self._prepare(array)
        except BatchError:  # The collator will raise it again, for the batch that has the row.
            raise NotPlainError from None
        self._refuse_batch_decisions()

    def _prepare(self, array: pa.Array) -> tuple[int | None, Any]:
        """A column's values, and for lists the number of their group: columns of equal lengths share one mask."""
        items = arrow_values.unwrap(array.flatten()) if arrow_values.is_list(array.type) else array
        if array.null_count or items.null_count or arrow_values.is_list(items.type) or not len(items):
            raise NotPlainError
        values: Array
        if pa.types.is_signed_integer(items.type):
            values = items.to_numpy()  # Left narrow, to be widened a batch at a time.
        else:
            values = read_column(items).ragged.values.numpy()  # type: ignore[union-attr]
        if values.dtype == bool and items is not array:
            raise NotPlainError  # Its padding value may not fit.
        if items is array:
            return None, values.astype(_batch_dtype(values), copy=False)
        lengths = arrow_values.list_lengths(array)
        group = next((n for n, known in enumerate(self._lengths) if np.array_equal(known, lengths)), len(self._lengths))
        self._lengths[group : group + 1] = [lengths]
        widest = round_up(int(lengths.max()), self._collator.multiple_of or 1)
        return group, Windows(values, offsets_of(lengths), widest, _batch_dtype(values))

    def _refuse_batch_decisions(self) -> None:
        collator, groups = self._collator, {name: group for name, (group, _) in self._numbers.items()}
        tokens = groups.get(IDS)
        apart = {name for name, group in groups.items() if group not in (None, tokens)}
        if getattr(collator.objective, "has_decoder", False) or not DECODER.isdisjoint(groups):
            apart.add(LABELS)
        if apart & PER_TOKEN or (apart and (collator.padding_side == "left" or collator.multiple_of)):
            raise NotPlainError
        if collator.max_length is not None and any(lengths.max() > collator.max_length for lengths in self._lengths):
            raise NotPlainError

    def collate(self, row_ids: list[int]) -> Batch:
        ids, batch = np.array(row_ids, np.int64), Batch()
        groups: dict[int, tuple[Layout, int, Array]] = {}
        for path, known in self._template.known_placements.items():
            group, values = self._numbers[IDS if known.source is None else str(known.source[0])]
            if group is None:
                layout, widths, padded = Layout.uniform(len(ids), ()), (), values[ids]
            else:
                if group not in groups:
                    layout = Layout(self._lengths[group][ids, None])
                    width = round_up(layout.widths()[0], known.multiple)
                    groups[group] = layout, width, ~layout.mask((width,), known.left_axes)
                layout, width, padding = groups[group]
                if not width:
                    return self._collator(self._table.take(ids))
                widths = (width,)  # type: ignore[assignment]
                padded = (
                    (~padding).astype(np.int64) if known.derived else values.pad(ids, padding, known.pad, known.left)
                )
            batch[str(path[0])] = torch.from_numpy(padded)
            batch.known_placements[path] = Placement(
                layout,
                widths,
                known.pad,
                known.sequence_axis,
                known.left,
                known.multiple,
                known.form,
                None,
                known.source,
                known.derived,
            )
        if self._objects:
            batch.meta = Meta(((name,), array.take(ids).to_pylist()) for name, array in self._objects.items())
        batch.known_num_rows = len(ids)
        return self._collator.apply_objective(batch)


def _batch_dtype(values: Array) -> Any:
    return np.int64 if values.dtype.kind == "i" else values.dtype
