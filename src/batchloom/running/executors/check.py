"""The check that batching changes nothing: a row's values in a batch are compared with its values alone.

A row of length `l` that is right in a batch of width `w` shows that nothing changes between those two sizes, such as a
rotary scaling or an attention pattern that starts at some width. So the check keeps the sizes that it has covered, and
is due for any batch that spans others. One short row, padded to the widest batch, covers them all at the cost of a row.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from batchloom.batching.names import IDS
from batchloom.core.adapters import swapped
from batchloom.core.compare import agree, difference, is_half
from batchloom.core.errors import dataset_row
from batchloom.core.layout import Ints
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, is_numbers, name_of, split_except_numbers, walk
from batchloom.running.executors.base import CannotBatchError, Executor, Logits, Rows, RowValues
from batchloom.running.executors.forward import ForwardExecutor
from batchloom.running.executors.hidden_padding import HiddenPadding, steps_between
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.unbatch.axes import InputAxis
from batchloom.running.unbatch.infer_axes import choose_rows

_TOKENS: InputAxis = ((IDS,), 0)
_MOST_INDEX_CHECKS = 4
_MOST_LENGTHS = 3
_ROWS_IF_PADDING_IS_READ = 16
# Extra checks, beyond one for each range of sizes, may cost this share of the run plus a few milliseconds.
_SHARE, _FREE_PRODUCTS, _POSITIONS_A_PASS = 0.005, 10**9, 64


class ChangedError(CannotBatchError):
    """A row's values in a batch are not those that it has alone."""


@dataclass
class _ShortRow:
    size: int
    row: PreparedBatch
    alone: RowValues | None = None


