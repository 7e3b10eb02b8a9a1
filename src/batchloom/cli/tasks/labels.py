"""A file's labels to the model's classes."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import typer

from batchloom.cli.data.names import how_to_fix
from batchloom.cli.data.table import Block, Table
from batchloom.cli.exits import RowError
from batchloom.cli.terminal import note, warning

_SHOWN = 12


class Renamings:
    """`--label-map`, in any letter case. It remembers which entries were of use."""

    def __init__(self, pairs: list[str] | None) -> None:
        self._new: dict[str, str] = {}
        self._unused: dict[str, str] = {}
        for pair in pairs or ():
            for part in pair.split(",") if all("=" in part for part in pair.split(",")) else [pair]:
                old, _, new = (side.strip() for side in part.rpartition("="))
                if not old or not new:
                    raise typer.BadParameter(f"expected OLD=NEW, but got {part!r}.", param_hint="--label-map")
                self._new[old.casefold()], self._unused[old.casefold()] = new, old

    def __contains__(self, old: str) -> bool:
        return old.casefold() in self._new

    def of(self, old: str) -> str:
        self._unused.pop(old.casefold(), None)
        return self._new.get(old.casefold(), old)

    def warn_of_unused(self) -> None:
        if self._unused:
            warning(
                f"--label-map changed nothing for {', '.join(map(repr, self._unused.values()))}. OLD must be "
                "a label that is scored, or a class that the model only numbers, such as LABEL_0."
            )


def class_names(config: Any, renamings: Renamings) -> list[str]:
    """By id. `--label-map` can name those that the model has only numbered. Namesakes get their id beside them."""
    names = [str(config.id2label.get(id_, f"LABEL_{id_}")) for id_ in range(config.num_labels)]
    if are_unnamed(names):
        names = list(map(renamings.of, names))
    seen = Counter(names)
    return [name if seen[name] == 1 else f"{name} ({id_})" for id_, name in enumerate(names)]


def are_unnamed(names: list[str]) -> bool:
    return all(name == f"LABEL_{id_}" for id_, name in enumerate(names))


def listed(names: list[str]) -> str:
    return str(dict(enumerate(names[:_SHOWN]))) + (f" and {len(names) - _SHOWN:,} more" if names[_SHOWN:] else "")


def spelled(value: Any) -> str:
    return "" if value is None else str(value).strip()


def whole_number(text: str) -> int | None:
    """`1`, `1.0`, `1,0` and `1.0e+00`, but not `1,000`."""
    match = re.fullmatch(r"\+?(\d{1,9})(?:\.0{1,2}|,0{1,2}|(?:\.0+)?[eE][+-]?0+)?", text)
    return int(match[1]) if match else None


def no_label(column: str) -> str:
    return f"no label in {column!r}. Fill it in, or remove the row."


class Classes:
    """Reads one column's labels as class ids, or as the model's own names in any letter case."""

    def __init__(self, names: list[str], table: Table, column: str, renamings: Renamings) -> None:
        self.names, self._column, self._renamed = names, column, renamings
        self._by_name = {name.strip().casefold(): id_ for id_, name in enumerate(names)}
        self._by_number = {id_: id_ for id_ in range(len(names))}
        self._data_names = self._usable(table.class_names(column))
        self._said = are_unnamed(names)
        numbered = {number: id_ for name, id_ in self._by_name.items() if (number := whole_number(name)) is not None}
        if numbered:
            # Where classes are named "1" to "5", the names win, unless the labels can only be ids.
            values = {spelled(value) for block in table.blocks() for value in block.column(column)}
            numbers = {whole_number(self._name(value)) for value in values} - {None}
            if numbers <= numbered.keys() or not numbers <= self._by_number.keys():
                self._by_number, self._said = numbered, True

    def _usable(self, data_names: list[str] | None) -> list[str] | None:
        """A data set's ids need not be the model's, so its own names for them count, if the model has any of them."""
        if data_names is None or any(name.casefold() in self._by_name or name in self._renamed for name in data_names):
            return data_names
        if not are_unnamed(self.names):
            warning(
                f"the data calls its classes {listed(data_names)}, and the model {listed(self.names)}. "
                "They are paired by id; --label-map pairs them by name."
            )
        return None

    def _name(self, text: str) -> str:
        number = whole_number(text)
        if self._data_names is not None and number is not None and number < len(self._data_names):
            text, number = self._data_names[number], None
        old = text if number is None else str(number)
        return self._renamed.of(old) if old in self._renamed else text

    def _id_of(self, value: Any) -> int | None:
        name = self._name(spelled(value)).casefold()
        number = whole_number(name)
        if number is None and name in self._by_name:
            return self._by_name[name]
        if number is None and len(self.names) == 2:
            number = {"false": 0, "true": 1}.get(name)
        if number in self._by_number and not self._said:
            self._said = True
            note(f"numbers in {self._column!r} are read as the model's class ids: {listed(self.names)}")
        return None if number is None else self._by_number.get(number)

    def require_id(self, value: Any, block: Block, position: int) -> int:
        if (id_ := self._id_of(value)) is None:
            raise RowError(block.where(position), self._refusal(value), self._column)
        return id_

    def _refusal(self, value: Any) -> str:
        text, name = spelled(value), self._name(spelled(value))
        if not text:
            return no_label(self._column)
        if isinstance(value, dict):
            return f"an object in {self._column!r}, not a label. {how_to_fix(self._column, value, '--label')}"
        renamed = "" if name == text else f", read as {name[:40]!r}"
        return (
            f"the label {text[:40]!r} in {self._column!r}{renamed}, but the model's classes are {listed(self.names)}. "
            "Use their ids or names, or rename labels with --label-map OLD=NEW."
            + (" To name the classes, write --label-map LABEL_0=NAME." if are_unnamed(self.names) else "")
        )
