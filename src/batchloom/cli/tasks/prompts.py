"""A row's prompt: a column or a template over columns, as text or as a chat."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

import typer

from batchloom.cli.columns import as_list, choose_texts, text_problem, texts_of
from batchloom.cli.data.names import how_to_fix
from batchloom.cli.data.table import Block, Table
from batchloom.cli.exits import ModelError, RowError
from batchloom.cli.options import Options
from batchloom.core.errors import BatchError
from batchloom.text.messages import Message, read_messages

# Not `str.format`, which would follow dots and brackets in a column's name into Python objects.
_PART = re.compile(r"\{\{|\}\}|\\n|\{([^{}]*)\}")
_LITERAL = {"{{": "{", "}}": "}", "\\n": "\n"}


def names_in(template: str | None) -> list[str]:
    return [match[1] for match in _PART.finditer(template or "") if match[1] is not None]


def literal(template: str) -> str:
    """The text of a template that names no column."""
    return _PART.sub(lambda match: _LITERAL[match[0]], template)


def wants_chat(options: Options, tokenizer: Any, by_default: bool) -> bool:
    """`by_default` says whether a chat template is used unasked, if there is one."""
    if options.system is not None and options.chat is False:
        raise typer.BadParameter("it needs the chat template. Leave out --no-chat.", param_hint="--system")
    has_template, is_asked = bool(getattr(tokenizer, "chat_template", None)), options.chat or options.system is not None
    if is_asked and not has_template:
        raise ModelError("the model has no chat template. Leave out --chat and --system, and use --prompt.")
    return is_asked or (options.chat is None and by_default and has_template)


class Prompts:
    """`usual` has the names under which a prompt's column is looked for."""

    def __init__(self, table: Table, options: Options, label: str | None, usual: Sequence[str]) -> None:
        self._template, names = options.prompt, names_in(options.prompt)
        self.system = [] if options.system is None else [{"role": "system", "content": options.system}]
        if options.prompt is not None and not names:
            raise typer.BadParameter(
                f"it names no column, so every row would be the same. Write one as in '{{{table.columns[0]}}}'.",
                param_hint="--prompt",
            )

        def text() -> str:
            return choose_texts(table, options.text or [], label, usual, pairs=False)[0]

        self._named: dict[str, str] = {}
        for name in names:
            is_the_text = not name or (name == "text" and bool(options.text or not table.has(name)))
            self._named[name] = text() if is_the_text else table.named(name, "--prompt")
        self.columns = list(dict.fromkeys(self._named.values())) or [text()]

    def texts(self, block: Block) -> list[str]:
        if self._template is None:
            return texts_of(block, self.columns[0])
        columns = {name: block.column(name) for name in self.columns}
        return [self._filled(columns, block, position) for position in range(len(block))]

    def chats(self, block: Block) -> list[list[Message]]:
        """Without the system message. Text is the user's turn."""
        cells = block.column(self.columns[0]) if self._template is None else self.texts(block)
        return [self._messages(cell, block, position) for position, cell in enumerate(cells)]

    def _filled(self, columns: dict[str, list[Any]], block: Block, position: int) -> str:
        def fill(match: re.Match[str]) -> str:
            if match[1] is None:
                return _LITERAL[match[0]]
            cell = columns[self._named[match[1]]][position]
            text = json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, (list, dict)) else str(cell)
            if found := text_problem(None if cell is None else text):
                problem = f"--prompt needs {match[1]!r}, but found {found}. Fix the row."
                raise RowError(block.where(position), problem, self._named[match[1]])
            return text

        return _PART.sub(fill, self._template or "")

    def _messages(self, cell: Any, block: Block, position: int) -> list[Message]:
        name = self.columns[0]
        is_conversation = isinstance(cell, list) or (self._template is None and name.lower() == "messages")
        messages = as_list(cell) if is_conversation else {"role": "user", "content": cell}
        try:
            return read_messages(messages, name, from_arrow=block.arrow is not None)
        except BatchError:
            raise RowError(
                block.where(position),
                f"expected text, or messages with a role and a content, in {name!r}, but found {repr(cell)[:60]}. "
                + how_to_fix(name, None if is_conversation else cell, "--text"),
                name,
            ) from None
