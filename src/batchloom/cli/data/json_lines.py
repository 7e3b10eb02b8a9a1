"""JSON Lines: one object on each line."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from batchloom.cli.data import json_document, limits
from batchloom.cli.data.decoding import Text
from batchloom.cli.data.files import DataFile
from batchloom.cli.data.json_values import DECODER, is_too_deep, kind_of
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.part import Part, Record, Skipped, filled_lines, part_of_records
from batchloom.core.errors import BatchError


def read(file: DataFile, dialect: Dialect) -> Part:
    text = Text(file, dialect.encoding)
    if dialect.json_key or re.match(r"\s*(\[\s*\{|\{[ \t]*[\r\n])", text.start()):
        return json_document.read(file, dialect)  # A list of objects, or objects that are spread over lines.

    def rows(skipped: Skipped) -> Iterator[Record]:
        for number, line in filled_lines(text.lines(), skipped):
            try:
                row = DECODER.decode(line)
            except ValueError as error:
                cause = (
                    f"{error.msg}, at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
                )
                raise BatchError(
                    f"{text.where(number)}: not valid JSON ({cause}). Put one object on each line, or set --format."
                ) from None
            except RecursionError:
                raise limits.too_deep(text.where(number)) from None
            if is_too_deep(line):
                raise limits.too_deep(text.where(number))
            if not isinstance(row, dict):
                raise BatchError(f"{text.where(number)}: expected an object, but found {kind_of(row)}. Fix the line.")
            yield number, len(line), row

    return part_of_records(file.name, rows)
