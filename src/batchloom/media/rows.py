"""Data whose rows are converted when they are read. A model's inputs are far larger than the files they come from."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from batchloom.batching.reading import ARROW_TABLES, Rows, require_mapping
from batchloom.core.errors import BatchError
from batchloom.core.layout import Array
from batchloom.loading.sources import IndexedRows, LargeRows, Stream, tell_epoch

Row = dict[str, Any]
# With `True` it gives the row's outline, whose inputs have their shapes but no values.
Convert = Callable[[Mapping[str, Any], bool], Row]


class ConvertedRows(LargeRows):
    def __init__(self, source: IndexedRows, convert: Convert, is_outline: bool = False) -> None:
        self._source, self._convert, self._is_outline = source, convert, is_outline

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Row:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: list[int]) -> list[Row]:
        return list(_converted(self._source.take(indices), indices, self._convert, self._is_outline))

    def outlines(self) -> ConvertedRows:
        return ConvertedRows(self._source, self._convert, is_outline=True)


class ConvertedStream(IterableDataset[Row]):
    def __init__(self, source: Stream, convert: Convert) -> None:
        self._source, self._convert = source, convert

    def __iter__(self) -> Iterator[Row]:
        reader, row_id = self._source.open(), 0
        while len(rows := reader.read(1).data):
            yield from _converted(rows, [row_id], self._convert, False)
            row_id += 1

    def set_epoch(self, epoch: int) -> None:
        tell_epoch(self._source.data, epoch)


def _converted(rows: Rows, row_ids: Iterable[int], convert: Convert, is_outline: bool) -> Iterator[Row]:
    for row_id, row in zip(row_ids, rows.to_pylist() if isinstance(rows, ARROW_TABLES) else rows, strict=True):
        require_mapping(row, row=row_id)
        try:
            yield convert(row, is_outline)
        except BatchError as error:
            error.row = row_id
            raise


class Outlines:
    """The shapes that a processor gives to an input of each size, as arrays that take no memory."""

    def __init__(self) -> None:
        self._shapes: dict[Hashable, dict[str, tuple[int, ...]]] = {}

    def of(self, size: Hashable, process_blank: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        if size not in self._shapes:
            self._shapes[size] = {name: values.shape for name, values in process_blank().items()}
        return {name: np.broadcast_to(np.float32(0), shape) for name, shape in self._shapes[size].items()}


def require_field(row: Mapping[str, Any], name: str) -> Any:
    if row.get(name) is None:
        raise BatchError(f"missing or None, but the processor needs it. The row has {list(row)}. Fix the row.", name)
    return row[name]


def remaining(row: Mapping[str, Any], *used: str) -> Row:
    """The row without the fields that were converted. A file's path stays, since it names the row."""
    return {
        name: os.fspath(value) if name in used else value
        for name, value in row.items()
        if name not in used or isinstance(value, (str, os.PathLike))
    }
