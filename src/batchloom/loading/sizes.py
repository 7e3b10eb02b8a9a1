"""How much of a token budget each row takes, read without converting its values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from batchloom.batching import arrow_values
from batchloom.batching.collator import Collator
from batchloom.batching.field import Field, field_for
from batchloom.batching.names import IDS, LABELS
from batchloom.batching.placement import round_up
from batchloom.batching.reading import Rows, check_rows, raw_columns
from batchloom.core.errors import BatchError
from batchloom.core.layout import Ints, Layout
from batchloom.core.tree import Path, is_under, name_of
from batchloom.loading.sources import IndexedRows, Source

Lengths = str | Sequence[int] | Callable[[Mapping[str, Any]], int] | None

_TOKEN_FIELDS = (IDS, LABELS, "decoder_input_ids")


class RowSizer:
    """Measures rows as `(sequences, length)`: a row of three choices, the longest of 20 tokens, is `(3, 20)`."""

    def __init__(self, collator: Any, lengths: Lengths, new_tokens: int = 0, copies: int = 1) -> None:
        """In generation a row grows by `new_tokens`, and beams make `copies` of it."""
        self.collator, self._new_tokens, self._copies = collator, new_tokens, copies
        self.packs = getattr(collator, "packing", None) is not None
        self._fields: Mapping[str, Field] = getattr(collator, "fields", {})
        self._max_length = collator.max_length if getattr(collator, "overflow", None) == "truncate" else None
        self.multiple: int = (
            getattr(collator, "multiple_of", None) or getattr(collator, "pad_to_multiple_of", None) or 1
        )
        if getattr(collator, "padding", None) == "max_length":  # A stock collator that pads every row to one width.
            self.multiple = collator.max_length or collator.tokenizer.model_max_length
        self._lengths = lengths
        self._takes_mappings_only = isinstance(collator, Collator)
        self.saw_tokens = lengths is not None
        # Another collator may tokenise text, which leaves nothing here to measure.
        self.can_measure = lengths is not None or self._takes_mappings_only

    def measure(self, source: IndexedRows, start: int, stop: int, first_id: int) -> Ints:
        """The sizes of the source's rows from `start` to `stop`, the first of which is dataset row `first_id`."""
        sizes = np.ones((stop - start, 2), np.int64)
        if not (self._lengths is None or isinstance(self._lengths, str) or callable(self._lengths)):
            if first_id + len(sizes) > len(self._lengths):
                raise BatchError(f"lengths= has {len(self._lengths)} entries, but the data has more rows.")
            sizes[:, 1] = self._lengths[first_id : first_id + len(sizes)]
        else:
            step = source.block_rows
            for done in range(0, len(sizes), step):
                rows = source.span(start + done, min(start + done + step, stop))
                try:
                    sizes[done : done + step] = self._measure(rows)
                except BatchError as error:
                    error.locate(range(first_id + done, first_id + done + step)).position = None
                    raise
        sizes[:, 1] = np.minimum(sizes[:, 1], self._max_length or sizes[:, 1])
        sizes[:, 1] = round_up(sizes[:, 1], 1 if self.packs else self.multiple) + self._new_tokens
        sizes[:, 0] *= self._copies
        return sizes

    def _measure(self, rows: Rows) -> Ints:
        sizes = np.zeros((len(rows), 2), np.int64)
        sizes[:, 0] = 1
        if callable(self._lengths):
            sizes[:, 1] = list(map(self._lengths, rows if isinstance(rows, list) else rows.to_pylist()))
            return sizes
        if not self._takes_mappings_only and isinstance(rows, list) and not isinstance(rows[0], Mapping):
            return sizes
        for path, values in self._counted(dict(raw_columns(check_rows(rows), self._fields))).items():
            field = field_for(self._fields, path)
            shapes = _python_shapes(values) if isinstance(values, list) else _arrow_shapes(values)
            if shapes.shape[1] == 0:
                continue
            self.can_measure = True
            declared = field.vary or [axis for axis, size in enumerate(field.shape or ()) if size is None]
            axes = [axis for axis in declared if -shapes.shape[1] <= axis < shapes.shape[1]]
            axes = axes or (list(range(shapes.shape[1])) if path[-1] == IDS else [0])
            np.maximum(sizes[:, 0], shapes[:, axes[:-1]].prod(axis=1), out=sizes[:, 0])
            np.maximum(sizes[:, 1], shapes[:, axes[-1]], out=sizes[:, 1])
        return sizes

    def _counted(self, columns: dict[Path, Any]) -> dict[Path, Any]:
        """The token fields if there are any, and otherwise every field that may vary."""
        if isinstance(self._lengths, str):
            named = {path: values for path, values in columns.items() if is_under(path, self._lengths)}
            if not named:
                raise BatchError(f"lengths= names {self._lengths!r}, but the rows have {list(map(name_of, columns))}.")
            return named
        columns = {path: values for path, values in columns.items() if _may_vary(field_for(self._fields, path))}
        if any(path[-1] == IDS for path in columns):
            self.saw_tokens = True
            return {path: values for path, values in columns.items() if path[-1] in _TOKEN_FIELDS}
        return columns


def check_lengths(lengths: Lengths, source: Source) -> None:
    if lengths is None or isinstance(lengths, str) or callable(lengths) or not isinstance(source, IndexedRows):
        return
    if len(lengths) != len(source):
        raise BatchError(f"lengths= has {len(lengths)} entries, but the data has {len(source)} rows.")


def _may_vary(field: Field) -> bool:
    return not field.meta and (field.shape is None or None in field.shape or bool(field.vary))


def _python_shapes(values: list[Any]) -> Ints:
    """Each value's bounding box. Bad values are left for the collator, which explains them."""
    if set(map(type, values)) == {list} and all(type(value[0]) in (int, float) for value in values if value):
        return np.fromiter(map(len, values), np.int64, len(values))[:, None]
    boxes = [_box(value, 0) for value in values]
    ndim = max(map(len, boxes))
    return np.array([(*box, *[0] * (ndim - len(box))) for box in boxes], np.int64).reshape(len(values), ndim)


def _box(value: Any, depth: int) -> tuple[int, ...]:
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return tuple(value.shape)
    if not isinstance(value, (list, tuple, range)) or depth > 3 or (value and isinstance(value[0], (str, Mapping))):
        return ()
    if not value or not isinstance(value[0], (list, tuple, np.ndarray, torch.Tensor)):
        return (len(value),)
    return (len(value), *map(max, zip_longest(*(_box(item, depth + 1) for item in value), fillvalue=0)))


def _arrow_shapes(array: pa.Array) -> Ints:
    num_rows, levels = len(array), []
    while arrow_values.is_numeric(array.type) and arrow_values.is_list(array.type):
        levels.append(arrow_values.list_lengths(array))
        if pa.types.is_primitive(array.type.value_type):
            break
        array = arrow_values.unwrap(array.flatten())
    return Layout.from_levels(num_rows, levels).shapes
