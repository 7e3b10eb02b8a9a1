"""A number for each text or pair of texts."""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from batchloom.batching import names as fields
from batchloom.batching.batch import Batch
from batchloom.cli.columns import LABELS, SCORES
from batchloom.cli.data.table import Block, Table
from batchloom.cli.exits import ModelError
from batchloom.cli.tasks.base import Row, Setup
from batchloom.cli.tasks.sequence import SequenceTask
from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError


class Regression(SequenceTask):
    outputs: tuple[str, ...] = ("prediction", "logits")
    metrics = ("mse", "mae", "pearson", "spearman")
    usual_labels = (*LABELS, *SCORES)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if len(self.names) > 1:
            if self.scores:
                raise ModelError(f"the model gives {len(self.names)} numbers a text. Use predict, or Python.")
            self.outputs = ("logits",)

    def describe(self) -> str:
        return f"{super().describe()}; the model gives a number"

    def labels(self, block: Block, column: str) -> Iterable[Row]:
        return ({fields.LABELS: number, "label": number} for number in numbers_of(self.table, block, column))

    @staticmethod
    def read(outputs: Any, batch: Batch, names: Sequence[str]) -> Row:
        return {"prediction": outputs["logits"][:, 0].float().tolist()} if len(names) == 1 else {}

    def score(self, answered: Iterable[tuple[Row, Row]]) -> dict[str, float]:
        from torchmetrics.functional import regression

        guesses, wanted = as_tensors((result["prediction"], row["label"]) for row, result in answered)
        if bool(((wanted == 0) | (wanted == 1)).all()):
            note(
                "warning: every label is 0 or 1, but mse, mae and loss compare them with the model's raw output. "
                "If that is a logit, as for a cross-encoder, they mean little: go by spearman."
            )
        return {
            "mse": float(regression.mean_squared_error(guesses, wanted)),
            "mae": float(regression.mean_absolute_error(guesses, wanted)),
            **correlations(guesses, wanted),
        }


def numbers_of(table: Table, block: Block, column: str) -> Iterator[float]:
    for position, value in enumerate(block.column(column)):
        if (number := table.number(value)) is None:
            found = "nothing" if value in (None, "") else repr(value)[:40]
            raise BatchError(
                f"{block.where(position)}: expected a number in {column!r}, but found {found}. "
                "Fix the row, or name another column with --label."
            )
        yield number


def as_tensors(pairs: Iterable[tuple[float, float]]) -> torch.Tensor:
    return torch.frombuffer(array("d", itertools.chain.from_iterable(pairs)), dtype=torch.float64).view(-1, 2).T


def correlations(guesses: torch.Tensor, wanted: torch.Tensor) -> dict[str, float]:
    from torchmetrics.functional import regression

    if not (guesses.amax() > guesses.amin() and wanted.amax() > wanted.amin()):
        note("warning: there is no correlation, since the labels or the predictions do not vary or are not numbers.")
        return {"pearson": math.nan, "spearman": math.nan}
    # torchmetrics takes a small variance for none, and the scale does not change a correlation.
    scaled = [(values - values.mean()) / values.std() for values in (guesses, wanted)]
    return {
        "pearson": float(regression.pearson_corrcoef(*scaled)),
        "spearman": float(regression.spearman_corrcoef(guesses, wanted)),
    }
