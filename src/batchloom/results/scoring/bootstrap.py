"""Intervals by resampling. Every run gets the same resamples, which is what pairs two of them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from batchloom.core.errors import BatchError, option, require_positive
from batchloom.core.layout import Array, Ints
from batchloom.results.scoring.measures import Measure, numbers_in

_RESAMPLES, _RECOMPUTED_RESAMPLES, _FEWEST_RESAMPLES, _AT_ONCE = 2000, 500, 100, 125
# With four, all would fall on one side of the truth in one case of eight.
FEWEST_UNITS = 5
_MOST_UNDEFINED, _MOST_SLICES = 0.05, 1000


class NoIntervalError(BatchError):
    """The metric has a value, but no interval."""


def require_few_slices(number: int) -> None:
    if number > _MOST_SLICES:
        raise BatchError(
            f"the column has {number:,} values, but at most {_MOST_SLICES:,} slices can get intervals. "
            "Choose a column with fewer, or put its values into ranges."
        )


@dataclass(frozen=True)
class Bootstrap:
    """`clusters` has a number for each row of the run. Rows with the same number are drawn together."""

    clusters: Ints | None = None
    seed: int = 0
    resamples: int | None = None
    unit: str = "rows"

    def __post_init__(self) -> None:
        require_positive(resamples=self.resamples)
        if (self.resamples or _FEWEST_RESAMPLES) < _FEWEST_RESAMPLES:
            raise BatchError(f"{option('resamples')} must be at least {_FEWEST_RESAMPLES}, but it is {self.resamples}.")
        if not isinstance(self.seed, (int, np.integer)) or self.seed < 0:
            raise BatchError(f"seed must be a whole number of at least 0, but it is {self.seed!r}.")

    def units(self, rows: Ints) -> Ints:
        """For each row, the number of what it is drawn with, counted from 0."""
        return np.arange(len(rows)) if self.clusters is None else np.unique(self.clusters[rows], return_inverse=True)[1]

    def intervals(
        self, measures: Sequence[Measure], rows: Ints, names: list[str], values: Sequence[dict[str, float]]
    ) -> list[tuple[float, float] | None]:
        """Of one measure, or of the second less the first. `values` has their numbers, and `names` those to take."""
        units = self.units(rows)
        if (number := int(units.max()) + 1) < FEWEST_UNITS:
            raise NoIntervalError(f"it takes at least {FEWEST_UNITS} {self.unit}, but there are {number}")
        if not any(all(math.isfinite(own[name]) for own in values) for name in names):
            raise NoIntervalError("it is not a finite number")
        if drawn := self._from_totals(measures, rows, units, number):
            drawn = [
                own[:, [list(keys).index(name) for name in names]] for own, keys in zip(drawn, values, strict=True)
            ]
        drawn = drawn or self._recomputed(measures, rows, units, names)
        tail, found = _tail(number), list[tuple[float, float] | None]()
        with np.errstate(invalid="ignore"):
            for resampled in (drawn[1] - drawn[0] if len(drawn) == 2 else drawn[0]).T:
                sound = resampled[np.isfinite(resampled)]
                is_defined = len(sound) >= (1 - _MOST_UNDEFINED) * len(resampled)
                found.append(tuple(np.quantile(sound, [tail, 1 - tail]).tolist()) if is_defined else None)
        if not any(found):
            raise NoIntervalError("too many resamples have no value")
        return found

    def _from_totals(self, measures: Sequence[Measure], rows: Ints, units: Ints, number: int) -> list[Array]:
        """Many units are first dealt at random into a few thousand groups, which are as independent as they were."""
        rng, groups = np.random.default_rng(self.seed), min(number, *(own.most_groups for own in measures))
        dealt = units if groups == number else (rng.permutation(number) % groups)[units]
        totals = []
        for measure in measures:
            if (own := measure.add_up(rows, dealt, groups)) is None:
                return []
            totals.append(own)
        blocks = [
            [measure.finish(_added(times, own)) for measure, own in zip(measures, totals, strict=True)]
            for times in _draws(rng, groups, self.resamples or _RESAMPLES, _AT_ONCE)
        ]
        return [np.concatenate(own) for own in zip(*blocks, strict=True)]

    def _recomputed(self, measures: Sequence[Measure], rows: Ints, units: Ints, names: list[str]) -> list[Array]:
        if self.resamples is None and len(rows) > (most := min(own.most_rows for own in measures)):
            raise NoIntervalError(
                f"it is worked out anew for each resample, which is slow past {most:,} rows. "
                f"To wait for that, compare with {option('resamples', _RECOMPUTED_RESAMPLES)}"
            )
        rng, drawn = np.random.default_rng(self.seed), []
        for (times,) in _draws(rng, int(units.max()) + 1, self.resamples or _RECOMPUTED_RESAMPLES, 1):
            values = [_numbers_if_any(own, rows.repeat(times[units].astype(np.int64))) for own in measures]
            drawn.append([[own.get(name, math.nan) for name in names] for own in values])
        return list(np.array(drawn).swapaxes(0, 1))


def _added(times: Array, totals: Array) -> Array:
    with np.errstate(invalid="ignore"):  # A total may be infinite.
        return times @ totals


def _numbers_if_any(measure: Measure, rows: Ints) -> dict[str, float]:
    try:
        return numbers_in(measure.value(rows))
    except (ValueError, ArithmeticError):  # Such as an area under a curve, on a resample with one class.
        return {}


def _draws(rng: np.random.Generator, size: int, resamples: int, at_once: int) -> Iterator[Array]:
    """How many times each of `size` things is drawn: a line for each resample."""
    for start in range(0, resamples, at_once):
        lines = min(at_once, resamples - start)
        places = rng.integers(size, size=(lines, size)) + size * np.arange(lines)[:, None]
        yield np.bincount(places.ravel(), minlength=lines * size).reshape(lines, size).astype(np.float64)


def _tail(units: int) -> float:
    """2.5% of the resamples, or fewer for a small sample, whose plain percentiles lie too close together.

    They are widened as Student's t widens the normal interval. Its quantile comes from a series in 1 / (units - 1).
    """
    z, free = NormalDist().inv_cdf(0.975), units - 1
    t = z + (z**3 + z) / (4 * free) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * free**2)
    return NormalDist().cdf(-t * math.sqrt(units / free))
