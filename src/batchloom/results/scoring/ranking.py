"""torchmetrics' retrieval metrics, a query at a time.

They are given each candidate's rank in place of its score. For they take a score of 0 or less for "not retrieved",
round scores to float32, and settle ties by the order of their input, which here would be that of the batches.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from batchloom.batching.names import IGNORE
from batchloom.core.errors import BatchError, option
from batchloom.core.layout import Array, Ints
from batchloom.core.ragged import Ragged
from batchloom.results.reader import as_list
from batchloom.results.scoring.measures import Measure, numbered
from batchloom.results.scoring.metric_inputs import Scores


def is_retrieval(metric: Any) -> bool:
    kinds = type(metric).__mro__
    return any(kind.__name__ == "RetrievalMetric" and kind.__module__.startswith("torchmetrics.") for kind in kinds)


class Ranker:
    """A query's value depends only on the order of its relevances and on its ties, so each pattern is computed once."""

    def __init__(self, metric: Any) -> None:
        if metric.aggregation != "mean":
            raise BatchError(f"a retrieval metric must take the mean over queries, but has {metric.aggregation=}.")
        self._metric, self._known = metric, dict[bytes, float | None]()

    def values(self, scores: Array, relevance: Array, queries: Ints) -> tuple[Ints, Array]:
        """For each query that the metric does not skip: the place of its first candidate, and its value."""
        metric, is_scored = self._metric, relevance != IGNORE
        is_scored &= True if metric.ignore_index is None else relevance != metric.ignore_index
        if not len(places := np.flatnonzero(is_scored)):
            return places, np.zeros(0)
        if not (least := relevance[places].min()) >= 0:
            raise BatchError(f"a relevance must be 0 or more, but one is {least:g}. Fix the targets.")
        relevance = (relevance if metric.allow_non_binary_target else relevance > 0).astype(np.float32)
        # Among equal scores, the relevant come last.
        places = places[np.lexsort((relevance[places], -scores[places], queries[places]))]
        scores, starts = scores[places], np.flatnonzero(np.diff(queries[places], prepend=-1))
        patterns = np.column_stack([relevance[places], np.append(True, scores[1:] != scores[:-1])])
        patterns[starts, 1] = True
        found = [self._value(patterns[start:stop]) for start, stop in pairwise([*starts.tolist(), len(places)])]
        counts = np.array([value is not None for value in found])
        values = np.where(np.isnan(np.maximum.reduceat(scores, starts)), np.nan, np.array(found, np.float64))
        return np.minimum.reduceat(places, starts)[counts], values[counts]

    def _value(self, pattern: Array) -> float | None:
        """From best to worst, each candidate's relevance and whether its score is below the one before."""
        key = hashlib.blake2b(pattern.tobytes(), digest_size=16).digest()
        if key not in self._known:
            self._known[key] = self._computed(*torch.from_numpy(pattern).T.contiguous())
        return self._known[key]

    def _computed(self, relevance: torch.Tensor, is_lower: torch.Tensor) -> float | None:
        metric, kind = self._metric, type(self._metric).__name__
        is_empty = relevance.all() if kind == "RetrievalFallOut" else not relevance.any()
        if is_empty and metric.empty_target_action == "skip":
            return None
        averages_ties = kind in ("RetrievalNormalizedDCG", "RetrievalAUROC")
        ranks = len(relevance) + 1 - (is_lower if averages_ties else torch.ones_like(is_lower)).cumsum(0)
        metric.reset()
        targets = relevance if metric.allow_non_binary_target else relevance.long()
        metric.update(ranks, targets, torch.zeros(len(ranks), dtype=torch.int64))
        return float(metric.compute())


class ByQuery(Measure):
    """Each row is a candidate: its score, its relevance and its query's number. A query's value is at its first row."""

    queries: Ints
    by_row: Array

    def __init__(self, ranker: Ranker, scores: Array, relevance: Array, queries: Ints) -> None:
        self._ranker, self._scores, self._relevance, self.queries = ranker, scores, relevance, queries
        self._firsts, self._of_all = ranker.values(scores, relevance, queries)
        self.by_row = np.full(len(scores), np.nan)
        self.by_row[self._firsts] = self._of_all

    def _values(self, rows: Ints) -> tuple[Ints, Array]:
        """A slice may have only some of a query's candidates. Rows never repeat, since this measure adds up."""
        if len(rows) == len(self.queries):
            return self._firsts, self._of_all
        return self._ranker.values(self._scores[rows], self._relevance[rows], self.queries[rows])

    def value(self, rows: Ints) -> float | None:
        values = self._values(rows)[1]
        return math.fsum(values) / len(values) if len(values) else None

    def add_up(self, rows: Ints, groups: Ints, count: int) -> Array:
        firsts, values = self._values(rows)
        return np.column_stack([np.bincount(groups[firsts], own, count) for own in (values, None)])

    def finish(self, totals: Array) -> Array:
        with np.errstate(all="ignore"):
            return totals[:, :1] / totals[:, 1:]


