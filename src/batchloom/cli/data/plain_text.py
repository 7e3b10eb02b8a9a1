"""Plain text: one row for each line that is not blank."""

from __future__ import annotations

from collections.abc import Iterator

from batchloom.cli.data.decoding import Text
from batchloom.cli.data.files import DataFile
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.part import Part, Record, Skipped, filled_lines, part_of_records
from batchloom.core.errors import BatchError


def read(file: DataFile, dialect: Dialect) -> Part:
    text, (column, *others) = Text(file, dialect.encoding), dialect.names or ["text"]
    if others:
        raise BatchError(f"{file.name} is read as text, which has one column. Correct --column-names or --format.")

    def rows(skipped: Skipped) -> Iterator[Record]:
        return ((number, len(line), {column: line.strip()}) for number, line in filled_lines(text.lines(), skipped))

    return part_of_records(file.name, rows)
