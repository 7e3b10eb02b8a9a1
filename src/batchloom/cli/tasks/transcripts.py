"""The columns of a file that a causal model scores: text, chats, or prompts with their completions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from batchloom.batching.names import IDS
from batchloom.cli.columns import TEXTS, as_chat, choose_texts, holds_chats, texts_of
from batchloom.cli.data.names import plain
from batchloom.cli.data.table import Block, Table
from batchloom.cli.terminal import warning

_COMPLETION = ("prompt", "completion")


def has_transcripts(table: Table, given: Sequence[str] | None) -> bool:
    """Whether the columns that would be scored are more than plain text."""
    if given:
        columns = [table.named(name, "--text") for name in given]
        return list(map(plain, columns)) == list(_COMPLETION) or any(holds_chats(table, name) for name in columns)
    texts, others = [table.named(name, "--text") for name in TEXTS if table.has(name)], _usual_columns(table)
    return bool(others) and all(_are_apart(table, name, others) for name in texts)


def _are_apart(table: Table, text: str, others: dict[str, str]) -> bool:
    """Whether rows of several kinds share the file, so that each has either the text or the other columns."""
    rows = zip(*map(table.sample, [text, *others.values()]), strict=False)
    return not any(cell and any(cells) for cell, *cells in rows)


def _usual_columns(table: Table) -> dict[str, str]:
    names = [*(_COMPLETION if all(map(table.has, _COMPLETION)) else ()), *["messages"] * table.has("messages")]
    return {name: table.named(name, "--text") for name in names}


class Transcripts:
    """Gives rows as `encode` takes them. `fields` has the column that each of their fields comes from."""

    def __init__(self, table: Table, given: Sequence[str], label: str | None) -> None:
        others = {} if given else _usual_columns(table)
        if given[1:]:
            self.fields = dict(zip(_COMPLETION, choose_texts(table, given, None), strict=True))
        elif others and not any(map(table.has, TEXTS)):
            self.fields = others
        else:
            (name,) = choose_texts(table, given, label, pairs=False)
            self.fields = {"messages" if holds_chats(table, name) else "text": name}
            if others and _are_apart(table, name, others):
                self.fields = others | self.fields
            elif left := list(others.values())[:2] or [IDS] * (IDS in table.columns and not given):
                flags = " ".join(f"--text {column}" for column in left)
                warning(f"all of the text in {name!r} is scored. The file also has {left}: for that, pass {flags}.")
        self.columns = list(self.fields.values())
        if not self.is_plain and table.tools:
            self.fields["tools"] = table.tools

    @property
    def is_plain(self) -> bool:
        return list(self.fields) == ["text"]

    def describe(self) -> str:
        kinds = {
            "text": "text from {text!r}",
            "messages": "the assistant's turns in {messages!r}",
            "completion": "{completion!r} after {prompt!r}",
        }
        return ", or ".join(words.format(**self.fields) for name, words in kinds.items() if name in self.fields)

    def rows(self, block: Block) -> list[dict[str, Any]]:
        if self.is_plain:
            return [{"text": text} for text in texts_of(block, self.fields["text"])]
        columns = {name: block.column(column) for name, column in self.fields.items()}
        rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
        for row in rows:
            for name in row.keys() - {"text", "tools"}:
                # A CSV file has empty text where another has nothing.
                is_absent = row[name] == "" and name != "prompt" and len(self.columns) > len(_COMPLETION)
                row[name] = None if is_absent else as_chat(row[name])
        return rows
