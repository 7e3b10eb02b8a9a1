"""Where each row lies in one of a batch's tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from batchloom.batching.column import Form
from batchloom.core.layout import Bools, Ints, Layout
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

    @classmethod
    def whole(cls, tensor: torch.Tensor) -> Placement:
        """The placement of a tensor without padding."""
        return cls(Layout.uniform(len(tensor), tensor.shape[1:]), tuple(tensor.shape[1:]))

    @property
    def left_axis(self) -> int | None:
        return self.sequence_axis if self.left else None

    def fits(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor.shape == (len(self.layout), *self.widths)

    def narrowest(self) -> tuple[int, ...]:
        widths = self.layout.widths()
        if self.multiple > 1 and self.sequence_axis is not None:
            widths[self.sequence_axis] = round_up(widths[self.sequence_axis], self.multiple)
        return tuple(widths)

    def place(self, ragged: Ragged) -> torch.Tensor:
        return ragged.pad(self.pad, self.widths, self.left_axis)

    def extract(self, tensor: torch.Tensor) -> Ragged:
        return Ragged.unpad(tensor.detach().cpu(), self.layout, self.left_axis)

    def mask(self) -> Bools:
        return self.layout.mask(self.widths, self.left_axis)

    def positions(self) -> tuple[int, int]:
        """How many positions are real, and how many there are."""
        return int(self.layout.offsets()[-1]), len(self.layout) * math.prod(self.widths)

    def select(self, tensor: torch.Tensor, indices: Ints, multiple: int | None) -> tuple[torch.Tensor, Placement]:
        """Some of the rows, no wider than they need to be."""
        chosen = replace(
            self,
            layout=self.layout.take(indices),
            present=None if self.present is None else self.present[indices],
            multiple=self.multiple if multiple is None or self.multiple == 1 else multiple,
        )
        chosen.widths = chosen.narrowest()
        if any(new > old for new, old in zip(chosen.widths, self.widths, strict=True)):
            return chosen.place(self.extract(tensor).take(indices)).to(tensor.device), chosen
        box = [
            slice(old - new, None) if axis == self.left_axis else slice(new)
            for axis, (new, old) in enumerate(zip(chosen.widths, self.widths, strict=True))
        ]
        return tensor[(slice(None), *box)].index_select(0, torch.from_numpy(indices).to(tensor.device)), chosen

    def values(self, tensor: torch.Tensor) -> list[Any]:
        """Each row's value, in the form in which it came."""
        ragged = self.extract(tensor)
        values: Sequence[Any]
        if self.form == "python" or self.layout.levels is not None:
            values = ragged.tolist()
        else:
            values = [ragged[row] for row in range(len(ragged))]
            if self.form == "numpy" and tensor.dtype != torch.bfloat16:
                values = [value.numpy() for value in values]
        present = np.ones(len(values), bool) if self.present is None else self.present
        return [value if has else None for value, has in zip(values, present, strict=True)]
