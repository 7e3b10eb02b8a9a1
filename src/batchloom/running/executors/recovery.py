"""An executor around another, for when that one fails: a batch too large is halved, and a bad row is found."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, LABELS
from batchloom.core.bisection import Outcome, attempt_on, bisect
from batchloom.core.errors import BatchError, BatchWarning, NotByRowsError, count, option, warn
from batchloom.core.layout import Ints
from batchloom.core.model import ModelInfo
from batchloom.running.executors.base import CannotBatchError, Executor, Pending, Rows
from batchloom.running.executors.bounds import too_long, without_labels
from batchloom.running.executors.device import is_out_of_memory
from batchloom.running.executors.model_call import refuse_unknown_ids
from batchloom.running.inputs.prepared import PreparedBatch

_EXPLAINED = (BatchError, BatchWarning, CannotBatchError)


class Recovery:
    def __init__(self, inner: Executor, model: ModelInfo) -> None:
        self._inner, self._model = inner, model
        self._waiting: deque[PreparedBatch] = deque()
        self._pending = Pending()
        self._too_large: int | None = None
        self._has_run_a_row = False

    def submit(self, batch: PreparedBatch) -> None:
        self._waiting.append(batch)

    def finished(self, wait: bool) -> Iterator[Rows]:
        ready: list[Rows] = []  # Popped, so that this frame holds no outputs while the next batch runs.
        try:
            while self._advance(ready, wait):
                if ready:
                    yield self._pending.finish(ready.pop())
        except Exception:
            self._waiting.clear()
            self._pending.take_back()
            raise

    def _advance(self, ready: list[Rows], wait: bool) -> bool:
        """Take one step, and say whether there was one to take."""
        try:
            if (rows := next(self._inner.finished(wait and not self._waiting), None)) is not None:
                ready.append(rows)
                self._has_run_a_row = True
                return True
        except _EXPLAINED:
            raise
        except Exception as error:
            # Its traceback would hold the tensors that filled the memory.
            failure = error.with_traceback(None) if is_out_of_memory(error) else error
        else:
            return self._start_next()
        self._recover(self._pending.take_back(), failure)
        return True

    def _start_next(self) -> bool:
        if not self._waiting:
            return False
        batch = self._waiting.popleft()
        if self._too_large is not None and len(batch) > 1 and batch.size >= self._too_large:
            middle = len(batch) // 2
            self._waiting.extendleft([batch.take(range(middle, len(batch))), batch.take(range(middle))])
        else:
            self._pending.add(batch)
            self._inner.submit(batch)
        return True

    def _recover(self, batches: list[PreparedBatch], error: Exception) -> None:
        """Several batches may have been under way, and the error does not say whose it is."""
        largest = max(batches, key=lambda batch: (len(batch) > 1, batch.size))
        if is_out_of_memory(error) and len(largest) > 1:
            is_first, self._too_large = self._too_large is None, largest.size
            self._waiting.extendleft(reversed(batches))
            torch.cuda.empty_cache()  # cuBLAS and cuDNN cannot use what torch's allocator keeps.
            if is_first:
                advice = f"Lower {option('max_tokens')} to avoid that."
                warn(f"a batch ran out of memory, so it and others as large are halved. {advice}")
            return
        for batch in batches[:-1]:
            if (own := attempt_on(functools.partial(self._run, batch), np.arange(len(batch))).error) is not None:
                raise self._blame(batch, own)
        raise self._blame(batches[-1], error)

    def _run(self, batch: PreparedBatch, positions: Ints) -> None:
        self._inner.submit(batch.take(positions.tolist()))
        with suppress(CannotBatchError):
            deque(self._inner.finished(wait=True), maxlen=0)

    def _blame(self, batch: PreparedBatch, error: Exception) -> Exception:
        """Halve the batch down to a row that fails alone, as its collator gives it. No other row is blamed."""
        run = functools.partial(self._run, batch)
        outcomes = bisect(run, Outcome(np.arange(len(batch)), None, error))
        if (failed := next((outcome for outcome in outcomes if outcome.error is not None), None)) is None:
            return self._only_together(batch, error)
        position = int(failed.positions[0])
        try:
            run(failed.positions)  # Once more, for its traceback.
        except Exception as own:
            error = own
        if isinstance(error, _EXPLAINED):
            return error
        if not is_out_of_memory(error) and attempt_on(run, np.array([position] * 2)).error is None:
            problem = f"a batch of one row fails with {_named(error)}\nThe same row twice does not, so it is sound. "
            advice = "Make the model take one row: call squeeze() with an axis, and use running statistics in norms."
            return _because(NotByRowsError(problem + advice), error)
        row = batch.unpadded([position])
        field, advice = _diagnose(self._model, row.batch, error)
        if is_out_of_memory(error):
            advice = "It is too large for the device even alone. Shorten it, keep less, or use a smaller dtype."
        others = {len(batch) - 1, len(batch) // 2} - {position}
        if not advice and others and all(attempt_on(run, np.array([other])).error for other in others):
            advice = "The other rows that were tried fail too, so the cause may not lie in the row."
        elif not (advice or others or self._has_run_a_row):
            advice = "Fix the row or remove it. No other row has run, so the cause may also lie in an option."
        problem = f"{_culprit(row)} fails on this row with {_named(error)}\n{advice or 'Fix the row or remove it.'}"
        # An empty row has no result of its own, but may do no harm in a padded batch.
        kind = NotByRowsError if field == IDS and not row.batch[IDS].numel() else BatchError
        return _because(kind(problem, field=field, position=position).locate(batch.row_ids), error)

    def _only_together(self, batch: PreparedBatch, error: Exception) -> Exception:
        problem = f"{_culprit(batch)} fails on {count(len(batch), 'row')} together"
        if self._model.is_transformers and self._model.reads_pad_id and self._model.pad_id is None:
            advice = f"The model's config has no pad_token_id. Set one, or pass {option('batch_size', 1)}."
            return _because(BatchError(f"{problem} with {_named(error)}\n{advice}"), error)
        return CannotBatchError(f"{problem} but on none of them alone ({_named(error).splitlines()[0][:200]})")


def _culprit(batch: PreparedBatch) -> str:
    return "the step" if batch.failure is None else "the collator"


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _because(error: BatchError, cause: Exception) -> BatchError:
    error.__cause__ = cause
    return error


def _diagnose(model: ModelInfo, row: Batch, failure: Exception) -> tuple[str | None, str]:
    """The field at fault in a row that fails alone and what to do, for the usual causes."""
    ids, labels = row.get(IDS), row.get(LABELS)
    is_long = torch.is_tensor(ids) and ids.ndim > 1 and ids.shape[-1] > (model.context or ids.shape[-1])
    # A label such as a test split's -1 does no harm unless it is looked up.
    may_be_label = isinstance(failure, IndexError) and not (is_long and model.has_position_table)
    try:
        refuse_unknown_ids(model, row if may_be_label else without_labels(row))
    except BatchError as error:
        return error.field, f"Its {error.problem}"
    if not torch.is_tensor(ids) or ids.ndim < 2:
        return None, ""
    if ids.shape[-1] == 0:
        return IDS, "It has no tokens. Remove it."
    if ids.ndim == 3 and model.is_transformers and model.shifts_labels:
        return IDS, "It has several sequences. For choices, pass Collator(tokenizer, objective=Choices())."
    if is_long:
        return IDS, f"It has {too_long(ids.shape[-1], model)}"
    if not torch.is_tensor(labels) or labels.is_floating_point() or model.is_encoder_decoder:
        return None, ""
    if labels.ndim == 2 and labels.shape != ids.shape:
        return LABELS, f"It has {labels.shape[1]} labels for {ids.shape[-1]} tokens. Fix the row."
    return None, ""
