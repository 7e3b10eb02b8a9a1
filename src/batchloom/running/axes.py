"""What each axis of an output means, and the cutting of outputs into rows by that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS
from batchloom.batching.placement import Placement
from batchloom.core.errors import BatchError
from batchloom.core.layout import Ints, Layout
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, is_under, name_of

ROW = "row"

InputAxis = tuple[Path, int]
LengthsFunction = Callable[[Batch], Any]
Axis = InputAxis | LengthsFunction | None
Declared = Mapping[str, Sequence[str | tuple[str, int] | LengthsFunction | None]]


class Frame:
    """A batch seen as axes, each with a width and every row's length."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.num_rows = batch, batch.num_rows
        self.placements: dict[Path, Placement] = {path: found[1] for path, found in batch.placements().items()}
        self.widths: dict[InputAxis, int] = {
            (path, axis): width
            for path, placement in self.placements.items()
            for axis, width in enumerate(placement.widths)
        }

    @property
    def pack_width(self) -> int | None:
        return None if self.batch.packing is None else self.widths[(IDS,), 0]

    def lengths(self, axis: InputAxis) -> Ints:
        return self.placements[axis[0]].layout.shapes[:, axis[1]]

    @cached_property
    def padded_groups(self) -> list[tuple[InputAxis, ...]]:
        """The axes that have padding. Those with the same lengths, which nothing could tell apart, are one group."""
        groups: dict[tuple[bytes, int], list[InputAxis]] = {}
        for axis, width in self.widths.items():
            if not self.placements[axis[0]].packed and self.lengths(axis).min() < width:
                groups.setdefault((self.lengths(axis).tobytes(), width), []).append(axis)
        return [tuple(group) for group in groups.values()]


@dataclass(frozen=True)
class TensorRule:
    """`axes` describes one row's value. With `folded`, the row axis also holds the first of them: (rows x width)."""

    row_axis: int
    axes: tuple[Axis, ...]
    folded: bool = False

    def rows_first(self, tensor: torch.Tensor, num_rows: int) -> torch.Tensor | None:
        """The tensor as `(rows, *axes)`, or `None` if it cannot be read so."""
        ndim = len(self.axes) + (not self.folded)
        if num_rows == 1 and tensor.ndim == ndim - 1:  # A model that calls `squeeze()` loses a row axis of one.
            tensor = tensor.unsqueeze(self.row_axis)
        if tensor.ndim != ndim:
            return None
        size = tensor.shape[self.row_axis]
        if self.folded and size % num_rows == 0:
            return torch.unflatten(tensor, self.row_axis, (num_rows, size // num_rows)).movedim(self.row_axis, 0)
        return tensor.movedim(self.row_axis, 0) if size == num_rows else None

    def view(self, value: Any, frame: Frame) -> torch.Tensor | None:
        """`rows_first`, if each axis that follows an input is also as wide as that input."""
        tensor = self.rows_first(value, frame.num_rows) if torch.is_tensor(value) else None
        if tensor is None:
            return None
        follows = [(size, axis) for size, axis in zip(tensor.shape[1:], self.axes, strict=True) if type(axis) is tuple]
        return tensor if all(frame.widths.get(axis) == size for size, axis in follows) else None

    def cut(self, path: Path, tensor: torch.Tensor, frame: Frame) -> Ragged:
        """The real positions of a `view`."""
        layout = Layout.uniform(frame.num_rows, tensor.shape[1:])
        for place, axis in enumerate(self.axes):
            if isinstance(axis, tuple):
                layout.shapes[:, place] = frame.lengths(axis)
            elif axis is not None:
                layout.shapes[:, place] = _call_lengths(axis, path, tensor.shape[place + 1], frame)
        return Ragged.unpad(tensor, layout)


def _call_lengths(function: LengthsFunction, path: Path, width: int, frame: Frame) -> Ints:
    lengths: Ints = torch.as_tensor(function(frame.batch)).cpu().numpy()
    if lengths.shape != (frame.num_rows,) or ((lengths < 0) | (lengths > width) | (lengths != np.floor(lengths))).any():
        raise BatchError(
            f"its lengths function must give each of the {frame.num_rows} rows a whole number from 0 to {width}, "
            f"but it gave {lengths.tolist()}.",
            field=name_of(path),
        )
    return lengths


def check_declared(declared: Declared) -> None:
    for name, axes in declared.items():
        if isinstance(axes, str) or sum(map(_names_rows, axes)) != 1:
            raise BatchError(
                f"axes= needs one entry for each axis, exactly one of them 'row', such as ('row', 'input_ids', None), "
                f"but got {axes!r}.",
                field=name,
            )


def _names_rows(entry: Any) -> bool:
    return isinstance(entry, str) and entry.partition("*")[0] == ROW


def declared_for(declared: Declared, path: Path) -> Sequence[Any] | None:
    """The axes declared for this output, or else for its nearest ancestor."""
    names = [name for name in declared if is_under(path, name)]
    return declared[max(names, key=len)] if names else None


def declared_rule(path: Path, entries: Sequence[Any], frame: Frame) -> TensorRule:
    row_axis = next(place for place, entry in enumerate(entries) if _names_rows(entry))
    folded = entries[row_axis].partition("*")[2]
    rest = [*entries[:row_axis], *([folded] if folded else []), *entries[row_axis + 1 :]]
    return TensorRule(row_axis, tuple(_declared_axis(path, entry, frame) for entry in rest), bool(folded))


def _declared_axis(path: Path, entry: Any, frame: Frame) -> Axis:
    if entry is None or callable(entry):
        return entry  # type: ignore[no-any-return]
    name, axis = (entry, None) if isinstance(entry, str) else entry
    for field, placement in frame.placements.items():
        found = (field, (placement.sequence_axis or 0) if axis is None else axis)
        if name_of(field) == name and found in frame.widths:
            return found
    fields = sorted({name_of(field) for field, _ in frame.widths})
    raise BatchError(
        f"axes= says that it follows {entry!r}, but the fields with axes are {fields}.", field=name_of(path)
    )
