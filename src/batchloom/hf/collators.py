"""The collator to evaluate with, where the trainer's own would make a row's result depend on its batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import transformers

from batchloom.batching.batch import Batch
from batchloom.batching.collator import Collator
from batchloom.batching.names import IGNORE
from batchloom.batching.objectives.causal import CausalLM
from batchloom.batching.objectives.masked import MaskedLM
from batchloom.core.model import Borrowed
from batchloom.loading.fetching import CollateWithIds, Fetched
from batchloom.running.work import with_fixed_masks


def repeatable(collator: Any, model: Any) -> Any:
    """Random masks become seeded ones, and rows that would be joined into one stay apart. Others are unchanged."""
    if isinstance(collator, Collator):
        return with_fixed_masks(collator)
    if type(collator) is transformers.DataCollatorForLanguageModeling and collator.mlm:
        objective = MaskedLM(
            collator.mlm_probability or 0,
            mask_share=collator.mask_replace_prob,
            random_share=collator.random_replace_prob,
            whole_word=getattr(collator, "whole_word_mask", False),
            seed=getattr(collator, "seed", None),
        )
        return Collator(collator.tokenizer, objective=objective, multiple_of=collator.pad_to_multiple_of, model=model)
    if type(collator) is transformers.DataCollatorWithFlattening and collator.separator_id == IGNORE:
        return Collator(objective=CausalLM(), model=model)
    return collator


def trial_batch(collator: Any, rows: list[Any]) -> Batch | None:
    """The collator's batch for a dataset's first rows, or `None` if it is not a mapping of tensors."""
    with Borrowed(None, None, None).active():  # A collator may draw random numbers.
        batch = CollateWithIds(collator)(Fetched(list(range(len(rows))), rows))
    if isinstance(batch, Batch):
        return batch
    return Batch(batch) if isinstance(batch, Mapping) and any(map(torch.is_tensor, batch.values())) else None
