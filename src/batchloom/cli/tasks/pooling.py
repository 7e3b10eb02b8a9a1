"""Token vectors to one vector a text, as a sentence-transformers folder describes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

from batchloom.cli.exits import ModelError
from batchloom.cli.models import Checkpoint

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


@dataclass
class Recipe:
    """`layers` follow the pooling: each is `"normalize"`, or a dense layer's weight, bias and activation."""

    modes: list[str] = field(default_factory=lambda: ["mean"])
    layers: list[Any] = field(default_factory=list)
    max_length: int | None = None
    lower_case: bool = False
    prefix: str = ""


def read_recipe(checkpoint: Checkpoint, pools: bool) -> Recipe | None:
    """Without `pools`, only what concerns the text is read."""
    modules = checkpoint.read_json("modules.json")
    if modules is None:
        return None
    try:
        text = checkpoint.read_json("sentence_bert_config.json") or {}
        prompts = checkpoint.read_json("config_sentence_transformers.json") or {}
        prefix = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or ""
        recipe = Recipe(
            max_length=text.get("max_seq_length"), lower_case=bool(text.get("do_lower_case")), prefix=prefix
        )
        for module in modules if pools else ():
            _add(recipe, checkpoint, module["type"].rpartition(".")[2], module["path"])
    except (KeyError, TypeError, AttributeError) as error:
        raise _cannot_follow(checkpoint, f"a config that is not as expected ({error!r})") from None
    return recipe


def _add(recipe: Recipe, checkpoint: Checkpoint, kind: str, folder: str) -> None:
    if kind == "Normalize":
        recipe.layers.append("normalize")
    elif kind == "Pooling":
        config = checkpoint.read_json(f"{folder}/config.json")
        modes = config.get("pooling_mode") or [m for m, key in _SWITCHES.items() if config.get(f"pooling_mode_{key}")]
        recipe.modes = [modes] if isinstance(modes, str) else list(modes)
        if not recipe.modes or set(recipe.modes) - _SWITCHES.keys():
            raise _cannot_follow(checkpoint, f"the pooling {recipe.modes}")
        if recipe.prefix and config.get("include_prompt") is False:
            raise _cannot_follow(checkpoint, "a pooling that leaves out its prompt")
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
