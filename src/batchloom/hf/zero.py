"""Evaluating under DeepSpeed's ZeRO-3, where every pass of the model gathers its weights from all ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from batchloom.core.adapters import swapped
from batchloom.distributed.lockstep import Lockstep
from batchloom.hf.steps import TrainerStep


def uses_zero_3(trainer: Any) -> bool:
    return bool(trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin.zero_stage == 3)


def steps_are_alike(trainer: Any) -> bool:
    """Whether every batch goes through the same modules. Text does not go through a tower for pictures or sound."""
    return not getattr(getattr(trainer.model, "config", None), "sub_configs", None)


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
