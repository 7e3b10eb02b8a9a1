"""A language model's log-probabilities without its logits: the head runs on scored positions only, in slices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from batchloom.core.layout import Ints
from batchloom.core.model import ModelInfo, text_config
from batchloom.running.executors.cpu_kernels import linear, row_maxima

# On a CPU a tile of logits should stay in the cache. A GPU wants few, large ones.
_TILE = {"cpu": (1024, 512)}
_GPU_TILE = (4096, 16384)
_SAMPLE_POSITIONS, _LARGEST_LOGIT = 2, 1000
# What models do to their head's output, by the setting that asks for it.
_AFTER_HEAD: dict[str, Callable[[torch.Tensor, float], torch.Tensor]] = {
    "final_logit_softcapping": lambda logits, cap: torch.tanh(logits / cap) * cap,
    "logit_scale": torch.mul,
    "logits_scaling": torch.div,
}
Steps = list[tuple[Callable[[torch.Tensor, float], torch.Tensor], float]]


class HeadDiffersError(Exception):
    """The model's logits are not its head's output in any known way, so the head cannot be run apart from it."""


class TargetScores(NamedTuple):
    """For each target, its loss, and if asked for, whether the model finds another token likelier."""

    losses: torch.Tensor
    misses: torch.Tensor | None


class Head:
    def __init__(self, model: ModelInfo, finds_misses: bool) -> None:
        self._layer, self._finds_misses, self._is_known = model.head, finds_misses, False
        self._after = steps_after_head(model)

    def inputs(self, forward: Callable[[], dict[str, Any]]) -> tuple[dict[str, Any], torch.Tensor]:
        """The outputs of `forward` less the logits, and the states that it gave the head.

        The model gets made-up logits from its head, for a few positions. It must return what its settings make of
        them to the last bit, which shows for every batch that it does nothing else to them.
        """
        seen: list[torch.Tensor] = []

        def narrow(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor]:
            if seen or len(inputs) != 1 or inputs[0].ndim != 3:
                raise HeadDiffersError
            seen.append(inputs[0])
            # With no positions a plain head costs nothing. With one it would read all its weights.
            return (inputs[0][:1, : 0 if self._is_plain() else 1],)

        def make_up(_: nn.Module, __: Any, made: torch.Tensor) -> torch.Tensor:
            seen.append(made_up_logits(made.shape[-1], made))
            return seen[-1].clone()

        with self._layer.register_forward_pre_hook(narrow), self._layer.register_forward_hook(make_up):
            outputs = forward()
        logits = outputs.pop("logits", None)
        if len(seen) != 2 or logits is None or logits.shape != seen[1].shape:
            raise HeadDiffersError
        while not (logits == apply_steps(self._after, seen[1]).to(logits.device)).all():
            if self._is_known or not self._after:
                raise HeadDiffersError
            self._after = []  # Some models use such a setting before the head.
        self._is_known = True
        return outputs, seen[0]

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return apply_steps(self._after, self._layer(states))

    def scores(self, states: torch.Tensor, targets: torch.Tensor, owners: Ints | None = None) -> TargetScores:
        """Each state has one target, unless `owners` gives the state of each, in rising order."""
        positions, columns = tile_for(states.device)
        if states.is_cpu and 16 * len(states) <= positions:  # So small a tile would cost more in calls than in work.
            columns *= 8
        size = positions if self._is_plain() else positions // 8
        owners, targets = np.arange(len(states)) if owners is None else owners, targets.to(states.device)
        parts = []
        for start in range(0, max(len(states), 1), size):
            first, last = np.searchsorted(owners, [start, start + size])
            places = torch.from_numpy(owners[first:last] - start).to(states.device)
            parts.append(self._by_tiles(states[start : start + size], places, targets[first:last], columns))
        losses, misses = (torch.cat(part) for part in zip(*parts, strict=True))
        return TargetScores(losses, misses if self._finds_misses else None)

    def _by_tiles(
        self, states: torch.Tensor, places: torch.Tensor, targets: torch.Tensor, columns: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layer, dtype = self._layer, torch.promote_types(states.dtype, torch.float32)
        picked = torch.full(targets.shape, torch.nan, dtype=dtype, device=states.device)
        if not len(states):
            return picked, targets.bool()
        normalisers, peaks, best = [], [], []
        for start in range(0, layer.out_features, columns) if self._is_plain() else [0]:
            if self._is_plain():
                part = slice(start, start + columns)
                logits = linear(states, layer.weight[part], None if layer.bias is None else layer.bias[part])
            else:
                logits = layer(states)
            logits = apply_steps(self._after, logits).to(dtype)
            within = (targets - start).clamp(0, logits.shape[1] - 1)
            picked = torch.where(within == targets - start, logits[places, within], picked)
            if self._finds_misses:
                peak, place = row_maxima(logits)
                peaks.append(peak)
                best.append(place + start)
            peak = (peaks[-1] if peaks else logits.amax(1)).nan_to_num(neginf=0)
            normalisers.append(logits.sub_(peak[:, None]).exp_().sum(1).log_() + peak)
        losses = torch.stack(normalisers).logsumexp(0)[places] - picked
        if not self._finds_misses:
            return losses, targets.bool()
        return losses, torch.stack(best).gather(0, torch.stack(peaks).argmax(0)[None])[0, places] != targets

    def _is_plain(self) -> bool:
        """An offloaded, sharded or adapted head has to be called. Only a plain one can be cut by its weights."""
        layer = self._layer
        return type(layer) is nn.Linear and "forward" not in vars(layer) and type(layer.weight) is nn.Parameter


def steps_after_head(model: ModelInfo) -> Steps:
    """What its config says that the model does to its head's output."""
    config = text_config(model.inner)
    settings = ((after, getattr(config, name, None)) for name, after in _AFTER_HEAD.items())
    return [(after, value) for after, value in settings if isinstance(value, (int, float)) and value]


def apply_steps(steps: Steps, logits: torch.Tensor) -> torch.Tensor:
    for step, value in steps:
        logits = step(logits, value)
    return logits


def tile_for(device: torch.device) -> tuple[int, int]:
    """How many positions, and how many entries of the vocabulary."""
    return _TILE.get(device.type, _GPU_TILE)


def made_up_logits(width: int, like: torch.Tensor) -> torch.Tensor:
    values = torch.linspace(-1, 1, width, device=like.device) ** 3 * _LARGEST_LOGIT
    return values.to(like.dtype).repeat(1, _SAMPLE_POSITIONS, 1)


def own_positions(values: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Without those that prompt tuning puts in front."""
    return values[:, max(values.shape[1] - targets.shape[1], 0) :]
