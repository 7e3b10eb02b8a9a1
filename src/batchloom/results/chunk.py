"""The results of some rows, column by column."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchloom.core.layout import Ints, Layout
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, nest

Cells = Ragged | list[Any]


@dataclass(eq=False)
class Chunk:
    """`columns[path][i]` belongs to dataset row `row_ids[i]`."""

    row_ids: Ints
    columns: dict[Path, Cells]

    def row(self, position: int) -> dict[str, Any]:
        return nest((path, cells[position]) for path, cells in self.columns.items())


def take_cells(cells: Cells, positions: Sequence[int]) -> Cells:
    if isinstance(cells, Ragged):
        return cells.take(np.array(positions, np.int64))
    return [cells[position] for position in positions]


def as_cells(values: Sequence[Any]) -> Cells:
    """One value a row, as a `Ragged` if they are tensors of one dtype and depth."""
    if all(map(torch.is_tensor, values)) and len({(value.dtype, value.ndim) for value in values}) == 1:
        shapes = np.array([value.shape for value in values], np.int64).reshape(len(values), -1)
        return Ragged(torch.cat([value.reshape(-1) for value in values]), Layout(shapes))
    return list(values)


def cell_bytes(cells: Cells) -> int:
    """Roughly how much memory a column takes."""
    if isinstance(cells, Ragged):
        return cells.values.nbytes + cells.layout.shapes.nbytes
    return sum(getattr(value, "nbytes", None) or sys.getsizeof(value) for value in cells)
