"""Any number of classes for each text or pair of texts."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import LABELS
from batchloom.cli.columns import as_list
from batchloom.cli.data.table import Block
from batchloom.cli.tasks.base import Row, Setup
from batchloom.cli.tasks.labels import Classes, spelled, whole_number
from batchloom.cli.tasks.sequence import SequenceTask
from batchloom.core.errors import BatchError

_SCORED_TOGETHER = 1024


class MultiLabel(SequenceTask):
    outputs, metrics = ("prediction", "probabilities", "logits"), ("accuracy", "f1")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.scores and self.label:
            self._classes = Classes(self.names, self.table, self.label, self.renamings)
            cells = (_items(cell) for block in self.table.blocks() for cell in block.column(self.label or ""))
            self._are_marks = all(
                len(items) == len(self.names) and {whole_number(spelled(item)) for item in items} <= {0, 1}
                for items in cells
            )

    def describe(self) -> str:
        return f"{super().describe()}; a text may have several classes"

    def labels(self, block: Block, column: str) -> Iterable[Row]:
        for position, cell in enumerate(block.column(column)):
            items = _items(cell)
            if self._are_marks:
                ids = [id_ for id_, item in enumerate(items) if whole_number(spelled(item))]
            else:
                found = list(map(self._classes.id_of, items))
                if None in found:
                    raise BatchError(f"{block.where(position)}: {self._classes.refusal(items[found.index(None)])}")
                ids = sorted({id_ for id_ in found if id_ is not None})
            yield {
                LABELS: [float(id_ in ids) for id_ in range(len(self.names))],
                "label": [self.names[id_] for id_ in ids],
            }

    @staticmethod
    def read(outputs: Any, batch: Batch, names: Sequence[str]) -> Row:
        logits = outputs["logits"].float()
        chosen = [list(itertools.compress(names, row)) for row in (logits > 0).tolist()]
        return {"prediction": chosen, "probabilities": logits.sigmoid()}

    def score(self, answered: Iterable[tuple[Row, Row]]) -> dict[str, float]:
        from torchmetrics.functional.classification import binary_stat_scores

        counts, correct, rows, pairs = torch.zeros(5, dtype=torch.int64), 0, 0, iter(answered)
        while part := list(itertools.islice(pairs, _SCORED_TOGETHER)):
            wanted = torch.tensor([row[LABELS] for row, _ in part]).long()
            guesses = torch.tensor([[name in result["prediction"] for name in self.names] for _, result in part]).long()
            counts += binary_stat_scores(guesses, wanted)
            correct, rows = correct + int((guesses == wanted).all(1).sum()), rows + len(part)
        hits, false_alarms, _, misses, _ = counts.tolist()
        self.facts |= {"correct": correct, "f1_average": "micro"}
        return {"accuracy": correct / rows, "f1": 2 * hits / max(2 * hits + false_alarms + misses, 1)}


def _items(cell: Any) -> list[Any]:
    items = as_list(cell)
    return [item for item in re.split("[,;|]", spelled(cell)) if item.strip()] if items is None else items
