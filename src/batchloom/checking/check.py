"""`check`: the one pass over the data, from blocks of rows to a report."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from batchloom.batching.collator import Collator
from batchloom.batching.column import ROUNDING_PROBLEM, collecting_rounded_fields
from batchloom.batching.field import Field, field_for, is_among
from batchloom.batching.general_path import TOO_LONG_ADVICE
from batchloom.batching.names import COMPLETION, IDS, LABEL_ALIASES, LABELS, PER_TOKEN
from batchloom.batching.reading import ARROW_TABLES, Rows, as_table, check_rows, raw_columns, with_names
from batchloom.checking.dry_run import Collated, DryRun
from batchloom.checking.fields import NOTHING, FieldLog, FieldSizes
from batchloom.checking.findings import Findings
from batchloom.checking.limits import Limits
from batchloom.checking.model_inputs import ModelInputs
from batchloom.checking.padding import PaddingCounter
from batchloom.checking.report import Report
from batchloom.checking.value_types import parts_by_field
from batchloom.core.bisection import separate_failures
from batchloom.core.errors import BatchError, BatchWarning, phrase, require_positive
from batchloom.core.layout import Bools, Ints
from batchloom.core.model import Borrowed
from batchloom.core.tree import Path, name_of
from batchloom.loading.plan import STREAM_WINDOW_ROWS, Budget
from batchloom.loading.sizes import RowSizer
from batchloom.loading.sources import ArrowRows, DatasetRows, IndexedRows, Stream, StreamReader, open_source
from batchloom.loading.windows import WINDOW_BYTES, read_window

_ARROW_BLOCK_ROWS = 16384
# A Python row may hold a decoded image.
_PYTHON_BLOCK_ROWS = 256
_MOST_FIELDS = 4096
_LABELS = [(name,) for name in (LABELS, *LABEL_ALIASES)]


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
        model: Gives the inputs, the vocabulary, the context and the classes. A tokenizer gives the middle two.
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
    checker = Checker(collator, Limits.of(model, collator, context), batch_size, max_tokens, window, model)
    with Borrowed(None, None, None).active():  # Random transforms leave the caller's random state as it was.
        if isinstance(source, Stream):
            for rows in _stream_blocks(source.data):
                checker.see(rows)
        else:
            _see_indexed(checker, source.in_blocks_for(collator))
    return checker.finish()


def _stream_blocks(items: Iterable[Any]) -> Iterator[Rows]:
    """Tables are not joined, so that one whose columns differ from the rest is a finding and not an error."""
    # A generator may yield one dict again and again, changing it in between.
    copies: Iterator[Any] = (item.copy() if type(item) is dict else as_table(item) for item in items)
    for turn, (are_tables, run) in enumerate(groupby(copies, lambda item: isinstance(item, ARROW_TABLES))):
        if turn:
            raise BatchError("the stream yields both rows and Arrow tables. Yield one kind only.")
        if are_tables:
            for table in run:
                yield from (table.slice(start, _ARROW_BLOCK_ROWS) for start in range(0, len(table), _ARROW_BLOCK_ROWS))
        else:
            reader = StreamReader(run)
            while len(held := read_window(reader, _PYTHON_BLOCK_ROWS, WINDOW_BYTES)):
                yield held.data


def _see_indexed(checker: Checker, source: IndexedRows) -> None:
    is_arrow = isinstance(source, (ArrowRows, DatasetRows))
    step = min(source.block_rows, _ARROW_BLOCK_ROWS if is_arrow else 8 * _PYTHON_BLOCK_ROWS)
    for start in range(0, len(source), step):
        ids = np.arange(start, min(start + step, len(source)))
        if is_arrow:
            checker.see(source.span(start, start + len(ids)))
            continue
        # A dataset that decodes its rows may fail on some of them.
        passed, read, failures = separate_failures(lambda some: source.take(some.tolist()), ids)
        for failed, error in failures:
            checker.findings.add_error("unreadable", failed, error)
        if not failures:
            checker.see(read)
            continue
        rows = dict(
            zip(passed.tolist(), read.to_pylist() if isinstance(read, ARROW_TABLES) else read or (), strict=True)
        )
        checker.see([rows.get(row, {}) for row in ids.tolist()], np.setdiff1d(ids, passed) - start)


class Checker:
    """Call `see` with each block of rows in turn, and then `finish`. The batches must suit `model`, if given."""

    def __init__(
        self, collator: Any, limits: Limits, batch_size: int, max_tokens: int, window: int | None, model: Any = None
    ) -> None:
        self.findings, self.num_rows = Findings(), 0
        self._collator, self._limits = collator, limits
        self._is_collator = isinstance(collator, Collator)
        self._fields: Mapping[str, Field] = collator.fields if self._is_collator else {}
        self._max_length: int | None = collator.max_length if self._is_collator else None
        self._inputs = ModelInputs(model, batch_size, limits.labels_are_choices) if callable(model) else None
        self._dry_run = DryRun(collator, limits, batch_size, self.findings, self._inputs)
        self._rounded: dict[str, None] = {}
        self._sizer = RowSizer(Collator(fields=self._fields), None)
        ways = [(Budget(None, batch_size), False), (Budget(max_tokens, None), False), (Budget(max_tokens, None), True)]
        multiple = RowSizer(collator, None).multiple
        self._padding_counters = [PaddingCounter(budget, packs, multiple, window) for budget, packs in ways]
        self._logs: dict[Path, FieldLog] = {}
        self._field_lists: dict[tuple[Path, ...], int] = {}
        self._lengths: Counter[int] = Counter()
        self._unread = [np.zeros(0, np.int64)]
        self._has_tokens = False

    def see(self, rows: Rows, unread: Ints | None = None) -> None:
        """The rows at the places in `unread` only stand in for rows that the caller could not read, and has noted."""
        if not len(rows):
            return
        first_row, self.num_rows = self.num_rows, self.num_rows + len(rows)
        named, readable = self._readable(rows, first_row, unread)
        self._unread.append(first_row + np.flatnonzero(~readable))
        found = parts_by_field(named, self._fields)
        if len(self._logs.keys() | found.keys()) > _MOST_FIELDS + len(self._fields):
            name = Counter(path[0] for path in (*self._logs, *found)).most_common(1)[0][0]
            raise BatchError(
                f"the rows have more than {_MOST_FIELDS:,} fields, which is the limit. If the keys in {name!r} differ "
                f"from row to row, keep it from the model with {phrase('Field(meta=True)')}."
            )
        measures = {path: FieldSizes(parts, len(rows)) for path, parts in found.items()}
        codes = [
            self._log(path).see(first_row, found[path], own, measures.get((IDS,))) for path, own in measures.items()
        ]
        groups = _alike(codes if self._dry_run.follows_our_rules else [], readable)
        costs = sum((own.places for own in measures.values()), np.full(len(rows), len(measures)))
        with warnings.catch_warnings(), collecting_rounded_fields() as rounded:
            warnings.simplefilter("ignore", BatchWarning)  # The report gives the same warnings for the whole data.
            collated = self._dry_run.run(rows, first_row, groups, costs, self._shapes(measures, codes, len(rows)))
        self._rounded |= dict.fromkeys(rounded)
        self._note_cut(first_row, collated.cut, measures)
        self._note_empty(first_row, collated)
        sizes = self._sizer.measure((IndexedRows if isinstance(named, list) else ArrowRows)(named), 0, len(named), 0)
        self._count_lengths(sizes, measures.get((IDS,)), collated)
        self._plan(sizes, collated)

    def _readable(self, rows: Rows, first_row: int, unread: Ints | None) -> tuple[Rows, Bools]:
        """The rows as mappings of fields, with an empty one in place of each row that is no mapping."""
        readable = np.ones(len(rows), bool)
        readable[[] if unread is None else unread] = False
        if not isinstance(rows, list):
            list(raw_columns(rows, self._fields))  # What is wrong with a table's columns is wrong for all the data.
            return rows, readable
        named = list(map(with_names if self._is_collator else _as_mapping, rows))

        def split(places: Ints) -> None:
            list(raw_columns(check_rows([named[place] for place in places.tolist()]), self._fields))

        unnamed = np.zeros(len(rows), bool)
        for places, error in separate_failures(split, np.arange(len(rows))).failures:
            unnamed[places] = True
            if self._is_collator:
                readable[places] = False
                self.findings.add_error("unreadable", first_row + places, error)
        return [{} if blank else row for row, blank in zip(named, unnamed.tolist(), strict=True)], readable

    def _shapes(self, measures: dict[Path, FieldSizes], codes: list[Ints], num_rows: int) -> Ints:
        """A key for each row, which only rows with the same fields, types and shapes share, in any block."""
        fields = self._field_lists.setdefault(tuple(measures), len(self._field_lists))
        sizes = [column for own in measures.values() for column in (own.first, own.last, own.places)]
        return np.stack([np.full(num_rows, fields), *codes, *sizes]).T

    def _log(self, path: Path) -> FieldLog:
        if path not in self._logs:
            per_token = self._limits.labels_per_token if path in _LABELS and self._dry_run.follows_our_rules else None
            is_decoders = str(path[-1]).startswith("decoder_")
            by_choice = self._limits.labels_are_choices and path[-1] in (*PER_TOKEN, COMPLETION)
            self._logs[path] = FieldLog(path, self._fields, False if is_decoders or by_choice else per_token)
        return self._logs[path]

    def _note_cut(self, first_row: int, cut: Bools, measures: dict[Path, FieldSizes]) -> None:
        if self._max_length is None or not cut.any():
            return
        is_fault = self._collator.overflow == "error"
        advice = TOO_LONG_ADVICE if is_fault else "It will be cut."
        problem = f"length {{:,}}, but {phrase('max_length')} is {self._max_length:,}. {advice}"
        for path in sorted(measures, key=lambda path: (path[-1] != IDS, path not in _LABELS)):
            lengths = measures[path].last if path[-1] == IDS else measures[path].first
            places = np.flatnonzero(cut & (lengths > self._max_length))
            rows = first_row + places
            self.findings.add("max_length", name_of(path), rows, problem.format, lengths[places], is_fault=is_fault)
            cut[places] = False

    def _note_empty(self, first_row: int, collated: Collated) -> None:
        """Rows without tokens can be collated, but a model that has a vocabulary fails on such a row alone."""
        rows = first_row + np.flatnonzero(collated.has_tokens & (collated.tokens[:, 2] == 0))
        is_fault = self._limits.vocabulary is not None
        self.findings.add("empty", IDS, rows, "has no tokens. Remove the row.", is_fault=is_fault)

    def _count_lengths(self, sizes: Ints, ids: FieldSizes | None, collated: Collated) -> None:
        """The rows' own token counts; or else those that the collator made; or else what a budget would count."""
        if ids is not None:
            lengths = ids.last[ids.last != NOTHING]
        elif collated.has_tokens.any():
            lengths = collated.tokens[collated.has_tokens, 1]
        else:
            lengths = sizes[sizes[:, 1] > 0, 1]
        distinct, counts = np.unique(lengths, return_counts=True)
        self._lengths.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))

    def _plan(self, sizes: Ints, collated: Collated) -> None:
        self._has_tokens |= bool(collated.has_tokens.any())
        sizes[:, 1] = np.minimum(sizes[:, 1], self._max_length or sizes[:, 1])
        tokens = collated.tokens
        if not collated.has_tokens.all():
            tokens = np.where(collated.has_tokens[:, None], tokens, np.column_stack([sizes, sizes.prod(axis=1)]))
        if (tokens[:, 0] > 1).any():
            del self._padding_counters[2:]  # Choices cannot be packed.
        measures = np.column_stack([np.maximum(sizes, tokens[:, :2]), tokens]).astype(np.int32)[collated.passed]
        for counter in self._padding_counters:
            counter.see(measures)

    def finish(self) -> Report:
        unread = np.concatenate(self._unread)
        classifies = self._inputs is not None and self._inputs.classifies
        needed = [(IDS,), *[path for path in _LABELS if classifies and path in self._logs][:1]]
        fields = [
            log.finish(self.num_rows, unread, self.findings, self._dry_run.follows_our_rules, log.path in needed)
            for log in self._logs.values()
        ]
        self._note_setup()
        lengths = dict(sorted(self._lengths.items()))
        can_pack = self._has_tokens and not self._limits.has_decoder
        padding = [counter.finish() for counter in self._padding_counters[: 3 if can_pack else 2]]
        padding = [way for way in padding if way.tokens]
        return Report(self.num_rows, fields, lengths, padding, self._limits, self.findings.groups())

    def _note_setup(self) -> None:
        if not self.num_rows:
            self.findings.add_setup(None, "there are no rows.")
            return
        if self._inputs is not None:
            self._inputs.finish(self.findings)
        for name in self._rounded:
            self.findings.add_setup(name, ROUNDING_PROBLEM, is_fault=False)
        if self._dry_run.unscored_rows and not self._dry_run.scored_rows:
            self.findings.add_setup(None, "no row has anything to score, so there would be no loss. Check the labels.")
        pad_id, size = getattr(self._collator, "pad_id", 0), self._limits.vocabulary
        if self._has_tokens and size is not None and not 0 <= pad_id < size:
            problem = f"the pad id {pad_id} is outside the range of 0 to {size - 1:,}."
            self.findings.add_setup(IDS, f"{problem} Resize the model's embeddings, or pass another pad_id=.")
        mask_id = getattr(getattr(self._collator, "objective", None), "mask_id", None)
        if size is not None and mask_id is not None and not 0 <= mask_id < size:
            problem = f"the mask id {mask_id} is outside the range of 0 to {size - 1:,}."
            self.findings.add_setup(IDS, f"{problem} Resize the model's embeddings.")
        for name, field in self._fields.items():
            is_in_list = any(
                field_for(self._fields, log).join == "list" and name.startswith(f"{name_of(log)}.")
                for log in self._logs
            )
            if not (field.meta or field.optional or is_in_list or is_among(name, self._logs)):
                self.findings.add_setup(name, "fields= names it, but no row has it.", is_fault=False)


def _as_mapping(row: Any) -> Mapping[str, Any]:
    """Another collator may take rows such as `(image, label)`."""
    if isinstance(row, Mapping):
        return row
    return {str(place): item for place, item in enumerate(row)} if isinstance(row, tuple) else {"row": row}


def _alike(codes: list[Ints], readable: Bools) -> list[Ints]:
    """The places of the readable rows, grouped by their codes."""
    places = np.flatnonzero(readable)
    varied = [own[places] for own in codes if (own != own[0]).any()]
    if not varied or not len(places):
        return [places] if len(places) else []
    order = np.lexsort(varied)
    return np.split(places[order], np.flatnonzero(np.diff(np.stack(varied)[:, order]).any(axis=0)) + 1)
