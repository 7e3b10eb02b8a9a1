"""Finding the row that makes a step fail."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, IGNORE, LABELS
from batchloom.core.errors import BatchError, count
from batchloom.core.model import config_value, context_length, label_count, placeholder_ids, unwrap, vocabulary_size
from batchloom.running.forward import StepError


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    text = str(error) if isinstance(error, RuntimeError) else ""
    return "out of memory" in text or "can't allocate memory" in text


def blame(run: Callable[[Batch], Any], model: Any, batch: Batch, error: Exception) -> BatchError:
    """The error to raise for a batch on which `run` raised `error`. The batch is halved down to one row."""
    if isinstance(error, StepError) or (isinstance(error, BatchError) and error.position is not None):
        return error.locate(batch.row_ids)
    positions = list(range(batch.num_rows))
    while len(positions) > 1:
        middle = len(positions) // 2
        for half in (positions[:middle], positions[middle:]):
            if (failure := _failure(run, batch, half)) is not None:
                positions, error = half, failure
                break
        else:
            return _because(_no_one_row(model, batch, positions, error), error)
    position = positions[0]
    if is_out_of_memory(error):
        field, advice = (
            None,
            "It is too large for the device even alone. Shorten it, keep less, or use a smaller dtype.",
        )
    else:
        field, advice = _diagnose(model, batch.select(positions, multiple_of=1))
    others = [other for other in (batch.num_rows - 1, batch.num_rows // 2) if other != position]
    if not advice and others and all(_failure(run, batch, [other]) is not None for other in others):
        advice = "The other rows that were tried fail too, so the cause may lie in the model or the step."
    problem = (
        f"the step fails on this row with {type(error).__name__}: {error}\n{advice or 'Fix the row or remove it.'}"
    )
    return _because(BatchError(problem, field=field, position=position).locate(batch.row_ids), error)


def _because(error: BatchError, cause: Exception) -> BatchError:
    error.__cause__ = cause
    return error


def _failure(run: Callable[[Batch], Any], batch: Batch, positions: list[int]) -> Exception | None:
    try:
        run(batch.select(positions))
    except Exception as error:
        return error
    return None


def _no_one_row(model: Any, batch: Batch, positions: list[int], error: Exception) -> BatchError:
    ids = [batch.row_ids[position] for position in positions] if batch.row_ids else positions
    advice = "If the model cannot take rows together, pass batch_size=1."
    if hasattr(unwrap(model), "config") and config_value(model, "pad_token_id") is None:
        advice = f"The model's config has no pad_token_id; set one. {advice}"
    return BatchError(
        f"the step fails on a batch of {count(len(ids), 'row')} (dataset rows {sorted(ids)[:8]}) with "
        f"{type(error).__name__}: {error}\nIt passes on each half of them, so no one row is the cause. {advice}"
    )


def _diagnose(model: Any, row: Batch) -> tuple[str | None, str]:
    """The field at fault in a row that fails alone and what to do, for the usual causes."""
    try:
        refuse_unknown_ids(model, row)
    except BatchError as error:
        return error.field, f"Its {error.problem}"
    ids, labels, limit = row.get(IDS), row.get(LABELS), context_length(model)
    if not torch.is_tensor(ids) or ids.ndim < 2:
        return None, ""
    if ids.shape[-1] == 0:
        return IDS, "It has no tokens. Remove it."
    if limit is not None and ids.shape[-1] > limit:
        return IDS, (
            f"It has {ids.shape[-1]} tokens, but the model takes at most {limit}. "
            f"Shorten it, or use Collator(max_length={limit}, overflow='truncate')."
        )
    if not torch.is_tensor(labels) or labels.is_floating_point() or config_value(model, "is_encoder_decoder"):
        return None, ""
    if labels.ndim == 2 and labels.shape != ids.shape:
        return LABELS, f"It has {labels.shape[1]} labels for {ids.shape[-1]} tokens. Fix the row."
    return None, ""


def refuse_unknown_ids(model: Any, batch: Batch) -> None:
    """Refuse token ids that are not in the model's vocabulary, and labels that are not among its classes."""
    ids, labels = batch.get(IDS), batch.get(LABELS)
    if torch.is_tensor(ids) and (size := vocabulary_size(model)) is not None:
        marks = list(placeholder_ids(model))
        _refuse_outside(ids, size, marks, IDS, "token id", "Tokenise with the model's own tokenizer.")
    if torch.is_tensor(labels) and not labels.is_floating_point() and (size := label_count(model)) is not None:
        _refuse_outside(labels, size, [IGNORE], LABELS, "label", f"Use {IGNORE} for no label.")


def _refuse_outside(values: torch.Tensor, size: int, allowed: list[int], field: str, noun: str, fix: str) -> None:
    values = values.long()
    outside = (values < 0) | (values >= size)
    if outside.any() and (outside := outside & ~torch.isin(values, torch.tensor(allowed, dtype=torch.int64))).any():
        raise BatchError(
            f"{noun} {int(values[outside][0])} is outside the model's range of 0 to {size - 1}. {fix}",
            field=field,
            position=int(outside.nonzero()[0, 0]),
        )
