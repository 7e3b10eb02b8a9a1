"""Names for what a step returns, and the choice of what to keep."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from batchloom.core.errors import BatchError
from batchloom.core.tree import Index, Path, map_leaves, split_containers, split_except_numbers

BARE = "output"
# transformers renamed the first to the second; either name works with any version.
CACHE_NAMES = ("past_key_values", "cache")


def named_outputs(returned: Any) -> dict[Any, Any]:
    """A mapping, dataclass or named tuple names its own parts. Anything else is the one output, `output`."""
    children = list(split_containers((), returned) or ())
    if isinstance(returned, Mapping) or (children and not isinstance(children[0][0], Index)):
        return dict(children)
    return {BARE: returned}


def is_cache(value: Any) -> bool:
    return hasattr(value, "get_seq_length")


def is_empty(value: Any) -> bool:
    if isinstance(value, (tuple, Mapping)):
        return all(map(is_empty, value.values() if isinstance(value, Mapping) else value))
    return value is None or (isinstance(value, list) and not value)


def find(outputs: Mapping[Any, Any], name: str) -> tuple[Path, Any] | None:
    """The path and value of an output by its dotted name, in which `-1` is the last of a tuple."""
    for known in (name, *(CACHE_NAMES if name in CACHE_NAMES else ())):
        if known in outputs and (known == name or is_cache(outputs[known])):
            return (name,), outputs[known]
    path: Path = ()
    node: Any = outputs
    for part in name.split("."):
        children = list(split_containers(path, node) or ())
        match = next((child for child in children if str(child[0]) == part), None)
        if match is None and isinstance(node, (tuple, list)) and part in map(str, range(-len(node), 0)):
            match = Index(part), node[int(part)]
        if match is None:
            return None
        path, node = (*path, match[0]), match[1]
    return path, node


def plain(value: Any, *, caches: bool) -> Any:
    """A tree whose caches are tuples of each layer's tensors, or else `None`."""

    def convert(_: Path, leaf: Any) -> Any:
        if not is_cache(leaf):
            return leaf.copy() if type(leaf) is list else leaf
        return tuple(tuple(filter(torch.is_tensor, layer)) for layer in leaf) if caches else None

    return map_leaves(convert, value, split_except_numbers)


def not_found(name: str, outputs: list[str], fields: list[str], asked_by: str) -> BatchError:
    advice = ""
    if name.partition(".")[0].endswith("attentions"):
        advice = " Only eager attention returns its weights: load the model with attn_implementation='eager'."
    return BatchError(
        f"{asked_by} names it, but it is absent or empty. The outputs are {outputs} and the input fields are {fields}."
        + advice,
        field=name,
    )
