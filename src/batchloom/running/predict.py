"""Each row's outputs, lazily and in input order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

import torch

from batchloom.core.tree import nest
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.ranks import Ranks
from batchloom.loading.sizes import Lengths
from batchloom.results.chunk import Chunk, cell_bytes
from batchloom.running.axes import Declared
from batchloom.running.engine import Request, Step
from batchloom.running.loss import LOSS_NAMES, LossFunction
from batchloom.running.run import Options, Run, kept_names
from batchloom.running.tally import Tally

_FIRST_WINDOW_ROWS, _MOST_WINDOW_ROWS = 64, 2048
_WINDOW_BYTES = 128 * 2**20


def predict(
    model: Any,
    data: Any,
    collator: Callable[[Any], Any] | None = None,
    *,
    keep: str | Iterable[str] | None = None,
    step: Step | None = None,
    loss: LossFunction | None = None,
    axes: Declared | None = None,
    check: bool = True,
    context: int | None = None,
    stride: int | None = None,
    max_tokens: int | None = None,
    batch_size: int | None = None,
    lengths: Lengths = None,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    num_workers: int = 0,
    progress: bool | None = None,
    distributed: bool = True,
    group: Any = None,
    sharded: bool | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield one dict for each row, in input order and in bounded memory.

        for row in predict(model, stream, Collator(tokenizer), keep=["logits"]):
            print(row["row_id"], row["logits"].argmax())

    The options are those of `evaluate`. Without `keep`, every output is kept but the loss and caches. Inside a
    process group, each rank yields its own share of the rows.
    """
    names = None if keep is None else kept_names(keep)
    request = Request(names, any(name in LOSS_NAMES for name in names or ()), loss)
    options = Options(
        step,
        axes,
        check,
        context,
        stride,
        max_tokens,
        batch_size,
        lengths,
        device,
        dtype,
        num_workers,
        progress,
        sharded,
    )
    waiting, lockstep = _Reorder(), Lockstep(Ranks(group, alone=not distributed))
    with lockstep.guard():
        run = Run(model, data, collator, request, options, lockstep, waiting.window)
        lockstep.settle()
    return _rows(run, waiting, stride is None)


def _rows(run: Run, waiting: _Reorder, states_stride: bool) -> Iterator[dict[str, Any]]:
    # With other ranks, rows go out only between windows: no collective is then under way to cross the caller's own.
    is_alone = run.lockstep.ranks.size == 1
    with closing(run.batches(waiting.add)) as batches:
        finished = False
        while not finished:
            with run.lockstep.guard(), run.borrowed.active():
                finished = next((False for ends_window in batches if ends_window or is_alone), True)
            yield from waiting.ready() if is_alone else waiting.all()
    waiting.tally.report(run.window if states_stride else None)


class _Reorder:
    """Holds finished rows until those before them are out. Its size is set by the plan's window."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[Chunk, int]] = {}
        self.tally = Tally()
        self._next_row = self._rows_seen = self._bytes_seen = 0

    def add(self, chunk: Chunk) -> None:
        self._places.update((row, (chunk, position)) for position, row in enumerate(chunk.row_ids.tolist()))
        self.tally.add(chunk.notes["tally"])
        self._rows_seen += len(chunk.row_ids)
        self._bytes_seen += sum(map(cell_bytes, chunk.columns.values()))

    def ready(self) -> Iterator[dict[str, Any]]:
        while self._next_row in self._places:
            yield self._pop(self._next_row)
            self._next_row += 1

    def all(self) -> Iterator[dict[str, Any]]:
        return map(self._pop, sorted(self._places))

    def _pop(self, row_id: int) -> dict[str, Any]:
        chunk, position = self._places.pop(row_id)
        return {"row_id": row_id, **nest((path, cells[position]) for path, cells in chunk.columns.items())}

    def window(self) -> int:
        """Small at first, for an early first row; then as wide as memory allows, for less padding."""
        fitting = _WINDOW_BYTES * self._rows_seen // max(self._bytes_seen, 1) if self._rows_seen else _FIRST_WINDOW_ROWS
        return max(min(fitting, _MOST_WINDOW_ROWS, max(4 * self._rows_seen, _FIRST_WINDOW_ROWS)), 8)
