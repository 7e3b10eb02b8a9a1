"""A vector for each text or token, pooled as a sentence-transformers folder describes it.

For a pair of texts, also their cosine, which is scored against a label.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import typer
from torch.nn import functional

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, MASK
from batchloom.cli.columns import SCORES, TEXTS, USUAL_LABELS, choose_texts
from batchloom.cli.data.table import Block
from batchloom.cli.exits import ModelError
from batchloom.cli.models import Checkpoint, token_limit
from batchloom.cli.tasks.base import Row, Setup, Task, Verdict
from batchloom.cli.tasks.classify import numbers_of, with_warning
from batchloom.cli.tasks.prompts import Prompts, literal, names_in
from batchloom.cli.terminal import warning
from batchloom.core.model import ModelInfo, context_length
from batchloom.results.scoring import tasks
from batchloom.results.scoring.tasks import Columns, Measures
from batchloom.running.executors.model_call import ModelCall
from batchloom.running.options import Options as RunOptions

# In the order in which several are joined. Older configs have a switch for each.
_SWITCHES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid")
_SECOND = "second_text"


@dataclass
class EmbeddingRecipe:
    """`layers` follow the pooling: each is `"normalize"`, or a dense layer's weight, bias and activation."""

    modes: list[str] = field(default_factory=lambda: ["mean"])
    layers: list[Any] = field(default_factory=list)
    max_length: int | None = None
    lower_case: bool = False
    prefix: str = ""
    prompts: dict[str, str] = field(default_factory=dict)
    pools_prompt: bool = True


def _read_recipe(checkpoint: Checkpoint, pools: bool) -> EmbeddingRecipe | None:
    """Without `pools`, only what concerns the text is read."""
    modules = checkpoint.read_json("modules.json")
    if modules is None:
        return None
    try:
        text = checkpoint.read_json("sentence_bert_config.json") or {}
        prompts = checkpoint.read_json("config_sentence_transformers.json") or {}
        prefix = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or ""
        recipe = EmbeddingRecipe(
            max_length=text.get("max_seq_length"), lower_case=bool(text.get("do_lower_case")), prefix=prefix
        )
        recipe.prompts = dict(prompts.get("prompts") or {})
        for module in modules if pools else ():
            _add(recipe, checkpoint, module["type"].rpartition(".")[2], module["path"])
    except (KeyError, TypeError, AttributeError) as error:
        raise _cannot_follow(checkpoint, f"a config that is not as expected ({error!r})") from None
    return recipe


def _add(recipe: EmbeddingRecipe, checkpoint: Checkpoint, kind: str, folder: str) -> None:
    if kind == "Normalize":
        recipe.layers.append("normalize")
    elif kind == "Pooling":
        config = checkpoint.read_json(f"{folder}/config.json")
        modes = config.get("pooling_mode") or [m for m, key in _SWITCHES.items() if config.get(f"pooling_mode_{key}")]
        recipe.modes = [modes] if isinstance(modes, str) else list(modes)
        if not recipe.modes or set(recipe.modes) - _SWITCHES.keys():
            raise _cannot_follow(checkpoint, f"the pooling {recipe.modes}")
        recipe.pools_prompt = config.get("include_prompt") is not False
    elif kind == "Dense":
        from safetensors.torch import load_file

        config, file = checkpoint.read_json(f"{folder}/config.json"), checkpoint.file(f"{folder}/model.safetensors")
        activation = config["activation_function"].rpartition(".")[2]
        is_plain = not config.get("use_residual") and config.get("module_input_name") in (None, "sentence_embedding")
        if file is None or activation not in _ACTIVATIONS or not is_plain:
            raise _cannot_follow(checkpoint, f"the layer {folder}, which is no plain dense layer in safetensors")
        weights = load_file(file)
        recipe.layers.append([weights["linear.weight"], weights.get("linear.bias"), activation])
    elif kind != "Dropout" and not (kind == "Transformer" and not folder):
        raise _cannot_follow(checkpoint, f"the module {kind}")


def _cannot_follow(checkpoint: Checkpoint, what: str) -> ModelError:
    return ModelError(
        f"{checkpoint.name} makes its embeddings with {what}, and batchloom cannot follow that. "
        "To pool the encoder's own vectors instead, pass --pooling."
    )


def pool(states: torch.Tensor, mask: torch.Tensor, modes: Sequence[str], layers: Sequence[Any]) -> torch.Tensor:
    """Rows are padded on the right. With no modes, each token keeps its vector."""
    vectors = states.float()
    if modes:
        vectors = torch.cat([_pooled(vectors, mask.bool(), mode) for mode in modes], -1)
    for layer in layers:
        if layer == "normalize":
            vectors = functional.normalize(vectors, dim=-1)
        else:
            weight, bias = (None if part is None else part.to(vectors) for part in layer[:2])
            vectors = getattr(torch.nn, layer[2])()(functional.linear(vectors, weight, bias))  # type: ignore[arg-type]
    return vectors


