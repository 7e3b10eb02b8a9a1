"""The fast path to the commonest batch: token ids, beside other flat lists, numbers and text, with nothing missing.

It refuses nothing. Whatever needs an error, a warning, a cut or a `Field` goes to the general path, which gives equal
batches.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import torch

from batchloom.batching import arrow_values
from batchloom.batching.batch import Batch, Meta
from batchloom.batching.field import Field, field_for
from batchloom.batching.names import IDS, LABELS, MASK, PER_TOKEN, TOKEN_POSITIONS, label_alias
from batchloom.batching.placement import Placement, round_up
from batchloom.batching.python_values import pack_lists
from batchloom.batching.reading import Rows, as_objects, read_column, top_level
from batchloom.core.errors import BatchError
from batchloom.core.layout import Array, Bools, Ints, Layout, length_mask, offsets_of
from batchloom.core.ragged import pad_flat, pad_spans
from batchloom.core.tree import Path

_SIGNED = {pa.Int8Array, pa.Int16Array, pa.Int32Array, pa.Int64Array}


class NotPlainError(Exception):
    """These rows, or this collator, need the general path."""


class PaddingOptions(Protocol):
    """What the fast path reads of a `Collator`."""

    padding_side: str
    multiple_of: int | None
    max_length: int | None

    def pad_values(self) -> dict[str, int]: ...

    def pads_apart_from_tokens(self, name: str) -> bool: ...


class Lists(NamedTuple):
    """A column of flat lists. They lie end to end in `values`; `None` there stands for all ones."""

    lengths: Ints
    values: Array | None


# `Lists`, an array with one number a row, or objects as one of `raw_columns` has them.
Columns = dict[str, Any]


def read_plain(rows: Rows, fields: Mapping[str, Field]) -> Columns:
    if fields and not all(field.meta for field in fields.values()):
        raise NotPlainError
    columns = dict(top_level(rows))
    if IDS not in columns:
        raise NotPlainError
    names = [name for name in columns if not field_for(fields, (name,)).meta] if fields else list(columns)
    read = _read_python if isinstance(rows, list) else _read_arrow
    try:
        for name in names:
            columns[name] = read(columns[name])
    except (BatchError, OverflowError):
        raise NotPlainError from None
    return columns


def _read_python(values: list[Any]) -> Any:
    kinds = set(map(type, values))
    if kinds == {list} and (flat := pack_lists(values)) is not None and flat.dtype.kind != "f":
        is_ones = flat.itemsize == 1 and flat.tobytes() == b"\1" * len(flat)
        return Lists(np.fromiter(map(len, values), np.int64, len(values)), None if is_ones else flat)
    if kinds == {int}:
        return np.array(values, np.int64)
    if kinds == {str}:
        return values
    first = values[0][0] if kinds == {list} and values[0] else values[0]
    if type(first) not in (int, float, bool, str):
        raise NotPlainError
    return _read_checked(values)


def _read_arrow(array: pa.Array) -> Any:
    if isinstance(array, (pa.ListArray, pa.LargeListArray)) and not array.null_count:
        if (items := _integers(array.values)) is not None:
            offsets = array.offsets.to_numpy().astype(np.int64)
            return Lists(offsets[1:] - offsets[:-1], items[offsets.item(0) : offsets.item(-1)])
    elif (numbers := _integers(array)) is not None:
        return numbers.astype(np.int64)
    if isinstance(array, pa.StructArray):
        raise NotPlainError
    return _read_checked(array)


def _integers(array: pa.Array) -> Array | None:
    return array.to_numpy() if type(array) in _SIGNED and not array.null_count else None


def _read_checked(values: Any) -> Any:
    """Floats, booleans and objects, by the general reader."""
    if not isinstance(values, list) and arrow_values.is_nested_numbers(values.type):
        raise NotPlainError
    column = read_column(values)
    if column is None:
        return values
    layout = column.ragged.layout
    if column.present is not None or column.form != "python" or layout.ndim > 1 or column.is_rounded:
        raise NotPlainError
    if not layout.ndim:
        return column.ragged.values.numpy()
    if column.ragged.values.dtype not in (torch.int64, torch.float32):  # A boolean may not hold its padding value.
        raise NotPlainError
    return Lists(layout.shapes[:, 0], column.ragged.values.numpy())


def without_ones(column: Any) -> Any:
    """The attention mask of unpadded rows is all ones, so their lengths are all that there is to gather."""
    values = column.values if isinstance(column, Lists) else None
    if values is not None and values.dtype.kind == "i" and len(values) and values[0] == 1 and (values == 1).all():
        return Lists(column.lengths, None)
    return column


class _Part(NamedTuple):
    """A tensor of the batch. Lists of the same lengths are one `group`; a column of numbers has none."""

    path: tuple[str]
    source: Path | None
    fill: int
    group: int | None
    values: Any


class PlainRows:
    """Makes batches of any of these columns' rows. What does not depend on the rows is decided once, beforehand."""

    def __init__(self, columns: Columns, collator: PaddingOptions) -> None:
        tokens = columns[IDS]
        if not isinstance(tokens, Lists):
            raise NotPlainError
        self._left, self._multiple = collator.padding_side == "left", collator.multiple_of or 1
        self._max_length, self._lengths = collator.max_length, [tokens.lengths]
        self._parts: list[_Part] = []
        self._objects: list[tuple[Path, Any]] = []
        self._starts: list[Ints] = []
        pads, alias, groups = collator.pad_values(), label_alias(columns), {tokens.lengths.tobytes(): 0}
        for source, column in columns.items():
            name = LABELS if source == alias else source
            if name in TOKEN_POSITIONS:  # The general path records them, so that they can move with the tokens.
                raise NotPlainError
            if isinstance(column, Lists):
                group = groups.setdefault(column.lengths.tobytes(), len(groups))
                self._lengths[group : group + 1] = [column.lengths]
                if group and name in PER_TOKEN:
                    raise NotPlainError
                if (self._left or self._multiple > 1) and (group or collator.pads_apart_from_tokens(name)):
                    raise NotPlainError
                self._parts.append(_Part((name,), (source,), pads.get(name, 0), group, column.values))
            elif isinstance(column, np.ndarray):
                self._parts.append(_Part((name,), (source,), pads.get(name, 0), None, column))
            else:
                self._objects.append(((source,), column))
            if name == IDS and not isinstance(columns.get(MASK), (Lists, np.ndarray)):
                self._parts.append(_Part((MASK,), None, 0, 0, None))

    def batch(self, ids: Ints | None = None) -> Batch:
        """Of the rows with these indices, or else of all."""
        left, multiple, batch = self._left, self._multiple, Batch()
        masks = [self._layout_and_mask(lengths if ids is None else lengths[ids]) for lengths in self._lengths]
        for path, source, fill, group, values in self._parts:
            if group is None:
                values = values if ids is None else values[ids]
                placement = Placement(Layout(np.empty((len(values), 0), np.int64)), (), fill, None, False, 1, "python")
            else:
                layout, real = masks[group]
                values = self._padded(values, group, ids, real, fill)
                placement = Placement(layout, real.shape[1:], fill, 0, left, multiple, "python" if source else "torch")
            placement.source, placement.derived = source, source is None
            batch[path[0]], batch.known_placements[path] = torch.from_numpy(values), placement
        if self._objects:
            batch.meta = Meta((path, as_objects(own if ids is None else own.take(ids))) for path, own in self._objects)
        batch.known_num_rows = len(masks[0][1])
        return batch

    def _layout_and_mask(self, lengths: Ints) -> tuple[Layout, Bools]:
        longest = lengths.item(lengths.argmax())  # `max` takes three times as long.
        if not longest or (self._max_length is not None and longest > self._max_length):
            raise NotPlainError
        return Layout(lengths[:, None]), length_mask(lengths, round_up(longest, self._multiple), self._left)

    def _padded(self, values: Any, group: int, ids: Ints | None, real: Bools, fill: int) -> Array:
        if values is None:
            return np.where(real, np.int64(1), fill) if fill else real.astype(np.int64)
        dtype = np.float32 if values.dtype.kind == "f" else np.int64  # Integers stay narrow until here.
        if ids is None:
            return pad_flat(values, real, fill, dtype)
        self._starts = self._starts or list(map(offsets_of, self._lengths))
        return pad_spans(values, self._starts[group][ids], real, fill, dtype, self._left)
