"""The one tree walker: for rows, batches and model outputs alike."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from batchloom.core.errors import BatchError

MAX_DEPTH = 32
_NUMBERS = frozenset({int, float, bool})

Path = tuple[Hashable, ...]
Children = Iterable[tuple[Hashable, Any]] | None
Split = Callable[[Path, Any], Children]


class Index(int):
    """A place in a list or tuple, as opposed to a mapping key that happens to be an integer."""


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def is_under(path: Path, name: str) -> bool:
    """Whether the dotted `name` is this path or one of its ancestors."""
    return f"{name_of(path)}.".startswith(f"{name}.")


def split_containers(path: Path, node: Any) -> Children:
    """The children of a mapping, dataclass, tuple or list. Anything else, and an empty container, is a leaf."""
    if not _is_container(type(node)):  # type: ignore[arg-type]
        return None
    if isinstance(node, Mapping):
        return list(node.items()) or None
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return list(zip(getattr(node, "_fields"), node, strict=True)) or None  # noqa: B009
    if isinstance(node, (list, tuple)):
        return [(Index(index), child) for index, child in enumerate(node)] or None
    return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)] or None


def is_numbers(node: Any) -> bool:
    """Whether it is a list of Python numbers, such as `tolist()` gives."""
    return type(node) is list and bool(node) and type(node[0]) in _NUMBERS and _NUMBERS.issuperset(map(type, node))


def split_except_numbers(path: Path, node: Any) -> Children:
    """For a walk that need not visit each number of a list, which costs a thousand times what copying it does."""
    return None if is_numbers(node) else split_containers(path, node)


@functools.lru_cache(256)
def _is_container(kind: type) -> bool:
    """By type, since asking each tensor whether it is a mapping or a dataclass takes most of a walk's time."""
    return issubclass(kind, (Mapping, list, tuple)) or dataclasses.is_dataclass(kind)


def walk(tree: Any, split: Split = split_containers, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf with its path, depth first. `split` gives a node's children, or `None` for a leaf."""
    children = split(path, tree)
    if children is None:
        yield path, tree
        return
    if len(path) >= MAX_DEPTH:
        raise BatchError(f"nested more than {MAX_DEPTH} levels deep. Flatten it.", field=name_of(path[:1]))
    for key, child in children:
        yield from walk(child, split, (*path, key))


def map_leaves(
    function: Callable[[Path, Any], Any], tree: Any, split: Split = split_containers, path: Path = ()
) -> Any:
    """A new tree of the same structure. Mappings become plain dicts; other containers keep their type."""
    children = split(path, tree)
    if children is None:
        return function(path, tree)
    mapped = {key: map_leaves(function, child, split, (*path, key)) for key, child in children}
    if isinstance(tree, Mapping):
        return mapped
    if isinstance(tree, (list, tuple)):
        return type(tree)(*mapped.values()) if hasattr(tree, "_fields") else type(tree)(mapped.values())
    clone = copy.copy(tree)
    for key, child in mapped.items():
        object.__setattr__(clone, str(key), child)
    return clone


def nest(leaves: Iterable[tuple[Path, Any]]) -> dict[Any, Any]:
    """The inverse of `walk`: dicts, with tuples where all the places of a sequence are present."""
    tree: dict[Any, Any] = {}
    branches: dict[Any, list[tuple[Path, Any]]] = {}
    for path, leaf in leaves:
        tree[path[0]] = leaf
        if len(path) > 1:
            branches.setdefault(path[0], []).append((path[1:], leaf))
    for key, branch in branches.items():
        node = nest(branch)
        is_sequence = all(isinstance(child, Index) and child == place for place, child in enumerate(node))
        tree[key] = tuple(node.values()) if is_sequence else node
    return tree


def path_to_json(path: Path, spell: Callable[[Hashable], Any] = str) -> list[Any]:
    """A place in a tuple is written as `[2]`, to tell it from the key `2`. `spell` writes keys that JSON lacks."""
    return [
        [int(key)] if isinstance(key, Index) else key if isinstance(key, (str, int)) else spell(key) for key in path
    ]


def path_from_json(keys: Iterable[Any]) -> Path:
    return tuple(Index(key[0]) if isinstance(key, list) else key for key in keys)
