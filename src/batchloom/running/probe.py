"""Finding output axes by experiment: a row or two of a batch run again without padding, and sizes are compared.

The probe only ever narrows, so it cannot pass the model's last position.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from itertools import combinations, count
from typing import Any, NamedTuple

import numpy as np
import torch

from batchloom.batching.names import IDS
from batchloom.core.errors import BatchError
from batchloom.core.tree import Path, name_of
from batchloom.running.axes import Axis, Frame, TensorRule
from batchloom.running.packed_axes import PackedRule


class Kind(enum.Enum):
    """Outputs that are not tensors with a row axis."""

    ROW_LIST = enum.auto()  # A list with one entry a row.
    SHARED = enum.auto()  # The same for every batch, such as `None`.
    PER_BATCH = enum.auto()  # Only a batch of one row can say what it is for that row.


Rule = TensorRule | PackedRule | Kind


class Sighting(NamedTuple):
    """One output in one run."""

    value: Any
    frame: Frame


def choose_rows(frame: Frame) -> list[list[int]]:
    """Batches of one row repeated, such that every padded axis moves, and no two axes move alike."""
    lengths = [frame.lengths(group[0]) for group in frame.padded_groups]
    widths = [frame.widths[group[0]] for group in frame.padded_groups]
    rows: list[int] = []
    for own, width in zip(lengths, widths, strict=True):
        if not any(own[row] < width for row in rows):
            # The shortest row has the most padding to show, but many models cannot run an empty one.
            rows.append(int(np.where(own == 0, width - 0.5, own).argmin()))
    for (first, first_width), (second, second_width) in combinations(zip(lengths, widths, strict=True), 2):
        if first_width == second_width and all(first[row] == second[row] for row in rows):
            rows.append(int((first != second).argmax()))
    taken = {frame.num_rows}
    if frame.pack_width is not None:
        # A row that has others before it, and whose tokens cannot be mistaken for a count of rows.
        tokens = frame.lengths(((IDS,), 0))
        rows.insert(0, max(range(frame.num_rows), key=lambda row: (tokens[row] > 1, row > 0, -tokens[row])))
        taken.add(frame.pack_width // max(int(tokens[rows[0]]), 1))
    rows = rows or [0]
    taken.update(int(own[rows[0]]) for own in lengths)
    # Two or more copies, since `squeeze()` would hide a row axis of one.
    copies = next(number for number in count(2) if number not in taken)
    return [[rows[0]] * copies, *([row, row] for row in rows[1:])]


def is_row_list(sightings: Sequence[Sighting]) -> bool:
    return all(isinstance(value, (list, tuple)) and len(value) == frame.num_rows for value, frame in sightings)


def find_rule(path: Path, sightings: Sequence[Sighting]) -> Rule:
    """The rule that explains an output in the batch (the first sighting) and in the probes."""
    values = [value for value, _ in sightings]
    if is_row_list(sightings):
        return Kind.ROW_LIST
    if not all(map(torch.is_tensor, values)):
        # Two equal numbers prove nothing: a batch's maximum is often that of one row.
        is_constant = all(isinstance(value, (type(None), str, bytes, tuple, list, dict)) for value in values)
        return Kind.SHARED if is_constant and all(value == values[0] for value in values) else Kind.PER_BATCH
    ndim = values[-1].ndim
    if len(values) == 1:  # The model could not take a second row, so there is nothing to compare with.
        return TensorRule(0, (None,) * (ndim - 1)) if values[0].shape[:1] == (1,) else Kind.PER_BATCH
    if sightings[0].frame.pack_width is not None and (packed := PackedRule.find(values, [s.frame for s in sightings])):
        return packed
    for folded in (False, True):
        rules = [TensorRule(axis, (None,) * (ndim - (not folded)), folded) for axis in range(ndim)]
        rules = [rule for rule in rules if _is_row_axis(rule, sightings)]
        if len(rules) == 1:
            axes = tuple(_follow(sizes, sightings) for sizes in _sizes(rules[0], sightings))
            if _UNEXPLAINED in axes:
                raise needs_lengths(path, rules[0], axes.index(_UNEXPLAINED))
            return TensorRule(rules[0].row_axis, axes, folded)
        if rules:
            break
    return Kind.PER_BATCH


def _sizes(rule: TensorRule, sightings: Sequence[Sighting]) -> list[tuple[int, ...]]:
    """For each axis of a row, its size in every sighting."""
    views = [rule.rows_first(value, frame.num_rows) for value, frame in sightings]
    return list(zip(*(view.shape[1:] for view in views if view is not None), strict=True))


def _is_row_axis(rule: TensorRule, sightings: Sequence[Sighting]) -> bool:
    if any(rule.rows_first(value, frame.num_rows) is None for value, frame in sightings):
        return False
    if not rule.folded:
        return True
    if len({value.ndim for value, _ in sightings}) > 1:
        return False
    whole = tuple(value.shape[rule.row_axis] for value, _ in sightings)
    each = _sizes(rule, sightings)[rule.row_axis]
    return _follow(whole, sightings) is _UNEXPLAINED and _follow(each, sightings) is not _UNEXPLAINED


_UNEXPLAINED: Any = object()


def _follow(sizes: tuple[int, ...], sightings: Sequence[Sighting]) -> Axis:
    if len(set(sizes)) == 1:
        return None
    for axis, *_ in sightings[0].frame.padded_groups:
        if sizes == tuple(frame.widths.get(axis) for _, frame in sightings):
            return axis
    return _UNEXPLAINED  # type: ignore[no-any-return]


def needs_lengths(path: Path, rule: TensorRule, place: int) -> BatchError:
    entries = ["lengths" if axis == place else "None" for axis in range(len(rule.axes))]
    entries.insert(rule.row_axis, "'row'")
    return BatchError(
        f"axis {entries.index('lengths')} of this output changes size from batch to batch, but follows no input field, "
        "so its padding cannot be told from its values. Give it a lengths function, which takes the batch and returns "
        f"each row's length: axes={{{name_of(path)!r}: ({', '.join(entries)})}}.",
        field=name_of(path),
    )
