"""Every row's results, in input order."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
import torch

from batchloom.batching.reading import read_column
from batchloom.core.errors import BatchError
from batchloom.core.ragged import Ragged, fill_value
from batchloom.core.tree import Path, is_under, name_of, nest
from batchloom.results.chunk import Cells, Chunk


class Results(Sequence[dict[str, Any]]):
    """What `evaluate` returns: a sequence with one dict of unpadded values for each input row.

        results.metrics["loss"]
        results[17]["hidden_states"][-1]
        results.padded("logits")

    Attributes:
        metrics: The loss and each metric, by name.
        stats: How the run went: `seconds`, `batches`, `padding` (its share of all positions) and `truncated_rows`.
    """

    def __init__(self, chunks: Sequence[Chunk], num_rows: int) -> None:
        self.metrics: dict[str, Any] = {}
        self.stats: dict[str, Any] = {}
        self._chunks = chunks
        self._num_rows = num_rows
        self._paths = list(dict.fromkeys(path for chunk in chunks for path in chunk.columns))
        self._chunk_of = np.full(num_rows if chunks else 0, -1, np.int32)
        self._position_of = np.zeros(len(self._chunk_of), np.int32)
        for number, chunk in enumerate(chunks):
            self._chunk_of[chunk.row_ids] = number
            self._position_of[chunk.row_ids] = np.arange(len(chunk.row_ids))
        if chunks and ((self._chunk_of < 0).any() or sum(len(chunk.row_ids) for chunk in chunks) != num_rows):
            raise BatchError(f"the results do not hold each of the {num_rows} rows exactly once.")

    @property
    def names(self) -> list[str]:
        """The names of what was kept."""
        return list(dict.fromkeys(str(path[0]) for path in self._paths))

    def __len__(self) -> int:
        return self._num_rows

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, str):
            raise BatchError(
                f"results are indexed by row. Write results.column({index!r}) or results.metrics[{index!r}]."
            )
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no row {index} in results of {len(self)} rows")
        return self._chunks[self._chunk_of[index]].row(self._position_of[index]) if self._chunks else {}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"Results(rows={len(self)}, names={self.names}, metrics={self.metrics})"

    def column(self, name: str) -> Sequence[Any]:
        """One entry a row. The name may be dotted, as in `"hidden_states.0"`."""
        paths = self._find(name)
        return [self._cell(name, paths, row) for row in range(len(self))]

    def padded(self, name: str, fill: float = 0) -> Any:
        """One tensor whose first axis is rows, padded on the right. A nested name gives a tree of such tensors."""
        paths = self._find(name)
        return _below(name, [(path, self._padded(path, fill)) for path in paths]) if paths else torch.zeros(0)

    def _find(self, name: str) -> list[Path]:
        paths = [path for path in self._paths if is_under(path, name)]
        if not paths and len(self):
            raise BatchError(f"was not kept; the results hold {self.names}. Add it to keep=.", field=name)
        return paths

    def _cell(self, name: str, paths: list[Path], row: int) -> Any:
        columns, position = self._chunks[self._chunk_of[row]].columns, self._position_of[row]
        leaves = [(path, columns[path][position]) for path in paths if path in columns]
        return _below(name, leaves) if leaves else None

    def _padded(self, path: Path, fill: float) -> torch.Tensor:
        parts = [part for chunk in self._chunks if (part := _numeric(path, chunk)) is not None]
        filled = [(ids, ragged) for ids, ragged in parts if ragged.values.numel()] or parts
        if len({ragged.layout.ndim for _, ragged in filled}) != 1:
            raise BatchError("its rows are not numbers with one number of axes. Use column().", field=name_of(path))
        widths = np.max([ragged.layout.widths() for _, ragged in filled], axis=0).astype(int).tolist()
        dtype = functools.reduce(torch.promote_types, {ragged.values.dtype for _, ragged in filled})
        padded = torch.empty((len(self), *widths), dtype=dtype)
        if sum(len(ids) for ids, _ in filled) < len(self):
            fill_value(fill, dtype)
            padded.fill_(fill)
        for ids, ragged in filled:
            padded[torch.from_numpy(ids.copy())] = Ragged(ragged.values.to(dtype), ragged.layout).pad(fill, widths)
        return padded


def _numeric(path: Path, chunk: Chunk) -> tuple[Any, Ragged] | None:
    """The chunk's rows that have a value at this path, and those values."""
    cells: Cells | None = chunk.columns.get(path)
    if isinstance(cells, Ragged):
        return chunk.row_ids, cells
    if cells is None or all(value is None for value in cells):
        return None
    column = read_column(cells, exact=True)
    if column is None:
        raise BatchError("holds strings or other objects, which cannot be padded. Use column().", field=name_of(path))
    return chunk.row_ids if column.present is None else chunk.row_ids[column.present], column.ragged


def _below(name: str, leaves: list[tuple[Path, Any]]) -> Any:
    """The tree of these leaves, seen from the node with this dotted name."""
    path, leaf = leaves[0]
    depth = next(end for end in range(1, len(path) + 1) if name_of(path[:end]) == name)
    if depth == len(path):
        return leaf
    return nest(((name, *path[depth:]), leaf) for path, leaf in leaves)[name]
