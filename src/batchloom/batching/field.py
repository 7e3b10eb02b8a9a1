"""Options for one field."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from batchloom.batching.names import LABEL_ALIASES, LABELS
from batchloom.core.errors import BatchError
from batchloom.core.tree import Path, name_of


@dataclass(frozen=True, kw_only=True)
class Field:
    """How to collate one field, where the defaults do not fit.

        Field(shape=(577, 768), optional=True, mask="image_mask")
        Field(vary=(1, 2), mask="pixel_mask")

    Args:
        shape: Each row's shape; `None` in it marks an axis that may vary.
        vary: The axes of a row's value that may differ between rows.
        optional: Rows may lack the field. They are filled with `pad`.
        mask: The name of a mask to add beside the field. It spans the rows and the varying axes.
        pad: The value to pad with.
        dtype: The dtype of the tensor.
        side: Where to pad, overriding the collator's `padding_side`.
        meta: Send the field to `batch.meta` untouched.
    """

    shape: Sequence[int | None] | None = None
    vary: Sequence[int] | None = None
    optional: bool = False
    mask: str | None = None
    pad: float | None = None
    dtype: torch.dtype | None = None
    side: str | None = None
    meta: bool = False

    def __post_init__(self) -> None:
        for name in ("shape", "vary"):
            value = getattr(self, name)
            if value is not None:
                object.__setattr__(self, name, (value,) if isinstance(value, int) else tuple(value))
        if self.dtype is not None and not isinstance(self.dtype, torch.dtype):
            raise BatchError(f"Field(dtype=) takes a torch dtype such as torch.float64, but got {self.dtype!r}.")
        if self.side not in (None, "left", "right"):
            raise BatchError(f"Field(side=) is 'left' or 'right', but got {self.side!r}.")


DEFAULT_FIELD = Field()


def field_for(fields: Mapping[str, Field], path: Path) -> Field:
    """The options for a path: its own, or else those of its nearest ancestor."""
    if fields:
        for end in range(len(path), 0, -1):
            if (field := fields.get(name_of(path[:end]))) is not None:
                return field
        if len(path) == 1 and path[0] in LABEL_ALIASES:
            return fields.get(LABELS, DEFAULT_FIELD)
    return DEFAULT_FIELD
