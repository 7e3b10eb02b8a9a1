"""From the names on the command line to a table."""

from __future__ import annotations

import glob
import importlib
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from batchloom.cli.data import data_sets
from batchloom.cli.data.detection import find_format
from batchloom.cli.data.files import CHUNK_BYTES, DataFile
from batchloom.cli.data.groups import grouped
from batchloom.cli.data.options import FORMATS, Dialect
from batchloom.cli.data.part import Part
from batchloom.cli.data.table import Table
from batchloom.cli.terminal import warning
from batchloom.core.errors import BatchError, count


def open_table(names: Sequence[str], dialect: Dialect) -> Table:
    """The rows of these files, saved data sets or hub data sets, one after another. `-` is standard input."""
    dialect, names = dialect.checked(), [match for name in names for match in _matches(os.fspath(name))]
    if not names or names.count("-") > 1:
        raise BatchError("name at least one data file, and standard input (-) at most once.")
    if (dialect.split or dialect.subset) and all(name == "-" or os.path.isfile(name) for name in names):  # noqa: PTH113
        raise BatchError(f"--split and --subset choose within a data set, but {names[0]} is one file. Leave them out.")
    parts = [part for name in names for part in _parts(name, dialect)]
    first = "standard input" if names[0] == "-" else names[0]
    title = first if len(names) == 1 else f"{first} and {count(len(names) - 1, 'more file')}"
    filled = [part for part in parts if part.rows and part.columns]
    if not filled:
        raise BatchError(f"{title} {'has' if len(names) == 1 else 'have'} no rows.")
    for part in parts:
        if not (part.rows and part.columns):
            warning(f"{part.name} has no rows.")
    filled = [grouped(part, dialect.group_by) for part in filled] if dialect.group_by else filled
    return Table(title, filled, dialect.decimal)


def _matches(name: str) -> list[str]:
    """A pattern's files, for the shells that leave patterns as they are."""
    is_pattern = any(mark in name for mark in "*?") and not os.path.lexists(name)
    return (sorted(glob.glob(name)) if is_pattern else []) or [name]  # noqa: PTH207


def _parts(name: str, dialect: Dialect) -> Iterator[Part]:
    if name == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise BatchError("- reads standard input, but nothing is piped in. Pipe the data in, or name a file.")
        yield _read_pipe("standard input", sys.stdin.buffer, dialect)
        return
    path = Path(name)
    try:
        mode = path.stat().st_mode if name else 0
        pipe = path.open("rb") if stat.S_ISFIFO(mode) else None
    except (FileNotFoundError, NotADirectoryError):
        if not data_sets.is_hub_name(name):
            problem = "is not there. Check the path, or write a hub data set as OWNER/NAME."
            raise data_sets.NotFoundError(name, problem) from None
        yield data_sets.from_hub(name, dialect)
        return
    except (OSError, ValueError) as error:
        raise BatchError(f"{name} cannot be read: {getattr(error, 'strerror', error)}. Check the path.") from None
    if pipe is not None:
        with pipe:
            yield _read_pipe(name, pipe, dialect)
    elif stat.S_ISDIR(mode):
        yield from (_read(DataFile(str(file), file), dialect) for file in data_sets.saved_files(path, dialect))
    elif stat.S_ISREG(mode):
        yield _read(DataFile(name, path, dialect.encoding), dialect)
    else:
        raise BatchError(f"{name!r} is not a file, a pipe or a folder. Check the path.")


def _read_pipe(name: str, stream: BinaryIO, dialect: Dialect) -> Part:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise BatchError(f"{name} is a pipe, of which each process would get only a piece. Save the data to a file.")
    return _read(DataFile.temporary(name, iter(lambda: stream.read(CHUNK_BYTES), b""), dialect.encoding), dialect)


def _read(file: DataFile, dialect: Dialect) -> Part:
    if not file.first_bytes:
        return Part(file.name, [], 0, lambda _: iter(()))
    format_ = find_format(file, dialect)
    reader = importlib.import_module(f"{__package__}.{FORMATS[format_].module}")
    part: Part = reader.read(file, replace(dialect, format=format_))
    return part
