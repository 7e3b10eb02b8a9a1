"""A causal model's training loss from `log_probs`, which reads shared batches and holds no logits."""

from __future__ import annotations

from typing import Any

import torch

from batchloom.batching.collator import Collator
from batchloom.batching.names import IGNORE, LABELS
from batchloom.batching.objectives.causal import CausalLM
from batchloom.batching.objectives.choices import Choices
from batchloom.core.errors import BatchError
from batchloom.core.model import ModelInfo, text_config
from batchloom.hf.subclasses import has_own_loss, is_from, overrides, shares_rows_between_ranks, uses_fsdp1, uses_xla
from batchloom.running.log_probs import log_probs


def uses_log_probs(trainer: Any, collator: Any) -> bool:
    """For packs, where that is the loss that the trainer would compute. Batches that nothing can score are refused."""
    if not isinstance(collator, Collator) or overrides(trainer, "compute_loss"):
        return False
    if overrides(trainer, "training_step") and not (collator.share and isinstance(collator.objective, CausalLM)):
        return False  # It may have a loss of its own, or ask `compute_loss` for the logits.
    if isinstance(collator.objective, Choices):
        raise BatchError("Choices() has no loss to train on. Override compute_loss, and call log_probs(model, inputs).")
    if collator.packing is None or not isinstance(collator.objective, CausalLM):
        return False
    if (reason := _why_another_loss(trainer)) and collator.share:
        raise BatchError(f"share=True trains on the plain next-token loss, but {reason}. Leave out share=True.")
    # A whole compiled graph cannot stop at the head.
    return reason is None and (collator.share or not trainer.args.torch_compile)


def _why_another_loss(trainer: Any) -> str | None:
    model, config = ModelInfo.of(trainer.model), text_config(trainer.model)
    if has_own_loss(trainer) or getattr(trainer.args, "use_liger_kernel", False):
        return "the trainer has label smoothing, or a loss or a kernel of its own"
    set_ups = {"FSDP1": uses_fsdp1, "XLA": uses_xla, "tensor or context parallelism": shares_rows_between_ranks}
    if used := [name for name, uses in set_ups.items() if uses(trainer)]:
        return f"that is not supported under {used[0]}"
    functions = type(model.inner).forward, getattr(model.inner, "loss_function", None)
    if not (model.shifts_labels and all(is_from(function, "transformers") for function in functions)):
        return "the model has a loss of its own"
    adds = any(getattr(config, name, None) for name in ("output_router_logits", "z_loss_coefficient"))
    return "the model adds a term to it" if adds else None


def mean_loss(model: Any, inputs: Any, *_: Any, **__: Any) -> torch.Tensor:
    """In place of `compute_loss`."""
    total = log_probs(model, inputs, per_token=True).sum()
    # A shared batch's labels are by row, and nothing predicts a row's first.
    return -total / (inputs[LABELS][:, 1:] != IGNORE).sum().clamp(min=1).to(total.device)  # type: ignore[no-any-return]
