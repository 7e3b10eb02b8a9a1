"""The general path from rows to a batch, for any fields and any options. Every refusal of a row comes from here.

A collator runs its steps in this order: `read_entries`, `align`, `limit_lengths`, `mark_packed`, `assemble`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from batchloom.batching.batch import Batch, Meta
from batchloom.batching.column import Column, report_rounding
from batchloom.batching.field import Field, MediaField, field_for, is_among, optional_advice, wants_numbers
from batchloom.batching.joins import (
    EDGES_PROBLEM,
    Listed,
    check_offsets,
    is_undeclared_edge_list,
    read_list,
    rows_to_join,
)
from batchloom.batching.names import (
    DECODER,
    IDS,
    LABELS,
    MASK,
    PER_TOKEN,
    PIXEL_MASK,
    POSITIONS,
    TOKEN_POSITIONS,
    label_alias,
)
from batchloom.batching.placement import Placement
from batchloom.batching.reading import Rows, among, as_objects, raw_columns, read_column
from batchloom.batching.shapes import check_shapes, fill_absent
from batchloom.core.errors import BatchError, ShapeError, phrase, warn
from batchloom.core.layout import Ints, Layout, ranges
from batchloom.core.ragged import Ragged, fill_value
from batchloom.core.tree import Path, name_of, nest

TOO_LONG_ADVICE = "Shorten the row, raise max_length, or cut such rows with overflow='truncate'."


@dataclass(eq=False, slots=True)
class Entry:
    """A numeric field on its way into a batch."""

    ragged: Ragged
    vary: tuple[int, ...]
    field: Field
    placement: Placement
    is_tokens: bool = False
    follows_tokens: bool = False
    is_target: bool = False


class Read(NamedTuple):
    """The rows' fields: those that become one tensor, those that become a list, and the others."""

    entries: dict[Path, Entry]
    lists: dict[Path, tuple[list[Any], Listed]]
    meta: Meta


def read_entries(rows: Rows, fields: Mapping[str, Field], pads: Mapping[str, float]) -> Read:
    """`pads` has the padding value of each name that does not pad with 0."""
    columns = dict(raw_columns(rows, fields))
    _add_declared(fields, columns, len(rows))
    alias = (label_alias([str(path[0]) for path in columns if len(path) == 1]),)
    entries, lists, objects = {}, {}, []
    for source, values in columns.items():
        path = (LABELS,) if source == alias else source
        if field_for(fields, source).join == "list":
            listed = read_list(as_objects(values), source, fields)
            # A model takes any labels that are not `None` as a reason to compute its loss.
            if path != (LABELS,) or any(own is not None for own in listed[0]):
                lists[path] = listed
            continue
        try:
            entry = _read_field(values, path, field_for(fields, source), pads, columns.get((IDS,)))
        except BatchError as error:
            error.field = error.field or name_of(source)
            raise
        if entry is None:
            objects.append((source, as_objects(values)))
        else:
            entry.placement.source = source
            entries[path] = entry
    meta = Meta(objects)
    if len(meta) < len(objects):
        raise BatchError("a field with a dot in its name has the same dotted name as a nested one. Rename it.")
    for path, entry in entries.items():
        if entry.field.offset_by is not None:
            _count_offsets(path, entry, entries, fields)
    return Read(entries, lists, meta)


def _count_offsets(path: Path, entry: Entry, entries: dict[Path, Entry], fields: Mapping[str, Field]) -> None:
    name = str(entry.field.offset_by)
    other = next((other for other in entries.values() if name_of(other.placement.source or ()) == name), None)
    if other is None and field_for(fields, tuple(name.split("."))).join == "concat":
        counts = np.zeros(len(entry.ragged), np.int64)
    elif other is not None and other.placement.join_axis is not None:
        counts = other.ragged.layout.shapes[:, other.placement.join_axis]
    elif other is not None and not other.ragged.layout.ndim and not other.ragged.values.is_floating_point():
        counts = other.ragged.values.long().numpy().copy()
    else:
        problem = f"offset_by= names {name!r}, which is neither a field with join='concat' nor a whole number a row."
        raise BatchError(f"{problem} Declare it, or correct the name.", field=name_of(path))
    try:
        check_offsets(entry.ragged, counts, name)
    except BatchError as error:
        error.field = name_of(path)
        raise
    entry.placement.counts = counts


