"""A batch's results put together: the kept outputs and inputs, its totals, and what the metrics get."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, IGNORE, LABEL_ALIASES, LABELS
from batchloom.batching.objectives.base import Objective, shifted
from batchloom.batching.objectives.causal import CausalLM
from batchloom.core.errors import BatchError, option, warn
from batchloom.core.layout import Layout, offsets_of
from batchloom.core.model import ModelInfo
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, name_of
from batchloom.results.chunk import FIELDS, HASHES, LOSSES, PREDICTIONS, TARGETS, Cells, Chunk, as_cells, side_by_side
from batchloom.results.scoring.metric_inputs import Scores
from batchloom.results.scoring.metrics import LOG_PROBS
from batchloom.running.inputs.collators import CollatorInfo
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.options import Options
from batchloom.running.scoring.loss import LOSS_NAMES, NEXT_TOKEN, RowLoss, Terms, loss_column, marks_ignored
from batchloom.running.scoring.totals import TOTALS, Totals
from batchloom.running.unbatch.outputs import BARE, find, is_cache, is_empty, not_found, plain


@dataclass
class Returned:
    """The outputs of a step that are needed.

    `kept` maps each name in `keep` to its path in `outputs`. `scored` does so for the predictions and the targets.
    """

    outputs: dict[Path, Any]
    kept: dict[str, Path]
    scored: dict[Path, Path]
    available: list[str]
    terms: Terms = field(default_factory=dict)
    logits: dict[int, Any] = field(default_factory=dict)


def wanted_outputs(returned: Any, named: Mapping[Any, Any], batch: Batch, options: Options) -> Returned:
    """The outputs that are kept or scored. Only they leave the device."""
    outputs = {name: value for name, value in named.items() if not is_empty(value)}
    wanted = Returned({}, {}, {}, list(map(str, outputs)))
    unnamed = [name for name, value in outputs.items() if name != "loss" and not is_cache(value)]
    for name in unnamed if options.keep is None else options.keep:
        if (
            (name != "loss" or not options.wants_loss)
            and (found := find(outputs, name)) is not None
            and not is_empty(found[1])
        ):
            wanted.kept[name] = found[0]
            wanted.outputs[found[0]] = plain(found[1], caches=options.keep is not None)
    if options.wants_scores:
        default = next((name for name in ("logits", BARE, "predictions", "sequences") if name in outputs), None)
        default = default or (unnamed[0] if len(unnamed) == 1 else None)
        for role, choice in ((PREDICTIONS, options.predictions or default), (TARGETS, options.targets)):
            if found := (role, choice(returned, batch)) if callable(choice) else find(outputs, choice or ""):
                wanted.scored[role] = found[0]
                wanted.outputs[found[0]] = found[1]
    return wanted


class Assembler:
    def __init__(self, model: ModelInfo, collator: CollatorInfo, options: Options) -> None:
        self._options, self._objective, self._prompt_tokens = options, collator.objective, model.prompt_tokens
        self._scores_language = isinstance(collator.objective, Objective) or model.head is not None
        self._optional = {name for name, given in collator.fields.items() if given.may_be_absent}
        self._left_out: set[Path] = set()

    def without(self, columns: dict[Path, Cells], per_batch: list[Path]) -> dict[Path, Cells]:
        if not self._left_out.issuperset(per_batch):
            self._left_out.update(per_batch)
            warn(f"left out the outputs {list(map(name_of, per_batch))}, which have no axis of rows.")
        return {path: cells for path, cells in columns.items() if path not in per_batch}

    def chunk(
        self,
        batch: PreparedBatch,
        returned: Returned,
        columns: dict[Path, Cells],
        loss: RowLoss | None,
        window: tuple[int, int] | None,
    ) -> Chunk:
        totals = Totals.of(batch.axes, loss, self._scores_language, window)
        kept = self._kept(batch, returned, columns, loss)
        if loss is not None and "log_prob" not in returned.kept and isinstance(sums := kept.get(("log_prob",)), Ragged):
            # An empty sum is 0, which would be the best score there is.
            lost = self._lost_targets(batch, loss)
            sums.values[lost] = math.nan
            totals.note_unscored([batch.row_ids[position] for position in lost])
        chunk = Chunk(np.array(batch.row_ids, np.int64), kept, {TOTALS: totals.to_json()})
        if batch.hashes:
            chunk.columns[HASHES], chunk.notes[FIELDS] = side_by_side(*batch.hashes.values()), list(batch.hashes)
        if self._options.may_compare and loss is not None:
            chunk.columns[LOSSES] = side_by_side(loss.sums.numpy(), loss.weights.numpy())
        if self._options.wants_scores and (scores := self._scores(batch, returned, columns, loss)) is not None:
            scores.attach(chunk)
        elif self._options.log_probs_suffice and not self._may_lack(batch, LABELS):
            self._log_probs(batch, returned, loss).attach(chunk)
        return chunk

    def _lost_targets(self, batch: PreparedBatch, loss: RowLoss) -> list[int]:
        """The rows that were cut, or that a mask leaves without a target, and that now have nothing to score."""
        empty = (loss.weights == 0).nonzero()[:, 0].tolist()
        if not empty or not isinstance(self._objective, CausalLM):
            return [position for position in empty if position in batch.batch.truncated_rows]
        return [position for position in empty if batch.axes.lengths(((IDS,), 0))[position] > 1]

    def _may_lack(self, batch: PreparedBatch, name: str) -> bool:
        """Whether the field is optional, so that a whole batch may be without it."""
        names = (name, *LABEL_ALIASES) if name == LABELS else (name,)
        return name not in batch.batch and not self._optional.isdisjoint(names)

    def _kept(
        self, batch: PreparedBatch, returned: Returned, columns: dict[Path, Cells], loss: RowLoss | None
    ) -> dict[Path, Cells]:
        kept: dict[Path, Cells] = {}
        for name in returned.kept if self._options.keep is None else self._options.keep:
            if name in returned.kept:
                kept |= _under(columns, returned.kept[name])
            elif name in LOSS_NAMES and loss is not None and (column := loss_column(name, loss)) is not None:
                kept[name,] = column
            elif inputs := batch.field(name):
                kept |= inputs
            elif self._may_lack(batch, LABELS if name in LOSS_NAMES else name):
                kept[(name,)] = [None] * len(batch)
            elif name in LOSS_NAMES and loss is not None:
                raise BatchError(
                    f"{option('keep')} names it, but the loss is not a plain cross-entropy of the logits. "
                    "For a language model, give the collator an objective, such as CausalLM().",
                    field=name,
                )
            else:
                raise not_found(name, returned.available, batch.field_names(), option("keep"))
        return kept

    def _scores(
        self, batch: PreparedBatch, returned: Returned, columns: dict[Path, Cells], loss: RowLoss | None
    ) -> Scores | None:
        found: list[tuple[Path, Cells]] = []
        for role, choice, default in (
            (PREDICTIONS, self._options.predictions, "logits"),
            (TARGETS, self._options.targets, LABELS),
        ):
            name = choice if isinstance(choice, str) else default
            if role == TARGETS and not callable(choice) and name == name_of(found[0][0]):
                candidates = self._other_than_predictions(batch, returned, name)
            elif role in returned.scored:
                candidates = _under(columns, returned.scored[role])
            elif name == LABELS and LABELS in batch.batch:
                candidates = batch.collated_field(self._with_targets(batch.batch, returned, loss), name)
            elif not (candidates := batch.field(name)) and self._may_lack(batch, name):
                return None
            asked_by = f"{role[0].strip('<>')}="
            if not candidates:
                raise not_found(name, returned.available, batch.field_names(), f"the metrics need it, since {asked_by}")
            if len(candidates) > 1:
                problem = f"{asked_by} must name one tensor, but it holds {list(map(name_of, candidates))}."
                raise BatchError(problem, field=name)
            found += candidates.items()
        (path, predictions), (_, targets) = found
        name, predictions = name_of(path), self._after_prompt(predictions, targets)
        tokens = batch.axes.placements.get((IDS,))
        counts = tokens.layout.shapes[:, 0] if tokens and tokens.layout.ndim else None
        may_be_logits = self._options.predictions is None or "logit" in name
        marks = not (isinstance(targets, Ragged) and targets.values.is_floating_point())
        if self._options.targets in (None, LABELS) and (labels := batch.axes.placements.get((LABELS,))) is not None:
            marks = marks_ignored(batch.batch) or labels.present is not None
        form = None if loss is None else loss.form
        return Scores(predictions, targets, counts, name, may_be_logits, form, marks, self._queries(batch))

    def _queries(self, batch: PreparedBatch) -> Cells | None:
        if (name := self._options.queries) is None:
            return None
        if len(found := batch.field(name)) != 1:
            raise BatchError(f"{option('queries')} must name one of the input fields {batch.field_names()}.", name)
        return next(iter(found.values()))

    def _after_prompt(self, predictions: Cells, targets: Cells) -> Cells:
        """A tuned prompt's positions come first in the logits, and have no targets."""
        if self._prompt_tokens and all(isinstance(own, Ragged) and own.layout.ndim for own in (predictions, targets)):
            rows = [predictions[row] for row in range(len(predictions))]
            if all(len(own) == len(targets[row]) + self._prompt_tokens for row, own in enumerate(rows)):
                return as_cells([own[self._prompt_tokens :] for own in rows])
        return predictions

    def _other_than_predictions(self, batch: PreparedBatch, returned: Returned, name: str) -> dict[Path, Cells]:
        """Where the predictions and the targets have one name, the first are an output and the second an input."""
        if PREDICTIONS in returned.scored and (given := batch.field(name)):
            return given
        raise BatchError(
            "predictions= and targets= both name it, so the metrics would compare it with itself. The outputs are "
            f"{returned.available} and the input fields are {batch.field_names()}. Name one of each.",
            field=name,
        )

    def _log_probs(self, batch: PreparedBatch, returned: Returned, loss: RowLoss | None) -> Scores:
        """The scored targets, and the log-probability of each."""
        form = NEXT_TOKEN if loss is not None and loss.form == NEXT_TOKEN else "cross-entropy"
        if (term := returned.terms.get(getattr(self._objective, "loss_form", form))) is None:
            raise BatchError("Perplexity needs a token id in the labels for each position of the logits.", LABELS)
        labels, placement = self._with_targets(batch.batch, returned, loss).placed(LABELS)  # type: ignore[misc]
        own = placement.extract(labels)
        scored = own.values != IGNORE
        layout = Layout(np.diff(offsets_of(scored.numpy())[own.offsets])[:, None])
        log_probs, targets = Ragged(-term[0][term[1]], layout), Ragged(own.values[scored].long(), layout)
        return Scores(log_probs, targets, None, LOG_PROBS, False, None)

    def _with_targets(self, batch: Batch, returned: Returned, loss: RowLoss | None) -> Batch:
        """The batch with each label at the position of the output that predicts it, as the loss has them."""
        batch = batch.copy()
        if returned.scored.get(PREDICTIONS) == ("sequences",):
            return batch
        if hasattr(self._objective, "targets"):
            batch[LABELS] = self._objective.targets(batch)
        elif loss is not None and loss.form == NEXT_TOKEN:
            batch[LABELS] = shifted(batch[LABELS], 1)
        return batch


def _under(columns: dict[Path, Cells], root: Path) -> dict[Path, Cells]:
    return {path: cells for path, cells in columns.items() if path[: len(root)] == root}
