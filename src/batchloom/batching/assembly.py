"""Checked columns to a batch's tensors and masks."""

from __future__ import annotations

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, MASK
from batchloom.batching.placement import Placement
from batchloom.batching.sequences import Entry
from batchloom.core.errors import BatchError
from batchloom.core.layout import Layout
from batchloom.core.tree import Path, name_of, nest


def assemble(entries: dict[Path, Entry]) -> Batch:
    tensors: dict[Path, torch.Tensor] = {}
    placements: dict[Path, Placement] = {}
    for path, entry in entries.items():
        placement = placements[path] = entry.placement
        placement.layout = entry.ragged.layout
        placement.widths = placement.narrowest()
        try:
            tensors[path] = placement.place(entry.ragged)
        except BatchError as error:
            raise BatchError(f"{error.problem} Use Field(pad=) or Field(dtype=).", field=name_of(path)) from None
        masks = [] if entry.field.mask is None else [(entry.field.mask, entry.vary)]
        if path[-1] == IDS and placement.widths and (*path[:-1], MASK) not in entries and entry.field.mask != MASK:
            masks.append((MASK, tuple(range(len(placement.widths)))))
        for name, axes in () if placement.packed else masks:
            beside = (*path[:-1], name)
            if beside in entries or beside in tensors:
                raise BatchError(f"its mask is to be named {name!r}, but that name is taken.", field=name_of(path))
            tensors[beside], placements[beside] = _mask(placement, axes)
    batch = Batch(nest(tensors.items()))
    batch.known_placements = placements
    return batch


def _mask(placement: Placement, axes: tuple[int, ...]) -> tuple[torch.Tensor, Placement]:
    """1 at the real positions along `axes`, and 0 elsewhere."""
    layout, sequence_axis = placement.layout, placement.sequence_axis
    if len(axes) < layout.ndim:
        levels = layout.levels[: len(axes)] if layout.levels and axes == tuple(range(len(axes))) else None
        layout = Layout(layout.shapes[:, list(axes)], levels)
        sequence_axis = axes.index(sequence_axis) if sequence_axis in axes else None
    widths = tuple(placement.widths[axis] for axis in axes)
    made = Placement(layout, widths, 0, sequence_axis, placement.left, placement.multiple, derived=True)
    real = made.mask()
    if placement.present is not None:
        real[~placement.present] = False
    return torch.from_numpy(real.astype(np.int64)), made
