"""Setting a run up: the model and the collator are described, and the executor and the schedule are chosen."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from batchloom.batching.objectives.base import Objective
from batchloom.batching.objectives.choices import Choices
from batchloom.batching.processors import detects
from batchloom.core.errors import BatchError, warn
from batchloom.core.model import Borrowed, ModelInfo, parameters_of
from batchloom.core.turns import own_turn
from batchloom.distributed.agreement import SameModel, require_same
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.models import ShardedWeights, fsdp_modules, without_ddp
from batchloom.loading.fetching import informed
from batchloom.loading.sizes import check_lengths
from batchloom.loading.sources import IndexedRows, open_source
from batchloom.results.results import Results
from batchloom.results.scoring.metrics import Metrics
from batchloom.running.executors.choices import ChoicesExecutor
from batchloom.running.executors.ctc import CTCCall
from batchloom.running.executors.decode import DecodeExecutor, why_not_decoded
from batchloom.running.executors.detection import DetectionCall, scoring_boxes
from batchloom.running.executors.device import Transfer, transfer_for
from batchloom.running.executors.forward import ForwardExecutor
from batchloom.running.executors.generate import Generate, GenerateExecutor
from batchloom.running.executors.language import LanguageExecutor
from batchloom.running.executors.model_call import ModelCall
from batchloom.running.executors.prefixes import PrefixExecutor, why_not_shared
from batchloom.running.executors.tagging import TaggingExecutor, tags_in_windows
from batchloom.running.inputs.collators import CollatorInfo, for_evaluation
from batchloom.running.inputs.families import Families
from batchloom.running.inputs.prepared import Preparer
from batchloom.running.inputs.schedule import Schedule
from batchloom.running.inputs.sharing import find_sharing
from batchloom.running.loop import Loop
from batchloom.running.options import Options
from batchloom.running.output.fingerprint import RunFingerprint, settings_of
from batchloom.running.output.resume import resume
from batchloom.running.output.sinks import OnDisk, Sink


def executor_for(model: ModelInfo, collator: CollatorInfo, options: Options, transfer: Transfer) -> ForwardExecutor:
    if options.step is Generate:  # type: ignore[comparison-overlap]
        raise BatchError("step= takes an instance. Write Generate(max_new_tokens=...).")
    if isinstance(options.step, Generate):
        return GenerateExecutor(model, collator, options, options.step, transfer)
    if options.step is None and CTCCall.fits(model, collator.tokenizer):
        return ForwardExecutor(model, collator, options, CTCCall(model, options, collator.tokenizer), transfer)
    if options.step is None and detects(collator.processor):
        detect = DetectionCall(model, options, collator.processor)
        return ForwardExecutor(model, collator, scoring_boxes(options), detect, transfer)
    if tags_in_windows(model, collator, options):
        return TaggingExecutor(model, collator, options, options.step or ModelCall(model, options), transfer)
    if options.step is not None:
        return ForwardExecutor(model, collator, options, options.step, transfer)
    if isinstance(collator.objective, Choices):
        return ChoicesExecutor(model, collator, options, transfer)
    scores_language = isinstance(collator.objective, Objective) and options.wants_loss and options.loss is None
    step = ModelCall(model, options)
    return (LanguageExecutor if scores_language else ForwardExecutor)(model, collator, options, step, transfer)


def top_rung_for(executor: ForwardExecutor) -> PrefixExecutor | DecodeExecutor | None:
    """The executor for shared prefixes or continuous decoding, if the step and the model allow one."""
    share, reason, cost = executor.options.share, None, PrefixExecutor.cost
    if share is False or (isinstance(executor, ChoicesExecutor) and executor.model.is_encoder_decoder):
        return None
    if isinstance(executor, GenerateExecutor):
        if (reason := why_not_decoded(executor)) is None:
            return DecodeExecutor(executor)
        cost = DecodeExecutor.cost
    elif isinstance(executor, LanguageExecutor) and (reason := why_not_shared(executor)) is None:
        return PrefixExecutor(executor)
    if share:
        warn(f"{cost}: {reason or 'that is for CausalLM(), Choices() and Generate, with no step or loss of your own'}.")
    return None


def _families(executor: LanguageExecutor) -> Families:
    # On an accelerator a tree loses the attention kernels that need no mask.
    least_saving = 0 if executor.options.share else 0.045 if executor.transfer.device.type == "cpu" else 0.25
    return Families(executor.collator.fields, executor.needs_only_tokens, least_saving)


def _fields_read(model: ModelInfo, options: Options) -> set[str]:
    """The parameters of the model's `forward`. Empty if unknown, as when the user's own code gets the batch."""
    has_own_code = any(map(callable, (options.step, options.loss, options.predictions, options.targets)))
    if has_own_code or not callable(model.inner):
        return set()
    named, has_kwargs = parameters_of(getattr(model.inner, "forward", model.inner))
    return set() if has_kwargs and not model.is_transformers else set(named)


class Run:
    """One pass of a model over data. Bad options are refused here, before any row is read.

    Make it and use it inside the guard of `lockstep`. `window_rows` is as for `Schedule`.
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        collator: Any,
        options: Options,
        lockstep: Lockstep,
        window_rows: Callable[[], int] | None = None,
    ) -> None:
        self._options, self._lockstep, self._started = options, lockstep, time.perf_counter()
        self._model = model
        with own_turn(model):
            self._set_up(model, data, collator, window_rows)

    def _set_up(self, model: Any, data: Any, collator: Any, window_rows: Callable[[], int] | None) -> None:
        options, lockstep = self._options, self._lockstep
        check_lengths(options.lengths, source := open_source(data))
        source, sharded = find_sharing(source, options.sharded, lockstep)
        shards = [] if options.steps_together else fsdp_modules(model)
        if shards and (options.device is not None or options.dtype is not None):
            raise BatchError(
                "an FSDP model runs where it is sharded, in its own precision. Leave out device= and dtype=."
            )
        lockstep.settle()
        info = ModelInfo.of(without_ddp(model, together=lockstep.ranks.size > 1, group=lockstep.ranks.group))
        self._running = ShardedWeights(shards, lockstep).gathered_on_demand
        self._same_model = SameModel(info.model, lockstep)
        with self._same_model.active():
            self.borrowed = Borrowed(info.model, options.device, options.dtype)
        with self.borrowed.active(), self._running():  # The check of packing runs the model.
            collator = for_evaluation(collator, info, isinstance(options.step, Generate))
            collator = CollatorInfo.of(informed(collator, source))
        device = self.borrowed.device
        preparer = Preparer(collator, options.names, _fields_read(info, options), options.may_compare)
        self._executor = executor = executor_for(
            info, collator, options.for_model(info), transfer_for(device, self.borrowed.input_dtype)
        )
        if lockstep.ranks.size > 1:
            require_same(lockstep, settings_of(executor) | {"share=": options.share}, "The results would be a mix.")
        self._schedule = Schedule(source, sharded, preparer, options, lockstep, device, executor.growth, window_rows)
        self._top = top_rung_for(executor)
        # Rows with pictures are not grouped by prefix: the same tokens may stand for different pictures.
        if self._top and isinstance(executor, LanguageExecutor) and getattr(collator.collate, "media", None) is None:
            self._schedule.families = _families(executor)
        executor.losses.sample = self._schedule.sample

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, the model is this run's: in eval mode, as the options ask, and the same on every rank."""
        with own_turn(self._model), self._same_model.active(), self.borrowed.active():
            yield

    def folder(self, folder: Path, overwrite: bool, metrics: Metrics) -> OnDisk:
        parts = self._executor, self._schedule, self._lockstep
        return OnDisk(folder, overwrite, metrics, self._lockstep, lambda: RunFingerprint(*parts))

    def complete(self, sink: Sink, progress: Callable[[int], None] | None = None) -> Results:
        """Run every row into the sink. `progress` is called with the number that this rank has finished."""
        require_same(self._lockstep, {"whether out= is given": isinstance(sink, OnDisk)}, "Rows would be lost.")
        with own_turn(self._model), sink, self.active():
            deque(self.steps(sink, progress), maxlen=0)
        return self._results

    def steps(self, sink: Sink, progress: Callable[[int], None] | None = None) -> Generator[bool, None, None]:
        """Resume if need be, then run the rows, yielding as `Loop.run` does. Advance it only inside `active()`."""
        schedule, lockstep, shows = self._schedule, self._lockstep, self._options.progress
        loop = Loop(self._executor, sink, lockstep, self._top)
        if not sink.passes_rows_on and (loop.ladder.may_fail or sink.done is not None):
            schedule.allow_rereading()
        if isinstance(sink, OnDisk):
            resume(sink, schedule, loop.ladder, self._executor, self._running, lockstep)
            if loop.end_window():  # Otherwise the stored rows failed their check, and the sink has started over.
                sink.begin(sink.earlier["batching"])
        total = len(schedule.source) if isinstance(schedule.source, IndexedRows) else None
        is_hidden = True if lockstep.ranks.rank else None if shows is None else not shows
        bar = tqdm(total=total, initial=sink.resumed_rows, unit=" rows", disable=is_hidden, leave=False)
        with bar, closing(schedule):
            if not bar.disable:
                loop.progress.append(lambda rows: bar.update(max(lockstep.all_rows, rows) + sink.resumed_rows - bar.n))
            loop.progress += [] if progress is None else [progress]
            yield from loop.run(schedule, self._running)
        if total not in (None, done := max(lockstep.all_rows, lockstep.rows) + sink.resumed_rows):
            raise BatchError(f"the data had {total:,} rows, but {done:,} were run. It must not change during the run.")
        self._results = loop.finish(self._started)
