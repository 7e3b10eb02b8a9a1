"""Files of text. With a model, their rows are made by the very task that `evaluate` would run."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from batchloom.batching.collator import Collator
from batchloom.batching.field import Field
from batchloom.batching.names import DECODER, LABELS, PER_TOKEN
from batchloom.checking.check import Checker
from batchloom.checking.limits import Limits
from batchloom.cli.check import CheckOptions
from batchloom.cli.checks.plain_task import PlainTask
from batchloom.cli.checks.weightless import Weightless
from batchloom.cli.data.table import Block, Table
from batchloom.cli.models import Checkpoint
from batchloom.cli.options import Options
from batchloom.cli.tasks.base import Notices, Row, Setup
from batchloom.cli.tasks.choice import choose_task
from batchloom.cli.terminal import note
from batchloom.core.bisection import separate_failures
from batchloom.core.errors import BatchError
from batchloom.core.layout import Ints

# A tokenizer's encodings take a hundred times the room of their text.
_ROWS_AT_A_TIME = 1024
_MODELS_OWN = {*PER_TOKEN, *DECODER, LABELS, "word_ids", "completion_mask", "second_text"}


class _Noticed(Notices):
    """Keeps each notice's row, where `evaluate` only counts them."""

    def __init__(self) -> None:
        super().__init__()
        self.positions: dict[str, list[int]] = {}

    def add(self, kind: str, message: str, block: Block, position: int) -> None:
        self.positions.setdefault(message.replace("ROWS", "this row") + ".", []).append(position)


class TextRows:
    def __init__(self, table: Table, options: CheckOptions) -> None:
        self._task: Any
        if options.model is None:
            tokenizer = options.tokenizer and Checkpoint(options.tokenizer, options.trust_remote_code).tokenizer
            self._task, model = PlainTask(table, options, tokenizer), None
            note(self._task.describe())
        else:
            self._task = _models_task(table, options, options.model)
            model = self._task.load()
        task = self._task
        context, task.limit = options.context or task.limit, None  # Long rows are to be found, not cut.
        self.texts: list[str] = task.texts
        self._names = {
            column: f"{column} (in the file)" if column in _MODELS_OWN else column for column in table.columns
        }
        self.collator = Collator(
            task.tokenizer,
            fields=dict.fromkeys(self._names.values(), Field(meta=True)),
            objective=task.objective,
            max_length=options.max_length,
            overflow="truncate",
        )
        slides = task.objective is not None and options.context is None
        self.limits = replace(Limits.of(model, self.collator, context), sliding_window=slides)
        self._all_encoded = True

    def feed(self, checker: Checker, block: Block) -> None:
        for start in range(0, len(block), _ROWS_AT_A_TIME):
            self._feed(checker, _part(block, np.arange(start, min(start + _ROWS_AT_A_TIME, len(block)))))

    def _feed(self, checker: Checker, block: Block) -> None:
        every, first_row, task = np.arange(len(block)), checker.num_rows, self._task
        passed, result, failures = separate_failures(lambda places: self._encode(_part(block, places)), every)
        self._all_encoded &= not failures
        for places, error in failures:
            for place in places.tolist():
                if not isinstance(error, BatchError) or not error.problem.startswith(f"{block.where(place)}: "):
                    raise error  # It is about the flags or the whole file.
                problem = error.problem.removeprefix(f"{block.where(place)}: ")
                column = next((name for name in (task.label, *self.texts) if name and repr(name) in problem), None)
                kind = "label" if column is not None and column == task.label else "unreadable"
                checker.findings.add(kind, column, np.array([first_row + place]), problem)
        encoded, noticed = result or ([], {})
        for problem, positions in noticed.items():
            column = next((name for name in (*self.texts, task.label) if name and repr(name) in problem), None)
            checker.findings.add("notice", column, first_row + passed[positions], problem, is_fault=False)
        made = {place: row for place, row in zip(passed.tolist(), encoded, strict=True) if row is not None}
        rows = [{self._names[name]: _value(cell) for name, cell in row.items()} for row in block.rows()]
        for place, row in made.items():
            rows[place] |= {name: value for name, value in row.items() if name not in task.notes}
        checker.see(rows, np.setdiff1d(every, list(made)))

    def _encode(self, block: Block) -> tuple[Sequence[Row | None], dict[str, list[int]]]:
        self._task.notices = noticed = _Noticed()
        return self._task.encode(block), noticed.positions

    def conclude(self) -> None:
        if self._all_encoded:  # Or else rows were encoded more than once, and the task's counts are too high.
            self._task.warn()


def _models_task(table: Table, given: CheckOptions, model: str) -> Any:
    checkpoint = Weightless(model, given.trust_remote_code, given.tokenizer)
    options = Options(given.task, given.text, given.label, given.label_map, prompt=given.prompt)
    name = choose_task(checkpoint, options)
    make = importlib.import_module(f"batchloom.cli.tasks.{name}").make
    task = None
    if given.label is None and name != "embed":
        with suppress(BatchError):  # A file without labels is checked as `predict` would read it.
            task = make(Setup(checkpoint, table, options, True))
    task = task or make(Setup(checkpoint, table, options, given.label is not None))
    note(f"task {name}: {task.describe()}")
    task.warn_of_unused_texts()
    return task


def _part(block: Block, places: Ints) -> Block:
    chosen = places.tolist()
    return replace(
        block,
        places=[block.places[place] for place in chosen],
        records=[block.records[place] for place in chosen] if block.arrow is None else (),
        arrow=None if block.arrow is None else block.arrow.take(places),
    )


def _value(cell: Any) -> Any:
    return None if isinstance(cell, str) and not cell.strip() else cell
