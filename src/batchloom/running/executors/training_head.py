"""Log-probabilities with gradients and without logits: each tile of them is made again in the backward pass.

For one forward pass, a function stands in for the vocabulary head's `forward`. So it runs where the head does, under
the model's own autocast and with the weights that FSDP or ZeRO-3 has gathered.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from batchloom.core.adapters import swapped
from batchloom.core.errors import BatchError, warn
from batchloom.core.model import ModelInfo
from batchloom.distributed.models import gathers_in_parts
from batchloom.running.executors.vocabulary_head import Steps, apply_steps, made_up_logits, steps_after_head, tile_for
from batchloom.running.unbatch.outputs import named_outputs

# By model, the guesses at what it does after its head that no pass has refuted.
_guesses: weakref.WeakKeyDictionary[Any, list[Steps]] = weakref.WeakKeyDictionary()
_running = threading.local()


def target_log_probs(
    model: ModelInfo, inputs: dict[str, Any], width: int, places: torch.Tensor, targets: torch.Tensor
) -> torch.Tensor:
    """Of each target, by the output at its place. Places count through the inputs' rows, which have this width."""
    guesses = _guesses_for(model)
    while guesses:
        head = _Head(model, guesses[0], width, places, targets)
        with swapped(_running, head=head), swapped(model.head, forward=_stand_in()), _among_outputs(model.model, head):
            logits = _logits(model, inputs)
        if not head.calls:  # The model uses the head's weights without calling it.
            guesses.clear()
        elif head.explains(logits):
            # DDP and FSDP begin their backward pass at the model's outputs, so the gradients must go through those.
            return head.scores + logits[:0].sum().to(head.scores)
        else:
            del guesses[0], head, logits
        if not guesses:
            warn(
                f"the logits of {type(model.inner).__name__} are not the output of its head in any known way, so "
                "log_probs holds those of all positions. That takes more memory."
            )
    return _of_whole(_at(_logits(model, inputs), width, places), targets)


def _guesses_for(model: ModelInfo) -> list[Steps]:
    # A head with sharded parts would gather them for each tile, and the ranks have different numbers of those.
    if model.head is None or gathers_in_parts(model.head):
        return []
    steps = steps_after_head(model)
    return _guesses.setdefault(model.inner, [steps, []] if steps else [[]])  # Some use such a setting before the head.


def _among_outputs(model: Any, head: _Head) -> AbstractContextManager[Any]:
    """After a plain `backward()`, DeepSpeed divides by its accumulation steps at the outputs of its module."""
    if not type(model).__module__.startswith("deepspeed."):
        return nullcontext()
    return model.module.register_forward_hook(lambda *call: {**named_outputs(call[2]), "scores": head.scores})  # type: ignore[no-any-return]


def _logits(model: ModelInfo, inputs: dict[str, Any]) -> torch.Tensor:
    outputs = named_outputs(model.model(**inputs))
    logits = outputs.get("logits", next(iter(outputs.values()), None))
    if not isinstance(logits, torch.Tensor) or logits.ndim != 3:
        raise BatchError("log_probs needs a model that returns logits of the shape (rows, tokens, vocabulary).")
    return logits


def _at(values: torch.Tensor, width: int, places: torch.Tensor) -> torch.Tensor:
    """Prompt tuning puts positions of its own in front."""
    if values.shape[1] < width:
        raise BatchError(f"log_probs needs logits for all {width} positions, but the model gives {values.shape[1]}.")
    places = places.to(values.device)
    return values[places // width, places % width + values.shape[1] - width]


def _wide(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _of_whole(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return -functional.cross_entropy(_wide(logits), targets.to(logits.device), reduction="none")


def _call_head(states: torch.Tensor) -> torch.Tensor:
    return _running.head(states)  # type: ignore[no-any-return]


@functools.cache
def _stand_in() -> Any:
    """Always the same function, or a compiled model would compile again for every batch."""
    return torch.compiler.disable(_call_head)  # type: ignore[no-untyped-call]


class _Head:
    """It scores the targets, and gives the model made-up logits, which show what the model does to them."""

    def __init__(self, model: ModelInfo, after: Steps, width: int, places: torch.Tensor, targets: torch.Tensor) -> None:
        self._layer, self._forward, self._after, self._columns = model.head, model.head.forward, after, model.classes
        self._width, self._places, self._targets = width, places, targets
        self._is_linear = getattr(self._forward, "__func__", None) is nn.Linear.forward
        self.calls, self.scores = 0, torch.empty(0)

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        self.calls += 1
        if self.calls > 1 or states.ndim != 3 or not self._columns:
            self.calls = 2
            return self._forward(states)  # type: ignore[no-any-return]
        own, size = _at(states, self._width, self._places), tile_for(states.device)[0]
        is_plain = self._is_linear and type(self._layer.weight) is nn.Parameter
        score, size = (self._by_tiles, size) if is_plain else (functools.partial(_again, self._called), size // 8)
        self.scores = torch.cat(
            list(map(score, torch.split(own, size), torch.split(self._targets.to(own.device), size)))
        )
        made_up = made_up_logits(self._columns, states)
        self._expected = apply_steps(self._after, made_up.clone())
        return made_up + self.scores[:0].sum().to(made_up)

    def explains(self, logits: torch.Tensor) -> bool:
        return self.calls == 1 and torch.equal(logits, self._expected.to(logits))

    def _called(self, states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """An adapted, quantised or offloaded head cannot be cut by its weights."""
        return _of_whole(apply_steps(self._after, self._forward(states)), targets)

    def _by_tiles(self, states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        columns, bias, dtype = tile_for(states.device)[1], self._layer.bias, states.dtype

        def tile(own: torch.Tensor, start: int, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            logits = _wide(apply_steps(self._after, functional.linear(own.to(dtype), weight, bias)))
            within = (targets - start).clamp(0, len(weight) - 1)
            picked = torch.where(within == targets - start, logits.gather(1, within[:, None])[:, 0], 0)
            return torch.stack([picked, logits.logsumexp(1)])

        weights, states = self._layer.weight.split(columns), _wide(states)  # The tiles' gradients add up in float32.
        parts = zip(weights, [None] * len(weights) if bias is None else bias.split(columns), strict=True)
        picked, normalisers = torch.stack([_again(tile, states, n * columns, *part) for n, part in enumerate(parts)], 1)
        return torch.sub(picked.sum(0), normalisers.logsumexp(0))


def _again(function: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    """The function's result. The backward pass calls it again, in place of keeping what it made."""
    return checkpoint(function, *args, use_reentrant=False) if torch.is_grad_enabled() else function(*args)
