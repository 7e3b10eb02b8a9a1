"""Which fields are sequences of tokens: those that pad on the left, round up and are cut to `max_length`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from batchloom.batching.field import Field
from batchloom.batching.names import DECODER, IDS, LABELS, PER_TOKEN
from batchloom.batching.placement import Placement
from batchloom.core.errors import BatchError
from batchloom.core.layout import Layout
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, name_of


@dataclass(eq=False, slots=True)
class Entry:
    """A numeric field on its way into a batch."""

    ragged: Ragged
    vary: tuple[int, ...]
    field: Field
    placement: Placement
    is_tokens: bool = False
    follows_tokens: bool = False


def align(
    entries: dict[Path, Entry], left: bool, multiple: int, has_decoder: bool, not_per_token: Collection[Path]
) -> None:
    """Give each field its sequence axis, side and rounding."""
    for path, entry in entries.items():
        tokens = entries.get((*path[:-1], IDS)) or entries.get((IDS,))
        axis = 0 if tokens is None else max(tokens.ragged.layout.ndim - 1, 0)
        shapes, placement = entry.ragged.layout.shapes, entry.placement
        for_decoder = path[-1] in DECODER or (has_decoder and path[-1] == LABELS)
        follows_tokens = entry.follows_tokens = (
            not for_decoder and path not in not_per_token and tokens is not None and _follows(entry, tokens, path)
        )
        is_target = for_decoder or (not follows_tokens and path[-1] == LABELS and tokens is not None)
        if is_target:
            axis = 0
        if axis not in entry.vary:
            continue
        placement.sequence_axis = axis
        on_left = left and not is_target
        placement.left = on_left if entry.field.side is None else entry.field.side == "left"
        is_integer = not entry.ragged.values.dtype.is_floating_point
        entry.is_tokens = follows_tokens or (tokens is None and not has_decoder) or (is_target and is_integer)
        # Vectors of one size, such as soft labels, are no sequence, and rounding them up would change them.
        if multiple > 1:
            is_named = follows_tokens or for_decoder or entry.field.vary is not None
            if is_named or shapes[:, axis].min() < shapes[:, axis].max():
                placement.multiple = multiple


def _follows(entry: Entry, tokens: Entry, path: Path) -> bool:
    """Whether the field has one entry for each token, in every row that has it."""
    if entry is tokens:
        return True
    own, theirs = entry.ragged.layout.shapes, tokens.ragged.layout.shapes
    depth = theirs.shape[1]
    if own.shape[1] < depth or not depth:
        return False
    if entry.placement.present is None and own.shape == theirs.shape and own.tobytes() == theirs.tobytes():
        return True
    differs = (own[:, :depth] != theirs).any(axis=1)
    if entry.placement.present is not None:
        differs &= entry.placement.present
    if not differs.any():
        if entry.placement.present is not None and path[-1] in (LABELS, *PER_TOKEN) and depth - 1 in entry.vary:
            _give_absent_rows_their_length(entry, tokens)
        return True
    if path[-1] in PER_TOKEN and own.shape[1] == depth:
        row = int(differs.argmax())
        raise BatchError(
            f"shape {tuple(own[row].tolist())}, but the row's input_ids have {tuple(theirs[row].tolist())}. "
            "It needs one entry for each token.",
            field=name_of(path),
            position=row,
        )
    return False


def _give_absent_rows_their_length(entry: Entry, tokens: Entry) -> None:
    """Rows that lack a per-token field get padding for each token, so that the field stays as wide as the tokens."""
    layout, theirs = entry.ragged.layout, tokens.ragged.layout
    if layout.levels is None and theirs.levels is None:
        shapes = layout.shapes.copy()
        shapes[:, : theirs.ndim] = theirs.shapes
        widened = Layout(shapes)
        entry.ragged = Ragged.unpad(entry.ragged.pad(entry.placement.pad, widened.widths()), widened)


def limit_lengths(entries: dict[Path, Entry], max_length: int | None, truncate: bool) -> list[int]:
    """Refuse or cut the rows that have more than `max_length` tokens. Returns the positions of those cut."""
    cut: set[int] = set()
    if max_length is None:
        return []
    for path, entry in sorted(entries.items(), key=lambda item: item[0][-1] != IDS):
        axis = entry.placement.sequence_axis
        if not entry.is_tokens or axis is None:
            continue
        lengths = entry.ragged.layout.shapes[:, axis]
        too_long = np.flatnonzero(lengths > max_length).tolist()
        if too_long and not truncate:
            raise BatchError(
                f"length {lengths[too_long[0]]}, but max_length is {max_length}. "
                "Shorten the row, raise max_length, or cut such rows with overflow='truncate'.",
                field=name_of(path),
                position=too_long[0],
            )
        if too_long:
            entry.ragged = entry.ragged.clip(axis, max_length)
            cut.update(too_long)
    return sorted(cut)
