"""Many rows of one column at once, in any order, wherever they lie among the chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch

from batchloom.core.layout import Ints, Layout, offsets_of
from batchloom.core.memory import rough_bytes
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path
from batchloom.results.chunk import Cells, Chunk, Contents, StoredCells, take_cells

# Chunks in memory that are smaller than this are first joined into one. Or each block of rows would visit them all.
_SMALL_BYTES = 2**16
_BLOCK_ROWS, _BLOCK_BYTES = 2**16, 8 * 2**20


def tensor_kind(cells: Any) -> tuple[torch.dtype, int] | None:
    return (cells.values.dtype, cells.layout.ndim) if isinstance(cells, Ragged) else None


def join_cells(parts: Sequence[Any]) -> Ragged | list[Any]:
    """End to end: a `Ragged` if they are all tensors of one dtype and depth."""
    if len(parts) == 1:
        return parts[0]  # type: ignore[no-any-return]
    kinds = set(map(tensor_kind, parts))
    if len(kinds) != 1 or None in kinds:
        return list(chain.from_iterable(map(as_list, parts)))
    layouts = [part.layout for part in parts]
    layout = Layout(np.concatenate([own.shapes for own in layouts]))
    if any(own.levels is not None for own in layouts):
        layout.levels = tuple(map(np.concatenate, zip(*(own.as_levels() for own in layouts), strict=True)))
    return Ragged(torch.cat([part.values for part in parts]), layout)


def as_list(cells: Cells) -> list[Any]:
    return cells if isinstance(cells, list) else [cells[row] for row in range(len(cells))]


def places_by_value(numbers: Ints) -> list[Ints]:
    """For each distinct number in ascending order, the places that have it."""
    narrowest = np.min_scalar_type(-1 - int(np.abs(numbers).max(initial=0)))  # NumPy sorts short types in linear time.
    order = numbers.astype(narrowest).argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else []


class ColumnReader:
    """A row that lacks the column has `None`. `parts` are the chunks' columns, with the small ones joined."""

    def __init__(self, contents: Contents, path: Path) -> None:
        self._contents, self.parts = contents, list[Any]()
        self._part_of, self._start_of = np.full(len(contents.chunks), -1), np.zeros(len(contents.chunks), np.int64)
        groups: dict[Any, list[int]] = {}
        for number, chunk in enumerate(contents.chunks):
            if isinstance(chunk, Chunk) and (cells := chunk.columns.get(path)) is not None:
                is_small = isinstance(cells, list) or (isinstance(cells, Ragged) and cells.nbytes < _SMALL_BYTES)
                groups.setdefault(tensor_kind(cells) if is_small else number, []).append(number)
            elif path in chunk.columns:
                groups[number] = [number]
        for numbers in groups.values():
            own = [contents.chunks[number] for number in numbers]
            self._part_of[numbers] = len(self.parts)
            self._start_of[numbers] = offsets_of(np.array([len(chunk.row_ids) for chunk in own]))[:-1]
            # A shard is looked up when it is read, since only so many may be open.
            self.parts.append(
                join_cells([chunk.columns[path] for chunk in own]) if isinstance(own[0], Chunk) else own[0]
            )
        self._path = path

    def cells(self, part: int) -> Cells:
        found = self.parts[part]
        return found if isinstance(found, (Ragged, list, StoredCells)) else found.columns[self._path]

    def _places(self, rows: Ints) -> tuple[Ints, Ints]:
        chunks = self._contents.chunk_of[rows]
        return self._part_of[chunks], self._start_of[chunks] + self._contents.position_of[rows]

    def take(self, rows: Ints) -> Ragged | list[Any]:
        if not self.parts or not len(rows):
            return [None] * len(rows)
        parts, positions = self._places(rows)
        groups = places_by_value(parts)
        taken = [
            [None] * len(own) if parts[own[0]] < 0 else take_cells(self.cells(parts[own[0]]), positions[own])
            for own in groups
        ]
        if len(taken) == 1:
            return taken[0]
        back = np.empty(len(rows), np.int64)
        back[np.concatenate(groups)] = np.arange(len(rows))
        return take_cells(join_cells(taken), back)

    def row_bytes(self) -> Ints:
        """Roughly how much each row takes."""
        if not self.parts:
            return np.zeros(self._contents.num_rows, np.int64)
        sizes = [_row_bytes(self.cells(part)) for part in range(len(self.parts))]
        parts, positions = self._places(np.arange(self._contents.num_rows))
        starts = offsets_of(np.array(list(map(len, sizes))))
        found: Ints = np.concatenate([*sizes, [0]])[np.where(parts < 0, -1, starts[parts] + positions)]
        return found

    def __iter__(self) -> Iterator[Any]:
        """Every row in order, with Python numbers and lists in place of tensors."""
        return chain.from_iterable(map(self.plain, blocks_of(self._contents.num_rows, [self])))

    def plain(self, rows: Ints) -> list[Any]:
        cells = self.take(rows)
        if isinstance(cells, Ragged):
            return cells.tolist()
        return [value.tolist() if hasattr(value, "tolist") else value for value in cells]


class TakenCells(StoredCells):
    """Some rows of a column, which is read only if they are asked for."""

    def __init__(self, reader: Callable[[], ColumnReader], rows: Ints) -> None:
        self._reader, self._rows = reader, rows

    @cached_property
    def _cells(self) -> Ragged | list[Any]:
        return self._reader().take(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Any:
        return self._cells[row]

    def load(self, start: int = 0, stop: int | None = None) -> Ragged | list[Any]:
        return self.take(np.arange(len(self))[start:stop])

    def take(self, positions: Ints) -> Ragged | list[Any]:
        return take_cells(self._cells, positions)

    def row_bytes(self) -> Ints:
        return _row_bytes(self._cells)


def blocks_of(num_rows: int, readers: Iterable[ColumnReader]) -> Iterator[Ints]:
    """All the rows in order, as many at a time as are small together."""
    ends, start = offsets_of(sum((reader.row_bytes() for reader in readers), np.zeros(num_rows, np.int64))), 0
    while start < num_rows:
        stop = min(int(np.searchsorted(ends, ends[start] + _BLOCK_BYTES)), start + _BLOCK_ROWS, num_rows)
        yield np.arange(start, stop)
        start = stop


def _row_bytes(cells: Cells) -> Ints:
    if isinstance(cells, Ragged):
        return np.diff(cells.offsets) * cells.values.element_size()
    if isinstance(cells, StoredCells):
        return cells.row_bytes()
    sizes = (
        getattr(value, "nbytes", 0) or (len(value) if isinstance(value, (str, bytes)) else rough_bytes(value))
        for value in cells
    )
    return np.fromiter(sizes, np.int64, len(cells))
