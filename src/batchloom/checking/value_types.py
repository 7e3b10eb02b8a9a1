"""The type and the shape of each row's value, whether or not the rows could be collated together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchloom.batching import arrow_values
from batchloom.batching.field import Field, field_for
from batchloom.batching.python_values import is_numeric_array
from batchloom.batching.reading import Rows, raw_columns, read_column
from batchloom.batching.shapes import inside_empty_lists
from batchloom.core.bisection import attempt_on, bisect
from batchloom.core.codec import dtype_name
from batchloom.core.errors import BatchError
from batchloom.core.layout import Ints, Layout
from batchloom.core.tree import MAX_DEPTH, Path, nest

BROKEN = "broken"
_SCALARS = frozenset({int, float, str, bool})
# In place of a size: any will do, or the axis lies inside an empty list and may not exist.
_FREE, _BEYOND = -1, -2


@dataclass(frozen=True, eq=False)
class AlikeValues:
    """The rows at `places` hold this `type`: a dtype if there is a `layout`, and otherwise a kind of object.

    `is_array` tells arrays and tensors from lists. The collator itself will say what is wrong with a `BROKEN` value.
    """

    places: Ints
    type: str
    layout: Layout | None = None
    is_array: bool = False


def parts_by_field(rows: Rows, fields: Mapping[str, Field]) -> dict[Path, list[AlikeValues]]:
    """For each field, the parts that hold the rows that have it."""
    return {
        path: list(
            _python_parts(values, field_for(fields, path).is_whole)
            if isinstance(values, list)
            else _arrow_parts(values)
        )
        for path, values in _columns(rows, fields)
    }


def _columns(rows: Rows, fields: Mapping[str, Field]) -> Iterator[tuple[Path, Any]]:
    """Like `raw_columns`, but one row's string does not hide the fields inside the other rows' mappings."""
    for path, values in raw_columns(rows, fields):
        may_nest = isinstance(values, list) and any(issubclass(kind, Mapping) for kind in set(map(type, values)))
        nested = [isinstance(value, Mapping) and bool(value) for value in values] if may_nest else []
        if any(nested) and not field_for(fields, path).is_whole:
            pairs = list(zip(values, nested, strict=True))
            yield from _columns([nest([(path, value)]) if inside else {} for value, inside in pairs], fields)
            values = [None if inside else value for value, inside in pairs]
        yield path, values


def _arrow_parts(array: pa.Array) -> Iterator[AlikeValues]:
    places, kind, levels = np.arange(len(array)), array.type, []
    if array.null_count:
        places, array = places[array.is_valid().to_numpy(zero_copy_only=False)], array.drop_null()
    if not len(places):
        return
    if not arrow_values.is_numeric(kind):
        yield AlikeValues(places, _arrow_name(kind))
        return
    while arrow_values.is_list(array.type):
        levels.append(arrow_values.list_lengths(array))
        array = arrow_values.unwrap(array.flatten())
    name = "float32" if pa.types.is_floating(array.type) else "bool" if pa.types.is_boolean(array.type) else "int64"
    yield AlikeValues(places, name, Layout.from_levels(len(places), levels))


def _arrow_name(kind: pa.DataType) -> str:
    """The name that the values have as Python objects."""
    if arrow_values.is_list(kind):
        return f"list of {_arrow_name(kind.value_type)}"
    if pa.types.is_struct(kind):
        return "dict"
    return "str" if "string" in str(kind) else "bytes" if "binary" in str(kind) else str(kind)


def _python_parts(values: list[Any], is_meta: bool) -> Iterator[AlikeValues]:
    alike: dict[tuple[int, Any], list[int]] = {}
    for place, value in enumerate(values):
        if value is not None:
            alike.setdefault(_first_item(value), []).append(place)
    for (depth, leaf), found in alike.items():
        places = np.array(found)
        if isinstance(leaf, tuple) and not depth:  # Arrays are measured without a copy.
            shapes = np.array([values[place].shape for place in found], np.int64).reshape(len(found), leaf[1])
            yield AlikeValues(places, leaf[0], Layout(shapes), is_array=True)
        elif is_meta:
            yield AlikeValues(places, _name(depth, leaf))
        else:
            yield from _read(values, places, depth, leaf)


def _first_item(value: Any) -> tuple[int, Any]:
    """How many lists deep the first item lies, and its type; or for an array of numbers its dtype and axes."""
    depth = 0
    while isinstance(value, (list, tuple, range)) and depth <= MAX_DEPTH:
        if not value:
            return depth + 1, None
        value, depth = value[0], depth + 1
    if type(value) not in _SCALARS and is_numeric_array(value):  # The first test is many times quicker.
        return depth, (str(value.dtype).removeprefix("torch."), value.ndim)
    return depth, type(value)


def _name(depth: int, leaf: Any) -> str:
    return " of ".join(["list"] * depth + ([] if leaf is None else [getattr(leaf, "__name__", "array")]))


class _MixedError(Exception):
    """Some of the values have another type than their first items suggest, so they must be read in smaller parts."""


def _read(values: list[Any], places: Ints, depth: int, leaf: Any) -> Iterator[AlikeValues]:
    """The values at these places, whose first items are alike. They are halved until each part has one type."""
    is_number = isinstance(leaf, type) and issubclass(leaf, (int, float, np.number, np.bool_))
    is_plain_object = isinstance(leaf, type) and not is_number and leaf not in (type(None), np.ndarray)
    expected = leaf[0] if isinstance(leaf, tuple) else _number_name(leaf) if is_number else None

    def read(some: Ints) -> AlikeValues:
        try:
            column = read_column([values[place] for place in some.tolist()], exact=True)
        except BatchError:  # The row that it names may only be unlike its neighbours, and sound by itself.
            raise _MixedError from None
        if column is None:
            if len(some) == 1 or is_plain_object:
                return AlikeValues(some, "list of mixed values" if is_number else _name(depth, leaf))
        else:
            name = dtype_name(column.dtype or column.ragged.values.dtype)
            if len(some) == 1 or name == expected or not column.ragged.values.numel():
                return AlikeValues(some, name, column.ragged.layout, column.form != "python")
        raise _MixedError

    for some, part, error in bisect(read, attempt_on(read, places)):
        yield part if error is None else AlikeValues(some, BROKEN)


def _number_name(kind: type) -> str:
    return "bool" if kind in (bool, np.bool_) else "int64" if issubclass(kind, (int, np.integer)) else "float32"


class ValueType(NamedTuple):
    """All about a value that decides which others it can be collated with.

    `sizes` is `None` for an object. In it, `None` is an axis that may vary, or one inside an empty list. An empty
    value, such as `[]`, may stand for one with more axes.
    """

    type: str
    sizes: tuple[int | None, ...] | None = None
    is_array: bool = False
    is_empty: bool = False
    is_jagged: bool = False

    @property
    def ndim(self) -> int:
        return len(self.sizes or ())

    @property
    def is_tokens(self) -> bool:
        """Lists of integers are padded on every axis."""
        return not self.is_array and self.type in ("int64", "bool")

    def shape(self) -> str:
        sizes = ", ".join("n" if size is None else str(size) for size in self.sizes or ())
        return f"({sizes},)" if self.ndim == 1 else f"({sizes})"

    def __str__(self) -> str:
        return f"{self.type} of shape {self.shape()}" if self.sizes else self.type


def types_in(part: AlikeValues, field: Field) -> tuple[list[ValueType], Ints]:
    """The distinct types in a part, and for each of its rows the index of its own."""
    if part.layout is None:
        return [ValueType(part.type)], np.zeros(len(part.places), np.int64)
    shapes, ndim = part.layout.shapes, part.layout.ndim
    sizes = shapes.copy()
    if field.shape is None and field.join != "list":
        free = (0,) if field.varying is None else field.varying
        sizes[:, [axis for axis in free if -ndim <= axis < ndim]] = _FREE
    else:  # The collator holds each row to the declared shape, whatever the others have.
        sizes[:] = _FREE
    sizes[inside_empty_lists(shapes)] = _FREE if part.is_array else _BEYOND
    boxes = shapes.prod(axis=1)
    empty = (boxes == 0) & (ndim == 1 or not part.is_array or field.join == "concat")
    if field.join == "concat":
        sizes[empty] = _BEYOND
    traits = np.column_stack([empty, np.diff(part.layout.offsets()) != boxes, sizes])
    if (traits == traits[0]).all():
        distinct, which = traits[:1], np.zeros(len(traits), np.int64)
    else:
        distinct, which = np.unique(traits, axis=0, return_inverse=True)
    types = [
        ValueType(
            part.type, tuple(None if n == _FREE else n for n in own if n != _BEYOND), part.is_array, *map(bool, flags)
        )
        for flags, own in ((row[:2], row[2:]) for row in distinct.tolist())
    ]
    return types, which.reshape(-1)
