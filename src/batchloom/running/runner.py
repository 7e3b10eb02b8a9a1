"""Batches in, finished rows out: splitting what is too large, and putting each batch's results together."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, LABELS
from batchloom.batching.objectives.base import Objective, shifted
from batchloom.core.errors import BatchError, warn
from batchloom.core.model import config_value, has_vocabulary_head, unwrap
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, name_of, walk
from batchloom.results.chunk import PREDICTIONS, TARGETS, Cells, Chunk
from batchloom.running.axes import Frame
from batchloom.running.engine import Engine, Returned
from batchloom.running.failures import blame, is_out_of_memory
from batchloom.running.inspector import Inspector
from batchloom.running.loss import LOSS_NAMES, NEXT_TOKEN, marks_ignored
from batchloom.running.loss_checks import LossChecks
from batchloom.running.outputs import not_found
from batchloom.running.row_loss import RowLoss, loss_column, row_loss
from batchloom.running.scores import Scores
from batchloom.running.tally import Tally
from batchloom.running.work import Work, batch_columns


class Runner:
    """Takes work with `submit`, and hands `emit` a chunk for each batch that it finishes.

    A batch's outputs live only inside one call here, so they are freed before the next step starts.
    """

    def __init__(self, engine: Engine, inspector: Inspector, emit: Callable[[Chunk], None]) -> None:
        self._engine, self._inspector, self._emit = engine, inspector, emit
        self._scores_language = isinstance(engine.objective, Objective) or has_vocabulary_head(engine.model)
        self._request = engine.request
        self.loss_checks = LossChecks(engine)
        self._under_way: deque[tuple[Work, Callable[[], Returned]]] = deque()
        self._too_large = float("inf")
        # XLNet's classifiers read the last position, whether or not it is padding.
        classifies = type(unwrap(engine.model)).__name__.endswith(("ForSequenceClassification", "ForMultipleChoice"))
        self.one_at_a_time = classifies and config_value(engine.model, "summary_type") == "last"
        self._needs_its_padding = False
        self._noticed: set[str] = set()

    def submit(self, work: Work) -> None:
        parts = self._parts(work.batch)
        if len(parts) > 1:
            for positions in parts:
                self.submit(work.select(positions))
        else:
            self._try(work, self._start)
            self._finish_down_to(self._engine.transfer.depth)

    def flush(self) -> None:
        self._finish_down_to(0)

    def _parts(self, batch: Batch) -> list[list[int]]:
        every = list(range(batch.num_rows))
        if self.one_at_a_time:
            return [[position] for position in every]
        if len(every) > 1 and _size(batch) >= self._too_large:
            return [every[: len(every) // 2], every[len(every) // 2 :]]
        tokens = batch.known_placements.get((IDS,))
        if tokens is None or not tokens.layout.ndim or tokens.packed:
            return [every]
        # A sequence that is all padding (an absent choice, an empty row) gives outputs that mean nothing.
        firsts = tokens.layout.shapes[:, 0]
        kinds = firsts if tokens.layout.ndim > 1 else firsts == 0
        return [np.flatnonzero(kinds == kind).tolist() for kind in np.unique(kinds)]

    def _try(self, work: Work, action: Callable[[Work], bool]) -> None:
        """If `action` declines the work or runs out of memory, the work goes in again, now to be split."""
        try:
            if action(work):
                return
        except Exception as error:
            if work.batch.num_rows == 1 or not is_out_of_memory(error):
                raise
            self._too_large = min(self._too_large, _size(work.batch))
            self._notice(
                "a batch ran out of memory, so it and others as large are halved. Lower max_tokens to avoid that."
            )
        # Out here the traceback is gone, and with it the tensors that it held.
        self.flush()
        self.submit(work)

    def _has_needless_padding(self, batch: Batch) -> bool:
        """Even a row that runs alone may have been padded, up to a multiple."""
        return self.one_at_a_time and not self._needs_its_padding and bool(Frame(batch).padded_groups)

    def _start(self, work: Work) -> bool:
        if self._has_needless_padding(work.batch):
            bare = replace(work, batch=work.batch.select([0], multiple_of=1))
            with suppress(Exception):  # If the row is at fault, it fails again below.
                self._under_way.append((bare, self._engine.start(bare.batch)))
                return True
            self._needs_its_padding = True
        try:
            self._under_way.append((work, self._engine.start(work.batch)))
        except Exception as error:
            if work.batch.num_rows > 1 and is_out_of_memory(error):
                raise
            blamed = blame(self._engine.run, self._engine.model, work.batch, error)
            raise blamed from blamed.__cause__
        return True

    def _finish_down_to(self, depth: int) -> None:
        while len(self._under_way) > depth:
            self._try(self._under_way[0][0], self._finish)

    def _finish(self, work: Work) -> bool:
        returned, batch, frame = self._under_way.popleft()[1](), work.batch, Frame(work.batch)
        loss, reason = None, None
        if self._request.wants_loss and self.loss_checks.has_loss(returned.terms, frame):
            loss = row_loss(returned.terms, batch)
            if loss is None or loss.form is None:
                reason = (
                    "the model's loss is not one that batchloom can recompute from the logits (pass loss= for speed)"
                )
        else:
            returned.terms = {}
        if reason is None or (batch.num_rows == 1 and (self.one_at_a_time or not frame.padded_groups)):
            rules = self._inspector.rules_for(returned, frame)
            per_batch = rules.per_batch()
            if per_batch and self._request.keep is not None:
                reason = f"the output {name_of(per_batch[0])!r} has no axis of rows"
        if reason is not None:
            self._notice(f"{reason}, so rows run one at a time.")
            was_alone, self.one_at_a_time = self.one_at_a_time, True
            if batch.num_rows > 1 or (not was_alone and self._has_needless_padding(batch)):
                return False

        columns = self._inspector.splitter.cut(rules, returned.outputs, frame)
        if per_batch and self._request.keep is None:
            self._notice(f"left out the outputs {list(map(name_of, per_batch))}, which have no axis of rows.")
            columns = {path: cells for path, cells in columns.items() if path not in per_batch}
        self._inspector.check_indices(rules, columns, frame)
        kept = self._kept(work, returned, columns, loss)
        tally = Tally.of(frame, loss, self._scores_language)
        if self._engine.language is not None:
            tally.windowed_rows = len(self._engine.language.long_rows(batch))
        chunk = Chunk(np.array(batch.row_ids, np.int64), kept, {"tally": tally.to_json()})
        if self._request.wants_scores and (scores := self._scores(work, returned, columns, loss)) is not None:
            scores.attach(chunk)
        self._emit(chunk)
        return True

    def _kept(
        self, work: Work, returned: Returned, columns: dict[Path, Cells], loss: RowLoss | None
    ) -> dict[Path, Cells]:
        kept: dict[Path, Cells] = {}
        for name in returned.kept if self._request.keep is None else self._request.keep:
            if name in returned.kept:
                kept |= _under(columns, returned.kept[name])
            elif name in LOSS_NAMES and loss is not None and (column := loss_column(name, loss)) is not None:
                kept[name,] = column
            elif inputs := work.inputs(name):
                kept |= inputs
            elif work.may_lack(LABELS if name in LOSS_NAMES else name):
                kept[(name,)] = [None] * work.batch.num_rows
            else:
                raise not_found(name, returned.available, work.field_names())
        return kept

    def _scores(
        self, work: Work, returned: Returned, columns: dict[Path, Cells], loss: RowLoss | None
    ) -> Scores | None:
        found: list[tuple[Path, Cells]] = []
        for role, choice, default in (
            (PREDICTIONS, self._request.predictions, "logits"),
            (TARGETS, self._request.targets, LABELS),
        ):
            name = choice if isinstance(choice, str) else default
            if role in returned.scored:
                options = _under(columns, returned.scored[role])
            elif name == LABELS and LABELS in work.batch:
                options = batch_columns(self._with_targets(work.batch, returned, loss), name)
            elif not (options := work.inputs(name)) and work.may_lack(name):
                return None
            option = f"{role[0].strip('<>')}="
            if not options:
                raise not_found(name, returned.available, work.field_names(), f"the metrics need it, since {option}")
            if len(options) > 1:
                raise BatchError(
                    f"{option} must name one tensor, but it holds {list(map(name_of, options))}.", field=name
                )
            found += options.items()
        (path, predictions), (_, targets) = found
        name = name_of(path)
        tokens = work.batch.placed(IDS)
        counts = tokens[1].layout.shapes[:, 0] if tokens and tokens[1].layout.ndim else None
        may_be_logits = self._request.predictions is None or "logit" in name
        marks = not (isinstance(targets, Ragged) and targets.values.is_floating_point())
        if self._request.targets in (None, LABELS) and (labels := work.batch.placed(LABELS)) is not None:
            marks = marks_ignored(work.batch) or labels[1].present is not None
        return Scores(predictions, targets, counts, name, may_be_logits, None if loss is None else loss.form, marks)

    def _with_targets(self, batch: Batch, returned: Returned, loss: RowLoss | None) -> Batch:
        """The batch with each label at the position of the output that predicts it, as the loss has them."""
        objective, batch = self._engine.objective, batch.copy()
        if returned.scored.get(PREDICTIONS) == ("sequences",):
            return batch
        if hasattr(objective, "targets"):
            batch[LABELS] = objective.targets(batch)
        elif loss is not None and loss.form == NEXT_TOKEN:
            batch[LABELS] = shifted(batch[LABELS], 1)
        return batch

    def _notice(self, message: str) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            warn(message)


def _under(columns: dict[Path, Cells], root: Path) -> dict[Path, Cells]:
    return {path: cells for path, cells in columns.items() if path[: len(root)] == root}


def _size(batch: Batch) -> int:
    return sum(leaf.numel() for _, leaf in walk(batch) if torch.is_tensor(leaf))
