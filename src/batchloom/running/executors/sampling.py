"""Sampling in which a sequence's tokens depend only on its own seed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

# In the order in which transformers applies them: the option, its class, and the value at which it does nothing.
_WARPERS = (
    ("temperature", "TemperatureLogitsWarper", 1.0),
    ("top_k", "TopKLogitsWarper", 0),
    ("top_p", "TopPLogitsWarper", 1.0),
    ("min_p", "MinPLogitsWarper", 0.0),
    ("typical_p", "TypicalLogitsWarper", 1.0),
    ("epsilon_cutoff", "EpsilonLogitsWarper", 0.0),
    ("eta_cutoff", "EtaLogitsWarper", 0.0),
)
_DEFAULT_TOP_K = 50


def sample_seed(seed: int, row_id: int, sample: int) -> int:
    entropy = np.random.SeedSequence([seed % 2**64, row_id], spawn_key=[sample] if sample else [])
    return int(entropy.generate_state(1, np.uint64)[0] >> np.uint64(1))


class Sampler:
    """Adds Gumbel noise, after which the greedy choice is an exact sample.

    `generate` itself draws for the whole batch from one generator, so a row's tokens would depend on its neighbours.

    Attributes:
        greedy_options: With these, `generate` leaves the sampling to this.
    """

    def __init__(self, setting: Callable[[str], Any], has_top_k: bool) -> None:
        import transformers

        self._warpers: dict[str, Any] = {}
        for name, kind, neutral in _WARPERS:
            value = setting(name)
            if value is None and name == "top_k" and not has_top_k:
                value = _DEFAULT_TOP_K
            if value not in (None, neutral):
                self._warpers[name] = getattr(transformers, kind)(type(neutral)(value))
        self.greedy_options = dict.fromkeys(self._warpers) | {"do_sample": False}

    def noisy(self, scores: torch.Tensor, generators: Sequence[torch.Generator]) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids of the tokens that each row may draw, in ascending order, and their scores with the noise."""
        ids, left = self._warped(scores)
        # A whole vocabulary of draws for each row, so that a token's noise does not depend on which others are left.
        drawn = torch.empty_like(left, dtype=torch.float32)
        waits = drawn.new_empty(scores.shape[1])
        for own, row, generator in zip(ids, drawn, generators, strict=True):
            torch.index_select(waits.exponential_(generator=generator), 0, own, out=row)
        return ids, left - drawn.clamp_(min=1e-30).log_()

    def _warped(self, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """With `top_k`, the warpers get only the likeliest tokens, unless a tie for last place reaches past them."""
        if (top_k := self._warpers.get("top_k")) is not None and 2 * top_k.top_k < scores.shape[1]:
            ids = scores.topk(2 * top_k.top_k, sorted=False).indices.sort().values
            left = scores.gather(1, ids)
            for name, warper in self._warpers.items():
                left = warper(None, left)
                if name == "top_k" and not (left == -torch.inf).any(1).all():
                    break
            else:
                return ids, left
        for warper in self._warpers.values():
            scores = warper(None, scores)
        return torch.arange(scores.shape[1], device=scores.device).expand_as(scores), scores

    def processor(self, seeds: Sequence[int]) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        """A logits processor for one call of `generate`."""
        generators: list[torch.Generator] = []

        def process(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            generators[:] = generators or [torch.Generator(scores.device).manual_seed(seed) for seed in seeds]
            ids, noisy = self.noisy(scores, generators)
            return noisy.new_full(scores.shape, -torch.inf).scatter_(1, ids, noisy)

        return process
