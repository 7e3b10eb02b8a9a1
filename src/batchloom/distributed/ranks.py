"""A process group, and the one way in which data crosses it: every rank's bytes to every rank."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from batchloom.core.errors import BatchError
from batchloom.core.layout import Array
from batchloom.distributed.keepalive import noticing_lost_hosts

# An idle rank waits for as long as another's step takes. The wait ends early if that rank or its host is lost.
_PATIENCE = timedelta(hours=24)
_gloo_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Ranks:
    """The ranks of `group`, by default all. Without a process group there is one: this process."""

    def __init__(self, group: Any = None, *, alone: bool = False) -> None:
        self.group, self.rank, self.size = group, 0, 1
        if not alone and dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise BatchError("this process is not a member of group=. Call this only on the group's own ranks.")

    @cached_property
    def _route(self) -> tuple[Any, torch.device]:
        """The group and the device for collectives. It is found at the first one, when all ranks are sure to come.

        What is sent starts and ends on the CPU, so beside a group that has only NCCL, a gloo group is made once. NCCL
        needs each rank to have chosen its GPU, and its watchdog ends a process that has waited for ten minutes.
        """
        if any(name in dist.get_backend_config(self.group) for name in ("cpu", "gloo")):
            return self.group, torch.device("cpu")
        world: Any = dist.group.WORLD
        if dist.get_process_group_ranks(self.group or world) != list(range(dist.get_world_size())):
            return self.group, _own_gpu(self.group)  # A gloo group can be made only by all ranks together.
        if world not in _gloo_groups:
            with noticing_lost_hosts():
                _gloo_groups[world] = dist.new_group(backend="gloo", timeout=_PATIENCE)
        return _gloo_groups[world], torch.device("cpu")

    def start_sum(self, values: list[int]) -> tuple[Any, torch.Tensor]:
        """The work to wait for, and the tensor that then holds the sums over all ranks."""
        group, device = self._route
        sums = torch.tensor(values, device=device)
        return dist.all_reduce(sums, group=group, async_op=True), sums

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
        group, device = self._route
        everyones = torch.empty((self.size, *mine.shape), dtype=mine.dtype, device=device)
        dist.all_gather(list(everyones.unbind()), mine.to(device), group=group)
        return everyones.cpu()


def _own_gpu(group: Any) -> torch.device:
    """The current GPU is the first on every rank, unless the script has set another."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    index = torch.cuda.current_device() or (local_rank if local_rank < torch.cuda.device_count() else 0)
    return group.bound_device_id or torch.device("cuda", index)
