"""A process group, and the one way in which data crosses it: every rank's bytes to every rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from batchloom.core.errors import BatchError
from batchloom.core.layout import Array


class Ranks:
    """The ranks of `group`, by default all. Without a process group there is one: this process."""

    def __init__(self, group: Any = None, *, alone: bool = False) -> None:
        self.group, self.rank, self.size, self.device = group, 0, 1, torch.device("cpu")
        if not alone and dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise BatchError("this process is not a member of group=. Call this only on the group's own ranks.")
            if not any(name in dist.get_backend_config(group) for name in ("cpu", "gloo")):
                self.device = torch.device("cuda", torch.cuda.current_device())

    def exchange(self, parts: Sequence[Any]) -> list[Array]:
        """Each rank's parts, joined, in rank order. It takes two collectives, whatever the parts are."""
        arrays = [np.frombuffer(part, np.uint8) for part in parts]
        size = sum(map(len, arrays))
        sizes = self._all_gather(torch.tensor([size]))[:, 0].tolist()
        mine = np.zeros(max(*sizes, 1), np.uint8)
        np.concatenate([mine[:0], *arrays], out=mine[:size])
        return [row[:size] for row, size in zip(self._all_gather(torch.from_numpy(mine)).numpy(), sizes, strict=True)]

    def _all_gather(self, mine: torch.Tensor) -> torch.Tensor:
        if self.size == 1:
            return mine[None]
        everyones = torch.empty((self.size, *mine.shape), dtype=mine.dtype, device=self.device)
        dist.all_gather(list(everyones.unbind()), mine.to(self.device), group=self.group)
        return everyones.cpu()
