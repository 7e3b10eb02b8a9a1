"""`check`, and reading any data a block at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice
from typing import Any

import numpy as np

from batchloom.batching.collator import Collator
from batchloom.batching.reading import ARROW_TABLES, Rows
from batchloom.checking.checker import Checker
from batchloom.checking.limits import Limits
from batchloom.checking.report import Report
from batchloom.checking.sifting import sift
from batchloom.core.errors import BatchError, require_positive
from batchloom.core.model import Borrowed
from batchloom.loading.plan import STREAM_WINDOW_ROWS
from batchloom.loading.sources import ArrowRows, DatasetRows, IndexedRows, Stream, open_source

_ARROW_BLOCK_ROWS = 16384
# A Python row may hold a decoded image.
_PYTHON_BLOCK_ROWS = 256


def check(
    data: Any,
    collator: Callable[[Any], Any] | None = None,
    model: Any = None,
    *,
    batch_size: int = 32,
    max_tokens: int = 4096,
    window: int | None = None,
    context: int | None = None,
) -> Report:
    """Find every row that would fail, in one pass and without running the model.

        report = check(dataset, Collator(tokenizer), model)
        print(report)
        assert report.ok

    Args:
        data: Anything that `loader` takes.
        collator: A `Collator`, or any other `collate_fn`.
        model: Gives the vocabulary, the context and the classes. Without it, the collator's tokenizer gives two.
        batch_size: The fixed batches whose padding is reported.
        max_tokens: The token budget and the packs whose padding is reported.
        window: As for `loader`.
        context: The most tokens that a row may have, in place of what the model says.
    """
    require_positive(batch_size=batch_size, max_tokens=max_tokens, window=window, context=context)
    collator = Collator() if collator is None else collator
    if not callable(collator) or (hasattr(collator, "pad_token_id") and hasattr(collator, "encode")):
        raise BatchError(f"check takes a collator, but got a {type(collator).__name__}. Write Collator(tokenizer).")
    source = open_source(data)
    window = window or (STREAM_WINDOW_ROWS if isinstance(source, Stream) else None)
    checker = Checker(collator, Limits.of(model, collator, context), batch_size, max_tokens, window)
    with Borrowed(None, None, None).active():  # Random transforms leave the caller's random state as it was.
        if isinstance(source, Stream):
            for rows in _stream_blocks(source.data):
                checker.see(rows)
        else:
            _see_indexed(checker, source)
    return checker.finish()


def _stream_blocks(items: Iterable[Any]) -> Iterator[Rows]:
    """Tables are not joined, so that one whose columns differ from the rest is a finding and not an error."""
    # A generator may yield one dict again and again, changing it in between.
    copies: Iterator[Any] = (item.copy() if type(item) is dict else item for item in items)
    for turn, (are_tables, run) in enumerate(groupby(copies, lambda item: isinstance(item, ARROW_TABLES))):
        if turn:
            raise BatchError("the stream yields both rows and Arrow tables. Yield one kind only.")
        if are_tables:
            for table in run:
                yield from (table.slice(start, _ARROW_BLOCK_ROWS) for start in range(0, len(table), _ARROW_BLOCK_ROWS))
        else:
            while rows := list(islice(run, _PYTHON_BLOCK_ROWS)):
                yield rows


def _see_indexed(checker: Checker, source: IndexedRows) -> None:
    is_arrow = isinstance(source, (ArrowRows, DatasetRows))
    step = min(source.block_rows, _ARROW_BLOCK_ROWS if is_arrow else 8 * _PYTHON_BLOCK_ROWS)
    for start in range(0, len(source), step):
        ids = np.arange(start, min(start + step, len(source)))
        if is_arrow:
            checker.see(source.span(start, start + len(ids)))
            continue
        # A dataset that decodes its rows may fail on some of them.
        passed, read, failures = sift(lambda some: source.take(some.tolist()), ids)
        for failed, error in failures:
            checker.findings.add_error("unreadable", failed, error)
        if not failures:
            checker.see(read)
            continue
        rows = dict(
            zip(passed.tolist(), read.to_pylist() if isinstance(read, ARROW_TABLES) else read or (), strict=True)
        )
        checker.see([rows.get(row, {}) for row in ids.tolist()], np.setdiff1d(ids, passed) - start)
