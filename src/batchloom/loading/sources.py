"""The kinds of data that rows come from, behind two interfaces: by index, and as a stream."""

from __future__ import annotations

import copy
import dataclasses
import os
import sys
import weakref
from abc import ABC, abstractmethod
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from batchloom.batching.media import MEDIA_BLOCK_ROWS
from batchloom.batching.reading import ARROW_TABLES, Rows, arrow_reader, as_table, read_column
from batchloom.core.errors import BatchError, NotByRowsError, count
from batchloom.core.layout import offsets_of
from batchloom.core.tree import Children, Path, walk
from batchloom.loading.stream_state import StreamState

# Taking rows from one chunk is several times quicker, so smaller tables are copied into one. Larger ones stay where
# they are, which is usually a memory-mapped file.
_COMBINE_BELOW_BYTES = 256 * 2**20
_COPY_BLOCK_ROWS, _FEW_CHUNKS = 4096, 16
_UNCHANGING = frozenset({int, float, bool, str, bytes, type(None)})
# By their ids, the streams that have given rows to any loader or run.
_gave_rows: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class LargeRows(ABC):
    """A map-style dataset whose rows are costly to make, and can be measured without that."""

    @abstractmethod
    def outlines(self) -> Any:
        """The same rows with the same shapes, but without the values of their large fields."""


def _outlines_of(data: Any) -> Any:
    if type(data) is Subset and (inner := _outlines_of(data.dataset)) is not None:
        return Subset(inner, data.indices)
    return data.outlines() if isinstance(data, LargeRows) else None


