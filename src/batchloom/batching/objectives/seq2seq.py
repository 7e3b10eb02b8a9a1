"""Predicting one sequence from another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IGNORE, LABELS
from batchloom.batching.objectives.base import Objective, put
from batchloom.core.errors import BatchError
from batchloom.core.model import config_value


class Seq2Seq(Objective):
    """Labels for an encoder-decoder model, always padded on the right, and the decoder's inputs.

        Collator(tokenizer, objective=Seq2Seq(), model=model)

    `decoder_input_ids` are the labels one place later, after a start token. They are made if the rows have none and
    the start token is known; otherwise the model makes them itself.

    Args:
        decoder_start_id: The start token. By default that of the collator's `model`.
    """

    has_decoder = True

    def __init__(self, decoder_start_id: int | None = None) -> None:
        self.decoder_start_id = decoder_start_id
        self._pad_id: int | None = None
        self._models_own: Callable[..., torch.Tensor] | None = None

    def bound(self, tokenizer: Any, model: Any) -> Seq2Seq:
        bound = super().bound(tokenizer, model)
        pad_ids = (config_value(model, "pad_token_id"), self._pad_id, getattr(tokenizer, "pad_token_id", None))
        bound._pad_id = next((id_ for id_ in pad_ids if id_ is not None), None)  # noqa: SLF001
        if self.decoder_start_id is None and model is not None:
            bound.learn_from(model)
        return bound

    def learn_from(self, model: Any) -> None:
        """Most models start with one fixed token. Only for the others (mBART) does the collator hold the model."""
        self.decoder_start_id = config_value(model, "decoder_start_token_id")
        prepare, sample = getattr(model, "prepare_decoder_input_ids_from_labels", None), torch.tensor([[7, 8, IGNORE]])
        if prepare is not None and (
            self.decoder_start_id is None or not torch.equal(prepare(labels=sample.clone()), self._shift(sample))
        ):
            self._models_own = prepare

    def __call__(self, batch: Batch) -> Batch:
        found = batch.placed(LABELS)
        if found is None:  # Rows to generate from need no labels.
            return batch
        labels, placement = found
        if labels.ndim != 2 or labels.is_floating_point():
            raise BatchError("Seq2Seq needs one list of token ids in each row. Tokenise the targets.", LABELS, None, 0)
        if "decoder_input_ids" not in batch and (self._models_own or self.decoder_start_id is not None):
            # FSMT edits the labels that it is given.
            inputs = self._models_own(labels=labels.clone()) if self._models_own else self._shift(labels)
            put(batch, "decoder_input_ids", inputs, placement, self._pad_id or 0, derived=True)
        return batch

    def _shift(self, labels: torch.Tensor) -> torch.Tensor:
        inputs = labels.long().numpy().copy()
        inputs[:, 1:], inputs[:, :1] = labels.numpy()[:, :-1], self.decoder_start_id
        inputs[inputs == IGNORE] = self._pad_id or 0
        return torch.from_numpy(inputs)
