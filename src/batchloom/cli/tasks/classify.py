"""One class for each text or pair of texts. Models that give a number or several classes have modules of their own."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import LABELS
from batchloom.cli.data.table import Block
from batchloom.cli.report import charts
from batchloom.cli.tasks.base import Row, Setup, Task
from batchloom.cli.tasks.labels import Classes
from batchloom.cli.tasks.multilabel import MultiLabel
from batchloom.cli.tasks.regression import Regression
from batchloom.cli.tasks.sequence import SequenceTask
from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError

_MOST_DRAWN_CLASSES = 2000


def make(setup: Setup) -> Task:
    config = setup.checkpoint.config
    kind = getattr(config, "problem_type", None)
    if kind == "multi_label_classification":
        return MultiLabel(setup)
    return Regression(setup) if kind == "regression" or config.num_labels == 1 else Classify(setup)


class Classify(SequenceTask):
    outputs, metrics = ("prediction", "score", "logits"), ("accuracy", "f1")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.scores and self.label:
            self._classes = Classes(self.names, self.table, self.label, self.renamings)

    def labels(self, block: Block, column: str) -> Iterable[Row]:
        for position, value in enumerate(block.column(column)):
            if (id_ := self._classes.id_of(value)) is None:
                raise BatchError(f"{block.where(position)}: {self._classes.refusal(value)}")
            yield {LABELS: id_, "label": self.names[id_]}

    @staticmethod
    def read(outputs: Any, batch: Batch, names: Sequence[str]) -> Row:
        logits = outputs["logits"].float()
        probabilities = logits.softmax(-1)
        prediction = [names[id_] for id_ in logits.argmax(-1).tolist()]
        return {"prediction": prediction, "score": probabilities.amax(-1), "probabilities": probabilities}

    def score(self, answered: Iterable[tuple[Row, Row]]) -> dict[str, float]:
        from torchmetrics.functional import classification

        ids = {name: id_ for id_, name in enumerate(self.names)}
        pairs = array(
            "q", itertools.chain.from_iterable((row[LABELS], ids[out["prediction"]]) for row, out in answered)
        )
        wanted, guesses = self._pairs = torch.frombuffer(pairs, dtype=torch.int64).view(-1, 2).T
        if len(ids) == 2:
            f1 = classification.binary_f1_score(guesses, wanted)
            if not wanted.any():
                note(f"warning: f1 is that of class 1, {self.names[1]!r}, which no row has as its label. So it is 0.")
        else:  # Numbered anew, since the matrix behind the score would not fit for many thousands of classes.
            seen, (wanted, guesses) = torch.unique(self._pairs, return_inverse=True)
            f1 = classification.multiclass_f1_score(guesses, wanted, max(len(seen), 2), average="macro")
        correct = int((wanted == guesses).sum())
        self.facts |= {"correct": correct, "f1_average": "binary" if len(ids) == 2 else "macro"}
        return {"accuracy": correct / len(wanted), "f1": float(f1)}

    def sections(self) -> list[Element | None]:
        seen, places = np.unique(self._pairs.numpy(), return_inverse=True)
        if len(seen) > _MOST_DRAWN_CLASSES:
            return []
        counts = np.zeros((len(seen), len(seen)), np.int64)
        np.add.at(counts, tuple(places.reshape(2, -1)), 1)
        return [charts.confusion([self.names[id_] for id_ in seen], counts)]
