"""Sampling in a batch, with a random stream of its own for each row."""

from __future__ import annotations

from collections.abc import Callable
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


def row_seed(seed: int, row_id: int) -> int:
    return int(np.random.SeedSequence([seed % 2**64, row_id]).generate_state(1, np.uint64)[0] >> np.uint64(1))


class RowSampler:
    """A logits processor that adds Gumbel noise, after which the greedy choice is an exact sample.

    `generate` itself draws for the whole batch from one generator, so a row's tokens would depend on its neighbours.
    """

    def __init__(self, setting: Callable[[str], Any], seeds: list[int]) -> None:
        self._setting, self._seeds = setting, seeds
        self._warpers: list[Any] = []
        self._generators: list[torch.Generator] = []

    def take_over(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options for a greedy `generate` that samples through this processor."""
        import transformers

        options = dict(options)
        for name, kind, neutral in _WARPERS:
            value = self._setting(name)
            if value is None and name == "top_k" and name not in options:
                value = _DEFAULT_TOP_K
            if value not in (None, neutral):
                self._warpers.append(getattr(transformers, kind)(type(neutral)(value)))
                options[name] = None
        processors = transformers.LogitsProcessorList([*(options.get("logits_processor") or ()), self])
        return {**options, "do_sample": False, "logits_processor": processors}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._generators = self._generators or [torch.Generator(scores.device).manual_seed(s) for s in self._seeds]
        for warper in self._warpers:
            scores = warper(input_ids, scores)
        waits = torch.empty_like(scores, dtype=torch.float32)
        for row, generator in zip(waits, self._generators, strict=True):
            row.exponential_(generator=generator)
        return scores - waits.clamp_(min=1e-30).log_()
