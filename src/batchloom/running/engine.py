"""One run of the step: the batch goes to the device, and only what is needed of its outputs comes back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from batchloom.batching.batch import Batch
from batchloom.core.model import shifts_labels
from batchloom.core.tree import Path
from batchloom.results.chunk import PREDICTIONS, TARGETS
from batchloom.running.cpu_kernels import quick_kernels
from batchloom.running.failures import refuse_unknown_ids
from batchloom.running.generate import Generate
from batchloom.running.language import LanguageStep
from batchloom.running.loss import LossFunction, Terms, loss_terms
from batchloom.running.outputs import BARE, find, is_cache, is_empty, named_outputs, plain
from batchloom.running.transfer import Transfer

Step = Callable[[Any, Batch], Any]
Choice = str | Callable[[Any, Batch], Any] | None


@dataclass(frozen=True)
class Request:
    """What the caller needs of each batch. `keep=None` is every output that belongs to rows."""

    keep: tuple[str, ...] | None
    wants_loss: bool
    loss: LossFunction | None = None
    wants_scores: bool = False
    predictions: Choice = None
    targets: Choice = None

    def names(self) -> list[str]:
        return [*(self.keep or ()), *(name for name in (self.predictions, self.targets) if isinstance(name, str))]


@dataclass
class Returned:
    """On the host. `kept` has the path of each kept name that is an output; `scored` likewise for the metrics."""

    outputs: dict[Path, Any]
    terms: Terms
    kept: dict[str, Path]
    scored: dict[Path, Path]
    available: list[str]


class Engine:
    def __init__(
        self,
        model: Any,
        step: Step,
        request: Request,
        transfer: Transfer,
        objective: Any = None,
        language: LanguageStep | None = None,
    ) -> None:
        """With `language`, that runs in place of `step`."""
        self.model, self.step, self.request, self.transfer = model, step, request, transfer
        self.objective, self.language, self._shifts = objective, language, bool(shifts_labels(model))
        # A step of decoding has too few positions to gain from them.
        self._kernels = contextlib.nullcontext if isinstance(step, Generate) else quick_kernels(model)

    def run(self, batch: Batch) -> Returned:
        return self.start(batch)()

    def start(self, batch: Batch) -> Callable[[], Returned]:
        """Set the step going. The result, when called, waits for its outputs."""
        if self.transfer.device.type != "cpu":
            # On a GPU such an id ends the whole process, after which no row could be looked for.
            refuse_unknown_ids(self.model, batch)
        request, moved = self.request, self.transfer.to_device(batch)
        terms: Terms = {}
        with self._kernels():
            if self.language is None:
                returned = self.step(self.model, moved.copy())
            else:
                returned, terms = self.language(self.model, moved)
        outputs = {name: value for name, value in named_outputs(returned).items() if not is_empty(value)}
        if request.wants_loss and self.language is None:
            terms = loss_terms(returned, outputs, moved, request.loss, self.objective, self._shifts)

        wanted: dict[Path, Any] = {}
        kept, scored = {}, {}
        unnamed = [name for name, value in outputs.items() if name != "loss" and not is_cache(value)]
        for name in unnamed if request.keep is None else request.keep:
            if name != "loss" and (found := find(outputs, name)) is not None and not is_empty(found[1]):
                kept[name] = found[0]
                wanted[found[0]] = plain(found[1], caches=request.keep is not None)
        if request.wants_scores:
            default = next((name for name in ("logits", BARE, "predictions", "sequences") if name in outputs), None)
            default = default or (unnamed[0] if len(unnamed) == 1 else None)
            for role, choice in ((PREDICTIONS, request.predictions or default), (TARGETS, request.targets)):
                found = (role, choice(returned, moved)) if callable(choice) else find(outputs, choice or "")
                if found:
                    scored[role] = found[0]
                    wanted[found[0]] = found[1]

        wait, available = self.transfer.to_host([wanted, terms]), list(map(str, outputs))
        return lambda: Returned(*wait(), kept, scored, available)  # type: ignore[call-arg]

    @property
    def is_coarse(self) -> bool:
        """Whether arithmetic is in less than float32, whatever the dtype of the outputs."""
        device = self.transfer.device.type
        if self.transfer.dtype in (torch.float16, torch.bfloat16) or torch.is_autocast_enabled(device):
            return True
        if device != "cuda" or not isinstance(self.model, torch.nn.Module):
            return False
        # Convolutions use TF32 by default, and matrix products on request.
        convolves = any(type(module).__name__.startswith("Conv") for module in self.model.modules())
        matmul = torch.backends.cuda.matmul  # Older versions of torch have the flag only.
        return convolves or (
            matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
        )
