"""One small status that all ranks add up, again and again: who is working, who has failed, and what they need."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from batchloom.core import codec
from batchloom.core.errors import BatchError, NotByRowsError
from batchloom.core.layout import Array
from batchloom.distributed.ranks import Ranks

_WORKING, _FAILED, _ROWS, _DOUBTS, _NEEDS = range(5)


class _StopError(BaseException):
    """Another rank has failed, or cannot be reached. Not an `Exception`, so that no row is blamed for it."""


class Lockstep:
    """Every other collective is preceded by `settle`. So whatever a rank is doing when it fails, each of the others
    is at a status or on its way to one, and learns of it there.

    Attributes:
        rows, doubts: What this rank reports: how many rows it has done, and whether it has found them wrong.
        all_rows, any_doubts: What the last status said of all ranks.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.rows = self.all_rows = 0
        self.doubts = self.any_doubts = False
        self._needs = 0
        self._serve: Callable[[list[int], int | None], None] | None = None
        self._pending: tuple[Any, torch.Tensor] | None = None

    def serve_needs(self, count: int, serve: Callable[[list[int], int | None], None] | None) -> None:
        """From now on a rank may `need` any of `count` things, and every rank runs `serve(all needs, its own)`."""
        self.settle()
        self._needs, self._serve = count, serve

    def tick(self) -> None:
        """Before a step. It does not wait for the others: a status travels while the ranks work."""
        if self.ranks.size > 1 and not self._needs:
            if self._pending is not None and self._pending[0].is_completed():
                self._read()
            self._post(_WORKING)

    def need(self, index: int) -> None:
        self._post(_WORKING, _NEEDS + index)
        self._read(index)

    def settle(self) -> None:
        """Wait until no rank is working, serving their needs meanwhile."""
        while self.ranks.size > 1:
            self._post()
            if not self._read()[_WORKING]:
                return

    def exchange(self, parts: Sequence[Any]) -> list[Array]:
        self.settle()
        with self._connection():
            return self.ranks.exchange(parts)

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order."""
        if self.ranks.size == 1:
            return [value]
        return [codec.loads(payload.tobytes()) for payload in self.exchange([codec.dumps(value).encode()])]

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """An error on one rank becomes a `BatchError` on all, which names that rank and the cause."""
        if self.ranks.size == 1:
            yield
            return
        own: BaseException | None = None
        try:
            try:
                yield
                return
            except (Exception, KeyboardInterrupt) as error:
                own = error
                while True:
                    self._post(_FAILED)
                    self._read()
        except _StopError as stop:
            if stop.__cause__ is not None:
                raise own or BatchError(f"lost contact with another rank: {stop.__cause__}") from stop.__cause__
        raise self._agreed_error(own) from (None if isinstance(own, KeyboardInterrupt) else own)

    def _agreed_error(self, own: BaseException | None) -> BaseException:
        parts: Any = None
        if isinstance(own, BatchError):
            parts = [isinstance(own, NotByRowsError), own.problem, own.field, own.row, own.position]
        elif own is not None:
            parts = [False, f"{type(own).__name__}: {own}"]
        failures = [codec.loads(payload.tobytes()) for payload in self.ranks.exchange([codec.dumps(parts).encode()])]
        rank, (is_not_by_rows, problem, *where) = next((rank, parts) for rank, parts in enumerate(failures) if parts)
        kind = NotByRowsError if is_not_by_rows else BatchError
        return own if isinstance(own, KeyboardInterrupt) else kind(f"on rank {rank}: {problem}", *where)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise _StopError from error

    def _post(self, *flags: int) -> None:
        """Send a status, unless one is still on its way."""
        if self._pending is None:
            values = [int(place in flags) for place in range(_NEEDS + self._needs)]
            values[_ROWS], values[_DOUBTS] = self.rows, self.doubts
            with self._connection():
                self._pending = self.ranks.start_sum(values)

    def _read(self, own_need: int | None = None) -> list[int]:
        assert self._pending is not None
        with self._connection():
            self._pending[0].wait()
            status: list[int] = self._pending[1].tolist()
            self._pending = None
            if status[_FAILED]:
                raise _StopError
            self.all_rows, self.any_doubts = status[_ROWS], bool(status[_DOUBTS])
            if self._serve is not None:
                self._serve([index for index, ranks in enumerate(status[_NEEDS:]) if ranks], own_need)
        return status
