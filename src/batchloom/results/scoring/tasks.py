"""The metrics of the command line's tasks, from the columns that a folder stores. So they need no model and no file."""

from __future__ import annotations

import functools
import math
import re
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from batchloom.core.layout import Array, Ints
from batchloom.results.scoring.measures import Mean, Measure, Recomputed, Sums, numbered
from batchloom.results.scoring.ranking import ByQuery, Ranker
from batchloom.results.scoring.texts import ROUGES, bleu, bleu_counts, rouge_scores

# Gives a column by its name: a value for each row.
Columns = Callable[[str], Iterable[Any]]
Measures = dict[str, Measure]
QUERY = "query_key"
RANKINGS = {"ndcg": "RetrievalNormalizedDCG", "mrr": "RetrievalMRR", "recall": "RetrievalRecall"}
_RANKING, _PASS = re.compile(rf"({'|'.join(RANKINGS)})@([1-9]\d*)"), re.compile(r"pass@([1-9]\d*)")
_MOST_ROWS_TO_RANK = 200_000


def measures_from(column: Columns, has: Callable[[str], bool], names: Collection[str], classes: Any) -> Measures:
    """The names of a run's metrics show what its task was."""

    def fits(metric: str, *columns: str) -> bool:
        return metric in names and all(map(has, columns))

    if any(map(_RANKING.fullmatch, names)) and all(map(has, ("prediction", "label", QUERY))):
        return of_ranking(column, names)
    if fits("bleu", "prediction", "reference"):
        # Version 1 has no grades. Where `--answer` made them, these do not add up to its value, and are dropped.
        pairs = zip(column("prediction"), column("reference"), strict=True)
        plain = ([text.strip() in map(str.strip, listed(wanted)) for text in listed(said)] for said, wanted in pairs)
        voted = column("majority_is_correct") if has("majority_is_correct") else None
        return of_answers(column, names, column("is_correct") if has("is_correct") else plain, voted)
    if fits("mse", "prediction", "label"):
        return of_numbers(column)
    if fits("spearman", "similarity", "label"):
        return correlations(floats(column("similarity")), floats(column("label")))
    if not fits("accuracy", "prediction"):
        return {}
    if not isinstance(first := next(iter(column("prediction"))), list):
        if isinstance(first, str) and classes and has("label"):
            return of_classes(*class_ids(column, classes), len(classes))
        return of_choices(column) if has("label") and "accuracy_norm" not in names else {}
    if has("tags") and not has("probabilities"):
        return of_tags(column, "f1" in names)
    return of_class_sets(column) if has("label") else {}


def floats(values: Iterable[Any]) -> Array:
    return np.fromiter(values, np.float64)


def _by_row(rows: Iterable[Sequence[float]], width: int) -> Array:
    """An array for each of the rows' numbers."""
    return np.frombuffer(array("d", chain.from_iterable(rows))).reshape(-1, width).T


def listed(value: Any) -> list[Any]:
    """A row's references or samples, where one stands alone and several are a list."""
    return value if isinstance(value, list) else [value]


def _share(part: Array, whole: Array) -> Array:
    return part / np.maximum(whole, 1)


def _f1(hits: Array, said: Array, wanted: Array) -> Array:
    return _share(2 * hits, said + wanted)


def of_choices(column: Columns) -> Measures:
    pairs = zip(column("prediction"), column("label"), strict=True)
    return {"accuracy": Mean(floats(said == wanted for said, wanted in pairs))}


def class_ids(column: Columns, classes: Sequence[str]) -> tuple[Ints, Ints]:
    ids = {name: id_ for id_, name in enumerate(classes)}
    said, wanted = (np.fromiter(map(ids.__getitem__, column(name)), np.int64) for name in ("prediction", "label"))
    return said, wanted


def of_classes(said: Ints, wanted: Ints, classes: int) -> Measures:
    f1 = Sums(_f1, said & wanted, said, wanted) if classes == 2 else _MacroF1(said, wanted)
    return {"accuracy": Mean(1.0 * (said == wanted)), "f1": f1}


class _MacroF1(Measure):
    """The mean over the classes that are among the rows' labels or predictions."""

    def __init__(self, said: Ints, wanted: Ints) -> None:
        seen, places = np.unique([said, wanted], return_inverse=True)
        (self._said, self._wanted), self._classes = places.reshape(2, -1), len(seen)
        self.has_room_for(2 * len(seen))

    def value(self, rows: Ints) -> float:
        return float(self.finish(self.add_up(rows, np.zeros_like(rows), 1))[0, 0])

    def add_up(self, rows: Ints, groups: Ints, count: int) -> Array:
        said, wanted = (own[rows] + groups * self._classes for own in (self._said, self._wanted))
        hits, either = (
            np.bincount(own, None, count * self._classes) for own in (said[said == wanted], np.r_[said, wanted])
        )
        return np.hstack([hits.reshape(count, -1), either.reshape(count, -1)]).astype(np.float64)

    def finish(self, totals: Array) -> Array:
        hits, either = np.hsplit(totals, 2)
        return _share(_share(2 * hits, either).sum(1, keepdims=True), (either > 0).sum(1, keepdims=True))


