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
from batchloom.core.errors import NotByRowsError
from batchloom.core.tree import Path, name_of, walk
from batchloom.running.unbatch.axes import AfterPrompt, Axis, BatchAxes, PackedRule, Strided, TensorRule

# Leaves whose `==` gives one answer, which a tensor's does not.
_COMPARABLE = (type(None), str, bytes, int, float, tuple, list, dict)


class UnknownAxisError(NotByRowsError):
    """The axis `rule.axes[place]` of the output at `path` changes size with the batch, but follows no input."""

    path: Path
    rule: TensorRule
    place: int


class NoStrideError(UnknownAxisError):
    """The axis follows an input's length, but by no fixed stride. With `is_wrong`, earlier rows were cut by one."""

    is_wrong = False


class OutputKind(enum.Enum):
    """Outputs that are not tensors with a row axis."""

    ROW_LIST = enum.auto()  # A list with one entry a row.
    SHARED = enum.auto()  # The same for every batch, such as `None`.
    PER_BATCH = enum.auto()  # Only a batch of one row can say what it is for that row.


Rule = TensorRule | PackedRule | OutputKind


class Observation(NamedTuple):
    """One output in one run."""

    value: Any
    inputs: BatchAxes


def choose_rows(inputs: BatchAxes) -> list[list[int]]:
    """The probes, each one row repeated. Every padded axis changes size in one of them, and no two change alike."""
    lengths = [inputs.lengths(group[0]) for group in inputs.padded_groups]
    widths = [inputs.widths[group[0]] for group in inputs.padded_groups]
    rows: list[int] = []
    for own, width in zip(lengths, widths, strict=True):
        if not any(own[row] < width for row in rows):
            # The shortest row has the most padding to show, but many models cannot run an empty one.
            rows.append(int(np.where(own == 0, width - 0.5, own).argmin()))
    for (first, first_width), (second, second_width) in combinations(zip(lengths, widths, strict=True), 2):
        if first_width == second_width and all(first[row] == second[row] for row in rows):
            rows.append(int((first != second).argmax()))
    taken: set[float] = {inputs.num_rows}
    if inputs.pack_width is not None:
        # A row that has others before it, and whose tokens cannot be mistaken for a count of rows.
        tokens = inputs.lengths(((IDS,), 0))
        rows.insert(0, max(range(inputs.num_rows), key=lambda row: (tokens[row] > 1, row > 0, -tokens[row])))
        taken.add(inputs.pack_width // max(int(tokens[rows[0]]), 1))
    joined = [inputs.lengths(group[0]) for group in inputs.joined_groups]
    if joined and not rows:  # The smallest that has entries in every field, and others before it.
        empty, sizes = np.equal(joined, 0).sum(0), np.sum(joined, 0)
        rows.append(min(range(inputs.num_rows), key=lambda row: (empty[row], row == 0, sizes[row])))
    for first, second in combinations([np.ones(inputs.num_rows, np.int64), *joined], 2):
        if first.sum() == second.sum() and all(first[row] == second[row] for row in rows):
            rows.append(int((first != second).argmax()))
    rows = rows or [0]
    taken.update(own.sum() / max(own[rows[0]], 1) for own in joined)
    taken.update(int(own[rows[0]]) for own in lengths)
    # An axis that holds rows times width must move too.
    taken.update(inputs.num_rows * width / max(own[rows[0]], 1) for own, width in zip(lengths, widths, strict=True))
    # Two or more copies, since `squeeze()` would hide a row axis of one.
    copies = next(number for number in count(2) if number not in taken)
    return [[rows[0]] * copies, *([row, row] for row in rows[1:])]


def is_row_list(observations: Sequence[Observation]) -> bool:
    return all(isinstance(value, (list, tuple)) and len(value) == inputs.num_rows for value, inputs in observations)


def find_rule(path: Path, observations: Sequence[Observation], prompt_tokens: int, strides: Sequence[Strided]) -> Rule:
    """The rule that explains an output in the batch (the first observation) and in the probes."""
    values = [value for value, _ in observations]
    if is_row_list(observations):
        return OutputKind.ROW_LIST
    if not all(map(torch.is_tensor, values)):
        # Two equal numbers prove nothing: a batch's maximum is often that of one row.
        is_constant = all(isinstance(value, (type(None), str, bytes, tuple, list, dict)) for value in values) and all(
            isinstance(leaf, _COMPARABLE) for _, leaf in walk(values)
        )
        is_shared = is_constant and all(value == values[0] for value in values)
        return OutputKind.SHARED if is_shared else OutputKind.PER_BATCH
    ndim = values[-1].ndim
    # There is nothing to compare with if the model could not take a second row, or gets all rows as one sequence.
    if len(values) == 1 or (observations[0].inputs.num_rows == 1 and observations[-1].inputs.is_flattened):
        ndim = values[0].ndim
        return TensorRule(0, (None,) * (ndim - 1)) if values[0].shape[:1] == (1,) else OutputKind.PER_BATCH
    if packed := PackedRule.find(values, [inputs for _, inputs in observations]):
        return packed
    for folded in (False, True):
        rules = [TensorRule(axis, (None,) * (ndim - (not folded)), folded) for axis in range(ndim)]
        rules = [rule for rule in rules if _is_row_axis(rule, observations)]
        if len(rules) == 1:
            axes = tuple(
                _follow(sizes, observations, prompt_tokens, strides) for sizes in _sizes(rules[0], observations)
            )
            if _UNEXPLAINED in axes:
                raise needs_lengths(path, rules[0], axes.index(_UNEXPLAINED))
            if folded and axes[rules[0].row_axis] is None and observations[0].inputs.has_joined_fields:
                break  # One value for each joined entry, whose total happens to divide by the number of rows.
            return TensorRule(rules[0].row_axis, axes, folded)
        if rules:
            break
    return OutputKind.PER_BATCH


def _sizes(rule: TensorRule, observations: Sequence[Observation]) -> list[tuple[int, ...]]:
    """For each axis of a row, its size in every observation."""
    views = [rule.rows_first(value, inputs.num_rows) for value, inputs in observations]
    return list(zip(*(view.shape[1:] for view in views if view is not None), strict=True))


def _is_row_axis(rule: TensorRule, observations: Sequence[Observation]) -> bool:
    if any(rule.rows_first(value, inputs.num_rows) is None for value, inputs in observations):
        return False
    if not rule.folded:
        return True
    if len({value.ndim for value, _ in observations}) > 1:
        return False
    whole = tuple(value.shape[rule.row_axis] for value, _ in observations)
    each = _sizes(rule, observations)[rule.row_axis]
    return _follow(whole, observations) is _UNEXPLAINED and _follow(each, observations) is not _UNEXPLAINED


_UNEXPLAINED: Any = object()


def _follow(
    sizes: tuple[int, ...], observations: Sequence[Observation], prompt_tokens: int = 0, strides: Sequence[Strided] = ()
) -> Axis:
    if len(set(sizes)) == 1:
        return None
    batch = observations[0].inputs
    # The runs that showed the strides are of other rows, so an axis without padding may move too.
    for axis in [*(group[0] for group in batch.padded_groups), *(batch.widths if strides else ())]:
        if sizes == tuple(inputs.widths.get(axis) for _, inputs in observations):
            return axis
        if sizes == tuple(inputs.widths.get(axis, 0) + prompt_tokens for _, inputs in observations):
            return AfterPrompt(axis, prompt_tokens)
    fitting = (own for own in strides if sizes == tuple(own.width(inputs) for _, inputs in observations))
    return next(fitting, _UNEXPLAINED)


def needs_lengths(path: Path, rule: TensorRule, place: int) -> UnknownAxisError:
    entries = ["lengths" if axis == place else "None" for axis in range(len(rule.axes))]
    entries.insert(rule.row_axis, "'row'")
    error = UnknownAxisError(
        f"axis {entries.index('lengths')} of this output changes size from batch to batch, but follows no input field, "
        "so its padding cannot be told from its values. Give it a lengths function, which takes the batch and returns "
        f"each row's length: axes={{{name_of(path)!r}: ({', '.join(entries)})}}.",
        field=name_of(path),
    )
    error.path, error.rule, error.place = path, rule, place
    return error
