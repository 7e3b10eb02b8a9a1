"""What the model can take, and the rows of a batch that go past it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, IGNORE, LABELS
from batchloom.batching.objectives.choices import Choices
from batchloom.batching.placement import Placement
from batchloom.checking.findings import Findings
from batchloom.core.errors import option
from batchloom.core.layout import Array, Ints
from batchloom.core.model import config_value, context_length, label_count, placeholder_ids, unwrap, vocabulary_size
from batchloom.core.tree import name_of

# A tokenizer that knows no limit states a huge one.
_NO_LIMIT = 10**9
# Special tokens that are looked up like any other.
_EMBEDDED = ("bos", "eos", "sep", "mask", "decoder_start")


@dataclass(frozen=True)
class Limits:
    """`None` is unknown. `labels` is how many values a label may take, and `placeholders` need no embedding."""

    vocabulary: int | None = None
    context: int | None = None
    labels: int | None = None
    token_types: int | None = None
    placeholders: tuple[int, ...] = ()
    has_decoder: bool = False
    labels_per_token: bool | None = None
    labels_are_choices: bool = False
    sliding_window: bool = False  # Rows past the context will be scored by one, so they are no fault.

    @classmethod
    def of(cls, model: Any, collator: Any, context: int | None) -> Limits:
        """From the model, or without one from the collator's tokenizer."""
        inner, tokenizer = unwrap(model), getattr(collator, "tokenizer", None)
        objective, head = getattr(collator, "objective", None), type(inner).__name__
        has_decoder = bool(getattr(objective, "has_decoder", False) or config_value(inner, "is_encoder_decoder"))
        vocabulary = vocabulary_size(inner) or (len(tokenizer) if hasattr(tokenizer, "__len__") else None)  # type: ignore[arg-type]
        stated = getattr(tokenizer, "model_max_length", None) if model is None else context_length(inner)
        labels = label_count(inner)
        if labels is None and hasattr(objective, "targets") and not head.endswith("Classification"):
            labels = vocabulary
        per_token = head.endswith(("TokenClassification", "ForMaskedLM", "ForCausalLM", "LMHeadModel")) or None
        has_choices = isinstance(objective, Choices) or head.endswith("ForMultipleChoice")
        return cls(
            vocabulary,
            context or (stated if stated and stated < _NO_LIMIT else None),
            None if has_choices else labels,
            config_value(inner, "type_vocab_size") or None,
            tuple(set(placeholder_ids(inner)) - {config_value(inner, f"{name}_token_id") for name in _EMBEDDED}),
            has_decoder,
            False if has_decoder or has_choices or head.endswith("ForCTC") else per_token,
            has_choices,
        )

    def check_values(self, batch: Batch, rows: Ints, findings: Findings) -> None:
        """Note the ids, labels and lengths that the model cannot take. `rows` are the batch's dataset rows."""
        for path, (tensor, placement) in batch.placements().items():
            if placement.derived:
                continue
            name, field = (
                name_of(path),
                _BatchField(name_of(placement.source or path), tensor, placement, rows, findings),
            )
            if name in (IDS, "decoder_input_ids"):
                self._check_ids(field)
            elif name == "token_type_ids" and self.token_types:
                field.refuse_outside("vocabulary", "token type", self.token_types, (), "Leave the field out.")
            elif name == LABELS:
                self._check_labels(field, batch)
            if tensor.is_floating_point() and name != IDS and bool(tensor.isnan().any()):
                found = field.first_where(np.isnan)[0]
                problem = "holds NaN, which would spread to the loss. Fix the row."
                findings.add("nan", field.name, found, problem, is_fault=name == LABELS)
            if self.context and placement.layout.ndim and (name == IDS or (name == LABELS and self.has_decoder)):
                lengths = placement.layout.shapes[:, -1]
                advice = f"Shorten the row, or cut such rows with {option('max_length', self.context)}."
                advice = "It will be scored by a sliding window." if self.sliding_window else advice
                problem = f"{{:,}} tokens, but the context is {self.context:,}. {advice}"
                too_long = lengths > self.context
                findings.add(
                    "context",
                    field.name,
                    rows[too_long],
                    problem.format,
                    lengths[too_long],
                    is_fault=not self.sliding_window,
                )

    def _check_labels(self, field: _BatchField, batch: Batch) -> None:
        labels, findings = field.tensor, field.findings
        if labels.is_floating_point():
            if self.labels and labels.ndim == 1:
                problem = f"is a float, but the model takes a class id from 0 to {self.labels - 1:,}. Use integers."
                findings.add("label", field.name, field.rows, problem)
        elif self.labels:
            field.refuse_outside("label", "label", self.labels, (IGNORE,), f"Use {IGNORE} for no label.")
        elif self.labels_are_choices and labels.ndim == 1 and (ids := batch.placed(IDS)) and ids[1].layout.ndim:
            values = labels.numpy(force=True).astype(np.int64)
            wrong = (values != IGNORE) & ((values < 0) | (values >= ids[1].layout.shapes[:, 0]))
            problem = "label {} is not one of the row's choices, which count from 0. Fix the row."
            findings.add("label", field.name, field.rows[wrong], problem.format, values[wrong])

    def _check_ids(self, field: _BatchField) -> None:
        if field.tensor.is_floating_point():
            filled = field.rows[np.diff(field.placement.layout.offsets()) > 0]
            field.findings.add("type", field.name, filled, "holds floats, but token ids are integers. Fix the row.")
        else:
            advice = "Tokenise with the model's own tokenizer."
            field.refuse_outside("vocabulary", "token id", self.vocabulary, self.placeholders, advice)


@dataclass(frozen=True)
class _BatchField:
    name: str
    tensor: torch.Tensor
    placement: Placement
    rows: Ints
    findings: Findings

    def first_where(self, test: Any) -> tuple[Ints, Array]:
        """The rows that have a real value that passes the test, and the first such value of each."""
        ragged = self.placement.extract(self.tensor.float() if self.tensor.is_floating_point() else self.tensor.long())
        values = ragged.values.numpy()
        found = np.flatnonzero(test(values))
        owners, first = np.unique(np.searchsorted(ragged.offsets, found, side="right") - 1, return_index=True)
        return self.rows[owners], values[found[first]]

    def refuse_outside(self, kind: str, noun: str, size: int | None, allowed: tuple[int, ...], advice: str) -> None:
        def is_outside(values: Array) -> Any:
            outside = (values < 0) | (values >= size) if size else values < 0
            for value in allowed:
                outside &= values != value
            return outside

        padded = self.tensor.numpy(force=True)
        if not padded.size or (padded.min() >= 0 and not (size and padded.max() >= size)):
            return
        if is_outside(padded.astype(np.int64, copy=False)).any():
            found, values = self.first_where(is_outside)
            where = f"outside the range of 0 to {size - 1:,}" if size else "negative"
            self.findings.add(kind, self.name, found, f"{noun} {{}} is {where}. {advice}".format, values)
