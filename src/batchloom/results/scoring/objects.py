"""Metric objects on some of a run's rows, and the descriptions from which a folder's can be made again."""

from __future__ import annotations

import importlib
import inspect
import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from batchloom.batching.names import IGNORE
from batchloom.core.layout import Array, Ints
from batchloom.core.ragged import Ragged
from batchloom.results.chunk import Chunk, take_cells
from batchloom.results.reader import join_cells, places_by_value, tensor_kind
from batchloom.results.scoring.measures import Mean, Measure, numbers_in
from batchloom.results.scoring.metric_inputs import Scores
from batchloom.results.scoring.metrics import Metrics, as_plain
from batchloom.results.scoring.ranking import ByQuery, Ranking, candidates

# A folder can name only these, which load no model and read no file.
_ERROR_RATES = ("WordErrorRate", "CharErrorRate")
_PACKAGES, _OF_TEXT = ("classification", "regression", "retrieval"), ("Perplexity", *_ERROR_RATES)
_ROWS_AT_ONCE = 8192


def describe(metric: Any) -> dict[str, Any] | None:
    """A torchmetrics object's class and options, if it keeps them under their names as plain values."""
    root, package, *_ = *type(metric).__module__.split("."), ""
    name = type(metric).__name__
    if root != "torchmetrics" or not (package in _PACKAGES or name in _OF_TEXT):
        return None
    options = {
        key: getattr(metric, key) for key in inspect.signature(type(metric).__init__).parameters if hasattr(metric, key)
    }
    is_plain = all(value is None or isinstance(value, (str, int, float)) for value in options.values())
    return {"package": package, "class": name, "options": options} if is_plain else None


def rebuild(description: Mapping[str, Any]) -> Any:
    package, name = description["package"], description["class"]
    if package not in _PACKAGES and (package != "text" or name not in _OF_TEXT):
        raise ValueError(f"it is described as {package}.{name}")
    kind = getattr(importlib.import_module(f"torchmetrics.{package}"), name)
    if not issubclass(kind, importlib.import_module("torchmetrics").Metric):
        raise ValueError(f"{name} is no metric")
    return kind(**description["options"])


class JoinedScores:
    """The batches' inputs to metric objects. Those that could have been one batch are joined into one."""

    def __init__(self, batches: list[Chunk], num_rows: int) -> None:
        alike: dict[Any, list[Chunk]] = {}
        for batch in batches:
            alike.setdefault(_form(batch), []).append(batch)
        self.parts, self.row_ids, self.num_rows = list[Scores](), list[Ints](), num_rows
        self._part_of, self._position_of = np.full(num_rows, -1), np.zeros(num_rows, np.int64)
        for own in alike.values():
            ids = np.concatenate([batch.row_ids for batch in own])
            self._part_of[ids], self._position_of[ids] = len(self.parts), np.arange(len(ids))
            columns = {path: join_cells([batch.columns[path] for batch in own]) for path in own[0].columns}
            self.parts.append(Scores.read(columns, own[0].notes))
            self.row_ids.append(ids)

    def take(self, rows: Ints) -> Iterator[Scores]:
        rows = rows[self._part_of[rows] >= 0]
        for places in places_by_value(self._part_of[rows]):
            whole = self.parts[self._part_of[rows[places[0]]]]
            for start in range(0, len(places), _ROWS_AT_ONCE):
                own = self._position_of[rows[places[start : start + _ROWS_AT_ONCE]]]
                yield whole._replace(
                    predictions=take_cells(whole.predictions, own),
                    targets=take_cells(whole.targets, own),
                    token_counts=None if whole.token_counts is None else whole.token_counts[own],
                    queries=None if whole.queries is None else take_cells(whole.queries, own),
                )

    def candidates(self) -> tuple[Array, Array, Ints] | None:
        """As `ranking.candidates`, for every row in order. One that was not scored is a query of its own."""
        if not self.parts or self.parts[0].queries is None:
            return None
        size, ids = self.num_rows, np.concatenate(self.row_ids)
        columns = np.zeros(size), np.full(size, float(IGNORE)), np.arange(size, 2 * size)
        for column, values in zip(columns, candidates(self.parts), strict=True):
            column[ids] = values
        return columns

    def right(self) -> Array | None:
        """1 where the top class is the target and 0 where not, if each row has one class as its target."""
        found = np.full(self.num_rows, np.nan)
        for (guesses, wanted, *_), ids in zip(self.parts, self.row_ids, strict=True):
            if not (isinstance(guesses, Ragged) and isinstance(wanted, Ragged)) or wanted.values.is_floating_point():
                return None
            sizes, is_scores = np.diff(guesses.offsets), guesses.values.is_floating_point()
            if (np.diff(wanted.offsets) != 1).any() or ((sizes > 1) != is_scores).any() or guesses.layout.ndim > 1:
                return None
            said = guesses.pad(-np.inf).float().argmax(1) if is_scores else guesses.values
            found[ids] = np.where(wanted.values < 0, np.nan, said == wanted.values)
        return found if self.parts else None

    def cross_entropies(self) -> Array | None:
        """Each row's loss and its weight, if each has the logits of its classes and one target."""
        found = np.zeros((2, self.num_rows))
        for scores, ids in zip(self.parts, self.row_ids, strict=True):
            guesses, wanted = scores[:2]
            if not (isinstance(guesses, Ragged) and isinstance(wanted, Ragged)) or guesses.layout.ndim != 1:
                return None
            if scores.loss_form != "cross-entropy" or "logit" not in scores.name or len(wanted.values) != len(ids):
                return None
            losses = functional.cross_entropy(guesses.pad(-np.inf).double(), wanted.values.long(), reduction="none")
            found[:, ids] = losses.numpy(), (wanted.values != IGNORE).numpy()
        return found

    def target_totals(self) -> Array | None:
        """The sum of each row's targets: enough to show that two runs' rows are not the same."""
        found = np.zeros(self.num_rows)
        for scores, ids in zip(self.parts, self.row_ids, strict=True):
            if not isinstance(wanted := scores.targets, Ragged):
                return None
            owners = np.arange(len(ids)).repeat(np.diff(wanted.offsets))
            found[ids] = np.bincount(owners, wanted.values.float().clamp(min=0).nan_to_num().numpy(), len(ids))
        return found if self.parts else None