def candidates(batches: Iterable[Scores]) -> tuple[Array, Array, Ints]:
    """The score, relevance and query of rows that are one candidate each."""
    columns: tuple[list[Any], ...] = [], [], []
    for scores in batches:
        for column, cells in zip(columns, (scores.predictions, scores.targets, scores.queries or []), strict=True):
            column += cells.tolist() if isinstance(cells, Ragged) else as_list(cells)
    try:
        numbers = [np.array([IGNORE if value is None else value for value in own], np.float64) for own in columns[:2]]
        if numbers[0].shape[1:] == (2,):  # A reranker with two classes, of which the second is "relevant".
            numbers[0] = np.diff(numbers[0])
        guesses, wanted = (own.reshape(len(columns[2])) for own in numbers)
    except (ValueError, TypeError):
        raise BatchError(
            f"with {option('queries')} a row is one candidate, and needs one score and one relevance. "
            f"Choose them with {option('predictions')} and {option('targets')}."
        ) from None
    queries, names = numbered(columns[2])
    if None in names:
        raise BatchError(f"some rows have no value in the field that {option('queries')} names. Give each its query.")
    return guesses, wanted, queries


class Ranking:
    """Stands in for a retrieval metric among a run's metric objects."""

    def __init__(self, metric: Any) -> None:
        self.ranker = Ranker(metric)
        self.reset()

    def reset(self) -> None:
        self._sum, self._count, self._batches = 0.0, 0, list[Scores]()

    def update(self, scores: Scores) -> None:
        if scores.queries is None:
            sums, counts = self.by_row(scores)
            self._sum, self._count = self._sum + math.fsum(sums), self._count + int(counts.sum())
        else:
            candidates([scores])  # A mistake should show at the first batch.
            self._batches.append(scores)

    def by_row(self, scores: Scores) -> tuple[Array, Array]:
        """For rows that are queries, or that have one at each position: the sum of their values, and how many."""
        sums, counts = np.zeros((2, len(scores.targets)))
        for row, guesses, wanted in _queries_in(scores):
            _, values = self.ranker.values(guesses, wanted, np.zeros(len(guesses), np.int64))
            sums[row], counts[row] = sums[row] + values.sum(), counts[row] + len(values)
        return sums, counts

    def compute(self) -> float | None:
        if self._batches:
            columns = candidates(self._batches)
            return ByQuery(self.ranker, *columns).value(np.arange(len(columns[0])))
        return self._sum / self._count if self._count else None


def _queries_in(scores: Scores) -> Iterator[tuple[int, Array, Array]]:
    """A query's target is a relevance for each candidate, or the index of the one that is relevant."""
    for row, (guesses, wanted) in enumerate(zip(as_list(scores.predictions), as_list(scores.targets), strict=True)):
        if wanted is None:
            continue
        guesses, wanted = torch.as_tensor(guesses), torch.as_tensor(wanted)
        shapes = f"predictions of shape {tuple(guesses.shape)} and targets of shape {tuple(wanted.shape)}"
        if guesses.ndim > 1 and guesses.shape == (*wanted.shape, 1):
            guesses = guesses[..., 0]
        elif guesses.ndim == 1 and wanted.shape == (1,) and len(guesses) > 1:
            wanted = wanted[0]
        are_indices = guesses.shape[:-1] == wanted.shape and not wanted.is_floating_point() and guesses.numel() != 1
        if not (guesses.is_floating_point() and guesses.ndim and (are_indices or guesses.shape == wanted.shape)):
            raise BatchError(
                f"a retrieval metric needs a score for each candidate, but a row has {guesses.dtype} {shapes}. "
                f"If each row is one candidate, name the field that has its query with {option('queries')}.",
                field=scores.name,
            )
        size = guesses.shape[-1]
        targets = wanted.reshape(-1).tolist() if are_indices else wanted.reshape(-1, size).double().numpy()
        for own, target in zip(guesses.reshape(-1, size), targets, strict=True):
            if not are_indices:
                yield row, own.double().numpy(), target
            elif 0 <= target < size:
                yield row, own.double().numpy(), (np.arange(size) == target).astype(np.float32)
            elif target != IGNORE:
                raise BatchError(f"the target {target} is none of the {size:,} candidates. Fix it.", field=scores.name)
