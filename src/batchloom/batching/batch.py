"""A dict of model inputs that knows its rows."""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeGuard

import numpy as np
import torch

from batchloom.batching.display import Overview, as_picture, as_text
from batchloom.batching.joins import Listed
from batchloom.batching.names import DECODER, IDS, LABEL_ALIASES, LABELS, MASK, TOKEN_POSITIONS
from batchloom.batching.packing import Packing
from batchloom.batching.placement import Placement, from_mask, from_positions, like_tokens
from batchloom.core.errors import BatchError, count
from batchloom.core.tree import Children, Path, map_leaves, name_of, nest, split_containers, walk

# The batch whose items this thread has read last.
_read = threading.local()


class Meta(dict[str, list[Any]]):
    """Non-model fields by dotted name, one entry a row. `meta["a"]["b"]` is `meta["a.b"]`."""

    def __init__(self, columns: Iterable[tuple[Path, list[Any]]] = ()) -> None:
        super().__init__()
        self.paths: dict[str, Path] = {}
        for path, values in columns:
            self[name_of(path)] = values
            self.paths[name_of(path)] = path

    def columns(self) -> list[tuple[Path, list[Any]]]:
        return [(self.paths.get(name, (name,)), values) for name, values in self.items()]

    def __missing__(self, name: str) -> Any:
        inside = Meta((path[1:], values) for path, values in self.columns() if path[0] == name)
        if not inside:
            raise KeyError(name)
        return inside


class _NotATensor(BatchError, AttributeError):
    """Also an `AttributeError`, so that `hasattr(batch, "shape")` stays a harmless question."""


