"""Feeding metric objects, and finishing all metrics."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from batchloom.core.errors import BatchError
from batchloom.core.ragged import Ragged
from batchloom.core.tree import map_leaves
from batchloom.results.chunk import take_cells
from batchloom.results.results import Results
from batchloom.running.scoring.metric_inputs import MetricInputs, Scores, pair_up, scores_sequences, vector_size_of


class Metrics:
    """The user's metrics. Objects are cloned and reset, so the user's own keep their state."""

    def __init__(self, metrics: Mapping[str, Any] | None) -> None:
        if metrics is not None and not hasattr(metrics, "items"):
            raise BatchError(f"metrics= takes a dict from names to metrics, but got a {type(metrics).__name__}.")
        self._all = dict(metrics.items()) if metrics is not None else {}
        self.objects: dict[str, Any] = {}
        for name, metric in self._all.items():
            if hasattr(metric, "update") and hasattr(metric, "compute") and not isinstance(metric, type):
                self.objects[name] = _fresh(metric)
            elif not callable(metric) or isinstance(metric, type):
                raise BatchError(
                    f"the metric {name!r} must be a function of the results, or an object with update() and "
                    f"compute(), but it is {metric!r}."
                )
        self._fed = False
        self._vector_size: int | None = None
        self._inputs = MetricInputs()

    @property
    def merge(self) -> bool:
        """Whether the objects' states are counts, which ranks can add up in place of exchanging their predictions."""
        return all(
            type(metric).__module__.startswith("torchmetrics.classification")
            and metric.full_state_update is False
            and not metric.dist_sync_on_step
            and all(map(torch.is_tensor, metric.metric_state.values()))
            for metric in self.objects.values()
        )

    def join(self, share: Callable[[Any], list[Any]], rank: int) -> None:
        """Add the other ranks' counts to this one's."""
        states = {name: metric.metric_state for name, metric in self.objects.items()}
        everyones = share([states, self._fed, self._inputs.got_probabilities])
        if {True, False} <= {theirs[2] for theirs in everyones}:
            raise BatchError("some predictions look like probabilities and some do not. Name logits 'logits'.")
        self._fed = any(theirs[1] for theirs in everyones)
        for name, metric in self.objects.items():
            for theirs in everyones[:rank] + everyones[rank + 1 :]:
                metric.merge_state(theirs[0][name])

    def fresh(self) -> Metrics:
        return Metrics(self._all)

    def update(self, scores: Scores) -> None:
        """Feed one batch."""
        if self._vector_size is None:
            self._vector_size = vector_size_of(scores)
        whole = pair_up(scores, self._vector_size)
        if whole is None:
            return
        self._fed = True
        for name, metric in self.objects.items():
            if not (scores_sequences(metric) and isinstance(scores.targets, Ragged) and scores.targets.layout.ndim):
                self._feed(name, metric, scores, *whole)
                continue
            for row in range(len(scores.targets)):
                one = scores._replace(
                    predictions=take_cells(scores.predictions, [row]), targets=take_cells(scores.targets, [row])
                )
                if (pair := pair_up(one, 0)) is not None:
                    self._feed(name, metric, scores, *pair, as_one_row=True)

    def _feed(
        self, name: str, metric: Any, scores: Scores, guesses: Any, wanted: Any, as_one_row: bool = False
    ) -> None:
        if torch.is_tensor(guesses):
            guesses, wanted = self._inputs.prepare(metric, scores, guesses, wanted, as_one_row)
        try:
            metric.update(guesses, wanted)
        except (ValueError, RuntimeError, TypeError, AttributeError, IndexError) as error:
            raise BatchError(
                f"the metric {name!r} refused {_describe(guesses)} as predictions and {_describe(wanted)} as "
                f"targets: {error}\nCheck its options, or choose its inputs with predictions= and targets=.",
                field=scores.name,
            ) from error

    def finish(self, results: Results) -> None:
        """Add each metric to `results.metrics`. One that saw no rows has no value, and is left out."""
        for name, metric in self._all.items():
            if name in self.objects and self._fed:
                with warnings.catch_warnings():  # A rank without rows has only the others' counts, and no update.
                    warnings.filterwarnings("ignore", ".*was called before the ``update`` method")
                    results.metrics[name] = _plain(self.objects[name].compute())
            elif name not in self.objects and len(results):
                results.metrics[name] = _plain(metric(results))


def _fresh(metric: Any) -> Any:
    clone = copy.deepcopy(metric)
    if hasattr(clone, "reset"):
        clone.reset()
    if isinstance(clone, torch.nn.Module):
        for part in clone.to("cpu").modules():
            if hasattr(part, "distributed_available_fn"):  # Or torchmetrics would add up the ranks a second time.
                part.distributed_available_fn = lambda: False  # type: ignore[assignment]
    return clone


def _describe(value: Any) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if torch.is_tensor(value) else f"a list of {len(value)} rows"


def _plain(value: Any) -> Any:
    """Python numbers and lists in place of tensors, so that metrics print and serialise."""
    return map_leaves(
        lambda _, leaf: leaf.tolist() if isinstance(leaf, (torch.Tensor, np.ndarray, np.generic)) else leaf, value
    )
