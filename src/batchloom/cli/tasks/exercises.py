"""The columns of a file of prompts to answer, and of their reference answers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from batchloom.cli.columns import TEXTS, as_chat, choose_label, holds_chats, text_problem
from batchloom.cli.data.names import how_to_fix
from batchloom.cli.data.table import Block, Table
from batchloom.cli.exits import RowError
from batchloom.cli.options import Options
from batchloom.cli.tasks.prompts import Prompts
from batchloom.cli.tasks.shots import Solved
from batchloom.results.scoring.tasks import listed
from batchloom.text.messages import ASSISTANT, content_text

_PROMPTS = (*TEXTS, "prompt", "question", "instruction", "input", "source", "article", "messages")
_REFERENCES = (
    "answer",
    "answers",
    "reference",
    "references",
    "target",
    "summary",
    "highlights",
    "output",
    "response",
    "completion",
    "translation",
    "label",
)


class Exercises:
    """A chat that ends with the assistant's turn is asked without it. That is its reference, unless `--label` is given.

    Attributes:
        label: The column of references. `None` if the chats have them, or if none are needed.
        uses_turns: Whether the first rows take their references from their chats.
    """

    def __init__(self, table: Table, options: Options, needs_references: bool, is_chat: bool) -> None:
        self._is_chat, self._needs_references, self._is_named = is_chat, needs_references, options.label is not None
        may_use_turns = is_chat and options.prompt is None and not self._is_named
        candidates = [table.named(name, "--text") for name in options.text or ()] or table.columns
        answered = [name for name in candidates if may_use_turns and _has_answered_chats(table, name)]

        def label(required: bool) -> str | None:
            return choose_label(table, options.label, required, _REFERENCES, options.text or ())

        self.prompts = Prompts(table, options, label(needs_references and not answered), _PROMPTS)
        self.uses_turns = needs_references and self.prompts.columns[0] in answered
        self.label = label(needs_references and not self.uses_turns)

    def rows(self, block: Block) -> Iterator[tuple[Any, Any, str | None]]:
        """Each row's prompt, as text or messages; its reference or a list of them; and the column that has those."""
        prompts: list[Any] = self.prompts.chats(block) if self._is_chat else self.prompts.texts(block)
        cells = block.column(self.label) if self.label and self._needs_references else [None] * len(block)
        for position, (prompt, cell) in enumerate(zip(prompts, cells, strict=True)):
            column, where = self.label, block.where(position)
            if self._is_chat and prompt[-1]["role"] == ASSISTANT:
                *prompt, turn = prompt
                if not prompt or prompt[-1]["role"] == ASSISTANT:
                    raise RowError(where, "expected a message for the assistant's last turn to answer. Fix the row.")
                if not self._is_named:
                    column, cell = self.prompts.columns[0], None if turn.get("tool_calls") else content_text(turn)
            yield prompt, self._reference(cell, column, where) if self._needs_references else None, column

    def _reference(self, cell: Any, column: str | None, where: str) -> str | list[str]:
        if column is None or (cell is None and self.uses_turns and column != self.label):
            problem = "expected the messages to end with a text of the assistant's, as the reference answer."
            raise RowError(where, f"{problem} Add that, or name a column of answers with --label.")
        several = isinstance(cell, list)
        texts = [str(item) if isinstance(item, (int, float)) else item for item in (cell if several else [cell])]
        if found := next(filter(None, map(text_problem, texts or [None])), None):
            fix = how_to_fix(column, cell, "--label")
            raise RowError(where, f"expected an answer in {column!r}, but found {found}. {fix}", column)
        return texts if several else texts[0]

    def solved(self, block: Block) -> list[Solved]:
        return [Solved(prompt, listed(reference)[0], prompt) for prompt, reference, _ in self.rows(block)]


def _has_answered_chats(table: Table, column: str) -> bool:
    chats = map(as_chat, table.sample(column)) if holds_chats(table, column) else ()
    lasts = (chat[-1] for chat in chats if isinstance(chat, list) and chat)
    return any(isinstance(last, dict) and last.get("role") == ASSISTANT for last in lasts)
