"""Which axes of a field may differ between rows, and the refusal of rows that differ on others."""

from __future__ import annotations

from collections import Counter

import numpy as np
import torch

from batchloom.batching.column import Column
from batchloom.batching.field import Field
from batchloom.core.errors import BatchError, ShapeError, count
from batchloom.core.layout import Array, Bools, Layout
from batchloom.core.ragged import Ragged


def _varying_axes(column: Column, field: Field) -> tuple[int, ...]:
    ndim = column.ragged.layout.ndim
    if field.varying is None and field.shape is None:
        is_tokens = column.form == "python" and not column.ragged.values.dtype.is_floating_point
        return tuple(range(ndim if is_tokens else min(ndim, 1)))
    axes = {axis for axis, size in enumerate(field.shape or ()) if size is None}
    for axis in field.varying or ():
        if not -ndim <= axis < ndim:
            raise BatchError(f"its Field names axis {axis}, but each value has only {ndim} axes.")
        axes.add(axis % ndim)
    return tuple(sorted(axes))


def inside_empty_lists(shapes: Array) -> Bools:
    """The sizes that are unknown: an empty list says nothing about the axes inside it."""
    unknown = np.zeros(shapes.shape, bool)
    unknown[:, 1:] = (np.cumprod(shapes, axis=1)[:, :-1] == 0) & (shapes[:, 1:] == 0)
    return unknown


def check_shapes(column: Column, field: Field) -> tuple[Ragged, tuple[int, ...]]:
    """Check that only the permitted axes vary. Returns the rows and those axes."""
    if field.shape is None and field.varying is None and (ndim := column.ragged.layout.ndim) < 2:
        return column.ragged, (0,) * ndim
    ragged = _deepen(column.ragged, field)
    vary = _varying_axes(Column(ragged, column.form), field)
    layout = ragged.layout
    fixed = [axis for axis in range(layout.ndim) if axis not in vary]
    if not fixed:
        return ragged, vary
    _refuse_uneven_lists(layout, fixed)

    shapes = layout.shapes
    sizes, unknown = shapes[:, fixed], inside_empty_lists(shapes)[:, fixed]
    if field.shape is not None:
        expected = np.array([field.shape[axis] for axis in fixed])
    else:
        known = Counter(map(tuple, sizes[~unknown.any(axis=1)].tolist()))
        expected = np.array(known.most_common(1)[0][0]) if known else sizes.max(axis=0)
    wrong = ((sizes != expected) & ~unknown).any(axis=1)
    if wrong.any():
        raise _shape_error(shapes, wrong, vary, field)
    if unknown.any():
        shapes = shapes.copy()
        shapes[:, fixed] = expected
        ragged = Ragged(ragged.values, Layout(shapes, layout.levels))
    return ragged, vary


def _deepen(ragged: Ragged, field: Field) -> Ragged:
    """Give the rows the declared number of axes: `[]` may stand for an empty value of any depth."""
    layout = ragged.layout
    if field.shape is None or layout.ndim == len(field.shape):
        return ragged
    if layout.ndim > len(field.shape) or ragged.values.numel():
        raise _not_as_declared(layout.shapes, 0, field)
    shapes = np.pad(layout.shapes, ((0, 0), (0, len(field.shape) - layout.ndim)))
    return Ragged(ragged.values, Layout(shapes))


def _refuse_uneven_lists(layout: Layout, fixed: list[int]) -> None:
    owners = np.arange(len(layout))
    for axis, lengths in enumerate(layout.levels or ()):
        uneven = np.flatnonzero(lengths != layout.shapes[owners, axis])
        if axis in fixed and len(uneven):
            row = owners[uneven[0]]
            raise BatchError(
                f"its lists along axis {axis} have lengths {lengths[uneven[0]]} and {layout.shapes[row, axis]}.\n"
                f"Fix the row, or allow that axis to vary with Field(vary={tuple(range(axis + 1))}).",
                position=row,
            )
        owners = np.repeat(owners, lengths)


def _not_as_declared(shapes: Array, position: int, field: Field) -> ShapeError:
    problem = f"shape {tuple(shapes[position].tolist())}, but its Field declares {field.shape}."
    return ShapeError(f"{problem} Fix the row or the Field.", position=position)


def _shape_error(shapes: Array, wrong: Bools, vary: tuple[int, ...], field: Field) -> ShapeError:
    position = int(wrong.argmax())
    if field.shape is not None:
        return _not_as_declared(shapes, position, field)
    found = tuple(shapes[position].tolist())
    usual, times = Counter(map(tuple, shapes[~wrong].tolist())).most_common(1)[0]
    others = f"{'the other' if times == len(shapes) - 1 else 'another'} {count(times, 'row')}"
    axes = tuple(axis for axis in range(len(found)) if found[axis] != usual[axis] or (field.vary and axis in vary))
    return ShapeError(
        f"shape {found}, but {others} of its batch {'has' if times == 1 else 'have'} {usual}.\n"
        f"Fix the row, or allow {'that axis' if len(axes) == 1 else 'those axes'} to vary with Field(vary={axes}).",
        position=position,
    )


def fill_absent(ragged: Ragged, present: Bools, vary: tuple[int, ...], fill: float) -> Ragged:
    """Add the rows that lack the field: empty along the varying axes, and all `fill` where no axis varies."""
    layout = ragged.layout
    blank = [0 if axis in vary else width for axis, width in enumerate(layout.widths())]
    extra = Layout.uniform(1, blank)
    levels = None
    if layout.levels is not None:
        levels = tuple(np.concatenate(pair) for pair in zip(layout.levels, extra.as_levels(), strict=True))
    filler = torch.full((int(np.prod(blank)),), fill, dtype=ragged.values.dtype)
    joined = Ragged(torch.cat([ragged.values, filler]), Layout(np.vstack([layout.shapes, extra.shapes]), levels))
    return joined.take(np.where(present, np.cumsum(present) - 1, len(layout)))
