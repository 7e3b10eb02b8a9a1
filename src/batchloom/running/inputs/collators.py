"""The collator as an evaluation uses it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from batchloom.batching.collator import Collator
from batchloom.batching.field import Field
from batchloom.batching.names import IGNORE
from batchloom.batching.objectives.base import Objective
from batchloom.batching.objectives.causal import CausalLM
from batchloom.batching.objectives.masked import MaskedLM
from batchloom.batching.objectives.masking import Masking
from batchloom.core.errors import BatchError
from batchloom.core.model import ModelInfo


@dataclass(frozen=True)
class CollatorInfo:
    """What a run needs to know of its collator. It is asked once, at the start.

    Attributes:
        is_ours: Whether it is a `Collator` with the stock `__call__`. Any other is called again for part of a batch.
    """

    collate: Callable[[Any], Any]
    is_ours: bool
    objective: Any
    fields: Mapping[str, Field]
    packs: bool
    tokenizer: Any
    processor: Any

    @classmethod
    def of(cls, collator: Any) -> CollatorInfo:
        return cls(
            collate=collator,
            is_ours=is_ours(collator),
            objective=getattr(collator, "objective", None),
            fields=collator.fields if isinstance(collator, Collator) else {},
            packs=getattr(collator, "packing", None) is not None,
            tokenizer=getattr(collator, "tokenizer", None),
            processor=collator.processor if isinstance(collator, Collator) else None,
        )


def is_ours(collator: Any) -> bool:
    return type(collator).__call__ is Collator.__call__


def for_evaluation(collator: Any, model: ModelInfo, generates: bool = False) -> Any:
    """A copy of the collator that pads as the model needs it to, and gives a row the same labels every time."""
    collator = Collator(model=model.inner) if collator is None else collator
    if not callable(collator):
        raise BatchError(f"the collator must be callable, but it is a {type(collator).__name__}.")
    if hasattr(collator, "pad_token_id") and hasattr(collator, "decode"):
        raise BatchError("the third argument is a collator, but got a tokenizer. Pass Collator(tokenizer).")
    collator = _in_place_of_stock(collator, model)
    if not isinstance(collator, Collator):
        return collator
    collator = _with_pad_id(collator, model)
    collator.padding_side = "right"
    collator.bind_model(model.model)
    if isinstance(collator.objective, Objective):
        objective = collator.objective.for_evaluation()
        collator.objective = objective.for_generation() if generates else objective
    return collator


def for_validation(collator: Any, model: ModelInfo) -> Any:
    """The training collator, made to give the same batches in every epoch: masks become those of epoch 0."""
    collator = _in_place_of_stock(collator, model)
    if isinstance(collator, Collator):
        collator = _with_pad_id(collator, model)
        if isinstance(collator.objective, Masking):  # A shallow copy would share its epoch with the original.
            collator.objective = copy.deepcopy(collator.objective).for_evaluation()
            collator.set_epoch(0)
    return collator


def _in_place_of_stock(collator: Any, model: ModelInfo) -> Any:
    """A `Collator` in place of two of transformers' own, which give a row no result of its own.

    One joins the rows into one sequence, and the other masks at random.
    """
    stock = type(collator).__name__ if type(collator).__module__.startswith("transformers.") else None
    if stock == "DataCollatorWithFlattening" and collator.separator_id == IGNORE:
        return Collator(objective=CausalLM(), model=model.model)
    if stock == "DataCollatorForLanguageModeling" and collator.mlm:
        objective = MaskedLM(
            collator.mlm_probability or 0,
            mask_share=collator.mask_replace_prob,
            random_share=collator.random_replace_prob,
            whole_word=getattr(collator, "whole_word_mask", False),
            seed=getattr(collator, "seed", None),
        )
        multiple = collator.pad_to_multiple_of
        return Collator(collator.tokenizer, objective=objective, multiple_of=multiple, model=model.model)
    return collator


def _with_pad_id(collator: Collator, model: ModelInfo) -> Collator:
    collator = collator.unflattened()
    if model.reads_pad_id and model.pad_id is not None:
        collator.pad_id = model.pad_id
    return collator
