"""What the built-in objectives share."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, IGNORE, LABELS, MASK
from batchloom.batching.placement import Placement
from batchloom.core.errors import BatchError, ShapeError, phrase
from batchloom.core.layout import Bools

Self = TypeVar("Self", bound="Objective")


class Objective:
    """A language-model objective: it makes a batch's labels, and says which output position predicts which."""

    # Fields that the objective reads from `batch.meta`, so that the collator does not try to pad them.
    meta_fields: tuple[str, ...] = ()
    # Numeric fields that it reads and the model does not take, so that a trainer does not drop them.
    read_fields: tuple[str, ...] = ("special_tokens_mask",)
    # Whether the labels are a sequence of their own, and not one for each input token.
    has_decoder = False
    # The name of the loss, and how many positions ahead of an output its target lies.
    loss_form, shift = "cross-entropy", 0

    def __call__(self, batch: Batch) -> Batch:
        raise NotImplementedError

    def targets(self, batch: Batch) -> torch.Tensor:
        """For each position of the logits, the id that it should predict, or -100."""
        return shifted(batch[LABELS].long(), self.shift)

    def bound(self: Self, tokenizer: Any, model: Any) -> Self:
        """A copy that knows what it needs of the tokenizer and the model. Either may be `None`."""
        return copy.copy(self)

    def for_evaluation(self: Self) -> Self:
        """An objective that gives a row the same labels every time."""
        return self

    def for_generation(self: Self) -> Self:
        """An objective that accepts prompts, which have nothing to score."""
        return self

    def settings(self) -> dict[str, Any]:
        """What decides the labels, to tell one evaluation from another."""
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, (str, int, float, tuple)) and name[0] != "_"
        }

    def tokens(self, batch: Batch) -> tuple[torch.Tensor, Placement]:
        found = batch.placed(IDS)
        if found is None or found[0].ndim != 2 or found[0].is_floating_point():
            is_nested = found is not None and found[0].ndim == 3
            fix = "Rows with choices need Choices()." if is_nested else "Tokenise the rows first."
            raise BatchError(
                f"{type(self).__name__} needs one list of token ids in each row; the batch has the fields "
                f"{list(batch)} and the meta fields {list(batch.meta)}. {fix}",
                field=IDS,
            )
        return found

    def per_token(self, batch: Batch, name: str) -> torch.Tensor | None:
        """A field that, if the rows have it, must have one entry for each token."""
        found = batch.placed(name)
        if found is None:
            return None
        (tensor, own), (_, tokens) = found, self.tokens(batch)
        if own.layout.ndim == 1 and not (own.layout.shapes != tokens.layout.shapes).any():
            return tensor
        position = int((own.layout.shapes != tokens.layout.shapes).argmax()) if own.layout.ndim == 1 else 0
        raise ShapeError(
            f"shape {tuple(own.layout.shapes[position].tolist())}, but {type(self).__name__} needs one entry for each "
            f"of the row's {tokens.layout.shapes[position, 0]} tokens. "
            f"Fix the row, or use {phrase('Field(meta=True)')}.",
            field=name,
            position=position,
        )


def shifted(labels: torch.Tensor, shift: int) -> torch.Tensor:
    if not shift or not labels.shape[1]:
        return labels
    return torch.nn.functional.pad(labels[:, shift:], (0, shift), value=IGNORE)


def attended(batch: Batch, tokens: Placement) -> Bools:
    """The positions that are real, and that the row's own attention mask does not hide."""
    if (found := batch.placed(MASK)) is None:
        return tokens.mask()
    if found[0].shape != tokens.shape:
        shape = tuple(found[1].layout.shapes[0].tolist())
        problem = f"shape {shape}, but a language objective needs one entry for each token. Fix the row."
        raise ShapeError(problem, field=MASK, position=0)
    real: Bools = found[0].numpy().astype(np.bool_)
    return real if found[1].pad == 0 else real & tokens.mask()


def put(batch: Batch, name: str, tensor: torch.Tensor, like: Placement, pad: float, **changes: Any) -> None:
    """Add a field whose rows lie as those of `like` do."""
    source = getattr(batch.known_placements.get((name,)), "source", None)
    batch[name] = tensor
    batch.known_placements[name,] = like.but(pad=pad, present=None, source=source, **changes)
