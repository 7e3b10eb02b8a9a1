"""One field over the whole data: its summary, and the rows that differ from most others.

The collator compares the rows of one batch. Here the majority of all rows decides which ones are to blame.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from batchloom.batching.field import Field, field_for, meta_advice, optional_advice, wants_numbers
from batchloom.batching.joins import EDGES_PROBLEM, is_undeclared_edge_list
from batchloom.batching.names import IDS, LABEL_ALIASES, LABELS, PER_TOKEN, POSITIONS
from batchloom.checking.findings import Findings
from batchloom.checking.value_types import BROKEN, AlikeValues, ValueType, types_in
from batchloom.core.codec import dtype_name
from batchloom.core.errors import count
from batchloom.core.layout import Ints, offsets_of, ranges
from batchloom.core.tree import Path, name_of

T = TypeVar("T", bound=Hashable)
NOTHING = -(2**62)
# A length is the odd one out if all the rows with other lengths than the usual one are at most this share.
_RARE = 0.25


class _RunLengths:
    """One number for each row, run-length encoded. Rows that are never added hold `NOTHING`.

    With `may_give_up`, numbers that change all the time are dropped, to save their memory.
    """

    def __init__(self, may_give_up: bool = False) -> None:
        self._may_give_up = may_give_up
        self._runs: list[Ints] = []
        self._rows = self._changes = 0

    def add(self, first_row: int, values: Ints) -> None:
        if self._has_given_up():
            return
        self.fill_to(first_row)
        starts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
        self._runs.append(np.stack([values[starts], np.diff(starts, append=len(values))]))
        self._rows, self._changes = self._rows + len(values), self._changes + len(starts) - 1
        if self._has_given_up():
            self._runs = []

    def _has_given_up(self) -> bool:
        return self._may_give_up and self._changes > 4096 + self._rows // 2

    def fill_to(self, rows: int) -> None:
        if rows > self._rows:
            self._runs.append(np.array([[NOTHING], [rows - self._rows]]))
            self._rows = rows

    def _joined(self) -> Ints:
        self._runs = [np.concatenate([np.zeros((2, 0), np.int64), *self._runs], axis=1)]
        return self._runs[0]

    def counts(self) -> dict[int, int]:
        """How many rows hold each number."""
        values, lengths = self._joined()
        distinct, which = np.unique(values, return_inverse=True)
        return dict(zip(distinct.tolist(), np.bincount(which, lengths).astype(np.int64).tolist(), strict=True))

    def rows_with(self, wanted: list[int]) -> tuple[Ints, Ints]:
        """The rows that hold any of these numbers, and the number of each."""
        values, lengths = self._joined()
        chosen = np.isin(values, wanted)
        return ranges(offsets_of(lengths)[:-1][chosen], lengths[chosen]), np.repeat(values[chosen], lengths[chosen])


@dataclass(frozen=True)
class FieldSummary:
    """`smallest` and `largest` are the sizes of each axis, or `None` for a field that goes to `batch.meta`."""

    name: str
    type: str
    smallest: tuple[int, ...] | None
    largest: tuple[int, ...] | None
    missing: int
    is_list: bool = False

    @property
    def shape(self) -> str:
        if self.smallest is None or self.largest is None:
            return "list" if self.is_list else "meta"
        sizes = zip(self.smallest, self.largest, strict=True)
        return " x ".join(f"{low:,}" if low == high else f"{low:,} to {high:,}" for low, high in sizes) or "scalar"


class FieldSizes:
    """For each row of a block: the sizes of its value's first and last axis, or `NOTHING`, and its number of places."""

    def __init__(self, parts: list[AlikeValues], num_rows: int) -> None:
        self.first, self.last = np.full((2, num_rows), NOTHING)
        self.places = np.zeros(num_rows, np.int64)
        for part in parts:
            if part.layout is not None and part.layout.ndim:
                self.first[part.places], self.last[part.places] = part.layout.shapes[:, 0], part.layout.shapes[:, -1]
                self.places[part.places] = part.layout.shapes.prod(axis=1)


class _Deviation(NamedTuple):
    """How a type differs from the usual one. `name` is the kind of finding."""

    name: str
    problem: str
    is_fault: bool = True


