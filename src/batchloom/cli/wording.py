"""The library's messages, in the terms of the command line: flags for its options, and lines for its rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from batchloom.cli.exits import OutputError, RowError
from batchloom.cli.options import CheckOptions, CompareOptions, Options, flag_of
from batchloom.core.errors import BatchError, Wording, dataset_row

if TYPE_CHECKING:  # `--help` imports this module.
    from batchloom.cli.data.table import Block


def _flags_of(options: type) -> dict[str, str]:
    return {field.name: flag_of(field.name) for field in dataclasses.fields(options)}


@dataclasses.dataclass(frozen=True)
class CommandWording(Wording):
    """An option that is not in `flags`, and a phrase that is not in `phrases`, keep their Python spelling."""

    flags: Mapping[str, str]
    phrases: Mapping[str, str]
    where: Callable[[int], str] | None = None

    def option(self, name: str, value: object) -> str:
        if name not in self.flags or value is False:
            return super().option(name, value)
        return self.flags[name] if value is None or value is True else f"{self.flags[name]} {value}"

    def row(self, row: int) -> str:
        return super().row(row) if self.where is None else self.where(row)

    def phrase(self, text: str) -> str:
        return self.phrases.get(text, text)


def run_wording(where: Callable[[int], str] | None = None) -> CommandWording:
    """For `evaluate`, `predict` and `export`."""
    flags = _flags_of(Options) | {name: flag_of(name) for name in ("out", "cluster", "column")}
    phrases = {
        "Results.open(folder, partial=True)": "export --partial",
        "Fix the label.": "Fix the row, or rename labels as in --label-map 1=A,2=B.",
        "Give its index as an int.": "Give the labels in one way, or rename them as in --label-map 0=A,1=B.",
        "the same call": "the same command",
        "cut the rows first with chunk()": "cut the rows with --max-length",
    }
    return CommandWording(flags, phrases, where)


def compare_wording() -> CommandWording:
    run, phrases = run_wording(), {"Pass it again, with metrics=": "Compare in Python, and pass it with metrics="}
    return CommandWording({**run.flags, **_flags_of(CompareOptions)}, {**run.phrases, **phrases})


def check_wording() -> CommandWording:
    phrases = {
        "Field(optional=True)": "--optional FIELD",
        "Field(meta=True)": "--meta FIELD",
        "max_length": "--max-length",
    }
    return CommandWording(_flags_of(CheckOptions), phrases)


@contextmanager
def in_command_terms(where: Callable[[int], str] | None = None) -> Iterator[None]:
    """Around a call of the library that runs or exports. `where` gives the file and line of a dataset row."""
    with run_wording(where).active():
        try:
            yield
        except BatchError as error:
            kind = OutputError if isinstance(error.__cause__, OSError) else BatchError
            if error.row is not None:  # Its field is one that the task made, which the user has never seen.
                raise kind(f"{dataset_row(error.row)}: {error.problem}") from None
            if kind is OutputError:
                raise kind(str(error)) from None
            raise


@contextmanager
def naming_rows(block: Block, columns: Mapping[str, str | None], position: int | None = None) -> Iterator[None]:
    """Around the encoding of a block's rows, or of the one at `position`. `columns` has each field's column."""
    with run_wording().active():
        try:
            yield
        except BatchError as error:
            if (place := error.position if position is None else position) is None:
                raise
            column = columns.get(error.field or "")
            problem = error.problem if column is None else f"in {column!r}, {error.problem}"
            raise RowError(block.where(place), problem, column) from None
