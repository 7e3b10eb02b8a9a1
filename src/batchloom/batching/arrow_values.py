"""One field's Arrow array to a column, straight from its buffers."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from batchloom.batching.column import Column, numbers_column
from batchloom.batching.field import meta_advice
from batchloom.core.errors import BatchError
from batchloom.core.layout import Array, Ints, Layout

_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def unwrap(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One plain array: no chunks, no dictionary encoding, no extension type."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if isinstance(array, pa.DictionaryArray):
        return array.dictionary_decode()
    if isinstance(array, pa.ExtensionArray):
        if isinstance(array.type, pa.FixedShapeTensorType):
            return _tensor_lists(array)
        return array.storage
    return array


def _tensor_lists(array: pa.ExtensionArray) -> pa.Array:
    """A tensor column, which Arrow stores flat, as nested lists."""
    valid = array.drop_null()
    tensors = valid.to_numpy_ndarray() if len(valid) else np.zeros((0, *array.type.shape), np.float32)
    lists = pa.array(tensors.reshape(-1))
    for size in reversed(tensors.shape[1:]):
        lists = pa.FixedSizeListArray.from_arrays(lists, size)
    if array.null_count:
        present = array.is_valid().to_numpy(zero_copy_only=False)
        lists = lists.take(pa.array(np.cumsum(present) - 1, mask=~present))
    return lists


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LIST_TYPES)


def is_numeric(kind: pa.DataType) -> bool:
    """Whether the type is numbers, or lists of them at any depth. Lists that are all empty have the null type."""
    while True:
        if isinstance(kind, pa.BaseExtensionType):
            kind = kind.storage_type
        elif isinstance(kind, (*_LIST_TYPES, pa.DictionaryType)):
            kind = kind.value_type
        else:
            types = pa.types
            return bool(
                types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind) or types.is_null(kind)
            )


def is_nested_numbers(kind: pa.DataType) -> bool:
    return is_list(kind) and is_list(kind.value_type) and is_numeric(kind)


def list_lengths(array: pa.Array) -> Ints:
    if isinstance(array, (pa.ListArray, pa.LargeListArray)) and not array.null_count:
        offsets = array.offsets.to_numpy()
        lengths: Ints = np.subtract(offsets[1:], offsets[:-1], dtype=np.int64)
    else:
        lengths = array.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    return lengths


def read_array(array: pa.Array) -> Column:
    """The column of a numeric array that has no null rows."""
    num_rows, levels = len(array), []
    # Stopping where no items are left gives empty lists the depth that they have as Python rows.
    while is_list(array.type) and len(array):
        levels.append(list_lengths(array))
        array = unwrap(array.flatten())  # Unlike `.values`, `flatten` honours the offset of a slice.
        if array.null_count:
            first = int(array.is_null().to_numpy(zero_copy_only=False).argmax())
            raise BatchError(
                f"holds None inside a list, where a number is expected. {meta_advice()}",
                position=Layout.from_levels(num_rows, levels).row_of(first),
            )
    layout = Layout.from_levels(num_rows, levels)
    return numbers_column(_numbers(array, layout), layout)


def _numbers(array: pa.Array, layout: Layout) -> Array:
    if not len(array):
        return np.zeros(0, np.int64)
    values: Array = array.to_numpy(zero_copy_only=False)
    if values.dtype == np.uint64 and values.max() >= 2**63:
        raise BatchError(
            f"an integer does not fit in 64 bits. {meta_advice()}",
            position=layout.row_of(int((values >= 2**63).argmax())),
        )
    # `astype` copies, so that editing the batch cannot edit the table.
    return values.astype({"b": bool, "f": np.float64}.get(values.dtype.kind, np.int64))
