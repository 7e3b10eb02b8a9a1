"""The results of one of Lightning's loaders, put together from what its step returns for each batch."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torchmetrics
from lightning.pytorch import LightningDataModule
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from batchloom.batching.batch import Batch
from batchloom.batching.flat import FlatBatch
from batchloom.batching.row_hashes import hash_fields
from batchloom.core.adapters import swapped
from batchloom.core.errors import BatchError
from batchloom.core.model import ModelInfo
from batchloom.core.tree import walk
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.ranks import Ranks
from batchloom.lightning.batches import Adopting, input_dtype
from batchloom.loading.fetching import Fetched
from batchloom.results.chunk import Contents
from batchloom.results.keeper import DEFAULT_MEMORY_LIMIT, Keeper
from batchloom.results.results import Results
from batchloom.results.scoring.metrics import Metrics
from batchloom.running.executors.device import Transfer
from batchloom.running.executors.forward import ForwardExecutor
from batchloom.running.executors.ladder import ALONE
from batchloom.running.inputs.collators import CollatorInfo
from batchloom.running.inputs.prepared import Origin, PreparedBatch, Preparer
from batchloom.running.inputs.recording import Recording
from batchloom.running.loop import Loop
from batchloom.running.options import Options
from batchloom.running.output.fingerprint import Fingerprint
from batchloom.running.output.sinks import InMemory, OnDisk, Sink

# Ranks take equal numbers of steps, so they can meet after this many to hand their rows round.
_BATCHES_A_WINDOW = 64
# Batches whose rows cannot be fetched again are set aside in case a check fails.
# Past this many numbers, they move from memory to a file.
_NUMBERS_HELD = 2**23


class Collector:
    """Lightning runs the batches, and this gives each to the loop with its outputs ready.

    The loop runs the module's step again only for checks, and for rows that need a lower rung.
    """

    def __init__(self, trainer: Any, options: Options, loader: Any, index: int) -> None:
        self._trainer, self._started, self._stack = trainer, time.perf_counter(), ExitStack()
        self._lockstep, module = Lockstep(Ranks(alone=trainer.world_size == 1)), trainer.lightning_module
        collator = getattr(loader, "collator", getattr(loader, "collate_fn", None))
        info = CollatorInfo.of(collator.collator if isinstance(collator, Adopting) else collator)
        self._preparer, self._source = (
            _WithHooks(info, trainer, index),
            getattr(getattr(loader, "dataset", None), "indexed", None),
        )
        transfer = Transfer(module.device, input_dtype(trainer))
        self._executor = ForwardExecutor(ModelInfo.of(module), info, options, self._step, transfer)
        self._recording, self._numbers_held = Recording(), 0
        self._ready: list[tuple[Any, ...]] = []
        self._rows = self._batches = 0

    def open(self, metrics: Mapping[str, Any] | None, out: Path | None, overwrite: bool) -> None:
        sink: Sink = InMemory(Metrics(metrics), _SomeRows(DEFAULT_MEMORY_LIMIT), self._lockstep)
        if out is not None:
            sink = OnDisk(out, overwrite, Metrics(metrics), self._lockstep, Fingerprint)
        with self._lockstep.guard():
            self._stack.enter_context(sink)
            if isinstance(sink, OnDisk):
                sink.begin(None)
        self._loop = Loop(self._executor, sink, self._lockstep)

    def add(self, batch: Batch, outputs: Any, step: Callable[[Batch], Any]) -> None:
        """`step(batch)` runs the module's step once more."""
        if isinstance(batch, FlatBatch):
            raise BatchError(
                "a shared batch or a pack of choices cannot be cut into rows. Use a DataModule, which pads."
            )
        if batch.row_ids is None:
            if self._lockstep.ranks.size > 1:
                raise BatchError("under DDP a sampler repeats rows, and a batch does not say which. Use a DataModule.")
            batch.row_ids = list(range(self._rows, self._rows + batch.num_rows))
        self._rows, self._batches, self._again = self._rows + len(batch.row_ids), self._batches + 1, step
        if any(placement.left for placement in batch.known_placements.values()):
            self._loop.ladder.go_down(ALONE.name, "padding on the left (padding_side=) moves a row's tokens")
        if batch.weight:
            self._ready = [(batch.row_ids, _shapes(batch), outputs)]
            if self._executor.options.check and self._source is not None:
                self._recording.add(batch.row_ids)
            elif self._executor.options.check:
                self._recording.add(batch.copy())
                self._numbers_held += sum(shape.numel() for shape in self._ready[0][1])
            self._run(self._prepared(batch))
            self._ready = []
        # Often at first, so that an early failure is cured while its batches are still in memory.
        if self._batches % _BATCHES_A_WINDOW == 0 or self._batches.bit_count() == 1:
            self._end_window()

    def _prepared(self, batch: Batch | list[int]) -> PreparedBatch:
        """From a batch, or from the ids of rows that can be fetched again."""
        if isinstance(batch, list):
            return Origin(self._preparer, Fetched(batch, []), self._source).prepare(range(len(batch)))
        prepared, rows = (
            PreparedBatch(batch, {}, may_cut="given_rows" not in vars(batch)),
            vars(batch).get("given_rows"),
        )
        if rows is None and self._source is None:
            return prepared
        fetched = Fetched(prepared.row_ids, rows or [])
        return prepared.coming_from(Origin(self._preparer, fetched, self._source if rows is None else None))

    def _run(self, batch: PreparedBatch) -> None:
        if not self._loop.is_in_doubt:
            with suppress(BatchError):  # Another collator's batch need not come apart into rows.
                batch.hashes = hash_fields(batch.batch.rows()) if self._executor.options.may_compare else {}
            with self._trainer.precision_plugin.forward_context():
                self._loop.add(batch)

    def _end_window(self) -> None:
        self._loop.drain()
        while not self._loop.end_window():
            for batch in self._recording:
                self._run(self._prepared(batch.copy()))
            self._loop.drain()
        if self._numbers_held > _NUMBERS_HELD:
            self._recording.spill()
            self._numbers_held = 0

    def _step(self, module: Any, batch: Batch) -> Any:
        # The same rows with other padding have other outputs.
        if self._ready and (ready := self._ready.pop())[:2] == (batch.row_ids, _shapes(batch)):
            outputs = ready[2]
        elif not _can_run_alone(self._trainer.strategy):
            raise BatchError(
                "under a sharded strategy, one rank cannot run a step again. Declare every output with axes=, pass "
                "check=False, and return the logits beside the loss."
            )
        else:
            with _without_effects(module):
                outputs = self._again(batch)
        if outputs is None:
            raise BatchError(
                "the step returned nothing. Return the model's outputs, or a dict with 'loss' and 'logits'."
            )
        return {"loss": outputs} if torch.is_tensor(outputs) and not outputs.ndim else outputs

    def finish(self) -> Results:
        with self._lockstep.guard(), self._stack:
            self._end_window()
            return self._loop.finish(self._started)

    def abandon(self, error: BaseException) -> None:
        self._stack.__exit__(Exception, Exception(error), None)


