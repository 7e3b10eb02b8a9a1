"""The one loop, for `evaluate`, `predict`, the trainers and Lightning: batches to the ladder, and rows to a sink."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from batchloom.core.errors import NotByRowsError, option, warn
from batchloom.distributed.lockstep import Lockstep
from batchloom.results.results import Results
from batchloom.running.executors.base import CoupledLossError, SharingExecutor
from batchloom.running.executors.choices import ChoicesExecutor, ChoicesLadder
from batchloom.running.executors.forward import ForwardExecutor
from batchloom.running.executors.ladder import AS_GIVEN, SHARED, Ladder
from batchloom.running.executors.language import LanguageExecutor
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.inputs.schedule import Schedule
from batchloom.running.output.sinks import BATCHING, Sink
from batchloom.running.scoring.totals import TOTALS


class NeedsBatchesError(NotByRowsError):
    """The loss depends on the batch, and the caller has chosen none. All ranks raise it at the same point."""


def ladder_for(executor: ForwardExecutor, top: SharingExecutor | None) -> Ladder:
    if isinstance(executor, ChoicesExecutor):
        return ChoicesLadder(executor, executor.options.check, top)
    return Ladder(executor, executor.options.check, top)


def _name_of(model: object) -> str | None:
    """The hub name or folder that it was loaded from, or else its class."""
    loaded_from = getattr(getattr(model, "config", None), "name_or_path", None)
    return None if model is None else str(loaded_from or getattr(model, "__name__", type(model).__name__))


def _tokenizer_of(executor: ForwardExecutor) -> str:
    """Where this differs between two runs, the same text may have other ids."""
    known = (getattr(executor.collator.tokenizer, name, None) for name in ("name_or_path", "vocab_size"))
    return ", ".join(map(str, [executor.model.vocabulary, *known]))


class Loop:
    """Use it inside `lockstep.guard()`. Each function in `progress` gets the number of rows this rank has finished."""

    def __init__(
        self, executor: ForwardExecutor, sink: Sink, lockstep: Lockstep, top: SharingExecutor | None = None
    ) -> None:
        self.ladder, self._top = ladder_for(executor, top), top or SHARED
        self.progress: list[Callable[[int], None]] = []
        self._executor, self._sink, self._lockstep = executor, sink, lockstep
        self._keeps_batches = False

    def run(self, schedule: Schedule, running: Callable[[], AbstractContextManager[None]]) -> Iterator[bool]:
        """Yields after each batch and each window: true if no later check can take back the rows in the sink."""
        windows = schedule.windows()
        window = first = next(windows, None)
        while window is not None:
            if self.ladder.rung is AS_GIVEN:
                self._keep_batches()
                schedule.keep_input_order()
            with running():
                for batch in schedule.batches(window, self._sink.done):
                    self._lockstep.tick()
                    self.add(batch)
                    if self.is_in_doubt:
                        break
                    yield self._lockstep.ranks.size == 1 and not self.ladder.may_fail
                self.drain()
            if self.end_window():
                yield True
                window, first = next(windows, None), None
            elif window is not first and not self._sink.passes_rows_on:  # Otherwise only this window is run again.
                windows = schedule.windows()
                window = first = next(windows, None)
        self._executor.losses.join(self._lockstep.share)
        schedule.finish()

    def add(self, batch: PreparedBatch) -> None:
        self.ladder.submit(batch)
        self._deliver(wait=False)

    def drain(self) -> None:
        self._deliver(wait=True)
        self.ladder.drop()

    def _deliver(self, wait: bool) -> None:
        """Hand the finished rows to the sink, unless a check has failed."""
        while not self.is_in_doubt and (rows := next(self.ladder.finished(wait), None)) is not None:
            self._lockstep.doubts = self.ladder.doubts_earlier_rows
            if not self.is_in_doubt:
                is_shared = rows.chunk.notes[TOTALS].get("shared_rows")
                rows.chunk.notes[BATCHING] = (SHARED if is_shared else self.ladder.plain_rung).name
                self._sink.add(rows.chunk)
                self._lockstep.rows += len(rows.chunk.row_ids)
                for hear in self.progress:
                    hear(self._lockstep.rows)
            del rows  # Its outputs must be freed before the next batch runs.

    @property
    def is_in_doubt(self) -> bool:
        return self._lockstep.doubts or self._lockstep.any_doubts

    def end_window(self) -> bool:
        """Wait for all ranks. If a check failed on any, all discard their rows, go down a rung and return false."""
        self._lockstep.doubts = self.ladder.doubts_earlier_rows
        self._lockstep.settle()
        if not self.is_in_doubt:
            self._sink.end_window()
            return True
        self.ladder.doubts_earlier_rows = True
        self._take_lowest_rung()
        if self.ladder.rung is AS_GIVEN:
            self._keep_batches()
        self._lockstep.rows -= self._sink.discard(self.ladder.rung.name)
        self._lockstep.doubts = self._lockstep.any_doubts = self.ladder.doubts_earlier_rows = False
        return False

    def _keep_batches(self) -> None:
        if not self._executor.options.has_own_batches:
            raise NeedsBatchesError(
                f"{CoupledLossError()}. Choose the batches with {option('batch_size')} and without "
                f"{option('max_tokens')}, or skip the loss with {option('loss', False)}."
            )
        if not self._keeps_batches:
            self._keeps_batches = True
            warn(f"{CoupledLossError()}, so {AS_GIVEN.cost}.")

    def _take_lowest_rung(self) -> None:
        for name, reason in self._lockstep.share((self.ladder.rung.name, self.ladder.reason)):
            self.ladder.go_down(name, reason)

    def finish(self, started: float) -> Results:
        """After the last window: the results, with their metrics and stats."""
        for name in filter(None, {self._executor.forced_rung, *self._sink.earlier_rungs()}):
            self.ladder.go_down(name, None)
        self._take_lowest_rung()
        window, stride = self._executor.window, self._executor.options.stride
        results, totals = self._sink.collect()
        rung = self._top if totals.shared_rows else self.ladder.plain_rung
        results.stats.update(totals.stats(window, isinstance(self._executor, LanguageExecutor)), batching=rung.name)
        results.stats["model"] = _name_of(self._executor.model.inner)
        results.record.about["tokenizer"] = _tokenizer_of(self._executor)
        results.stats["seconds"] = time.perf_counter() - started
        self._sink.finish(results)
        self._lockstep.settle()
        if self.ladder.last_notice:
            warn(self.ladder.last_notice)
        totals.report(window if stride is None else None)
        return results
