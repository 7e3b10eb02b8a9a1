"""Taking up a folder's stored rows, once some of their batches have been computed again and have come out the same.

That sees what no description of a run can: a function's body, a decorator, a hook, or a value in a closure. Each batch
runs as it was stored, whatever the budget is now, so that neither rounding nor padding can differ.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from batchloom.core.compare import difference, is_half, tolerance
from batchloom.core.errors import dataset_row, warn
from batchloom.core.tree import Path, name_of, walk
from batchloom.distributed.lockstep import Lockstep
from batchloom.loading.sources import Stream
from batchloom.results.chunk import PREDICTIONS, TARGETS
from batchloom.running.executors.base import Rows
from batchloom.running.executors.choices import ChoicesExecutor
from batchloom.running.executors.forward import ForwardExecutor
from batchloom.running.executors.generate import Generate
from batchloom.running.executors.ladder import Ladder
from batchloom.running.executors.language import LanguageExecutor
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.inputs.schedule import Schedule
from batchloom.running.output import samples
from batchloom.running.output.fingerprint import another_evaluation
from batchloom.running.output.samples import StoredBatch
from batchloom.running.output.sinks import BATCHING, MACHINE, OnDisk
from batchloom.running.output.stream_check import StreamCheck
from batchloom.running.scoring.loss import LOSS_NAMES
from batchloom.running.scoring.totals import TOTALS

_LOSS = ("the loss",)
# How a batch's rows lie on each rung. On a rung that is not here, its arithmetic depends on other batches too.
_LAYOUTS = {"packed": "end to end"} | dict.fromkeys(("padded", "equal shapes", "alone", "as given"), "side by side")
Values = dict[tuple[Path, int | None], Any]


def resume(
    sink: OnDisk,
    schedule: Schedule,
    ladder: Ladder,
    executor: ForwardExecutor,
    running: Callable[[], AbstractContextManager[None]],
    lockstep: Lockstep,
) -> None:
    """Refuse a folder whose rows this run would not make. Rows that were stored unchecked are then checked."""
    ranks, stored = lockstep.ranks, samples.stored_batches(sink.shards)
    if isinstance(schedule.source, Stream):
        notes, part = (batch.notes for batch in stored), ranks.rank if schedule.sharded else None
        sink.stream = StreamCheck(schedule.source, notes, sink.earlier["rows"], sink.folder, part)
        schedule.read_through(sink.stream)
        stored = samples.from_the_start(stored)
    if sink.earlier["batching"] is not None:
        ladder.go_down(sink.earlier["batching"], None)
    if not stored:
        return
    replay, checks, first = _Replay(sink, schedule, ladder, executor, running), ladder.may_fail, samples.few(stored)
    # Unchecked, as a failing check would drop the folder's rows before they were known to be this run's.
    ladder.use_checks(False)
    replay.require_same(first)
    if discrete := {tuple(path) for paths in lockstep.share(list(replay.discrete)) for path in paths}:
        more = samples.many(stored, first, discrete, is_costly=isinstance(executor.step, Generate))
        replay.require_same(more if schedule.sharded else more[ranks.rank :: ranks.size])
    ladder.use_checks(checks)
    if checks and not sink.earlier["checked"]:
        batches = schedule.batches_of([batch.ids for batch in first])
        with running():
            for own, batch in zip(first, batches, strict=True):
                if batch is not None and not own.totals.get("shared_rows"):  # Sharing is always checked.
                    _run(ladder, batch)


class _Replay:
    """`discrete` has the outputs so far that are classes, flags or text, which a change may alter in few rows only."""

    def __init__(
        self,
        sink: OnDisk,
        schedule: Schedule,
        ladder: Ladder,
        executor: ForwardExecutor,
        running: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._sink, self._schedule, self._ladder, self._executor = sink, schedule, ladder, executor
        self._running, self._random = running, set[Path]()
        self.discrete: set[Path] = set()

    def require_same(self, sample: list[StoredBatch]) -> None:
        batches = self._schedule.batches_of([stored.ids for stored in sample])
        with self._running():
            for stored, batch in zip(sample, batches, strict=True):
                if batch is not None:  # Otherwise it has another rank's rows.
                    batch.may_share = bool(stored.totals.get("shared_rows"))
                    batch = self._schedule.for_sharing(batch) if batch.may_share and self._schedule.families else batch
                    self._compare(stored, replace(batch, is_checked=True))  # So that its precision is watched.

    def _repeats_exactly(self, stored: StoredBatch, results: list[Rows]) -> bool:
        """The same batch, run in the same way on the same machine, repeats to the last bit even in half precision."""
        return (
            stored.notes.get(MACHINE) == self._sink.fingerprint.machine
            and _LAYOUTS.get(stored.notes.get(BATCHING, "")) == _LAYOUTS[self._ladder.plain_rung.name]
            and not self._executor.model.is_compiled  # Its kernels depend on the shapes that came before.
            and [rows.chunk.notes[TOTALS].get("positions") for rows in results] == [stored.totals.get("positions")]
        )

    def _compare(self, stored: StoredBatch, batch: PreparedBatch) -> None:
        results, again = _run(self._ladder, batch), None
        found = _values(results)
        expected = _stored_values(stored, {path[0] for path, _ in found})
        is_coarse = any(rows.is_coarse for rows in results) or is_half(list(found.values()))
        is_rough = is_coarse and not self._repeats_exactly(stored, results)
        discrete, skipped = _discrete(found, callable(self._executor.options.targets)), set()
        if is_rough and isinstance(self._executor, LanguageExecutor):
            # Rounding can flip a near tie, so the loss is compared in place of the choices.
            skipped = discrete - {TARGETS, _LOSS}
            skipped -= set() if isinstance(self._executor, ChoicesExecutor) else {PREDICTIONS}
        if stored.totals.get("shared_rows") and isinstance(self._executor.step, Generate):
            # One flipped tie changes every later token, so the first step's scores are compared instead.
            has_scores = (_LOSS, None) in found
            skipped = {_LOSS} if not has_scores else {path for path, _ in found} - {_LOSS} if is_rough else set()
        for key in sorted(expected.keys() | found.keys(), key=str):
            path, row = key
            gap = difference(found.get(key), expected.get(key))
            if gap <= tolerance(is_rough) or path in skipped or path in self._random:
                continue
            again = again or _values(_run(self._ladder, batch))
            if gap > 8 * max(difference(found.get(at), again.get(at)) for at in {key, *found} if at[0] == path):
                if self._is_right_alone(expected, batch, skipped):
                    break
                where = "" if row is None else f" of {dataset_row(row)}"
                raise another_evaluation(
                    self._sink.folder,
                    f". It differs in what it computes: {name_of(path).strip('<>')}{where} is not what was stored. "
                    "The step, the collator or the weights in use, such as an adapter's, have changed."
                    + " In half precision, another machine or other packing can do that too."
                    * is_rough,
                )
            if gap > tolerance(True):
                if not self._random:
                    warn(f"{name_of(path)!r} is random, so it cannot be compared with the rows in {self._sink.folder}.")
                self._random.add(path)
        self.discrete |= discrete - skipped - self._random

    def _is_right_alone(self, expected: Values, batch: PreparedBatch, skipped: set[Path]) -> bool:
        """Under another `multiple_of`, a batch may have padding that it did not have, and the model may see that."""
        found = _values([rows for at in range(len(batch)) for rows in _run(self._ladder, batch.unpadded([at]))])
        keys = (key for key in expected.keys() | found.keys() if key[0] not in skipped)
        return all(difference(found.get(key), expected.get(key)) <= tolerance(False) for key in keys)


def _run(ladder: Ladder, batch: PreparedBatch) -> list[Rows]:
    ladder.submit(batch)
    return list(ladder.finished(wait=True))


def _values(results: list[Rows]) -> Values:
    """What the model made of each row, and the rows' loss. Inputs that were carried along are in the data's digest."""
    values = _loss([rows.chunk.notes[TOTALS] for rows in results])
    for rows in results:
        for path, cells in rows.chunk.columns.items():
            if path in rows.outputs or path[0] in LOSS_NAMES or path in (PREDICTIONS, TARGETS):
                values |= {(path, row): cells[position] for position, row in enumerate(rows.row_ids)}
    return values


def _stored_values(stored: StoredBatch, roots: set[Any]) -> Values:
    values = _loss([stored.totals])
    for path, cells in stored.shard.columns.items():
        if path[0] in roots:
            values |= {(path, row): cells[at] for at, row in enumerate(stored.ids.tolist(), stored.start)}
    return values


def _loss(totals: list[dict[str, Any]]) -> Values:
    sums = [float(sum(batch.get(name, 0) for batch in totals)) for name in ("loss_sum", "loss_weight", "log_prob_sum")]
    return {(_LOSS, None): sums} if any(sums) else {}


def _discrete(values: Values, has_targets: bool) -> set[Path]:
    """The outputs without a fraction in any row. Targets count only if the user's code makes them."""
    smooth = {path for (path, _), value in values.items() if any(_has_fraction(leaf) for _, leaf in walk(value))}
    return {path for path, _ in values if has_targets or path != TARGETS} - smooth


def _has_fraction(leaf: Any) -> bool:
    if torch.is_tensor(leaf):
        return leaf.is_complex() or (leaf.is_floating_point() and bool(leaf.double().frac().any()))
    return isinstance(leaf, float) and not leaf.is_integer()
