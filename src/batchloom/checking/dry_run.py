"""Really collating the rows, to find each one that the collator or its objective refuses."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.collator import Collator
from batchloom.batching.media import MEDIA_BLOCK_ROWS
from batchloom.batching.names import IDS, IGNORE, LABELS
from batchloom.batching.objectives.base import Objective
from batchloom.batching.objectives.masking import Masking
from batchloom.batching.objectives.permutation import PermutationLM
from batchloom.batching.placement import Placement
from batchloom.batching.reading import Rows, as_objects, own_copy
from batchloom.checking.findings import Findings
from batchloom.checking.limits import Limits
from batchloom.checking.model_inputs import ModelInputs
from batchloom.core.bisection import Failures, attempt_on, separate_failures
from batchloom.core.errors import ShapeError
from batchloom.core.layout import Ints, offsets_of
from batchloom.core.tree import name_of
from batchloom.loading.plan import Budget

# Numbers in one batch, padding included: enough to hide the cost of a call, and few enough to stay in a cache.
_PLACES = 2**18


class Collated:
    """For each row of a block: whether it passed and was cut, and its `(sequences, length, tokens)` in a batch."""

    def __init__(self, num_rows: int) -> None:
        self.passed, self.cut, self.has_tokens = np.zeros((3, num_rows), bool)
        self.tokens = np.zeros((num_rows, 3), np.int64)


class _KnownShapeErrors:
    """An error about a row's shapes holds for every row that has the same shapes, so those need not be tried.

    A mistake in preparing the data tends to be in all its rows, and halving down to each would take minutes.
    """

    def __init__(self) -> None:
        self._known: dict[bytes, Exception] = {}

    def learn(self, failures: Failures, shapes: Ints) -> None:
        for places, error in failures:
            if isinstance(error, ShapeError):
                self._known.update((row.tobytes(), error) for row in shapes[places])

    def recall(self, places: Ints, shapes: Ints) -> tuple[Ints, Failures]:
        """The places that must still be tried, and the others with their errors."""
        if not self._known:
            return places, []
        found: dict[Exception | None, list[int]] = {}
        for place, row in zip(places.tolist(), shapes[places], strict=True):
            found.setdefault(self._known.get(row.tobytes()), []).append(place)
        rest = np.array(found.pop(None, []), np.int64)
        return rest, [(np.array(own), error) for error, own in found.items() if error is not None]


class DryRun:
    """Collates each block of rows, and notes in `findings` what is refused or past the model's limits.

    `follows_our_rules` is false for another `collate_fn`, and for a subclass of `Collator` with its own `__call__`.
    """

    def __init__(
        self, collator: Any, limits: Limits, batch_size: int, findings: Findings, inputs: ModelInputs | None
    ) -> None:
        self._inputs = inputs
        self._limits, self._findings, self._batch_size = limits, findings, batch_size
        self.follows_our_rules = isinstance(collator, Collator) and type(collator).__call__ is Collator.__call__
        objective = getattr(collator, "objective", None)
        self._objective = objective if self.follows_our_rules and isinstance(objective, Objective) else None
        # A user's own collator or objective may cost anything, and may refuse a row for any reason.
        self._is_built_in = self.follows_our_rules and (
            objective is None or type(objective).__module__.startswith("batchloom.")
        )
        self._collator = collator.unflattened() if isinstance(collator, Collator) else collator
        if isinstance(collator, Collator):
            self._collator.overflow = "truncate"  # The batch then lists all its long rows, where an error names one.
        if isinstance(self._objective, Masking):
            # A row then has nothing to score only if it never could have, and not by chance.
            self._objective = self._collator.objective = copy.copy(self._objective.for_evaluation())
            vars(self._objective)["rate"] = 1.0
        self._first_row: list[Any] = []
        self._shape_errors = _KnownShapeErrors()
        self.scored_rows = self.unscored_rows = 0

    def run(self, rows: Rows, first_row: int, groups: list[Ints], costs: Ints, shapes: Ints) -> Collated:
        """`groups` hold the places of rows that are alike. For each row, `costs` has how many numbers it holds, and
        `shapes` a key that only rows with the same fields, types and shapes share.
        """
        if not isinstance(self._collator, Collator) and not isinstance(rows, list):
            rows = rows.to_pylist()
        collated = Collated(len(rows))
        untried = []
        for group in groups:
            places, failures = self._shape_errors.recall(group, shapes)
            self._refuse(first_row, failures)
            untried += [places] if len(places) else []
        for places in self._batches(untried, costs):
            places, failures = self._shape_errors.recall(places, shapes)
            self._refuse(first_row, failures)
            if len(places):
                tried = separate_failures(
                    lambda some: self._collate(_take(rows, some)), places, alike=self._is_built_in
                )
                self._refuse(first_row, tried.failures)
                self._shape_errors.learn(tried.failures if self._is_built_in else [], shapes)
                collated.passed[tried.passed] = True
                padded, batch = tried.result or (None, None)
                if isinstance(batch, Batch) and batch.num_rows == len(tried.passed):
                    self._inspect(padded, batch, tried.passed, first_row, collated)
                elif isinstance(batch, Batch):
                    self._inspect_each(rows, batch, tried.passed, first_row)
                if len(tried.passed) and not self.follows_our_rules:
                    self._try_beside_first(rows, tried.passed, first_row)
        return collated

    def _inspect_each(self, rows: Rows, batch: Batch, places: Ints, first_row: int) -> None:
        """For a collator that joins its rows, or makes several of one. If the batch has a fault, each is made alone."""

        def inspect(batch: Batch, row: int, findings: Findings) -> None:
            own = np.full(batch.num_rows, row)
            self._limits.check_values(batch, own, findings)
            if self._inputs is not None:
                self._inputs.check(batch, own, findings)

        inspect(batch, 0, together := Findings())
        for place in places.tolist() if together.groups() else ():
            alone = attempt_on(lambda some: self._collate(_take(rows, some))[1], np.array([place])).result
            if isinstance(alone, Batch):
                inspect(alone, first_row + place, self._findings)

    def _try_beside_first(self, rows: Rows, places: Ints, first_row: int) -> None:
        """Rows that suit their own batch may not suit another, such as a shuffle would put them in."""
        own = as_objects(_take(rows, places[:1]))
        if not self._first_row:
            self._first_row = own
        elif (error := attempt_on(lambda _: self._collate(self._first_row + own), places).error) is not None:
            self._refuse(first_row, [(places, error)])

    def _refuse(self, first_row: int, failures: Failures) -> None:
        for places, error in failures:
            self._findings.add_error("refused", first_row + places, error)

    def _batches(self, groups: list[Ints], costs: Ints) -> Iterator[Ints]:
        is_cheap = self._is_built_in and not isinstance(self._objective, PermutationLM)
        most_rows = (
            MEDIA_BLOCK_ROWS if getattr(self._collator, "media", None) else None if is_cheap else self._batch_size
        )
        budget = Budget(_PLACES if self.follows_our_rules else None, most_rows)
        for places in groups:
            bounds = budget.cut(np.column_stack([np.ones_like(places), costs[places]]))
            yield from (places[start:stop] for start, stop in pairwise(bounds))

    def _collate(self, rows: Rows) -> tuple[Any, Any]:
        """The batch that has the rows' own values, and the one that reaches the model."""
        if self._objective is not None:
            padded = self._collator.pad(rows)
            return padded, self._collator.apply_objective(padded.copy())
        # Some collators edit their rows, which are the user's and may be collated again.
        batch = self._collator(rows if self.follows_our_rules else own_copy(rows))
        batch = Batch(batch) if isinstance(batch, Mapping) and not isinstance(batch, Batch) else batch
        return batch, batch

    def _inspect(self, padded: Any, batch: Batch, places: Ints, first_row: int, collated: Collated) -> None:
        rows = first_row + places
        self._limits.check_values(padded, rows, self._findings)
        if self._inputs is not None:
            self._inputs.check(batch, rows, self._findings)
        collated.cut[places[padded.truncated_rows]] = True
        if (tokens := padded.placed(IDS)) is not None and tokens[1].layout.ndim:
            shapes, real = tokens[1].layout.shapes, np.diff(tokens[1].layout.offsets())
            collated.tokens[places] = np.column_stack([shapes[:, :-1].prod(axis=1), shapes[:, -1], real])
            collated.has_tokens[places] = True
        if (labels := batch.placed(LABELS)) is not None and not labels[0].is_floating_point():
            targets = labels[0] if self._objective is None else self._objective.targets(batch)
            if labels[1].fits(targets):
                self._count_scored(targets, labels[1], rows)

    def _count_scored(self, targets: torch.Tensor, placement: Placement, rows: Ints) -> None:
        is_target = targets.numpy(force=True) != np.int64(IGNORE)
        if placement.shared_axis is not None or placement.pad != IGNORE:
            own = placement.but(counts=None).extract(torch.from_numpy(is_target))
            scored = np.diff(offsets_of(own.values.numpy())[own.offsets]) > 0
        else:
            scored = is_target.any(axis=tuple(range(1, is_target.ndim)))
        self.scored_rows += int(scored.sum())
        self.unscored_rows += int((~scored).sum())
        name = name_of(placement.source or (LABELS if self._objective is None else IDS,))
        problem = "has no target to score, so the row adds nothing to the loss."
        self._findings.add("unscored", name, rows[~scored], problem, is_fault=False)


def _take(rows: Rows, places: Ints) -> Rows:
    """The rows at these places, which rise."""
    if isinstance(rows, list):
        return [rows[place] for place in places.tolist()]
    start, stop = int(places[0]), int(places[-1]) + 1
    return rows.slice(start, stop - start) if stop - start == len(places) else rows.take(places)
