"""The columns of a file of multiple-choice questions or of preference pairs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from batchloom.cli.columns import TEXTS, as_chat, as_list, choose_label, holds_chats
from batchloom.cli.data.names import how_to_fix, plain
from batchloom.cli.data.table import Block, Table
from batchloom.cli.exits import RowError
from batchloom.cli.options import Options
from batchloom.cli.tasks.labels import Renamings, no_label, spelled
from batchloom.cli.tasks.prompts import Prompts
from batchloom.cli.terminal import note, warning
from batchloom.cli.wording import naming_rows
from batchloom.core.errors import BatchError
from batchloom.text.examples import LABEL, PAIR
from batchloom.text.labels import AS_INDEX, by_name, choice_index, readings

_LISTS = ("choices", "options", "endings", "candidates", "answer_choices", "alternatives")
# A column for each choice, as in A to D, option1 and option2, or choice_a to choice_d.
_ONE_CHOICE = re.compile(r"((?:choice|option|opt?|ending|sol|answer)?)([a-j\d])")
_PROMPTS = ("prompt", "question", "query", "ctx", "goal", "question_stem")
_OTHER_PROMPTS = (*TEXTS, "context", "premise", "input", "instruction", "messages")
_LABELS = ("label", "labels", "gold", "gold_label", "answer_idx", "answer_index", "answerKey", "correct")
_OTHER_LABELS = ("answer", "correct_answer", "target")


def usual_choices(table: Table) -> list[str]:
    """The column that has each row's choices, or a column for each choice. None if the file has no choices."""
    columns = {plain(column): column for column in table.columns}
    for column in filter(None, (columns.get(plain(name)) for name in _LISTS)):
        if any(_listed(cell) or isinstance(cell, dict) for cell in table.sample(column)):
            return [column]
    if all(
        name in columns and any(isinstance(cell, (str, list)) for cell in table.sample(columns[name])) for name in PAIR
    ):
        return [columns[name] for name in PAIR]
    for stem in dict.fromkeys(match[1] for name in columns if (match := _ONE_CHOICE.fullmatch(name))):
        for marks in ("abcdefghij", "0123456789", "123456789")[: 3 if stem else 1]:
            size = next((at for at, mark in enumerate(marks) if stem + mark not in columns), len(marks))
            # Two columns `a` and `b`, or `answer1` and `answer2`, are as often something else.
            if size >= (3 if stem in ("", "answer") else 2):
                return [columns[stem + mark] for mark in marks[:size]]
    return []


def is_quiz(table: Table) -> bool:
    """Whether a file with choices is more than texts that happen to have such a column beside them."""
    return not any(map(table.has, TEXTS)) or any(map(table.has, (*_PROMPTS, *_LABELS, *_OTHER_LABELS, *PAIR)))


def _listed(cell: Any) -> list[Any] | None:
    return as_list(cell.get("text") if isinstance(cell, dict) else cell)


def _as_choice(value: Any) -> Any:
    return str(value) if isinstance(value, (int, float)) else value


