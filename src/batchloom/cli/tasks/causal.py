"""How well a language model predicts each row's next tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import typer

from batchloom.batching.names import IDS
from batchloom.batching.objectives.causal import CausalLM
from batchloom.cli.columns import USUAL_LABELS, choose_texts, texts_of
from batchloom.cli.data.table import Block
from batchloom.cli.exits import ModelError
from batchloom.cli.tasks.base import SKIPPED, Notice, Row, Setup, Task
from batchloom.core.compare import agree
from batchloom.core.model import context_length


class LanguageTask(Task):
    """Each text is a row of its own. A long one is not cut, since `evaluate` scores it by a sliding window."""

    outputs: tuple[str, ...] = ("loss", "loss_weight", "log_prob")
    scored = ("loss", "loss_weight")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.options.label is not None:
            raise typer.BadParameter("this task scores the texts themselves. Leave it out.", param_hint="--label")
        label = self.choose_label(USUAL_LABELS, required=False)
        self.texts = choose_texts(self.table, self.options.text or [], label, pairs=False)

    def load(self) -> Any:
        model = super().load()
        self.limit, most = self.options.max_length, context_length(model)
        window = self.options.context or most
        if most and window and window > most:
            raise typer.BadParameter(f"the model takes at most {most:,} tokens.", param_hint="--context")
        if self.options.stride and self.options.stride >= (window or 0):
            problem = f"it must be below the window's {window:,} tokens." if window else "it needs --context."
            raise typer.BadParameter(problem, param_hint="--stride")
        return model

    def encode(self, block: Block) -> Sequence[Row | None]:
        name = self.texts[0]
        texts = texts_of(block, name)
        rows = self.tokenise(block, texts, return_token_type_ids=False)
        for position, (text, row) in enumerate(zip(texts, rows, strict=True)):
            if not text.strip() or not row[IDS]:
                self.notices.add(Notice(SKIPPED, "skipped", f"with no text in {name!r}", name), block, position)
                rows[position] = None
        return rows

    def run_options(self, model: Any, keep: Sequence[str]) -> dict[str, Any]:
        return {"context": self.options.context, "stride": self.options.stride}


class Causal(LanguageTask):
    head, objective = "ForCausalLM", CausalLM()

    def describe(self) -> str:
        return super().describe() + ("" if self.scores else "; it scores the texts, and --task generate continues them")

    def run_options(self, model: Any, keep: Sequence[str]) -> dict[str, Any]:
        """XLNet and BERT load as causal models too, and would be shown each token that they are to predict."""
        middle = len(self.tokenizer) // 2
        samples = torch.tensor([[middle, middle + 1, last] for last in (middle + 2, middle - 1)], device=model.device)
        with torch.no_grad():
            first, second = (model(input_ids=ids[None]).logits[0, :-1] for ids in samples)
        if not agree(first, second, half=self.options.dtype.value != "float32"):
            raise ModelError(f"{self.checkpoint.name} sees the tokens that follow, so it is no causal language model.")
        return super().run_options(model, keep)


make = Causal
