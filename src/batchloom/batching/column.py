"""What a reader makes of one numeric field."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

import torch

from batchloom.core.errors import BatchError, warn
from batchloom.core.layout import Array, Bools, Layout
from batchloom.core.ragged import Ragged

Form = Literal["python", "numpy", "torch"]

# Every float is rounded in its seventh digit, which harms no feature. Where that digit lies at the first decimal or
# before it, the number is likely a time or an id, of which every digit matters. Past 64 bits it is neither.
_MOST_ROUNDING, _LARGEST_ID = 0.05, 2.0**63
ROUNDING_PROBLEM = (
    "its numbers have more digits than their tensor can hold, so times or ids that differ may become equal. "
    "Keep them exact with Field(dtype=torch.float64) or torch.int64, or accept the rounding with torch.float32."
)
_rounded_fields: ContextVar[list[str] | None] = ContextVar("rounded_fields", default=None)


@dataclass(eq=False, slots=True)
class Column:
    """`ragged` holds the rows that have the field; `present` says which those are, if not all."""

    ragged: Ragged
    form: Form = "python"
    present: Bools | None = None
    dtype: torch.dtype | None = None  # What the values collate to, if that is not what they are.
    is_rounded: bool = False  # Whether a value has lost digits that matter, to a dtype that the user did not choose.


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


def loses_digits(exact: Ragged, rounded: Ragged) -> bool:
    """Whether a conversion has changed a number by more than rounding should, or a row's only number to 0."""
    before, after = exact.values, rounded.values
    if before.dtype == after.dtype or not after.is_floating_point() or not after.numel():
        return False
    if not exact.layout.ndim and after.count_nonzero() < before.count_nonzero():
        return True
    low, high = after.aminmax()
    if max(-low.item(), high.item()) * torch.finfo(after.dtype).eps < _MOST_ROUNDING:
        return False
    return bool((((after - before).abs() > _MOST_ROUNDING) & (before.abs() < _LARGEST_ID)).any())


def report_rounding(field: str) -> None:
    """The text is the same for every batch, so Python shows it once for each field."""
    if (fields := _rounded_fields.get()) is None:
        warn(f"field {field!r}: {ROUNDING_PROBLEM}")
    elif field not in fields:
        fields.append(field)


@contextmanager
def collecting_rounded_fields() -> Iterator[list[str]]:
    """The fields that lose digits meanwhile are listed, for the caller to report."""
    token = _rounded_fields.set(fields := list[str]())
    try:
        yield fields
    finally:
        _rounded_fields.reset(token)
