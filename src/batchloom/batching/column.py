"""What a reader makes of one numeric field."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from batchloom.core.errors import BatchError
from batchloom.core.layout import Array, Bools, Layout
from batchloom.core.ragged import Ragged

Form = Literal["python", "numpy", "torch"]


@dataclass(eq=False, slots=True)
class Column:
    """`ragged` holds the rows that have the field; `present` says which those are, if not all."""

    ragged: Ragged
    form: Form = "python"
    present: Bools | None = None
    dtype: torch.dtype | None = None  # What the values collate to, if that is not what they are.


def numbers_column(values: Array, layout: Layout) -> Column:
    """Python or Arrow numbers, given as int64, float64 or bool."""
    return Column(Ragged(torch.from_numpy(values), layout), dtype=torch.float32 if values.dtype.kind == "f" else None)


def cast(ragged: Ragged, dtype: torch.dtype | None) -> Ragged:
    """Change the dtype. Rounding to a float is allowed; overflow and the loss of a fraction are not."""
    values = ragged.values
    if dtype is None or dtype == values.dtype:
        return ragged
    converted = values.to(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        lost = converted.isinf()
        if lost.any():
            lost &= ~values.isinf()
    else:
        lost = converted.double() != values.double()
    if lost.any():
        first = int(lost.nonzero()[0])
        raise BatchError(
            f"{dtype} cannot hold the value {values[first].item()}. Fix the row, or choose a dtype with Field(dtype=).",
            position=ragged.layout.row_of(first),
        )
    return Ragged(converted, ragged.layout)
