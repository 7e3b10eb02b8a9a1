"""The type and the shape of each row's value, whether or not the rows could be collated together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from batchloom.batching import arrow_values
from batchloom.batching.field import Field, field_for
from batchloom.batching.reading import Rows, raw_columns, read_column
from batchloom.core.errors import BatchError
from batchloom.core.layout import Ints, Layout
from batchloom.core.tree import MAX_DEPTH, Path, nest

BROKEN = "broken"


@dataclass(frozen=True, eq=False)
class Part:
    """The rows at `places` hold this `type`: a dtype if there is a `layout`, and otherwise a kind of object.

    `is_array` tells arrays and tensors from lists. The collator itself will say what is wrong with a `BROKEN` value.
    """

    places: Ints
    type: str
    layout: Layout | None = None
    is_array: bool = False


def survey(rows: Rows, fields: Mapping[str, Field]) -> dict[Path, list[Part]]:
    """For each field, the parts that hold the rows that have it."""
    return {
        path: list(_python_parts(values, field_for(fields, path).meta) if isinstance(values, list) else _arrow(values))
        for path, values in _columns(rows, fields)
    }


def _columns(rows: Rows, fields: Mapping[str, Field]) -> Iterator[tuple[Path, Any]]:
    """Like `raw_columns`, but one row's string does not hide the fields inside the other rows' mappings."""
    for path, values in raw_columns(rows, fields):
        may_nest = isinstance(values, list) and any(issubclass(kind, Mapping) for kind in set(map(type, values)))
        nested = [isinstance(value, Mapping) and bool(value) for value in values] if may_nest else []
        if any(nested) and not field_for(fields, path).meta:
            pairs = list(zip(values, nested, strict=True))
            yield from _columns([nest([(path, value)]) if inside else {} for value, inside in pairs], fields)
            values = [None if inside else value for value, inside in pairs]
        yield path, values


def _arrow(array: pa.Array) -> Iterator[Part]:
    places, kind, levels = np.arange(len(array)), array.type, []
    if array.null_count:
        places, array = places[array.is_valid().to_numpy(zero_copy_only=False)], array.drop_null()
    if not len(places):
        return
    if not arrow_values.is_numeric(kind):
        yield Part(places, _arrow_name(kind))
        return
    while arrow_values.is_list(array.type):
        levels.append(arrow_values.list_lengths(array))
        array = arrow_values.unwrap(array.flatten())
    name = "float32" if pa.types.is_floating(array.type) else "bool" if pa.types.is_boolean(array.type) else "int64"
    yield Part(places, name, Layout.from_levels(len(places), levels))


def _arrow_name(kind: pa.DataType) -> str:
    """The name that the values have as Python objects."""
    if arrow_values.is_list(kind):
        return f"list of {_arrow_name(kind.value_type)}"
    if pa.types.is_struct(kind):
        return "dict"
    return "str" if "string" in str(kind) else "bytes" if "binary" in str(kind) else str(kind)


def _python_parts(values: list[Any], is_meta: bool) -> Iterator[Part]:
    alike: dict[tuple[int, Any], list[int]] = {}
    for place, value in enumerate(values):
        if value is not None:
            alike.setdefault(_look(value), []).append(place)
    for (depth, leaf), found in alike.items():
        places, own = np.array(found), [values[place] for place in found]
        if isinstance(leaf, tuple) and not depth:  # Arrays are measured without a copy.
            shapes = np.array([value.shape for value in own], np.int64).reshape(len(own), leaf[1])
            yield Part(places, leaf[0], Layout(shapes), is_array=True)
        elif is_meta:
            yield Part(places, _name(depth, leaf))
        else:
            yield from _read(own, places, depth, leaf)


def _look(value: Any) -> tuple[int, Any]:
    """How many lists deep the first item lies, and its type; or for an array of numbers its dtype and axes."""
    depth = 0
    while isinstance(value, (list, tuple, range)) and depth <= MAX_DEPTH:
        if not value:
            return depth + 1, None
        value, depth = value[0], depth + 1
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
        return depth, (str(value.dtype).removeprefix("torch."), value.ndim)
    return depth, type(value)


def _name(depth: int, leaf: Any) -> str:
    return " of ".join(["list"] * depth + ([] if leaf is None else [getattr(leaf, "__name__", "array")]))


def _read(values: list[Any], places: Ints, depth: int, leaf: Any) -> Iterator[Part]:
    """Values whose first items are alike. They are halved until no row's type can be hiding behind the others'."""
    is_number = isinstance(leaf, type) and issubclass(leaf, (int, float, np.number, np.bool_))
    try:
        column = read_column(values, exact=True)
    except (BatchError, TypeError, ValueError, OverflowError, RuntimeError):
        if len(values) == 1:
            yield Part(places, BROKEN)
            return
    else:
        is_plain_object = isinstance(leaf, type) and not is_number and leaf not in (type(None), np.ndarray)
        if column is None and (len(values) == 1 or is_plain_object):
            yield Part(places, "list of mixed values" if is_number else _name(depth, leaf))
            return
        if column is not None:
            name = str(column.dtype or column.ragged.values.dtype).removeprefix("torch.")
            expected = leaf[0] if isinstance(leaf, tuple) else _number_name(leaf) if is_number else None
            if len(values) == 1 or name == expected or not column.ragged.values.numel():
                yield Part(places, name, column.ragged.layout, column.form != "python")
                return
    middle = len(values) // 2
    yield from _read(values[:middle], places[:middle], depth, leaf)
    yield from _read(values[middle:], places[middle:], depth, leaf)


def _number_name(kind: type) -> str:
    return "bool" if kind in (bool, np.bool_) else "int64" if issubclass(kind, (int, np.integer)) else "float32"
