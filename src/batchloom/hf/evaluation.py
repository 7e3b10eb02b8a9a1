"""One evaluation of a trainer's model, through batchloom's loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from transformers.trainer_utils import EvalLoopOutput

from batchloom.batching.collator import Collator
from batchloom.batching.names import IDS
from batchloom.batching.objectives.base import Objective
from batchloom.batching.objectives.causal import CausalLM
from batchloom.core.errors import BatchError, NotByRowsError, warn
from batchloom.core.model import ModelInfo, config_value
from batchloom.core.tree import Path, map_leaves
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.ranks import Ranks
from batchloom.hf.arrays import Arrays
from batchloom.hf.columns import TrainerData, trial_batch
from batchloom.hf.generation import TrainerGenerate
from batchloom.hf.scoring import Progress, RowsInOrder, Scoring
from batchloom.hf.sharded import gathering_set_up, may_run_different_batches, stepping_together, whole_weights
from batchloom.hf.steps import INPUTS, LABEL_IDS, LOSSES, SmoothedLoss, TrainerStep
from batchloom.hf.subclasses import has_own_loss, has_own_step
from batchloom.results.keeper import DEFAULT_MEMORY_LIMIT, Keeper
from batchloom.results.results import Results
from batchloom.results.scoring.metrics import Metrics
from batchloom.running.executors.base import CoupledLossError
from batchloom.running.inputs.collators import for_validation
from batchloom.running.loop import NeedsBatchesError
from batchloom.running.options import Options, kept_names
from batchloom.running.output.sinks import InMemory, InOrder
from batchloom.running.run import Run
from batchloom.running.scoring.loss import LOSS_NAMES, LossFunction
from batchloom.running.unbatch.outputs import is_empty

# With `batch_eval_metrics`, this many of the trainer's batches are sorted together, and so held at once.
_BATCHES_A_WINDOW = 4


class Evaluation:
    """Set-up runs the first row, to learn what the trainer's step returns."""

    def __init__(
        self,
        trainer: Any,
        given: Options,
        data: TrainerData,
        predicts: bool,
        ignore_keys: list[str] | None,
        generation: Mapping[str, Any] | None,
    ) -> None:
        self._trainer, self._data, self._predicts, args = trainer, data, predicts, trainer.args
        head = data.peek(max(args.per_device_eval_batch_size, 2))
        kept = {name.partition(".")[0] for name in given.keep or ()}
        self._carried = data.carried(head[0]) if predicts else []
        if isinstance(head[0], Mapping):
            self._carried += [name for name in head[0] if name in kept and not data.takes(name)]
        data.collator = for_validation(data.collator, ModelInfo.of(trainer.model))
        self._collator = data.evaluating(head[0], self._carried)
        bare = self._collator if isinstance(data.collator, Collator) else data.evaluating(head[0], ())
        one = trial_batch(bare, head[:1])
        if torch.is_tensor(one.get(IDS)) and len(one[IDS]) != 1:
            raise NotByRowsError(f"the collator makes {len(one[IDS])} sequences of 1 row")
        self._joins_rows = IDS not in one and one.num_rows != 1
        max_tokens = trainer.max_tokens
        if max_tokens and not isinstance(head[0], Mapping):
            warn("max_tokens cannot measure rows that are not mappings, so per_device_eval_batch_size is used.")
            max_tokens = None
        self._options = replace(
            given,
            max_tokens=max_tokens,
            batch_size=None if max_tokens else args.per_device_eval_batch_size,
            num_workers=args.dataloader_num_workers,
            progress=False,
            sharded=False,
            takes_axes=False,
            steps_together=gathering_set_up(trainer) is not None,
        )
        self._generates = predicts and getattr(args, "predict_with_generate", False)
        self._generation = generation if self._generates and not has_own_step(trainer) else None
        if self._generates and self._generation is None:
            warn("the subclass generates in its own way, so rows are evaluated one at a time.")
            self._options = replace(self._options, max_tokens=None, batch_size=1)
        is_ours = isinstance(data.collator, Collator)
        hidden = [name for name in head[0] if not data.takes(name)] if is_ours else {*self._carried} - {*one}
        self._step = TrainerStep(trainer, data, hidden, ignore_keys, predicts and self._generation is None, given)
        self._head, self._has_labels = head, any(name in one for name in trainer.label_names)
        self._has_other_fields = False
        if predicts and not is_ours:
            with suppress(NotByRowsError):
                self._has_other_fields = trial_batch(bare, head).keys() != one.keys()

    def _first_outputs(self, step: Any) -> dict[str, list[Any]]:
        """By name, what the step returns for each of the first rows alone, with tensors reduced to their shapes."""

        def look(model: Any, batch: Any) -> dict[str, Any]:
            for name, value in step(model, batch).items():
                if not is_empty(value):
                    value = value[:1] if isinstance(value, list) and len(value) == batch.num_rows else value
                    found.setdefault(name, []).append(map_leaves(_without_values, value))
            return {}

        def run(rows: list[Any], **budget: Any) -> None:
            plain = Options(keep=None, wants_loss=False, may_compare=False, check=False, progress=False, **budget)
            options = replace(plain, step=look, steps_together=self._options.steps_together)
            sink, lockstep = InOrder(), Lockstep(Ranks(alone=True))
            with lockstep.guard():
                Run(self._trainer.model, rows, self._collator, options, lockstep, sink.window_rows).complete(sink)

        found: dict[str, list[Any]] = {}
        try:
            run(self._head[: 1 + self._joins_rows], batch_size=1)
        except NotByRowsError:  # The model may need two rows.
            run(self._head[:1] * 2, batch_size=2)
        except BatchError:  # Beside other rows, the error can say whether they fail too.
            run(self._head[:3], batch_size=3)
            raise
        if self._has_other_fields:  # The stock loop's first batch may have a picture, and so more outputs.
            given = self._options
            run(self._head, batch_size=given.batch_size, max_tokens=given.max_tokens, lengths=given.lengths)
        return found

    def run(self, loader: Any, keeps: bool, prefix: str) -> tuple[EvalLoopOutput, Results]:
        """With `batch_eval_metrics`, predictions are held only if the caller `keeps` them."""
        progress = Progress(self._trainer, loader)
        trainer, wanted = self._trainer, self._trainer.args.include_for_metrics
        step: Any = self._step
        outputs = self._first_outputs(step) if self._generation is None or self._has_labels else {}
        kept = list(self._options.keep or ())
        has_loss = self._options.wants_loss and bool("loss" in outputs or (outputs and self._options.loss))
        if has_loss and isinstance(getattr(self._collator, "objective", None), CausalLM) and "loss" not in kept:
            kept.append("loss")  # So `trainer.results` has each example's loss.
        losses, loss_metrics = ["loss"] * (self._predicts and has_loss and "loss" in wanted), {}
        own = [name for name in (LABEL_IDS, INPUTS) if name in outputs] + losses
        if self._generation is not None:  # The loss takes a pass of its own.
            of_loss = {name: name for name in kept if name in LOSS_NAMES} | dict.fromkeys(
                [LOSSES] * len(losses), "loss"
            )
            scored = self._pass(step, [*of_loss.values()], True) if has_loss else None
            columns = {name: scored.column(source) for name, source in of_loss.items()} if scored else {}
            step = TrainerGenerate(trainer, self._generation, columns)
            own = [
                "sequences",
                *[LABEL_IDS] * self._has_labels,
                *[INPUTS] * (INPUTS in wanted),
                *[LOSSES] * len(losses),
            ]
            has_loss, loss_metrics = False, scored.metrics if scored else {}
        carried = [name for name in self._carried if name not in (*outputs, *LOSS_NAMES)]
        alone = {} if self._generation is not None else outputs
        arrays = Arrays(step.prediction_names, own, self._generates, self._pad_id(), alone, self._joins_rows)
        scoring = Scoring(trainer, arrays, keeps)
        names = [*step.prediction_names, *own, *carried, *kept]
        with scoring.reset_on_failure():
            results = self._pass(step, names, has_loss, scoring.relay, progress.reach)
        progress.finish()
        results.metrics.update(loss_metrics)
        return scoring.finish(results, prefix), results

    def _pass(
        self,
        step: Any,
        keep: list[str],
        wants_loss: bool,
        relay: RowsInOrder | None = None,
        progress: Callable[[int], None] | None = None,
    ) -> Results:
        trainer, collator = self._trainer, self._collator
        loss: LossFunction | None = None
        has_default_loss = wants_loss and not (has_own_loss(trainer) or self._options.loss)
        gathers = gathering_set_up(trainer)
        # The default step would leave out a router's term, which the trainer's loss has, and it reads weights directly.
        may_use_default = not (gathers or config_value(trainer.model, "output_router_logits"))
        if has_default_loss and not step.prediction_names and may_use_default:
            # It runs a vocabulary head on the scored positions only.
            step = None if isinstance(getattr(collator, "objective", None), Objective) else step
        if wants_loss and self._options.loss is not None:
            loss = self._step.given_loss
        elif wants_loss and SmoothedLoss.is_used(trainer) and getattr(collator, "packing", None) is None:
            loss = SmoothedLoss(trainer)
        window = None if relay is None else lambda: _BATCHES_A_WINDOW * trainer.args.eval_batch_size
        options = replace(self._options, step=step, keep=kept_names(keep), wants_loss=wants_loss, loss=loss)
        alone = trainer.args.world_size == 1
        if (
            gathers
            and not alone
            and (step is not self._step or self._generates or not may_run_different_batches(trainer))
        ):
            # Ranks that split the weights of each product lose nothing by it.
            if (getattr(trainer.model, "tp_size", None) or 1) < trainer.args.world_size:
                warn(f"under {gathers} all ranks must run the same modules, so here each of them runs every row.")
            alone = True
        lockstep = Lockstep(Ranks(alone=alone))
        options = replace(options, share=False) if gathers else options
        together = stepping_together(trainer, step, lockstep) if gathers and not alone else nullcontext()
        sink = InMemory(Metrics(None), relay or Keeper(DEFAULT_MEMORY_LIMIT), lockstep, passes_rows_on=bool(relay))
        # Autocast here tells the check how much rounding to expect.
        weights = whole_weights(trainer.model) if isinstance(step, TrainerGenerate) else nullcontext()
        with lockstep.guard(), trainer.accelerator.autocast(), together, weights, suppress(NeedsBatchesError):
            rows = self._data.narrowed(options.lengths, self._carried)
            return Run(trainer.model, rows, collator, options, lockstep, window).complete(sink, progress)
        raise NotByRowsError(str(CoupledLossError()))  # Without the advice on options that a trainer does not have.

    def _pad_id(self) -> int:
        given = (self._trainer.processing_class, getattr(self._collator, "tokenizer", None))
        sources = [getattr(source, "tokenizer", source) for source in given]
        for name in ("pad_token_id", "eos_token_id"):
            ids = [*(getattr(source, name, None) for source in sources), config_value(self._trainer.model, name)]
            if (found := next((id_ for id_ in ids if isinstance(id_, int)), None)) is not None:
                return found
        return 0


def _without_values(_: Path, leaf: Any) -> Any:
    return leaf.to("meta") if torch.is_tensor(leaf) else None