class IndexedRows:
    """A list, or any map-style dataset. Its rows are `is_stored` if reading them runs none of the user's code."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self.is_stored = type(data) in (list, tuple, *ARROW_TABLES)
        # How many rows to read at a time. A dataset that decodes its rows must never have many of them in memory.
        self.block_rows = 65536 if self.is_stored else 256 if _outlines_of(data) is None else MEDIA_BLOCK_ROWS

    def for_measuring(self) -> IndexedRows:
        return self if (outlines := _outlines_of(self.data)) is None else IndexedRows(outlines)

    def __len__(self) -> int:
        return len(self.data)

    def take(self, ids: list[int]) -> Rows:
        if self.is_stored:
            return [self.data[index] for index in ids]
        if not _reads_batches(self.data):
            return [self._row(index) for index in ids]
        try:
            rows = self.data.__getitems__(ids)
        except StopIteration as error:
            raise _ended_early(self, ids[0] if len(ids) == 1 else None) from error
        # Another collator may be given stacked columns in place of rows.
        if isinstance(rows, list) and len(rows) != len(ids) and not (rows and hasattr(rows[0], "shape")):
            raise NotByRowsError(
                f"the dataset gave {count(len(rows), 'row')} for {len(ids):,} indices, from {ids[0]} on. "
                "It must give one for each: filter rows out beforehand, and not in a transform."
            )
        return rows

    def _row(self, index: int) -> Any:
        try:
            return _snapshot(self.data[index])
        except StopIteration as error:  # It would end the pass as if the data had ended.
            raise _ended_early(self, index) from error

    def span(self, start: int, stop: int) -> Rows:
        return self.data[start:stop] if type(self.data) is list else self.take(list(range(start, stop)))

    def in_blocks_for(self, collator: Any) -> IndexedRows:
        """The same rows, read few at a time if the collator takes pictures, which the dataset may decode."""
        if self.is_stored or getattr(collator, "media", None) is None:
            return self
        rows = copy.copy(self)
        rows.block_rows = MEDIA_BLOCK_ROWS
        return rows

    def spread(self, most: int) -> list[int]:
        """Indices at even steps from the first to the last."""
        return np.linspace(0, len(self) - 1, min(most, len(self))).round().astype(int).tolist()  # type: ignore[no-any-return]

    def sample(self, most: int) -> Rows:
        """Rows at even steps from the first to the last, of which there must be one."""
        return self.take(self.spread(most))


def _reads_batches(data: Any) -> bool:
    """A `Subset` offers to, but gathers the rows one by one if its dataset does not."""
    return _reads_batches(data.dataset) if type(data) is Subset else getattr(data, "__getitems__", None) is not None


def _ended_early(source: IndexedRows, row: int | None) -> BatchError:
    return BatchError(
        f"the dataset raised StopIteration, but its length is {len(source):,}. Make it give every row, or mend its "
        "__len__.",
        row=row,
    )


def _snapshot(value: Any) -> Any:
    """A copy that stays as it is when the source fills the same dict, list or array with its next row."""
    if type(value) in _UNCHANGING:
        return value
    if type(value) is dict:
        return {name: _snapshot(child) for name, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(value if value and type(value[0]) in (int, float, str) else map(_snapshot, value))
    if isinstance(value, (np.ndarray, bytearray)):
        return value.copy()
    if type(value) is torch.Tensor:
        return value.clone()
    if isinstance(value, ARROW_TABLES):  # Arrow wraps a NumPy array without copying it.
        return value.take(np.arange(len(value)))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_snapshot, value))
    if isinstance(value, (dict, UserDict)):
        copied = copy.copy(value)
        copied.update({name: _snapshot(child) for name, child in value.items()})
        return copied
    if (isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value))) and hasattr(value, "__dict__"):
        copied = copy.copy(value)
        vars(copied).update(_snapshot(vars(value)))
        return copied
    return value


class ArrowRows(IndexedRows):
    """An Arrow table."""

    @cached_property
    def _chunks(self) -> list[pa.RecordBatch]:
        table = pa.table(self.data)
        small = table.get_total_buffer_size() < _COMBINE_BELOW_BYTES
        return list((table.combine_chunks() if small else table).to_batches())

    @cached_property
    def _starts(self) -> Any:
        return offsets_of(np.array([len(chunk) for chunk in self._chunks], np.int64))

    def in_one_piece(self) -> pa.RecordBatch | None:
        return self._chunks[0] if len(self._chunks) == 1 else None

    def take(self, ids: list[int]) -> Rows:
        chunks, indices = self._chunks, np.array(ids, np.int64)
        if len(chunks) == 1:
            return chunks[0].take(indices)
        # `Table.take` would first join all the chunks, for every batch.
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        places = zip(owners.tolist(), (indices - self._starts[owners]).tolist(), strict=True)
        return pa.Table.from_batches([chunks[owner].slice(row, 1) for owner, row in places]).combine_chunks()

    def span(self, start: int, stop: int) -> Rows:
        return self.data.slice(start, stop - start)


class DatasetRows(IndexedRows):
    """A large `datasets.Dataset` in the Arrow format, which applies the index left by `shuffle` or `select`."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self.is_stored, self.block_rows = True, _COPY_BLOCK_ROWS

    def take(self, ids: list[int]) -> Rows:
        return self.data[ids].combine_chunks()

    def span(self, start: int, stop: int) -> Rows:
        return self.data[start:stop]


def tell_epoch(target: Any, epoch: int) -> None:
    """Tell a dataset or a collator the epoch, if it takes one."""
    if hasattr(target, "set_epoch"):
        target.set_epoch(epoch)


class Stream:
    """Any iterable of rows, or of Arrow tables."""

    def __init__(self, data: Iterable[Any]) -> None:
        self.data = data
        self._started = False

    def open(self) -> StreamReader:
        if self._started and isinstance(self.data, (Iterator, pa.RecordBatchReader)):
            raise _spent("the data is an iterator that has been read already")
        self._started = True
        return StreamReader(self._items())

    def _items(self) -> Iterator[Any]:
        return iter(self.data)


