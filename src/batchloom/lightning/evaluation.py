"""The callback for exact metrics and ordered results."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Callback

from batchloom.batching.batch import Batch
from batchloom.core.errors import BatchError
from batchloom.core.model import parameters_of
from batchloom.lightning.collector import Collector
from batchloom.results.results import Results
from batchloom.results.scoring.metrics import Metrics
from batchloom.running.options import Choice, Options, keeps_loss, kept_names
from batchloom.running.scoring.loss import LossFunction
from batchloom.running.unbatch.axes import Declared

_PREFIXES = {"validation": "val", "test": "test"}


class Evaluation(Callback):
    """Takes what `validation_step`, `test_step` and `predict_step` return, and treats it as `evaluate` does.

        evaluation = Evaluation(metrics={"f1": f1}, keep=["logits"])
        Trainer(callbacks=[evaluation]).validate(module, datamodule=data)    # logs val_loss and val_f1
        evaluation.results[17]["logits"]

    A step returns the model's outputs, or a dict with `loss` and `logits`. For the checks it runs a few more times on
    a row or two, with `self.log` and the module's torchmetrics left out of it.

    Args:
        metrics: As for `evaluate`; likewise `loss`, `predictions`, `targets`, `axes` and `check`. They are logged as
            `val_<name>` and `test_<name>`.
        keep: Outputs and input fields to keep for each row. By default nothing, and in `predict` every output.
        out: A folder for the results of `validate`, `test` or `predict`. Several loaders get a folder each inside it.
        overwrite: Replace the results that `out` holds.

    Attributes:
        results: Those of the last pass, the same on every rank. With several loaders, a dict of them.
    """

    def __init__(
        self,
        metrics: Mapping[str, Any] | None = None,
        *,
        keep: str | Iterable[str] | None = None,
        loss: LossFunction | Literal[False] | None = None,
        predictions: Choice = None,
        targets: Choice = None,
        axes: Declared | None = None,
        check: bool = True,
        out: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
    ) -> None:
        self._metrics, names = metrics, None if keep is None else kept_names(keep)
        self._predicting = Options(
            keep=names,
            wants_loss=keeps_loss(names),
            loss=loss or None,
            axes=axes,
            check=check,
            has_own_batches=True,
            may_compare=False,
        )
        self._evaluating = replace(
            self._predicting,
            keep=names or (),
            may_compare=True,
            wants_loss=loss is not False,
            wants_scores=bool(Metrics(metrics).objects),
            predictions=predictions,
            targets=targets,
        )
        self._out, self._overwrite = None if out is None else Path(out).absolute(), overwrite
        self._collectors: dict[int, Collector] = {}
        self._batch = Batch()
        self.results: Any = None

    def _start(self, batch: Any) -> None:
        if not isinstance(batch, Batch):
            raise BatchError(
                f"Evaluation needs to know each row's length, but the batch is a {type(batch).__name__}. "
                "Use batchloom's DataModule, or a Collator as the collate_fn."
            )
        self._batch = batch.to("cpu", copy=True)  # The step may edit its own.

    def _add(self, stage: str, trainer: Any, outputs: Any, batch_idx: int, index: int) -> None:
        loaders = _loaders(trainer, stage)
        if index not in self._collectors:
            name, loader = list(loaders.items())[index]
            options = self._predicting if stage == "predict" else self._evaluating
            collector = Collector(trainer, options, getattr(loader, "loader", loader), index)
            out = None if trainer.state.fn == "fit" else self._out
            metrics = None if stage == "predict" else self._metrics
            collector.open(metrics, out / str(name) if out and len(loaders) > 1 else out, self._overwrite)
            self._collectors[index] = collector
        step = getattr(trainer.lightning_module, f"{stage}_step")
        named, _ = parameters_of(step)
        places = [batch_idx, index][: 1 + (len(loaders) > 1)][: len(named) - 1 if named else None]
        self._collectors[index].add(self._batch, outputs, lambda batch: step(batch, *places))

    def _finish(self, stage: str, trainer: Any) -> None:
        names, collectors, self._collectors = list(_loaders(trainer, stage)), self._collectors, {}
        found: dict[Any, Results] = {names[index]: collector.finish() for index, collector in collectors.items()}
        for name, results in found.items() if stage in _PREFIXES else ():
            prefix = _PREFIXES[stage] if len(names) == 1 else f"{_PREFIXES[stage]}_{name}"
            for metric, value in _numbers(results.metrics, prefix).items():
                # Every rank has the same value, and the largest of those is exact.
                trainer.lightning_module.log(metric, value, sync_dist=True, reduce_fx="max", prog_bar=True)
        if not trainer.sanity_checking:
            self.results = found if len(names) > 1 else next(iter(found.values()), None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        while self._collectors:
            self._collectors.popitem()[1].abandon(exception)

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._start(batch)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._add(_stage(trainer), trainer, outputs, batch_idx, dataloader_idx)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish(_stage(trainer), trainer)

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end


def _stage(trainer: Any) -> str:
    return "predict" if trainer.predicting else "test" if trainer.testing else "validation"


def _loaders(trainer: Any, stage: str) -> dict[Any, Any]:
    """By name, or else by number."""
    loaders = getattr(trainer, f"{_PREFIXES.get(stage, stage)}_dataloaders")
    if isinstance(loaders, Mapping):
        return dict(loaders)
    return dict(enumerate(loaders if isinstance(loaders, (list, tuple)) else [loaders]))


def _numbers(metrics: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """Lightning logs single numbers only. Others, such as a confusion matrix, are in the results.

    It puts a Python float on the module's device, where NCCL needs it, but would leave a tensor on the CPU.
    """
    found = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            found.update(_numbers(value, f"{prefix}_{name}"))
        elif isinstance(value, (int, float)):
            found[f"{prefix}_{name}"] = float(value)
    return found
