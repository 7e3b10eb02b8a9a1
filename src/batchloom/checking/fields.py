"""One field over the whole data: its summary, and the rows that differ from the rest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from batchloom.batching.field import Field, field_for
from batchloom.batching.names import IDS, LABEL_ALIASES, LABELS, PER_TOKEN
from batchloom.checking.findings import Findings
from batchloom.checking.kinds import Kind, Vote, kinds_of
from batchloom.checking.runs import NOTHING, Runs
from batchloom.checking.survey import Part
from batchloom.core.errors import count
from batchloom.core.layout import Ints
from batchloom.core.tree import Path, name_of

# A length is the odd one out if all the rows with other lengths than the usual one are at most this share.
_RARE = 0.25


@dataclass(frozen=True)
class FieldSummary:
    """`smallest` and `largest` are the sizes of each axis, or `None` for a field that goes to `batch.meta`."""

    name: str
    type: str
    smallest: tuple[int, ...] | None
    largest: tuple[int, ...] | None
    missing: int

    @property
    def shape(self) -> str:
        if self.smallest is None or self.largest is None:
            return "meta"
        sizes = zip(self.smallest, self.largest, strict=True)
        return " x ".join(f"{low:,}" if low == high else f"{low:,} to {high:,}" for low, high in sizes) or "scalar"


class Measures:
    """For each row of a block: the sizes of its value's first and last axis, or `NOTHING`, and its number of places."""

    def __init__(self, parts: list[Part], num_rows: int) -> None:
        self.first, self.last = np.full((2, num_rows), NOTHING)
        self.places = np.zeros(num_rows, np.int64)
        for part in parts:
            if part.layout is not None and part.layout.ndim:
                self.first[part.places], self.last[part.places] = part.layout.shapes[:, 0], part.layout.shapes[:, -1]
                self.places[part.places] = part.layout.shapes.prod(axis=1)


