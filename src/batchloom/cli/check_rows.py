"""A table to the rows that `check` reads, with the collator and the limits that apply to them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from batchloom.batching.collator import Collator
from batchloom.batching.field import Field
from batchloom.batching.names import IDS, LABEL_ALIASES, LABELS
from batchloom.batching.objectives.causal import CausalLM
from batchloom.checking.check import Checker
from batchloom.checking.limits import Limits
from batchloom.cli.columns import (
    TEXTS,
    USUAL_LABELS,
    as_chat,
    as_list,
    choose_label,
    choose_texts,
    holds_words,
    text_problem,
    texts_of,
    usual_tags,
    usual_words,
)
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.table import Block, Table
from batchloom.cli.exits import RowError
from batchloom.cli.models import Checkpoint, Weightless
from batchloom.cli.options import SHOT_FLAGS, CheckOptions, Options
from batchloom.cli.tasks.base import INPUT_NAMES, Notice, Notices, Row, Setup, encode_rows, token_rows
from batchloom.cli.tasks.labels import no_label
from batchloom.cli.tasks.questions import Questions, is_quiz, usual_choices
from batchloom.cli.tasks.selection import choose_task, make_task
from batchloom.cli.tasks.transcripts import Transcripts, has_transcripts
from batchloom.cli.terminal import note
from batchloom.cli.wording import naming_rows
from batchloom.core.bisection import separate_failures
from batchloom.core.errors import BatchError, count
from batchloom.core.layout import Ints
from batchloom.text.encoder import Encoder, each
from batchloom.text.examples import read_example
from batchloom.text.messages import ASSISTANT

# A tokenizer's encodings take a hundred times the room of their text. And where each row has keys of its own, the work
# grows with the square of this.
_ROWS_AT_A_TIME = 1024


class TokenRows:
    """A file whose rows go to a collator as they are, such as one with `input_ids`."""

    def __init__(self, table: Table, options: CheckOptions) -> None:
        self._table, trust = table, options.trust_remote_code
        self.model = model = options.model and Weightless(options.model, trust, None).own_model()
        tokenizer = options.tokenizer and Checkpoint(options.tokenizer, trust).tokenizer
        is_causal = type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))
        is_causal |= model is None and bool({"completion_mask", "assistant_masks"} & {*table.columns})
        fields = dict.fromkeys(options.optional or (), Field(optional=True))
        # A tokenizer's word ids have None for its special tokens, and are never a model's input.
        fields |= dict.fromkeys([*(options.meta or ()), "word_ids"], Field(meta=True))
        self.collator = Collator(
            tokenizer,
            fields=fields,
            objective=CausalLM() if is_causal and IDS in table.columns else None,
            max_length=options.max_length,
            overflow="truncate",
            model=model,
        )
        self.limits = Limits.of(model, self.collator, options.context)
        self.texts: list[str] = []

    def feed(self, checker: Checker, block: Block) -> None:
        if block.arrow is not None:
            checker.see(block.arrow)
            return
        rows = list(block.records)
        if all(isinstance(row.get(IDS), str) for row in rows):
            rows = [{name: self._parsed(name, cell) for name, cell in row.items()} for row in rows]
        for start in range(0, len(rows), _ROWS_AT_A_TIME):
            checker.see(rows[start : start + _ROWS_AT_A_TIME])

    def conclude(self) -> None:
        pass

    def _parsed(self, name: str, cell: Any) -> Any:
        """In a CSV file, lists and numbers are text."""
        if not isinstance(cell, str):
            return cell
        if name in (LABELS, *LABEL_ALIASES) and (number := self._table.number(cell)) is not None:
            return int(number) if number.is_integer() else number
        items = as_list(cell)
        if items is None:
            return cell if cell.strip() else None
        return [int(item) if isinstance(item, str) and item.isdecimal() and len(item) < 19 else item for item in items]


class _TaskWithoutModel:
    """The part of a `Task` that checking uses: texts or lists of words, each with a label or a tag for each word."""

    objective, limit, notes, slides, has_choices = None, None, (), False, False

    def __init__(self, table: Table, options: CheckOptions, tokenizer: Any) -> None:
        self.tokenizer, self.notices = tokenizer, Notices()
        words = usual_words(table)
        has_words = table.group_keys or (words and not any(map(table.has, TEXTS)))
        self.label = choose_label(table, options.label, usual=usual_tags(table) if has_words else USUAL_LABELS)
        self.texts = choose_texts(table, options.text or [], self.label, words if words and has_words else TEXTS)
        self._is_split = holds_words(table, self.texts[0])

    def describe(self) -> str:
        labels = f", labels from {self.label!r}" if self.label else ""
        return f"text from {' and '.join(map(repr, self.texts))}{labels}"

    def encode(self, block: Block) -> list[Row]:
        columns = [self._joined(block)] if self._is_split else [texts_of(block, name) for name in self.texts]
        for position, label in enumerate(block.column(self.label) if self.label and not self._is_split else ()):
            if label is None or not str(label).strip():
                raise RowError(block.where(position), no_label(self.label or ""), self.label)
        for name, texts in zip(self.texts, columns, strict=False):
            for position in (position for position, text in enumerate(texts) if not text.strip()):
                self.notices.add(Notice.empty("empty", name), block, position)
        if self.tokenizer is None:
            return [{}] * len(block)
        return token_rows(self.tokenizer, *columns)

    def _joined(self, block: Block) -> list[str]:
        sentences, name = list(map(_items, block.column(self.texts[0]))), self.texts[0]
        tags = list(map(_items, block.column(self.label))) if self.label else sentences
        for position, (words, own) in enumerate(zip(sentences, tags, strict=True)):
            if found := next(filter(None, map(text_problem, words)), None):
                raise RowError(
                    block.where(position), f"expected words in {name!r}, but found {found}. Fix the row.", name
                )
            if len(own) != len(words):
                problem = f"{count(len(own), 'tag')} in {self.label!r} for {count(len(words), 'word')}"
                raise RowError(block.where(position), f"{problem}. Give each word one tag.", self.label)
        return list(map(" ".join, sentences))

    def warn(self) -> None:
        pass


def _has_choices(table: Table, options: CheckOptions) -> bool:
    return bool(options.choices or (usual_choices(table) and is_quiz(table) and not options.text))


def has_examples(table: Table, options: CheckOptions) -> bool:
    """Whether the file has choices, completions or chats. Chats that the assistant has no part in are prompts."""
    if _has_choices(table, options):
        return True
    if not has_transcripts(table, options.text):
        return False
    chats = [as_chat(cell) for name in options.text or table.columns for cell in table.sample(name)]
    roles = {
        item.get("role") == ASSISTANT
        for chat in chats
        if isinstance(chat, list)
        for item in chat
        if isinstance(item, dict)
    }
    return bool(options.tokenizer) or table.has("completion") or roles != {False}


class _ExamplesWithoutModel:
    """The same for choices, completions and chats. Without a tokenizer, only their form is checked."""

    objective, limit, notes, slides, has_choices = None, None, (), False, False

    def __init__(self, table: Table, given: CheckOptions, tokenizer: Any) -> None:
        self.tokenizer, self.notices = tokenizer, Notices()
        self._reader: Questions | Transcripts
        if _has_choices(table, given):
            options = Options(text=given.text, label=given.label, choices=given.choices)
            self._reader = questions = Questions(table, options, needs_labels=False)
            questions.has_labels = questions.label is not None
            self.texts, self.label = questions.texts, questions.label
        else:
            self._reader = Transcripts(table, given.text or [], None)
            self.texts, self.label = self._reader.columns, None
        self.describe = self._reader.describe

    def encode(self, block: Block) -> list[Row]:
        rows, columns = self._reader.rows(block), self._reader.fields
        if self.tokenizer is not None:
            made = encode_rows(Encoder(self.tokenizer), block, rows, columns, self.notices)
            return [{IDS: row[IDS]} for row in made]
        with naming_rows(block, columns):
            each(lambda row: read_example(row, block.arrow is not None), rows)
        return [{}] * len(block)

    def warn(self) -> None:
        if isinstance(self._reader, Questions):
            self._reader.warn()


def _items(cell: Any) -> list[Any]:
    items = as_list(cell)
    return items if items is not None else cell.split() if isinstance(cell, str) else [cell]


class _NoticesByRow(Notices):
    """Keeps each notice's row, where `evaluate` only counts them."""

    def __init__(self) -> None:
        super().__init__()
        self.positions: dict[Notice, list[int]] = {}

    def add(self, notice: Notice, block: Block, position: int) -> None:
        self.positions.setdefault(notice, []).append(position)


