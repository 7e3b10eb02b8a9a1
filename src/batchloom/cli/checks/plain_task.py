"""What can be checked of a file of text when no model says what the task is."""

from __future__ import annotations

from typing import Any

from batchloom.cli.check import CheckOptions
from batchloom.cli.columns import (
    LABELS,
    TAGS,
    TEXTS,
    WORDS,
    as_list,
    choose_label,
    choose_texts,
    holds_words,
    text_problem,
    texts_of,
)
from batchloom.cli.data.table import Block, Table
from batchloom.cli.tasks.base import Notices, Row
from batchloom.core.errors import BatchError, count


class PlainTask:
    """The part of a `Task` that checking uses: texts or lists of words, each with a label or a tag for each word."""

    objective, limit, notes = None, None, ()

    def __init__(self, table: Table, options: CheckOptions, tokenizer: Any) -> None:
        self.tokenizer, self.notices = tokenizer, Notices()
        has_words = any(map(table.has, WORDS)) and not any(map(table.has, TEXTS))
        self.label = choose_label(table, options.label, usual=TAGS if has_words else LABELS)
        self.texts = choose_texts(table, options.text or [], self.label, WORDS if has_words else TEXTS)
        self._is_split = holds_words(self.texts[0])

    def describe(self) -> str:
        labels = f", labels from {self.label!r}" if self.label else ""
        lacking = "" if self.tokenizer else "; add --tokenizer or --model to check their lengths"
        return f"text from {' and '.join(map(repr, self.texts))}{labels}{lacking}"

    def encode(self, block: Block) -> list[Row]:
        columns = [self._joined(block)] if self._is_split else [texts_of(block, name) for name in self.texts]
        for position, label in enumerate(block.column(self.label) if self.label and not self._is_split else ()):
            if label is None or not str(label).strip():
                raise BatchError(f"{block.where(position)}: no label in {self.label!r}. Fill it in, or remove the row.")
        for name, texts in zip(self.texts, columns, strict=False):
            for position in (position for position, text in enumerate(texts) if not text.strip()):
                self.notices.add("empty", f"{name!r} is empty in ROWS", block, position)
        if self.tokenizer is None:
            return [{}] * len(block)
        made = self.tokenizer(*columns, return_attention_mask=False, verbose=False)
        return [dict(zip(made, values, strict=True)) for values in zip(*made.values(), strict=True)]

    def _joined(self, block: Block) -> list[str]:
        sentences, name = list(map(_items, block.column(self.texts[0]))), self.texts[0]
        tags = list(map(_items, block.column(self.label))) if self.label else sentences
        for position, (words, own) in enumerate(zip(sentences, tags, strict=True)):
            if found := next(filter(None, map(text_problem, words)), None):
                raise BatchError(
                    f"{block.where(position)}: expected words in {name!r}, but found {found}. Fix the row."
                )
            if len(own) != len(words):
                problem = f"{count(len(own), 'tag')} in {self.label!r} for {count(len(words), 'word')}"
                raise BatchError(f"{block.where(position)}: {problem}. Give each word one tag.")
        return list(map(" ".join, sentences))

    def warn(self) -> None:
        pass


def _items(cell: Any) -> list[Any]:
    items = as_list(cell)
    return items if items is not None else cell.split() if isinstance(cell, str) else [cell]
