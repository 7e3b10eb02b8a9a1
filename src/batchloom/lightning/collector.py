"""The results of one of Lightning's loaders, put together from what its step returns for each batch."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torchmetrics
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from batchloom.batching.batch import Batch
from batchloom.core.errors import BatchError, warn
from batchloom.core.hosts import swapped
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.ranks import Ranks
from batchloom.lightning.batches import input_dtype
from batchloom.results.chunk import Contents
from batchloom.results.keeper import DEFAULT_MEMORY_LIMIT, Keeper
from batchloom.results.results import Results
from batchloom.running.axes import Declared
from batchloom.running.engine import Engine, Request
from batchloom.running.forward import StepError
from batchloom.running.inspector import Inspector
from batchloom.running.metrics import Metrics
from batchloom.running.runner import Runner
from batchloom.running.sinks import InMemory, OnDisk, Sink, conclude
from batchloom.running.transfer import Transfer
from batchloom.running.work import Work

# Ranks take equal numbers of steps, so they can meet after this many to hand their rows round.
_BATCHES_A_WINDOW = 64


class Collector:
    """`step(batch)` runs the module's step once more, for the probe and for rows that must run alone."""

    def __init__(self, trainer: Any, request: Request, axes: Declared, check: bool, objective: Any) -> None:
        self._trainer, self._started, self._stack = trainer, time.perf_counter(), ExitStack()
        self._lockstep = Lockstep(Ranks(alone=trainer.world_size == 1))
        transfer = Transfer(trainer.lightning_module.device, input_dtype(trainer))
        engine = Engine(trainer.lightning_module, self._step, request, transfer, objective)
        self._runner = Runner(engine, Inspector(engine, axes, check), lambda chunk: self._sink.add(chunk))
        self._ready: list[tuple[list[int] | None, Any]] = []
        self._rows = self._batches = 0
        self._warned_of_side = False

    def open(self, metrics: Mapping[str, Any] | None, out: Path | None, overwrite: bool) -> None:
        self._sink: Sink = InMemory(Metrics(metrics), _SomeRows(DEFAULT_MEMORY_LIMIT), self._lockstep)
        if out is not None:
            self._sink = OnDisk(out, overwrite, Metrics(metrics), self._lockstep, _unique_fingerprint, None)
        with self._lockstep.guard():
            self._stack.enter_context(self._sink)

    def add(self, batch: Batch, outputs: Any, step: Callable[[Batch], Any]) -> None:
        if batch.row_ids is None:
            if self._lockstep.ranks.size > 1:
                raise BatchError("under DDP a sampler repeats rows, and a batch does not say which. Use a DataModule.")
            batch.row_ids = list(range(self._rows, self._rows + batch.num_rows))
        self._rows, self._batches, self._again = self._rows + len(batch.row_ids), self._batches + 1, step
        if any(placement.left for placement in batch.known_placements.values()) and not self._warned_of_side:
            self._warned_of_side = self._runner.one_at_a_time = True
            warn("padding on the left moves a row's tokens, so rows run one at a time. Pass padding_side='right'.")
        if batch.weight:
            self._ready = [(batch.row_ids, outputs)]
            with self._trainer.precision_plugin.forward_context():
                self._runner.submit(Work(batch, {}))
            self._ready = []
        if self._batches % _BATCHES_A_WINDOW == 0:
            self._sink.end_window()

    def _step(self, module: Any, batch: Batch) -> Any:
        if self._ready and (ready := self._ready.pop())[0] == batch.row_ids:
            outputs = ready[1]
        elif not isinstance(self._trainer.strategy, (SingleDeviceStrategy, DDPStrategy)) or _is_deepspeed(
            self._trainer
        ):
            raise StepError(
                "under a sharded strategy, one rank cannot run a step again. Declare every output with axes=, pass "
                "check=False, and return the logits beside the loss."
            )
        else:
            with _without_effects(module):
                outputs = self._again(batch)
        if outputs is None:
            raise StepError(
                "the step returned nothing. Return the model's outputs, or a dict with 'loss' and 'logits'."
            )
        return {"loss": outputs} if torch.is_tensor(outputs) and not outputs.ndim else outputs

    def finish(self) -> Results:
        with self._lockstep.guard(), self._stack:
            self._sink.end_window()
            results, tally = conclude(self._sink, self._started, None)
            self._lockstep.settle()
        tally.report(None)
        return results

    def abandon(self, error: BaseException) -> None:
        self._stack.__exit__(Exception, Exception(error), None)


class _SomeRows(Keeper):
    """A sanity check, or `limit_val_batches`, ends after some of the rows."""

    def contents(self, num_rows: int | None) -> Contents:
        contents = super().contents(None)
        is_whole = contents.present is None or not len(contents.present) or contents.present[-1] + 1 == num_rows
        return super().contents(num_rows) if is_whole else contents


def _unique_fingerprint() -> dict[str, Any]:
    """Lightning chooses the batches, so no run can take up this one's folder."""
    return {"data": f"a Lightning run, {uuid.uuid4().hex}", "weights": "", "options": {}, "captured": ""}


def _is_deepspeed(trainer: Any) -> bool:
    return bool(getattr(trainer.strategy, "zero_stage_3", False))


@contextmanager
def _without_effects(module: Any) -> Iterator[None]:
    """A step that runs again must not log, or count its rows into the module's own metrics, a second time."""
    states = [
        (metric, name, state)
        for metric in module.modules()
        if isinstance(metric, torchmetrics.Metric)
        for name, state in metric.metric_state.items()
    ]
    for metric, name, state in states:
        setattr(metric, name, state.clone() if torch.is_tensor(state) else list(state))
    try:
        with swapped(module, log=lambda *_, **__: None):
            yield
    finally:
        for metric, name, state in states:
            setattr(metric, name, state)
