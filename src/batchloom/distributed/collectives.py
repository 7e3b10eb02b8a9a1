"""Gathering and padding trees across processes."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from batchloom.core import codec
from batchloom.core.errors import BatchError
from batchloom.core.ragged import fill_value
from batchloom.core.tree import (
    Children,
    Path,
    map_leaves,
    name_of,
    nest,
    path_from_json,
    path_to_json,
    split_containers,
    walk,
)
from batchloom.distributed.ranks import Ranks


class _Leaf(NamedTuple):
    """One rank's leaf, as the others learn of it. `what` must agree among the ranks that have rows."""

    what: str | None
    rows: int
    detail: Any
    raw: Any = b""


def gather(tree: Any, *, group: Any = None) -> Any:
    """Every rank's rows. Each leaf becomes a list with one entry a row, in rank order.

        gather({"logits": logits, "ids": ["a", "b"]})   # {"logits": [tensor, ...], "ids": ["a", "b", ...]}

    A leaf is a tensor or an array, whose axis 0 is rows, or a list with one entry a row. A lone number or string is
    one row. Mappings and tuples of leaves are containers. Shapes may differ between ranks, and a rank without rows may
    pass empty leaves or `None`. Tensors come back detached, on the device of this rank's own.

    Args:
        tree: This rank's rows.
        group: The process group; by default all ranks. Without one, the result is this process's own rows.
    """
    leaves: dict[Path, Any] = {}

    def describe() -> dict[Path, _Leaf]:
        leaves.update(walk(tree, _split))
        return {path: _describe_rows(leaf) for path, leaf in leaves.items()}

    everyones = _exchange(describe, Ranks(group))
    paths = _agreed_paths(everyones)
    with _without_garbage_collection():
        gathered = {path: _rows(path, everyones, getattr(leaves.get(path), "device", None)) for path in paths}
    return gathered[()] if paths == [()] else nest((("tree", *path), rows) for path, rows in gathered.items())["tree"]


def pad_across_processes(tree: Any, *, fill: float = 0, side: str = "right", group: Any = None) -> Any:
    """The tree with each tensor padded, on every axis but the first, to the largest size on any rank.

    Dtypes and devices stay as they are, and so does all that is not a tensor.

    Args:
        tree: Any tree, with the same structure on each rank.
        fill: The value to pad with.
        side: "right" or "left".
        group: The process group; by default all ranks.
    """

    def describe() -> dict[Path, _Leaf]:
        if side not in ("left", "right"):
            raise BatchError(f"side is 'left' or 'right', but got {side!r}.")
        tensors = {path: leaf for path, leaf in walk(tree) if torch.is_tensor(leaf) and leaf.ndim}
        for tensor in tensors.values():
            fill_value(fill, tensor.dtype)
        return {path: _Leaf(_what(tensor), len(tensor), list(tensor.shape)) for path, tensor in tensors.items()}

    everyones = _exchange(describe, Ranks(group))
    _agreed_paths(everyones)

    def pad(path: Path, leaf: Any) -> Any:
        if not torch.is_tensor(leaf) or not leaf.ndim:
            return leaf
        shapes = [found[path].detail for found in everyones if path in found]
        shapes = [shape for shape in shapes if shape[0]] or shapes  # A rank without rows may pass any empty tensor.
        ndim = max(map(len, shapes))
        widths = np.max([shape[1:] for shape in shapes if len(shape) == ndim], axis=0).astype(int).tolist()
        if not len(leaf):
            return leaf.new_empty((0, *widths))
        gaps = [width - size for width, size in zip(widths, leaf.shape[1:], strict=True)]
        pairs = [(gap, 0) if side == "left" else (0, gap) for gap in reversed(gaps)]
        return functional.pad(leaf, sum(pairs, ()), value=fill) if any(gaps) else leaf

    return map_leaves(pad, tree)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A tensor for each of many rows makes Python search the whole heap again and again, which doubles the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _split(path: Path, node: Any) -> Children:
    """A list is rows. So is a tuple, unless it holds leaves: `hidden_states` is a container, `("a", "b")` is not."""
    if hasattr(type(node), "with_joined_rows_apart"):  # A `Batch`.
        node = node.with_joined_rows_apart()
    holds_leaves = isinstance(node, tuple) and any(
        isinstance(item, (torch.Tensor, np.ndarray, list, tuple, Mapping)) for item in node
    )
    is_rows = isinstance(node, (list, tuple)) and not holds_leaves and not hasattr(node, "_fields")
    return None if is_rows else split_containers(path, node)


