"""The default step for a CTC model, which also gives each row's transcript."""

from __future__ import annotations

from typing import Any

from batchloom.batching.batch import Batch
from batchloom.core.model import ModelInfo
from batchloom.core.tree import Path
from batchloom.results.chunk import Cells
from batchloom.running.executors.model_call import ModelCall
from batchloom.running.options import Options


class CTCCall(ModelCall):
    """`text` holds each frame's likeliest token until the padding has been cut off, and is then decoded."""

    def __init__(self, model: ModelInfo, options: Options, tokenizer: Any) -> None:
        super().__init__(model, options)
        self._tokenizer, self._is_scored = tokenizer, options.predictions == "text"

    @staticmethod
    def fits(model: ModelInfo, tokenizer: Any) -> bool:
        return model.is_transformers and type(model.inner).__name__.endswith("ForCTC") and hasattr(tokenizer, "decode")

    def __call__(self, model: Any, batch: Batch) -> Any:
        outputs = super().__call__(model, batch)
        if self._is_scored or "text" not in batch.meta:  # Otherwise the name means the rows' own.
            outputs["text"] = outputs["logits"].argmax(-1)
        return outputs

    def by_row(self, columns: dict[Path, Cells]) -> dict[Path, Cells]:
        if (ids := columns.get(("text",))) is not None:
            columns["text",] = [self._tokenizer.decode(ids[row].tolist()) for row in range(len(ids))]
        return columns
