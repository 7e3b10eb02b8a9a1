"""Whether the ranks have the same options and the same model."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from batchloom.core import codec
from batchloom.core.errors import BatchError
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.models import is_fsdp1, is_sharded

_WORDS_A_SUM = 1021
_NAMES = "the list of their names"


def differences(everyones: Sequence[Mapping[str, Any]]) -> dict[str, tuple[int, int]]:
    """For each name on which ranks disagree, two such ranks. Those that lack a name have no say on it."""
    first: dict[str, tuple[int, str]] = {}
    found: dict[str, tuple[int, int]] = {}
    for rank, facts in enumerate(everyones):
        for name, value in facts.items():
            other, expected = first.setdefault(name, (rank, text := json.dumps(value, sort_keys=True, default=str)))
            if text != expected:
                found.setdefault(name, (other, rank))
    return found


def require_same(lockstep: Lockstep, facts: Mapping[str, Any], consequence: str) -> None:
    everyones = lockstep.share(facts)
    for name, ranks in differences(everyones).items():
        told = " and ".join(f"{everyones[rank][name]!r} on rank {rank}" for rank in ranks)
        raise BatchError(f"the ranks differ in {name}, which is {told}. {consequence} Make it the same on every rank.")


class SameModel:
    """Refuses ranks whose weights differ. Inside `active()`, every rank has the first one's buffers.

    Buffers, such as a batch norm's statistics, drift apart in sound training. DDP and checkpoints go by rank 0's too.
    """

    def __init__(self, model: Any, lockstep: Lockstep) -> None:
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []
        if lockstep.ranks.size == 1:
            return
        state: dict[str, Any] = {}
        if isinstance(model, nn.Module):  # FSDP1 would gather all its weights for a state dict.
            state = dict(model.named_buffers()) if is_fsdp1(model) else model.state_dict(keep_vars=True)
        tensors = dict(_own_values(state))
        facts = {
            name: [f"{codec.dtype_name(own.dtype)} {list(own.shape)}", _checksum(own)] for name, own in tensors.items()
        }
        # Offloading and sharding leave ranks with other tensors at hand, but not with other names.
        facts[_NAMES] = ["", zlib.crc32(" ".join(sorted(state)).encode())]
        if len(set(lockstep.share(zlib.crc32(json.dumps(facts).encode())))) == 1:
            return
        everyones = lockstep.share(facts)
        buffers = dict(model.named_buffers(remove_duplicate=False)) if tensors else {}
        for name, (first, other) in differences(everyones).items():
            if name not in buffers or any(
                name not in theirs or theirs[name][0] != everyones[first][name][0] for theirs in everyones
            ):
                raise _other_weights(name, first, other)
            raw = lockstep.exchange([b"" if lockstep.ranks.rank else codec.raw_bytes(tensors[name])])[0]
            own = buffers[name]
            self._buffers.append((own, codec.from_bytes(raw, own.dtype).view(own.shape).to(own.device)))

    @contextmanager
    def active(self) -> Iterator[None]:
        originals = [buffer.data for buffer, _ in self._buffers]
        try:
            for buffer, firsts in self._buffers:
                buffer.data = firsts
            yield
        finally:
            for (buffer, _), original in zip(self._buffers, originals, strict=True):
                buffer.data = original


def _other_weights(name: str, first: int, other: int) -> BatchError:
    return BatchError(
        f"the ranks have different weights: {name} differs between rank {first} and rank {other}, so the results would "
        "be a mix. Load the same weights on every rank, and seed what is drawn at random, such as a new head. "
        "To give each rank a model of its own, pass distributed=False."
    )


def _own_values(state: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that this rank holds. A shard is named by its place, so it is compared with its replicas only."""
    for name, tensor in state.items():
        if not torch.is_tensor(tensor) or nn.parameter.is_lazy(tensor):
            continue
        if is_sharded(stored := tensor.detach()):
            spread: Any = stored
            mesh, stored = spread.device_mesh, spread.to_local()
            places = zip(spread.placements, mesh.get_coordinate() or (), mesh.shape, strict=False)
            name += "".join(f" (part {at + 1} of {size})" for how, at, size in places if not how.is_replicate())
        # Offloaded weights and those in a quantising library's own type have no plain values.
        if type(stored) is torch.Tensor and stored.layout == torch.strided and not stored.is_meta:
            yield name, stored.dequantize() if stored.is_quantized else stored


def _checksum(tensor: torch.Tensor) -> int:
    """Runs of words are added up where the tensor lies, exactly, so only a thousandth of it leaves its device."""
    flat = tensor.resolve_conj().reshape(-1).contiguous()
    if flat.nbytes < 16 * _WORDS_A_SUM:
        return zlib.crc32(codec.raw_bytes(flat))
    data = flat.view(torch.uint8)
    data = data.clone() if data.storage_offset() % 4 else data
    whole = len(data) - len(data) % (4 * _WORDS_A_SUM)
    sums = data[:whole].view(torch.int32).view(-1, _WORDS_A_SUM).sum(1, dtype=torch.int32)
    return zlib.crc32(codec.raw_bytes(data[whole:]), zlib.crc32(codec.raw_bytes(sums)))
