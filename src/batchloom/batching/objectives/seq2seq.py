"""Predicting one sequence from another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from batchloom.batching.batch import Batch
from batchloom.batching.names import IGNORE, LABELS
from batchloom.batching.objectives.base import Objective, put
from batchloom.batching.placement import Placement
from batchloom.core.errors import BatchError
from batchloom.core.layout import Layout
from batchloom.core.model import config_value


class Seq2Seq(Objective):
    """Labels for an encoder-decoder model, always padded on the right, and the decoder's inputs.

        Collator(tokenizer, objective=Seq2Seq(), model=model)

    `decoder_input_ids` are the labels one place later, after a start token. They are made if the rows have none and
    the start token is known; otherwise the model makes them itself. Labels that begin with the start token, as
    Whisper's tokenizer gives them, lose it, or the decoder would get it twice.

    Args:
        decoder_start_id: The start token. By default that of the collator's `model`.
    """

    has_decoder = True

    def __init__(self, decoder_start_id: int | None = None) -> None:
        self.decoder_start_id = decoder_start_id
        self._pad_id: int | None = None
        self._may_repeat_start = False
        self._models_own: Callable[..., torch.Tensor] | None = None

    def bound(self, tokenizer: Any, model: Any) -> Seq2Seq:
        bound = super().bound(tokenizer, model)
        pad_ids = (config_value(model, "pad_token_id"), self._pad_id, getattr(tokenizer, "pad_token_id", None))
        bound._pad_id = next((id_ for id_ in pad_ids if id_ is not None), None)  # noqa: SLF001
        if self.decoder_start_id is None and model is not None:
            bound.learn_from(model)
        ends = (config_value(model, "eos_token_id"), getattr(tokenizer, "eos_token_id", None), bound._pad_id)  # noqa: SLF001
        # A start token that doubles as the end or pad token is a label like any other. So is BERT's `[CLS]`, in
        # models that are put together from an encoder and a decoder.
        is_composed = str(config_value(model, "model_type")).endswith("encoder-decoder")
        bound._may_repeat_start |= is_composed or bound.decoder_start_id in ends  # noqa: SLF001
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
            if not (self._models_own or self._may_repeat_start):
                labels, placement = self._without_start(batch, labels, placement)
            # FSMT edits the labels that it is given.
            inputs = self._models_own(labels=labels.clone()) if self._models_own else self._shift(labels)
            put(batch, "decoder_input_ids", inputs, placement, self._pad_id or 0, derived=True)
        return batch

    def _without_start(
        self, batch: Batch, labels: torch.Tensor, placement: Placement
    ) -> tuple[torch.Tensor, Placement]:
        lengths = placement.layout.shapes[:, 0]
        starts = labels[:, :1].eq(self.decoder_start_id or 0).any(1) & torch.from_numpy(lengths > 1)
        if not starts.any():
            return labels, placement
        shorter = placement.but(layout=Layout((lengths - starts.numpy())[:, None]))
        shorter.widths = shorter.narrowest()
        for name in (LABELS, "decoder_attention_mask"):
            if (found := batch.placed(name)) is not None and found[0].shape == labels.shape:
                values, pad = found[0], found[1].pad
                moved = torch.where(starts[:, None], functional.pad(values[:, 1:], (0, 1), value=pad), values)
                put(batch, name, moved[:, : shorter.widths[0]].contiguous(), shorter, pad)
                batch.known_placements[name,].present = found[1].present
        return batch[LABELS], batch.known_placements[LABELS,]

    def _shift(self, labels: torch.Tensor) -> torch.Tensor:
        inputs = labels.long().numpy().copy()
        inputs[:, 1:], inputs[:, :1] = labels.numpy()[:, :-1], self.decoder_start_id
        inputs[inputs == IGNORE] = self._pad_id or 0
        return torch.from_numpy(inputs)
