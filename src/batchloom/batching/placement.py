"""Where each row lies in one of a batch's tensors, as the collator recorded it or as a mask shows it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from batchloom.batching.column import Form
from batchloom.batching.names import DECODER, IGNORE, LABELS
from batchloom.core.layout import Bools, Ints, Layout, length_mask, offsets_of
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path


def round_up(size: Any, multiple: int) -> Any:
    return -(-size // multiple) * multiple


@dataclass(eq=False, slots=True)
class Placement:
    """All that it takes to undo the padding of one field, or to do it again for other rows."""

    layout: Layout
    widths: tuple[int, ...]
    pad: float = 0
    sequence_axis: int | None = None
    left: bool = False
    multiple: int = 1
    form: Form = "torch"
    present: Bools | None = None
    source: Path | None = None  # The field's name in the rows, if it was renamed.
    derived: bool = False  # Made from the lengths, so not part of any row.
    square: bool = False  # The axis after the sequence axis is one too.
    packed: bool = False  # The tensor has one row, which holds all the rows end to end.
    raised_by: Ints | None = None  # For positions of tokens: the padding before each row's, which they include.
    join_axis: int | None = None  # The tensor has no axis of rows: they lie end to end on this one.
    counts: Ints | None = None  # For joined indices: how many things each row has for them to point at.
    vanishes: bool = False  # Rows that all lack the field make a batch without it.

    @classmethod
    def whole(cls, tensor: torch.Tensor) -> Placement:
        """The placement of a tensor without padding."""
        return cls(Layout.uniform(len(tensor), tensor.shape[1:]), tuple(tensor.shape[1:]))

    def but(self, **changes: Any) -> Placement:
        """`dataclasses.replace`, in a tenth of the time."""
        changed = Placement(*_FIELDS_OF(self))
        for name, value in changes.items():
            setattr(changed, name, value)
        return changed

    @property
    def sequence_axes(self) -> range:
        return (
            range(0) if self.sequence_axis is None else range(self.sequence_axis, self.sequence_axis + 1 + self.square)
        )

    @property
    def left_axes(self) -> Sequence[int]:
        return self.sequence_axes if self.left else ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.widths if self.join_axis is not None else (1 if self.packed else len(self.layout), *self.widths)

    @property
    def shared_axis(self) -> int | None:
        """The axis of a row's value on which all the rows lie end to end, in a pack or in a joined field."""
        return self.sequence_axis or 0 if self.packed else self.join_axis

    def fits(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor.shape == self.shape

    def narrowest(self) -> tuple[int, ...]:
        widths = self.layout.widths()
        if (shared := self.shared_axis) is not None:
            widths[shared] = int(self.layout.shapes[:, shared].sum())
        for axis in self.sequence_axes if self.multiple > 1 else ():
            widths[axis] = round_up(widths[axis], self.multiple)
        return tuple(widths)

    def place(self, ragged: Ragged) -> torch.Tensor:
        if (axis := self.shared_axis) is None:
            return ragged.pad(self.pad, self.widths, self.left_axes)
        values, (whole, widths, real) = self._offset(ragged.values, 1), self._end_to_end(axis)
        if real is not None:
            padded = Ragged(values, self.layout).pad(self.pad, widths)
            values = padded.movedim(axis + 1, 1)[real].movedim(0, axis).reshape(-1)
        return Ragged(values, whole).pad(self.pad, self.widths).view(self.shape)

    def extract(self, tensor: torch.Tensor) -> Ragged:
        if (axis := self.shared_axis) is None:
            return Ragged.unpad(tensor.detach().cpu(), self.layout, self.left_axes)
        whole, widths, real = self._end_to_end(axis)
        values = Ragged.unpad(tensor.detach().cpu().reshape(1, *self.widths), whole).values
        if real is not None:
            padded = values.new_empty((len(self.layout), *widths))
            padded.movedim(axis + 1, 1)[real] = values.view(whole.shapes[0].tolist()).movedim(axis, 0)
            values = Ragged.unpad(padded, self.layout).values
        return Ragged(self._offset(values, -1), self.layout)

    def _end_to_end(self, axis: int) -> tuple[Layout, list[int], torch.Tensor | None]:
        """All the rows as one long row, their widths when padded, and there the real places of the shared axis.

        The last is `None` if the rows' flat values are those of the long row already.
        """
        lengths, whole, widths = self.layout.shapes[:, axis], list(self.widths), list(self.widths)
        whole[axis], widths[axis] = int(lengths.sum()), int(lengths.max(initial=0))
        is_flat = not axis and (len(whole) == 1 or self.layout.offsets()[-1] == math.prod(whole))
        real = None if is_flat else torch.from_numpy(length_mask(lengths, widths[axis], False))
        return Layout.uniform(1, whole), widths, real

    def _offset(self, values: torch.Tensor, sign: int) -> torch.Tensor:
        if self.counts is None:
            return values
        earlier = np.repeat(offsets_of(self.counts)[:-1], np.diff(self.layout.offsets()))
        return torch.where(values < 0, values, values + sign * torch.from_numpy(earlier).to(values.dtype))

    def mask(self) -> Bools:
        if self.shared_axis is None:
            return self.layout.mask(self.widths, self.left_axes)
        ones = Ragged(torch.ones(int(self.layout.offsets()[-1]), dtype=torch.bool), self.layout)
        real: Bools = self.but(pad=0, counts=None).place(ones).numpy()
        return real

    @property
    def is_gone(self) -> bool:
        """Whether a batch of these rows would not have the field."""
        return self.vanishes and self.present is not None and not self.present.any()

    def positions(self) -> tuple[int, int]:
        """How many positions are real, and how many there are."""
        return int(self.layout.offsets()[-1]), math.prod(self.shape)

    def select(self, tensor: torch.Tensor, indices: Ints, multiple: int | None) -> tuple[torch.Tensor, Placement]:
        """Some of the rows, no wider than they need to be."""
        chosen = self.but(
            layout=self.layout.take(indices),
            present=None if self.present is None else self.present[indices],
            raised_by=None if self.raised_by is None else self.raised_by[indices],
            counts=None if self.counts is None else self.counts[indices],
            multiple=self.multiple if multiple is None or self.multiple == 1 else multiple,
        )
        chosen.widths = chosen.narrowest()
        is_wider = any(new > old for new, old in zip(chosen.widths, self.widths, strict=True))
        if self.shared_axis is not None or is_wider:
            return chosen.place(self.extract(tensor).take(indices)).to(tensor.device), chosen
        box = [
            slice(old - new, None) if axis in self.left_axes else slice(new)
            for axis, (new, old) in enumerate(zip(chosen.widths, self.widths, strict=True))
        ]
        return tensor[(slice(None), *box)].index_select(0, torch.from_numpy(indices).to(tensor.device)), chosen

    def raised(self, positions: torch.Tensor, by: Ints) -> torch.Tensor:
        """These positions with other amounts of padding before the rows. A negative one marks no token."""
        assert self.raised_by is not None
        change = torch.from_numpy(by - self.raised_by).to(positions).reshape(-1, *[1] * (positions.ndim - 1))
        return torch.where(positions < 0, positions, positions + change)

    def values(self, tensor: torch.Tensor) -> list[Any]:
        """Each row's value, in the form in which it came."""
        ragged = self.extract(tensor if self.raised_by is None else self.raised(tensor, 0 * self.raised_by))
        values: Sequence[Any]
        if self.form == "python" or self.layout.levels is not None:
            values = ragged.tolist()
        else:
            values = [ragged[row] for row in range(len(ragged))]
            if self.form == "numpy" and tensor.dtype != torch.bfloat16:
                values = [value.numpy() for value in values]
        present = np.ones(len(values), bool) if self.present is None else self.present
        return [value if has else None for value, has in zip(values, present, strict=True)]


_FIELDS_OF = attrgetter(*(field.name for field in fields(Placement)))


def from_mask(mask: torch.Tensor) -> Placement | None:
    """The placement that a 2-D attention mask describes. Zeros between real tokens count as part of the row."""
    if mask.ndim != 2 or not mask.numel() or mask.is_meta:
        return None
    real = (mask != 0).cpu().numpy()
    width, filled = real.shape[1], real.any(axis=1)
    left = bool(real[filled, -1].all() and not real[filled, 0].all())
    lengths = (width - (real if left else real[:, ::-1]).argmax(axis=1)) * filled
    return Placement(Layout(lengths.astype(np.int64)[:, None]), (width,), sequence_axis=0, left=left)


def from_positions(positions: torch.Tensor) -> Placement | None:
    """The placement of a pack, if these `position_ids` are one row in which they start again."""
    if positions.is_meta:
        return None
    starts = np.flatnonzero((positions == 0).numpy(force=True))
    if positions.ndim != 2 or len(positions) != 1 or len(starts) < 2 or starts[0]:
        return None
    lengths = np.diff(starts, append=positions.numel())
    return Placement(Layout(lengths[:, None]), (positions.numel(),), sequence_axis=0, packed=True)


def like_tokens(path: Path, tensor: torch.Tensor, tokens: Placement | None) -> Placement:
    """For a tensor that other code added: the tokens' placement if it starts with their axes, or else no padding."""
    if tokens is None or path[-1] in DECODER or tensor.is_meta:
        return Placement.whole(tensor)
    depth = len(tokens.widths)
    if tuple(tensor.shape[: depth + 1]) != tokens.shape or (tokens.layout.levels and tensor.ndim > depth + 1):
        return Placement.whole(tensor)
    padding = tensor.detach().cpu()[torch.from_numpy(~tokens.mask())]
    # A decoder's labels can be as wide as the input by chance; then some are real where the input is padding.
    if path[-1] == LABELS and (padding != IGNORE).any():
        return Placement.whole(tensor)
    inner = Layout.uniform(len(tokens.layout), tensor.shape[depth + 1 :]).shapes
    return tokens.but(
        layout=Layout(np.hstack([tokens.layout.shapes, inner]), tokens.layout.levels),
        widths=tuple(tensor.shape[1:]),
        pad=padding.reshape(-1)[0].item() if padding.numel() else IGNORE if path[-1] == LABELS else 0,
        present=None,
        source=None,
        derived=False,
    )
