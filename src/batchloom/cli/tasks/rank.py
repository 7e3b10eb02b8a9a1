"""How well a reranker orders each query's candidates. A row is one candidate."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import typer

from batchloom.batching.batch import Batch
from batchloom.cli.columns import RELEVANCES, query_column
from batchloom.cli.data.table import Block
from batchloom.cli.exits import ModelError, RowError
from batchloom.cli.tasks.base import Row, Setup, Verdict
from batchloom.cli.tasks.classify import SequenceTask, numbers_of
from batchloom.cli.terminal import warning
from batchloom.results.scoring import tasks
from batchloom.results.scoring.tasks import QUERY, RANKINGS, Columns, Measures

_CUTOFF = 10


class Rank(SequenceTask):
    outputs, scored, has_loss = ("prediction", "logits"), ("prediction",), False
    usual_labels = RELEVANCES
    worst = "The relevant candidates with the most irrelevant ones at or above them."

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if len(self.names) > 2:
            raise ModelError(f"the model gives {len(self.names)} numbers a text, but a ranking takes one score.")
        if len(self.texts) != 2:
            raise typer.BadParameter("give it twice: the query's column, then the candidate's.", param_hint="--text")
        given = self.options.query
        self._query = self.table.named(given, "--query") if given else query_column(self.table) or self.texts[0]
        self.metrics = tuple(
            f"{name}@{k}" for k in dict.fromkeys(self.options.cutoff or [_CUTOFF]) for name in RANKINGS
        )
        self.notes = self.stored = ("label", QUERY) if self.scores else ()

    def describe(self) -> str:
        return f"{super().describe()}; rows with the same {self._query!r} are one query's candidates"

    def labels(self, block: Block, column: str) -> Iterable[Row]:
        cells = zip(numbers_of(self.table, block, column, flags=True), block.column(self._query), strict=True)
        for position, (relevance, query) in enumerate(cells):
            if relevance < 0:
                problem = f"expected a relevance of 0 or more in {column!r}, but found {relevance:g}. Fix the row."
                raise RowError(block.where(position), problem, column)
            if query is None or not str(query).strip():
                raise RowError(block.where(position), f"no query in {self._query!r}. Fill it in.", self._query)
            yield {"label": relevance, QUERY: str(query).strip()}

    @staticmethod
    def read(outputs: Any, batch: Batch, names: Sequence[str]) -> Row:
        logits = outputs["logits"].float()
        return {"prediction": (logits[:, 0] if len(names) == 1 else logits[:, 1] - logits[:, 0]).tolist()}

    def score(self, column: Columns) -> Measures:
        measures = tasks.of_ranking(column, self.metrics)
        queries = np.asarray(measures[self.metrics[0]].queries)
        scores, is_relevant = tasks.floats(column("prediction")), tasks.floats(column("label")) > 0
        sizes, relevant = np.bincount(queries), np.bincount(queries, is_relevant)
        self.facts |= {"queries": len(sizes), "queries_without_relevant": int((relevant == 0).sum())}
        if not relevant.all():
            warning(f"of {len(sizes):,} queries, {int((relevant == 0).sum()):,} have no relevant row, and count as 0.")
        if sizes.max() == 1:
            warning(f"each value of {self._query!r} has one row, so nothing is ranked. Choose with --query.")
        order = np.lexsort((is_relevant, -scores, queries))
        before = np.append(0, (~is_relevant[order]).cumsum())
        self._outranked = np.empty(len(order), np.int64)
        self._outranked[order] = (before[:-1] - before[(sizes.cumsum() - sizes).repeat(sizes)]) * is_relevant[order]
        return measures

    def judge(self, row: Row, result: Row) -> Verdict:
        above = int(self._outranked[result["row_id"]])
        return Verdict(
            above, {"relevance": f"{row['label']:g}", "score": result["prediction"], "irrelevant above": above}
        )


make = Rank
