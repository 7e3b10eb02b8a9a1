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
from batchloom.cli.data.formats import FORMATS
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.part import Part
from batchloom.cli.data.table import Table
from batchloom.cli.terminal import note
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
            note(f"warning: {part.name} has no rows.")
    return Table(title, filled, dialect.decimal)


def _matches(name: str) -> list[str]:
    """A pattern's files, for the shells that leave patterns as they are."""
    is_pattern = any(mark in name for mark in "*?") and not os.path.lexists(name)
    return (sorted(glob.glob(name)) if is_pattern else []) or [name]  # noqa: PTH207


def _parts(name: str, dialect: Dialect) -> Iterator[Part]:
    if name == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise BatchError("- reads standard input, but nothing is piped in. Pipe the data in, or name a file.")
        yield _read(_spool("standard input", sys.stdin.buffer), dialect)
        return
    path = Path(name)
    try:
        mode = path.stat().st_mode if name else 0
        if stat.S_ISFIFO(mode):
            with path.open("rb") as stream:
                file = _spool(name, stream)
    except (FileNotFoundError, NotADirectoryError):
        if not data_sets.is_hub_name(name):
            raise BatchError(f"{name} is not there. Check the path, or write a hub data set as OWNER/NAME.") from None
        mode = None
    except (OSError, ValueError) as error:
        raise BatchError(f"{name} cannot be read: {getattr(error, 'strerror', error)}. Check the path.") from None
    if mode is None:
        yield data_sets.from_hub(name, dialect)
    elif stat.S_ISDIR(mode):
        yield from (_read(DataFile(str(file), file), dialect) for file in data_sets.saved_files(path, dialect))
    elif stat.S_ISREG(mode) or stat.S_ISFIFO(mode):
        yield _read(DataFile(name, path) if stat.S_ISREG(mode) else file, dialect)
    else:
        raise BatchError(f"{name!r} is not a file, a pipe or a folder. Check the path.")


def _spool(name: str, stream: BinaryIO) -> DataFile:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise BatchError(f"{name} is a pipe, of which each process would get only a piece. Save the data to a file.")
    return DataFile.spooled(name, iter(lambda: stream.read(CHUNK_BYTES), b""))


def _read(file: DataFile, dialect: Dialect) -> Part:
    if not file.head:
        return Part(file.name, [], 0, lambda _: iter(()))
    if file.is_gzip:
        for _ in file.chunks():  # Unpacking is far quicker than parsing, so a bomb or a cut end is refused at once.
            pass
    format_ = find_format(file, dialect)
    reader = importlib.import_module(f"{__package__}.{FORMATS[format_].module}")
    part: Part = reader.read(file, replace(dialect, format=format_))
    return part
