"""The error and warning types, and how their messages name options and rows."""

from __future__ import annotations

import inspect
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_WORKER_MARK = "\n[batchloom] "
_PACKAGE = str(Path(__file__).parent.parent)


class BatchError(ValueError):
    """A refusal that says what is wrong, where, and how to mend it.

    `field` is the dotted field name, `row` the dataset index and `position` the index in the batch. Each is `None`
    where it is unknown or does not apply.
    """

    def __init__(
        self, problem: str, field: str | None = None, row: int | None = None, position: int | None = None
    ) -> None:
        # A DataLoader rebuilds a worker's exception from its printed traceback alone; `__str__` left the parts there.
        trace, mark, parts = problem.rpartition(_WORKER_MARK)
        if mark and trace.startswith("Caught "):
            problem, field, row, position = json.loads(parts.splitlines()[0])
            self.__cause__ = RuntimeError(trace)
        super().__init__(problem)
        self.problem = problem
        self.field = field
        self.row = None if row is None else int(row)
        self.position = None if position is None else int(position)

    def locate(self, row_ids: Sequence[int] | None) -> BatchError:
        """Fill in the dataset row, which only the code that fetched the batch knows."""
        if self.row is None and self.position is not None and row_ids is not None:
            self.row = int(row_ids[self.position])
        return self

    def __str__(self) -> str:
        where = [] if self.field is None else [f"field {self.field!r}"]
        if self.row is not None:
            where.append(dataset_row(self.row))
        elif self.position is not None:
            where.append(f"row {self.position} of the batch")
        text = f"{', '.join(where)}: {self.problem}" if where else self.problem
        loading = sys.modules.get("torch.utils.data")
        if loading is not None and loading.get_worker_info() is not None:
            text += _WORKER_MARK + json.dumps([self.problem, self.field, self.row, self.position])
        return text


class ShapeError(BatchError):
    """A row is refused for its shapes and not for its values, so every row with the same shapes would be too."""


class NotByRowsError(BatchError):
    """The collator or the model gives no result for each row, though it may give one for a batch."""


class BatchWarning(UserWarning):
    """A notice that the work went on, but not quite as asked."""


def warn(message: str) -> None:
    """Issue a `BatchWarning` that points at the caller's own code."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, BatchWarning, stacklevel=level)


class Wording:
    """How a message names what the user can change or look up. The command line has a subclass, for its flags."""

    def option(self, name: str, value: object) -> str:
        return f"{name}=" if value is None else f"{name}={value!r}"

    def row(self, row: int) -> str:
        return f"dataset row {row}"

    def phrase(self, text: str) -> str:
        return text

    @contextmanager
    def active(self) -> Iterator[None]:
        token = wording.set(self)
        try:
            yield
        finally:
            wording.reset(token)


wording: ContextVar[Wording] = ContextVar("wording", default=Wording())  # noqa: B039


def option(name: str, value: object = None) -> str:
    """`option("overwrite", True)` is `overwrite=True` in Python, and `--overwrite` on the command line."""
    return wording.get().option(name, value)


def dataset_row(row: int) -> str:
    """`dataset row 17` in Python, and a file's name and line on the command line."""
    return wording.get().row(row)


def phrase(text: str) -> str:
    """Other fixed words that suit Python only, such as `Field(meta=True)`. The command line looks them up whole."""
    return wording.get().phrase(text)


def require_positive(**options: int | None) -> None:
    """Refuse any option that is given and is not a positive whole number."""
    for name, value in options.items():
        if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__") or value < 1):
            raise BatchError(f"{name} must be a whole number of at least 1, but it is {value!r}.")


def count(number: int, noun: str) -> str:
    """`count(2, "row")` is `"2 rows"`."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
