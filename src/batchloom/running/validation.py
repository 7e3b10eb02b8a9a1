"""The collator to validate with during training, where the training one would not give the same batch twice."""

from __future__ import annotations

import copy
from typing import Any

from batchloom.batching.collator import Collator
from batchloom.batching.names import IGNORE
from batchloom.batching.objectives.causal import CausalLM
from batchloom.batching.objectives.masked import MaskedLM
from batchloom.batching.objectives.masking import Masking
from batchloom.running.work import pad_id_for


def repeatable(collator: Any, model: Any) -> Any:
    """Masks become those of epoch 0, and rows that a stock collator would join stay apart."""
    stock = type(collator).__name__ if type(collator).__module__.startswith("transformers.") else None
    if stock == "DataCollatorWithFlattening" and collator.separator_id == IGNORE:
        return Collator(objective=CausalLM(), model=model)
    if stock == "DataCollatorForLanguageModeling" and collator.mlm:
        objective = MaskedLM(
            collator.mlm_probability or 0,
            mask_share=collator.mask_replace_prob,
            random_share=collator.random_replace_prob,
            whole_word=getattr(collator, "whole_word_mask", False),
            seed=getattr(collator, "seed", None),
        )
        collator = Collator(
            collator.tokenizer, objective=objective, multiple_of=collator.pad_to_multiple_of, model=model
        )
    if isinstance(collator, Collator):
        collator = copy.copy(collator)
        collator.pad_id = pad_id_for(model, collator.pad_id)
        if isinstance(collator.objective, Masking):  # A shallow copy would share its epoch with the original.
            collator.objective = copy.deepcopy(collator.objective).for_evaluation()
            collator.set_epoch(0)
    return collator