def _form(batch: Chunk) -> Any:
    guesses, wanted, *_ = Scores.read(batch.columns, batch.notes)
    inner = None
    if isinstance(guesses, Ragged) and isinstance(wanted, Ragged):  # Such as the number of classes.
        shapes = guesses.layout.shapes[:, wanted.layout.ndim :]
        inner = shapes[0].tobytes() if (shapes == shapes[0]).all() else None
    return *batch.notes["scores"].values(), *map(tensor_kind, batch.columns.values()), inner


def measure_of(name: str, metric: Any, scores: JoinedScores) -> Measure:
    metrics = Metrics({name: metric})
    if (describe(metric) or {}).get("class") in _ERROR_RATES:
        return _ErrorRate(name, metrics, scores)
    if not isinstance(ranking := metrics.objects[name], Ranking):
        return _ObjectMeasure(name, metrics, scores)
    if (columns := scores.candidates()) is not None:
        return ByQuery(ranking.ranker, *columns)
    sums, counts = np.zeros((2, scores.num_rows))
    for part, ids in zip(scores.parts, scores.row_ids, strict=True):
        sums[ids], counts[ids] = ranking.by_row(part)
    return Mean(sums, counts)


class _ObjectMeasure(Measure):
    """It adds up if its state is tensors, and those of the groups add up to that of all the rows."""

    most_groups = 2048

    def __init__(self, name: str, metrics: Metrics, scores: JoinedScores) -> None:
        self._name, self._metrics, self._scores = name, metrics, scores
        if (state := self._state(np.zeros(0, np.int64))) is not None:
            self.has_room_for(len(state))

    def _fed(self, rows: Ints) -> Any:
        self._metrics.reset()
        for scores in self._scores.take(rows):
            self._metrics.update(scores)
        return self._metrics.objects[self._name]

    def value(self, rows: Ints) -> Any:
        self._fed(rows)
        with warnings.catch_warnings():  # Such as of a class that a resample lacks.
            warnings.simplefilter("ignore")
            return self._metrics.value(self._name)

    def _state(self, rows: Ints) -> Array | None:
        state = getattr(self._fed(rows), "metric_state", None)
        if not state or not all(map(torch.is_tensor, state.values())):
            return None
        self._like = dict(state)
        return np.concatenate([value.double().numpy().ravel() for value in state.values()])

    def add_up(self, rows: Ints, groups: Ints, count: int) -> Array | None:
        whole = self._state(rows)
        if whole is None or whole.size * count > 2**25:
            return None
        like, totals = self._like, np.zeros((count, whole.size))
        for places in places_by_value(groups):
            if (own := self._state(rows[places])) is None or own.size != whole.size:
                return None
            totals[groups[places[0]]] = own
        self._like = like
        if not np.allclose(totals.sum(0), whole, rtol=1e-4, atol=1e-6 * np.abs(totals).sum(0).max()):
            return None
        # A state may also be kept outside `metric_state`.
        found, expected = self.finish(whole[None])[0], list(numbers_in(self.value(rows)).values())
        return totals if len(found) == len(expected) and np.allclose(found, expected, 1e-4, equal_nan=True) else None

    def finish(self, totals: Array) -> Array:
        metric, found = self._metrics.objects[self._name], []
        parts = torch.split(torch.from_numpy(totals), [like.numel() for like in self._like.values()], 1)
        states = [
            part.reshape(len(totals), *like.shape).to(like.dtype, copy=True).unbind()
            for part, like in zip(parts, self._like.values(), strict=True)
        ]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for state in zip(*states, strict=True):
                vars(metric).update(zip(self._like, state, strict=True))
                try:  # The class's own method, since the object's remembers its last result.
                    found.append(list(numbers_in(as_plain(type(metric).compute(metric))).values()))
                except (ValueError, RuntimeError):  # Such as R2 of one row.
                    found.append([])
        width = max(map(len, found))
        return np.array([line or [np.nan] * width for line in found])


class _ErrorRate(_ObjectMeasure):
    counts_errors = True

    @cached_property
    def by_row(self) -> Array:  # type: ignore[override]
        rows = np.arange(self._scores.num_rows)[:, None]
        return np.array([float(self._fed(row).metric_state["errors"]) for row in rows])
