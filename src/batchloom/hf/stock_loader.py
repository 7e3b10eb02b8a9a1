"""The stock training loader on several ranks, which each shuffle the whole data and take their turn at its batches."""

from __future__ import annotations

from typing import Any

from batchloom.distributed.agreement import require_same
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.meeting import meet
from batchloom.distributed.ranks import Ranks
from batchloom.loading.same_data import require_same_rows
from batchloom.loading.sources import IndexedRows

_LOSS = "They would lose some rows and repeat others."


def require_same_batches(loader: Any) -> None:
    """Refuse ranks whose seeds or data differ. A loader that accelerate does not shard by index is left alone."""
    unshared, ranks = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None), Ranks()
    if unshared is None or ranks.size == 1:
        return
    if meet(ranks) is None:
        return
    lockstep = Lockstep(ranks)
    with lockstep.guard():
        facts = {
            "the sampler's seed (seed= or data_seed=)": getattr(
                getattr(unshared, "sampler", None), "initial_seed", None
            ),
            "the batch size": getattr(unshared, "batch_size", None),
        }
        require_same(lockstep, facts, _LOSS)
        require_same_rows(IndexedRows(loader.dataset), lockstep, f"{_LOSS} Give every rank the whole train_dataset.")
