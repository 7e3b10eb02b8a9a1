"""The batch layer for PyTorch: everything between a dataset's rows and a model's results."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchloom.batching.batch import Batch
    from batchloom.batching.collator import Collator, collate
    from batchloom.batching.field import Field
    from batchloom.batching.objectives.causal import CausalLM
    from batchloom.batching.objectives.choices import Choices
    from batchloom.batching.objectives.masked import MaskedLM
    from batchloom.batching.objectives.permutation import PermutationLM
    from batchloom.batching.objectives.seq2seq import Seq2Seq
    from batchloom.batching.tags import align_tags
    from batchloom.checking.check import check
    from batchloom.core.errors import BatchError, BatchWarning
    from batchloom.distributed.collectives import gather, pad_across_processes
    from batchloom.loading.chunk import chunk
    from batchloom.loading.loader import loader
    from batchloom.results.comparison import Comparison, compare
    from batchloom.results.results import Results
    from batchloom.running.api import evaluate, predict
    from batchloom.running.executors.generate import Generate
    from batchloom.running.log_probs import log_probs
    from batchloom.text.encode import encode

__all__ = [
    "Batch",
    "BatchError",
    "BatchWarning",
    "CausalLM",
    "Choices",
    "Collator",
    "Comparison",
    "Field",
    "Generate",
    "MaskedLM",
    "PermutationLM",
    "Results",
    "Seq2Seq",
    "align_tags",
    "check",
    "chunk",
    "collate",
    "compare",
    "encode",
    "evaluate",
    "gather",
    "loader",
    "log_probs",
    "pad_across_processes",
    "predict",
]

# Names load on first use, so that the command line can print its help without waiting for torch.
_HOMES = {
    "Batch": "batching.batch",
    "BatchError": "core.errors",
    "BatchWarning": "core.errors",
    "CausalLM": "batching.objectives.causal",
    "Choices": "batching.objectives.choices",
    "Collator": "batching.collator",
    "Comparison": "results.comparison",
    "Field": "batching.field",
    "Generate": "running.executors.generate",
    "MaskedLM": "batching.objectives.masked",
    "PermutationLM": "batching.objectives.permutation",
    "Results": "results.results",
    "Seq2Seq": "batching.objectives.seq2seq",
    "align_tags": "batching.tags",
    "check": "checking.check",
    "chunk": "loading.chunk",
    "collate": "batching.collator",
    "compare": "results.comparison",
    "encode": "text.encode",
    "evaluate": "running.api",
    "gather": "distributed.collectives",
    "loader": "loading.loader",
    "log_probs": "running.log_probs",
    "pad_across_processes": "distributed.collectives",
    "predict": "running.api",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name not in _HOMES:
            raise AttributeError(f"module 'batchloom' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)
