"""One evaluation of a trainer's model, through batchloom's loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from transformers.trainer_utils import EvalLoopOutput

from batchloom.batching.collator import Collator
from batchloom.batching.objectives.base import Objective
from batchloom.core.errors import BatchError, warn
from batchloom.core.model import config_value
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.ranks import Ranks
from batchloom.hf.arrays import Arrays
from batchloom.hf.feed import Feed, trial_batch
from batchloom.hf.generation import HostGenerate
from batchloom.hf.host import has_own_loss, has_own_step
from batchloom.hf.scoring import Progress, Relay, Scoring
from batchloom.hf.steps import INPUTS, LABEL_IDS, LOSSES, HostStep, SmoothedLoss
from batchloom.results.chunk import Chunk
from batchloom.results.keeper import DEFAULT_MEMORY_LIMIT, Keeper
from batchloom.results.results import Results
from batchloom.running.engine import Request
from batchloom.running.evaluate import complete
from batchloom.running.loss import LOSS_NAMES
from batchloom.running.metrics import Metrics
from batchloom.running.outputs import is_empty
from batchloom.running.predict import predict
from batchloom.running.run import Options, Run, kept_names
from batchloom.running.sinks import InMemory
from batchloom.running.validation import repeatable

# With `batch_eval_metrics`, this many of the host's batches are sorted together, and so held at once.
_BATCHES_A_WINDOW = 4
_UNKNOWN_AXIS = "follows no input field"


class NotByRowsError(Exception):
    """The data cannot be evaluated a row at a time, for the reason given."""


class Evaluation:
    """Set-up looks at the first two rows, and runs them, to learn what the trainer's step returns."""

    def __init__(
        self,
        trainer: Any,
        feed: Feed,
        predicts: bool,
        ignore_keys: list[str] | None,
        generation: Mapping[str, Any] | None,
    ) -> None:
        self._trainer, self._feed, self._predicts, args = trainer, feed, predicts, trainer.args
        head = feed.peek(2)
        if not isinstance(head[0], Mapping):
            raise NotByRowsError("its rows are not mappings")
        self._carried = feed.carried(head[0]) if predicts else []
        feed.collator = repeatable(feed.collator, trainer.model)
        self._collator = feed.evaluating(head[0], self._carried)
        bare = self._collator if isinstance(feed.collator, Collator) else feed.evaluating(head[0], ())
        one, both = (trial_batch(bare, rows) for rows in (head[:1], head))
        if one is None or both is None or one.num_rows != 1:
            raise NotByRowsError("its collator does not give a mapping with one row for each")
        self._options = Options(
            max_tokens=trainer.max_tokens,
            batch_size=None if trainer.max_tokens else args.per_device_eval_batch_size,
            num_workers=args.dataloader_num_workers,
            progress=False,
            sharded=False,
        )
        self._generates = predicts and getattr(args, "predict_with_generate", False)
        self._generation = generation if self._generates and not has_own_step(trainer) else None
        if both.num_rows != len(head):
            self._one_at_a_time("the collator joins rows")
        elif self._generates and self._generation is None:
            self._one_at_a_time("the subclass generates in its own way")
        is_ours = isinstance(feed.collator, Collator)
        hidden = [name for name in head[0] if not feed.takes(name)] if is_ours else {*self._carried} - {*one}
        self._step = HostStep(trainer, feed, hidden, ignore_keys, predicts and self._generation is None)
        self._head, self._has_labels = head, any(name in one for name in trainer.label_names)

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
        progress = Progress(self._trainer, loader)
        try:
            return self._run(progress, keeps, prefix)
        except BatchError as error:
            if _UNKNOWN_AXIS not in error.problem or self._options.batch_size == 1:
                raise
            self._one_at_a_time(f"the output {error.field!r} has an axis whose padding cannot be told from its values")
        return self._run(progress, keeps, prefix)

    def _run(self, progress: Progress, keeps: bool, prefix: str) -> tuple[EvalLoopOutput, Results]:
        trainer, wanted = self._trainer, self._trainer.args.include_for_metrics
        step: Any = self._step
        outputs = self._output_names(step) if self._generation is None or self._has_labels else []
        has_loss = "loss" in outputs
        losses, loss_metrics = ["loss"] * (self._predicts and has_loss and "loss" in wanted), {}
        own = [name for name in (LABEL_IDS, INPUTS) if name in outputs] + losses
        if self._generation is not None:  # The loss takes a pass of its own.
            scored = self._pass(step, losses, True) if has_loss else None
            step = HostGenerate(trainer, self._generation, scored.padded("loss") if scored and losses else None)
            own = [
                "sequences",
                *[LABEL_IDS] * self._has_labels,
                *[INPUTS] * (INPUTS in wanted),
                *[LOSSES] * len(losses),
            ]
            has_loss, loss_metrics = False, scored.metrics if scored else {}
        carried = [name for name in self._carried if name not in (*outputs, *LOSS_NAMES)]
        scoring = Scoring(trainer, Arrays(step.prediction_names, own, self._generates, self._pad_id()), keeps)
        results = self._pass(step, [*step.prediction_names, *own, *carried], has_loss, scoring.relay, progress.reach)
        progress.finish()
        results.metrics.update(loss_metrics)
        return scoring.finish(results, prefix), results

    def _pass(
        self,
        step: Any,
        keep: list[str],
        wants_loss: bool,
        relay: Relay | None = None,
        progress: Callable[[int], None] = lambda _: None,
    ) -> Results:
        trainer, collator, loss = self._trainer, self._collator, None
        only_loss = wants_loss and not step.prediction_names and not has_own_loss(trainer)
        if only_loss and isinstance(getattr(collator, "objective", None), Objective):
            step = None  # The default step runs a vocabulary head on the scored positions only.
        if wants_loss and SmoothedLoss.is_used(trainer) and getattr(collator, "packing", None) is None:
            loss = SmoothedLoss(trainer)
        window = None if relay is None else lambda: _BATCHES_A_WINDOW * trainer.args.eval_batch_size
        lockstep = Lockstep(Ranks(alone=trainer.args.world_size == 1))
        request, options = Request(kept_names(keep), wants_loss, loss), replace(self._options, step=step)
        # Autocast here tells the spot check how much rounding to expect.
        with lockstep.guard(), trainer.accelerator.autocast():
            rows = self._feed.narrowed(self._carried)
            run = Run(trainer.model, rows, collator, request, options, lockstep, window)
            results, tally = complete(run, _Reporting(relay or Keeper(DEFAULT_MEMORY_LIMIT), lockstep, progress))
        tally.report(run.window)
        return results

    def _pad_id(self) -> int:
        given = (self._trainer.processing_class, getattr(self._collator, "tokenizer", None))
        sources = [getattr(source, "tokenizer", source) for source in given]
        for name in ("pad_token_id", "eos_token_id"):
            ids = [*(getattr(source, name, None) for source in sources), config_value(self._trainer.model, name)]
            if (found := next((id_ for id_ in ids if isinstance(id_, int)), None)) is not None:
                return found
        return 0


class _Reporting(InMemory):
    def __init__(self, keeper: Keeper, lockstep: Lockstep, progress: Callable[[int], None]) -> None:
        super().__init__(Metrics(None), keeper, lockstep)
        self._progress = progress

    def add(self, chunk: Chunk) -> None:
        super().add(chunk)
        self._progress(self._lockstep.rows + len(chunk.row_ids))