class Batch(dict[str, Any]):
    """Model inputs by name: `model(**batch)`.

    Attributes:
        meta: Strings and other objects, one entry a row. They never reach the model.
        row_ids: Each row's index in its dataset, or `None` if the batch did not come from a loader.
        truncated_rows: The positions of the rows that were cut to `max_length`.
        weight: 1, or 0 for a filler, which only keeps a rank in step. A filler has no `row_ids` and no `rows()`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.meta = Meta()
        self.row_ids: list[int] | None = None
        self.truncated_rows: list[int] = []
        self.weight = 1.0
        self.known_placements: dict[Path, Placement] = {}
        self.known_lists: dict[Path, Listed] = {}
        self.known_num_rows: int | None = None
        self.packing: Packing | None = None
        if args and (original := self._rebuilt_from(type(args[0]))) is not None:
            vars(self).update(vars(original.copy()))

    # DDP and `Trainer` move a dict by `type(batch)(moved items)`, and ask it nothing else. So a batch notes that its
    # items were read, and one that is then made of them takes over what it knew of its rows.

    def items(self) -> Any:
        if not torch.compiler.is_compiling():
            _read.batch = weakref.ref(self)
        return super().items()

    def _rebuilt_from(self, form: type) -> Batch | None:
        """It must hold the very same tensors. Only DDP's form, a tuple of pairs, may hold them on another device."""
        original = None if torch.compiler.is_compiling() else getattr(_read, "batch", lambda: None)()
        if original is None or list(original) != list(self):
            return None

        def is_same(new: Any, old: Any) -> bool:
            if new is old or not (form is tuple and torch.is_tensor(new) and torch.is_tensor(old)):
                return new is old
            return new.device != old.device and (new.shape, new.dtype) == (old.shape, old.dtype)

        ours, theirs = dict(walk(dict(self))), dict(walk(dict(original)))
        is_rebuilt = ours.keys() == theirs.keys() and all(is_same(ours[path], theirs[path]) for path in ours)
        return original if is_rebuilt and self else None

    @property
    def num_rows(self) -> int:
        """How many rows the batch holds, also where a pack has them end to end."""
        if self.known_num_rows is not None:
            return self.known_num_rows
        return next((len(leaf) for _, leaf in walk(self) if torch.is_tensor(leaf) and leaf.ndim), 0)

    def placements(self) -> dict[Path, tuple[torch.Tensor, Placement]]:
        """Every tensor that has one entry a row, with where the rows lie in it."""
        num_rows, found = self.num_rows, {}
        for path, leaf in self.leaves():
            placement = self.known_placements.get(path)
            if placement is not None and placement.fits(leaf):
                found[path] = (leaf, placement)
            elif is_dense(leaf) and leaf.ndim:
                placement = like_tokens(path, leaf, self._token_placement())
                if len(placement.layout) == num_rows:
                    found[path] = (leaf, placement)
        return found

    def leaves(self) -> Iterable[tuple[Path, Any]]:
        """Each field with its path. A list with one entry a row is one field."""
        return walk(self, self._split if self.known_lists else split_containers)

    def _split(self, path: Path, node: Any) -> Children:
        return None if self._is_listed(path, node) else split_containers(path, node)

    def _is_listed(self, path: Path, node: Any) -> bool:
        return path in self.known_lists and self.known_lists[path].fits(node)

    def lists(self) -> dict[Path, tuple[list[Any], Listed]]:
        """Every field that is a list with one entry a row."""
        leaves = self.leaves() if self.known_lists else ()
        return {path: (leaf, self.known_lists[path]) for path, leaf in leaves if self._is_listed(path, leaf)}

    def with_joined_rows_apart(self) -> dict[str, Any]:
        """The fields, with a list of its rows' values in place of each joined one."""
        apart = {
            path: [own.to(tensor.device) for own in placement.but(form="torch", present=None).values(tensor)]
            for path, (tensor, placement) in self.placements().items()
            if placement.join_axis is not None
        }
        return dict(map_leaves(apart.get, self))

    def placed(self, name: str) -> tuple[torch.Tensor, Placement] | None:
        """One entry of `placements`."""
        if name not in self:
            return None
        placement = self.known_placements.get((name,))
        return (self[name], placement) if placement and placement.fits(self[name]) else self.placements().get((name,))

    def _token_placement(self) -> Placement | None:
        tokens = self.known_placements.get((IDS,))
        if tokens is not None and tokens.fits(self.get(IDS)):
            return tokens
        return from_mask(self[MASK]) if torch.is_tensor(self.get(MASK)) else None

    def rows(self) -> list[dict[str, Any]]:
        """The inverse of collating: each row's own values, as lists, arrays or tensors as they came."""
        columns = [
            (placement.source or path, placement.values(tensor))
            for path, (tensor, placement) in self.placements().items()
            if not placement.derived
        ]
        columns += [(listed.source, listed.values(entries)) for entries, listed in self.lists().values()]
        columns += self.meta.columns()
        return [
            nest((path, values[row]) for path, values in columns) for row in range(self.num_rows if self.weight else 0)
        ]

    def select(self, indices: Iterable[int] | slice, *, multiple_of: int | None = None) -> Batch:
        """A batch of the rows at these positions, padded no wider than they need."""
        every = np.arange(self.num_rows)
        wanted: Any = indices.cpu().numpy() if isinstance(indices, torch.Tensor) else indices
        if not isinstance(wanted, slice):
            wanted = np.array(list(wanted))
        try:
            chosen = every[wanted] if isinstance(wanted, slice) or len(wanted) else every[:0]
        except IndexError as error:
            raise BatchError(f"cannot select from a batch of {len(every)} rows: {error}.") from None
        if not len(chosen):
            raise BatchError("no rows are selected. Select at least one.")
        positions = chosen.tolist()
        parts = {
            path: placement.select(tensor, chosen, multiple_of)
            for path, (tensor, placement) in self.placements().items()
        }
        batch, lists = self.copy(), self.lists()
        fields: dict[Path, Any] = {path: tensor for path, (tensor, _) in parts.items()}
        fields |= {path: [entries[row] for row in positions] for path, (entries, _) in lists.items()}
        batch.update(map_leaves(fields.get, self, self._split))
        batch.known_placements = {path: placement for path, (_, placement) in parts.items() if not placement.is_gone}
        for path in parts.keys() - batch.known_placements.keys():
            _remove(batch, path)
        batch.known_lists = {path: listed.take(positions) for path, (_, listed) in lists.items()}
        batch.known_num_rows = len(positions)
        batch.meta = Meta((path, [values[row] for row in positions]) for path, values in self.meta.columns())
        batch.row_ids = self.row_ids and [self.row_ids[row] for row in positions]
        batch.truncated_rows = [new for new, old in enumerate(positions) if old in self.truncated_rows]
        if self.packing is not None:
            self.packing.describe(batch, batch.known_placements)
        return batch.with_moved_positions()

    def with_moved_positions(self) -> Batch:
        """Once the tokens have been padded anew: this batch, changed so that their positions point at them again."""
        tokens = self.known_placements.get((IDS,))
        for name in TOKEN_POSITIONS:
            if tokens and (own := self.known_placements.get((name,))) and own.raised_by is not None and name in self:
                before = (tokens.widths[0] - tokens.layout.shapes[:, 0]) * tokens.left
                self[name], self.known_placements[name,] = own.raised(self[name], before), own.but(raised_by=before)
        return self

    def padded_on(self, side: str) -> Batch:
        """This batch with its input tokens, and every field that follows them, padded on the "left" or "right"."""
        left, placed, tokens = side == "left", self.placements(), self._token_placement()
        moved = {}
        for path, (tensor, old) in placed.items():
            own = old.layout.shapes[:, : (old.sequence_axis or 0) + 1]
            follows = tokens is not None and np.array_equal(own[:, -tokens.layout.ndim :], tokens.layout.shapes)
            if old.left != left and old.sequence_axis is not None and (follows or not left) and path[-1] not in DECODER:
                new = old.but(left=left)
                moved[path] = (new.place(old.extract(tensor)).to(tensor.device), new)
        batch = self.map_tensors(lambda path, tensor: moved[path][0] if path in moved else tensor)
        batch.known_placements |= {path: placement for path, (_, placement) in (placed | moved).items()}
        return batch.with_moved_positions()

    def to(self, *args: Any, **kwargs: Any) -> Batch:
        """A new batch on another device or in another float dtype. Takes what `Tensor.to` takes.

        Only floating inputs are cast: never ids, masks or labels.
        """
        options = _to_options(args, kwargs)
        dtype, memory_format = options.pop("dtype", None), options.pop("memory_format", torch.preserve_format)
        format_ndim = {torch.channels_last: 4, torch.channels_last_3d: 5}.get(memory_format)

        def move(path: Path, tensor: torch.Tensor) -> torch.Tensor:
            casts = dtype is not None and tensor.is_floating_point() and not keeps_dtype(path)
            layout = memory_format if format_ndim in (None, tensor.ndim) else torch.preserve_format
            moved: torch.Tensor = tensor.to(dtype=dtype if casts else None, memory_format=layout, **options)
            return moved

        return self.map_tensors(move)

    def pin_memory(self) -> Batch:
        """A new batch in page-locked memory, from which copies to a GPU can overlap other work."""
        return self.map_tensors(lambda _, tensor: pinned(tensor) if can_pin(tensor) else tensor)

    def copy(self) -> Batch:
        batch = copy.copy(self)
        batch.meta = Meta(self.meta.columns())
        batch.known_placements = dict(self.known_placements)
        return batch

    def __repr__(self) -> str:
        return as_text(self._overview())

    def _repr_html_(self) -> str:
        return as_picture(self._overview())

    def _overview(self) -> Overview:
        # A pack that has lost its side information still shows its rows, by positions that start again.
        positions, is_bare = self.get("position_ids"), not self.known_placements and MASK not in self
        pack = from_positions(positions) if is_bare and torch.is_tensor(positions) else None
        title = [
            f"Batch of {count(self.num_rows, 'row')}",
            "" if self.packing is None else "shared" if MASK in self else "packed",
            f"a pack of {len(pack.layout):,}" if pack else "",
            "a filler" if not self.weight else "",
            f"{len(self.truncated_rows):,} truncated" if self.truncated_rows else "",
        ]
        return Overview(", ".join(filter(None, title)), self, self.meta, self.placements(), pack)

    def map_tensors(self, function: Callable[[Path, torch.Tensor], torch.Tensor]) -> Batch:
        batch = self.copy()
        batch.update(map_leaves(lambda path, leaf: function(path, leaf) if torch.is_tensor(leaf) else leaf, self))
        return batch

    # A model that is given the batch in place of a tensor first reads an attribute, indexes it or calls a torch
    # function on it, depending on the model. All three end in the same advice.

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        if not name.startswith("_") and hasattr(torch.Tensor, name):
            raise _not_a_tensor(self)
        raise AttributeError(f"'Batch' object has no attribute {name!r}")

    def __getitem__(self, key: str) -> Any:
        if not isinstance(key, str):
            raise _not_a_tensor(self)
        return super().__getitem__(key)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        def split(_: Path, node: Any) -> Any:
            return enumerate(node) if isinstance(node, (list, tuple)) else None

        given = walk([*args, *(kwargs or {}).values()], split)
        raise _not_a_tensor(next((leaf for _, leaf in given if isinstance(leaf, Batch)), Batch()))


