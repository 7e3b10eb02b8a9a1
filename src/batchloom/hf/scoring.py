"""What the trainer's `compute_metrics` and its callbacks get of an evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize, has_length

from batchloom.core.errors import BatchError
from batchloom.core.tree import Path, map_leaves, walk
from batchloom.hf.arrays import Arrays, with_results
from batchloom.hf.steps import INPUTS
from batchloom.results.chunk import Chunk, Contents, as_cells
from batchloom.results.keeper import DEFAULT_MEMORY_LIMIT, Keeper
from batchloom.results.results import Results

Leaves = list[tuple[Path, Any]]


class Scoring:
    """With `batch_eval_metrics` it has a `relay` for the rows, which holds them only if the caller `keeps` them."""

    def __init__(self, trainer: Any, arrays: Arrays, keeps: bool) -> None:
        self._trainer, self._arrays = trainer, arrays
        self._scores = trainer.compute_metrics is not None and arrays.can_score
        self._size = trainer.args.eval_batch_size * trainer.args.world_size
        self._metrics: dict[str, Any] = {}
        self._unfinished: Results | None = None
        self.relay = None
        if self._scores and trainer.args.batch_eval_metrics:
            self.relay = RowsInOrder(self._size, self._score_batch, Keeper(DEFAULT_MEMORY_LIMIT) if keeps else None)

    def _score_batch(self, batch: Results, is_last: bool) -> None:
        trainer, device = self._trainer, self._trainer.args.device
        tensors = map_leaves(lambda _, x: x.to(device) if torch.is_tensor(x) else x, self._arrays.tensors(batch))
        if tensors[INPUTS] is not None:  # The stock loop gives a batch's inputs by name.
            tensors[INPUTS] = {getattr(trainer.model, "main_input_name", "input_ids"): tensors[INPUTS]}
        with torch.autocast(device.type, enabled=False):
            self._metrics = trainer.compute_metrics(with_results(tensors, batch), compute_result=is_last) or {}
        self._unfinished = None if is_last else batch

    @contextmanager
    def reset_on_failure(self) -> Iterator[None]:
        """A metric that adds up batches starts anew only after a result, and the stock loop may give it them again."""
        try:
            yield
        except BatchError:
            if self._unfinished is not None:
                self._score_batch(self._unfinished, is_last=True)
            raise

    def finish(self, results: Results, prefix: str) -> EvalLoopOutput:
        if not results.names or self._arrays.is_empty:
            whole = with_results({"predictions": None, "label_ids": None}, results)
        elif self._trainer.args.eval_do_concat_batches:
            whole = self._arrays.whole(results)
        else:
            whole = self._arrays.by_batch(self._batches(results), results)
        if self._scores and self.relay is None:
            self._metrics = self._trainer.compute_metrics(whole)
        loss = {f"{prefix}_loss": results.metrics["loss"]} if "loss" in results.metrics else {}
        metrics = {
            name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": value
            for name, value in denumpify_detensorize(self._metrics).items()  # type: ignore[no-untyped-call]
        }
        # The loss comes first, and wins over a metric of its name.
        return EvalLoopOutput(whole.predictions, whole.label_ids, loss | metrics | loss, len(results))

    def _batches(self, results: Results) -> Iterator[Results]:
        for start in range(0, len(results), self._size):
            yield _results_of([list(walk(row)) for row in results[start : start + self._size]])


class Progress:
    """Callbacks hear of as many steps as the stock trainer's loader has, which is what their progress bars count to."""

    def __init__(self, trainer: Any, loader: Any) -> None:
        self._trainer, self._steps = trainer, 0
        self._most = len(loader) if has_length(loader) else None

    def reach(self, rows: int) -> None:
        trainer, steps = self._trainer, rows // self._trainer.args.eval_batch_size
        while self._steps < min(steps, self._most or steps):
            self._steps += 1
            trainer.control = trainer.callback_handler.on_prediction_step(trainer.args, trainer.state, trainer.control)

    def finish(self) -> None:
        self.reach((self._most or 0) * self._trainer.args.eval_batch_size)


def _results_of(rows: Sequence[Leaves]) -> Results:
    by_path = [dict(leaves) for leaves in rows]
    paths = dict.fromkeys(path for row in by_path for path in row)
    columns = {path: as_cells([row.get(path) for row in by_path]) for path in paths}
    return Results(Contents.of([Chunk(np.arange(len(rows)), columns)], len(rows)))


class RowsInOrder(Keeper):
    """For `batch_eval_metrics`: hands rows on in input order, `size` at a time, as `take(batch, is_last)`.

    It keeps nothing unless it is given a keeper, so memory does not grow with the data.
    """

    def __init__(self, size: int, take: Callable[[Results, bool], None], keeper: Keeper | None) -> None:
        self._size, self._take, self._keeper = size, take, keeper
        self._waiting: dict[int, Leaves] = {}
        self._next = 0

    def add(self, chunk: Chunk) -> None:
        if self._keeper is not None:
            self._keeper.add(chunk)
        for position, row in enumerate(chunk.row_ids.tolist()):
            self._waiting[row] = [(path, cells[position]) for path, cells in chunk.columns.items()]
        # One row more than a batch, to know that the batch is not the last.
        while all(row in self._waiting for row in range(self._next, self._next + self._size + 1)):
            self._hand_on(self._size, is_last=False)

    def _hand_on(self, rows: int, is_last: bool) -> None:
        self._take(_results_of([self._waiting.pop(self._next + place) for place in range(rows)]), is_last)
        self._next += rows

    def contents(self, num_rows: int | None) -> Contents:
        if self._waiting:
            self._hand_on(len(self._waiting), is_last=True)
        return Contents.of([], num_rows) if self._keeper is None else self._keeper.contents(num_rows)

    def discard(self) -> None:
        if self._keeper is not None:
            self._keeper.discard()