class Check:
    """The checks of one rung. `recovery` runs the user's rows, and `executor` those that were altered here."""

    def __init__(self, executor: ForwardExecutor, recovery: Executor) -> None:
        self._executor, self._recovery, self._model = executor, recovery, executor.model
        self._covered: dict[InputAxis, int] = defaultdict(int)  # Bit `n` stands for the step from size `n` to `n + 1`.
        self._ranges: set[int] = set()
        self._fields: set[Path] = set()  # The fields of the rows that have been checked.
        self._hidden = HiddenPadding()
        self._shortest: dict[int, _ShortRow] = {}  # So far, of the rows with at least one token, and at least two.
        self._has_varied = self._has_looked_closer = self._has_nothing_to_compare = False
        self._index_checks = 0
        self._allowance = _FREE_PRODUCTS / max(self._model.weight_count, 1)

    # When to check.

    def is_due(self, batch: PreparedBatch) -> bool:
        window = self._executor.window
        if self._has_nothing_to_compare or batch.failure is not None:
            return False
        sizes = _row_sizes(batch)
        self._note_shortest(batch, sizes)
        largest = int(sizes.max())
        if (len(batch) == 1 and not batch.axes.padded_groups) or (window and largest > window[0]):
            return False  # Such rows run alone.
        self._allowance += _SHARE * largest * len(sizes)
        is_affordable = self._allowance >= largest + _POSITIONS_A_PASS
        is_new_range = not self._ranges or (largest.bit_length() not in self._ranges and is_affordable)
        return bool(self._hidden.gaps(batch) or self._uncovered(batch) or self._with_new_fields(batch)) or is_new_range

    def _with_new_fields(self, batch: PreparedBatch) -> list[int]:
        """For each optional field not yet checked, its smallest row. A text row proves nothing about pictures."""
        placed = batch.axes.placements
        new = (at.present for path, at in placed.items() if at.vanishes and path not in self._fields)
        return [_smallest(_row_sizes(batch) * (True if present is None else present)) for present in new]

    def _note_shortest(self, batch: PreparedBatch, sizes: Ints) -> None:
        for least in (1, 2):
            size = int(sizes[position := _smallest(sizes * (sizes >= least))])
            if size >= least and (least not in self._shortest or size < self._shortest[least].size):
                is_noted = least == 2 and self._shortest[1].size == size
                self._shortest[least] = self._shortest[1] if is_noted else _ShortRow(size, batch.unpadded([position]))

    def _uncovered(self, batch: PreparedBatch) -> list[InputAxis]:
        spans = _spans(batch).items()
        return [
            axis for axis, (own, width) in spans if steps_between(own[_smallest(own)], width) & ~self._covered[axis]
        ]

    def suspect(self, batch: PreparedBatch, rows: Rows) -> int | None:
        """The position of a row with a whole number that points into its padding.

        An argmax that includes the padding is right for most rows, so checking a few would miss it. Where it is wrong,
        its value is a position in the padding.
        """
        for cells in rows.outputs.values() if self._index_checks < _MOST_INDEX_CHECKS else ():
            if isinstance(cells, Ragged) and not cells.layout.ndim and cells.values.dtype == torch.int64:
                values, positions = cells.values.numpy(), _positions(batch, rows)
                for axis, *_ in batch.axes.padded_groups:
                    lengths = batch.axes.lengths(axis)[positions]
                    is_past = values >= lengths
                    if (
                        is_past.any()
                        and (is_past := is_past & (values < batch.axes.widths[axis]) & (lengths > 0)).any()
                    ):
                        self._index_checks += 1
                        return int(positions[np.where(is_past, values, -1).argmax()])
        return None

    # Checking.

    def verify(self, batch: PreparedBatch, results: list[Rows]) -> None:
        """Raise `ChangedError`, or note what the batch has shown."""
        if not any(rows.outputs for rows in results):
            options = self._executor.options  # If anything is kept, a later batch may have it.
            self._has_nothing_to_compare = options.keep == () and not options.wants_loss
            return
        if len(results) > 1:  # It was halved for lack of memory, so the parts are what ran.
            for rows in results:
                part = batch.take(_positions(batch, rows).tolist())
                if len(part) > 1 or part.axes.padded_groups:
                    self.verify(part, [rows])
            return
        self._check_hidden_padding(batch, results)
        # The shortest row so far can stand in for this batch's own, which may be long and costly.
        if self._ranges and self._uncovered(batch):
            self._pad_shortest(batch, results)
            is_covered = not self._uncovered(batch)
        else:
            is_covered = False
        if not is_covered:
            positions = [rows[0] for rows in choose_rows(batch.axes)]
            self.compare_alone(batch, results, positions)
            self._compare_other_lengths(batch, results, positions)
            for axis, (lengths, width) in _spans(batch).items():
                self._covered[axis] |= steps_between(lengths[_smallest(lengths)], width)
        self.compare_alone(batch, results, self._with_new_fields(batch))
        if not self._has_varied and batch.axes.padded_groups and self._pads_rows(batch):
            self._pad_shortest(batch, results, other_amount=True)
        self._ranges.add(int(_row_sizes(batch).max()).bit_length())

    def _check_hidden_padding(self, batch: PreparedBatch, results: list[Rows]) -> None:
        """Check the most padded rows. Then check the narrowest row so far beside the widest, for the sizes between."""
        gaps = self._hidden.gaps(batch)
        self.compare_alone(batch, results, [gap.narrowest for gap in gaps])
        for gap in gaps:
            size, row = gap.earlier or (gap.size, None)
            pair = row and row.after(batch, gap.widest)
            if row and pair and (found := self._attempt(pair, row.row_ids[0])) is not None:
                self._require_same(batch, row.row_ids[0], found, self._run_alone(row))
                self._hidden.cover(gap, size)
            self._hidden.cover(gap, gap.size)

    def compare_alone(self, batch: PreparedBatch, results: list[Rows], positions: Iterable[int]) -> None:
        for position in dict.fromkeys(positions):
            row = batch.row_ids[position]
            rows = next(rows for rows in results if row in rows.row_ids)
            alone = rows.alone.get(row) or self._run_alone(batch.unpadded([position]))
            for short in self._shortest.values():
                short.alone = alone if short.row.row_ids == [row] else short.alone
            self._require_same(batch, row, rows.values(row), alone)
            placed = batch.axes.placements.items()
            self._fields.update(path for path, at in placed if at.present is None or at.present[position])

    def _compare_other_lengths(self, batch: PreparedBatch, results: list[Rows], checked: list[int]) -> None:
        """A model with blocks or strides may be right for lengths that fill them, so one must be odd."""
        if not batch.axes.padded_groups:
            return
        axis = batch.axes.padded_groups[0][0]
        lengths, width = batch.axes.lengths(axis), batch.axes.widths[axis]
        seen = {0, width, *lengths[checked].tolist()}
        needs_odd = not self._has_varied and not (lengths[checked] % 2).any()
        needs_longer = (lengths[checked] == 1).all()  # One token shows too little.
        for position in np.argsort(lengths, kind="stable").tolist():
            length = int(lengths[position])
            is_affordable = len(seen) < _MOST_LENGTHS + 2 and self._allowance >= length + _POSITIONS_A_PASS
            if length not in seen and (is_affordable or needs_longer or (needs_odd and length % 2)):
                seen.add(length)
                needs_odd, needs_longer = needs_odd and not length % 2, False
                self.compare_alone(batch, results, [position])

    def _pads_rows(self, batch: PreparedBatch) -> bool:
        return batch.may_cut and batch.batch.packing is None and self._executor.sees_given_padding

    def _pad_shortest(self, batch: PreparedBatch, results: list[Rows], other_amount: bool = False) -> None:
        """Run the shortest row so far with this batch's padding, and with other values in that padding."""
        # One token attends to nothing else and predicts nothing, so a row with more shows more.
        if (short := self._shortest.get(2)) is None or short.size >= _row_sizes(batch).max():
            short = self._shortest.get(1)
        if short is None:
            return
        shortest = short.row
        alone = short.alone = short.alone or self._run_alone(shortest)
        row, is_coarse = shortest.row_ids[0], alone.is_coarse or is_half(alone.outputs)
        padded: PreparedBatch | None
        if self._pads_rows(batch) and shortest.may_cut:
            padded = shortest.padded_to(self._widths(batch, short.size, other_amount, is_coarse), {})
        elif (padded := shortest.after(batch, int(_row_sizes(batch).argmax()))) is None:
            return
        self._has_varied = True
        fills = self._other_fills(padded, batch)
        with self._as_pad_id(fills.get((IDS,)) if is_coarse else None):
            refilled = self._attempt(padded.padded_to({}, fills), row) if fills else None
        # In float32, a row that is right with other values in its padding needs no second pass.
        if refilled is None or is_coarse or _differing(refilled, alone, None):
            if (plain := self._attempt(padded, row)) is None:
                return
            self._require_same(batch, row, plain, alone, refilled)
            if refilled is not None and _differing(refilled, plain, None) and not self._has_looked_closer:
                # The step reads its padding. That is fine if it looks for the pad id, but one row cannot prove it.
                self._has_looked_closer = True
                self.compare_alone(batch, results, np.argsort(_row_sizes(batch))[:_ROWS_IF_PADDING_IS_READ].tolist())
        for axis, (lengths, width) in _spans(padded).items():
            self._covered[axis] |= steps_between(lengths[-1], width)

    def _as_pad_id(self, fill: float | None) -> AbstractContextManager[None]:
        """A decoder's classifier would take other ids in the padding for text, and that change would hide a leak."""
        if fill is None or not self._model.reads_pad_id or self._model.pad_id is None:
            return nullcontext()
        return swapped(self._model.inner.config, pad_token_id=fill)

    def _widths(self, batch: PreparedBatch, tokens: int, other_amount: bool, is_coarse: bool) -> dict[InputAxis, int]:
        """The batch's widths; or others, since some leaks depend on the amount of padding and not on its values."""
        widths, model = {}, self._model
        limit = min(filter(None, (model.context, model.rope_switch)), default=None)
        for group in batch.axes.padded_groups:
            width, step = batch.axes.widths[group[0]], batch.axes.placements[group[0][0]].multiple
            if other_amount and is_coarse and _TOKENS in group and limit is not None:
                # With more padding, a leak is larger than rounding.
                width = max(width, min(2 * width, limit // step * step))
            elif other_amount and width - step > max(batch.axes.lengths(group[0]).min(), tokens * (_TOKENS in group)):
                width -= step
            widths.update(dict.fromkeys(group, width))
        return widths

    def _other_fills(self, batch: PreparedBatch, beside: PreparedBatch) -> dict[Path, float]:
        """For padded ids, one of the row's own or of the batch `beside` it. For padded floats, one above the row's."""
        fills: dict[Path, float] = {}
        for path in {path for group in batch.axes.padded_groups for path, _ in group}:
            tensor, placement = batch.batch.placements()[path]
            if placement.vanishes:  # A model recognises padding pictures by their being all zeros.
                continue
            own = placement.extract(tensor).values
            if path[-1] == IDS:
                # With the row's last id, it would seem to end earlier. If that is its only id, no mean would move.
                unfit = {placement.pad, *self._model.placeholder_ids, *own[-1:].tolist()}
                theirs = beside.batch.placements().get(path, (own,))[0]
                others = sorted({*own.tolist()} - unfit) or sorted({*theirs.flatten().tolist()} - unfit)
                fills |= {path: others[len(others) // 2]} if others else {}
            elif own.is_floating_point() and placement.pad == 0 and len(own) and "mask" not in name_of(path):
                fills[path] = float(own.nan_to_num(0, 0, 0).abs().max()) + 1
        return fills

    def _run_alone(self, row: PreparedBatch) -> RowValues:
        row = replace(row, is_checked=True)
        if (values := self._attempt(row, row.row_ids[0])) is None:
            # A model that calls `squeeze()` fails on a batch of one. If it fails on this too, the row is named.
            self._recovery.submit(row.unpadded([0, 0]))
            values = list(self._recovery.finished(wait=True))[0].values(row.row_ids[0])  # noqa: RUF015
        return values

    def _attempt(self, batch: PreparedBatch, row: int) -> RowValues | None:
        """`None` if it fails. The batch is not as the user gave it, so that says nothing against the row."""
        self._allowance -= _row_sizes(batch).max() * len(batch) + _POSITIONS_A_PASS
        try:
            self._executor.submit(replace(batch, is_checked=True))
            return next(rows for rows in list(self._executor.finished(wait=True)) if row in rows.row_ids).values(row)
        except Exception:
            return None

    def _require_same(
        self, batch: PreparedBatch, row: int, batched: RowValues, alone: RowValues, refilled: RowValues | None = None
    ) -> None:
        # Other tokens in the padding go to other experts, which changes the rounding of the real ones.
        if names := _differing(batched, alone, None if self._model.has_experts else refilled):
            is_pack = batch.batch.packing is not None
            raise ChangedError(
                f"{'packing' if is_pack else 'batching'} changes the output {', '.join(map(repr, names))}: "
                f"for {dataset_row(row // self._executor.ids_a_row)} it differs from that row run alone. "
                "The model or the step "
                + ("does not use position_ids and use_cache" if is_pack else "sees its padding or the other rows")
                + ", or is random",
                needs_alone=not (is_pack or batch.axes.padded_groups or self._hidden.gaps(batch)),
            )


def _differing(batched: RowValues, alone: RowValues, refilled: RowValues | None) -> list[str]:
    """The names of the outputs that differ by more than rounding, one for each top-level output."""
    is_coarse = batched.is_coarse or alone.is_coarse or is_half(batched.outputs) or is_half(batched.logits)
    other = batched if refilled is None else refilled
    shared = [path for path in batched.outputs if path in alone.outputs]
    choices = [path for path in shared if not _is_float(batched.outputs[path])]
    logits_leak = None
    # A discrete output hides most changes in the logits, and so does a loss that is near zero or scores few tokens.
    if (choices or ("loss",) in shared) and batched.logits is not None and alone.logits is not None:
        own, expected, others = _comparable(batched.logits, alone.logits, other.logits or batched.logits)
        logits_leak = None if own.shape != expected.shape else _leaks(own, expected, others, is_coarse)
    differing = {}
    for path in reversed(shared):
        own, others = batched.outputs[path], other.outputs.get(path, batched.outputs[path])
        # In half precision, rounding alone turns a near tie the other way.
        is_tie = path in choices and is_coarse and logits_leak is False and agree(own, others)
        if not is_tie and _leaks(own, alone.outputs[path], others, is_coarse):
            differing[path[0]] = name_of(path)
    return list(reversed(differing.values())) or ["logits"] * bool(logits_leak)


def _leaks(batched: Any, alone: Any, refilled: Any, is_coarse: bool) -> bool:
    if not agree(batched, alone, is_coarse):
        return True
    # In half precision a leak is as small as the rounding between shapes. At one shape there is no such noise, so
    # other values in the padding change nothing in a sound model. One that finds its padding by the pad id is
    # sound too, and changes far more than it differs from the row alone.
    return is_coarse and 0 < difference(batched, refilled) <= 16 * difference(batched, alone)


def _is_float(value: Any) -> bool:
    leaves = (leaf[0] if is_numbers(leaf) else leaf for _, leaf in walk(value, split_except_numbers))
    return all(leaf.is_floating_point() if torch.is_tensor(leaf) else isinstance(leaf, float) for leaf in leaves)


def _comparable(batched: Logits, alone: Logits, refilled: Logits) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The logits of the row's own positions, or of the steps of decoding that followed the same tokens."""
    if batched.tokens is not None and alone.tokens is not None:
        steps = min(len(logits.values) for logits in (batched, alone, refilled))
        for logits in (alone, refilled):
            assert logits.tokens is not None
            steps = min([steps, *(1 + (batched.tokens[:steps] != logits.tokens[:steps]).nonzero()[:1, 0]).tolist()])
        return batched.values[:steps], alone.values[:steps], refilled.values[:steps]
    expected = alone.values
    if batched.values.ndim != expected.ndim or batched.values.shape != refilled.values.shape:
        return batched.values, expected, batched.values
    # The padding is on the right, unless the step has moved it.
    boxes = [tuple(slice(size) if first else slice(-size, None) for size in expected.shape) for first in (True, False)]
    box = min(boxes, key=lambda box: difference(batched.values[box], expected))
    return batched.values[box], expected, refilled.values[box]


def _spans(batch: PreparedBatch) -> dict[InputAxis, tuple[Ints, int]]:
    """Each group of padded axes by its first, with the rows' lengths and its width.

    In a pack, positions go up to those of the longest row.
    """
    axes = batch.axes
    if axes.pack_width is not None:
        return {_TOKENS: (axes.lengths(_TOKENS), int(axes.lengths(_TOKENS).max()))}
    return {axis: (axes.lengths(axis), axes.widths[axis]) for axis, *_ in axes.padded_groups}


def _positions(batch: PreparedBatch, rows: Rows) -> Ints:
    """Where in the batch these of its rows lie."""
    ids = rows.row_ids
    return np.arange(len(ids)) if ids == batch.row_ids else np.array(list(map(batch.row_ids.index, ids)))


def _row_sizes(batch: PreparedBatch) -> Ints:
    """Each row's number of tokens, or without tokens the size of its largest field."""
    placements = batch.axes.placements
    sizes: Ints = np.zeros(len(batch), np.int64)
    for placement in [placements[IDS,]] if (IDS,) in placements else placements.values():
        sizes = np.maximum(sizes, placement.layout.shapes.prod(1))
    return sizes


def _smallest(sizes: Ints) -> int:
    """Many models cannot run an empty row, so that is chosen last."""
    position = int(sizes.argmin())
    return position if sizes[position] else int(np.where(sizes == 0, sizes.max() + 1, sizes).argmin())
