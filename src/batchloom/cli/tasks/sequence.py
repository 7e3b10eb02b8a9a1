"""What the heads that judge a whole text or pair share: one class, several classes, or a number."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS
from batchloom.cli.columns import LABELS, choose_texts
from batchloom.cli.data.table import Block
from batchloom.cli.tasks.base import Row, Setup, Task, Verdict, reading_step
from batchloom.cli.tasks.labels import class_names


class SequenceTask(Task):
    head, scored = "ForSequenceClassification", ("prediction", "loss")
    usual_labels: Sequence[str] = LABELS
    takes_pairs = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.label = self.choose_label(self.usual_labels)
        self.texts = choose_texts(self.table, self.options.text or [], self.label)
        self.names = class_names(self.checkpoint.config, self.renamings)
        self.notes = self.stored = ("label",) if self.scores else ()
        self._endings: set[int] = set()

    @abstractmethod
    def labels(self, block: Block, column: str) -> Iterable[Row]:
        """For each row, `labels` for the model and `label` for people."""

    @staticmethod
    @abstractmethod
    def read(outputs: Any, batch: Batch, names: Sequence[str]) -> Row:
        """The `prediction` and more, from the logits."""

    def encode(self, block: Block) -> list[Row]:
        labels = list(self.labels(block, self.label)) if self.scores and self.label else [{}] * len(block)
        rows = self.encode_texts(block, *(self.read_texts(block, name) for name in self.texts))
        self._endings.update(row[IDS][-1] for row in rows)
        return [row | label for row, label in zip(rows, labels, strict=True)]

    def run_options(self, model: Any, keep: Sequence[str]) -> dict[str, Any]:
        if getattr(model.config, "pad_token_id", None) is None:
            # A decoder takes the last token that is not its pad id, so that must be an id in which no row ends.
            model.config.pad_token_id = next(id_ for id_ in itertools.count() if id_ not in self._endings)
        axes = {"prediction": ("row",), "score": ("row",), "probabilities": ("row", None)}
        return reading_step(model, keep, self.scores, self.read, axes, names=self.names)

    def judge(self, row: Row, result: Row) -> Verdict:
        loss, shown = float(result["loss"]), {"label": row["label"], "predicted": result["prediction"]}
        shown = {name: ", ".join(value) if isinstance(value, list) else value for name, value in shown.items()}
        return Verdict(loss, {**shown, "loss": loss})
