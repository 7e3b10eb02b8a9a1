"""The default step for a language-model objective: each position's loss, in little memory, for rows of any length."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, IGNORE, LABELS
from batchloom.batching.objectives.base import Objective
from batchloom.core.compare import agree, is_half
from batchloom.core.errors import BatchError, require_positive
from batchloom.core.model import context_length, unwrap
from batchloom.running.forward import Forward
from batchloom.running.loss import LOSS_NAMES, Terms, log_normaliser, log_probabilities, loss_terms
from batchloom.running.outputs import named_outputs
from batchloom.running.row_loss import row_loss
from batchloom.running.transfer import Transfer
from batchloom.running.vocabulary_head import HeadDiffersError, run_without_head
from batchloom.running.windows import causal_windows, crop, masked_windows

_TRIAL_TOKENS = 16


def window_size(model: Any, objective: Objective, context: int | None, stride: int | None) -> tuple[int, int] | None:
    """The context and the stride for long rows, or `None` if rows cannot be or need not be cut into windows."""
    require_positive(context=context, stride=stride)
    context = context or context_length(model)
    if context is None or objective.has_decoder:
        return None
    if context < 3 or (stride is not None and stride >= context):
        raise BatchError(f"windows must overlap, but the stride is {stride} and the context {context}. Lower stride=.")
    return context, stride or context // 2


class LanguageStep:
    """Gives a batch's outputs and its loss terms.

    Args:
        kept: The names that the caller keeps, or `None` if it needs every output, as metrics may.
    """

    def __init__(
        self, forward: Forward, objective: Objective, window: tuple[int, int] | None, kept: Collection[str] | None
    ) -> None:
        self._forward, self._objective, self.window = forward, objective, window
        self._kept = None if kept is None else {name.partition(".")[0] for name in kept}
        needs_logits = self._kept is None or "logits" in self._kept
        self._slices_head: bool | None = False if needs_logits else None

    def __call__(self, model: Any, batch: Batch) -> tuple[Any, Terms]:
        if LABELS not in batch:
            return self._forward(model, batch), {}
        if self._slices_head is None:
            self._slices_head = self._try_sliced_head(model, batch)
        if long_rows := self.long_rows(batch):
            return {}, self._by_windows(model, batch, long_rows)
        if self._slices_head:
            try:
                return self._sliced(model, batch, self._objective.targets(batch))
            except HeadDiffersError:
                self._slices_head = False
        returned = self._forward(model, batch)
        return returned, loss_terms(returned, named_outputs(returned), batch, None, self._objective)

    def long_rows(self, batch: Batch) -> list[int]:
        tokens = batch.known_placements.get((IDS,))
        if self.window is None or tokens is None:
            return []
        return [int(row) for row in (tokens.layout.shapes[:, 0] > self.window[0]).nonzero()[0]]

    def _unlabelled(self, model: Any, batch: Batch) -> dict[str, Any]:
        batch = batch.copy()
        del batch[LABELS]
        return named_outputs(self._forward(model, batch))

    def _sliced(self, model: Any, batch: Batch, targets: torch.Tensor) -> tuple[dict[str, Any], Terms]:
        head = unwrap(model).get_output_embeddings()
        outputs, losses = run_without_head(head, lambda: self._unlabelled(model, batch), targets)
        return outputs, {self._objective.loss_form: (losses, targets != IGNORE)}

    def _try_sliced_head(self, model: Any, batch: Batch) -> bool | None:
        """Whether the sliced head gives the plain forward's loss on a few tokens; `None` if none is scored here."""
        if unwrap(model) is not model and type(model).__name__ == "OptimizedModule":
            return False  # Hooks would make it compile again for every batch.
        rows = (batch.select([position], multiple_of=1) for position in range(batch.num_rows))
        row = next((row for row in rows if (self._objective.targets(row) != IGNORE).any()), None)
        if row is None:
            return None
        first = int((self._objective.targets(row) != IGNORE).nonzero()[0, 1])
        places = range(max(first - _TRIAL_TOKENS // 2, 0), row[LABELS].shape[1])[:_TRIAL_TOKENS]
        trial = crop(row, list(places), self._objective.has_decoder)
        to_host = Transfer(torch.device("cpu"), None).to_host
        try:
            outputs = named_outputs(self._forward(model, trial))
            plain = row_loss(to_host(loss_terms(outputs, outputs, trial, None, self._objective))(), trial)
            sliced = row_loss(to_host(self._sliced(model, trial, self._objective.targets(trial))[1])(), trial)
        except Exception:  # Whatever is wrong with the model or the rows will show on the plain path.
            return False
        if plain is None or sliced is None or plain.form != sliced.form:
            return False
        return agree(sliced.sums, plain.sums, half=is_half(next(model.parameters())))

    def _by_windows(self, model: Any, batch: Batch, long_rows: list[int]) -> Terms:
        assert self.window is not None
        context, stride = self.window
        lengths = batch.known_placements[IDS,].layout.shapes[:, 0].tolist()
        inputs = {(placement.source or path)[0] for path, placement in batch.known_placements.items()}
        if self._kept is None or self._kept - {*LOSS_NAMES, *inputs, *(path[0] for path, _ in batch.meta.columns())}:
            raise BatchError(
                f"{lengths[long_rows[0]]} tokens, but the model's context is {context}. Such a row is scored by a "
                "sliding window, which gives its loss and log-probabilities but no other output. "
                "Keep only those, or cut the rows first with chunk().",
                field=IDS,
                position=long_rows[0],
            )
        losses = torch.zeros(len(lengths), max(lengths), device=batch[IDS].device)
        counts = torch.zeros_like(losses, dtype=torch.bool)
        for position, length in enumerate(lengths):
            row = batch.select([position], multiple_of=1)
            targets = self._objective.targets(row)
            counts[position, :length] = targets[0] != IGNORE
            if self._objective.shift:
                windows = causal_windows(length, context, stride)
            else:
                special_ids = getattr(self._objective, "special_ids", None) or ()
                special_ids = set(special_ids) - {getattr(self._objective, "mask_id", None)}
                windows = masked_windows(row[IDS][0].tolist(), context, stride, special_ids)
            for seen, scored in windows if length else ():
                index = torch.tensor(seen, device=targets.device)
                here = torch.where((index >= scored.start) & (index < scored.stop), targets[:, index], IGNORE)
                if (here != IGNORE).any():
                    found = self._window_losses(model, crop(row, seen), here)
                    losses[position, index] += torch.where(here != IGNORE, found, 0)[0].to(losses.dtype)
        return {self._objective.loss_form: (losses, counts)}

    def _window_losses(self, model: Any, window: Batch, targets: torch.Tensor) -> torch.Tensor:
        if self._slices_head:
            try:
                return self._sliced(model, window, targets)[1][self._objective.loss_form][0]  # type: ignore[no-any-return]
            except HeadDiffersError:
                self._slices_head = False
        outputs = self._unlabelled(model, window)
        logits = outputs["logits"] if "logits" in outputs else next(iter(outputs.values()))
        return -log_probabilities(logits, targets, log_normaliser(logits))