def _what(tensor: torch.Tensor) -> str:
    return f"a {codec.dtype_name(tensor.dtype)} tensor with {tensor.ndim} axes"


def _describe_rows(leaf: Any) -> _Leaf:
    if leaf is None or (isinstance(leaf, Mapping) and not leaf):
        return _Leaf(None, 0, None)
    if isinstance(leaf, np.ndarray):
        leaf = codec.from_array(leaf)
    if torch.is_tensor(leaf):
        leaf = leaf if leaf.ndim else leaf[None]
        return _Leaf(_what(leaf), len(leaf), [codec.dtype_name(leaf.dtype), list(leaf.shape)], codec.raw_bytes(leaf))
    rows = list(leaf) if isinstance(leaf, (list, tuple)) else [leaf]
    if rows and all(map(torch.is_tensor, rows)) and len({row.dtype for row in rows}) == 1:
        flat, name = torch.cat([row.reshape(-1) for row in rows]), codec.dtype_name(rows[0].dtype)
        return _Leaf("a list", len(rows), [name, None, [list(row.shape) for row in rows]], codec.raw_bytes(flat))
    return _Leaf("a list", len(rows), None, codec.dumps(rows).encode())


def _exchange(describe: Callable[[], dict[Path, _Leaf]], ranks: Ranks) -> list[dict[Path, _Leaf]]:
    """Every rank's leaves. A rank that cannot describe its own sends the reason, so that all raise and none waits."""
    failure, leaves = None, {}
    try:
        leaves = describe()
        listed = [[path_to_json(path, lambda key: key), *leaf[:3], len(leaf.raw)] for path, leaf in leaves.items()]
        header = codec.dumps(listed).encode()
    except Exception as error:
        failure, leaves, header = error, {}, codec.dumps(str(error)).encode()
    everyones = []
    parts = [len(header).to_bytes(8, "little"), header, *(leaf.raw for leaf in leaves.values())]
    for rank, payload in enumerate(ranks.exchange(parts)):
        start = 8 + int.from_bytes(payload[:8].tobytes(), "little")
        listed = codec.loads(payload[8:start].tobytes())
        if isinstance(listed, str):
            raise BatchError(f"rank {rank}: {listed}") from failure
        found = {}
        for keys, what, rows, detail, size in listed:
            found[path_from_json(keys)] = _Leaf(what, rows, detail, payload[start : start + size])
            start += size
        everyones.append(found)
    return everyones


def _agreed_paths(everyones: list[dict[Path, _Leaf]]) -> list[Path]:
    """The tree's paths, if the ranks that have rows agree on them and on what they hold."""
    filled = [(rank, found) for rank, found in enumerate(everyones) if any(leaf.rows for leaf in found.values())]
    if not filled:
        return list(max(everyones, key=lambda found: (len(found), () not in found)))
    first, expected = filled[0]
    for rank, found in filled[1:]:
        if differing := sorted(map(name_of, found.keys() ^ expected.keys())):
            raise BatchError(
                f"the ranks' trees differ: rank {first} has {list(map(name_of, expected))} and rank {rank} has "
                f"{list(map(name_of, found))}. Pass the same keys on every rank.",
                field=differing[0] or None,
            )
    for path in expected:
        kinds = {found[path].what: rank for rank, found in reversed(filled) if found[path].rows}
        if len(kinds) > 1:
            told = " and ".join(
                f"{what} on rank {rank}" for what, rank in sorted(kinds.items(), key=lambda kind: kind[1])
            )
            raise BatchError(f"it is {told}. Make it the same on every rank.", field=name_of(path) or None)
    return list(expected)


def _rows(path: Path, everyones: list[dict[Path, _Leaf]], device: Any) -> list[Any] | None:
    if all(found[path].what is None for found in everyones if path in found):
        return None
    rows: list[Any] = []
    for found in everyones:
        leaf = found.get(path)
        if leaf is None or leaf.what is None:
            # One `None` for each of the rank's rows, so that the lists of all leaves stay in line.
            rows += [None] * max((other.rows for other in found.values()), default=0)
        elif leaf.detail is None:
            rows += codec.loads(leaf.raw.tobytes())
        elif leaf.rows:
            name, shape, *each = leaf.detail
            flat = codec.from_bytes(leaf.raw, codec.dtype_named(name)).to(device)
            if each:
                rows += map(torch.Tensor.view, flat.split_with_sizes(list(map(math.prod, each[0]))), each[0])
            else:
                rows += flat.view(shape).unbind()
    return rows