class FieldLog:
    """`per_token` says whether the field must have one entry for each token, or is `None` if the rows must show it."""

    def __init__(self, path: Path, fields: Mapping[str, Field], per_token: bool | None) -> None:
        self.path, self._name, self._field, self._per_token = path, name_of(path), field_for(fields, path), per_token
        self._is_expected = self._name in fields or path == (IDS,)
        self._codes: dict[Kind, int] = {}
        self._kinds, self._lengths, self._surplus = Runs(), Runs(may_give_up=True), Runs(may_give_up=not per_token)
        self._bounds: dict[int, tuple[Ints, Ints]] = {}

    def see(self, first_row: int, parts: list[Part], own: Measures, tokens: Measures | None) -> Ints:
        """Take in a block. Returns a number for each row: those with the same number can be collated together."""
        codes = np.full(len(own.first), NOTHING)
        for part in parts:
            kinds, which = kinds_of(part, self._field)
            codes[part.places] = np.array([self._codes.setdefault(kind, len(self._codes)) for kind in kinds])[which]
            if part.layout is not None:
                shapes = np.vstack([part.layout.shapes, *self._bounds.get(part.layout.ndim, ())])
                self._bounds[part.layout.ndim] = shapes.min(axis=0), shapes.max(axis=0)
        self._kinds.add(first_row, codes)
        if self.path[-1] not in PER_TOKEN and not self._field.meta:
            self._lengths.add(first_row, own.first)
            if tokens is not None:
                both = (own.first != NOTHING) & (tokens.first != NOTHING) & (tokens.places == tokens.first)
                self._surplus.add(first_row, np.where(both, own.first - tokens.first, NOTHING))
        if self._field.meta or not parts:
            return np.zeros_like(codes)
        return np.where(codes == NOTHING, codes[parts[0].places[0]], codes) if self._field.optional else codes

    def finish(self, num_rows: int, unread: Ints, findings: Findings, knows_rules: bool) -> FieldSummary:
        """Without `knows_rules`, the collator is not ours, so a row that differs may still be fine."""
        self._kinds.fill_to(num_rows)
        counts, kinds = self._kinds.counts(), list(self._codes)
        vote = Vote({kind: counts[code] for kind, code in self._codes.items()}, self._field)
        for name, is_fault in sorted({(odd.name, odd.is_fault) for odd in vote.odd.values()}):
            codes = [
                self._codes[kind] for kind, odd in vote.odd.items() if (odd.name, odd.is_fault) == (name, is_fault)
            ]
            rows, found = self._kinds.rows_with(codes)
            findings.add(
                name, self._name, rows, lambda n: vote.odd[kinds[n]].problem, found, is_fault=is_fault and knows_rules
            )
        missing = counts.get(NOTHING, 0)
        if missing and not self._field.meta:
            lacking = np.setdiff1d(self._kinds.rows_with([NOTHING])[0], unread, assume_unique=True)
            missing = len(lacking)
            if vote.usual is not None and not self._field.optional:
                self._report_missing(lacking, num_rows - len(unread), findings, vote.is_numeric, knows_rules)
        if vote.is_numeric and not self._report_misaligned(findings):
            self._report_odd_lengths(findings)
        if vote.usual is None:
            return FieldSummary(self._name, "unknown" if kinds else "none", None, None, missing)
        if not vote.is_numeric or self._field.meta:
            if knows_rules and not self._field.meta and self.path in [(IDS,), (LABELS,), *zip(LABEL_ALIASES)]:
                problem = f"holds {vote.usual}, not numbers, so it goes to batch.meta and the model never sees it."
                findings.add_setup(self._name, problem, is_fault=self.path == (IDS,))
            return FieldSummary(self._name, vote.usual.type, None, None, missing)
        low, high = self._bounds.get(vote.usual.ndim) or self._bounds[max(self._bounds)]
        dtype = vote.usual.type if self._field.dtype is None else str(self._field.dtype).removeprefix("torch.")
        return FieldSummary(self._name, dtype, tuple(low.tolist()), tuple(high.tolist()), missing)

    def _report_missing(
        self, lacking: Ints, rows: int, findings: Findings, is_numeric: bool, knows_rules: bool
    ) -> None:
        """Where most rows lack a field, it is the others that are out of line."""
        missing = len(lacking)
        advice = " Fix the row, or allow that with Field(optional=True)." if is_numeric else ""
        if 2 * missing <= rows or self._is_expected:
            problem = f"missing or None, but it is in {rows - missing:,} of {count(rows, 'row')}.{advice}"
            findings.add("missing", self._name, lacking, problem, is_fault=is_numeric and knows_rules)
        elif is_numeric:
            problem = f"has a value, but it is missing from {missing:,} of {count(rows, 'row')}.{advice}"
            found = self._kinds.rows_with(list(self._codes.values()))[0]
            findings.add("extra", self._name, found, problem, is_fault=knows_rules)

    def _report_misaligned(self, findings: Findings) -> bool:
        """Padding makes such a row seem to fit. Returns whether the field is one with an entry for each token."""
        counts = self._surplus.counts()
        others = _others(counts, 0, share=1 if self._per_token else _RARE)
        is_constant = len(self._lengths.counts().keys() - {NOTHING}) == 1
        if others is None or self._per_token is False or (is_constant and not self._per_token):
            return False
        rows, surplus = self._surplus.rows_with(others)
        is_labels = self.path[-1] in (LABELS, *LABEL_ALIASES)
        reason = "the model needs" if self._per_token else "most rows have"
        advice = ", or use Seq2Seq() if the labels are a sequence of their own" * (is_labels and not self._per_token)

        def problem(n: int) -> str:
            found = f"{abs(n):,} {'more' if n > 0 else 'fewer'} than the row has tokens"
            return f"its entries are {found}, but {reason} one for each token. Fix the row{advice}."

        findings.add("misaligned", self._name, rows, problem, surplus, is_fault=is_labels)
        return True

    def _report_odd_lengths(self, findings: Findings) -> None:
        """A vector that lacks a number is padded in silence."""
        counts = {length: rows for length, rows in self._lengths.counts().items() if length != NOTHING}
        usual = max(counts, key=counts.__getitem__, default=0)
        others = _others(counts, usual, _RARE)
        if others and self._per_token is None and self._field.shape is None and self._field.vary is None:
            rows, lengths = self._lengths.rows_with(others)
            problem = f"length {{:,}}, but most rows have {usual:,}, so padding would hide it. Check the row."
            findings.add("shape", self._name, rows, problem.format, lengths, is_fault=False)


def _others(counts: dict[int, int], usual: int, share: float) -> list[int] | None:
    """The values besides the usual one, if they are at most this share of the rows."""
    others = [value for value in counts if value not in (usual, NOTHING)]
    odd = sum(counts[value] for value in others)
    total = odd + counts.get(usual, 0)
    return others if total and odd <= share * total else None
