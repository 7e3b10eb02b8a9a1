"""A language model's log-probabilities without its logits: the head runs on scored positions only, in slices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from batchloom.batching.names import IGNORE
from batchloom.running.executors.cpu_kernels import linear
from batchloom.running.scoring.loss import log_normaliser, log_probabilities

# On a CPU a tile of logits should stay in the cache. A GPU wants few, large ones.
_TILE = {"cpu": (1024, 512)}
_GPU_TILE = (4096, 16384)
_SAMPLE_POSITIONS, _LARGEST_LOGIT = 2, 1000


class HeadDiffersError(Exception):
    """The model's logits are not simply its head's output, so the head cannot be run apart from it."""


def run_without_head(
    head: nn.Module, forward: Callable[[], dict[str, Any]], targets: torch.Tensor
) -> tuple[dict[str, Any], torch.Tensor]:
    """The outputs of `forward` less the logits, and each position's loss.

    The model gets made-up logits from its head, for a few positions. It must return them to the last bit, which shows
    for every batch that it does not scale, cap or shift them afterwards.
    """
    scored = targets != IGNORE
    seen: list[torch.Tensor] = []

    def narrow(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor]:
        states = own_positions(inputs[0], targets) if len(inputs) == 1 and inputs[0].ndim == 3 else None
        if seen or states is None or states.shape[:-1] != targets.shape:
            raise HeadDiffersError
        seen.append(states[scored.to(states.device)])
        # With no positions a plain head costs nothing. With one it would read all its weights.
        return (inputs[0][:1, : 0 if _is_plain(head) else 1],)

    def make_up(_: nn.Module, __: Any, made: torch.Tensor) -> torch.Tensor:
        values = torch.linspace(-_LARGEST_LOGIT, _LARGEST_LOGIT, made.shape[-1], device=made.device)
        seen.append(values.to(made.dtype).repeat(1, _SAMPLE_POSITIONS, 1))
        return seen[-1].clone()

    with head.register_forward_pre_hook(narrow), head.register_forward_hook(make_up):
        outputs = forward()
    logits = outputs.pop("logits", None)
    if len(seen) != 2 or logits is None or logits.shape != seen[1].shape:
        raise HeadDiffersError
    if not (logits == seen[1].to(logits.device)).all():
        raise HeadDiffersError
    found = _log_probabilities(head, seen[0], targets[scored].to(seen[0].device))
    losses = torch.zeros(targets.shape, dtype=found.dtype, device=targets.device)
    losses[scored] = -found.to(targets.device)
    return outputs, losses


def own_positions(values: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Without those that prompt tuning puts in front."""
    return values[:, max(values.shape[1] - targets.shape[1], 0) :]


def _is_plain(head: nn.Module) -> bool:
    """An offloaded, sharded or adapted head has to be called. Only a plain one can be cut by its weights."""
    return type(head) is nn.Linear and "forward" not in vars(head) and type(head.weight) is nn.Parameter


def _log_probabilities(head: nn.Module, states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    positions, columns = _TILE.get(states.device.type, _GPU_TILE)
    is_plain = _is_plain(head)
    size = positions if is_plain else positions // 8
    parts = [torch.zeros(0, device=states.device)]
    for some, wanted in zip(torch.split(states, size), torch.split(targets, size), strict=True):
        if is_plain:
            parts.append(_by_tiles(head, some, wanted, columns))
        else:
            logits = head(some)
            parts.append(log_probabilities(logits, wanted, log_normaliser(logits)))
    return torch.cat(parts)


def _by_tiles(head: Any, states: torch.Tensor, targets: torch.Tensor, columns: int) -> torch.Tensor:
    dtype = torch.promote_types(states.dtype, torch.float32)
    picked, normalisers = torch.full(targets.shape, torch.nan, dtype=dtype, device=states.device), []
    for start in range(0, head.out_features, columns):
        part = slice(start, start + columns)
        logits = linear(states, head.weight[part], None if head.bias is None else head.bias[part]).to(dtype)
        places = (targets - start).clamp(0, logits.shape[1] - 1)
        picked = torch.where(places == targets - start, logits.gather(1, places[:, None])[:, 0], picked)
        peak = logits.amax(1, keepdim=True).nan_to_num(neginf=0)
        normalisers.append(logits.sub_(peak).exp_().sum(1).log_() + peak[:, 0])
    return picked - torch.stack(normalisers).logsumexp(0)
