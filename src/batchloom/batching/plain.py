"""The short way to the commonest batch: token ids, beside other flat lists, numbers and text, with nothing missing.

It refuses nothing. Whatever needs an error, a cut or a `Field` is left to the general way, whose batch this one equals.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from batchloom.batching import arrow_values
from batchloom.batching.batch import Batch, Meta
from batchloom.batching.field import Field, field_for
from batchloom.batching.names import DECODER, IDS, LABELS, MASK, PER_TOKEN, label_alias
from batchloom.batching.number_lists import pack_lists
from batchloom.batching.placement import Placement, round_up
from batchloom.batching.reading import Rows, as_objects, read_column, top_level
from batchloom.core.errors import BatchError
from batchloom.core.layout import Array, Bools, Ints, Layout, length_mask
from batchloom.core.ragged import pad_flat, pad_spans

if TYPE_CHECKING:
    from batchloom.batching.collator import Collator


_SIGNED = {pa.Int8Array, pa.Int16Array, pa.Int32Array, pa.Int64Array}


class NotPlainError(Exception):
    """These rows, or this collator, need the general way."""


class Lists(NamedTuple):
    """A column of flat lists. They lie end to end in `values`, or else begin at `starts`. No values means all ones."""

    lengths: Ints
    values: Array | None
    starts: Ints | None = None

    def padded(self, real: Bools, fill: int, left: bool) -> Array:
        if self.values is None:
            return np.where(real, np.int64(1), fill) if fill else real.astype(np.int64)
        dtype = np.float32 if self.values.dtype.kind == "f" else np.int64  # Integers stay narrow until here.
        if self.starts is None:
            return pad_flat(self.values, real, fill, dtype)
        return pad_spans(self.values, self.starts, self.lengths, real, fill, dtype, left)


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
    if column.present is not None or column.form != "python" or layout.ndim > 1:
        raise NotPlainError
    if not layout.ndim:
        return column.ragged.values.numpy()
    if column.ragged.values.dtype not in (torch.int64, torch.float32):  # A boolean may not hold its padding value.
        raise NotPlainError
    return Lists(layout.shapes[:, 0], column.ragged.values.numpy())


def assemble_plain(columns: Columns, collator: Collator) -> Batch:
    tokens = columns[IDS]
    if not isinstance(tokens, Lists):
        raise NotPlainError
    left, multiple, pads = collator.padding_side == "left", collator.multiple_of or 1, collator.pad_values()
    batch, objects, alias, num_rows = Batch(), [], label_alias(columns), len(tokens.lengths)
    token_lengths = tokens.lengths.tobytes()
    frames: dict[bytes, tuple[Layout, Bools]] = {}
    for source, column in columns.items():
        name = LABELS if source == alias else source
        fill = pads.get(name, 0)
        if isinstance(column, Lists):
            lengths = column.lengths.tobytes()
            if lengths != token_lengths and name in PER_TOKEN:
                raise NotPlainError
            if (left or multiple > 1) and (lengths != token_lengths or _goes_its_own_way(name, collator)):
                raise NotPlainError
            if lengths not in frames:  # Token fields come in threes and fours, with the same lengths.
                frames[lengths] = _frame(column.lengths, left, multiple, collator.max_length)
            layout, real = frames[lengths]
            values = column.padded(real, fill, left)
            placement = Placement(layout, real.shape[1:], fill, 0, left, multiple, "python", None, (source,))
        elif isinstance(column, np.ndarray):
            values = column
            placement = Placement(Layout(np.empty((num_rows, 0), np.int64)), (), fill, form="python", source=(source,))
        else:
            objects.append(((source,), as_objects(column)))
            continue
        batch[name], batch.known_placements[name,] = torch.from_numpy(values), placement
        if name == IDS and not isinstance(columns.get(MASK), (Lists, np.ndarray)):
            batch[MASK] = torch.from_numpy(real.astype(np.int64))
            batch.known_placements[MASK,] = Placement(layout, real.shape[1:], 0, 0, left, multiple, derived=True)
    if objects:
        batch.meta = Meta(objects)
    batch.known_num_rows = num_rows
    return batch


def _goes_its_own_way(name: str, collator: Collator) -> bool:
    """Whether a field that is as long as the tokens may still pad on another side, or to another width."""
    is_target = name in DECODER or (name == LABELS and getattr(collator.objective, "has_decoder", False))
    return is_target or (name,) in collator.not_per_token


def _frame(lengths: Ints, left: bool, multiple: int, max_length: int | None) -> tuple[Layout, Bools]:
    longest = lengths.item(lengths.argmax())  # `max` takes three times as long.
    if not longest or (max_length is not None and longest > max_length):
        raise NotPlainError
    return Layout(lengths[:, None]), length_mask(lengths, round_up(longest, multiple), left)
