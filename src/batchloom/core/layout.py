"""Each row's shape, and from that, which positions of a padded tensor are real."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Array = NDArray[Any]
# From this many values a row, a slice for each row beats an index for each value.
_SLICED_FROM = 128
# Arrow's `take` is the quickest, but needs all of a column's offsets in bytes. That pays from one row in so many.
_ARROW_FROM_ONE_IN = 16


def offsets_of(lengths: Ints) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`range(start, start + length)` for each pair, joined."""
    offsets = offsets_of(lengths)
    indices: Ints = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return indices


def take_spans(flat: Array, offsets: Ints, indices: Ints) -> Array:
    """A copy of `flat[offsets[i] : offsets[i + 1]]` for each of the indices, joined."""
    if len(flat) and len(indices) * _ARROW_FROM_ONE_IN >= len(offsets):
        buffers = [None, pa.py_buffer(offsets * flat.itemsize), pa.py_buffer(np.ascontiguousarray(flat))]
        taken = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers).take(indices)
        return np.frombuffer(taken.buffers()[2], flat.dtype)
    starts, stops = offsets[indices], offsets[indices + 1]
    if (stops - starts).sum() > _SLICED_FROM * len(indices):
        return np.concatenate([flat[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)])
    return flat[ranges(starts, stops - starts)]


def windows_of(flat: Array, width: int) -> Array:
    """Every run of `width` values, as a view. NumPy's own `sliding_window_view` takes ten times as long to make."""
    return np.ndarray((len(flat) - width + 1, width), flat.dtype, flat, 0, flat.strides * 2)


def length_mask(lengths: Ints, width: int, left: bool) -> Bools:
    """For each length, that many `True` at the start of `width` places, or with `left` at their end."""
    size = 1 << width.bit_length()
    return _masks(size, left)[lengths, slice(size - width, None) if left else slice(width)]


@functools.cache
def _masks(size: int, left: bool) -> Bools:
    """Row n is the mask of length n: a window onto a run of `True` beside one of `False`, so copied, not compared."""
    windows = windows_of(np.repeat([not left, left], size), size)
    return windows if left else windows[::-1]


@dataclass(eq=False, slots=True)
class Layout:
    """`shapes[i]` is the shape of row `i`.

    A row such as `[[5, 6], [7]]` is jagged: it has no one shape. Then `shapes` holds bounding boxes, and `levels[k]`
    holds the length of every list at depth `k`, in reading order.
    """

    shapes: Ints
    levels: tuple[Ints, ...] | None = None

    @classmethod
    def uniform(cls, num_rows: int, shape: Sequence[int]) -> Layout:
        shapes = np.empty((num_rows, len(shape)), np.int64)
        shapes[:] = shape
        return cls(shapes)

    @classmethod
    def from_levels(cls, num_rows: int, levels: Sequence[Ints]) -> Layout:
        if len(levels) == 1:
            return cls(levels[0][:, None])
        shapes = np.zeros((num_rows, len(levels)), np.int64)
        owners, jagged = np.arange(num_rows), False
        for axis, lengths in enumerate(levels):
            np.maximum.at(shapes[:, axis], owners, lengths)
            jagged = jagged or bool((shapes[owners, axis] != lengths).any())
            if axis + 1 < len(levels):
                owners = np.repeat(owners, lengths)
        return cls(shapes, tuple(levels) if jagged else None)

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def ndim(self) -> int:
        return self.shapes.shape[1]  # type: ignore[no-any-return]

    def widths(self) -> list[int]:
        """The smallest shape that holds every row."""
        widths: list[int] = np.maximum.reduce(self.shapes, axis=0, initial=0).tolist() if self.shapes.shape[1] else []
        return widths

    def as_levels(self) -> tuple[Ints, ...]:
        if self.levels is not None:
            return self.levels
        return tuple(np.repeat(self.shapes[:, k], self.shapes[:, :k].prod(axis=1)) for k in range(self.ndim))

    def offsets(self) -> Ints:
        """Where each row starts in the flat values, and where the last one ends."""
        if self.levels is None:
            return offsets_of(self.shapes.prod(axis=1))
        offsets = np.arange(len(self) + 1)
        for lengths in self.levels:
            offsets = offsets_of(lengths)[offsets]
        return offsets

    def row_of(self, flat_index: int) -> int:
        """The row that holds this one of the flat values."""
        return int(np.searchsorted(self.offsets(), flat_index, side="right")) - 1

    def take(self, indices: Ints) -> Layout:
        if self.levels is None:
            return Layout(self.shapes[indices])
        levels, nodes = [], indices
        for lengths in self.levels:
            levels.append(lengths[nodes])
            nodes = ranges(offsets_of(lengths)[nodes], levels[-1])
        return Layout.from_levels(len(indices), levels)

    def clip(self, axis: int, limit: int, left: bool = False) -> Layout:
        """This layout with one axis cut to at most `limit`."""
        if self.levels is None:
            shapes = self.shapes.copy()
            shapes[:, axis] = np.minimum(shapes[:, axis], limit)
            return Layout(shapes)
        levels, nodes = [], np.arange(len(self))
        for depth, lengths in enumerate(self.levels):
            levels.append(np.minimum(lengths[nodes], limit) if depth == axis else lengths[nodes])
            nodes = ranges(offsets_of(lengths)[nodes] + left * (lengths[nodes] - levels[-1]), levels[-1])
        return Layout.from_levels(len(self), levels)

    def padded_depth(self, widths: Sequence[int]) -> int:
        """How many leading axes it takes to reach the last one that has padding; 0 if none has."""
        for axis in reversed(range(self.ndim)):
            lengths = self.shapes[:, axis] if self.levels is None else self.levels[axis]
            if np.minimum.reduce(lengths, initial=widths[axis]) < widths[axis]:
                return axis + 1
        return 0

    def mask(self, widths: Sequence[int], left_axes: Collection[int] = ()) -> Bools:
        """The real positions, of shape `(rows, *widths)`. `widths` may cover the leading axes only."""
        real: Bools = np.empty(0, bool) if widths else np.ones(len(self), bool)
        for axis, width in enumerate(widths):
            if axis == 0:
                lengths = self.shapes[:, 0]
            elif self.levels is None:
                lengths = real * self.shapes[:, axis].reshape(-1, *[1] * axis)
            else:
                lengths = np.zeros(real.shape, np.int64)
                lengths[real] = self.levels[axis]
            real = length_mask(lengths, int(width), axis in left_axes)
        return real
