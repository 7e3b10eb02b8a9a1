"""One run of `check`: from a table to what is printed."""

from __future__ import annotations

import json
import sys
from bisect import bisect_right
from pathlib import Path

import numpy as np
from tqdm import tqdm

from batchloom.batching.names import IDS
from batchloom.checking.check import Checker
from batchloom.checking.report import Report
from batchloom.cli.check_rows import TextRows, TokenRows, has_examples
from batchloom.cli.columns import TEXTS, WORDS, refuse_word_rows
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.table import Block, Table
from batchloom.cli.options import CheckOptions
from batchloom.cli.pages import write_check_page
from batchloom.cli.terminal import note
from batchloom.cli.wording import check_wording

# The loader sorts a whole data set at once. Past this many rows, windows keep the memory bounded at little cost.
_WINDOW_ROWS = 2**20


class RowLines:
    """Each row's file and line, kept from the one pass. Consecutive lines take no room."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._blocks: list[Block] = []

    def add(self, block: Block) -> None:
        first, last = block.places[0], block.places[-1]
        places = range(first, last + 1) if last - first + 1 == len(block) else np.array(block.places)
        self._starts.append(block.start)
        self._blocks.append(Block(block.file, block.unit, places, start=block.start))  # type: ignore[arg-type]

    def where(self, row: int) -> str:
        block = self._blocks[bisect_right(self._starts, row) - 1]
        return block.where(row - block.start)


def run_check(table: Table, dialect: Dialect, options: CheckOptions, page: Path | None, as_json: bool) -> bool:
    """Returns whether the data is free of faults."""
    is_meant_as_text = options.text or options.tokenizer or options.model or any(map(table.has, (*TEXTS, *WORDS)))
    is_meant_as_text = is_meant_as_text or bool(table.group_keys) or has_examples(table, options)
    is_text = (
        options.text
        or options.choices
        or (IDS not in table.columns and is_meant_as_text and not (options.optional or options.meta))
    )
    if options.model is None and IDS not in table.columns:
        refuse_word_rows(table, options.text, options.label, for_tagger=False)
    source = TextRows(table, dialect, options) if is_text else TokenRows(table, options)
    checker = Checker(
        source.collator, source.limits, options.batch_size, options.max_tokens, _WINDOW_ROWS, source.model
    )
    places = RowLines()
    with check_wording().active():
        with tqdm(total=len(table), desc="checking", unit=" rows", leave=False, delay=1, disable=None) as bar:
            for block in filter(len, table.blocks()):
                places.add(block)
                source.feed(checker, block)
                bar.update(len(block))
        source.conclude()
        report = checker.finish()
    if as_json:
        _print_json(report, places)
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(report.text(places.where).encode(encoding, "backslashreplace").decode(encoding))
    if page is not None:
        write_check_page(page, report, table, places.where, source.texts, options)
        note(f"wrote the report {page}")
    return report.ok


def _print_json(report: Report, places: RowLines) -> None:
    """A finding at a time, since there may be millions."""
    sys.stdout.write(json.dumps(report.summary())[:-1])
    for name, faults in (("faults", True), ("warnings", False)):
        sys.stdout.write(f', "{name}": [')
        for number, finding in enumerate(report.findings(faults)):
            where = None if finding.row is None else places.where(finding.row)
            sys.stdout.write(", " * bool(number) + json.dumps({**vars(finding), "where": where}))
        sys.stdout.write("]")
    print("}")
