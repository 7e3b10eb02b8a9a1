"""Evaluations that the stock loop runs: on XLA, and where rows have no results of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers

from batchloom.core.adapters import swapped
from batchloom.core.errors import BatchError, NotByRowsError, warn
from batchloom.core.model import ModelInfo
from batchloom.hf.columns import Filtered, TrainerData, is_stream
from batchloom.hf.weighting import LabelCounter
from batchloom.loading.sizes import RowSizer
from batchloom.loading.sources import IndexedRows
from batchloom.running.inputs.collators import for_validation
from batchloom.running.options import Options


def may_run_in_stock_loop(trainer: Any, error: BatchError) -> bool:
    """A row that fails alone for no known reason may be one that the collator skips, or that needs a full batch.

    That is not tried on several ranks, where a row that fails in the stock loop leaves the other ranks waiting.
    """
    is_unexplained = error.row is not None and error.field is None
    return isinstance(error, NotByRowsError) or (is_unexplained and trainer.args.world_size == 1)


def in_stock_loop(
    trainer: Any, loop: Callable[[Any], Any], loader: Any, data: TrainerData | None, given: Options, error: BatchError
) -> Any:
    """If a row was blamed and the stock loop fails too, the error that names the row stands."""
    size = own_size = trainer.args.per_device_eval_batch_size
    unused = {"loss=": given.loss or not given.wants_loss, "keep=": given.keep, "max_tokens=": trainer.max_tokens}
    if data is not None and trainer.max_tokens and (fitting := _rows_that_fit(trainer, data, given)):
        size, unused["max_tokens="] = min(size, fitting), None
    with swapped(trainer.args, per_device_eval_batch_size=size):
        if data is not None and (size != own_size or is_stream(data.rows)):
            loader = _loader_of(trainer, data.rows)
        try:
            output = loop(loader)
        except Exception:
            if isinstance(error, NotByRowsError):
                raise
            raise error from error.__cause__
    notice = "this evaluation is left to the stock loop, where batching can change results"
    if names := [name for name, is_given in unused.items() if is_given]:
        notice += f", and where {' and '.join(names)} did not apply"
    warn(f"{notice}. It ran in batches of {size}. The reason: {error}")
    return output


def one_row_a_step(trainer: Any, loop: Callable[[Any], Any], data: TrainerData, prefix: str) -> Any:
    """Only the stock loop can drive XLA. Each row runs alone in it, and its loss weighs as many labels as it has."""
    counter, step, terms = LabelCounter(trainer), trainer.prediction_step, []

    def weighing(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        count, made = counter.scored(inputs), step(model, inputs, *args, **kwargs)
        if made[0] is not None:
            loss = made[0].float().mean() if count else made[0].new_zeros(()).float()  # A mean of nothing is NaN.
            # It drops the rows that fill the ranks' last step.
            terms.append(trainer.accelerator.gather_for_metrics(torch.stack([loss, loss.new_tensor(count)])[None]))
        return made

    warn("under XLA each device evaluates one row at a time, which is slow, and there are no results by row.")
    collator = Filtered(for_validation(data.collator, ModelInfo.of(trainer.model)), data)
    with (
        swapped(trainer.args, per_device_eval_batch_size=1, average_tokens_across_devices=False),
        swapped(trainer.args, remove_unused_columns=False),
        # The model takes the mean itself: the trainer's count includes the first label for some models, such as GPT-2.
        swapped(trainer, prediction_step=weighing, data_collator=collator, model_accepts_loss_kwargs=False),
    ):
        output = loop(_loader_of(trainer, data.narrowed(None)))
    if terms:
        losses, counts = torch.cat(terms).cpu().double().unbind(1)
        output.metrics[f"{prefix}_loss"] = float(losses @ counts / counts.sum())
    return output


def _loader_of(trainer: Any, rows: Any) -> Any:
    """A stream that has been begun is read in this process, since each worker would repeat its rows."""
    without_workers = {
        "dataloader_num_workers": 0,
        "dataloader_persistent_workers": False,
        "dataloader_prefetch_factor": None,
        "dataloader_multiprocessing_context": None,
    }
    with swapped(trainer.args, **(without_workers if is_stream(rows) else {})):
        return transformers.Trainer.get_test_dataloader(trainer, rows)


def _rows_that_fit(trainer: Any, data: TrainerData, given: Options) -> int | None:
    """Where a collator makes several sequences of a row: how many of the largest rows stay within `max_tokens`.

    The stock loop weighs all batches alike, so they must have one size. Other collators and losses keep the user's
    size, since a smaller batch could be left empty or change the loss.
    """
    if is_stream(data.rows):
        return None
    rows = IndexedRows(data.rows)
    try:
        sizes = RowSizer(Filtered(data.collator, data), given.lengths).measure(rows, 0, len(rows), 0, collate=True)
    except BatchError:
        return None
    sequences, length = sizes.max(axis=0)
    return max(int(trainer.max_tokens // max(sequences * length, 1)), 1) if sequences > 1 else None
