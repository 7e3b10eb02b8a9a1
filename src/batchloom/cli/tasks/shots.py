"""The solved examples that `--shots` puts before each prompt."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import typer

from batchloom.cli.data.sources import open_table
from batchloom.cli.data.table import Block, Table
from batchloom.cli.tasks.base import SKIPPED, Notice, Notices, Setup
from batchloom.core.errors import BatchError, count
from batchloom.text.messages import ASSISTANT, Message


class Solved(NamedTuple):
    """The prompt and the answer are text or messages. A row with the same `question` is this example."""

    prompt: Any
    answer: Any
    question: Any


class Shots:
    """`reader(table)` chooses that table's columns, and gives what reads a block of it as examples."""

    def __init__(self, setup: Setup, reader: Callable[[Table], Callable[[Block], Iterable[Solved]]]) -> None:
        options = setup.options
        if options.shots_from is not None and options.shots is None:
            raise typer.BadParameter("say how many examples with --shots N.", param_hint="--shots-from")
        self._examples: list[Solved] = []
        self._source = _open_examples(setup) if options.shots else setup.table
        self._are_rows = self._source is setup.table
        if not (shots := options.shots):
            return
        if shots > (most := len(self._source) - self._are_rows):
            problem = f"--shots {shots} is too many: {self._source.name} can give {count(most, 'example')}."
            raise BatchError(f"{problem} Lower it, or name a longer file with --shots-from.")
        read, blocks = reader(self._source), self._source.blocks()
        while len(self) < shots:
            self._examples += read(next(blocks).cut(0, shots - len(self)))

    def __len__(self) -> int:
        return len(self._examples)

    def describe(self) -> str:
        return f"; after the first {count(len(self), 'row')} of {self._source.name}, solved" if self else ""

    def before(self, prompt: Any, system: list[Message]) -> Any:
        """As text, in lm-eval's layout. In a chat, each example is a turn of the user and one of the assistant."""
        solved = [(example.prompt, example.answer) for example in self._examples]
        if all(isinstance(asked, str) for asked in [prompt, *(asked for asked, _ in solved)]):
            return "".join(f"{asked} {answer}\n\n" for asked, answer in solved) + prompt
        turns = [turn for asked, answer in solved for turn in (*_turns(asked, "user"), *_turns(answer, ASSISTANT))]
        own = _turns(prompt, "user")
        start = int(own[0]["role"] == "system")
        return [*system, *own[:start], *(turn for turn in turns if turn["role"] != "system"), *own[start:]]

    def skips(self, question: Any, notices: Notices, block: Block, position: int) -> bool:
        """Whether the row is left out for being an example. One that another file gives away is only counted."""
        if all(question != example.question for example in self._examples):
            return False
        skipped = Notice(SKIPPED, "skipped", "that --shots gives as examples")
        notice = skipped if self._are_rows else Notice("given away", "the examples give away the answer to")
        notices.add(notice, block, position)
        return self._are_rows


def _turns(said: Any, role: str) -> list[Message]:
    return [{"role": role, "content": said}] if isinstance(said, str) else list(said)


def _open_examples(setup: Setup) -> Table:
    """With `--split`, a data set's examples come from its split `train`."""
    if (name := setup.options.shots_from) is None:
        return setup.table
    if os.path.isfile(name):  # noqa: PTH113 (Path raises for a name that is too long)
        return open_table([name], replace(setup.dialect, split=None, subset=None))
    return open_table([name], replace(setup.dialect, split=setup.dialect.split and "train"))