class TextRows:
    """A file of text. With a model, its rows are made by the very task that `evaluate` would run."""

    model = None  # The task's own step gives the model what it takes.

    def __init__(self, table: Table, dialect: Dialect, options: CheckOptions) -> None:
        self._task: Any
        if options.model is None:
            tokenizer = options.tokenizer and Checkpoint(options.tokenizer, options.trust_remote_code).tokenizer
            kind = _ExamplesWithoutModel if has_examples(table, options) else _TaskWithoutModel
            self._task, model = kind(table, options, tokenizer), None
            note(self._task.describe() + ("" if tokenizer else "; add --tokenizer or --model to check their lengths"))
        else:
            self._task = _models_task(table, dialect, options, options.model)
            model = self._task.load()
        task = self._task
        context, task.limit = options.context or task.limit, None  # Long rows are to be found, not cut.
        self.texts: list[str] = task.texts
        self._names = {
            column: f"{column} (in the file)" if column in INPUT_NAMES else column for column in table.columns
        }
        self.collator = Collator(
            task.tokenizer,
            fields=dict.fromkeys(self._names.values(), Field(meta=True)),
            objective=task.objective if task.slides else None,  # A task has checked its choices itself.
            max_length=options.max_length,
            overflow="truncate",
        )
        slides = task.slides and options.context is None
        self.limits = replace(Limits.of(model, self.collator, context), sliding_window=slides)
        if task.has_choices:
            self.limits = replace(self.limits, labels=None, labels_per_token=False, labels_are_choices=True)
        self._all_encoded = True

    def feed(self, checker: Checker, block: Block) -> None:
        for start in range(0, len(block), _ROWS_AT_A_TIME):
            self._feed(checker, block.cut(start, min(start + _ROWS_AT_A_TIME, len(block))))

    def _feed(self, checker: Checker, block: Block) -> None:
        every, first_row, task = np.arange(len(block)), checker.num_rows, self._task
        passed, result, failures = separate_failures(lambda places: self._encode(_part(block, places)), every)
        self._all_encoded &= not failures
        for places, error in failures:
            if not isinstance(error, RowError):
                raise error  # No row is at fault: the flags or the whole file are.
            kind = "label" if error.column is not None and error.column == task.label else "unreadable"
            checker.findings.add(kind, error.column, first_row + places, error.detail)
        encoded, noticed = result or ([], {})
        for notice, positions in noticed.items():
            problem = f"{notice.about('this row')}."
            checker.findings.add("notice", notice.column, first_row + passed[positions], problem, is_fault=False)
        made = {place: row for place, row in zip(passed.tolist(), encoded, strict=True) if row is not None}
        rows = [{self._names[name]: _value(cell) for name, cell in row.items()} for row in block.rows()]
        for place, row in made.items():
            rows[place] |= {name: value for name, value in row.items() if name not in task.notes}
        checker.see(rows, np.setdiff1d(every, list(made)))

    def _encode(self, block: Block) -> tuple[Sequence[Row | None], dict[Notice, list[int]]]:
        self._task.notices = noticed = _NoticesByRow()
        return self._task.encode(block), noticed.positions

    def conclude(self) -> None:
        if self._all_encoded:  # After a failure rows were encoded more than once, so the task's counts are too high.
            self._task.warn()


def _models_task(table: Table, dialect: Dialect, given: CheckOptions, model: str) -> Any:
    checkpoint = Weightless(model, given.trust_remote_code, given.tokenizer)
    flags = ("task", "text", "label", "label_map", "prompt", "choices", *SHOT_FLAGS)
    setup = Setup(checkpoint, table, Options(**{flag: getattr(given, flag) for flag in flags}), True, dialect)
    name = choose_task(setup)
    task = None
    if given.label is None and name != "embed":
        with suppress(BatchError):  # A file without labels is checked as `predict` would read it.
            task = make_task(name, setup)
    task = task or make_task(name, replace(setup, scores=given.label is not None))
    task.announce(name)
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