class UsersStream(Stream):
    """A stream as the user gave it, which may refill its rows in place, end early or be spent."""

    def __init__(self, data: Iterable[Any]) -> None:
        super().__init__(data)
        self._has_given_rows = False
        self._begun: tuple[StreamReader, Any] | None = None
        self.state = StreamState(data)

    def peek(self, size: int) -> IndexedRows:
        """The first rows. The next reader goes on with this one, since the data may not be able to start again."""
        reader = self.open()
        reader.put_back(head := reader.read(size))
        self._begun = reader, _epoch_of(self.data)
        return head

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.data, "set_epoch"):
            self.data.set_epoch(epoch)
            self._begun = None if epoch else self._begun

    def open(self) -> StreamReader:
        begun, self._begun = self._begun, None
        return begun[0] if begun is not None and begun[1] == _epoch_of(self.data) else super().open()

    def open_at(self, state: str, rows: int) -> StreamReader:
        """From a state that the data had after so many rows."""
        self._begun, self._started = None, True
        return StreamReader(self._items(state, rows))

    def rewind(self) -> None:
        self._started = False
        self.state.rewind()

    def _items(self, state: str | None = None, skipped: int = 0) -> Iterator[Any]:
        expected, items, rows = None, 0, 0
        with suppress(TypeError, NotImplementedError):
            expected = len(self.data)  # type: ignore[arg-type]
        for items, item in enumerate(map(as_table, self.state.items(state)), 1):
            if items == 1:
                self._has_given_rows = True
                with suppress(TypeError):
                    _gave_rows[id(self.data)] = self.data
            rows += len(item) if isinstance(item, ARROW_TABLES) else 1
            yield _snapshot(item)
        if not items and (self._has_given_rows or id(self.data) in _gave_rows):
            raise _spent("the data gave rows before and gives none now, as an iterator that has been read already does")
        if expected not in (None, items, rows + skipped) and not (skipped and items != rows):  # It may count tables.
            raise BatchError(
                f"the data says that it has {count(expected or 0, 'row')}, but it gave {rows + skipped:,}. "
                "Make it give every row, or mend or remove its __len__."
            )


def _epoch_of(data: Any) -> Any:
    return getattr(data, "epoch", None)


def _spent(problem: str) -> BatchError:
    return BatchError(
        f"{problem}, so its rows are gone. To read it again, pass an object whose __iter__ starts from the first row."
    )


class StreamReader:
    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._rest: list[pa.Table] = []
        self._put_back = 0

    @property
    def ahead(self) -> int:
        """How many rows the stream has given that have not been read."""
        return self._put_back + sum(map(len, self._rest))

    def read(self, size: int) -> IndexedRows:
        """The next `size` rows; fewer only at the end."""
        rows: list[Any] = []
        tables, self._rest = self._rest, []
        held = sum(map(len, tables))
        while held < size and (item := next(self._items, _END)) is not _END:
            if isinstance(item, ARROW_TABLES):
                tables.append(pa.table(item))
                held += len(item)
            else:
                rows.append(item)
                held += 1
            if self._put_back:
                self._put_back -= len(tables[-1]) if tables else 1
        if rows and tables:
            raise BatchError("the stream yields both rows and Arrow tables. Yield one kind only.")
        if not tables:
            return IndexedRows(rows)
        table = pa.concat_tables(tables, promote_options="permissive")
        self._rest = [table.slice(size)] if held > size else []
        return ArrowRows(table.slice(0, size))

    def put_back(self, held: IndexedRows) -> None:
        self._put_back = self.ahead + len(held)
        self._items, self._rest = chain(as_items(held.data), self._rest, self._items), []


def as_items(rows: Rows) -> Iterable[Any]:
    """What a stream yields for these rows: each of a list's, or a whole table."""
    return [rows] if isinstance(rows, ARROW_TABLES) else rows


_END = object()
Source = IndexedRows | Stream


def open_source(data: Any) -> Source:
    """The source for anything that `loader` and `evaluate` take as data."""
    _refuse_non_rows(data)
    if isinstance(data, ARROW_TABLES):
        return ArrowRows(data)
    if is_instance(data, "datasets", "Dataset"):
        return _open_dataset(data)
    if is_instance(data, "pandas", "DataFrame"):
        return _open_frame(data)
    if hasattr(data, "__arrow_c_stream__") and not isinstance(data, pa.RecordBatchReader):
        return ArrowRows(as_table(data)) if hasattr(data, "__len__") else UsersStream(_ArrowStream(data))
    is_stream = isinstance(data, IterableDataset) or is_instance(data, "datasets", "IterableDataset")
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not is_stream:
        return IndexedRows(data)
    if isinstance(data, Iterable):
        return UsersStream(data)
    raise BatchError(f"data must be a list, a dataset, an Arrow table or an iterable, but got a {type(data).__name__}.")


