"""One field's Python values (numbers, lists, arrays, tensors) to a column."""

from __future__ import annotations

import array
import functools
import reprlib
import struct
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from batchloom.batching.column import Column, numbers_column
from batchloom.batching.field import meta_advice
from batchloom.core.errors import BatchError, ShapeError
from batchloom.core.layout import Array, Ints, Layout, offsets_of
from batchloom.core.ragged import Ragged
from batchloom.core.tree import MAX_DEPTH

_LISTS = (list, tuple, range)
_ARRAYS = (np.ndarray, torch.Tensor)
_BOOLS = (bool, np.bool_)
_INTS = (int, np.integer, *_BOOLS)
_NUMBERS = (float, np.floating, *_INTS)


def read_values(values: Sequence[Any], kinds: set[type]) -> Column | None:
    """The column of `values`, whose types are `kinds`, or `None` if they are strings or other objects."""
    items: Sequence[Any] = values
    levels: list[Ints] = []
    while items and all(issubclass(kind, _LISTS) for kind in kinds):
        if len(levels) >= MAX_DEPTH:
            raise BatchError(f"lists nested more than {MAX_DEPTH} deep. {meta_advice()}", position=_owner(levels, 0))
        levels.append(np.fromiter(map(len, items), np.int64, len(items)))
        if (flat := pack_lists(items)) is not None:
            flat = flat if flat.itemsize == 8 else flat.astype(np.int64)
            return _column(flat, Layout.from_levels(len(values), levels), chain.from_iterable(items))
        items = list(chain.from_iterable(items))
        kinds = set(map(type, items))

    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        layout = Layout.from_levels(len(values), levels)
        return _column(_pack_numbers(items, kinds, layout), layout, items)
    if kinds == {str}:
        return None
    if all(issubclass(kind, _ARRAYS) for kind in kinds) and all(map(is_numeric_array, items)):
        return _join_arrays(items, levels, len(values))
    return _read_mixed(values)


def _column(flat: Array, layout: Layout, items: Iterable[Any]) -> Column:
    """Among floats, even float64 rounds an integer of more than 53 bits."""
    column = numbers_column(flat, layout)
    if flat.dtype.kind == "f" and len(flat) and not -(2**53) < flat.min() <= flat.max() < 2**53:
        column.is_rounded = any(isinstance(item, _INTS) and int(item) != float(item) for item in items)
    return column


def _pack_numbers(items: Sequence[Any], kinds: set[type], layout: Layout) -> Array:
    if kinds and all(issubclass(kind, _BOOLS) for kind in kinds):
        return np.array(items, bool)
    if not all(issubclass(kind, _INTS) for kind in kinds):
        return np.array(items, np.float64)
    try:
        return np.array(items if kinds == {int} else list(map(int, items)), np.int64)
    except OverflowError:
        first = next(index for index, item in enumerate(items) if not -(2**63) <= int(item) < 2**63)
        raise BatchError(
            f"an integer does not fit in 64 bits. {meta_advice()}", position=layout.row_of(first)
        ) from None


def is_numeric_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def _owner(levels: Sequence[Ints], index: int) -> int:
    """The row that holds the item at `index` below these levels of lists."""
    for lengths in reversed(levels):
        index = int(np.searchsorted(offsets_of(lengths), index, side="right")) - 1
    return index


def _join_arrays(items: Sequence[Any], levels: list[Ints], num_rows: int, dtype: torch.dtype | None = None) -> Column:
    """`dtype` is what they collate to, if that is not what they are."""
    shapes = [tuple(item.shape) for item in items]
    depths = Counter(map(len, shapes))
    if len(depths) > 1:
        shapes = _same_depth(shapes, levels)
    layout = Layout(np.array(shapes, np.int64).reshape(len(items), -1))
    if levels:
        layout = Layout.from_levels(num_rows, [*levels, *layout.as_levels()])
    # An empty array is float by default, which must not turn the other rows' ids into floats.
    filled = [item for item in items if 0 not in item.shape] or items[:1]
    if all(isinstance(item, np.ndarray) for item in filled):
        flat = torch.from_numpy(np.concatenate(filled, axis=None))
    else:
        tensors = [item if isinstance(item, torch.Tensor) else torch.from_numpy(item.copy()) for item in filled]
        dtypes = {item.dtype for item in tensors}
        if len(dtypes) > 1 and (common := functools.reduce(torch.promote_types, dtypes)).is_floating_point:
            # torch would round the integers among them here, unseen.
            tensors, dtype = [item.cpu().double() for item in tensors], dtype or common
        flat = torch.cat([item if item.ndim == 1 else item.reshape(-1) for item in tensors]).detach().cpu()
    form = "python" if levels and not flat.is_floating_point() else "torch" if torch.is_tensor(filled[0]) else "numpy"
    return Column(Ragged(flat, layout), form, dtype=dtype)  # type: ignore[arg-type]


def _same_depth(shapes: list[tuple[int, ...]], levels: Sequence[Ints]) -> list[tuple[int, ...]]:
    filled = [shape for shape in shapes if shape != (0,)]
    depth = Counter(map(len, filled)).most_common(1)[0][0]
    usual = next(shape for shape in filled if len(shape) == depth)
    for index, shape in enumerate(shapes):
        if len(shape) != depth and not (shape == (0,) and depth):
            raise ShapeError(
                f"shape {shape}, but others in its batch have shapes such as {usual}, with another number of axes. "
                + meta_advice(),
                position=_owner(levels, index),
            )
    return [shape if len(shape) == depth else (0,) * depth for shape in shapes]