class _Majority:
    """What is usual for a field, given how many rows have each type, and how the other types differ from it."""

    def __init__(self, counts: Mapping[ValueType, int], field: Field) -> None:
        self._counts = {kind: rows for kind, rows in counts.items() if kind.type != BROKEN}
        self._field = field
        numbers = [kind for kind in self._counts if kind.sizes is not None and not kind.is_empty]
        objects = [kind for kind in self._counts if kind.sizes is None]
        if not numbers and not objects:
            numbers = list(self._counts)
        self.is_numeric = bool(numbers) and (wants_numbers(field) or self._rows(numbers) >= self._rows(objects))
        self.odd: dict[ValueType, _Deviation] = {}
        voters = self._agreeing(numbers) if self.is_numeric else objects
        self.usual = self._most(voters, lambda kind: kind) if voters else None
        if self.usual is not None and not field.is_whole:
            self.odd = dict(self._other_types(self.usual, numbers, objects)) | self.odd

    def _rows(self, kinds: list[ValueType]) -> int:
        return sum(self._counts[kind] for kind in kinds)

    def _most(self, kinds: list[ValueType], trait: Callable[[ValueType], T]) -> T:
        votes: Counter[T] = Counter()
        for kind in kinds:
            votes[trait(kind)] += self._counts[kind]
        return votes.most_common(1)[0][0]

    def _agreeing(self, numbers: list[ValueType]) -> list[ValueType]:
        """The types that have the usual shape. The others are noted."""
        if self._field.shape is not None or self._field.is_whole:
            return numbers
        ndim = self._most(numbers, lambda kind: kind.ndim)
        if numbers[0].is_empty:
            ndim = max(kind.ndim for kind in numbers)
        every = [kind for kind in self._counts if kind.sizes is not None]
        fitting = [kind for kind in every if kind.ndim == ndim or (kind.is_empty and kind.ndim < ndim)]
        voters = [kind for kind in numbers if kind.ndim == ndim]
        usual = self._most(voters, lambda kind: kind)
        for kind in set(every) - set(fitting):
            problem = f"shape {kind.shape()}, but most rows have another number of axes, as in {usual.shape()}."
            self.odd[kind] = _Deviation("shape", f"{problem} {meta_advice()}")
        if ndim > 1 or self._field.varying is not None:
            self._compare_sizes(fitting, voters)
        return [kind for kind in voters if kind not in self.odd] or voters

    def _compare_sizes(self, fitting: list[ValueType], voters: list[ValueType]) -> None:
        by_default = self._field.varying is None
        strict = [kind for kind in fitting if not (by_default and (kind.is_tokens or kind.sizes == (None,)))]
        usual = self._most(voters, lambda kind: kind.sizes)
        assert usual is not None
        clashes = {
            kind: [axis for axis, size in enumerate(kind.sizes or ()) if size is not None and size != usual[axis]]
            for kind in fitting
        }
        misfits = [kind for kind in fitting if clashes[kind] or (by_default and kind.is_jagged)]
        if not strict or not misfits:
            return
        if self._rows([kind for kind in voters if kind not in strict]) > self._rows(strict):
            for kind in strict:
                problem = f"holds {'an array of ' * kind.is_array}{kind}, among lists of integers of many shapes."
                self.odd[kind] = _Deviation("type", f"{problem} Fix the row.")
            return
        for kind in misfits:
            free = self._field.varying or (0,)
            axes = tuple(sorted({*(axis % len(usual) for axis in free), *(clashes[kind] or range(len(usual)))}))
            self.odd[kind] = _Deviation(
                "shape",
                f"shape {kind.shape()}{', with uneven lists' * kind.is_jagged}, but most rows have "
                f"{ValueType('', usual).shape()}. Fix the row, or allow those axes to vary with Field(vary={axes}).",
            )

    def _other_types(
        self, usual: ValueType, numbers: list[ValueType], objects: list[ValueType]
    ) -> Iterator[tuple[ValueType, _Deviation]]:
        for kind in objects if self.is_numeric else numbers:
            yield kind, _Deviation("type", f"holds {kind}, but most rows hold {usual}. {meta_advice()}")
        own = numbers if self.is_numeric else objects
        most = self._most(own, lambda kind: kind.type)
        for kind in own if self._field.dtype is None else ():
            # Whole numbers among floats are how some programs write them.
            if kind.type != most and not (kind.is_tokens and "float" in most):
                effect = "The dtype of a batch then depends on its rows. Set Field(dtype=)." * self.is_numeric
                yield kind, _Deviation("type", f"holds {kind.type}, but most rows hold {most}. {effect}".strip(), False)


