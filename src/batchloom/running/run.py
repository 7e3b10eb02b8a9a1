"""What `evaluate` and `predict` share: their options, and the path from the data to a runner."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from batchloom.batching.objectives.base import Objective
from batchloom.core.errors import BatchError, require_positive
from batchloom.core.layout import Bools
from batchloom.core.model import Borrowed
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.models import ShardedWeights, fsdp_modules, without_ddp
from batchloom.loading.fetching import RowFetcher, informed
from batchloom.loading.plan import Budget, Job, Plan
from batchloom.loading.sizes import Lengths, RowSizer, check_lengths
from batchloom.loading.sources import IndexedRows, open_source
from batchloom.loading.watch import Watch
from batchloom.results.chunk import Chunk
from batchloom.running.axes import Declared, check_declared
from batchloom.running.engine import Engine, Request, Step
from batchloom.running.forward import Forward
from batchloom.running.generate import Generate
from batchloom.running.inspector import Inspector
from batchloom.running.language import LanguageStep, window_size
from batchloom.running.runner import Runner
from batchloom.running.sharing import Sharing, find_sharing
from batchloom.running.transfer import Transfer, transfer_for
from batchloom.running.work import MakeWork, Work, for_evaluation


@dataclass(frozen=True)
class Options:
    step: Step | None = None
    axes: Declared | None = None
    check: bool = True
    context: int | None = None
    stride: int | None = None
    max_tokens: int | None = None
    batch_size: int | None = None
    lengths: Lengths = None
    device: torch.device | str | int | None = None
    dtype: torch.dtype | None = None
    num_workers: int = 0
    progress: bool | None = None
    sharded: bool | None = None


def kept_names(keep: str | Iterable[str]) -> tuple[str, ...]:
    names = (keep,) if isinstance(keep, str) else tuple(keep)
    if not all(isinstance(name, str) for name in names):
        raise BatchError(f"keep= takes a list of names, but got {keep!r}.")
    return tuple(dict.fromkeys(names))


def default_budget(device: torch.device, threads: int, sizer: RowSizer, generates: bool) -> Budget:
    """On a CPU, batches that outgrow its caches are slower; a GPU needs far more to be busy."""
    if not sizer.saw_tokens:
        return Budget(None, 32 if device.type == "cpu" else 128)
    if generates:  # Each step of decoding reads all the weights for one token a row, so it pays to have many rows.
        return Budget(8192 if device.type == "cpu" else 65536, None)
    if device.type != "cpu":
        return Budget(16384, None, batch_cost=4096)
    return Budget(max(1024, 128 * threads), None, batch_cost=32 * threads)


def _engine(model: Any, collator: Any, request: Request, options: Options, transfer: Transfer) -> Engine:
    objective, step = getattr(collator, "objective", None), options.step
    if isinstance(step, Generate):
        step = step.within(collator, request.names())
    if step is not None:
        return Engine(model, step, request, transfer, objective)
    forward, language = Forward(model, request.names(), request.wants_loss), None
    if isinstance(objective, Objective) and request.wants_loss and request.loss is None:
        window = window_size(model, objective, options.context, options.stride)
        language = LanguageStep(forward, objective, window, None if request.wants_scores else request.keep)
    return Engine(model, forward, request, transfer, objective, language)


class Run:
    """One pass of a model over data. Bad options are refused here, before any row is read."""

    def __init__(
        self,
        model: Any,
        data: Any,
        collator: Any,
        request: Request,
        options: Options,
        lockstep: Lockstep,
        window: Callable[[], int] | None = None,
    ) -> None:
        self.started = time.perf_counter()
        require_positive(max_tokens=options.max_tokens, batch_size=options.batch_size)
        check_declared(options.axes or {})
        source = open_source(data)
        check_lengths(options.lengths, source)
        self.lockstep, self._rows_a_rank = lockstep, window
        self.source, self.sharded = find_sharing(source, options.sharded, lockstep)
        if self.sharded and isinstance(options.lengths, Sized) and not isinstance(options.lengths, str):
            raise BatchError("where each rank has a part of the data, lengths= must be a field's name or a function.")
        shards = fsdp_modules(model)
        if shards and (options.device is not None or options.dtype is not None):
            raise BatchError(
                "an FSDP model runs where it is sharded, in its own precision. Leave out device= and dtype=."
            )
        lockstep.settle()
        self.model = model = without_ddp(model, together=lockstep.ranks.size > 1, group=lockstep.ranks.group)
        self.weights = ShardedWeights(shards, lockstep)
        self.borrowed = Borrowed(model, options.device, options.dtype)
        threads = lockstep.share(torch.get_num_threads())[0]
        self._options = options
        with self.weights.served():  # The check of packing runs the model.
            self.collator = informed(for_evaluation(collator, model), source)
        self._make_work = MakeWork(self.collator, request.names())

        device = self.borrowed.device
        engine = _engine(model, self.collator, request, options, transfer_for(device, self.borrowed.input_dtype))
        axes = {**getattr(engine.step, "axes", {}), **(options.axes or {})}
        self.window = engine.language.window if engine.language else None
        self._runner = Runner(engine, Inspector(engine, axes, options.check), self._finished)
        growth = (engine.step.max_new_tokens, engine.step.copies(model)) if isinstance(engine.step, Generate) else ()
        given = options.max_tokens is not None or options.batch_size is not None
        self.plan = Plan(
            self.source,
            RowSizer(self.collator, options.lengths, *growth),
            Budget(options.max_tokens, options.batch_size)
            if given
            else lambda sizer: default_budget(device, threads, sizer, bool(growth)),
            sort=options.batch_size != 1,
            order="probe" if window is None else "input",
            window=window,
        )

    def _finished(self, chunk: Chunk) -> None:
        self._emit(chunk)
        self.lockstep.rows += len(chunk.row_ids)
        self._bar.update(max(self.lockstep.all_rows, self.lockstep.rows) + self._bar.initial - self._bar.n)

    def _windows(self, done: Bools | None) -> Iterable[Iterable[Job]]:
        if self.lockstep.ranks.size > 1:
            return Sharing(self.plan, self.lockstep, self.sharded, self._rows_a_rank).windows(done)
        return [self.plan.jobs() if done is None else _without(done, self.plan.jobs())]

    def batches(self, emit: Callable[[Chunk], None], done: Bools | None = None) -> Generator[bool, None, None]:
        """Each item is one more batch set going; it is true where the ranks have all finished a window.

        Advance it only inside `borrowed.active()`. `emit` gets each finished batch. Rows that are true in `done` are
        passed over.
        """
        self._emit, lockstep, runner, jobs = emit, self.lockstep, self._runner, _Jobs()
        loader: Iterable[Work] = DataLoader(
            RowFetcher(self.source),
            batch_sampler=jobs,
            collate_fn=self._make_work,
            num_workers=self._options.num_workers,
            persistent_workers=self._options.num_workers > 0 and lockstep.ranks.size > 1,
            generator=torch.Generator().manual_seed(0),
        )
        total = len(self.source) if isinstance(self.source, IndexedRows) else None
        hidden = True if lockstep.ranks.rank else None if self._options.progress is None else not self._options.progress
        initial, watch = 0 if done is None else int(done.sum()), Watch(self.collator)
        with tqdm(total=total, initial=initial, unit=" rows", disable=hidden, leave=False) as self._bar:
            self._bar.initial = initial
            for jobs.window in self._windows(done):
                with self.weights.served():
                    for work in loader:
                        lockstep.tick()
                        watch.see(work.batch)
                        runner.one_at_a_time |= lockstep.any_one_at_a_time
                        runner.submit(work)
                        lockstep.one_at_a_time = runner.one_at_a_time
                        yield False
                    runner.flush()
                lockstep.settle()
                yield True
        watch.join(lockstep.share)
        runner.loss_checks.join(lockstep.share)
        watch.report()


class _Jobs:
    """The loader's `batch_sampler`, which outlives a window so that the workers can too."""

    window: Iterable[Job] = ()

    def __iter__(self) -> Iterator[Job]:
        return iter(self.window)


def _without(done: Bools, jobs: Iterable[Job]) -> Iterator[Job]:
    """The plan of the unbroken run less its finished rows, so that the other rows meet in the same batches."""
    for job in jobs:
        if places := [place for place, row in enumerate(job) if row >= len(done) or not done[row]]:
            yield job.only(places)
