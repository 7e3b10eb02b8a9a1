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
from batchloom.core.layout import Ints, Layout, offsets_of
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, is_under, name_of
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
        tensors = (path for path, leaf in self.batch.leaves() if torch.is_tensor(leaf) and leaf.ndim)
        is_unplaced = self.batch.packing is None and any(path not in self.placements for path in tensors)
        return is_unplaced or bool(self.joined_groups)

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
            if not self.is_shared(axis) and self._padded_lengths(axis).min(initial=width) < width:
                groups.setdefault((self.lengths(axis).tobytes(), width), []).append(axis)
        return [tuple(group) for group in groups.values()]

    def _padded_lengths(self, axis: InputAxis) -> Ints:
        """A row that has no pictures has no padding inside them."""
        placement = self.placements[axis[0]]
        entries = placement.join_axis or 0
        if (placement.join_axis is None and not placement.vanishes) or axis[1] == entries:
            return self.lengths(axis)
        return self.lengths(axis)[self.lengths((axis[0], entries)) > 0]

    def is_shared(self, axis: InputAxis) -> bool:
        """Whether the rows lie end to end on it."""
        return self.placements[axis[0]].shared_axis == axis[1]

    @cached_property
    def joined_axes(self) -> list[InputAxis]:
        return [(path, at.join_axis) for path, at in self.placements.items() if at.join_axis is not None]

    @cached_property
    def joined_groups(self) -> list[tuple[InputAxis, ...]]:
        """The joined axes, grouped likewise. One on which every row has one entry is no different from a row axis."""
        groups: dict[bytes, list[InputAxis]] = {}
        for axis in self.joined_axes:
            if (self.lengths(axis) != 1).any():
                groups.setdefault(self.lengths(axis).tobytes(), []).append(axis)
        return [tuple(group) for group in groups.values()]

    @property
    def groups(self) -> list[tuple[InputAxis, ...]]:
        """All that a probe must tell apart."""
        return [*self.padded_groups, *self.joined_groups]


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
        found = (field, (placement.sequence_axis or placement.join_axis or 0) if axis is None else axis)
        if name_of(field) == name and found in inputs.widths:
            return found
    fields = sorted({name_of(field) for field, _ in inputs.widths})
    raise BatchError(
        f"axes= says that it follows {entry!r}, but the fields with axes are {fields}.", field=name_of(path)
    )


@dataclass(frozen=True)
class PackedRule:
    """For an output that holds the rows end to end, as a pack or a joined field does.

    Attributes:
        follows: For each axis of the output, the input axis whose rows it holds, if any.
        pack_axis: The axis of size one that would hold the rows in a padded batch, if the output has it.
    """

    follows: tuple[InputAxis | None, ...]
    pack_axis: int | None

    @classmethod
    def find(cls, values: Sequence[torch.Tensor], runs: Sequence[BatchAxes]) -> PackedRule | None:
        """The rule, if some axes are as long as the pack or a joined field in every run, and the others do not move."""
        if len({value.ndim for value in values}) > 1:
            return None
        tokens = [] if runs[0].pack_width is None else [((IDS,), 0)]
        candidates = [*(group[0] for group in runs[0].joined_groups), *tokens]
        totals = {tuple(inputs.widths.get(axis, 0) for inputs in runs): axis for axis in candidates}
        sizes = list(zip(*(value.shape for value in values), strict=True))
        follows = tuple(map(totals.get, sizes))
        if not any(follows) or any(len(set(seen)) > 1 and seen not in totals for seen in sizes):
            return None
        ones = (axis for axis, seen in enumerate(sizes[:2]) if set(seen) == {1})
        return cls(follows, next(ones, None) if tokens and tokens[0] in follows else None)

    @classmethod
    def declared(cls, rule: TensorRule, inputs: BatchAxes) -> PackedRule | None:
        """What a declaration for padded batches means where the rows lie end to end."""
        follows = [axis if isinstance(axis, tuple) and inputs.is_shared(axis) else None for axis in rule.axes]
        if not any(follows):
            return None
        if rule.folded:
            return cls(tuple(follows), None)
        return cls((*follows[: rule.row_axis], None, *follows[rule.row_axis :]), rule.row_axis)

    def view(self, value: Any, inputs: BatchAxes) -> torch.Tensor | None:
        if not torch.is_tensor(value) or value.ndim != len(self.follows):
            return None
        has_one_pack = self.pack_axis is None or value.shape[self.pack_axis] == 1
        sizes = ((size, axis) for size, axis in zip(value.shape, self.follows, strict=True) if axis is not None)
        fits = all(
            inputs.is_shared(axis) and inputs.widths[axis] == size if axis in inputs.widths else not size
            for size, axis in sizes
        )
        return value if has_one_pack and fits else None

    def cut(self, _: Path, tensor: torch.Tensor, inputs: BatchAxes) -> Cells:
        boxes: list[list[Any]] = [[slice(None)] * inputs.num_rows for _ in self.follows]
        for place, axis in enumerate(self.follows):
            if axis in inputs.widths:
                boxes[place] = [slice(*span) for span in pairwise(offsets_of(inputs.lengths(axis)).tolist())]
        if self.pack_axis is not None:
            boxes[self.pack_axis] = [0] * inputs.num_rows
        return as_cells([tensor[box] for box in zip(*boxes, strict=True)])
