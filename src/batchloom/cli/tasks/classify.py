"""One class, several classes or a number for each text or pair of texts."""

from __future__ import annotations

import itertools
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, LABELS
from batchloom.cli.columns import SCORES, USUAL_LABELS, as_list, choose_texts
from batchloom.cli.data.table import Block, Table
from batchloom.cli.exits import ModelError, RowError
from batchloom.cli.report import charts
from batchloom.cli.tasks.base import Row, Setup, Task, Verdict, reading_step
from batchloom.cli.tasks.labels import Classes, class_names, spelled, whole_number
from batchloom.cli.terminal import warning
from batchloom.results.scoring import tasks
from batchloom.results.scoring.tasks import Columns, Measures

_MOST_DRAWN_CLASSES = 2000


class SequenceTask(Task):
    """What the heads that judge a whole text or pair share."""

    head = "ForSequenceClassification"
    scored: tuple[str, ...] = ("prediction", "loss")
    usual_labels: Sequence[str] = USUAL_LABELS
    takes_pairs = has_loss = True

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
        return reading_step(model, keep, self.scores and self.has_loss, self.read, axes, names=self.names)

    def settings(self) -> Row:
        return {"classes": self.names}

    def judge(self, row: Row, result: Row) -> Verdict:
        loss, shown = float(result["loss"]), {"label": row["label"], "predicted": result["prediction"]}
        shown = {name: ", ".join(value) if isinstance(value, list) else value for name, value in shown.items()}
        return Verdict(loss, {**shown, "loss": loss})


class _ClassTask(SequenceTask):
    """The labels are among the model's classes."""

    metrics = ("accuracy", "f1")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.scores and self.label:
            self._classes = Classes(self.names, self.table, self.label, self.renamings)


class Classify(_ClassTask):
    """One class for each row."""

    outputs = ("prediction", "score", "logits")

    def labels(self, block: Block, column: str) -> Iterable[Row]:
        for position, value in enumerate(block.column(column)):
            id_ = self._classes.require_id(value, block, position)
            yield {LABELS: id_, "label": self.names[id_]}

    @staticmethod
    def read(outputs: Any, batch: Batch, names: Sequence[str]) -> Row:
        logits = outputs["logits"].float()
        probabilities = logits.softmax(-1)
        prediction = [names[id_] for id_ in logits.argmax(-1).tolist()]
        return {"prediction": prediction, "score": probabilities.amax(-1), "probabilities": probabilities}

    def score(self, column: Columns) -> Measures:
        said, wanted = tasks.class_ids(column, self.names)
        self._pairs, is_binary = np.array([wanted, said]), len(self.names) == 2
        if is_binary and not wanted.any():
            warning(f"f1 is that of class 1, {self.names[1]!r}, which no row has as its label. So it is 0.")
        self.facts |= {"correct": int((said == wanted).sum()), "f1_average": "binary" if is_binary else "macro"}
        return tasks.of_classes(said, wanted, len(self.names))

    def sections(self) -> list[Element | None]:
        seen, places = np.unique(self._pairs, return_inverse=True)
        if len(seen) > _MOST_DRAWN_CLASSES:
            return []
        counts = np.zeros((len(seen), len(seen)), np.int64)
        np.add.at(counts, tuple(places.reshape(2, -1)), 1)
        return [charts.confusion([self.names[id_] for id_ in seen], counts)]


class MultiLabel(_ClassTask):
    """Any number of classes for each row, given by name or as a 0 or 1 for every class."""

    outputs = ("prediction", "probabilities", "logits")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.scores and self.label:
            cells = (_items(cell) for block in self.table.blocks() for cell in block.column(self.label or ""))
            self._are_indicators = all(
                len(items) == len(self.names) and {whole_number(spelled(item)) for item in items} <= {0, 1}
                for items in cells
            )

    def describe(self) -> str:
        return f"{super().describe()}; a text may have several classes"

    def labels(self, block: Block, column: str) -> Iterable[Row]:
        for position, cell in enumerate(block.column(column)):
            items = _items(cell)
            if self._are_indicators:
                ids = [id_ for id_, item in enumerate(items) if whole_number(spelled(item))]
            else:
                ids = sorted({self._classes.require_id(item, block, position) for item in items})
            yield {
                LABELS: [float(id_ in ids) for id_ in range(len(self.names))],
                "label": [self.names[id_] for id_ in ids],
            }

    @staticmethod
    def read(outputs: Any, batch: Batch, names: Sequence[str]) -> Row:
        logits = outputs["logits"].float()
        chosen = [list(itertools.compress(names, row)) for row in (logits > 0).tolist()]
        return {"prediction": chosen, "probabilities": logits.sigmoid()}

    def score(self, column: Columns) -> Measures:
        measures = tasks.of_class_sets(column)
        self.facts |= {"correct": int(np.asarray(measures["accuracy"].by_row).sum()), "f1_average": "micro"}
        return measures


def _items(cell: Any) -> list[Any]:
    items = as_list(cell)
    return [item for item in re.split("[,;|]", spelled(cell)) if item.strip()] if items is None else items


class Regression(SequenceTask):
    """A number for each row."""

    outputs: tuple[str, ...] = ("prediction", "logits")
    metrics = ("mse", "mae", "pearson", "spearman")
    usual_labels = (*USUAL_LABELS, *SCORES)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if len(self.names) > 1:
            if self.scores:
                raise ModelError(f"the model gives {len(self.names)} numbers a text. Use predict, or Python.")
            self.outputs = ("logits",)

    def describe(self) -> str:
        return f"{super().describe()}; the model gives a number"

    def labels(self, block: Block, column: str) -> Iterable[Row]:
        return ({LABELS: number, "label": number} for number in numbers_of(self.table, block, column))

    @staticmethod
    def read(outputs: Any, batch: Batch, names: Sequence[str]) -> Row:
        return {"prediction": outputs["logits"][:, 0].float().tolist()} if len(names) == 1 else {}

    def score(self, column: Columns) -> Measures:
        if set(column("label")) <= {0, 1}:
            warning(
                "every label is 0 or 1, but mse, mae and loss compare them with the model's raw output. "
                "If that is a logit, they mean little: go by spearman, or for a reranker pass --query COLUMN."
            )
        return with_warning(tasks.of_numbers(column), column("prediction"), column("label"))


def numbers_of(table: Table, block: Block, column: str, flags: bool = False) -> Iterator[float]:
    """With `flags`, the words true and false are 1 and 0."""
    for position, value in enumerate(block.column(column)):
        value = {"true": 1, "false": 0}.get(spelled(value).lower(), value) if flags else value
        if (number := table.number(value)) is None:
            found = "nothing" if value in (None, "") else repr(value)[:40]
            raise RowError(
                block.where(position),
                f"expected a number in {column!r}, but found {found}. "
                "Fix the row, or name another column with --label.",
                column,
            )
        yield number


def with_warning(correlations: Measures, said: Iterable[float], wanted: Iterable[float]) -> Measures:
    if not all(np.ptp(tasks.floats(own)) > 0 for own in (said, wanted)):
        warning("there is no correlation, since the labels or the predictions do not vary or are not numbers.")
    return correlations


def make(setup: Setup) -> Task:
    config = setup.checkpoint.config
    kind = getattr(config, "problem_type", None)
    if kind == "multi_label_classification":
        return MultiLabel(setup)
    return Regression(setup) if kind == "regression" or config.num_labels == 1 else Classify(setup)
