"""The task that a model, a file and the flags call for."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any

import typer

from batchloom.cli.columns import RELEVANCES, choose_label, choose_texts, query_column
from batchloom.cli.data.names import plain
from batchloom.cli.exits import ModelError
from batchloom.cli.options import GENERATION_FLAGS, SHOT_FLAGS, TASKS, Options, flag_of
from batchloom.cli.tasks.base import Setup, Task
from batchloom.cli.tasks.labels import spelled, whole_number
from batchloom.cli.tasks.prompts import names_in
from batchloom.cli.tasks.questions import is_quiz, usual_choices
from batchloom.cli.terminal import warning
from batchloom.core.errors import BatchError


def choose_task(setup: Setup) -> str:
    checkpoint, options = setup.checkpoint, setup.options
    architecture = (checkpoint.config.architectures or [""])[0]
    fitting, choices = _fitting(architecture, checkpoint.config), usual_choices(setup.table)
    if options.task is not None:
        name = str(options.task.value)
        # transformers would load BERT as a causal model, which then sees the tokens that it is to predict.
        if fitting and TASKS[name].heads and name not in fitting:
            raise ModelError(
                f"{checkpoint.name} is a {architecture}, not {TASKS[name].needs}. "
                f"Use --task {' or '.join(fitting)}, or another model."
            )
    elif "choice" in fitting and (options.choices or (choices and _may_choose(setup, choices))):
        name = "choice"
    elif "generate" in fitting and _has_any(options, (*GENERATION_FLAGS, "label")):
        name = "generate"
    elif "rank" in fitting and (_has_any(options, TASKS["rank"].flags) or _is_ranking(setup)):
        name = "rank"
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
    if choices and name != "choice":
        needs = "" if "choice" in fitting else ", with a language model or a multiple-choice head"
        warning(
            f"{setup.table.name} has choices in {', '.join(map(repr, choices))}, which the task {name} does not "
            f"score. To score them, pass --task choice{needs}."
        )
    return name


def _has_any(options: Options, flags: Iterable[str]) -> bool:
    return any(getattr(options, flag) is not None for flag in flags)


def _may_choose(setup: Setup, choices: list[str]) -> bool:
    """Not if the flags ask for a column's perplexity, or for an answer to a prompt that lists the choices."""
    options = setup.options
    others = {flag for spec in TASKS.values() for flag in spec.flags} - {*TASKS["choice"].flags}
    named = {plain(name.partition(".")[0]) for name in names_in(options.prompt)}
    if _has_any(options, others) or named & set(map(plain, choices)):
        return False
    return _has_any(options, ("label", "prompt", *SHOT_FLAGS)) or (not options.text and is_quiz(setup.table))


def _is_ranking(setup: Setup) -> bool:
    """One score for a pair of texts, queries that have several rows, and labels that are grades from 0 up."""
    table, options, query = setup.table, setup.options, query_column(setup.table)
    if not setup.scores or query is None or setup.checkpoint.config.num_labels != 1 or options.label_map:
        return False
    try:
        label = choose_label(table, options.label, True, RELEVANCES, options.text or ())
        is_pair = len(choose_texts(table, options.text or [], label)) == 2
    except BatchError:
        return False
    grades = {spelled(cell).lower() for cell in table.sample(label or "")} - {"true", "false", ""}
    if not is_pair or None in map(whole_number, grades):
        return False
    seen: set[str] = set()
    for block in table.blocks():
        seen.update(map(str, block.column(query)))
        if len(seen) < block.start + len(block):
            return True
    return False


def make_task(name: str, setup: Setup) -> Task:
    """Only that task's module is imported, since some import a scoring library."""
    task: Task = importlib.import_module(f"{__package__}.{name}").make(setup)
    return task


def _fitting(architecture: str, config: Any) -> list[str]:
    names = [name for name, spec in TASKS.items() if architecture.endswith(spec.heads)]
    if getattr(config, "is_encoder_decoder", False) and not architecture.endswith("Classification"):
        return ["generate", "choice"] if names or architecture.endswith(("MTModel", "EncoderDecoderModel")) else []
    if names == ["generate", "choice"]:  # A decoder that also takes images or sound.
        return [*names, "causal"]
    return ["masked"] if "masked" in names else names


def _refuse_others_flags(name: str, options: Options) -> None:
    for flag in dict.fromkeys(flag for spec in TASKS.values() for flag in spec.flags):
        if flag not in TASKS[name].flags and getattr(options, flag) is not None:
            takers = " or ".join(other for other, spec in TASKS.items() if flag in spec.flags)
            raise typer.BadParameter(f"it is for --task {takers}, but the task is {name}.", param_hint=flag_of(flag))
