"""Feeding metric objects, and finishing all metrics."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from batchloom.core.errors import BatchError
from batchloom.core.layout import Layout
from batchloom.core.ragged import Ragged
from batchloom.core.tree import map_leaves
from batchloom.results.chunk import take_cells
from batchloom.results.scoring.metric_inputs import (
    MetricInputs,
    Scores,
    pair_up,
    require_corners,
    scores_sequences,
    sums_numbers,
    vector_size_of,
)
from batchloom.results.scoring.ranking import Ranking, is_retrieval

# The name of scores whose predictions are the targets' log-probabilities, in place of logits.
LOG_PROBS = "<log_probs>"
_SLICE_ELEMENTS = 2**22


def is_object(metric: Any) -> bool:
    return hasattr(metric, "update") and hasattr(metric, "compute") and not isinstance(metric, type)


class Metrics:
    """The user's metrics. Objects are cloned and reset, so the user's own keep their state."""

    def __init__(self, metrics: Mapping[str, Any] | None) -> None:
        if metrics is not None and not hasattr(metrics, "items"):
            raise BatchError(f"metrics= takes a dict from names to metrics, but got a {type(metrics).__name__}.")
        self.given = dict(metrics.items()) if metrics is not None else {}
        self.objects: dict[str, Any] = {}
        for name, metric in self.given.items():
            if is_object(metric):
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

    @property
    def take_log_probs(self) -> bool:
        """Whether the objects need no more of the logits than each target's log-probability."""
        kinds = {(type(metric).__module__, type(metric).__name__) for metric in self.objects.values()}
        return kinds == {("torchmetrics.text.perplexity", "Perplexity")}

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
        return Metrics(self.given)

    def reset(self) -> None:
        """Forget the rows, but not what form their inputs were found to have."""
        self._fed = False
        for name, metric in self.objects.items():
            if hasattr(metric, "reset"):
                metric.reset()
            else:
                self.objects[name] = _fresh(self.given[name])

    def update(self, scores: Scores) -> None:
        """Feed one batch."""
        if scores.name == LOG_PROBS:
            self._feed_log_probs(scores)
            return
        plain = [name for name, metric in self.objects.items() if not isinstance(metric, Ranking)]
        for name in self.objects.keys() - plain:
            self._fed = True
            self.objects[name].update(scores)
        if self._vector_size is None:
            self._vector_size = vector_size_of(scores)
        has_sequences = isinstance(scores.targets, Ragged) and scores.targets.layout.ndim
        by_row = {name for name, metric in self.objects.items() if has_sequences and scores_sequences(metric)}
        for part in _in_slices(scores) if plain else ():
            if (pair := pair_up(part, self._vector_size)) is not None:
                self._fed = True
                for name in filter(lambda name: name not in by_row, plain):
                    self._feed(name, self.objects[name], scores, *pair)
        for row in range(len(scores.targets)) if by_row else ():
            one = scores._replace(
                predictions=take_cells(scores.predictions, [row]), targets=take_cells(scores.targets, [row])
            )
            if (pair := pair_up(one, 0)) is not None:
                for name in by_row:
                    self._feed(name, self.objects[name], scores, *pair, as_one_row=True)

    def _feed_log_probs(self, scores: Scores) -> None:
        """Perplexity gets logits for two classes: the target, and all the others together."""
        assert isinstance(scores.predictions, Ragged) and isinstance(scores.targets, Ragged)
        log_probs, targets = scores.predictions.values.double().clamp(max=0), scores.targets.values
        for metric in self.objects.values():
            own = log_probs if metric.ignore_index is None else log_probs[targets != metric.ignore_index]
            if len(own):
                self._fed, place = True, int(metric.ignore_index == 0)
                logits = torch.stack([own, (-own.expm1()).log()], 1).roll(place, 1)
                metric.update(logits[None], torch.full((1, len(own)), place))

    def _feed(
        self, name: str, metric: Any, scores: Scores, guesses: Any, wanted: Any, as_one_row: bool = False
    ) -> None:
        if torch.is_tensor(guesses):
            guesses, wanted = self._inputs.prepare(metric, scores, guesses, wanted, as_one_row)
        else:
            require_corners(metric, scores)
        try:
            metric.update(guesses, wanted)
        except (ValueError, RuntimeError, TypeError, AttributeError, IndexError) as error:
            raise BatchError(
                f"the metric {name!r} refused {_describe(guesses)} as predictions and {_describe(wanted)} as "
                f"targets: {error}\nCheck its options, or choose its inputs with predictions= and targets=.",
                field=scores.name,
            ) from error

    def value(self, name: str) -> Any:
        """An object that saw no rows has none."""
        return as_plain(self.objects[name].compute()) if self._fed else None

    def finish(self, results: Any) -> None:
        """Add each metric that has a value to `results.metrics`."""
        for name, metric in self.given.items():
            if name in self.objects:
                with warnings.catch_warnings():  # A rank without rows has only the others' counts, and no update.
                    warnings.filterwarnings("ignore", ".*was called before the ``update`` method")
                    results.metrics |= {} if (value := self.value(name)) is None else {name: value}
            elif len(results):
                results.metrics[name] = as_plain(metric(results))


def _in_slices(scores: Scores) -> Iterator[Scores]:
    """Logits over a vocabulary, some positions at a time: choosing the scored ones and softmax each make a copy."""
    predictions, targets = scores[:2]
    if isinstance(predictions, Ragged) and isinstance(targets, Ragged) and len(predictions.values) > _SLICE_ELEMENTS:
        ours, theirs = predictions.layout.shapes, targets.layout.shapes
        if ours.shape[1] == 2 and np.array_equal(ours[:, :1], theirs) and (ours[:, 1] == ours[0, 1]).all():
            logits, step = predictions.values.view(len(targets.values), -1), _SLICE_ELEMENTS // int(ours[0, 1]) or 1
            for start in range(0, len(logits), step):
                part = slice(start, start + step)
                yield scores._replace(predictions=_one_row(logits[part]), targets=_one_row(targets.values[part]))
            return
    yield scores


def _one_row(values: torch.Tensor) -> Ragged:
    return Ragged(values.view(-1), Layout.uniform(1, values.shape))


def _fresh(metric: Any) -> Any:
    clone = copy.deepcopy(metric)
    if hasattr(clone, "reset"):
        clone.reset()
    if isinstance(clone, torch.nn.Module):
        for part in clone.to("cpu").modules():
            if hasattr(part, "distributed_available_fn"):  # Or torchmetrics would add up the ranks a second time.
                part.distributed_available_fn = lambda: False  # type: ignore[assignment]
            if hasattr(part, "set_dtype") and (type(part).__name__ == "Perplexity" or sums_numbers(part)):
                part.set_dtype(torch.float64)  # type: ignore[operator]  # In float32 its sums would stop growing.
    return Ranking(clone) if is_retrieval(clone) else clone


def _describe(value: Any) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if torch.is_tensor(value) else f"a list of {len(value)} rows"


def as_plain(value: Any) -> Any:
    """Python numbers and lists in place of tensors, so that metrics print and serialise."""
    return map_leaves(
        lambda _, leaf: leaf.tolist() if isinstance(leaf, (torch.Tensor, np.ndarray, np.generic)) else leaf, value
    )
