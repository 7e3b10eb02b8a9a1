"""A finished run's metrics as functions of its rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from batchloom.core.errors import BatchError, count, option, phrase
from batchloom.core.layout import Array, Ints
from batchloom.core.tree import is_under, name_of
from batchloom.results.chunk import LOSSES, RIGHT, Chunk, Contents
from batchloom.results.reader import ColumnReader, TakenCells, places_by_value
from batchloom.results.record import Record
from batchloom.results.scoring import tasks
from batchloom.results.scoring.bootstrap import Bootstrap
from batchloom.results.scoring.measures import Mean, Measure, Recomputed, numbered, numbers_in
from batchloom.results.scoring.metrics import Metrics, as_plain, is_object
from batchloom.results.scoring.objects import JoinedScores, measure_of, rebuild
from batchloom.results.scoring.row_scores import RowScores

Column = str | Iterable[Any]
_MOST_ROWS_FOR_A_FUNCTION = 5000


class Scorecard:
    """A measure counts only if it gives the run's own value on all the rows.

    Args:
        as_results: Makes the `Results` that a metric function gets, from some of the rows.
        metrics: Those to work out anew, in place of the run's with the same names.
        measures: A command's, if it has made them already.

    Attributes:
        totals: Each metric's value on all the rows.
        unmeasured: For the metrics without a measure, the reason.
    """

    def __init__(
        self,
        contents: Contents,
        totals: Mapping[str, Any],
        stats: Mapping[str, Any],
        record: Record,
        as_results: Callable[[Contents], Any],
        metrics: Mapping[str, Any] | None = None,
        measures: Mapping[str, Measure] | None = None,
    ) -> None:
        if contents.present is not None:
            raise BatchError(f"the results hold only a part of the rows. Run {phrase('the same call')} to its end.")
        self.contents, self.stats, self.record, self._as_results = contents, stats, record, as_results
        self.all_rows, self.totals, self._readers = np.arange(contents.num_rows), dict(totals), dict[Any, Any]()
        self.measures, self.unmeasured = dict[str, Measure](), dict[str, str]()
        self._ready, self.anew = measures, Metrics(metrics).given
        for name in {**totals, **self.anew} if contents.num_rows else ():
            measure = self._measure(name)
            if name in self.anew:
                if isinstance(measure, str):
                    raise BatchError(f"the metric {name!r} cannot be worked out, since {measure}.")
                self.totals[name] = measure.value(self.all_rows)
            if not isinstance(measure, str) and not _agree(measure.value(self.all_rows), self.totals[name]):
                measure = "its value is not what the stored rows give"
            if isinstance(measure, str):
                self.unmeasured[name] = measure
            else:
                self.measures[name] = measure

    # The stored rows.

    @cached_property
    def row_scores(self) -> RowScores:
        shards = [chunk for chunk in self.contents.chunks if not isinstance(chunk, Chunk)]
        return self.record.rows or RowScores.read(shards)

    @cached_property
    def scores(self) -> JoinedScores | None:
        batches = list(self.row_scores.scored_batches())
        return JoinedScores(batches, self.contents.num_rows) if batches else None

    @property
    def input_names(self) -> set[str]:
        return {*self.row_scores.hashes(0), *self.record.stored_inputs}

    def has(self, name: str) -> bool:
        return any(is_under(path, name) for path in self.contents.paths)

    def reader(self, name: str) -> Any:
        """For one leaf, by its dotted name."""
        paths = [path for path in self.contents.paths if is_under(path, name)]
        if len(paths) != 1:
            kept = list(map(name_of, paths or self.contents.paths))
            if paths:
                raise BatchError(f"holds several columns. Name one of {kept}.", name)
            raise BatchError(f"was not kept; the results hold {kept}. Add it to {option('keep')}.", name)
        return self._reader(paths[0])

    def _reader(self, path: Any) -> Any:
        if path not in self._readers:
            self._readers[path] = ColumnReader(self.contents, path)
        return self._readers[path]

    def numbered(self, column: Column) -> tuple[Ints, list[Any]]:
        if not isinstance(column, Iterable):
            raise BatchError(f"expected a column's name or a value for each row, but got a {type(column).__name__}.")
        values: Any = self.reader(column) if isinstance(column, str) else column
        numbers, names = numbered(values.to_pylist() if hasattr(values, "to_pylist") else values)
        if len(numbers) != self.contents.num_rows:
            raise BatchError(f"expected a value for each of {len(self.all_rows):,} rows, but got {len(numbers):,}.")
        return numbers, names

    def slices(self, column: Column) -> dict[Any, Ints]:
        """The rows of each value. The values are sorted if they can be, and `None` comes last."""
        numbers, names = self.numbered(column) if len(self.all_rows) else (self.all_rows, [])
        slices = dict(zip(names, places_by_value(numbers), strict=True))
        with suppress(TypeError):
            names = sorted(names, key=lambda name: (name is None, name))
        return {name: slices[name] for name in names}

    # The measures.

    def values(self, rows: Ints) -> dict[str, Any]:
        found = {name: measure.value(rows) for name, measure in self.measures.items()}
        return {name: value for name, value in found.items() if value is not None}

    def _measure(self, name: str) -> Measure | str:
        metric, described = {**self.record.given, **self.anew}.get(name), self.record.about.get("metrics", {})
        if name not in self.anew and name in self._of_command:
            return self._of_command[name]
        if metric is None and described.get(name):
            with suppress(Exception):  # Another release of torchmetrics may have other options.
                metric = rebuild(described[name])
        if metric is not None and not is_object(metric):
            return Recomputed(functools.partial(self._call, metric), _MOST_ROWS_FOR_A_FUNCTION)
        if metric is not None and self.scores is not None:
            return measure_of(name, metric, self.scores)
        if metric is not None and self.row_scores.scored is None:
            return "its inputs were too large to hold. Reduce them with predictions=, or store them with out="
        if metric is not None:
            return "the run had no metric object, and so did not set its predictions and targets aside"
        if name not in described and (own := self._of_totals(name)) is not None:
            return own
        if name in described or self.scores is not None:
            return f"the results do not say how it is worked out. {phrase('Pass it again, with metrics=')}"
        return "the run did not store what it takes from each row"

    @cached_property
    def _of_command(self) -> Mapping[str, Measure]:
        if self._ready is not None or (command := self.record.command) is None:
            return self._ready or {}
        try:
            return tasks.measures_from(self.reader, self.has, list(self.totals), command.get("classes"))
        except BatchError:
            raise
        except (KeyError, TypeError, ValueError):  # A program's columns may be named as a command's are.
            return {}

    def _of_totals(self, name: str) -> Measure | str | None:
        rows = self.contents.num_rows
        if name in ("loss", "perplexity"):
            if self.stats.get("batching") == "as given":
                return "it depends on which rows share a batch"
            if (losses := self.losses) is None:
                return "the run did not store each row's loss"
            return Mean(losses[0], losses[1], np.exp if name == "perplexity" else np.positive)
        if name in ("accuracy", "accuracy_norm") and (pairs := self.row_scores.pairs(RIGHT, rows)) is not None:
            right = pairs[int(name == "accuracy_norm")]
            return Mean(right.clip(0), 1.0 * (right != -1))
        # Version 1 does not describe its metrics. With classes of equal size, this could be a mean over them.
        is_unnamed = not self.record.about and name.lower() in ("accuracy", "acc") and self.scores is not None
        if is_unnamed and self.scores and (top := self.scores.right()) is not None:
            classes = np.unique(self.scores.target_totals()[top >= 0], return_inverse=True)[1]  # type: ignore[index]
            by_class = np.bincount(classes, top[top >= 0]) / np.bincount(classes)
            return None if _agree(by_class.mean(), self.totals[name]) else Mean(np.nan_to_num(top), 1.0 * (top >= 0))
        return None

    @cached_property
    def losses(self) -> Array | None:
        """Each row's sum and weight. Version 1 has them if they were kept, or if the logits of classes were scored."""
        rows, total = self.contents.num_rows, self.stats.get("loss_weight")
        found = self.row_scores.pairs(LOSSES, rows)
        if found is not None and _agree(found[1].sum(), total):
            return found
        if self.has("loss") and (self.has("loss_weight") or (total and total % rows == 0)):
            with suppress(BatchError, TypeError, ValueError):  # A step may return anything under these names.
                weights = self._floats("loss_weight") if self.has("loss_weight") else np.ones(rows)
                return np.array([np.where(weights > 0, self._floats("loss") * weights, 0), np.nan_to_num(weights)])
        return self.scores.cross_entropies() if self.scores else None

    def _floats(self, name: str) -> Array:
        return np.array(list(self.reader(name)), np.float64).reshape(self.contents.num_rows)

    def _call(self, function: Callable[[Any], Any], rows: Ints) -> Any:
        columns: dict[Any, Any] = {
            path: TakenCells(functools.partial(self._reader, path), rows) for path in self.contents.paths
        }
        places = np.arange(len(rows))
        chunks = [Chunk(places, columns)] if columns else []
        results = self._as_results(Contents(chunks, len(rows), 0 * places, places, self.contents.paths))
        results.metrics = _OnDemand(lambda name: self.measures[name].value(rows))
        return as_plain(function(results))

    def bootstrap(self, cluster: tuple[Ints, list[Any]] | None, seed: int, resamples: int | None) -> Bootstrap:
        """A ranking's candidates are drawn a query at a time."""
        queries = next((own.queries for own in self.measures.values() if own.queries is not None), None)
        if cluster is None:
            return Bootstrap(queries, seed, resamples, "rows" if queries is None else "queries")
        numbers, names = cluster
        if empty := [place for place, name in enumerate(names) if name in (None, "")]:
            rows = count(int(np.isin(numbers, empty).sum()), "row")
            raise BatchError(f"the column of {option('cluster')} is empty in {rows}. Give each row its cluster.")
        if queries is not None and len(np.unique(queries * len(names) + numbers)) > len(np.unique(queries)):
            raise BatchError(f"{option('cluster')} splits a query's candidates. Each query must lie in one cluster.")
        return Bootstrap(numbers, seed, resamples, "clusters")


class _OnDemand(dict[str, Any]):
    """A metric function may read the metrics before it, but most do not."""

    def __init__(self, work_out: Callable[[str], Any]) -> None:
        self._work_out = work_out

    def __missing__(self, name: str) -> Any:
        return self._work_out(name)


def _agree(found: Any, expected: Any) -> bool:
    ours, theirs = numbers_in(found), numbers_in(expected)
    return ours.keys() == theirs.keys() and all(
        math.isclose(value, theirs[name], rel_tol=1e-4, abs_tol=1e-6)
        or (value != value and theirs[name] != theirs[name])
        for name, value in ours.items()
    )