def _remove(tree: dict[Any, Any], path: Path) -> None:
    """And with it each mapping that is then empty."""
    if len(path) > 1:
        _remove(tree[path[0]], path[1:])
    if len(path) == 1 or not tree[path[0]]:
        del tree[path[0]]


def _not_a_tensor(batch: Batch) -> BatchError:
    return _NotATensor(
        f"a Batch was used where a tensor is expected. It is a dict with the fields {list(batch)}. "
        "Write model(**batch) to pass them all, batch[name] for one field, or batch.select(rows) for some rows."
    )


def is_dense(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether it is a tensor that can be sliced, as sparse and nested ones cannot."""
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def can_pin(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and is_dense(tensor)


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """torch pins a tensor with its strides as they are, which fails for one that was expanded."""
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()


def keeps_dtype(path: Path) -> bool:
    """Whether a field is labels, ids or a mask, whose values must stay exact."""
    names = [str(key) for key in path]
    return any(name in (LABELS, *LABEL_ALIASES) or name.endswith(("_labels", "_ids", "mask")) for name in names)


def _to_options(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of any form of `Tensor.to`, by keyword."""
    options, flags = dict(kwargs), ["non_blocking", "copy"]
    for arg in (*args, *(options.pop(name) for name in ("other", "tensor") if name in options)):
        if isinstance(arg, torch.Tensor):
            options.update(device=arg.device, dtype=arg.dtype if arg.is_floating_point() else None)
        elif isinstance(arg, torch.dtype):
            options["dtype"] = arg
        elif isinstance(arg, bool):
            options[flags.pop(0)] = arg
        elif arg is not None:
            options["device"] = arg
    dtype = options.get("dtype")
    if dtype is not None and not dtype.is_floating_point:
        raise BatchError(f"Batch.to casts floating inputs to a floating dtype, but got {dtype}. Use Field(dtype=).")
    return options
