"""The trainer and its model, set up for an evaluation in which ranks run different numbers of batches."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from accelerate.utils import convert_outputs_to_fp32  # type: ignore[import-untyped]
from torch.utils.data import DataLoader

from batchloom.core.adapters import swapped
from batchloom.core.tree import map_leaves
from batchloom.hf.subclasses import uses_tensor_parallelism


@contextmanager
def prepared_for_evaluation(trainer: Any, description: str, prefix: str) -> Iterator[dict[str, float]]:
    """Gives the metrics that the stock loop reports of its preparation."""
    accelerator, model = trainer.accelerator, trainer.model
    with ExitStack() as stack:
        # Or `compute_loss` multiplies the loss by the number of ranks or of GPUs, for an average that is not taken.
        stack.enter_context(swapped(trainer.args, average_tokens_across_devices=False))
        if uses_tensor_parallelism(trainer):  # For the same reason, `prediction_step` divides its count of labels.
            stack.enter_context(swapped(trainer, model_accepts_loss_kwargs=False, get_tp_size=lambda: 1))
        # `DataParallel` gets the mixed precision in the model's place, and is not used here.
        lacks_precision = trainer.args.n_gpu > 1
        if trainer.args.world_size > 1:
            # A step that gathers, as trl's does, must see its own batch only.
            alone = {"gather": _gathered, "gather_for_metrics": _gathered, "pad_across_processes": _own, "reduce": _own}
            stack.enter_context(swapped(accelerator, **alone))
            # The stock loop stores the accelerator's method, which would outlast the swap.
            stack.enter_context(swapped(trainer, gather_function=trainer.gather_function))
            if not (trainer.is_in_train or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
                # Accelerate marks a model that it has prepared, and then does not wrap it in DDP when training starts,
                # so the ranks would train apart. The model gets its device and precision here instead.
                moves = not trainer.is_model_parallel and getattr(model, "hf_device_map", None) is None
                stack.enter_context(swapped(accelerator, prepare_model=lambda own, **_: own))
                if moves:
                    model.to(trainer.args.device)
                lacks_precision = True
        if lacks_precision and accelerator.native_amp:
            forward = convert_outputs_to_fp32(accelerator.autocast()(model.forward))
            stack.enter_context(swapped(model, forward=forward))
        # Over no batches, the stock loop only prepares the model, and draws as many random numbers as it ever does.
        empty: Any = DataLoader([])  # type: ignore[arg-type]
        yield transformers.Trainer.evaluation_loop(trainer, empty, description, True, None, prefix).metrics or {}


def _own(tree: Any, *_: Any, **__: Any) -> Any:
    return tree


def _gathered(tree: Any, *_: Any, **__: Any) -> Any:
    return map_leaves(lambda _, leaf: leaf[None] if torch.is_tensor(leaf) and not leaf.ndim else leaf, tree)
