"""A loader as Lightning must get it: as no `DataLoader`, which it would rebuild, and safe from its casts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import get_worker_info

from batchloom.batching.batch import Batch
from batchloom.batching.reading import own_copy
from batchloom.loading.loader import Loader
from batchloom.running.inputs.adoption import adopt, columns_of

_TRUE_PRECISIONS = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}


def input_dtype(trainer: Any) -> torch.dtype | None:
    """What the trainer casts floating inputs to, if anything."""
    return None if trainer is None else _TRUE_PRECISIONS.get(str(trainer.precision))


class Adopting:
    """Another `collate_fn`, whose mappings become batches that know their rows' lengths.

    Each has its rows as `given_rows`, to collate some of them again. A worker sends them back only from a stream.
    """

    def __init__(self, collator: Callable[[Any], Any]) -> None:
        self.collator, self.reads_a_stream = collator, False

    def __getattr__(self, name: str) -> Any:
        """A loader plans by the collator's options."""
        return getattr(vars(self).get("collator"), name)

    def __call__(self, rows: list[Any]) -> Any:
        made = self.collator(own_copy(rows))
        if isinstance(made, Mapping):
            made = adopt(made, columns_of(rows, {}), len(rows))
            vars(made)["given_rows"] = rows if self.reads_a_stream or get_worker_info() is None else None
        return made


class Sealed:
    """A batch on its way past the precision plugin, which casts every float in any container that it can open."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def to(self, *args: Any, **kwargs: Any) -> Batch:
        return self.batch.to(*args, **kwargs)


class Batches:
    def __init__(self, loader: Loader, trainer: Any) -> None:
        self.loader, self._trainer = loader, trainer

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        dtype = input_dtype(self._trainer)
        for batch in self.loader:
            if dtype is not None and isinstance(batch, Mapping):
                batch = Sealed((batch if isinstance(batch, Batch) else Batch(batch)).to(dtype))
            yield batch


class TrainingBatches(Batches):
    """Lightning keeps `state_dict` in its checkpoints, and calls `set_epoch` on a `sampler`."""

    def __init__(self, loader: Loader, trainer: Any) -> None:
        super().__init__(loader, trainer)
        self.sampler = self
        self._is_under_way, self._first_epoch = False, 0

    def set_epoch(self, epoch: int) -> None:
        if not self._is_under_way:
            self.loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        if self._trainer is not None:  # Lightning reads a stream's first batch before it says which epoch it is.
            self.loader.set_epoch(max(self._trainer.fit_loop.epoch_progress.current.processed, self._first_epoch))
        self._is_under_way = True
        try:
            yield from super().__iter__()
        finally:
            self._is_under_way = False

    def state_dict(self) -> dict[str, Any]:
        state = self.loader.state_dict()
        # Lightning reads a stream one batch ahead, to learn which is the last.
        state["batches_done"] -= self._trainer is not None and self._is_under_way and state["plan"]["rows"] is None
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        # From version 2.5, Lightning goes straight on to the next epoch, but counts it only after the first read.
        trainer = self._trainer
        if trainer is not None and trainer.is_last_batch and hasattr(trainer.fit_loop, "restarted_mid_epoch"):
            self._first_epoch = state["epoch"] + 1
