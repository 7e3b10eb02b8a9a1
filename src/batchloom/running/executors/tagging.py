"""The executor for a model with an output for each token, whose rows may be longer than its context."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import is_dataclass
from typing import Any

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, LABELS
from batchloom.batching.objectives.base import Objective
from batchloom.core.errors import BatchError, option
from batchloom.core.model import ModelInfo
from batchloom.core.tree import Path, map_leaves, name_of, split_except_numbers, walk
from batchloom.running.executors.base import Logits
from batchloom.running.executors.device import Transfer
from batchloom.running.executors.forward import ForwardExecutor
from batchloom.running.executors.language import crop, masked_windows, window_size
from batchloom.running.executors.model_call import ReadingStep
from batchloom.running.inputs.collators import CollatorInfo
from batchloom.running.inputs.prepared import PreparedBatch
from batchloom.running.options import Options, Step
from batchloom.running.scoring.loss import Terms, loss_terms, row_loss
from batchloom.running.unbatch.outputs import BARE, is_cache, named_outputs


def tags_in_windows(model: ModelInfo, collator: CollatorInfo, options: Options) -> bool:
    """If asked to, or for a tagger that is sure to fail on a long row and whose special tokens are known."""
    if model.is_encoder_decoder or isinstance(collator.objective, Objective):
        return False
    is_tagger = options.step is None and type(model.inner).__name__.endswith("ForTokenClassification")
    is_needed = is_tagger and model.has_position_table and collator.tokenizer is not None
    return is_needed or options.context is not None or options.stride is not None


class TaggingExecutor(ForwardExecutor):
    """A long row runs a window at a time. Each token's outputs come from the window in whose middle it lies."""

    def __init__(
        self, model: ModelInfo, collator: CollatorInfo, options: Options, step: Step, transfer: Transfer
    ) -> None:
        super().__init__(model, collator, options, step, transfer)
        self.window = window_size(model, options)
        if self.window is None and options.stride is not None:
            raise BatchError(f"{option('stride')} needs {option('context')}, since the model does not state one.")
        in_text = {getattr(collator.tokenizer, f"{kind}_token_id", None) for kind in ("unk", "mask")}
        self._special_ids = set(getattr(collator.tokenizer, "all_special_ids", ())) - in_text
        self._forward = step.forward if isinstance(step, ReadingStep) else step
        self._by_token: set[Path] | None = None

    def _are_long(self, batch: Batch) -> list[bool]:
        tokens = batch.placed(IDS)
        if self.window is None or tokens is None or tokens[1].layout.ndim != 1:
            return [False] * batch.num_rows
        return (tokens[1].layout.shapes[:, 0] > self.window[0]).tolist()  # type: ignore[no-any-return]

    def groups(self, batch: PreparedBatch) -> Sequence[Hashable] | None:
        """The check leaves out a batch with a long row, so no other row may run beside one."""
        others = super().groups(batch) or [None] * len(batch)
        return [(others[row], is_long * (row + 1)) for row, is_long in enumerate(self._are_long(batch.batch))]

    def call(self, batch: Batch, logits: dict[int, Logits] | None) -> tuple[Any, Terms | None]:
        if not any(are_long := self._are_long(batch)):
            return super().call(batch, logits)
        with self.kernels():
            alone = [Batch.select(batch, [row], multiple_of=1) for row in range(batch.num_rows)]
            if self._by_token is None:
                self._by_token = self._find_by_token(alone[are_long.index(True)])
            rows = [self._by_windows(row, self._by_token) for row in alone]
        first, width = rows[0][0], batch[IDS].shape[1]

        def joined(path: Path, _: Any) -> torch.Tensor | None:
            if path not in rows[0][1]:
                return None
            own = [outputs[path] for _, outputs in rows]
            return torch.stack([torch.cat([row, row.new_zeros(width - len(row), *row.shape[1:])]) for row in own])

        returned = map_leaves(joined, first, split_except_numbers)
        if is_dataclass(first) and type(returned) is dict:  # A ModelOutput, which the user's code reads by attribute.
            returned = type(first)(**returned)  # type: ignore[misc]
        return self.step.after(returned, batch) if isinstance(self.step, ReadingStep) else returned, None

    def _by_windows(self, row: Batch, by_token: set[Path]) -> tuple[Any, dict[Path, torch.Tensor]]:
        """What the step returns for one of the windows, and the whole row's value of each output by token."""
        assert self.window is not None
        parts: dict[Path, list[torch.Tensor]] = {}
        for seen, scored in masked_windows(row[IDS][0].tolist(), *self.window, self._special_ids):
            returned = self._forward(self.model.model, window := crop(row, seen))
            self._require_plain_loss(returned, window)
            own = [place for place, position in enumerate(seen) if position in scored]
            for path, leaf in walk(returned, split_except_numbers):
                if path in by_token:
                    parts.setdefault(path, []).append(leaf[0, own])
        return returned, {path: torch.cat(own) for path, own in parts.items()}

    def _find_by_token(self, row: Batch) -> set[Path]:
        """A window with one token less tells an axis of tokens from one that is as long by chance."""
        assert self.window is not None
        seen = list(range(self.window[0]))
        returned, other = (self._forward(self.model.model, crop(row, places)) for places in (seen, seen[:-1]))
        leaves, shorter = (dict(walk(own, split_except_numbers)) for own in (returned, other))
        by_token = {
            path
            for path, leaf in leaves.items()
            if torch.is_tensor(leaf) and leaf.shape[:2] == (1, len(seen))
            if getattr(shorter.get(path), "shape", None) == (1, len(seen) - 1, *leaf.shape[2:])
        }
        names = named_outputs(returned).keys()
        needed = {"logits", BARE, *(name.partition(".")[0] for name in self.options.names)}
        for path, leaf in leaves.items():
            name = path[0] if path and path[0] in names else BARE
            is_needed = name in needed or (self.options.keep is None and not is_cache(leaf))
            if path not in by_token and leaf is not None and name != "loss" and is_needed:
                raise BatchError(
                    f"{row[IDS].shape[1]:,} tokens, but the context is {len(seen):,}. Such a row runs in windows, "
                    f"which give only outputs with one entry for each token, and {name_of(path) or BARE!r} is not "
                    "one. Keep only those, or cut the row.",
                    field=IDS,
                    row=row.row_ids[0] if row.row_ids else None,
                )
        return by_token

    def _require_plain_loss(self, returned: Any, window: Batch) -> None:
        """The row's loss will be the cross-entropy of its joined logits, which must be what the model's own is."""
        outputs = named_outputs(returned)
        if not self.options.wants_loss or self.options.loss is not None or outputs.get("loss") is None:
            return
        terms = loss_terms(returned, outputs, window, None, None, self.model.shifts_labels)
        loss = row_loss(Transfer(torch.device("cpu"), None).to_cpu(terms)(), window)
        if loss is None or (loss.form != "cross-entropy" and loss.weights.any()):
            raise BatchError(
                "a row that runs in windows has a loss only if that is each token's plain cross-entropy, and this "
                f"model's is not. Pass a function as {option('loss')}, or {option('loss', False)}.",
                field=LABELS,
            )