def _add_declared(fields: Mapping[str, Field], columns: dict[Path, Any], num_rows: int) -> None:
    """A declared field that no row has is missing from them all, or else its name is misspelt."""
    for name, field in fields.items():
        if field.meta or is_among(name, columns):
            continue
        path: Path = tuple(name.split("."))
        blank_parent = next((known for known in columns if path[: len(known)] == known), None)
        if any(field_for(fields, path[:end]).join == "list" for end in range(1, len(path))):
            continue
        if field.shape is not None or field.mask is not None or (field.join == "list" and field.optional):
            if blank_parent is not None and all(value is None for value in as_objects(columns[blank_parent])):
                del columns[blank_parent]
            columns[path] = [None] * num_rows
        elif not field.may_be_absent:
            warn(f"fields= names {name!r}, but the rows have only {[name_of(path) for path in columns]}.")


def _read_field(values: Any, path: Path, field: Field, pads: Mapping[str, float], ids: Any) -> Entry | None:
    if field.meta:
        return None
    column = read_column(values, field.dtype)
    if column is None:
        if field == Field() or any(value is not None for value in as_objects(values)):
            _refuse_tensor_options(values, field)
            return None
        if field.may_be_absent and field.shape is None:
            return None
        column = _absent_column(len(values), field, path)
    if column.is_rounded:
        report_rounding(name_of(path))
    present = column.present
    if present is not None and isinstance(values, list) and field == Field() and _may_be_text(column, path):
        return None
    if present is not None and not field.may_be_absent:
        raise BatchError(
            f"missing or None, but the field is numeric. {optional_advice()}", position=int(present.argmin())
        )
    pad = pads.get(str(path[-1]), 0) if field.pad is None else field.pad
    if field.join == "concat":
        ragged = rows_to_join(column, field)
        placement = Placement(ragged.layout, (), pad, form=column.form, present=present, join_axis=field.axis)
        return Entry(ragged, (), field, placement.but(vanishes=field.shape is None))
    shapes = column.ragged.layout.shapes
    if is_undeclared_edge_list(path, field) and (shapes != shapes[0]).any():
        raise BatchError(EDGES_PROBLEM)
    if path == (POSITIONS,) and field.varying is None and _has_tokens_last(column, ids):
        field = replace(field, token_axis=1)
    try:
        ragged, vary = check_shapes(column, field)
    except BatchError as error:
        raise among(error, present) from None
    if present is not None:
        fill_value(pad, ragged.values.dtype)
        ragged = fill_absent(ragged, present, vary, pad)
    vanishes = isinstance(field, MediaField)
    return Entry(
        ragged, vary, field, Placement(ragged.layout, (), pad, form=column.form, present=present, vanishes=vanishes)
    )


def _has_tokens_last(positions: Column, ids: Any) -> bool:
    """Whether a token has several positions, such as a time, a height and a width."""
    tokens = None if ids is None or positions.ragged.layout.ndim != 2 else read_column(ids)
    return tokens is not None and np.array_equal(positions.ragged.layout.shapes[:, 1:], tokens.ragged.layout.shapes)


def _may_be_text(column: Column, path: Path) -> bool:
    """Empty lists beside `None` could be of strings. If other batches show numbers, the loader refuses this one."""
    is_known = path[-1] in (LABELS, *PER_TOKEN, *DECODER)
    return column.form == "python" and not column.ragged.values.numel() and not is_known


