"""The text that a model is given to continue: a column, a template over columns, or a conversation."""

from __future__ import annotations

import json
import re
from typing import Any

import typer

from batchloom.cli.columns import TEXTS, as_list, choose_texts, text_problem, texts_of
from batchloom.cli.data.nested import how_to_fix
from batchloom.cli.data.table import Block, Table
from batchloom.cli.exits import ModelError
from batchloom.cli.options import Options
from batchloom.core.errors import BatchError

_USUAL = (*TEXTS, "prompt", "question", "instruction", "input", "source", "article", "messages")
# Not `str.format`, which would follow dots and brackets in a column's name into Python objects.
_PART = re.compile(r"\{\{|\}\}|\\n|\{([^{}]*)\}")
_LITERAL = {"{{": "{", "}}": "}", "\\n": "\n"}


class Prompts:
    def __init__(self, table: Table, options: Options, label: str | None, tokenizer: Any) -> None:
        self._template, self._system, self._tokenizer = options.prompt, options.system, tokenizer
        has_template = bool(getattr(tokenizer, "chat_template", None))
        self.is_chat = has_template if options.chat is None else options.chat
        if options.system is not None and options.chat is False:
            raise typer.BadParameter("it needs the chat template. Leave out --no-chat.", param_hint="--system")
        if (self.is_chat or options.system is not None) and not has_template:
            raise ModelError("the model has no chat template. Leave out --chat and --system, and use --prompt.")
        names = [match[1] for match in _PART.finditer(options.prompt or "") if match[1] is not None]
        if options.prompt is not None and not names:
            raise typer.BadParameter(
                f"it names no column, so every row would be the same. Write one as in '{{{table.columns[0]}}}'.",
                param_hint="--prompt",
            )
        self._named: dict[str, str] = {}
        for name in names:
            is_the_text = not name or (name == "text" and bool(options.text or not table.has(name)))
            self._named[name] = self._text(table, options, label) if is_the_text else table.named(name, "--prompt")
        self.columns = list(dict.fromkeys(self._named.values())) or [self._text(table, options, label)]

    @staticmethod
    def _text(table: Table, options: Options, label: str | None) -> str:
        return choose_texts(table, options.text or [], label, _USUAL, pairs=False)[0]

    def of(self, block: Block) -> list[str]:
        if self._template is not None:
            columns = {name: block.column(name) for name in self.columns}
            cells: list[Any] = [self._filled(columns, block, position) for position in range(len(block))]
        elif self.is_chat:
            cells = block.column(self.columns[0])
        else:
            return texts_of(block, self.columns[0])
        return [self._chat(cell, block.where(place)) for place, cell in enumerate(cells)] if self.is_chat else cells

    def _filled(self, columns: dict[str, list[Any]], block: Block, position: int) -> str:
        def fill(match: re.Match[str]) -> str:
            if match[1] is None:
                return _LITERAL[match[0]]
            cell = columns[self._named[match[1]]][position]
            text = json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, (list, dict)) else str(cell)
            if found := text_problem(None if cell is None else text):
                raise BatchError(
                    f"{block.where(position)}: --prompt needs {match[1]!r}, but found {found}. Fix the row."
                )
            return text

        return _PART.sub(fill, self._template or "")

    def _chat(self, cell: Any, where: str) -> str:
        is_conversation = isinstance(cell, list) or (self._template is None and self.columns[0].lower() == "messages")
        messages = (as_list(cell) or [None]) if is_conversation else [{"role": "user", "content": cell}]
        for message in messages:
            if not isinstance(message, dict) or any(text_problem(message.get(key)) for key in ("role", "content")):
                fix = how_to_fix(self.columns[0], None if is_conversation else cell, "--text")
                raise BatchError(
                    f"{where}: expected text, or messages with a role and a content, in {self.columns[0]!r}, "
                    f"but found {repr(cell)[:60]}. {fix}"
                )
        if messages[-1]["role"] == "assistant":
            raise BatchError(f"{where}: the messages end with the assistant's. Move it to a column of its own.")
        system = [] if self._system is None else [{"role": "system", "content": self._system}]
        try:
            return str(
                self._tokenizer.apply_chat_template(system + messages, tokenize=False, add_generation_prompt=True)
            )
        except Exception as error:  # A template raises what it likes.
            raise BatchError(f"{where}: the model's chat template refuses the row: {error}") from None
