"""Outputs of a pack, in which one axis holds every row's tokens end to end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from batchloom.batching.names import IDS
from batchloom.core.tree import Path
from batchloom.results.chunk import Cells, as_cells
from batchloom.running.axes import Frame, TensorRule


@dataclass(frozen=True)
class PackedRule:
    """`pack_axis` is the axis of size one that would hold the rows in a padded batch, if the output has it."""

    ndim: int
    token_axes: tuple[int, ...]
    pack_axis: int | None

    @classmethod
    def find(cls, values: Sequence[torch.Tensor], frames: Sequence[Frame]) -> PackedRule | None:
        """The rule, if some axes are as long as the pack in every run and the others do not move."""
        if len({value.ndim for value in values}) > 1:
            return None
        sizes = list(zip(*(value.shape for value in values), strict=True))
        totals = tuple(frame.pack_width for frame in frames)
        token_axes = tuple(axis for axis, seen in enumerate(sizes) if seen == totals)
        if not token_axes or any(len(set(seen)) > 1 and seen != totals for seen in sizes):
            return None
        return cls(
            len(sizes), token_axes, next((axis for axis, seen in enumerate(sizes[:2]) if set(seen) == {1}), None)
        )

    @classmethod
    def declared(cls, rule: TensorRule, frame: Frame) -> PackedRule | None:
        """What a declaration for padded batches means for a pack."""
        follows = [
            n for n, axis in enumerate(rule.axes) if isinstance(axis, tuple) and frame.placements[axis[0]].packed
        ]
        if not follows:
            return None
        if rule.folded:
            return cls(len(rule.axes), tuple(follows), None)
        return cls(len(rule.axes) + 1, tuple(axis + (axis >= rule.row_axis) for axis in follows), rule.row_axis)

    def view(self, value: Any, frame: Frame) -> torch.Tensor | None:
        if not torch.is_tensor(value) or value.ndim != self.ndim:
            return None
        has_one_pack = self.pack_axis is None or value.shape[self.pack_axis] == 1
        return (
            value if has_one_pack and all(value.shape[axis] == frame.pack_width for axis in self.token_axes) else None
        )

    def cut(self, _: Path, tensor: torch.Tensor, frame: Frame) -> Cells:
        rows = []
        for start, stop in pairwise(frame.placements[IDS,].layout.offsets().tolist()):
            box: list[Any] = [
                slice(start, stop) if axis in self.token_axes else slice(None) for axis in range(self.ndim)
            ]
            if self.pack_axis is not None:
                box[self.pack_axis] = 0
            rows.append(tensor[tuple(box)])
        return as_cells(rows)
