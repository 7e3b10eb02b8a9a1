"""Data sets of the `datasets` library: a folder from `save_to_disk`, or a name on the hub."""

from __future__ import annotations

import importlib
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from batchloom.cli.data import columnar
from batchloom.cli.data.options import FORMATS, Dialect
from batchloom.cli.data.part import Block, Part
from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError


class NotFoundError(BatchError):
    """`name` is neither a path nor a data set on the hub."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")
        self.name = name


def _how_to_name_files(folder: Path) -> str:
    known = [ending + packed for format_ in FORMATS.values() for ending in format_.endings for packed in ("", ".gz")]
    endings = Counter(
        file.name[-len(ending) :] for file in folder.glob("*") for ending in known if file.name.lower().endswith(ending)
    )
    if not endings:
        return "No file directly in it has a known ending. Name the data files themselves."
    return f"Name its files, as in {folder / f'*{endings.most_common(1)[0][0]}'}."


def saved_files(folder: Path, dialect: Dialect) -> list[Path]:
    """A saved data set is Arrow files and a list of them, so it is read like any others, without `datasets`."""
    if dialect.subset is not None:
        raise BatchError(f"--subset is for hub data sets, but {folder} is a folder. Leave it out.")
    if (folder / "dataset_dict.json").is_file():
        folder /= _choose_split(str(folder), _listed(folder / "dataset_dict.json", "splits"), dialect.split)
    elif not (folder / "state.json").is_file():
        raise BatchError(f"{folder} is a folder, but not one that save_to_disk wrote. {_how_to_name_files(folder)}")
    elif dialect.split is not None:
        raise BatchError(f"{folder} is one data set with no splits. Leave out --split.")
    files = [folder / name for name in _listed(folder / "state.json", "_data_files")]
    if missing := [file for file in files if not file.is_file() or not file.stat().st_size]:
        raise BatchError(f"{missing[0]} is missing or empty. Save or copy the data set again.")
    return files


def _listed(file: Path, key: str) -> list[str]:
    try:
        names = [
            entry["filename"] if isinstance(entry, dict) else entry for entry in json.loads(file.read_bytes())[key]
        ]
        if not all(re.fullmatch(r"(?!\.\.?$)[^/\\:\0\ud800-\udfff]{1,60}", name) for name in names):
            raise ValueError("it lists what is not in its folder")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise BatchError(f"{file} is missing or damaged ({error}). Save or copy the data set again.") from None
    return names


def _choose_split(name: str, splits: Sequence[str], wanted: str | None) -> str:
    if wanted in splits or (wanted is None and len(splits) == 1):
        return wanted or splits[0]
    problem = "has several splits" if wanted is None else f"has no split {wanted!r}"
    raise BatchError(f"{name} {problem}. Choose one of {list(splits)} with --split.")


def is_hub_name(name: str) -> bool:
    """OWNER/NAME, unless it is more likely a mistyped path: it has a file's ending, or OWNER is a folder here."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name, re.ASCII)
    return match is not None and not re.search(r"\.[A-Za-z]{2,9}$", name) and not Path(match[1]).is_dir()


def from_hub(name: str, dialect: Dialect) -> Part:
    """`datasets` downloads it to its cache, and maps it from there."""
    try:
        datasets = importlib.import_module("datasets")
    except ImportError:
        raise NotFoundError(name, "is not there. If it is a hub data set, first run: pip install datasets") from None
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    # Before version 4 a data set could bring code, and `datasets` would offer to run it.
    options = {"trust_remote_code": False} if datasets.__version__.startswith("3.") else {}
    try:
        loaded: Any = datasets.load_dataset(name, dialect.subset, split=dialect.split, **options)
    except Exception as error:  # The hub, the network and each file format raise types of their own.
        raise NotFoundError(
            name,
            f"is not a path here, and did not load from the hub: {' '.join(str(error).split())[:400]} "
            "Check the name, --subset and --split.",
        ) from None
    if isinstance(loaded, Mapping):
        loaded = loaded[split := _choose_split(name, list(map(str, loaded)), None)]
        note(f"{name}: taking its one split, {split!r}.")
    schema = loaded.features.arrow_schema

    def blocks(most_rows: int) -> Iterator[Block]:
        tables = (rows.select(schema.names) for rows in loaded.with_format("arrow").iter(most_rows))
        return columnar.blocks_of((batch for rows in tables for batch in rows.to_batches()), schema, name)

    return Part(name, columnar.plain_schema(schema, name).names, len(loaded), blocks, columnar.class_names(schema))
