"""A vector for each text or token. For a pair of texts, also their cosine, which is scored against a label."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import typer
from torch.nn import functional

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, MASK
from batchloom.cli.columns import LABELS, SCORES, choose_texts
from batchloom.cli.data.table import Block
from batchloom.cli.models import token_limit
from batchloom.cli.tasks.base import Row, Setup, Task, Verdict
from batchloom.cli.tasks.pooling import Recipe, pool, read_recipe
from batchloom.cli.tasks.regression import as_tensors, correlations, numbers_of
from batchloom.cli.terminal import note
from batchloom.core.model import context_length
from batchloom.running.forward import Forward

_SECOND = "second_text"


class Embed(Task):
    head, takes_pairs = "", True
    worst = "The pairs whose cosine is farthest from what their label leads one to expect."

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options = self.options
        self.label = self.choose_label((*LABELS, *SCORES), required=False)
        self.texts = choose_texts(self.table, options.text or [], self.label)
        own = read_recipe(self.checkpoint, pools=options.pooling is None)
        self._recipe, self._is_own = own or Recipe(), own is not None and options.pooling is None
        recipe, is_pair = self._recipe, len(self.texts) == 2
        if self.checkpoint.unreachable:
            note(f"warning: the hub cannot be reached for {self.checkpoint.unreachable}, which may set the pooling.")
        if options.pooling is not None:
            recipe.modes = {"none": [], "last": ["lasttoken"]}.get(options.pooling.value, [options.pooling.value])
        if options.normalize is not None:
            recipe.layers = recipe.layers[: -1 if recipe.layers[-1:] == ["normalize"] else None]
            recipe.layers += ["normalize"] * options.normalize
        if is_pair and not recipe.modes:
            raise typer.BadParameter(
                "a pair's cosine needs one vector a text. Give one --text.", param_hint="--pooling"
            )
        self.outputs = ("embedding", "second_embedding", "similarity") if is_pair else ("embedding",)
        if self.scores and is_pair and self.label:
            self.metrics, self.scored = ("pearson", "spearman"), ("similarity",)
            self.notes = self.stored = ("label",)
        elif self.scores:
            note("warning: there is nothing to score: that takes two texts and a label of how alike they are.")
            self.scores = False

    def describe(self) -> str:
        recipe = self._recipe
        steps = [f"{' and '.join(recipe.modes)} pooling" if recipe.modes else "a vector for each token"]
        steps += ["normalised" if layer == "normalize" else "a dense layer" for layer in recipe.layers]
        source = ", as the model's config says" if self._is_own and self.options.normalize is None else ""
        prefix = f"; each text follows the model's prompt {recipe.prefix!r}" if recipe.prefix else ""
        return f"{super().describe()}; {', '.join(steps)}{source}{prefix}"

    def load(self) -> Any:
        config = self.checkpoint.config
        # AutoModel gives a saved T5 encoder a decoder too.
        has_decoder = getattr(config, "is_encoder_decoder", False) or "T5Encoder" in str(config.architectures)
        self.unused_weights = ("pooler.", *(["decoder."] if has_decoder else []))
        model = super().load()
        wanted = self.options.max_length or self._recipe.max_length
        self.limit = token_limit(wanted, context_length(model)) if wanted else self.limit
        return model.get_encoder() if has_decoder else model

    def _encoded(self, block: Block, name: str) -> list[Row]:
        texts = [self._recipe.prefix + text for text in self.read_texts(block, name)]
        return self.encode_texts(block, [text.lower() for text in texts] if self._recipe.lower_case else texts)

    def encode(self, block: Block) -> list[Row]:
        rows = self._encoded(block, self.texts[0])
        for name in self.texts[1:]:
            for row, second in zip(rows, self._encoded(block, name), strict=True):
                row[_SECOND] = {**second, MASK: [1] * len(second[IDS])}
        for position, number in enumerate(
            numbers_of(self.table, block, self.label) if self.scores and self.label else ()
        ):
            rows[position]["label"] = number
        return rows

    def length(self, row: Row) -> int:
        return max(len(row[IDS]), len(row.get(_SECOND, row)[IDS]))

    def run_options(self, model: Any, keep: Sequence[str]) -> dict[str, Any]:
        recipe = self._recipe
        step = functools.partial(_step, Forward(model, keep, False), recipe.modes, recipe.layers)
        vector = ("row", None) if recipe.modes else ("row", IDS, None)
        axes = {"embedding": vector, "second_embedding": vector, "similarity": ("row",)}
        return {"step": step, "axes": axes, "loss": False}

    def score(self, answered: Iterable[tuple[Row, Row]]) -> dict[str, float]:
        pairs = as_tensors((float(result["similarity"]), row["label"]) for row, result in answered)
        self._centres, self._spreads = pairs.mean(1).tolist(), pairs.std(1, correction=0).clamp(min=1e-12).tolist()
        return correlations(*pairs)

    def judge(self, row: Row, result: Row) -> Verdict:
        values = float(result["similarity"]), row["label"]
        guess, wanted = ((v - c) / s for v, c, s in zip(values, self._centres, self._spreads, strict=True))
        return Verdict(abs(guess - wanted), {"label": values[1], "cosine": values[0]})


def _step(forward: Forward, modes: Sequence[str], layers: Sequence[Any], model: Any, batch: Batch) -> Row:
    def embed(inputs: Batch) -> Row:
        outputs = forward(model, inputs)
        return {**outputs, "embedding": pool(outputs["last_hidden_state"], inputs[MASK], modes, layers)}

    made = embed(Batch({name: value for name, value in batch.items() if name != _SECOND}))
    if _SECOND in batch:
        made["second_embedding"] = embed(Batch(batch[_SECOND]))["embedding"]
        made["similarity"] = functional.cosine_similarity(made["embedding"], made["second_embedding"])
    return made


make = Embed
