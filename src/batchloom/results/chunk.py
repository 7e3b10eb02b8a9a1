"""The results of some rows, column by column."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from batchloom.core.errors import BatchError
from batchloom.core.layout import Array, Ints, Layout, offsets_of
from batchloom.core.memory import rough_bytes
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path

PREDICTIONS, TARGETS, TOKEN_COUNTS = ("<predictions>",), ("<targets>",), ("<token_counts>",)
QUERIES = ("<queries>",)
SCORES: tuple[Path, ...] = (PREDICTIONS, TARGETS, TOKEN_COUNTS, QUERIES)
# Two numbers a row: the sum and the weight of its loss; and whether its choice was right, plainly and by character.
LOSSES, RIGHT = ("<losses>",), ("<right>",)
# A hash of each of the row's input fields, whose names are among the batch's notes.
HASHES, FIELDS = ("<hashes>",), "fields"


class StoredCells(ABC):
    """A column on disk."""

    holds_tensors = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, row: int) -> Any: ...

    @abstractmethod
    def load(self, start: int = 0, stop: int | None = None) -> Ragged | list[Any]: ...

    @abstractmethod
    def take(self, positions: Ints) -> Ragged | list[Any]: ...

    @abstractmethod
    def row_bytes(self) -> Ints: ...


Cells = Ragged | list[Any] | StoredCells


def loaded(cells: Cells) -> Ragged | list[Any]:
    return cells.load() if isinstance(cells, StoredCells) else cells


def is_hidden(path: Path) -> bool:
    """Whether a column is batchloom's own, kept to finish the metrics from, and to slice and compare them."""
    return path in (*SCORES, LOSSES, RIGHT, HASHES)


@dataclass(eq=False)
class Chunk:
    """One batch: `columns[path][i]` belongs to dataset row `row_ids[i]`. `notes` are JSON values about the batch."""

    row_ids: Ints
    columns: dict[Path, Cells]
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Contents:
    """Chunks or shards, and where each row lies among them. If not every row is there, `present` has their ids."""

    chunks: Sequence[Any]
    num_rows: int
    chunk_of: Array
    position_of: Array
    paths: list[Path]
    present: Ints | None = None
    owned: object = None  # A temporary folder that must live as long as the contents do.

    @classmethod
    def of(cls, chunks: Sequence[Any], num_rows: int | None) -> Contents:
        """With `num_rows`, the chunks must hold each of those rows once, or else be none at all."""
        paths = list(dict.fromkeys(path for chunk in chunks for path in chunk.columns if not is_hidden(path)))
        sizes = np.array([len(chunk.row_ids) for chunk in chunks], np.int64)
        ids = np.concatenate([np.zeros(0, np.int64), *(chunk.row_ids for chunk in chunks)])
        order = ids.argsort()
        is_whole = len(ids) == num_rows and np.array_equal(ids[order], np.arange(len(ids)))
        if chunks and num_rows is not None and not is_whole:
            raise BatchError(f"the results do not hold each of the {num_rows} rows exactly once.")
        chunk_of = np.repeat(np.arange(len(chunks), dtype=np.int32), sizes)[order]
        position_of = (order - offsets_of(sizes)[chunk_of]).astype(np.int32)
        if num_rows is None:
            return cls(chunks, len(ids), chunk_of, position_of, paths, ids[order])
        return cls(chunks, num_rows, chunk_of, position_of, paths)

    @property
    def row_ids(self) -> Sequence[int] | Ints:
        return range(self.num_rows) if self.present is None else self.present

    def leaves(self, row: int, paths: Sequence[Path]) -> list[tuple[Path, Any]]:
        if not paths:
            return []
        columns, position = self.chunks[self.chunk_of[row]].columns, self.position_of[row]
        return [(path, columns[path][position]) for path in paths if path in columns]


def take_cells(cells: Cells, positions: Sequence[int] | Ints) -> Ragged | list[Any]:
    places = np.asarray(positions, np.int64)
    return list(map(cells.__getitem__, places.tolist())) if isinstance(cells, list) else cells.take(places)


def side_by_side(*columns: Array) -> Ragged:
    """Each row has one number from each of the columns."""
    values = torch.from_numpy(np.array(columns).ravel("F"))
    return Ragged(values, Layout.uniform(len(columns[0]), (len(columns),)))


def as_cells(values: Sequence[Any]) -> Cells:
    """One value a row, as a `Ragged` if they are tensors of one dtype and depth."""
    if all(map(torch.is_tensor, values)) and len({(value.dtype, value.ndim) for value in values}) == 1:
        shapes = np.array([value.shape for value in values], np.int64).reshape(len(values), -1)
        return Ragged(torch.cat([value.reshape(-1) for value in values]), Layout(shapes))
    return list(values)


def cell_bytes(cells: Cells) -> int:
    """Roughly how much memory a column takes."""
    if isinstance(cells, Ragged):
        return cells.nbytes
    return rough_bytes(loaded(cells))