class _WithHooks(Preparer):
    """Rows that are collated again must pass through the same hooks as the batches that Lightning fetched."""

    def __init__(self, collator: CollatorInfo, trainer: Any, index: int) -> None:
        super().__init__(collator, ())
        self._trainer, self._index = trainer, index

    def collate(self, fetched: Fetched) -> tuple[Batch, dict[Any, Any]]:
        batch, columns = super().collate(fetched)
        module, data = self._trainer.lightning_module, self._trainer.datamodule

        def hook(name: str) -> Any:
            is_datas = data is not None and getattr(type(data), name) is not getattr(LightningDataModule, name)
            return getattr(data if is_datas else module, name)

        batch = hook("on_before_batch_transfer")(batch.to(input_dtype(self._trainer)), self._index)
        batch = hook("transfer_batch_to_device")(batch, module.device, self._index)
        return hook("on_after_batch_transfer")(batch, self._index).to("cpu"), columns


def _shapes(batch: Batch) -> list[torch.Size]:
    return [leaf.shape for _, leaf in walk(batch) if torch.is_tensor(leaf)]


class _SomeRows(Keeper):
    """A sanity check, or `limit_val_batches`, ends after some of the rows."""

    def contents(self, num_rows: int | None) -> Contents:
        contents = super().contents(None)
        is_whole = contents.present is None or not len(contents.present) or contents.present[-1] + 1 == num_rows
        return super().contents(num_rows) if is_whole else contents


def _can_run_alone(strategy: Any) -> bool:
    return isinstance(strategy, (SingleDeviceStrategy, DDPStrategy)) and not getattr(strategy, "zero_stage_3", False)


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
