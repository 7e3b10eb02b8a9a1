"""Options for one field."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from batchloom.batching.names import LABEL_ALIASES, LABELS
from batchloom.core.errors import BatchError, phrase
from batchloom.core.tree import Path, is_under, name_of


@dataclass(frozen=True, kw_only=True)
class Field:
    """How to collate one field, where the defaults do not fit.

        Field(shape=(577, 768), optional=True, mask="image_mask")
        Field(vary=(1, 2), mask="pixel_mask")
        Field(join="concat", axis=1, offset_by="x")

    Args:
        shape: Each row's shape; `None` in it marks an axis that may vary.
        vary: The axes of a row's value that may differ between rows.
        optional: Rows may lack the field. They are filled with `pad`.
        mask: The name of a mask to add beside the field. It spans the rows and the varying axes.
        pad: The value to pad with.
        dtype: The dtype of the tensor.
        side: Where to pad, overriding the collator's `padding_side`.
        meta: Send the field to `batch.meta` untouched.
        join: In place of padding: "concat" puts the rows end to end, and a row may have no entries. "list" gives the
            model a list with one entry a row, whose numbers are tensors.
        axis: The axis of a row's value on which "concat" joins.
        offset_by: For indices into another joined field: each row's are raised by the earlier rows' count of that
            field. It may also name a field that holds each row's count. Negative values stay as they are.
        index: The name of a field to add beside a joined one. It has the row's position for each entry.
        token_axis: The axis of a row's value that has one entry for each token, if it is not the first.
    """

    shape: Sequence[int | None] | None = None
    vary: Sequence[int] | None = None
    optional: bool = False
    mask: str | None = None
    pad: float | None = None
    dtype: torch.dtype | None = None
    side: str | None = None
    meta: bool = False
    join: str | None = None
    axis: int = 0
    offset_by: str | None = None
    index: str | None = None
    token_axis: int | None = None

    def __post_init__(self) -> None:
        for name in ("shape", "vary"):
            value = getattr(self, name)
            if value is not None:
                object.__setattr__(self, name, (value,) if isinstance(value, int) else tuple(value))
        if self.dtype is not None and not isinstance(self.dtype, torch.dtype):
            raise BatchError(f"Field(dtype=) takes a torch dtype such as torch.float64, but got {self.dtype!r}.")
        if self.side not in (None, "left", "right"):
            raise BatchError(f"Field(side=) is 'left' or 'right', but got {self.side!r}.")
        if self.join not in (None, "concat", "list"):
            raise BatchError(f"Field(join=) is 'concat' or 'list', but got {self.join!r}.")
        for name, axis in (("axis", self.axis), ("token_axis", self.token_axis or 0)):
            if type(axis) is not int or axis < 0:
                raise BatchError(f"Field({name}=) counts the axes of a row's value from 0, but got {axis!r}.")
        if self.join != "concat" and (self.axis or self.offset_by or self.index):
            raise BatchError("Field(axis=), offset_by= and index= are for joined fields. Add join='concat'.")
        if self.join and (self.mask or self.side or self.meta or self.token_axis is not None):
            raise BatchError("a Field with join= takes no mask=, side=, meta= or token_axis=. Leave them out.")

    @property
    def varying(self) -> tuple[int, ...] | None:
        """The axes that `vary`, `join` and `token_axis` allow to differ between rows, if any of them is given."""
        own = self.axis if self.join == "concat" else self.token_axis
        if own is None:
            return None if self.vary is None else tuple(self.vary)
        return (*(axis for axis in self.vary or () if axis != own), own)

    @property
    def may_be_absent(self) -> bool:
        return self.optional or self.join == "concat"

    @property
    def is_whole(self) -> bool:
        """Whether a row's value stays in one piece, even if it is a mapping."""
        return self.meta or self.join == "list"


class MediaField(Field):
    """One that a collator has declared for its processor's pictures or sounds."""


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


def wants_numbers(field: Field) -> bool:
    """Whether it has an option that only makes sense for a tensor."""
    return not field.meta and replace(field, optional=False) != DEFAULT_FIELD


def is_among(name: str, paths: Iterable[Path]) -> bool:
    """Whether a name in `fields=` applies to any of these paths."""
    names = (name, *LABEL_ALIASES) if name == LABELS else (name,)
    return any(is_under(path, known) for path in paths for known in names)


def meta_advice() -> str:
    return f"Fix the row, or keep the field from the model with {phrase('Field(meta=True)')}."


def optional_advice() -> str:
    return f"Fix the row, or allow that with {phrase('Field(optional=True)')}."
