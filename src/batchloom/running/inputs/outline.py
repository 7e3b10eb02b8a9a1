"""The size of every axis in another collator's batch, whatever holds it: tensors, arrays, lists or objects."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import is_dense
from batchloom.core.tree import Children, Path, is_numbers, split_containers, walk

Outline = dict[tuple[Path, int], int]


def arrays(fields: Mapping[str, Any], row_lists: Collection[Path]) -> dict[Path, list[Any]]:
    """All that has a shape, by path. The entries of one of the `row_lists`, one for each row, share their path."""
    found: dict[Path, list[Any]] = {}
    for path, leaf in walk(fields, _split):
        if _shape(leaf):
            shared = tuple(key for depth, key in enumerate(path) if path[:depth] not in row_lists)
            found.setdefault(shared, []).append(leaf)
    return found


def outline(found: Mapping[Path, list[Any]]) -> Outline:
    """The largest size of each axis of these `arrays`."""
    return {
        (path, axis): max(sizes)
        for path, leaves in found.items()
        for axis, sizes in enumerate(zip(*map(_shape, leaves), strict=False))
    }


def by_row(leaves: list[Any], num_rows: int) -> torch.Tensor | None:
    """One entry of `arrays` as `(rows, values)`, if it can be read so."""
    try:
        whole = torch.as_tensor(leaves[0]) if len(leaves) == 1 else torch.stack(list(map(torch.as_tensor, leaves)))
        return whole.movedim(whole.shape.index(num_rows), 0).flatten(1) if is_dense(whole) else None
    except (TypeError, ValueError, IndexError, RuntimeError):
        return None


def lists_of_one(row: Mapping[str, Any]) -> set[Path]:
    """In a batch of one row: the lists that may have an entry for each row."""
    found = set()

    def split(path: Path, node: Any) -> Children:
        children = _split(path, node)
        if children is not None and isinstance(node, (list, tuple)) and len(node) == 1:
            found.add(path)
        return children

    for _ in walk(row, split):
        pass
    return found


def _split(path: Path, node: Any) -> Children:
    if torch.is_tensor(node) or isinstance(node, str) or _shape(node):
        return None
    held = getattr(node, "__dict__", {}).items()
    tensors = [(name, value) for name, value in held if isinstance(value, (torch.Tensor, np.ndarray))]
    return split_containers(path, node) or tensors or None


def _shape(leaf: Any) -> tuple[int, ...]:
    if isinstance(leaf, np.ndarray) or (torch.is_tensor(leaf) and not leaf.is_nested):
        return tuple(leaf.shape)
    if type(leaf) is list and leaf and type(leaf[0]) in (list, np.ndarray):
        inner = _shape(leaf[0])
        return (len(leaf), *inner) if inner and _shape(leaf[-1]) == inner else ()
    return (len(leaf),) if is_numbers(leaf) else ()
