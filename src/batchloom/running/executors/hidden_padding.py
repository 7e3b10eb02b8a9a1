"""Padding that no mask shows. It is found by collating a row alone, and comparing its shapes with its batch's."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from batchloom.core.tree import Path
from batchloom.running.inputs.outline import Outline, arrays, by_row, lists_of_one, outline
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.unbatch.axes import InputAxis

_VALUES_A_ROW = 1024


def steps_between(size: int, width: int) -> int:
    """A set of sizes as bits, where bit `n` stands for the step from size `n` to `n + 1`."""
    return max((1 << width) - (1 << int(size)), 0)


class Gap(NamedTuple):
    """An axis on which a batch pads some rows, by amounts that no check has covered.

    Attributes:
        narrowest, widest: The positions of the rows that have the most and the least padding.
        earlier: A row of another batch that is narrower still, alone.
    """

    axis: InputAxis
    width: int
    size: int
    narrowest: int
    widest: int
    earlier: tuple[int, PreparedBatch] | None


class HiddenPadding:
    """Which batches of another collator need a check. A size is covered once a row that was padded to it has agreed.

    Collating each row of a batch again takes time, so that is done only where an axis has a new size that may be due
    to padding. Where shapes never change, only the first batch and a few rows that look padded are collated again.
    """

    def __init__(self) -> None:
        self._covered: dict[InputAxis, int] = defaultdict(int)
        self._first_size: dict[InputAxis, int] = {}
        self._varying: set[InputAxis] = set()
        # Axes whose padding a mask shows, and those along which rows are stacked or joined.
        self._explained: set[InputAxis] = set()
        self._row_lists: set[Path] = set()
        self._narrowest: dict[InputAxis, tuple[int, PreparedBatch]] = {}
        self._looks: set[tuple[object, ...]] = set()
        self._last: tuple[list[int], list[Gap]] = [], []

    def gaps(self, batch: PreparedBatch) -> list[Gap]:
        if batch.may_cut or batch.origin is None or len(batch) == 1:
            return []
        if self._last[0] != batch.row_ids:
            self._last = batch.row_ids, self._find(batch)
        return [gap for gap in self._last[1] if steps_between(gap.size, gap.width) & ~self._covered[gap.axis]]

    def cover(self, gap: Gap, size: int) -> None:
        self._covered[gap.axis] |= steps_between(size, gap.width)

    def _find(self, batch: PreparedBatch) -> list[Gap]:
        for path, shown in (axis for group in batch.axes.padded_groups for axis in group):
            self._explained |= {(path, 0), (path, shown + 1)}
        widths = self._sizes(batch)
        flat = self._flattest(batch, {path for path, _ in widths})
        is_new = any(axis not in self._first_size for axis in widths)
        self._note(widths)
        unproven = (
            axis for axis in self._varying & widths.keys() if widths[axis] and not self._is_covered(axis, widths[axis])
        )
        if not (is_new or any(unproven) or any(self._sizes(batch.unpadded([at])) != widths for at in flat)):
            return []
        rows = [batch.unpadded([position]) for position in range(len(batch))]
        self._row_lists.update(*(lists_of_one(row.batch) for row in rows))
        alone, widths, gaps = list(map(self._sizes, rows)), self._sizes(batch), []
        self._note(widths)
        for axis, width in widths.items():
            sizes = np.array([own.get(axis, 0) for own in alone])
            position = int(np.where(sizes > 0, sizes, width + 1).argmin())
            if (size := int(sizes[position])) and sizes.sum() == width > sizes.max():
                self._explained.add(axis)
            elif size:
                earlier = self._narrowest.get(axis)
                if earlier is None or size <= earlier[0]:
                    self._narrowest[axis], earlier = (size, rows[position]), None
                if size < width:
                    self._varying.add(axis)
                    gaps.append(Gap(axis, width, size, position, int(sizes.argmax()), earlier))
        return gaps

    def _arrays(self, batch: PreparedBatch) -> dict[Path, list[Any]]:
        """Lists of lists may be padded too, but not those that the results carry along as they came."""
        lists = {name: values for name, values in batch.batch.meta.items() if (name,) not in batch.carried}
        nested = {name: values for name, values in lists.items() if type(values[0]) in (list, np.ndarray)}
        return arrays({**batch.batch, **nested}, self._row_lists)

    def _sizes(self, batch: PreparedBatch) -> Outline:
        return {axis: size for axis, size in outline(self._arrays(batch)).items() if axis not in self._explained}

    def _note(self, widths: Outline) -> None:
        self._varying.update(
            axis for axis, width in widths.items() if self._first_size.setdefault(axis, width) != width
        )

    def _is_covered(self, axis: InputAxis, width: int) -> bool:
        return bool(self._covered[axis] >> (width - 1) & 1)

    def _flattest(self, batch: PreparedBatch, paths: set[Path]) -> set[int]:
        """Padding is zeros or a repeated value. A row for each new amount of those, by order of magnitude."""
        positions: set[int] = set()
        for path, leaves in self._arrays(batch).items():
            if path not in paths or (values := by_row(leaves, len(batch))) is None:
                continue
            some = values[:, :: values.shape[1] // _VALUES_A_ROW + 1]
            signs = some == 0, some[:, 1:] == some[:, :-1], values[:, -1:] == values[:, -2:-1], values[:, -1:] == 0
            counts = torch.stack([sign.sum(1) for sign in signs], 1).tolist()
            looks = {(path, *map(int.bit_length, own)): position for position, own in enumerate(counts)}
            positions.update(position for look, position in looks.items() if look not in self._looks)
            self._looks.update(looks)
        return positions