def _refuse_tensor_options(values: Any, field: Field) -> None:
    """Objects go to `meta`, unless the field's options only make sense for numbers."""
    if wants_numbers(field):
        position, value = next((row, value) for row, value in enumerate(as_objects(values)) if value is not None)
        raise BatchError(
            f"holds a {type(value).__name__} that is not numbers, but its Field has options for a tensor. "
            f"Convert the values, or use {phrase('Field(meta=True)')}.",
            position=position,
        )


def _absent_column(num_rows: int, field: Field, path: Path) -> Column:
    """A column that no row has. It holds one blank row of the declared shape, which no row points to."""
    shape = [size or 0 for size in field.shape or ()]
    dtype = field.dtype or (torch.int64 if path[-1] in (IDS, LABELS) else torch.float32)
    ragged = Ragged(torch.zeros(int(np.prod(shape)), dtype=dtype), Layout.uniform(1, shape))
    return Column(ragged, "torch", np.zeros(num_rows, bool))


def align(
    entries: dict[Path, Entry], left: bool, multiple: int, has_decoder: bool, not_per_token: Collection[Path]
) -> None:
    """Give each field its sequence axis, side and rounding, and note which fields have one entry for each token."""
    for path, entry in entries.items():
        if entry.placement.vanishes or entry.placement.join_axis is not None:
            continue
        tokens = entries.get((*path[:-1], IDS)) or entries.get((IDS,))
        axis = 0 if tokens is None else max(tokens.ragged.layout.ndim - 1, 0)
        shapes, placement = entry.ragged.layout.shapes, entry.placement
        for_decoder = path[-1] in DECODER or (has_decoder and path[-1] == LABELS)
        follows_tokens = entry.follows_tokens = (
            not for_decoder and path not in not_per_token and tokens is not None and _follows(entry, tokens, path)
        )
        is_target = entry.is_target = for_decoder or (not follows_tokens and path[-1] == LABELS and tokens is not None)
        if is_target or entry.field.token_axis is not None:
            axis = entry.field.token_axis or 0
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
    depth, token_axis = theirs.shape[1], entry.field.token_axis
    if token_axis is not None:
        own, theirs, depth = own[:, [token_axis]], theirs[:, -1:], min(depth, 1)
    if own.shape[1] < depth or not depth:
        return False
    if entry.placement.present is None and own.shape == theirs.shape and own.tobytes() == theirs.tobytes():
        return True
    differs = (own[:, :depth] != theirs).any(axis=1)
    if entry.placement.present is not None:
        differs &= entry.placement.present
    if not differs.any():
        is_per_token = token_axis is not None or (path[-1] in (LABELS, *PER_TOKEN) and depth - 1 in entry.vary)
        if entry.placement.present is not None and is_per_token:
            _give_absent_rows_their_length(entry, tokens)
        return True
    if token_axis is not None or (path[-1] in PER_TOKEN and own.shape[1] == depth):
        own, row = entry.ragged.layout.shapes, int(differs.argmax())
        raise ShapeError(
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
        first = max((entry.field.token_axis or 0) + 1 - theirs.ndim, 0)
        shapes[:, first : first + theirs.ndim] = theirs.shapes
        widened = Layout(shapes)
        entry.ragged = Ragged.unpad(entry.ragged.pad(entry.placement.pad, widened.widths()), widened)


def limit_lengths(entries: dict[Path, Entry], max_length: int | None, truncate: bool, left: bool) -> list[int]:
    """Refuse or cut the rows that have more than `max_length` tokens. Returns the positions of those cut.

    With `left`, inputs lose their start. A decoder's target always loses its end.
    """
    cut: set[int] = set()
    if max_length is None:
        return []
    if left and not any(path[-1] == IDS for path in entries):
        _refuse_to_cut_vectors(entries, max_length)
    for path, entry in sorted(entries.items(), key=lambda item: item[0][-1] != IDS):
        axis = entry.placement.sequence_axis
        if not entry.is_tokens or axis is None:
            continue
        lengths = entry.ragged.layout.shapes[:, axis]
        too_long = np.flatnonzero(lengths > max_length).tolist()
        if too_long and not truncate:
            raise BatchError(
                f"length {lengths[too_long[0]]}, but max_length is {max_length}. {TOO_LONG_ADVICE}",
                field=name_of(path),
                position=too_long[0],
            )
        if too_long:
            if left and path == (IDS,):
                _lower_positions(entries, (lengths - max_length).clip(0))
            entry.ragged = entry.ragged.clip(axis, max_length, left and not entry.is_target)
            cut.update(too_long)
    return sorted(cut)


def _refuse_to_cut_vectors(entries: dict[Path, Entry], max_length: int) -> None:
    """Beside a session's events, a field of one length is such as the user's features, or a label for each item."""
    sizes = {
        path: np.unique(entry.ragged.layout.shapes[:, entry.placement.sequence_axis])
        for path, entry in entries.items()
        if entry.is_tokens and entry.placement.sequence_axis is not None
    }
    varying = next((path for path, own in sizes.items() if len(own) > 1), None)
    for path, own in sizes.items() if varying else ():
        field = entries[path].field
        if len(own) == 1 and own[0] > max_length and (field.varying, field.shape, field.mask) == (None, None, None):
            shape = tuple(entries[path].ragged.layout.shapes[0].tolist())
            raise BatchError(
                f"has {own[0]:,} entries in every row, while {name_of(varying or ())!r} varies, so it may be no "
                f"sequence. Declare Field(shape={shape}) to keep it whole, or Field(vary=(0,)) to cut it too.",
                field=name_of(entries[path].placement.source or path),
            )


def _lower_positions(entries: dict[Path, Entry], lost: Ints) -> None:
    """The positions of tokens, once each row has lost so many at its start. A negative one marks no token."""
    for name in sorted(TOKEN_POSITIONS):
        if (entry := entries.get((name,))) is not None:
            values, layout = entry.ragged.values, entry.ragged.layout
            by = torch.from_numpy(np.repeat(lost, np.diff(layout.offsets()))).to(values.dtype) * (values >= 0)
            if (is_lost := (values >= 0) & (values < by)).any():
                problem = "points at a token that truncation_side='left' cuts off. Raise max_length, or drop the row."
                raise BatchError(problem, field=name, position=layout.row_of(int(is_lost.int().argmax())))
            entry.ragged = Ragged(values - by, layout)


def require_packable(entries: dict[Path, Entry], ndim: int) -> Entry:
    """The tokens, once the rows' own positions and attention mask are gone, which would join the rows."""
    tokens = entries.get((IDS,))
    if tokens is None or tokens.ragged.layout.ndim != ndim:
        each = "row" if ndim == 1 else "choice"
        raise BatchError(f"pack=True needs one list of token ids in each {each}. Tokenise the rows first.", field=IDS)
    if (positions := entries.get((POSITIONS,))) is not None and not positions.field.token_axis:
        del entries[POSITIONS,]
        lengths = tokens.ragged.layout.as_levels()[-1]
        if (odd := positions.ragged.values.numpy() != ranges(np.zeros_like(lengths), lengths)).any():
            problem = "does not count up from 0, as the positions of a packed row must. Leave it out, or do not pack."
            raise BatchError(problem, field="position_ids", position=tokens.ragged.layout.row_of(int(odd.argmax())))
    if (mask := entries.pop((MASK,), None)) is not None and not (kept := mask.ragged.values.numpy() != 0).all():
        position = mask.ragged.layout.row_of(int(kept.argmin()))
        problem = "has zeros, but a pack has no mask to hide them. Tokenise without padding."
        raise BatchError(problem, field=MASK, position=position)
    for entry in entries.values():
        entry.placement.left = False
    return tokens


def mark_packed(entries: dict[Path, Entry]) -> None:
    """Pack the fields that have one entry a token."""
    tokens = require_packable(entries, 1)
    for entry in entries.values():
        if entry.follows_tokens and entry.ragged.layout.levels is None:
            shapes, axis = entry.ragged.layout.shapes, entry.field.token_axis or 0
            others = np.delete(shapes, axis, 1)
            is_whole = np.array_equal(shapes[:, [axis]], tokens.ragged.layout.shapes)
            entry.placement.packed = is_whole and bool((others == others[0]).all())


def assemble(entries: dict[Path, Entry], lists: dict[Path, tuple[list[Any], Listed]]) -> Batch:
    """Pad or join each field, and add the masks and indices."""
    tensors: dict[Path, Any] = {}
    placements: dict[Path, Placement] = {}
    for path, entry in entries.items():
        placement = placements[path] = entry.placement
        placement.layout = entry.ragged.layout
        placement.widths = placement.narrowest()
        try:
            tensors[path] = placement.place(entry.ragged)
        except BatchError as error:
            raise BatchError(f"{error.problem} Use Field(pad=) or Field(dtype=).", field=name_of(path)) from None
        has_own = entry.field.mask == PIXEL_MASK and (PIXEL_MASK,) in entries  # The processor may have padded already.
        masks = [] if entry.field.mask is None or has_own else [(entry.field.mask, entry.vary)]
        if path[-1] == IDS and placement.widths and (*path[:-1], MASK) not in entries and entry.field.mask != MASK:
            masks.append((MASK, tuple(range(len(placement.widths)))))
        made = {name: _mask(placement, axes) for name, axes in (() if placement.packed else masks)}
        made |= {} if entry.field.index is None else {entry.field.index: _index(placement)}
        for name, (tensor, its_placement) in made.items():
            beside, what = (*path[:-1], name), "index" if name == entry.field.index else "mask"
            if beside in entries or beside in tensors or beside in lists:
                raise BatchError(f"its {what} is to be named {name!r}, but that name is taken.", field=name_of(path))
            tensors[beside], placements[beside] = tensor, its_placement
    batch = Batch(nest([*tensors.items(), *((path, values) for path, (values, _) in lists.items())]))
    batch.known_lists = {path: listed for path, (_, listed) in lists.items()}
    batch.known_placements = placements
    if (IDS,) in placements and placements[IDS,].layout.ndim == 1:
        for name in TOKEN_POSITIONS & batch.keys():
            if (name,) in placements:
                placements[name,].raised_by = np.zeros(len(placements[IDS,].layout), np.int64)
    return batch.with_moved_positions()


def _mask(placement: Placement, axes: tuple[int, ...]) -> tuple[torch.Tensor, Placement]:
    """1 at the real positions along `axes`, and 0 elsewhere."""
    layout, sequence_axis = placement.layout, placement.sequence_axis
    if len(axes) < layout.ndim:
        levels = layout.levels[: len(axes)] if layout.levels and axes == tuple(range(len(axes))) else None
        layout = Layout(layout.shapes[:, list(axes)], levels)
        sequence_axis = axes.index(sequence_axis) if sequence_axis in axes else None
    widths = tuple(placement.widths[axis] for axis in axes)
    made = Placement(layout, widths, 0, sequence_axis, placement.left, placement.multiple, derived=True)
    real = made.mask()
    if placement.present is not None:
        real[~placement.present] = False
    return torch.from_numpy(real.astype(np.int64)), made


def _index(joined: Placement) -> tuple[torch.Tensor, Placement]:
    """For each entry of a joined field, the position of its row."""
    layout = Layout(joined.layout.shapes[:, [joined.join_axis or 0]])
    total, ones = int(layout.shapes.sum()), np.ones(len(layout), np.int64)
    made = joined.but(layout=layout, widths=(total,), join_axis=0, counts=ones, form="torch", source=None, derived=True)
    return made.place(Ragged(torch.zeros(total, dtype=torch.int64), layout)), made
