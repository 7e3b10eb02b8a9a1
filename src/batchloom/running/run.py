"""What `evaluate` and `predict` share: their options, and the path from the data to a runner."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from batchloom.batching.objectives.base import Objective
from batchloom.core.errors import BatchError, require_positive
from batchloom.core.layout import Bools
from batchloom.core.model import Borrowed
from batchloom.loading.fetching import RowFetcher
from batchloom.loading.plan import Budget, Job, Plan
from batchloom.loading.sizes import Lengths, Ruler, check_lengths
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
from batchloom.running.transfer import Transfer, transfer_for
from batchloom.running.work import MakeWork, Work, for_evaluation


@dataclass(frozen=True)
class Options:
    step: Step | None
    axes: Declared | None
    check: bool
    context: int | None
    stride: int | None
    max_tokens: int | None
    batch_size: int | None
    lengths: Lengths
    device: torch.device | str | int | None
    dtype: torch.dtype | None
    num_workers: int
    progress: bool | None


def kept_names(keep: str | Iterable[str]) -> tuple[str, ...]:
    names = (keep,) if isinstance(keep, str) else tuple(keep)
    if not all(isinstance(name, str) for name in names):
        raise BatchError(f"keep= takes a list of names, but got {keep!r}.")
    return tuple(dict.fromkeys(names))


def default_budget(device: torch.device, ruler: Ruler, generates: bool) -> Budget:
    """On a CPU, batches that outgrow its caches are slower; a GPU needs far more to be busy."""
    if not ruler.saw_tokens:
        return Budget(None, 32 if device.type == "cpu" else 128)
    if generates:  # Each step of decoding reads all the weights for one token a row, so it pays to have many rows.
        return Budget(8192 if device.type == "cpu" else 65536, None)
    if device.type != "cpu":
        return Budget(16384, None, batch_cost=4096)
    threads = torch.get_num_threads()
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
        window: Callable[[], int] | None = None,
    ) -> None:
        require_positive(max_tokens=options.max_tokens, batch_size=options.batch_size)
        check_declared(options.axes or {})
        self.source = open_source(data)
        check_lengths(options.lengths, self.source)
        self.borrowed = Borrowed(model, options.device, options.dtype)
        self._options = options
        self.collator = for_evaluation(collator, model)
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
            Ruler(self.collator, options.lengths, *growth),
            Budget(options.max_tokens, options.batch_size)
            if given
            else lambda ruler: default_budget(device, ruler, bool(growth)),
            sort=options.batch_size != 1,
            order="probe" if window is None else "input",
            window=window,
        )

    def _finished(self, chunk: Chunk) -> None:
        self._emit(chunk)
        self._bar.update(len(chunk.row_ids))

    def batches(self, emit: Callable[[Chunk], None], done: Bools | None = None) -> Generator[None, None, None]:
        """Each item is one more batch set going. Advance it only inside `borrowed.active()`.

        `emit` gets each finished batch. Rows that are true in `done` are passed over.
        """
        self._emit = emit
        loader: Iterable[Work] = DataLoader(
            RowFetcher(self.source),
            batch_sampler=self.plan if done is None else _without(done, self.plan),
            collate_fn=self._make_work,
            num_workers=self._options.num_workers,
            generator=torch.Generator().manual_seed(0),
        )
        total = len(self.source) if isinstance(self.source, IndexedRows) else None
        hidden = None if self._options.progress is None else not self._options.progress
        watch = Watch(self.collator)
        with tqdm(
            total=total, initial=0 if done is None else int(done.sum()), unit=" rows", disable=hidden, leave=False
        ) as self._bar:
            for work in loader:
                watch.see(work.batch)
                self._runner.submit(work)
                yield
            self._runner.flush()
        watch.report()


def _without(done: Bools, jobs: Iterable[Job]) -> Iterator[Job]:
    """The plan of the unbroken run less its finished rows, so that the other rows meet in the same batches."""
    for job in jobs:
        places = [place for place, row in enumerate(job) if row >= len(done) or not done[row]]
        if places:
            rest = Job(job[place] for place in places)
            if job.rows is not None:
                rest.rows = (
                    [job.rows[place] for place in places] if isinstance(job.rows, list) else job.rows.take(places)
                )
            yield rest
