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

    def noisy(self, scores: torch.Tensor, generators: Sequence[torch.Generator]) -> torch.Tensor:
        waits = torch.empty_like(scores, dtype=torch.float32)
        for row, generator in zip(waits, generators, strict=True):
            row.exponential_(generator=generator)
        left = None
        for name, warper in self._warpers.items():
            scores = warper(None, scores)
            if name == "top_k":  # Later warpers sort their input, so give them only the tokens that are left.
                left = scores.topk(int((scores != -torch.inf).sum(1).max().clamp(min=1))).indices.sort().values
                scores = scores.gather(1, left)
        if left is None:
            return scores - waits.clamp_(min=1e-30).log_()
        scores = scores - waits.gather(1, left).clamp_(min=1e-30).log_()
        return waits.fill_(-torch.inf).scatter_(1, left, scores.float())

    def processor(self, seeds: Sequence[int]) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        """A logits processor for one call of `generate`."""
        generators: list[torch.Generator] = []

        def process(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            generators[:] = generators or [torch.Generator(scores.device).manual_seed(seed) for seed in seeds]
            return self.noisy(scores, generators)

        return process