class Questions:
    """Gives rows as `encode` takes them, with the label as an index.

    Attributes:
        choices: One column with a list in each row, or a column for each choice.
        label: `None` for pairs, whose first choice is the right one, and for a file without labels.
        fields: The column that each field of a row comes from.
    """

    def __init__(self, table: Table, options: Options, needs_labels: bool, is_chat: bool = False) -> None:
        self.table, self.renamings = table, Renamings(options.label_map)
        self.choices = self._choose(options.choices or [])
        self._is_pair = list(map(plain, self.choices)) == list(PAIR) and options.label is None
        labels = _LABELS if any(map(table.has, _LABELS)) else _OTHER_LABELS
        self.label = None if self._is_pair else choose_label(table, options.label, needs_labels, labels)
        self.has_labels = needs_labels
        usual = next(([name] for name in _PROMPTS if table.has(name)), list(_OTHER_PROMPTS))
        # A pair may be two whole chats.
        lacks_prompt = self._is_pair and not (options.text or options.prompt or any(map(table.has, usual)))
        self.prompts = None if lacks_prompt else Prompts(table, options, self.label, usual)
        self.texts = [] if self.prompts is None else self.prompts.columns
        has_chats = options.prompt is None and any(holds_chats(table, name) for name in self.texts)
        self.is_chat = is_chat or has_chats
        self.fields = {"choices": self.choices[0], LABEL: self.label, "prompt": next(iter(self.texts), None)}
        self._numbers: set[int] = set()

    def _choose(self, given: Sequence[str]) -> list[str]:
        table = self.table
        names = [part for name in given for part in ([name] if table.has(name) else name.split(","))]
        if found := [table.named(name.strip(), "--choices") for name in names] or usual_choices(table):
            return found
        raise BatchError(
            f"{table.name}: no column has a usual name for the choices. The columns are {table.listing()}. "
            "Name it with --choices, or give that once for each choice's column."
        )

    def describe(self) -> str:
        prompts = f"prompts from {' and '.join(map(repr, self.texts))}, " if self.texts else ""
        labels = f", labels from {self.label!r}" if self.label and self.has_labels else ""
        return f"{prompts}choices from {', '.join(map(repr, self.choices))}{labels}"

    def rows(self, block: Block) -> list[dict[str, Any]]:
        prompts: Sequence[Any] = [None] * len(block)
        if self.prompts is not None:
            prompts = self.prompts.chats(block) if self.is_chat else self.prompts.texts(block)
        tools = block.column(self.table.tools) if self.table.tools else [None] * len(block)
        rows = []
        for position, (choices, label) in enumerate(self._labelled(block)):
            rows.append({"prompt": prompts[position], "choices": choices, "tools": tools[position]})
            if self.has_labels:
                rows[-1][LABEL] = self._index(label, choices, block, position)
        return rows

    def _labelled(self, block: Block) -> Iterator[tuple[list[Any], Any]]:
        """Each row's choices and its label. One that is the file's own name for a choice is an index by now."""
        labels = block.column(self.label) if self.label else [0] * len(block)
        for position, (cells, label) in enumerate(zip(self._cells(block), labels, strict=True)):
            choices, names = self._read(cells, block.where(position))
            label = self.renamings.of(spelled(label)) if spelled(label) in self.renamings else label
            yield choices, by_name(label, names)

    def _cells(self, block: Block) -> Iterator[tuple[Any, ...]]:
        """`choices.text` is read with the object that holds it, which may name the choices."""
        first = self.choices[0].removesuffix(".text")
        is_inside = len(self.choices) == 1 and self.choices[0] not in self.table.columns
        is_inside = is_inside and (first in self.table.columns or self.table.reaches(first))
        return zip(*map(block.column, [first] if is_inside else self.choices), strict=True)

    def _read(self, cells: tuple[Any, ...], where: str) -> tuple[list[Any], list[str]]:
        if len(cells) > 1:  # A row with fewer choices leaves the last columns empty.
            size = max((at + 1 for at, cell in enumerate(cells) if spelled(cell)), default=1)
            size = len(cells) if self._is_pair else size
            return [as_chat(_as_choice(cell)) for cell in cells[:size]], self.choices[:size]
        (cell,), name = cells, self.choices[0]
        items, names = _listed(cell), []
        if isinstance(cell, dict) and items:
            names = as_list(cell.get(LABEL)) or []
        elif isinstance(cell, dict) and all(len(key) == 1 for key in cell):
            given = {key: text for key, text in cell.items() if text is not None}
            items, names = list(given.values()), list(given)
        elif items and all(isinstance(item, dict) and "text" in item for item in items):
            items, names = [item["text"] for item in items], [item.get(LABEL) for item in items]
        if not items:
            problem = f"expected a list of choices in {name!r}, but found {repr(cell)[:60]}."
            raise RowError(where, f"{problem} {how_to_fix(name, cell, '--choices')}", name)
        return list(map(_as_choice, items)), names if len(names) == len(items) else []

    def _index(self, label: Any, choices: list[Any], block: Block, position: int) -> int:
        if not spelled(label):
            raise RowError(block.where(position), no_label(self.label or ""), self.label)
        found = readings(label, choices)
        is_ambiguous = len({index for index, _ in found}) > 1
        if is_ambiguous and len(settled := {index for index, how in found if how in self._ways_that_fit_all}) == 1:
            return settled.pop()
        with naming_rows(block, self.fields, position):
            index = choice_index(label, choices)
        if {how for _, how in found} == {AS_INDEX} and spelled(label) == str(index):
            self._numbers.add(index)
        return index

    @cached_property
    def _ways_that_fit_all(self) -> set[str]:
        """Where every label is a letter, `A` is one too, even if a choice's text happens to be `A`."""
        ways: set[str] | None = None
        for block in self.table.blocks():
            for start in range(len(block)):
                try:
                    ((choices, label),) = self._labelled(block.cut(start, start + 1))
                except RowError:  # The error is reported when the row is encoded.
                    continue
                if own := {how for _, how in readings(label, choices)}:
                    ways = own if ways is None else ways & own
        if ways and len(ways) == 1:
            note(f"some labels in {self.label!r} can be read in two ways. They are read {min(ways)}, as the others are")
        return ways or set()

    def warn(self) -> None:
        if len(self._numbers) > 1 and 0 not in self._numbers:
            warning(
                f"the numbers in {self.label!r} are read as indices from 0, but none is 0. If they count from 1, "
                "pass --label-map 1=A,2=B and so on."
            )
