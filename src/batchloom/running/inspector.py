"""Running the probe and its spot check for a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS
from batchloom.core.errors import BatchError, warn
from batchloom.core.model import context_length
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, map_leaves, name_of
from batchloom.running.axes import Declared, Frame
from batchloom.running.engine import Engine, Returned
from batchloom.running.failures import blame, is_out_of_memory
from batchloom.running.probe import choose_rows
from batchloom.running.row_loss import row_loss
from batchloom.running.splitter import Rules, Splitter
from batchloom.running.spot_check import refill_padding, sees_padding

_INDEX_CHECKS = 4


class Inspector:
    """Gives the rules by which to cut each batch's outputs, running the step again only when it has to."""

    def __init__(self, engine: Engine, declared: Declared, check: bool) -> None:
        self.splitter = Splitter(declared)
        self._engine, self._check = engine, check
        self._reported: set[str] = set()
        self._context = None if engine.language and engine.language.window else context_length(engine.model)
        self._takes_one_row_only = False
        self._index_checks_left = _INDEX_CHECKS if check else 0

    def rules_for(self, returned: Returned, frame: Frame) -> Rules:
        alone = frame.num_rows == 1 and not frame.padded_groups
        checks = self._check and not alone and bool(returned.outputs or returned.terms)
        rules = None if checks else self.splitter.all_declared(returned.outputs)
        if rules is None and not (checks and self._passes_context(frame)):
            rules = self.splitter.known(returned.outputs, frame)
        return self._probe(returned, frame, checks) if rules is None else rules

    def check_indices(self, rules: Rules, columns: dict[Path, Any], frame: Frame) -> None:
        """An argmax over padding is right for most rows, so one spot check would miss it. But where it is wrong, it
        points past the row's end, and such a row is run again alone.
        """
        for path, cells in columns.items() if self._index_checks_left else ():
            if isinstance(cells, Ragged) and not cells.layout.ndim and cells.values.dtype == torch.int64:
                for axis, *_ in frame.padded_groups:
                    values = cells.values.numpy()
                    suspect = (
                        (values >= frame.lengths(axis)) & (values < frame.widths[axis]) & (frame.lengths(axis) > 0)
                    )
                    if suspect.any() and self._index_checks_left:
                        self._index_checks_left -= 1
                        row = int(np.where(suspect, values, -1).argmax())
                        alone = self._by_row(rules, *self._run(frame.batch, [row, row]))
                        self._compare({path: cells}, alone, dict, row, frame)

    def _passes_context(self, frame: Frame) -> bool:
        """True once: dynamic RoPE changes a short row only beside one that is longer than the context."""
        if self._context is None or not frame.padded_groups or frame.widths.get(((IDS,), 0), 0) <= self._context:
            return False
        self._context = None
        return True

    def _probe(self, returned: Returned, frame: Frame, checks: bool) -> Rules:
        # The model may write its next outputs into the same memory.
        returned.outputs = _clone(returned.outputs)
        chosen = choose_rows(frame)
        try:
            runs = [] if self._takes_one_row_only else [self._run(frame.batch, rows) for rows in chosen]
        except Exception as error:
            if frame.num_rows == 1:
                self._takes_one_row_only, runs = not is_out_of_memory(error), []
            elif is_out_of_memory(error):
                raise
            else:
                row = next((rows[:1] for rows in chosen if self._fails(frame.batch.select(rows[:1]))), chosen[0])
                raise blame(self._engine.run, self._engine.model, frame.batch.select(row), error) from error
        rules = self.splitter.learn([(returned.outputs, frame), *((run.outputs, seen) for run, seen in runs)])
        if checks and runs:
            batched = self._by_row(rules, returned, frame)
            refilled = functools.cache(
                lambda: self._by_row(rules, self._engine.run(refill_padding(frame.batch)), frame)
            )
            for rows, (run, seen) in zip(chosen, runs, strict=True):
                self._compare(batched, self._by_row(rules, run, seen), refilled, rows[0], frame)
        return rules

    def _fails(self, batch: Batch) -> bool:
        try:
            self._engine.run(batch)
        except Exception:
            return True
        return False

    def _run(self, batch: Batch, rows: list[int]) -> tuple[Returned, Frame]:
        probe = batch.select(rows, multiple_of=1)
        multiple = max((placement.multiple for placement in batch.known_placements.values()), default=1)
        if multiple > 1 and self._fails(probe):
            # The model insists on rounded widths, so the probe needs another rounded width than the batch has.
            probe = batch.select(rows)
            if Frame(probe).widths == Frame(batch).widths:
                probe = batch.select(
                    rows, multiple_of=max(Frame(batch).widths.values()) // multiple * multiple + multiple
                )
        returned = self._engine.run(probe)
        returned.outputs = _clone(returned.outputs)
        return returned, Frame(probe)

    def _by_row(self, rules: Rules, returned: Returned, frame: Frame) -> dict[Path, Any]:
        columns: dict[Path, Any] = self.splitter.cut(rules, returned.outputs, frame)
        if returned.terms and (loss := row_loss(returned.terms, frame.batch)) is not None:
            columns[("loss",)] = loss.sums
        return columns

    def _compare(
        self,
        batched: dict[Path, Any],
        alone: dict[Path, Any],
        refilled: Callable[[], dict[Path, Any]],
        position: int,
        frame: Frame,
    ) -> None:
        differing = {
            str(path[0]): path
            for path in reversed(batched)
            if path in alone
            and str(path[0]) not in self._reported
            and sees_padding(
                batched[path][position],
                alone[path][0],
                lambda path=path: refilled().get(path, batched[path])[position],  # type: ignore[misc]
                self._engine.is_coarse,
            )
        }
        if differing:
            self._reported.update(differing)
            row = position if frame.batch.row_ids is None else frame.batch.row_ids[position]
            names = ", ".join(repr(name_of(path)) for path in reversed(differing.values()))
            if frame.pack_width is not None:
                raise BatchError(
                    f"packing changes the output {names}: it differs from that of the row alone. The step must pass "
                    "every item of the batch to the model, position_ids and use_cache too. Or use pack=False.",
                    row=row,
                )
            warn(
                f"batching changes the output {names}: for dataset row {row} it differs from that row run alone. "
                "The model or the step sees its padding or the other rows, or is random. "
                "Mask the padding in it, or pass batch_size=1."
            )


def _clone(tree: Any) -> Any:
    return map_leaves(lambda _, leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, tree)
