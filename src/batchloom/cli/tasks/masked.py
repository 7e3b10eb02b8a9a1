"""How well a language model restores hidden tokens, or its guesses for the masks that the texts hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS
from batchloom.batching.objectives.masked import MaskedLM
from batchloom.cli.columns import texts_of
from batchloom.cli.data.table import Block
from batchloom.cli.exits import ModelError
from batchloom.cli.tasks.base import Notice, Row, Setup, Task, reading_step
from batchloom.cli.tasks.causal import LanguageTask


class Masked(LanguageTask):
    head = "ForMaskedLM"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.tokenizer.mask_token is None:
            raise ModelError(f"the tokenizer of {self.checkpoint.name} has no mask token.")
        self._rate = 0.15 if self.options.mask_rate is None else self.options.mask_rate
        self.objective = MaskedLM(self._rate, seed=self.options.seed)

    def describe(self) -> str:
        return f"{super().describe()}; masking {self._rate * 100:g}% of the tokens with seed {self.options.seed}"


class FillMask(Task):
    head, outputs = "ForMaskedLM", ("prediction", "score")

    def __init__(self, setup: Setup, texts: list[str]) -> None:
        super().__init__(setup)
        self.texts = texts

    def describe(self) -> str:
        return f"{super().describe()}; filling in each {self.tokenizer.mask_token}"

    def encode(self, block: Block) -> list[Row]:
        rows = self.encode_texts(block, self.read_texts(block, self.texts[0]))
        for position, row in enumerate(rows):
            if self.tokenizer.mask_token_id not in row[IDS]:
                self.notices.add(Notice("no mask", "there is no mask to fill in"), block, position)
        return rows

    def run_options(self, model: Any, keep: Sequence[str]) -> dict[str, Any]:
        return reading_step(model, keep, False, _read, dict.fromkeys(self.outputs, ("row",)), tokenizer=self.tokenizer)


def _read(outputs: Any, batch: Batch, tokenizer: Any) -> Row:
    masked = batch[IDS] == tokenizer.mask_token_id
    best = [
        logits[places].float().softmax(-1).max(-1) for logits, places in zip(outputs["logits"], masked, strict=True)
    ]
    words = [[tokenizer.decode([id_]).strip() for id_ in row.indices.tolist()] for row in best]
    return {"prediction": words, "score": [row.values for row in best]}


def make(setup: Setup) -> Task:
    task = Masked(setup)
    if setup.scores or setup.options.mask_rate is not None:
        return task
    texts = (text for block in setup.table.blocks() for text in texts_of(block, task.texts[0]))
    return FillMask(setup, task.texts) if any(task.tokenizer.mask_token in text for text in texts) else task
