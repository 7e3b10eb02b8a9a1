"""Two runs on the same rows: how far each metric differs, how sure that is, and in which rows."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from batchloom.core.errors import BatchError, count
from batchloom.core.layout import Array, Ints
from batchloom.core.text import aligned
from batchloom.core.tree import name_of
from batchloom.results.results import Results, scorecard_of
from batchloom.results.same_rows import require_same_rows
from batchloom.results.scorecard import Column, Scorecard
from batchloom.results.scoring.bootstrap import NoIntervalError, require_few_slices
from batchloom.results.scoring.measures import numbers_in

Run = Results | str | os.PathLike[str]
# A larger metric is such as a confusion matrix.
_MOST_NUMBERS = 256
# Version 1 does not say which of its columns are inputs.
_OF_INPUTS = ("text", "prompt", "label", "labels")


def compare(
    a: Run,
    b: Run,
    *,
    cluster: Column | None = None,
    metrics: Mapping[str, Any] | None = None,
    same: str | Sequence[str] = (),
    seed: int = 0,
    resamples: int | None = None,
) -> Comparison:
    """How `b` differs from `a`, with a 95% interval from a bootstrap that draws the same rows for both.

        compare(old, new).metrics["loss"]   # {"a": 4.74, "b": 4.70, "difference": -0.04, "interval": (-0.06, -0.02)}

    Runs on other rows, or on the same in another order, are refused.

    Args:
        a, b: `Results`, or the folders that hold them.
        cluster: A kept column, or a value for each row. Rows with the same value are drawn together.
        metrics: As for `evaluate`: more metrics, or those that a folder cannot hold, such as functions.
        same: The fields that show the rows to be the same, where others differ on purpose, as with two prompts.
        seed: For the resamples.
        resamples: By default 2,000, or 500 for a metric that has to be worked out anew for each.
    """
    return Comparison(
        _opened(a), _opened(b), cluster, metrics, [same] if isinstance(same, str) else same, seed, resamples
    )


def _opened(run: Run) -> Results:
    if not isinstance(run, (Results, str, os.PathLike)):
        raise BatchError(f"compare takes Results or a folder that holds them, but got a {type(run).__name__}.")
    return run if isinstance(run, Results) else Results.open(run)


class Comparison:
    """What `compare` returns. It prints as a table.

    Attributes:
        metrics: By name: `a`, `b`, the `difference` b - a, and its `interval`, which is `None` where there is none.
        mended, broken: The rows where `b` does better, and worse. The largest changes come first.
        judged_by: The metric whose value for each row decides that.
        notes: Why a metric has no interval or is left out, and what else to know.
        rows, unit, units: How many rows there are; what was resampled, such as "rows" or "clusters"; and how many.
    """

    def __init__(
        self,
        a: Results,
        b: Results,
        cluster: Column | None,
        metrics: Mapping[str, Any] | None,
        same: Sequence[str],
        seed: int,
        resamples: int | None,
    ) -> None:
        if not len(a) or not len(b):
            raise BatchError("a run has no rows, so there is nothing to compare.")
        self.a, self.b, self.rows, self.notes = a, b, len(a), list[str]()
        self._cards = first, second = scorecard_of(a, metrics), scorecard_of(b, metrics)
        require_same_rows(first, second, same)
        clusters = None if cluster is None else self._holder(cluster).numbered(cluster)
        self._bootstrap = first.bootstrap(clusters, seed, resamples)
        self.unit, self.units = self._bootstrap.unit, int(self._bootstrap.units(first.all_rows).max()) + 1
        self._names = [name for name in {**first.totals, **second.totals} if self._is_comparable(name)]
        self.metrics = self._differences(first.all_rows, [first.totals, second.totals], self.notes)
        if not self.metrics:
            names = f"{list(first.totals)} and {list(second.totals)}"
            raise BatchError(" ".join([f"the runs have no metric in common: they have {names}.", *self.notes]))
        self._note_other_tokens()
        self._judge()

    def _holder(self, column: Column) -> Scorecard:
        """One run is enough to have kept a column."""
        first, second = self._cards
        return second if isinstance(column, str) and second.has(column) and not first.has(column) else first

    def _is_comparable(self, name: str) -> bool:
        cards = self._cards
        described = [card.record.about.get("metrics", {}).get(name) for card in cards if name not in card.anew]
        classes = [[own.casefold() for own in (card.record.command or {}).get("classes") or ()] for card in cards]
        queries = [getattr(card.measures.get(name), "queries", None) for card in cards]
        if not all(name in card.totals for card in cards):
            reason = "only one run has it"
        elif described and all(described) and described[0] != described[1]:
            reason = "the runs define it differently"
        elif name == "f1" and len(classes[0]) == 2 and classes[0] == classes[1][::-1]:
            reason = "it is that of class 1, which is another class in each run"
        elif all(name in card.measures for card in cards) and not _same_groups(*queries):
            reason = "the runs group the rows into other queries"
        elif len(numbers_in(cards[0].totals[name])) > _MOST_NUMBERS:
            reason = f"it has more than {_MOST_NUMBERS} numbers"
        else:
            return True
        self.notes.append(f"{name} is left out: {reason}.")
        return False

    def _differences(self, rows: Ints, values: list[dict[str, Any]], notes: list[str]) -> dict[str, dict[str, Any]]:
        """A metric that is a list or a dict has an entry for each number, under its dotted name."""
        found = {}
        for name in self._names:
            first, second = (numbers_in(own.get(name)) for own in values)
            parts = [part for part in first if part in second]
            intervals: list[Any] = [None] * len(parts)
            try:
                if reason := next(filter(None, (card.unmeasured.get(name) for card in self._cards)), None):
                    raise NoIntervalError(reason)
                measures = [card.measures[name] for card in self._cards]
                intervals = self._bootstrap.intervals(measures, rows, parts, [first, second]) if parts else []
            except NoIntervalError as error:
                notes.append(f"{name} has no interval: {error}.")
            for part, interval in zip(parts, intervals, strict=True):
                figures = {"a": first[part], "b": second[part], "difference": second[part] - first[part]}
                found[f"{name}.{part}" if part else name] = figures | {"interval": interval}
        return found

    def by(self, column: Column) -> dict[Any, dict[str, Any]]:
        """For each value of a column, the number of its `rows`, and each metric as in `metrics` for those rows."""
        slices = self._holder(column).slices(column)
        require_few_slices(len(slices))
        return {
            value: {"rows": len(rows), **self._differences(rows, [card.values(rows) for card in self._cards], [])}
            for value, rows in slices.items()
        }

    def _note_other_tokens(self) -> None:
        first, second = (card.stats.get("loss_weight") or 0 for card in self._cards)
        if "loss" in self.metrics and not math.isclose(first, second, rel_tol=1e-6):
            self.notes.append(
                f"the losses are means over other targets, {first:,.0f} and {second:,.0f} of them, as under two "
                "tokenizers. The lower one need not be the better model's."
            )

    def _judge(self) -> None:
        by_row: dict[str, list[Any]] = {
            name: [getattr(card.measures.get(name), "by_row", None) for card in self._cards] for name in self._names
        }
        by_row["top class"] = [card.scores and card.scores.right() for card in self._cards]
        usable = {name: pair for name, pair in by_row.items() if all(own is not None for own in pair)}
        errors = [name for name in usable if getattr(self._cards[0].measures.get(name), "counts_errors", False)]
        ranking = [name for name in usable if name not in ("loss", "perplexity", "mse", "mae", "top class", *errors)]
        # An exact match that no row has tells nothing.
        ranking = [name for name in ranking if name not in ("rouge1", "rouge2") and np.nansum(usable[name])]
        lower_is_better = (*errors, "mae", "loss")
        self.judged_by = next((name for name in (*ranking, "top class", *lower_is_better) if name in usable), None)
        self._by_row: Sequence[Array] = usable.get(self.judged_by or "", [np.full(self.rows, np.nan)] * 2)
        with np.errstate(invalid="ignore"):
            gains = (self._by_row[1] - self._by_row[0]) * (-1 if self.judged_by in lower_is_better else 1)
            gains[np.isclose(self._by_row[0], self._by_row[1], rtol=1e-4, atol=1e-6)] = 0
            losses = np.nan_to_num(abs(np.subtract(*usable["loss"]))) if "loss" in usable else 0 * gains
        order = np.lexsort((-losses, -abs(gains)))
        self.mended, self.broken = (order[sign * gains[order] > 0].tolist() for sign in (1, -1))

    def show(self, rows: Iterable[int]) -> list[dict[str, Any]]:
        """For rows such as `mended[:5]`: the `row_id` and the kept inputs, and under `a` and `b` what each run said."""
        ids = np.fromiter(rows, np.int64)
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.rows:
            raise BatchError(f"the rows are 0 to {self.rows - 1:,}, but got {ids.min():,} to {ids.max():,}.")
        shown: list[dict[str, Any]] = [{"row_id": row} for row in ids.tolist()]
        for card in self._cards:
            inputs = {*card.input_names, *_OF_INPUTS}
            for path in card.contents.paths:
                if (name := name_of(path)) in inputs or str(path[0]) in inputs:
                    for row, value in zip(shown, card.reader(name).plain(ids), strict=True):
                        row.setdefault(f"input_{name}" if name in ("a", "b") else name, value)
        for side, card, values in zip("ab", self._cards, self._by_row, strict=True):
            said = {name: card.reader(name).plain(ids) for name in ("prediction", "extracted_answer") if card.has(name)}
            said |= {self.judged_by: values[ids].tolist()} if self.judged_by else {}
            for place, row in enumerate(shown):
                row[side] = {name: own[place] for name, own in said.items()}
        return shown

    def __repr__(self) -> str:
        lines = [[name, *cells_of(figures)] for name, figures in self.metrics.items()]
        table = aligned([["", *HEADER], *lines], right=range(1, 5))
        changed = [f"{len(self.mended):,} mended and {len(self.broken):,} broken, by {self.judged_by}"]
        return "\n".join([*table, ": ".join([count(self.rows, "row"), *changed * bool(self.judged_by)]), *self.notes])


HEADER = ("a", "b", "b - a", "95% interval")


def cells_of(figures: Mapping[str, Any]) -> list[str]:
    interval = "none" if figures["interval"] is None else "{:+.4f} to {:+.4f}".format(*figures["interval"])
    return [f"{figures['a']:.4f}", f"{figures['b']:.4f}", f"{figures['difference']:+.4f}", interval]


def _same_groups(first: Ints | None, second: Ints | None) -> bool:
    if first is None or second is None:
        return first is second
    return len({len(np.unique(own)) for own in (first, second, first * (second.max() + 1) + second)}) == 1
