"""One evaluation of a trainer's model, through batchloom's loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize, has_length

from batchloom.batching.objectives.base import Objective
from batchloom.core.errors import BatchError, warn
from batchloom.core.model import config_value
from batchloom.core.tree import map_leaves, walk
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.ranks import Ranks
from batchloom.hf.arrays import Arrays, Relay, results_of, with_results
from batchloom.hf.collators import repeatable, rows_made
from batchloom.hf.feed import Feed
from batchloom.hf.generation import HostGenerate
from batchloom.hf.host import has_own_loss, overrides
from batchloom.hf.steps import INPUTS, LABEL_IDS, LOSSES, HostStep, SmoothedLoss
from batchloom.results.chunk import Chunk
from batchloom.results.keeper import DEFAULT_MEMORY_LIMIT, Keeper
from batchloom.results.results import Results
from batchloom.running.engine import Request
from batchloom.running.evaluate import complete
from batchloom.running.metrics import Metrics
from batchloom.running.outputs import is_empty
from batchloom.running.predict import predict
from batchloom.running.run import Options, Run
from batchloom.running.sinks import InMemory

# With `batch_eval_metrics`, this many of the host's batches are sorted together, and so held at once.
_BATCHES_A_WINDOW = 4
_UNKNOWN_AXIS = "follows no input field"


class NotByRowsError(Exception):
    """The data cannot be evaluated a row at a time, for the reason given."""


class Evaluation:
    """Set-up looks at the first two rows, and runs them, to learn what the trainer's step returns."""

    def __init__(
        self, trainer: Any, feed: Feed, predicts: bool, ignore_keys: list[str] | None, generation: Mapping[str, Any]
    ) -> None:
        self._trainer, self._feed, self._predicts, args = trainer, feed, predicts, trainer.args
        head = feed.peek(2)
        if not isinstance(head[0], Mapping):
            raise NotByRowsError("its rows are not mappings")
        self._carried = feed.carried(head[0]) if predicts else []
        feed.collator = repeatable(feed.collator, trainer.model)
        self._collator = feed.evaluating(head[0], self._carried)
        if rows_made(self._collator, head[:1]) != 1:
            raise NotByRowsError("its collator does not give a mapping with one row for each")
        self._options = Options(
            max_tokens=trainer.max_tokens,
            batch_size=None if trainer.max_tokens else args.per_device_eval_batch_size,
            num_workers=args.dataloader_num_workers,
            progress=False,
            sharded=False,
        )
        self._generates = predicts and getattr(args, "predict_with_generate", False)
        self._generation = None if overrides(trainer, "prediction_step") or not self._generates else generation
        if rows_made(self._collator, head) != len(head):
            self._one_at_a_time("the collator joins rows")
        elif self._generates and self._generation is None:
            self._one_at_a_time("the trainer generates in a prediction_step of its own")
        hidden = {*self._carried, *(name for name in head[0] if not feed.takes(name))}
        self._step = HostStep(trainer, feed, hidden, ignore_keys, predicts and self._generation is None)
        self._head = head
        self._reported_steps = 0

    def _one_at_a_time(self, reason: str) -> None:
        warn(f"{reason}, so rows are evaluated one at a time.")
        self._options = replace(self._options, max_tokens=None, batch_size=1)

    def _output_names(self, step: Any) -> list[str]:
        def names(model: Any, batch: Any) -> dict[str, Any]:
            found.extend(name for name, value in step(model, batch).items() if not is_empty(value))
            return {}

        found: list[str] = []
        options: dict[str, Any] = {"check": False, "distributed": False, "progress": False, "step": names}
        list(predict(self._trainer.model, self._head, self._collator, batch_size=self._options.batch_size, **options))
        return found

    def run(self, loader: Any, keeps: bool, prefix: str) -> tuple[EvalLoopOutput, Results]:
        """With `batch_eval_metrics`, predictions are held only if the caller `keeps` them."""
        try:
            return self._run(loader, keeps, prefix)
        except BatchError as error:
            if _UNKNOWN_AXIS not in error.problem or self._options.batch_size == 1:
                raise
            self._one_at_a_time(f"the output {error.field!r} has an axis whose padding cannot be told from its values")
        return self._run(loader, keeps, prefix)

    def _run(self, loader: Any, keeps: bool, prefix: str) -> tuple[EvalLoopOutput, Results]:
        trainer, args, metrics = self._trainer, self._trainer.args, {}
        step: Any = self._step
        has_labels = self._generation is None or any(name in self._head[0] for name in trainer.label_names)
        outputs = self._output_names(step) if has_labels else []
        with_losses = self._predicts and "loss" in outputs and "loss" in args.include_for_metrics
        keep, scored = ["loss"] * with_losses, None
        if self._generation is not None:
            scored = self._pass(step, keep, True) if "loss" in outputs else None
            step = HostGenerate(trainer, self._generation, scored.padded("loss") if scored and with_losses else None)
            keep, outputs = ["sequences", *[LOSSES] * with_losses], [LABEL_IDS] * has_labels
            outputs += [INPUTS] * (INPUTS in args.include_for_metrics)
        keep += [*step.prediction_names, *(name for name in (LABEL_IDS, INPUTS) if name in outputs)]
        keep += [name for name in self._carried if name not in outputs and name not in keep]
        arrays = Arrays(step.prediction_names, self._generates, self._pad_id())
        scores = trainer.compute_metrics is not None and bool(step.prediction_names) and LABEL_IDS in outputs
        size = args.eval_batch_size * args.world_size

        def score_batch(batch: Results, is_last: bool) -> None:
            tensors = map_leaves(lambda _, x: x.to(args.device) if torch.is_tensor(x) else x, arrays.tensors(batch))
            if tensors[INPUTS] is not None:  # The stock loop gives a batch's inputs by name.
                tensors[INPUTS] = {trainer.model.main_input_name: tensors[INPUTS]}
            with torch.autocast(args.device.type, enabled=False):
                metrics.update(trainer.compute_metrics(with_results(tensors, batch), compute_result=is_last) or {})

        relay = None
        if scores and args.batch_eval_metrics:
            relay = Relay(size, score_batch, Keeper(DEFAULT_MEMORY_LIMIT) if keeps else None)
        results = self._pass(step, keep, "loss" in outputs, relay, lambda rows: self._report(loader, rows))
        self._report(loader, None)
        if scored is not None:
            results.metrics.update(scored.metrics)
        whole = with_results({"predictions": None, "label_ids": None}, results)
        if results.names:
            whole = (
                arrays.whole(results) if args.eval_do_concat_batches else arrays.by_batch(_cut(results, size), results)
            )
        if scores and relay is None:
            metrics = trainer.compute_metrics(whole)
        metrics = dict(denumpify_detensorize(metrics))  # type: ignore[no-untyped-call]
        metrics = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": x for name, x in metrics.items()}
        if "loss" in results.metrics:
            metrics = {f"{prefix}_loss": None, **metrics} | {f"{prefix}_loss": results.metrics["loss"]}
        return EvalLoopOutput(whole.predictions, whole.label_ids, metrics, len(results)), results

    def _pass(
        self,
        step: Any,
        keep: list[str],
        wants_loss: bool,
        relay: Relay | None = None,
        progress: Callable[[int], None] = lambda _: None,
    ) -> Results:
        trainer, collator, loss = self._trainer, self._collator, None
        if wants_loss and not self._predicts_with(step) and not has_own_loss(trainer):
            # The default step runs a vocabulary head on the scored positions only.
            step = None if isinstance(getattr(collator, "objective", None), Objective) else step
        if wants_loss and SmoothedLoss.is_used(trainer) and getattr(collator, "packing", None) is None:
            loss = SmoothedLoss(trainer)
        rows_a_rank = _BATCHES_A_WINDOW * trainer.args.eval_batch_size
        lockstep = Lockstep(Ranks(alone=trainer.args.world_size == 1))
        request, options = Request(tuple(keep), wants_loss, loss), replace(self._options, step=step)
        # Autocast here tells the spot check how much rounding to expect.
        with lockstep.guard(), trainer.accelerator.autocast():
            rows = self._feed.narrowed(self._carried)
            run = Run(trainer.model, rows, collator, request, options, lockstep, relay and (lambda: rows_a_rank))
            results, tally = complete(run, _Reporting(relay or Keeper(DEFAULT_MEMORY_LIMIT), lockstep, progress))
        tally.report(run.window)
        return results

    def _predicts_with(self, step: Any) -> bool:
        return self._predicts and not (self._generation is not None and step is self._step)

    def _pad_id(self) -> int:
        sources = (self._trainer.processing_class, getattr(self._collator, "tokenizer", None))
        sources = tuple(getattr(source, "tokenizer", source) for source in sources)
        for name in ("pad_token_id", "eos_token_id"):
            ids = [*(getattr(source, name, None) for source in sources), config_value(self._trainer.model, name)]
            if (found := next((id_ for id_ in ids if isinstance(id_, int)), None)) is not None:
                return found
        return 0

    def _report(self, loader: Any, rows: int | None) -> None:
        """Callbacks hear of as many steps as the host's loader has, which is what their progress bars count to."""
        trainer = self._trainer
        most = len(loader) if has_length(loader) else None  # type: ignore[no-untyped-call]
        steps = (most or 0) if rows is None else rows // trainer.args.eval_batch_size
        while self._reported_steps < min(steps, most or steps):
            self._reported_steps += 1
            trainer.control = trainer.callback_handler.on_prediction_step(trainer.args, trainer.state, trainer.control)


class _Reporting(InMemory):
    def __init__(self, keeper: Keeper, lockstep: Lockstep, progress: Callable[[int], None]) -> None:
        super().__init__(Metrics(None), keeper, lockstep)
        self._progress = progress

    def add(self, chunk: Chunk) -> None:
        super().add(chunk)
        self._progress(self._lockstep.rows + len(chunk.row_ids))


def _cut(results: Results, size: int) -> Iterator[Results]:
    for start in range(0, len(results), size):
        yield results_of([list(walk(row)) for row in results[start : start + size]])
