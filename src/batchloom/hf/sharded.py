"""Evaluating under FSDP1, DeepSpeed's ZeRO-3 or tensor parallelism, where every pass of the model needs all ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from batchloom.core.adapters import swapped
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.models import is_fsdp1
from batchloom.hf.steps import TrainerStep
from batchloom.hf.subclasses import uses_fsdp1, uses_tensor_parallelism


def gathering_set_up(trainer: Any) -> str | None:
    """The name of the one in use, if any."""
    if uses_tensor_parallelism(trainer):
        return "tensor parallelism"
    if trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin.zero_stage == 3:
        return "ZeRO-3"
    return "FSDP1" if uses_fsdp1(trainer) else None


def whole_weights(model: Any) -> AbstractContextManager[Any]:
    """`generate` goes around FSDP1's outermost wrapper, so the weights that this one holds are gathered beforehand."""
    return type(model).summon_full_params(model, recurse=False, writeback=False) if is_fsdp1(model) else nullcontext()


def may_run_different_batches(trainer: Any) -> bool:
    """Not where ranks split each product, or where text would skip a tower that pictures or sound go through."""
    has_towers = getattr(getattr(trainer.model, "config", None), "sub_configs", None)
    return not (has_towers or uses_tensor_parallelism(trainer))


@contextmanager
def stepping_together(trainer: Any, step: TrainerStep, lockstep: Lockstep) -> Iterator[None]:
    """Whenever a rank takes a step, those that have none to take repeat their first, and drop its outputs."""

    def fill_in(needs: list[int], own: int | None) -> None:
        if needs and own is None:
            with torch.no_grad(), swapped(step, before=None):
                step(trainer.model, step.first_batch)

    lockstep.serve_needs(1, fill_in)
    with swapped(step, before=lambda: lockstep.need(0)):
        yield
    lockstep.serve_needs(0, None)
