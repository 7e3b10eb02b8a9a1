"""The trainer's own way from a batch to a loss and predictions, as a step of `evaluate`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from batchloom.batching.batch import Batch
from batchloom.batching.collator import Collator
from batchloom.batching.names import IGNORE, LABELS
from batchloom.core.model import ModelInfo, config_value, unwrap
from batchloom.hf.columns import TrainerData
from batchloom.hf.subclasses import has_own_step, overrides
from batchloom.hf.weighting import LabelCounter
from batchloom.running.executors.model_call import requests_for
from batchloom.running.options import Options
from batchloom.running.unbatch.outputs import is_cache, is_empty

# Kept beside the model's own outputs, under the names that an `EvalPrediction` has for them.
PREDICTIONS, LABEL_IDS, INPUTS, LOSSES = "predictions", "label_ids", "inputs", "losses"


class TrainerStep:
    """Returns the loss, the logits to recompute it from, and what the stock loop would collect.

    Args:
        hidden: Columns that the model must not get.
        predicts: Whether predictions are wanted, and not only the loss.
        options: The trainer's own `keep` and `loss`.

    Attributes:
        prediction_names: The outputs that make up the predictions, known after the first calls. A row may lack some.
        before, first_batch: What is called before each step, and the batch of the first.
    """

    def __init__(
        self,
        trainer: Any,
        data: TrainerData,
        hidden: Collection[str],
        ignore_keys: list[str] | None,
        predicts: bool,
        options: Options,
    ) -> None:
        self._trainer, self._data, self._hidden = trainer, data, hidden
        self._ignore_keys, self._predicts = ignore_keys, predicts
        generates = predicts and getattr(trainer.args, "predict_with_generate", False)
        self._is_subclasses, self._counter = has_own_step(trainer) or generates, LabelCounter(trainer)
        self.prediction_names: list[str] = []
        self._kept, self._loss = {name.partition(".")[0] for name in options.keep or ()}, options.loss
        self._requests = requests_for(ModelInfo.of(trainer.model), self._kept) if self._kept else {}
        # Some trainers take a second pass to get the logits.
        self._is_loss_only = not (predicts or self._loss or self._kept - {"loss", "loss_weight"})
        self._outputs: list[Any] = []
        self.before: Callable[[], None] | None = None
        self.first_batch: Any = None

    def __call__(self, model: Any, batch: Batch) -> dict[str, Any]:
        trainer, self.first_batch = self._trainer, self.first_batch or batch
        if self.before:
            self.before()
        # Lists that another collator made are the model's, as in the stock loop.
        given = {**batch, **({} if isinstance(self._data.collator, Collator) else batch.meta)}
        left_out = {*self._hidden, *self._data.spare(batch)}
        inputs = {name: value for name, value in given.items() if name not in left_out} | self._requests
        # As in the stock loop, only the model's forward runs under mixed precision.
        with torch.autocast(trainer.args.device.type, enabled=False):
            with trainer.compute_loss_context_manager():
                loss, outputs, labels = (self._subclasses if self._is_subclasses else self._stock)(model, inputs)
            wanted = {"logits", *self._kept}
            returned = {name: value for name, value in outputs.items() if self._predicts or name in wanted}
            if self._predicts:
                names = [name for name in outputs if not self._is_ignored(name)]
                if trainer.preprocess_logits_for_metrics is not None and names:
                    whole = one_or_tuple([outputs[name] for name in names])
                    returned[PREDICTIONS] = trainer.preprocess_logits_for_metrics(whole, labels)
                    names = [PREDICTIONS]
                self.prediction_names = max(self.prediction_names, names, key=len)
                returned |= {name: [None] * batch.num_rows for name in self.prediction_names if name not in returned}
        if self._predicts:
            wants_inputs = INPUTS in trainer.args.include_for_metrics
            returned[LABEL_IDS] = labels
            returned[INPUTS] = batch[getattr(model, "main_input_name", "input_ids")] if wants_inputs else None
        return {**returned, "loss": loss}

    def given_loss(self, _: Any, batch: Batch) -> tuple[Any, Any]:
        """The trainer's `loss=`, on the model's own outputs for the batch that has just run."""
        assert self._loss is not None
        return self._loss(self._outputs.pop(), batch)

    def _is_ignored(self, name: str) -> bool:
        usual = config_value(self._trainer.model, "keys_to_ignore_at_inference") or []
        is_extra = any(name.endswith(request.removeprefix("output_")) for request in self._requests)
        return is_extra or name in (usual if self._ignore_keys is None else self._ignore_keys)

    def _subclasses(self, model: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any], Any]:
        step = self._trainer.prediction_step
        loss, predictions, labels = step(model, inputs, self._is_loss_only, ignore_keys=self._ignore_keys)
        outputs = {} if predictions is None else _named(predictions)
        self._outputs = [outputs] if self._loss else []
        return loss, outputs, labels

    def _stock(self, model: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any], Any]:
        trainer, names = self._trainer, self._trainer.label_names
        has_labels = bool(names) and all(inputs.get(name) is not None for name in names)
        labels, loss = one_or_tuple([inputs[name] for name in names]) if has_labels else None, None
        if has_labels or (not names and inputs.get("return_loss", trainer.can_return_loss)):
            count = self._counter.num_items(self._counter.scored(inputs))
            loss, outputs = trainer.compute_loss(model, inputs, return_outputs=True, num_items_in_batch=count)
            loss, outputs = loss.mean(), outputs if isinstance(outputs, Mapping) else outputs[1:]
        else:
            outputs = model(**inputs)
        if not isinstance(outputs, Mapping):
            outputs = _named(one_or_tuple(outputs) if isinstance(outputs, (tuple, list)) else outputs)
        self._outputs = [outputs] if self._loss else []
        wanted = {name: value for name, value in outputs.items() if name != "loss"}
        return loss, {name: value for name, value in wanted.items() if not (is_cache(value) or is_empty(value))}, labels


def one_or_tuple(values: Any) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _named(predictions: Any) -> dict[str, Any]:
    """Outputs without names. The first is taken for the logits, which is checked against the loss."""
    parts = predictions if isinstance(predictions, (tuple, list)) else [predictions]
    return {f"output_{place}" if place else "logits": part for place, part in enumerate(parts)}


class SmoothedLoss:
    """Each row's loss under `label_smoothing_factor`, from the trainer's own smoother."""

    def __init__(self, trainer: Any) -> None:
        self._smoother = trainer.label_smoother
        self._shifts = type(unwrap(trainer.model)).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()

    @staticmethod
    def is_used(trainer: Any) -> bool:
        changed = overrides(trainer, "compute_loss") or has_own_step(trainer)
        return trainer.label_smoother is not None and trainer.compute_loss_func is None and not changed

    def __call__(self, outputs: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        rows = zip(outputs["logits"].split(1), batch[LABELS].split(1), strict=True)
        means = torch.stack([self._smoother({"logits": logits}, labels, self._shifts) for logits, labels in rows])
        scored = (batch[LABELS][:, 1:] if self._shifts else batch[LABELS]) != IGNORE
        weights = scored.reshape(len(means), -1).sum(1)
        return torch.where(weights > 0, means.float() * weights, 0), weights