class FieldLog:
    """`per_token` says whether the field must have one entry for each token, or is `None` if the rows must show it."""

    def __init__(self, path: Path, fields: Mapping[str, Field], per_token: bool | None) -> None:
        self.path, self._name, self._field, self._per_token = path, name_of(path), field_for(fields, path), per_token
        if path == (POSITIONS,) and self._field.varying is None:  # Of several positions a token, the tokens come last.
            self._field = replace(self._field, vary=(-1,))
        self._is_expected = self._name in fields or path == (IDS,)
        self._codes: dict[ValueType, int] = {}
        self._kinds, self._lengths, self._surplus = (
            _RunLengths(),
            _RunLengths(may_give_up=True),
            _RunLengths(may_give_up=not per_token),
        )
        self._bounds: dict[int, tuple[Ints, Ints]] = {}

    def see(self, first_row: int, parts: list[AlikeValues], own: FieldSizes, tokens: FieldSizes | None) -> Ints:
        """Take in a block. Returns a number for each row: those with the same number can be collated together."""
        codes = np.full(len(own.first), NOTHING)
        for part in parts:
            kinds, which = types_in(part, self._field)
            codes[part.places] = np.array([self._codes.setdefault(kind, len(self._codes)) for kind in kinds])[which]
            if part.layout is not None:
                shapes = np.vstack([part.layout.shapes, *self._bounds.get(part.layout.ndim, ())])
                self._bounds[part.layout.ndim] = shapes.min(axis=0), shapes.max(axis=0)
        self._kinds.add(first_row, codes)
        if self.path[-1] not in PER_TOKEN and not (self._field.meta or self._field.join or self._field.token_axis):
            self._lengths.add(first_row, own.first)
            if tokens is not None:
                both = (own.first != NOTHING) & (tokens.first != NOTHING) & (tokens.places == tokens.first)
                self._surplus.add(first_row, np.where(both, own.first - tokens.first, NOTHING))
        if self._field.meta or not parts:
            return np.zeros_like(codes)
        return np.where(codes == NOTHING, codes[parts[0].places[0]], codes) if self._field.may_be_absent else codes

    def finish(
        self, num_rows: int, unread: Ints, findings: Findings, follows_our_rules: bool, is_needed: bool
    ) -> FieldSummary:
        """Without `follows_our_rules`, the collator is the user's own, so a row that differs may still be fine.

        `is_needed` says that the model must get the field as numbers.
        """
        self._kinds.fill_to(num_rows)
        counts, kinds = self._kinds.counts(), list(self._codes)
        majority = _Majority({kind: counts[code] for kind, code in self._codes.items()}, self._field)
        for name, is_fault in sorted({(odd.name, odd.is_fault) for odd in majority.odd.values()}):
            codes = [
                self._codes[kind] for kind, odd in majority.odd.items() if (odd.name, odd.is_fault) == (name, is_fault)
            ]
            rows, found = self._kinds.rows_with(codes)
            findings.add(
                name,
                self._name,
                rows,
                lambda n: majority.odd[kinds[n]].problem,
                found,
                is_fault=is_fault and follows_our_rules,
            )
        missing = counts.get(NOTHING, 0)
        if missing and not self._field.meta:
            lacking = np.setdiff1d(self._kinds.rows_with([NOTHING])[0], unread, assume_unique=True)
            missing = len(lacking)
            if majority.usual is not None and not self._field.may_be_absent:
                is_input = majority.is_numeric or self._field.join is not None
                self._report_missing(lacking, num_rows - len(unread), findings, is_input, follows_our_rules)
        if majority.is_numeric and not self._report_misaligned(findings):
            self._report_odd_lengths(findings)
        if majority.usual is None:
            return FieldSummary(self._name, "unknown" if kinds else "none", None, None, missing)
        if not majority.is_numeric or self._field.meta:
            if follows_our_rules and not self._field.is_whole and self.path in [(IDS,), (LABELS,), *zip(LABEL_ALIASES)]:
                problem = f"holds {majority.usual}, not numbers, so it goes to batch.meta and the model never sees it."
                findings.add_setup(self._name, problem, is_fault=is_needed)
            return FieldSummary(self._name, majority.usual.type, None, None, missing, self._field.join == "list")
        low, high = self._bounds.get(majority.usual.ndim) or self._bounds[max(self._bounds)]
        if follows_our_rules and is_undeclared_edge_list(self.path, self._field) and (low != high).any():
            findings.add_setup(self._name, EDGES_PROBLEM)
        dtype = majority.usual.type if self._field.dtype is None else dtype_name(self._field.dtype)
        return FieldSummary(self._name, dtype, tuple(low.tolist()), tuple(high.tolist()), missing)

    def _report_missing(
        self, lacking: Ints, rows: int, findings: Findings, is_numeric: bool, follows_our_rules: bool
    ) -> None:
        """Where most rows lack a field, it is the others that are out of line."""
        missing = len(lacking)
        advice = f" {optional_advice()}" if is_numeric else ""
        if 2 * missing <= rows or self._is_expected:
            problem = f"missing or None, but it is in {rows - missing:,} of {count(rows, 'row')}.{advice}"
            findings.add("missing", self._name, lacking, problem, is_fault=is_numeric and follows_our_rules)
        elif is_numeric:
            problem = f"has a value, but it is missing from {missing:,} of {count(rows, 'row')}.{advice}"
            found = self._kinds.rows_with(list(self._codes.values()))[0]
            findings.add("extra", self._name, found, problem, is_fault=follows_our_rules)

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
        if others and self._per_token is None and self._field.shape is None and self._field.varying is None:
            rows, lengths = self._lengths.rows_with(others)
            problem = f"length {{:,}}, but most rows have {usual:,}, so padding would hide it. Check the row."
            findings.add("shape", self._name, rows, problem.format, lengths, is_fault=False)


def _others(counts: dict[int, int], usual: int, share: float) -> list[int] | None:
    """The values besides the usual one, if they are at most this share of the rows."""
    others = [value for value in counts if value not in (usual, NOTHING)]
    odd = sum(counts[value] for value in others)
    total = odd + counts.get(usual, 0)
    return others if total and odd <= share * total else None