def _pooled(states: torch.Tensor, mask: torch.Tensor, mode: str) -> torch.Tensor:
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states[torch.arange(len(states), device=mask.device), mask.sum(1) - 1]
    if mode == "max":
        return states.masked_fill(~mask[..., None], -torch.inf).amax(1)
    weights = (mask.cumsum(1) * mask if mode == "weightedmean" else mask).float()[..., None]
    total = (states.masked_fill(~mask[..., None], 0) * weights).sum(1)
    return total / (weights.sum(1).sqrt() if mode == "mean_sqrt_len_tokens" else weights.sum(1))


class Embed(Task):
    head, takes_pairs = "", True
    worst = "The pairs whose cosine is farthest from what their label leads one to expect."

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options = self.options
        self.label = self.choose_label((*USUAL_LABELS, *SCORES), required=False)
        own = _read_recipe(self.checkpoint, pools=options.pooling is None)
        self._recipe, self._is_own = own or EmbeddingRecipe(), own is not None and options.pooling is None
        recipe, is_pair = self._recipe, self._choose_texts()
        if (recipe.prefix or self._templates) and not recipe.pools_prompt:
            raise _cannot_follow(self.checkpoint, "a pooling that leaves out its prompt")
        if self.checkpoint.unreachable:
            warning(f"the hub cannot be reached for {self.checkpoint.unreachable}, which may set the pooling.")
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
            warning("there is nothing to score: that takes two texts and a label of how alike they are.")
            self.scores = False

    def _choose_texts(self) -> bool:
        """Whether there are two. `--prompt` is a template, the name of one of the model's prompts, or a prefix."""
        options, recipe, names = self.options, self._recipe, set(names_in(self.options.prompt))
        if options.prompt is not None:
            recipe.prefix = "" if names else recipe.prompts.get(options.prompt, literal(options.prompt))
        if names - {"", "text"}:
            if len(options.text or ()) > 1:
                raise typer.BadParameter("for a pair of texts it may name only {text}.", param_hint="--prompt")
            self._templates = [Prompts(self.table, options, self.label, TEXTS)]
            self.texts = self._templates[0].columns
            return False
        self.texts = choose_texts(self.table, options.text or [], self.label)
        each = (replace(options, text=[name]) for name in self.texts if names)
        self._templates = [Prompts(self.table, own, self.label, TEXTS) for own in each]
        return len(self.texts) == 2

    def describe(self) -> str:
        recipe = self._recipe
        steps = [f"{' and '.join(recipe.modes)} pooling" if recipe.modes else "a vector for each token"]
        steps += ["normalised" if layer == "normalize" else "a dense layer" for layer in recipe.layers]
        source = ", as the model's config says" if self._is_own and self.options.normalize is None else ""
        whose = "the model's" if recipe.prefix in recipe.prompts.values() else "the"
        prefix = f"; each text follows {whose} prompt {recipe.prefix!r}" if recipe.prefix else ""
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

    def _encoded(self, block: Block, place: int) -> list[Row]:
        given = self._templates[place].texts(block) if self._templates else self.read_texts(block, self.texts[place])
        texts = [self._recipe.prefix + text for text in given]
        return self.encode_texts(block, [text.lower() for text in texts] if self._recipe.lower_case else texts)

    def encode(self, block: Block) -> list[Row]:
        rows = self._encoded(block, 0)
        if "second_embedding" in self.outputs:
            for row, second in zip(rows, self._encoded(block, 1), strict=True):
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
        call = ModelCall(ModelInfo.of(model), RunOptions(keep=tuple(keep), wants_loss=False))
        step = functools.partial(_step, call, recipe.modes, recipe.layers)
        vector = ("row", None) if recipe.modes else ("row", IDS, None)
        axes = {"embedding": vector, "second_embedding": vector, "similarity": ("row",)}
        return {"step": step, "axes": axes, "loss": False}

    def settings(self) -> Row:
        layers = [layer if layer == "normalize" else layer[2] for layer in self._recipe.layers]
        return {"pooling": self._recipe.modes, "layers": layers, "prompt": self.options.prompt}

    def score(self, column: Columns) -> Measures:
        pairs = tasks.floats(column("similarity")), tasks.floats(column("label"))
        self._centres, self._spreads = [own.mean() for own in pairs], [max(own.std(), 1e-12) for own in pairs]
        return with_warning(tasks.correlations(*pairs), *pairs)

    def judge(self, row: Row, result: Row) -> Verdict:
        values = float(result["similarity"]), row["label"]
        guess, wanted = ((v - c) / s for v, c, s in zip(values, self._centres, self._spreads, strict=True))
        return Verdict(abs(guess - wanted), {"label": values[1], "cosine": values[0]})


def _step(forward: ModelCall, modes: Sequence[str], layers: Sequence[Any], model: Any, batch: Batch) -> Row:
    def embed(inputs: Batch) -> Row:
        outputs = forward(model, inputs)
        return {**outputs, "embedding": pool(outputs["last_hidden_state"], inputs[MASK], modes, layers)}

    made = embed(Batch({name: value for name, value in batch.items() if name != _SECOND}))
    if _SECOND in batch:
        made["second_embedding"] = embed(Batch(batch[_SECOND]))["embedding"]
        made["similarity"] = functional.cosine_similarity(made["embedding"], made["second_embedding"])
    return made


make = Embed
