"""The task that a model and the flags call for."""

from __future__ import annotations

import importlib
from typing import Any

import typer

from batchloom.cli.exits import ModelError
from batchloom.cli.models import Checkpoint
from batchloom.cli.options import GENERATION_FLAGS, TASKS, Options, flag_of
from batchloom.cli.tasks.base import Setup, Task


def choose_task(checkpoint: Checkpoint, options: Options) -> str:
    architecture = (checkpoint.config.architectures or [""])[0]
    fitting = _fitting(architecture, checkpoint.config)
    if options.task is not None:
        name = str(options.task.value)
        # transformers would load BERT as a causal model, which then sees the tokens that it is to predict.
        if fitting and TASKS[name].heads and name not in fitting:
            raise ModelError(
                f"{checkpoint.name} is a {architecture}, not {TASKS[name].needs}. "
                f"Use --task {' or '.join(fitting)}, or another model."
            )
    elif "generate" in fitting and any(getattr(options, flag) is not None for flag in (*GENERATION_FLAGS, "label")):
        name = "generate"
    elif "classify" not in fitting and checkpoint.file("modules.json"):
        name = "embed"
    elif fitting or architecture.endswith("Model"):
        name = fitting[0] if fitting else "embed"
    else:
        raise ModelError(
            f"cannot tell a task for {checkpoint.name}, which is a {architecture or 'model of no stated class'}. "
            f"If it does one of {', '.join(TASKS)}, name it with --task."
        )
    _refuse_others_flags(name, options)
    return name


def make_task(name: str, setup: Setup) -> Task:
    """Only that task's module is imported, since some import a scoring library."""
    task: Task = importlib.import_module(f"{__package__}.{name}").make(setup)
    return task


def _fitting(architecture: str, config: Any) -> list[str]:
    names = [name for name, spec in TASKS.items() if architecture.endswith(spec.heads)]
    if getattr(config, "is_encoder_decoder", False) and not architecture.endswith("Classification"):
        return ["generate"] if names or architecture.endswith(("MTModel", "EncoderDecoderModel")) else []
    if names == ["generate"]:  # A decoder that also takes images or sound.
        return ["generate", "causal"]
    return ["masked"] if "masked" in names else names


def _refuse_others_flags(name: str, options: Options) -> None:
    for flag in dict.fromkeys(flag for spec in TASKS.values() for flag in spec.flags):
        if flag not in TASKS[name].flags and getattr(options, flag) is not None:
            takers = " or ".join(other for other, spec in TASKS.items() if flag in spec.flags)
            raise typer.BadParameter(f"it is for --task {takers}, but the task is {name}.", param_hint=flag_of(flag))