def of_class_sets(column: Columns) -> Measures:
    pairs = zip(map(set, column("prediction")), map(set, column("label")), strict=True)
    right, *counts = _by_row(((a == b, len(a & b), len(a), len(b)) for a, b in pairs), 4)
    return {"accuracy": Mean(right), "f1": Sums(_f1, *counts)}


def of_tags(column: Columns, marks_entities: bool) -> Measures:
    from batchloom.results.scoring.entities import as_iob2, mentions  # seqscore is slow to import.

    def counts(said: Sequence[str], wanted: Sequence[str]) -> list[int]:
        found, true = (set(mentions(tags) if marks_entities else ()) for tags in (said, wanted))
        said, wanted = (as_iob2(tags) if marks_entities else tags for tags in (said, wanted))
        return [
            sum(a == b for a, b in zip(said, wanted, strict=True)),
            len(wanted),
            len(found & true),
            len(found),
            len(true),
        ]

    right, words, hits, found, true = _by_row(map(counts, column("prediction"), column("tags")), 5)
    entities = {
        "f1": Sums(_f1, hits, found, true),
        "precision": Sums(_share, hits, found),
        "recall": Sums(_share, hits, true),
    }
    return {**(entities if marks_entities else {}), "accuracy": Mean(right, words)}


def of_numbers(column: Columns) -> Measures:
    said, wanted = floats(column("prediction")), floats(column("label"))
    return {"mse": Mean((said - wanted) ** 2), "mae": Mean(abs(said - wanted)), **correlations(said, wanted)}


def correlations(said: Array, wanted: Array) -> Measures:
    """Centred first, so that the sums of squares lose no digits."""
    with np.errstate(invalid="ignore"):
        x, y = said - said.mean(), wanted - wanted.mean()
    places = [np.unique(own, return_inverse=True)[1] for own in (said, wanted)]
    spearman = functools.partial(_spearman, places, np.isnan(said))
    return {
        "pearson": Sums(_pearson, np.ones(len(x)), x, y, x * x, y * y, x * y),
        "spearman": Recomputed(spearman, _MOST_ROWS_TO_RANK),
    }


def _pearson(rows: Array, x: Array, y: Array, xx: Array, yy: Array, xy: Array) -> Array:
    spreads = rows * xx - x * x, rows * yy - y * y
    varies = (spreads[0] > 1e-10 * rows * xx) & (spreads[1] > 1e-10 * rows * yy)
    return np.where(varies, ((rows * xy - x * y) / np.sqrt(spreads[0] * spreads[1])).clip(-1, 1), np.nan)


def _spearman(places: list[Ints], is_nan: Array, rows: Ints) -> float:
    """`places` has each value's place among the distinct ones, so that a resample is ranked by counting."""
    ranks = []
    for own in places:
        counts = np.bincount(own[rows])
        ranks.append((counts.cumsum() - (counts + len(rows)) / 2)[own[rows]])
    spread = math.sqrt((ranks[0] @ ranks[0]) * (ranks[1] @ ranks[1]))
    return float(ranks[0] @ ranks[1]) / spread if spread and not is_nan[rows].any() else math.nan


def of_ranking(column: Columns, names: Iterable[str]) -> Measures:
    from torchmetrics import retrieval

    candidates = floats(column("prediction")), floats(column("label")), numbered(column(QUERY))[0]
    return {
        match[0]: ByQuery(Ranker(getattr(retrieval, RANKINGS[match[1]])(top_k=int(match[2]))), *candidates)
        for match in filter(None, map(_RANKING.fullmatch, names))
    }


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without putting back, hold a right one. This estimate is unbiased."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def of_answers(column: Columns, names: Iterable[str], grades: Iterable[Any], voted: Iterable[bool] | None) -> Measures:
    """`grades` says whether each of a row's samples is right, and `voted` whether their majority is."""

    def rows() -> Iterable[tuple[list[str], list[str]]]:
        return zip(map(listed, column("prediction")), map(listed, column("reference")), strict=True)

    right, samples = _by_row(((sum(own), len(own)) for own in map(listed, grades)), 2)
    found: Measures = {"exact_match": Mean(right, samples)}
    for match in filter(None, map(_PASS.fullmatch, names)):
        found[match[0]] = Mean(floats(pass_at(int(match[1]), int(samples[0]), int(own)) for own in right))
    found |= {} if voted is None else {"majority_vote": Mean(floats(voted))}
    rouges = (np.sum([list(rouge_scores(text, wanted).values()) for text in said], 0) for said, wanted in rows())
    found |= {name: Mean(sums, samples) for name, sums in zip(ROUGES, _by_row(rouges, len(ROUGES)), strict=True)}
    return found | {"bleu": Sums(bleu, *bleu_counts(rows()).T)}
