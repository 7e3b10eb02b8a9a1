"""What `check` found: to ask, to print, and as JSON."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from batchloom.checking.fields import FieldSummary
from batchloom.checking.findings import KINDS, Finding, FindingGroup
from batchloom.checking.limits import Limits
from batchloom.checking.padding import Padding
from batchloom.core.errors import count, dataset_row
from batchloom.core.histogram import Bins
from batchloom.core.text import aligned, visible

_EXAMPLES, _MORE_ROWS, _MOST_LINES, _BAR = 3, 20, 40, 40


@dataclass(eq=False, repr=False)
class Report:
    """
    Attributes:
        rows: How many rows there are.
        fields: Each field's name, type, smallest and largest shape, and number of missing rows.
        lengths: How many rows have each length, before any is cut.
        padding: For fixed batches, a token budget and packing: the batches, their positions and their real tokens.
    """

    rows: int
    fields: list[FieldSummary]
    lengths: dict[int, int]
    padding: list[Padding]
    limits: Limits
    groups: list[FindingGroup]

    @property
    def ok(self) -> bool:
        return not any(group.is_fault for group in self.groups)

    @cached_property
    def faults(self) -> list[Finding]:
        """Everything that would fail, by row."""
        return list(self.findings(faults=True))

    @cached_property
    def warnings(self) -> list[Finding]:
        """Everything that would run, but may not be what was meant."""
        return list(self.findings(faults=False))

    def findings(self, faults: bool) -> Iterator[Finding]:
        groups = [group for group in self.groups if group.is_fault == faults]
        return heapq.merge(*groups, key=lambda finding: -1 if finding.row is None else finding.row)

    def rows_with(self, faults: bool) -> int:
        """How many rows have a fault, or else a warning."""
        found = [group.rows for group in self.groups if group.is_fault == faults and group.has_rows]
        return len(np.unique(np.concatenate(found))) if found else 0

    def length_figures(self) -> dict[str, int]:
        if not self.lengths:
            return {}
        lengths, counts = np.array(list(self.lengths.items())).T
        median, most = lengths[np.searchsorted(counts.cumsum(), np.array([0.5, 0.99]) * counts.sum())].tolist()
        return {"shortest": int(lengths[0]), "median": median, "p99": most, "longest": int(lengths[-1])}

    def summary(self) -> dict[str, Any]:
        """`to_json` without the findings."""
        return {
            "ok": self.ok,
            "rows": self.rows,
            "faulty_rows": self.rows_with(faults=True),
            "fields": [
                {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(field).items()}
                for field in self.fields
            ],
            "limits": {name: getattr(self.limits, name) for name in ("vocabulary", "context", "labels")},
            "lengths": {**self.length_figures(), "histogram": [list(pair) for pair in self.lengths.items()]},
            "padding": [{**asdict(way), "share": way.share} for way in self.padding],
        }

    def to_json(self) -> dict[str, Any]:
        """The whole report as plain JSON values."""
        found = {"faults": self.faults, "warnings": self.warnings}
        return self.summary() | {name: [dict(vars(finding)) for finding in each] for name, each in found.items()}

    def verdict(self) -> str:
        warned = self.rows_with(faults=False)
        besides = f"; {count(warned, 'row')} to look at" if warned else ""
        if self.ok:
            return f"No faults in {count(self.rows, 'row')}{besides}."
        faulty = self.rows_with(faults=True)
        return f"Faults in {faulty:,} of {count(self.rows, 'row')}{besides}." if faulty else "The data cannot be used."

    def text(self, where: Callable[[int], str] = dataset_row) -> str:
        """The report for a terminal. `where` names a row."""
        blocks = [self._field_lines(), self._length_lines(), self._padding_lines()]
        blocks += [_group_lines(group, where) for group in self.groups[:_MOST_LINES]]
        blocks.append(
            [f"... and findings in {len(self.groups) - _MOST_LINES:,} more places."] * (len(self.groups) > _MOST_LINES)
        )
        return visible("\n\n".join("\n".join(lines) for lines in [*blocks, [self.verdict()]] if lines))

    def __repr__(self) -> str:
        return self.text()

    def _field_lines(self) -> list[str]:
        rows = [(field.name, field.type, field.shape, f"{field.missing:,}") for field in self.fields[:_MOST_LINES]]
        rest = [f"... and {count(len(self.fields) - len(rows), 'more field')}."] * (len(self.fields) > len(rows))
        return [*aligned([("field", "type", "shape", "missing"), *rows], right={3}), *rest] if rows else []

    def _length_lines(self) -> list[str]:
        if not self.lengths:
            return []
        lengths, counts = np.array(list(self.lengths.items())).T
        bins = Bins(lengths, counts, most=12)
        totals = bins.totals(counts).astype(np.int64)
        bars = ["#" * width for width in (-(-totals * _BAR // totals.max())).tolist()]
        rows = zip(bins.names(), (f"{total:,}" for total in totals), bars, strict=True)
        figures = ", ".join(f"{name} {value:,}" for name, value in self.length_figures().items())
        context = f"; the context is {self.limits.context:,}" if self.limits.context else ""
        return [*aligned([("length", "rows", ""), *rows], right={0, 1}), figures + context]

    def _padding_lines(self) -> list[str]:
        rows = [(way.options, f"{way.batches:,}", f"{way.share:.1%}") for way in self.padding]
        return aligned([("batching", "batches", "padding"), *rows], right={1, 2}) if rows else []


def headline(group: FindingGroup) -> str:
    field = "" if group.field is None else f"field {group.field!r}"
    rows = f"{count(len(group), 'row')} {KINDS[group.kind]}" if group.has_rows else ""
    return ", ".join(filter(None, (field, rows)))


def _group_lines(group: FindingGroup, where: Callable[[int], str]) -> list[str]:
    lines = [f"{'FAULT' if group.is_fault else 'warning'}: {headline(group)}".rstrip()]
    shown = list(islice(group, _EXAMPLES + _MORE_ROWS))
    said: set[str] = set()
    others = []
    for finding in shown:
        if finding.row is None:
            lines.append(f"  {finding.problem}")
        elif finding.problem not in said and len(said) < _EXAMPLES:
            said.add(finding.problem)
            lines.append(f"  {where(finding.row)}: {finding.problem}")
        else:
            others.append(where(finding.row))
    if others:
        rest = f"; and {len(group) - len(shown):,} more" if len(group) > len(shown) else ""
        lines.append(f"  also {_listed(others)}{rest}")
    return lines


def _listed(places: list[str]) -> str:
    """`a.csv, line 3, 8; b.csv, line 2` for three places."""
    text, last = "", None
    for place in places:
        start, _, number = place.rpartition(" ")
        text += f", {number}" if start == last else f"; {place}"
        last = start
    return text[2:]
