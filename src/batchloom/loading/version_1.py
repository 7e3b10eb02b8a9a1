"""The batches that a loader state of version 1 has counted, which went by other sizes for some rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchloom.batching.field import field_for
from batchloom.batching.names import IDS
from batchloom.batching.reading import Rows
from batchloom.core.layout import Array
from batchloom.core.tree import Path
from batchloom.loading.plan import Plan
from batchloom.loading.sizes import RowSizer, shapes_of
from batchloom.loading.sources import IndexedRows


def plan_like(plan: Plan) -> Plan:
    """Its window is given as a number, and so has no limit in bytes."""
    sizer = _Sizer(plan.sizer.collator, plan.sizer.lengths)
    return Plan(plan.source, sizer, plan.budget, sort=plan.sort, order=plan.order, seed=plan.seed, window=plan.window)


class _Sizer(RowSizer):
    """It drops fractions, counts a column of numbers as nothing, takes first axes, and never calls the collator."""

    def _as_lengths(self, values: Any, field: str | None = None) -> Array:
        return np.trunc(super()._as_lengths(values, field))

    def _count(self, path: Path, values: Any, sizes: Array) -> bool:
        field, shapes = field_for(self._fields, path), shapes_of(values)
        if ndim := shapes.shape[1]:
            self.can_measure = True
            declared = field.vary or [axis for axis, size in enumerate(field.shape or ()) if size is None]
            axes = [axis for axis in declared if -ndim <= axis < ndim]
            *outer, last = axes or range(ndim if path[-1] == IDS else 1)
            own = np.column_stack([shapes[:, outer].prod(axis=1), shapes[:, last].clip(0, self._max_length or None)])
            np.maximum(sizes, own, out=sizes)
        return False  # No field counts as joined.

    def _as_collated(self, rows: Rows, sizes: Array) -> Array:
        return sizes

    def with_room_to_vary(self, source: IndexedRows, sizes: Array) -> Array:
        return sizes
