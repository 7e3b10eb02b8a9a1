"""The options of a run, whoever starts it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from batchloom.batching.batch import Batch
from batchloom.core.errors import BatchError, require_positive
from batchloom.core.model import ModelInfo
from batchloom.loading.sizes import Lengths
from batchloom.running.scoring.loss import LOSS_NAMES, LossFunction
from batchloom.running.unbatch.axes import Declared, check_declared

Step = Callable[[Any, Batch], Any]
Choice = str | Callable[[Any, Batch], Any] | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `evaluate`, checked, and what the caller has derived from them.

    Attributes:
        keep: `None` is every output that belongs to rows.
        wants_scores: Whether there are metric objects, which need `predictions` and `targets`.
        log_probs_suffice: Whether those metrics need only the targets' log-probabilities, and no logits.
        may_compare: Whether each row's loss and hashes of its fields are set aside, for `by` and `compare`.
        takes_axes: Whether the caller can declare `axes`. If not, an axis that follows no input makes rows run alone.
        has_own_batches: Whether the caller has chosen batches, which a loss that depends on the batch can keep.
        steps_together: Whether the caller makes all ranks take equally many steps, as FSDP1 and ZeRO-3 need.
    """

    keep: tuple[str, ...] | None = ()
    step: Step | None = None
    wants_loss: bool = True
    loss: LossFunction | None = None
    wants_scores: bool = False
    log_probs_suffice: bool = False
    predictions: Choice = None
    targets: Choice = None
    queries: str | None = None
    may_compare: bool = True
    axes: Declared | None = None
    takes_axes: bool = True
    has_own_batches: bool = False
    steps_together: bool = False
    check: bool = True
    share: bool | None = None
    context: int | None = None
    stride: int | None = None
    max_tokens: int | None = None
    batch_size: int | None = None
    lengths: Lengths = None
    device: torch.device | str | int | None = None
    dtype: torch.dtype | None = None
    num_workers: int = 0
    progress: bool | None = None
    sharded: bool | None = None

    def __post_init__(self) -> None:
        require_positive(max_tokens=self.max_tokens, batch_size=self.batch_size)
        if not isinstance(self.queries, str | None):
            raise BatchError(f"queries= takes the name of a field, but got a {type(self.queries).__name__}.")
        check_declared(self.axes or {})

    @property
    def names(self) -> list[str]:
        """What is kept or scored."""
        scored = self.predictions, self.targets, self.queries
        return [*(self.keep or ()), *(name for name in scored if isinstance(name, str))]

    @property
    def quiet_names(self) -> set[str]:
        """The fields that the caller has a use for, so that a model which does not take them is no cause to warn."""
        return {name.partition(".")[0] for name in (*self.names, self.lengths) if isinstance(name, str)}

    def for_model(self, model: ModelInfo) -> Options:
        """Keep `log_probs_suffice` only for a transformers language model with the default step and loss."""
        is_default = all(own is None for own in (self.step, self.loss, self.predictions, self.targets))
        is_language_model = model.is_transformers and model.head is not None
        suffice = self.log_probs_suffice and self.wants_loss and is_default and is_language_model
        return replace(self, wants_scores=self.wants_scores and not suffice, log_probs_suffice=suffice)


def kept_names(keep: str | Iterable[str]) -> tuple[str, ...]:
    names = (keep,) if isinstance(keep, str) else tuple(keep)
    if not all(isinstance(name, str) for name in names):
        raise BatchError(f"keep= takes a list of names, but got {keep!r}.")
    return tuple(dict.fromkeys(names))


def keeps_loss(keep: Iterable[str] | None) -> bool:
    return any(name in LOSS_NAMES for name in keep or ())
