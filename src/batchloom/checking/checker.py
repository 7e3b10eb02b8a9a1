"""The pass itself: blocks of rows in, a report out."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchloom.batching.collator import Collator
from batchloom.batching.field import Field
from batchloom.batching.names import IDS, LABEL_ALIASES, LABELS
from batchloom.batching.reading import Rows, check_rows, raw_columns
from batchloom.checking.fields import FieldLog, Measures
from batchloom.checking.findings import Findings
from batchloom.checking.limits import Limits
from batchloom.checking.padding import Planner
from batchloom.checking.report import Report
from batchloom.checking.runs import NOTHING
from batchloom.checking.sifting import sift
from batchloom.checking.survey import survey
from batchloom.checking.trial import Collated, Trial
from batchloom.core.errors import BatchError, BatchWarning
from batchloom.core.layout import Bools, Ints
from batchloom.core.tree import Path, is_under, name_of
from batchloom.loading.plan import Budget
from batchloom.loading.sizes import RowSizer
from batchloom.loading.sources import ArrowRows, IndexedRows

_MOST_FIELDS = 4096
_LABELS = [(name,) for name in (LABELS, *LABEL_ALIASES)]


class Checker:
    """Call `see` with each block of rows in turn, and then `finish`."""

    def __init__(self, collator: Any, limits: Limits, batch_size: int, max_tokens: int, window: int | None) -> None:
        self.findings, self.num_rows = Findings(), 0
        self._collator, self._limits = collator, limits
        self._is_collator = isinstance(collator, Collator)
        self._fields: Mapping[str, Field] = collator.fields if self._is_collator else {}
        self._max_length: int | None = collator.max_length if self._is_collator else None
        self._trial = Trial(collator, limits, batch_size, self.findings)
        self._sizer = RowSizer(Collator(fields=self._fields), None)
        ways = [(Budget(None, batch_size), False), (Budget(max_tokens, None), False), (Budget(max_tokens, None), True)]
        multiple = RowSizer(collator, None).multiple
        self._planners = [Planner(budget, packs, multiple, window) for budget, packs in ways]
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
        found = survey(named, self._fields)
        if len(self._logs.keys() | found.keys()) > _MOST_FIELDS:
            name = Counter(path[0] for path in (*self._logs, *found)).most_common(1)[0][0]
            raise BatchError(
                f"the rows have more than {_MOST_FIELDS:,} fields, which is the limit. If the keys in {name!r} differ "
                "from row to row, keep it from the model with Field(meta=True)."
            )
        measures = {path: Measures(parts, len(rows)) for path, parts in found.items()}
        codes = [
            self._log(path).see(first_row, found[path], own, measures.get((IDS,))) for path, own in measures.items()
        ]
        groups = _alike(codes if self._trial.is_ours else [], readable)
        costs = sum((own.places for own in measures.values()), np.full(len(rows), len(measures)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BatchWarning)  # They are about one batch; the report speaks for all.
            collated = self._trial.run(rows, first_row, groups, costs, self._shapes(measures, codes, len(rows)))
        self._note_cut(first_row, collated.cut, measures)
        self._note_empty(first_row, collated)
        sizes = self._sizer.measure((IndexedRows if isinstance(named, list) else ArrowRows)(named), 0, len(named), 0)
        self._count_lengths(sizes, measures.get((IDS,)), collated)
        self._plan(sizes, collated)

    def _readable(self, rows: Rows, first_row: int, unread: Ints | None) -> tuple[Rows, Bools]:
        """The rows as mappings of fields, with an empty one for each row that is none."""
        readable = np.ones(len(rows), bool)
        readable[[] if unread is None else unread] = False
        if not isinstance(rows, list):
            list(raw_columns(rows, self._fields))  # What is wrong with a table's columns is wrong for all the data.
            return rows, readable
        named = rows if self._is_collator else list(map(_as_mapping, rows))

        def split(places: Ints) -> None:
            list(raw_columns(check_rows([named[place] for place in places.tolist()]), self._fields))

        unnamed = np.zeros(len(rows), bool)
        for places, error in sift(split, np.arange(len(rows))).failures:
            unnamed[places] = True
            if self._is_collator:
                readable[places] = False
                self.findings.add_error("unreadable", first_row + places, error)
        return [{} if blank else row for row, blank in zip(named, unnamed.tolist(), strict=True)], readable

    def _shapes(self, measures: dict[Path, Measures], codes: list[Ints], num_rows: int) -> Ints:
        """A line for each row. It starts with a number for the block's fields, so that blocks can be compared."""
        fields = self._field_lists.setdefault(tuple(measures), len(self._field_lists))
        sizes = [column for own in measures.values() for column in (own.first, own.last, own.places)]
        return np.stack([np.full(num_rows, fields), *codes, *sizes]).T

    def _log(self, path: Path) -> FieldLog:
        if path not in self._logs:
            per_token = self._limits.labels_per_token if path in _LABELS and self._trial.is_ours else None
            is_decoders = str(path[-1]).startswith("decoder_")
            self._logs[path] = FieldLog(path, self._fields, False if is_decoders else per_token)
        return self._logs[path]

    def _note_cut(self, first_row: int, cut: Bools, measures: dict[Path, Measures]) -> None:
        if self._max_length is None or not cut.any():
            return
        is_fault = self._collator.overflow == "error"
        advice = "Shorten the row, raise max_length, or cut such rows with overflow='truncate'."
        problem = f"length {{:,}}, but max_length is {self._max_length:,}. {advice if is_fault else 'It will be cut.'}"
        for path in sorted(measures, key=lambda path: (path[-1] != IDS, path not in _LABELS)):
            lengths = measures[path].last if path[-1] == IDS else measures[path].first
            places = np.flatnonzero(cut & (lengths > self._max_length))
            rows = first_row + places
            self.findings.add("max_length", name_of(path), rows, problem.format, lengths[places], is_fault=is_fault)
            cut[places] = False

    def _note_empty(self, first_row: int, collated: Collated) -> None:
        """They can be collated, but a model that has a vocabulary fails on such a row alone."""
        rows = first_row + np.flatnonzero(collated.has_tokens & (collated.tokens[:, 2] == 0))
        is_fault = self._limits.vocabulary is not None
        self.findings.add("empty", IDS, rows, "has no tokens. Remove the row.", is_fault=is_fault)

    def _count_lengths(self, sizes: Ints, ids: Measures | None, collated: Collated) -> None:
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
            del self._planners[2:]  # Choices cannot be packed.
        measures = np.column_stack([np.maximum(sizes, tokens[:, :2]), tokens]).astype(np.int32)[collated.passed]
        for planner in self._planners:
            planner.see(measures)

    def finish(self) -> Report:
        unread = np.concatenate(self._unread)
        fields = [log.finish(self.num_rows, unread, self.findings, self._trial.is_ours) for log in self._logs.values()]
        self._note_setup()
        lengths = dict(sorted(self._lengths.items()))
        can_pack = self._has_tokens and not self._limits.has_decoder
        padding = [planner.finish() for planner in self._planners[: 3 if can_pack else 2]]
        padding = [way for way in padding if way.tokens]
        return Report(self.num_rows, fields, lengths, padding, self._limits, self.findings.groups())

    def _note_setup(self) -> None:
        if not self.num_rows:
            self.findings.add_setup(None, "there are no rows.")
            return
        if self._trial.unscored_rows and not self._trial.scored_rows:
            self.findings.add_setup(None, "no row has anything to score, so there would be no loss. Check the labels.")
        pad_id, size = getattr(self._collator, "pad_id", 0), self._limits.vocabulary
        if self._has_tokens and size is not None and not 0 <= pad_id < size:
            problem = f"the pad id {pad_id} is outside the range of 0 to {size - 1:,}."
            self.findings.add_setup(IDS, f"{problem} Resize the model's embeddings, or pass another pad_id=.")
        for name, field in self._fields.items():
            names = (name, *LABEL_ALIASES) if name == LABELS else (name,)
            if not (field.meta or field.optional or any(is_under(path, n) for path in self._logs for n in names)):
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
