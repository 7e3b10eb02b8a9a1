"""Which values of a field cannot share a batch with most of its other values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from batchloom.batching.field import Field
from batchloom.checking.survey import BROKEN, Part
from batchloom.core.layout import Ints

T = TypeVar("T", bound=Hashable)
_FREE, _BEYOND = -1, -2
_TO_META = "Fix the row, or keep the field from the model with Field(meta=True)."


class Kind(NamedTuple):
    """All about a value that decides which others it can be collated with.

    `sizes` is `None` for an object. In it, `None` is an axis that may vary, or one inside an empty list. An empty
    value, such as `[]`, may stand for one with more axes.
    """

    type: str
    sizes: tuple[int | None, ...] | None = None
    is_array: bool = False
    is_empty: bool = False
    is_jagged: bool = False

    @property
    def ndim(self) -> int:
        return len(self.sizes or ())

    @property
    def is_tokens(self) -> bool:
        """Lists of integers are padded on every axis."""
        return not self.is_array and self.type in ("int64", "bool")

    def shape(self) -> str:
        sizes = ", ".join("n" if size is None else str(size) for size in self.sizes or ())
        return f"({sizes},)" if self.ndim == 1 else f"({sizes})"

    def __str__(self) -> str:
        return f"{self.type} of shape {self.shape()}" if self.sizes else self.type


def kinds_of(part: Part, field: Field) -> tuple[list[Kind], Ints]:
    """The kinds in a part, and the index of each of its rows' kinds."""
    if part.layout is None:
        return [Kind(part.type)], np.zeros(len(part.places), np.int64)
    shapes, ndim = part.layout.shapes, part.layout.ndim
    inside_empty = np.zeros(shapes.shape, bool)
    inside_empty[:, 1:] = (np.cumprod(shapes, axis=1)[:, :-1] == 0) & (shapes[:, 1:] == 0)
    sizes = shapes.copy()
    if field.shape is None:
        sizes[:, [axis for axis in ((0,) if field.vary is None else field.vary) if -ndim <= axis < ndim]] = _FREE
    else:  # The collator holds each row to the declared shape, whatever the others have.
        sizes[:] = _FREE
    sizes[inside_empty] = _FREE if part.is_array else _BEYOND
    boxes = shapes.prod(axis=1)
    empty = (boxes == 0) & (ndim == 1 or not part.is_array)
    traits = np.column_stack([empty, np.diff(part.layout.offsets()) != boxes, sizes])
    if (traits == traits[0]).all():
        distinct, which = traits[:1], np.zeros(len(traits), np.int64)
    else:
        distinct, which = np.unique(traits, axis=0, return_inverse=True)
    kinds = [
        Kind(part.type, tuple(None if n == _FREE else n for n in own if n != _BEYOND), part.is_array, *map(bool, flags))
        for flags, own in ((row[:2], row[2:]) for row in distinct.tolist())
    ]
    return kinds, which.reshape(-1)


class Oddity(NamedTuple):
    """`name` is the kind of finding."""

    name: str
    problem: str
    is_fault: bool = True


class Vote:
    """What is usual for a field, given how many rows have each kind, and how the other kinds differ from it."""

    def __init__(self, counts: Mapping[Kind, int], field: Field) -> None:
        self._counts = {kind: rows for kind, rows in counts.items() if kind.type != BROKEN}
        self._field = field
        numbers = [kind for kind in self._counts if kind.sizes is not None and not kind.is_empty]
        objects = [kind for kind in self._counts if kind.sizes is None]
        if not numbers and not objects:
            numbers = list(self._counts)
        wants_numbers = replace(field, optional=False) != Field() and not field.meta
        self.is_numeric = bool(numbers) and (wants_numbers or self._rows(numbers) >= self._rows(objects))
        self.odd: dict[Kind, Oddity] = {}
        voters = self._agreeing(numbers) if self.is_numeric else objects
        self.usual = self._most(voters, lambda kind: kind) if voters else None
        if self.usual is not None and not field.meta:
            self.odd = dict(self._other_types(self.usual, numbers, objects)) | self.odd

    def _rows(self, kinds: list[Kind]) -> int:
        return sum(self._counts[kind] for kind in kinds)

    def _most(self, kinds: list[Kind], trait: Callable[[Kind], T]) -> T:
        votes: Counter[T] = Counter()
        for kind in kinds:
            votes[trait(kind)] += self._counts[kind]
        return votes.most_common(1)[0][0]

    def _agreeing(self, numbers: list[Kind]) -> list[Kind]:
        """The kinds that have the usual shape. The others are noted."""
        if self._field.shape is not None:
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
            self.odd[kind] = Oddity("shape", f"{problem} {_TO_META}")
        if ndim > 1 or self._field.vary is not None:
            self._compare_sizes(fitting, voters)
        return [kind for kind in voters if kind not in self.odd] or voters

    def _compare_sizes(self, fitting: list[Kind], voters: list[Kind]) -> None:
        by_default = self._field.vary is None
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
                self.odd[kind] = Oddity("type", f"{problem} Fix the row.")
            return
        for kind in misfits:
            free = self._field.vary or (0,)
            axes = tuple(sorted({*(axis % len(usual) for axis in free), *(clashes[kind] or range(len(usual)))}))
            self.odd[kind] = Oddity(
                "shape",
                f"shape {kind.shape()}{', with uneven lists' * kind.is_jagged}, but most rows have "
                f"{Kind('', usual).shape()}. Fix the row, or allow those axes to vary with Field(vary={axes}).",
            )

    def _other_types(self, usual: Kind, numbers: list[Kind], objects: list[Kind]) -> Iterator[tuple[Kind, Oddity]]:
        for kind in objects if self.is_numeric else numbers:
            yield kind, Oddity("type", f"holds {kind}, but most rows hold {usual}. {_TO_META}")
        own = numbers if self.is_numeric else objects
        most = self._most(own, lambda kind: kind.type)
        for kind in own if self._field.dtype is None else ():
            # Whole numbers among floats are how some programs write them.
            if kind.type != most and not (kind.is_tokens and "float" in most):
                effect = "The dtype of a batch then depends on its rows. Set Field(dtype=)." * self.is_numeric
                yield kind, Oddity("type", f"holds {kind.type}, but most rows hold {most}. {effect}".strip(), False)
