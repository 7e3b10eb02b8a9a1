"""The executor for a language-model objective: each position's loss, in little memory, for rows of any length."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.media import media_in
from batchloom.batching.names import DECODER, IDS, IGNORE, LABELS, MASK
from batchloom.batching.objectives.base import Objective
from batchloom.batching.packing import PACK_ITEMS
from batchloom.batching.placement import Placement
from batchloom.core.compare import agree
from batchloom.core.errors import BatchError, option, phrase, require_positive
from batchloom.core.model import ModelInfo
from batchloom.running.executors.assembly import Returned
from batchloom.running.executors.base import Logits, Rows
from batchloom.running.executors.device import Transfer
from batchloom.running.executors.forward import ForwardExecutor, note_logits
from batchloom.running.executors.model_call import ModelCall, requests_for
from batchloom.running.executors.vocabulary_head import Head, HeadDiffersError, TargetScores, own_positions
from batchloom.running.inputs.collators import CollatorInfo
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.options import Options
from batchloom.running.scoring.loss import (
    GREEDY,
    LOSS_NAMES,
    MISSES,
    Terms,
    log_normaliser,
    log_probabilities,
    loss_terms,
    row_loss,
)
from batchloom.running.unbatch.outputs import CACHE_NAMES, named_outputs

_TRIAL_TOKENS = 16


class LanguageExecutor(ForwardExecutor):
    """Where the logits are not needed, it runs the vocabulary head on the scored positions only."""

    step: ModelCall

    def __init__(
        self, model: ModelInfo, collator: CollatorInfo, options: Options, step: ModelCall, transfer: Transfer
    ) -> None:
        super().__init__(model, collator, options, step, transfer)
        self.objective: Objective = collator.objective
        self.window = None if self.objective.has_decoder else window_size(model, options)
        needs_all = options.wants_scores or options.keep is None
        self._kept = None if needs_all else {name.partition(".")[0] for name in options.keep or ()}
        # Hooks would make a compiled model compile again for every batch.
        may_slice = (
            model.head is not None and not model.is_compiled and not needs_all and "logits" not in (self._kept or ())
        )
        self._slices_head: bool | None = None if may_slice else False
        self._finds_misses = GREEDY in options.names
        self.head = Head(model, self._finds_misses)

    # For the executor that shares prefixes.

    @property
    def needs_only_scores(self) -> bool:
        kept = self._kept or set()
        return self._slices_head is not False and kept.isdisjoint(CACHE_NAMES) and not requests_for(self.model, kept)

    def needs_only_tokens(self, fields: set[str]) -> bool:
        """Whether the model takes no other of these fields, and all that is kept is among them or is a score."""
        own = {IDS, MASK, LABELS}
        roots = {name.partition(".")[0] for name in fields} | {*self.collator.fields}
        return not any(map(self.step.passes, fields - own)) and (self._kept or set()) <= {*LOSS_NAMES, *own, *roots}

    def slices_head(self, row: PreparedBatch) -> bool:
        if self._slices_head is None:
            self._slices_head = self._try_sliced_head(self.transfer.to_device(row.inputs()))
        return bool(self._slices_head)

    def rows_of(self, batch: PreparedBatch, terms: Terms) -> Rows:
        return self._finish(batch, lambda: Returned({}, {}, {}, [], terms))

    # Running a batch.

    def call(self, batch: Batch, logits: dict[int, Logits] | None) -> tuple[Any, Terms | None]:
        if LABELS not in batch:
            return super().call(batch, logits)[0], {}
        with self.kernels():
            if self._slices_head is None:
                self._slices_head = self._try_sliced_head(batch)
            if long_rows := self._long_rows(batch):
                return {}, self._by_windows(batch, long_rows)
            try:
                if self._slices_head:
                    return self._sliced(batch, self.objective.targets(batch), logits)
            except HeadDiffersError:
                self._slices_head = False
        if logits:
            logits.clear()
        return self._without_balancing(super().call(batch, logits)[0]), None

    def _without_balancing(self, returned: Any) -> Any:
        """A mixture of experts adds to its loss how unevenly the batch used them, which is no part of the objective."""
        outputs = named_outputs(returned)
        adds = self.model.has_experts and any(str(name).endswith(("aux_loss", "z_loss")) for name in outputs)
        return {name: value for name, value in outputs.items() if name != "loss"} if adds else returned

    def _long_rows(self, batch: Batch) -> list[int]:
        tokens = batch.known_placements.get((IDS,))
        if self.window is None or tokens is None:
            return []
        return [int(row) for row in (tokens.layout.shapes[:, 0] > self.window[0]).nonzero()[0]]

    def _unlabelled(self, batch: Batch) -> dict[str, Any]:
        batch = batch.copy()
        del batch[LABELS]
        return named_outputs(self.step(self.model.model, batch))

    def _sliced(
        self, batch: Batch, targets: torch.Tensor, logits: dict[int, Logits] | None = None
    ) -> tuple[dict[str, Any], Terms]:
        with ExitStack() as hooks:
            if logits is not None:  # The head's input stands in for the logits, which are never made.
                hook = self.model.head.register_forward_pre_hook(lambda _, states: note_logits(states, batch, logits))
                hooks.enter_context(hook)
            outputs, states = self.head.inputs(lambda: self._unlabelled(batch))
        states, scored = own_positions(states, targets), targets != IGNORE
        if states.shape[:-1] != targets.shape:
            raise HeadDiffersError
        return outputs, self.terms(self.head.scores(states[scored.to(states.device)], targets[scored]), scored)

    def terms(self, scores: TargetScores, scored: torch.Tensor) -> Terms:
        """The scores of the targets, each in its place."""

        def placed(values: torch.Tensor) -> torch.Tensor:
            everywhere = torch.zeros(scored.shape, dtype=values.dtype, device=scored.device)
            everywhere[scored] = values.to(scored.device)
            return everywhere

        terms: Terms = {self.objective.loss_form: (placed(scores.losses), scored)}
        return terms | ({} if scores.misses is None else {MISSES: placed(scores.misses)})

    def _try_sliced_head(self, batch: Batch) -> bool | None:
        """Whether the sliced head gives the plain forward's loss on a few tokens; `None` if none is scored here."""
        rows = (batch.select([position], multiple_of=1) for position in range(batch.num_rows))
        row = next((row for row in rows if (self.objective.targets(row) != IGNORE).any()), None)
        if row is None:
            return None
        first = int((self.objective.targets(row) != IGNORE).nonzero()[0, 1])
        places = range(max(first - _TRIAL_TOKENS // 2, 0), row[LABELS].shape[1])[:_TRIAL_TOKENS]
        trial = crop(row, list(places), self.objective.has_decoder)
        for name in media_in(row):  # A few tokens do not hold a picture's placeholders, and the head needs none.
            del trial[name]
        to_cpu = Transfer(torch.device("cpu"), None).to_cpu
        try:
            outputs = named_outputs(self._without_balancing(self.step(self.model.model, trial)))
            terms = loss_terms(outputs, outputs, trial, None, self.objective, self.model.shifts_labels)
            plain = row_loss(to_cpu(terms)(), trial)
            sliced = row_loss(to_cpu(self._sliced(trial, self.objective.targets(trial))[1])(), trial)
        except Exception:  # Whatever is wrong with the model or the rows will show on the plain path.
            return False
        if plain is None or sliced is None or plain.form != sliced.form:
            return False
        return agree(sliced.sums, plain.sums, half=self.transfer.is_coarse(self.model))

    def _by_windows(self, batch: Batch, long_rows: list[int]) -> Terms:
        assert self.window is not None
        context, stride = self.window
        lengths = batch.known_placements[IDS,].layout.shapes[:, 0].tolist()
        inputs = {(placement.source or path)[0] for path, placement in batch.known_placements.items()}
        if self._kept is None or self._kept - {*LOSS_NAMES, *inputs, *(path[0] for path, _ in batch.meta.columns())}:
            raise BatchError(
                f"{lengths[long_rows[0]]} tokens, but the model's context is {context}. Such a row is scored by a "
                "sliding window, which gives its loss and log-probabilities but no other output. "
                f"Keep only those, or {phrase('cut the rows first with chunk()')}.",
                field=IDS,
                position=long_rows[0],
            )
        losses = torch.zeros(len(lengths), max(lengths), device=batch[IDS].device)
        counts, misses = (torch.zeros_like(losses, dtype=torch.bool) for _ in range(2))
        for position, length in enumerate(lengths):
            row = batch.select([position], multiple_of=1)
            if length > context and (media := media_in(row)):
                raise BatchError(
                    f"{length} tokens, but the model's context is {context}, and a sliding window would cut through "
                    f"the placeholders of its {media[0]}. Cut the row's text, with encode(max_length=).",
                    field=IDS,
                    position=position,
                )
            targets = self.objective.targets(row)
            counts[position, :length] = targets[0] != IGNORE
            if self.objective.shift:
                windows = causal_windows(length, context, stride)
            else:
                special_ids = getattr(self.objective, "special_ids", None) or ()
                special_ids = set(special_ids) - {getattr(self.objective, "mask_id", None)}
                windows = masked_windows(row[IDS][0].tolist(), context, stride, special_ids)
            for seen, scored in windows if length else ():
                index = torch.tensor(seen, device=targets.device)
                here = torch.where((index >= scored.start) & (index < scored.stop), targets[:, index], IGNORE)
                if (here != IGNORE).any():
                    terms = self._token_terms(crop(row, seen), here)
                    losses[position, index] += terms[self.objective.loss_form][0][0].to(losses.dtype)
                    if self._finds_misses:
                        misses[position, index] |= terms[MISSES][0]
        return {self.objective.loss_form: (losses, counts)} | ({MISSES: misses} if self._finds_misses else {})

    def _token_terms(self, batch: Batch, targets: torch.Tensor, noted: dict[int, Logits] | None = None) -> Terms:
        """The terms for these targets, whatever the model's own loss is."""
        if self._slices_head:
            try:
                return self._sliced(batch, targets, noted)[1]
            except HeadDiffersError:
                self._slices_head = False
        outputs, scored = self._unlabelled(batch), targets != IGNORE
        logits = own_positions(outputs["logits"] if "logits" in outputs else next(iter(outputs.values())), targets)
        if noted is not None:
            noted.clear()
            note_logits(logits, batch, noted)
        losses = -log_probabilities(logits, targets, log_normaliser(logits))
        misses = (logits.argmax(-1) != targets)[scored] if self._finds_misses else None
        return self.terms(TargetScores(losses[scored], misses), scored)


def window_size(model: ModelInfo, options: Options) -> tuple[int, int] | None:
    """The context and the stride for long rows, or `None` if no row is too long."""
    require_positive(context=options.context, stride=options.stride)
    context, stride = options.context or model.context, options.stride
    if context is None:
        return None
    if context < 3 or (stride is not None and stride >= context):
        problem = f"windows must overlap, but the stride is {stride} and the context {context}."
        raise BatchError(f"{problem} Lower {option('stride')}.")
    return context, stride or context // 2


class Window(NamedTuple):
    """The positions of the row that the model sees, and those that are scored here and in no other window."""

    seen: list[int]
    scored: range


def causal_windows(length: int, context: int, stride: int) -> Iterator[Window]:
    """A window starts every `stride` tokens, and scores the tokens that the one before did not reach."""
    start, done = 0, 1
    while done < length:
        stop = min(start + context, length)
        yield Window(list(range(start, stop)), range(done - 1, stop - 1))
        start, done = start + stride, stop


def masked_windows(ids: list[int], context: int, stride: int, special_ids: Collection[int]) -> Iterator[Window]:
    """Each window has the row's opening and closing special tokens, and scores its middle: that sees both sides."""
    first, last = int(ids[0] in special_ids), len(ids) - int(ids[-1] in special_ids)
    room = context - first - (len(ids) - last)
    stride = min(stride, room)
    start, done = first, 0
    while done < len(ids):
        stop = min(start + room, last)
        until = len(ids) if stop == last else stop - (room - stride) // 2
        yield Window([*range(first), *range(start, stop), *range(last, len(ids))], range(done, until))
        start, done = start + stride, until


def crop(row: Batch, places: list[int], decoder_only: bool = False) -> Batch:
    """A batch of one row, with its sequences (or just its decoder's) reduced to these places. Positions start anew."""
    placed = row.placements()
    length = placed[LABELS if decoder_only else IDS,][1].widths[0]
    cropped = Batch({name: value for name, value in row.items() if name not in PACK_ITEMS})
    cropped.meta = row.meta
    for (name, *inside), (tensor, placement) in placed.items():
        if (axis := placement.sequence_axis) is None or inside or name not in cropped:
            continue
        if name in (LABELS, *DECODER) if decoder_only else placement.widths[axis] == length:
            for own in placement.sequence_axes:
                tensor = tensor.index_select(own + 1, torch.tensor(places, device=tensor.device))
            cropped[str(name)] = tensor
    made = (path for path, (_, placement) in placed.items() if placement.derived and len(path) == 1)
    for path in (path for path in made if path[0] in cropped):
        cropped.known_placements[path] = Placement.whole(cropped[str(path[0])]).but(derived=True)
    return cropped