def _read_mixed(values: Sequence[Any]) -> Column | None:
    """The slow path, for objects, for lists beside arrays, and for finding what is wrong."""
    contents = [_contents(value, 0) for value in values]
    objects = [row for row, found in enumerate(contents) if "object" in found]
    numeric = [row for row, found in enumerate(contents) if "number" in found and "object" not in found]
    if objects and not numeric:
        return None
    if objects:
        odd, usual = (objects, numeric) if len(objects) <= len(numeric) else (numeric, objects)
        raise BatchError(
            f"holds {reprlib.repr(values[odd[0]])}, but others in its batch hold values such as "
            f"{reprlib.repr(values[usual[0]])}. {meta_advice()}",
            position=odd[0],
        )
    for row, found in enumerate(contents):
        if "none" in found:
            raise BatchError(f"holds None inside a list, where a number is expected. {meta_advice()}", position=row)

    rows = []
    for row, value in enumerate(values):
        try:
            rows.append(_as_array(value))
        except ValueError:
            # Jagged lists have no array form, so the other rows must become lists too.
            plain = [_as_lists(value) for value in values]
            if any(type(value) not in _LISTS for value in plain) or len(set().union(*map(_depths, plain))) > 1:
                raise _depth_error(plain, row) from None
            return read_values(plain, {list})
    # Python's floats count as float32, but stay exact until they are cast.
    firsts = [
        np.zeros(min(row.size, 1), np.float32) if row is not value and row.dtype.kind == "f" else row.reshape(-1)[:1]
        for row, value in zip(rows, values, strict=True)
    ]
    sample = _join_arrays(firsts, [], len(rows))
    column = _join_arrays(rows, [], len(rows), sample.dtype or sample.ragged.values.dtype)
    if not any(map(is_numeric_array, values)):
        column.form = "python"
    return column


def _contents(value: Any, depth: int) -> set[str]:
    if value is None:
        return {"none"}
    if isinstance(value, _NUMBERS) or is_numeric_array(value):
        return {"number"}
    is_list = isinstance(value, _LISTS) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim)
    if not is_list or depth >= MAX_DEPTH:
        return {"object"}
    return set().union(*(_contents(item, depth + 1) for item in value))


def _as_lists(value: Any) -> Any:
    if isinstance(value, (*_ARRAYS, np.generic)):
        value = value.tolist()
    return [_as_lists(item) for item in value] if isinstance(value, _LISTS) else value


def _as_array(value: Any) -> Any:
    if is_numeric_array(value):
        return value
    converted = np.array(_as_lists(value))
    if converted.dtype.kind not in "bif":
        raise ValueError("an integer is too large for an array")
    return converted


def _depths(value: Any, depth: int = 0) -> set[int]:
    """How deep the numbers in nested lists lie."""
    if not isinstance(value, list):
        return {depth}
    return set().union(*(_depths(item, depth + 1) for item in value))


def _depth_error(values: list[Any], fallback: int) -> BatchError:
    depths = [_depths(value) for value in values]
    usual = Counter(chain.from_iterable(depths)).most_common(1)[0][0]
    row = next((row for row, found in enumerate(depths) if found - {usual}), fallback)
    return BatchError(
        f"holds {reprlib.repr(values[row])}, but numbers are expected {usual} lists deep. {meta_advice()}", position=row
    )


@functools.lru_cache(maxsize=8192)
def _packer(length: int, code: str) -> Callable[..., bytes]:
    return struct.Struct(f"{length}{code}").pack


def pack_lists(lists: Sequence[Any]) -> Array | None:
    """Lists of plain ints or floats in one C call each, or else `None`. Integers may come back in a narrow dtype.

    Every call checks types, so 2.75 is never cut to 2.
    """
    first: Any = next(filter(None, lists), [None])[0]
    if type(first) is int:
        # The narrower the type, the quicker its converter. Each refuses what does not fit, and the next one is tried.
        packers = _INT_PACKERS[0 if first in (0, 1) else 1 if first > 0 else 2 :]
    else:
        packers = _FLOAT_PACKERS if type(first) is float else []
    for pack in packers:
        try:
            return pack(lists)
        except (TypeError, ValueError, OverflowError, RuntimeError, struct.error):
            continue
    return None


def _pack_bytes(lists: Sequence[Any]) -> Array:
    return np.frombuffer(b"".join(map(bytearray, lists)), np.uint8)


def _pack_unsigned(lists: Sequence[Any]) -> Array:
    unsigned = array.array("I")
    deque(map(unsigned.fromlist, lists), maxlen=0)
    return np.frombuffer(unsigned, np.uintc)


def _pack_wide(lists: Sequence[Any], code: str) -> Array:
    return np.frombuffer(bytearray().join([_packer(len(items), code)(*items) for items in lists]), code)


_Packers = list[Callable[[Sequence[Any]], Array]]
_INT_PACKERS: _Packers = [_pack_bytes, _pack_unsigned, functools.partial(_pack_wide, code="q")]
_FLOAT_PACKERS: _Packers = [functools.partial(_pack_wide, code="d")]
