"""What each axis of an output means, and the cutting of outputs into rows by that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS
from batchloom.batching.placement import Placement
from batchloom.core.errors import BatchError
from batchloom.core.layout import Ints, Layout
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, is_under, name_of, walk
from batchloom.results.chunk import Cells, as_cells

ROW = "row"

InputAxis = tuple[Path, int]
LengthsFunction = Callable[[Batch], Any]
Axis = InputAxis | LengthsFunction | None
Declared = Mapping[str, Sequence[str | tuple[str, int] | LengthsFunction | None]]


class BatchAxes:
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

    @cached_property
    def has_joined_fields(self) -> bool:
        """Whether some tensor has no axis of rows, as when a collator joins the rows' nodes or patches end to end."""
        tensors = (path for path, leaf in walk(self.batch) if torch.is_tensor(leaf) and leaf.ndim)
        return self.batch.packing is None and any(path not in self.placements for path in tensors)

    @property
    def is_flattened(self) -> bool:
        """Whether another collator has joined the rows' tokens into one sequence."""
        ids = self.batch.get(IDS)
        return self.batch.packing is None and torch.is_tensor(ids) and ids.ndim == 2 and len(ids) == 1 < self.num_rows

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
class AfterPrompt:
    """The lengths function of an axis that has a model's learnt tokens, and then the row's."""

    axis: InputAxis
    prompt_tokens: int

    def __call__(self, batch: Batch) -> Ints:
        return BatchAxes(batch).lengths(self.axis) + self.prompt_tokens


@dataclass(frozen=True)
class Strided:
    """The lengths function of an axis with a frame for every `stride` positions of an input's."""

    axis: InputAxis
    stride: int
    offset: int

    def width(self, inputs: BatchAxes) -> int:
        return (inputs.widths.get(self.axis, 0) + self.offset) // self.stride

    def __call__(self, batch: Batch) -> Ints:
        return np.maximum(BatchAxes(batch).lengths(self.axis) + self.offset, 0) // self.stride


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

    def view(self, value: Any, inputs: BatchAxes) -> torch.Tensor | None:
        """`rows_first`, if each axis that follows an input is also as wide as that input."""
        tensor = self.rows_first(value, inputs.num_rows) if torch.is_tensor(value) else None
        if tensor is None:
            return None
        for size, axis in zip(tensor.shape[1:], self.axes, strict=True):
            if (type(axis) is tuple and inputs.widths.get(axis) != size) or (
                type(axis) is Strided and axis.width(inputs) != size
            ):
                return None
        return tensor

    def cut(self, path: Path, tensor: torch.Tensor, inputs: BatchAxes) -> Ragged:
        """The real positions of a `view`."""
        layout = Layout.uniform(inputs.num_rows, tensor.shape[1:])
        for place, axis in enumerate(self.axes):
            if isinstance(axis, tuple):
                layout.shapes[:, place] = inputs.lengths(axis)
            elif axis is not None:
                layout.shapes[:, place] = _call_lengths(axis, path, tensor.shape[place + 1], inputs)
        return Ragged.unpad(tensor, layout)


def _call_lengths(function: LengthsFunction, path: Path, width: int, inputs: BatchAxes) -> Ints:
    lengths: Ints = torch.as_tensor(function(inputs.batch)).cpu().numpy()
    if (
        lengths.shape != (inputs.num_rows,)
        or ((lengths < 0) | (lengths > width) | (lengths != np.floor(lengths))).any()
    ):
        raise BatchError(
            f"its lengths function must give each of the {inputs.num_rows} rows a whole number from 0 to {width}, "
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


def declared_rule(path: Path, entries: Sequence[Any], inputs: BatchAxes) -> TensorRule:
    row_axis = next(place for place, entry in enumerate(entries) if _names_rows(entry))
    folded = entries[row_axis].partition("*")[2]
    rest = [*entries[:row_axis], *([folded] if folded else []), *entries[row_axis + 1 :]]
    return TensorRule(row_axis, tuple(_declared_axis(path, entry, inputs) for entry in rest), bool(folded))


def _declared_axis(path: Path, entry: Any, inputs: BatchAxes) -> Axis:
    if entry is None or callable(entry):
        return entry  # type: ignore[no-any-return]
    name, axis = (entry, None) if isinstance(entry, str) else entry
    for field, placement in inputs.placements.items():
        found = (field, (placement.sequence_axis or 0) if axis is None else axis)
        if name_of(field) == name and found in inputs.widths:
            return found
    fields = sorted({name_of(field) for field, _ in inputs.widths})
    raise BatchError(
        f"axes= says that it follows {entry!r}, but the fields with axes are {fields}.", field=name_of(path)
    )


@dataclass(frozen=True)
class PackedRule:
    """`pack_axis` is the axis of size one that would hold the rows in a padded batch, if the output has it."""

    ndim: int
    token_axes: tuple[int, ...]
    pack_axis: int | None

    @classmethod
    def find(cls, values: Sequence[torch.Tensor], runs: Sequence[BatchAxes]) -> PackedRule | None:
        """The rule, if some axes are as long as the pack in every run and the others do not move."""
        if len({value.ndim for value in values}) > 1:
            return None
        sizes = list(zip(*(value.shape for value in values), strict=True))
        totals = tuple(inputs.pack_width for inputs in runs)
        token_axes = tuple(axis for axis, seen in enumerate(sizes) if seen == totals)
        if not token_axes or any(len(set(seen)) > 1 and seen != totals for seen in sizes):
            return None
        return cls(
            len(sizes), token_axes, next((axis for axis, seen in enumerate(sizes[:2]) if set(seen) == {1}), None)
        )

    @classmethod
    def declared(cls, rule: TensorRule, inputs: BatchAxes) -> PackedRule | None:
        """What a declaration for padded batches means for a pack."""
        follows = [
            n for n, axis in enumerate(rule.axes) if isinstance(axis, tuple) and inputs.placements[axis[0]].packed
        ]
        if not follows:
            return None
        if rule.folded:
            return cls(len(rule.axes), tuple(follows), None)
        return cls(len(rule.axes) + 1, tuple(axis + (axis >= rule.row_axis) for axis in follows), rule.row_axis)

    def view(self, value: Any, inputs: BatchAxes) -> torch.Tensor | None:
        if not torch.is_tensor(value) or value.ndim != self.ndim:
            return None
        has_one_pack = self.pack_axis is None or value.shape[self.pack_axis] == 1
        return (
            value if has_one_pack and all(value.shape[axis] == inputs.pack_width for axis in self.token_axes) else None
        )

    def cut(self, _: Path, tensor: torch.Tensor, inputs: BatchAxes) -> Cells:
        rows = []
        for start, stop in pairwise(inputs.placements[IDS,].layout.offsets().tolist()):
            box: list[Any] = [
                slice(start, stop) if axis in self.token_axes else slice(None) for axis in range(self.ndim)
            ]
            if self.pack_axis is not None:
                box[self.pack_axis] = 0
            rows.append(tensor[tuple(box)])
        return as_cells(rows)
