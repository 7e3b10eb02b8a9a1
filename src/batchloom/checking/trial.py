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
from batchloom.batching.names import IDS, IGNORE, LABELS
from batchloom.batching.objectives.base import Objective
from batchloom.batching.objectives.masking import Masking
from batchloom.batching.objectives.permutation import PermutationLM
from batchloom.batching.placement import Placement
from batchloom.batching.reading import Rows
from batchloom.checking.findings import Findings
from batchloom.checking.limits import Limits
from batchloom.checking.sifting import Failures, ShapeErrors, sift
from batchloom.core.layout import Ints, offsets_of
from batchloom.core.tree import name_of
from batchloom.loading.plan import Budget

# Numbers in one trial batch, padding included: enough to hide the cost of a call, and few enough to stay in a cache.
_PLACES = 2**18


class Collated:
    """For each row of a block: whether it passed and was cut, and its `(sequences, length, tokens)` in a batch."""

    def __init__(self, num_rows: int) -> None:
        self.passed, self.cut, self.has_tokens = np.zeros((3, num_rows), bool)
        self.tokens = np.zeros((num_rows, 3), np.int64)


class Trial:
    def __init__(self, collator: Any, limits: Limits, batch_size: int, findings: Findings) -> None:
        self._limits, self._findings, self._batch_size = limits, findings, batch_size
        self.is_ours = isinstance(collator, Collator) and type(collator).__call__ is Collator.__call__
        objective = getattr(collator, "objective", None)
        self._objective = objective if self.is_ours and isinstance(objective, Objective) else None
        # Code that is not ours may cost anything, and may refuse a row for any reason.
        self._is_known = self.is_ours and (objective is None or type(objective).__module__.startswith("batchloom."))
        self._collator = copy.copy(collator) if isinstance(collator, Collator) else collator
        if isinstance(collator, Collator):
            self._collator.overflow = "truncate"  # The batch then lists all its long rows, where an error names one.
        if isinstance(self._objective, Masking):
            # A row then has nothing to score only if it never could have, and not by chance.
            self._objective = self._collator.objective = copy.copy(self._objective.for_evaluation())
            vars(self._objective)["rate"] = 1.0
        self._shape_errors = ShapeErrors()
        self.scored_rows = self.unscored_rows = 0

    def run(self, rows: Rows, first_row: int, groups: list[Ints], costs: Ints, shapes: Ints) -> Collated:
        """`groups` hold the places of rows that are alike. For each row, `costs` has how many numbers it holds, and
        `shapes` a line that only rows with the same fields, types and shapes share.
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
                sifted = sift(lambda some: self._collate(_take(rows, some)), places, alike=self._is_known)
                self._refuse(first_row, sifted.failures)
                self._shape_errors.learn(sifted.failures if self._is_known else [], shapes)
                collated.passed[sifted.passed] = True
                padded, batch = sifted.result or (None, None)
                if isinstance(batch, Batch) and batch.num_rows == len(sifted.passed):
                    self._inspect(padded, batch, sifted.passed, first_row, collated)
        return collated

    def _refuse(self, first_row: int, failures: Failures) -> None:
        for places, error in failures:
            self._findings.add_error("refused", first_row + places, error)

    def _batches(self, groups: list[Ints], costs: Ints) -> Iterator[Ints]:
        is_cheap = self._is_known and not isinstance(self._objective, PermutationLM)
        budget = Budget(_PLACES if self.is_ours else None, None if is_cheap else self._batch_size)
        for places in groups:
            bounds = budget.cut(np.column_stack([np.ones_like(places), costs[places]]))
            yield from (places[start:stop] for start, stop in pairwise(bounds))

    def _collate(self, rows: Rows) -> tuple[Any, Any]:
        """The batch that has the rows' own values, and the one that reaches the model."""
        if self._objective is not None:
            padded = self._collator.pad(rows)
            return padded, self._collator.apply_objective(padded.copy())
        batch = self._collator(rows)
        batch = Batch(batch) if isinstance(batch, Mapping) and not isinstance(batch, Batch) else batch
        return batch, batch

    def _inspect(self, padded: Any, batch: Batch, places: Ints, first_row: int, collated: Collated) -> None:
        rows = first_row + places
        self._limits.check_values(padded, rows, self._findings)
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
        if placement.packed or placement.pad != IGNORE:
            own = placement.extract(torch.from_numpy(is_target))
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