def is_instance(data: Any, module: str, name: str) -> bool:
    """`isinstance` for an optional package: if it was never imported, nothing is an instance of its classes."""
    return module in sys.modules and isinstance(data, getattr(sys.modules[module], name))


def _refuse_non_rows(data: Any) -> None:
    if isinstance(data, (str, bytes, os.PathLike)):
        raise BatchError(f"data must be rows, but got the path or text {data!r}. Load it first.")
    if isinstance(data, DataLoader):
        raise BatchError(
            "data must be rows, but got a DataLoader, which yields batches. Pass the data it was made from."
        )
    if isinstance(data, Mapping):
        raise BatchError(
            f"data must be rows, but got a mapping with the keys {list(data)[:8]}. "
            "If these are splits, pass one of them; if they are columns, pass pyarrow.table(dict(data))."
        )


class _ArrowStream:
    """Another library's stream of tables, which is asked for anew on each pass."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        yield from arrow_reader(self._data)


def _open_frame(frame: Any) -> IndexedRows:
    """As an Arrow table, unless some cells are objects that Arrow has no type for, such as pictures."""
    if not frame.columns.is_unique:
        raise BatchError(f"field names must be distinct strings, but they are {list(frame.columns)}. Rename them.")
    try:
        return ArrowRows(pa.table({str(name): _arrow_column(cells) for name, cells in frame.items()}))
    except (pa.ArrowException, BatchError, TypeError, OverflowError):
        columns = {str(name): _cells(cells) for name, cells in frame.items()}
        return IndexedRows([dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)])


def _cells(series: Any) -> list[Any]:
    return [None if is_missing else cell for cell, is_missing in zip(series.tolist(), series.isna(), strict=True)]


def _arrow_column(series: Any) -> pa.Array:
    """Arrow itself converts no tensor, and no array with several axes. They become nested lists."""
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, TypeError):
        if (column := read_column(_cells(series), exact=True)) is None:
            raise
    array = pa.array(column.ragged.values.numpy())
    for lengths in reversed(column.ragged.layout.as_levels()):
        array = pa.LargeListArray.from_arrays(offsets_of(lengths), array)
    present = column.present
    return array if present is None else array.take(pa.array(np.cumsum(present) - 1, mask=~present))


def _open_dataset(dataset: Any) -> IndexedRows:
    layout = dataset.format
    if layout["type"] in ("custom", "pandas", "polars") or layout["format_kwargs"] or _needs_decoding(dataset.features):
        return IndexedRows(dataset if layout["type"] not in ("pandas", "polars") else dataset.with_format(None))
    if not layout["output_all_columns"] and layout["columns"] != dataset.column_names:
        dataset = dataset.select_columns(layout["columns"])
    arrow = dataset.with_format("arrow")
    share = len(dataset) / max(len(dataset.data), 1)
    if dataset.data.table.get_total_buffer_size() * share >= _COMBINE_BELOW_BYTES:
        return DatasetRows(arrow)
    blocks = range(0, max(len(dataset), 1), _COPY_BLOCK_ROWS)
    return ArrowRows(pa.concat_tables(_in_few_chunks(arrow[start : start + _COPY_BLOCK_ROWS]) for start in blocks))


def _in_few_chunks(table: pa.Table) -> pa.Table:
    """After `shuffle` or `select`, each row is a chunk of its own, which takes more memory than its values."""
    return table.combine_chunks() if table.num_columns and table.column(0).num_chunks > _FEW_CHUNKS else table


def _needs_decoding(features: Any) -> bool:
    """Whether any feature, such as an image or audio, is stored in another form than rows show it in."""
    return any(hasattr(feature, "decode_example") for feature in features_in(features))


def features_in(features: Any) -> list[Any]:
    """The innermost features of a `datasets` data set."""

    def split(_: Path, feature: Any) -> Children:
        if isinstance(feature, Mapping):
            return feature.items()
        if isinstance(feature, list):
            return enumerate(feature)
        return [("item", feature.feature)] if hasattr(feature, "feature") else None

    return [feature for _, feature in walk(features, split)]
