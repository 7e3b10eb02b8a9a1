"""A column of rows as flat values plus each row's shape, with the one padding routine and its inverse."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from batchloom.core.errors import BatchError
from batchloom.core.layout import Array, Bools, Ints, Layout, offsets_of, ranges, take_spans, windows_of

# From this many padded elements a row, one block copy a row beats one masked copy of them all.
_BLOCK_COPY_FROM = 2048
_SAME_SIZE_INT = {1: torch.uint8, 2: torch.uint16}
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def as_numpy(tensor: torch.Tensor) -> Array:
    """A CPU tensor's memory as an array. Floats that NumPy lacks (bfloat16, float8) appear as their bits."""
    if tensor.dtype.is_floating_point and tensor.dtype not in _NUMPY_FLOATS:
        tensor = tensor.view(_SAME_SIZE_INT[tensor.element_size()])
    return tensor.numpy(force=True)


def as_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `as_numpy`."""
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


@dataclass(eq=False)
class Ragged:
    """`values` is one flat CPU tensor that holds the real positions of every row, row after row."""

    values: torch.Tensor
    layout: Layout

    @classmethod
    def unpad(cls, padded: torch.Tensor, layout: Layout, left_axes: Collection[int] = ()) -> Ragged:
        """Copy the real positions out of `padded`, whose first axis is rows. Nothing of `padded` stays referenced."""
        source, widths = as_numpy(padded), padded.shape[1:]
        depth = layout.padded_depth(widths)
        if depth == 0:
            flat = source.flatten()
        elif _copies_by_block(layout, widths):
            flat = np.empty(int(layout.offsets()[-1]), source.dtype)
            for box, row in _blocks(flat, layout, widths, left_axes):
                row[...] = source[box]
        else:
            flat = source[layout.mask(widths[:depth], left_axes)].reshape(-1)
        return cls(as_tensor(flat, padded.dtype), layout)

    def pad(
        self, fill: float = 0, widths: Sequence[int] | None = None, left_axes: Collection[int] = ()
    ) -> torch.Tensor:
        """One tensor of shape `(rows, *widths)`. It shares memory with `values` when no row needs padding."""
        layout, dtype = self.layout, self.values.dtype
        widths = layout.widths() if widths is None else widths
        shape = (len(layout.shapes), *widths)
        if self.values.numel() == math.prod(shape):
            return self.values.view(shape)
        flat, filler = as_numpy(self.values), fill_value(fill, dtype) if fill else 0
        if flat.size and not _copies_by_block(layout, widths):
            depth = layout.padded_depth(widths)
            real = layout.mask(widths[:depth], left_axes)
            return as_tensor(pad_flat(flat.reshape(-1, *widths[depth:]), real, filler, flat.dtype), dtype)
        padded = np.full(shape, filler, flat.dtype)
        for box, row in _blocks(flat, layout, widths, left_axes) if flat.size else ():
            padded[box] = row
        return as_tensor(padded, dtype)

    @cached_property
    def offsets(self) -> Ints:
        return self.layout.offsets()

    def __len__(self) -> int:
        return len(self.layout)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.layout.shapes.nbytes

    def __getitem__(self, row: int) -> Any:
        """One row as a view of `values`; a jagged row comes as nested lists."""
        if self.layout.levels is not None and (alone := self.take(np.array([row]))).layout.levels is not None:
            return alone.tolist()[0]
        return self.values[self.offsets[row] : self.offsets[row + 1]].view(self.layout.shapes[row].tolist())

    def take(self, indices: Ints) -> Ragged:
        flat = take_spans(as_numpy(self.values), self.offsets, indices)
        return Ragged(as_tensor(flat, self.values.dtype), self.layout.take(indices))

    def clip(self, axis: int, limit: int, left: bool = False) -> Ragged:
        """Every row cut to at most `limit` along one of its axes: at its end, or on the `left`."""
        kept, left_axes = (slice(None),) * (axis + 1) + (slice(-limit, None) if left else slice(limit),), [axis] * left
        return Ragged.unpad(self.pad(left_axes=left_axes)[kept], self.layout.clip(axis, limit, left), left_axes)

    def tolist(self) -> list[Any]:
        items: list[Any] = self.values.tolist()
        for lengths in reversed(self.layout.as_levels()):
            items = [items[start:end] for start, end in pairwise(offsets_of(lengths).tolist())]
        return items


def pad_flat(values: Array, real: Bools, fill: Any, dtype: Any) -> Array:
    """`values` at the real positions, in order, and `fill` at the others."""
    padded = (np.empty if fill else np.zeros)(real.shape + values.shape[1:], dtype)
    if fill:
        padded.fill(fill)
    padded[real] = values
    return padded


def pad_spans(values: Array, starts: Ints, real: Bools, fill: Any, dtype: Any, left: bool) -> Array:
    """`pad_flat` of rows that lie anywhere in a long column.

    A padded row is a window onto the column that starts (or ends) where the row does, with the rest blanked.
    """
    width = real.shape[1]
    firsts = starts + real.sum(1) - width if left else starts
    # A window would reach past an end of the column.
    if (left and firsts.item(firsts.argmin()) < 0) or firsts.item(firsts.argmax()) + width > len(values):
        return pad_flat(values[ranges(starts, real.sum(1))], real, fill, dtype)
    padded: Array = windows_of(values, width)[firsts]
    if not fill and values.dtype.kind == "i":
        return np.multiply(padded, real, out=padded).astype(dtype, copy=False)
    padded = padded.astype(dtype, copy=False)
    np.copyto(padded, fill, where=~real)
    return padded


def fill_value(fill: float, dtype: torch.dtype) -> Array:
    """`fill` as `as_numpy` would show it in `dtype`; refused if it would turn into another number."""
    if dtype == torch.int64 and type(fill) is int:
        return np.array(fill, np.int64)
    if not (dtype.is_floating_point or dtype.is_complex):
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if not low <= fill <= high or fill != int(fill):
            raise BatchError(f"{dtype} cannot hold the padding value {fill}. Choose another value or a wider dtype.")
    return as_numpy(torch.tensor(fill, dtype=dtype))


def _copies_by_block(layout: Layout, widths: Sequence[int]) -> bool:
    return layout.levels is None and math.prod(widths) >= _BLOCK_COPY_FROM


def _blocks(
    flat: Array, layout: Layout, widths: Sequence[int], left_axes: Collection[int]
) -> Iterator[tuple[Any, Array]]:
    """For each row, its place in the padded array and its view of the flat one."""
    bounds = layout.offsets().tolist()
    for row, shape in enumerate(layout.shapes.tolist()):
        box = [
            slice(widths[axis] - size, None) if axis in left_axes else slice(size) for axis, size in enumerate(shape)
        ]
        yield (row, *box), flat[bounds[row] : bounds[row + 1]].reshape(shape)
