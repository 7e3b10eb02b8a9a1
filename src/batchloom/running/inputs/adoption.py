"""Another collator's batch as a `Batch`, with each row's place found from the mask and from the rows themselves.

The places serve to cut the model's outputs. The batch itself is not cut, since a field such as joined patches or a
pixel mask follows its rows in a way that only its collator knows. For some of its rows, the collator is called again.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Batch, Meta, is_dense
from batchloom.batching.flat import FlatBatch
from batchloom.batching.names import DECODER, IDS, IGNORE, LABELS, MASK, PER_TOKEN, label_alias
from batchloom.batching.packing import PACK_ITEMS
from batchloom.batching.placement import Placement, from_positions
from batchloom.batching.reading import as_objects, check_rows, raw_columns, read_column
from batchloom.core.errors import BatchError, NotByRowsError, count, dataset_row
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, is_numbers, walk
from batchloom.results.chunk import Cells


class AdoptedBatch(Batch):
    """`collate_again(positions)` gives the collator's own batch for some of the rows."""

    collate_again: Callable[[Sequence[int]], Batch] | None = None

    def select(self, indices: Iterable[int] | slice, *, multiple_of: int | None = None) -> Batch:
        if self.collate_again is None or is_fully_placed(self):
            return super().select(indices, multiple_of=multiple_of)
        every = np.arange(self.num_rows)
        positions = every[indices if isinstance(indices, slice) else np.array(list(indices))].tolist()
        if positions == every.tolist():
            return self.copy()
        again = self.collate_again(positions)
        moved = dict(walk(self))

        def like(path: Path, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(moved[path]) if torch.is_tensor(moved.get(path)) else tensor

        return again.map_tensors(like)

    def map_tensors(self, function: Callable[[Path, torch.Tensor], torch.Tensor]) -> Batch:
        batch = super().map_tensors(function)
        batch.update({name: _with_types_of(self[name], value) for name, value in batch.items()})
        return batch


def _with_types_of(old: Any, new: Any) -> Any:
    """A model may read a nested mapping by attribute, as a tokenizer's `BatchEncoding` allows."""
    if type(new) is dict and new:
        mapping = new if type(old) is dict or not isinstance(old, MutableMapping) else copy.copy(old)
        mapping.update({name: _with_types_of(old[name], value) for name, value in new.items()})
        return mapping
    return type(new)(map(_with_types_of, old, new)) if type(new) in (list, tuple) else new


def is_fully_placed(batch: Batch) -> bool:
    """Whether every tensor is known to hold the rows in a certain place, so that the batch may be cut."""
    for path, leaf in batch.leaves():
        known = batch.known_placements.get(path)
        if not torch.is_tensor(leaf) or (known is not None and known.fits(leaf)):
            continue
        if batch.packing is not None and path[0] in PACK_ITEMS:
            continue
        found = batch.placed(str(path[0])) if len(path) == 1 else None
        if found is None or leaf.ndim > 1 + (found[1].sequence_axis is not None):
            return False
    return True


def may_lose_padding(batch: Batch) -> bool:
    """Whether a mask shows the padding, and no tensor without a known place is as wide as that on any axis."""
    placed = batch.placements()
    if (MASK,) not in placed or placed[MASK,][1].sequence_axis is None:
        return False
    follows = {path for path, (_, placement) in placed.items() if placement.sequence_axis is not None}
    others = (leaf for path, leaf in walk(batch) if torch.is_tensor(leaf) and path not in follows)
    widths = {placed[path][1].widths[0] for path in follows if placed[path][1].widths != placed[path][1].narrowest()}
    return is_fully_placed(batch) or all(is_dense(leaf) and widths.isdisjoint(leaf.shape) for leaf in others)


def columns_of(rows: Any, fields: Any, tuples: bool = False) -> dict[Path, Any]:
    try:
        return dict(raw_columns(check_rows(rows, tuples=tuples), fields))
    except BatchError:  # The collator refuses such rows itself, or else it takes rows that are no mappings.
        return {}


def as_given(values: Any) -> Cells:
    try:
        is_sparse = isinstance(values, list) and any(torch.is_tensor(own) and not is_dense(own) for own in values)
        column = None if is_sparse else read_column(values, exact=True)
    except BatchError:
        column = None
    if column is None or (column.form == "python" and not column.ragged.values.numel()):
        return as_objects(values)
    if column.present is None:
        return column.ragged
    places = np.cumsum(column.present) - 1
    return [column.ragged[place] if has else None for place, has in zip(places, column.present, strict=True)]


def adopt(made: Any, columns: dict[Path, Any], num_rows: int) -> Batch:
    """Another collator's batch. Lengths come from its attention mask, and for other fields from the rows."""
    if isinstance(made, Batch) and made.known_num_rows == num_rows:
        return made.padded() if isinstance(made, FlatBatch) else made
    if not isinstance(made, Mapping):
        raise NotByRowsError(
            f"the collator must return a mapping of model inputs, but it returned a {type(made).__name__}."
        )
    meta = [name for name, value in made.items() if _is_plain_list(value) and len(value) == num_rows]
    batch = AdoptedBatch({name: value for name, value in made.items() if name not in meta})
    if any(torch.is_tensor(leaf) and not leaf.is_cpu for _, leaf in walk(batch)):
        batch.update(batch.to("cpu"))  # Rows are found and cut on the CPU.
    batch.meta = Meta(((name,), made[name]) for name in meta)
    batch.known_num_rows = num_rows
    if (tokens := _tokens_as_given(batch, columns)) is not None:
        batch.known_placements[IDS,] = tokens
    if (alias := label_alias({str(path[0]) for path in columns})) is not None and (alias,) in columns:
        columns = {**columns, (LABELS,): columns[alias,]}
    placed = batch.placements()
    on_left = (MASK,) in placed and placed[(MASK,)][1].left
    for path, (tensor, placement) in placed.items():
        if (MASK,) in placed and path[-1] in PER_TOKEN and tensor.ndim == 2:
            batch.known_placements[path] = placement
        elif path in columns and (found := _place_of(tensor, columns[path], placement.pad, on_left)) is not None:
            batch.known_placements[path] = found
    _place_decoder(batch, columns)
    return batch


def require_one_for_one(batch: Batch, columns: dict[Path, Any], row_ids: Sequence[int]) -> None:
    """Refuse the batch of a collator that has dropped or split rows, or was given whole batches as rows."""
    found = _rows_in(batch, columns) if isinstance(batch, AdoptedBatch) else None
    if found not in (None, len(row_ids)):
        raise NotByRowsError(
            f"the collator makes a batch of {found} from {count(len(row_ids), 'row')}, among them "
            f"{dataset_row(row_ids[0])}, so its results cannot be matched to rows. To get them by row, drop, split "
            "or unbatch the rows before they reach the collator."
        )


def _rows_in(batch: Batch, columns: dict[Path, Any]) -> int | None:
    """How many rows the tensors hold. `None` if they do not say, as where graphs are joined."""
    ids, labels, given = batch.get(IDS), batch.get(LABELS), batch.num_rows
    if is_dense(ids) and ids.ndim > 1:
        # Choices may be laid out as sequences, and a recurrent model's tokens with time first.
        is_other_layout = ids.shape[1] == given or (is_dense(labels) and labels.shape[:1] == (given,))
        return given if is_other_layout or (len(ids) == 1 < given and _is_flattened(batch, columns)) else len(ids)
    tensors = {path: leaf for path, leaf in walk(batch) if is_dense(leaf) and leaf.ndim}
    firsts = {len(tensor) for tensor in tensors.values()}
    if len(firsts) != 1 or (found := firsts.pop()) == given:
        return None
    is_time_first = given > 1 and all(tensor.shape[1:2] == (given,) for tensor in tensors.values())
    return None if is_time_first or _is_joined(batch, tensors, found) else found


def _is_joined(batch: Batch, tensors: dict[Path, torch.Tensor], entries: int) -> bool:
    """Whether some field tells the model which of the entries belong together."""
    numbers = [tensor for path, tensor in tensors.items() if tensor.ndim == 1 and path != (LABELS,)]
    return (
        any(str(path[-1]).endswith("edge_index") for path in tensors)
        or any([own for own, _ in groupby(owners.tolist())] == list(range(batch.num_rows)) for owners in numbers)
        or any(is_numbers(lengths) and sum(lengths) == entries for lengths in batch.meta.values())
        or any(isinstance(value, list) and len(value) == batch.num_rows for value in batch.values())
    )


def _is_flattened(batch: Batch, columns: dict[Path, Any]) -> bool:
    """Whether the one sequence holds all the rows end to end, and is not the only row that is left."""
    positions, given = batch.get("position_ids"), as_given(columns[IDS,]) if (IDS,) in columns else None
    if isinstance(given, Ragged) and len(given.values) == batch[IDS].numel():
        return True
    pack = from_positions(positions) if is_dense(positions) else None
    return pack is not None and len(pack.layout) >= batch.num_rows


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, list) and not any(torch.is_tensor(leaf) for _, leaf in walk(value))


def _place_decoder(batch: Batch, columns: dict[Path, Any]) -> None:
    """A decoder's inputs that were made from the labels are as long as those."""
    _, labels = batch.placed(LABELS) or (None, None)
    for name in DECODER - {str(path[0]) for path in columns}:
        if labels is not None and labels.fits(batch.get(name)):
            tensor = batch[name]
            placement = batch.known_placements[name,] = labels.but(pad=0, left=False)
            if labels.left:  # Shifted with their padding, which now stands between the start token and the rest.
                batch[name] = placement.place(labels.extract(tensor))
                batch[name][:, :1] = tensor[:, :1] if name == "decoder_input_ids" else 1


def _tokens_as_given(batch: Batch, columns: dict[Path, Any]) -> Placement | None:
    """Rows that came with padding of their own keep it, so that their tokens stay as long as their labels."""
    ids, name = batch.get(IDS), MASK if MASK in batch else IDS
    if (name,) not in columns or not (torch.is_tensor(ids) and torch.is_tensor(batch[name]) and ids.ndim == 2):
        return None
    found = _place_of(batch[name], columns[name,], 0, on_left=False)
    if found is None or not found.fits(ids) or (name == MASK and found.pad != 0):
        return None
    if len(padding := ids[torch.from_numpy(~found.mask())]):
        found.pad = padding[0].item()
    return found


def _place_of(tensor: torch.Tensor, values: Any, pad: float, on_left: bool) -> Placement | None:
    cells = as_given(values)
    if not (isinstance(cells, Ragged) and cells.layout.ndim == tensor.ndim - 1 > 0):
        return None
    candidates = (Placement(cells.layout, tuple(tensor.shape[1:]), pad, 0, left) for left in (on_left, not on_left))
    return next((found for found in candidates if _holds(found, tensor, cells.values)), None)


def _holds(placement: Placement, tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """Whether the rows' own values lie in the tensor where this placement says, and the rest of it is padding."""
    needed = tuple(placement.layout.widths())
    if len(placement.layout) != len(tensor) or any(
        need > width for need, width in zip(needed, placement.widths, strict=True)
    ):
        return False
    if not torch.equal(placement.extract(tensor).values, values.to(tensor.dtype)):
        return False
    rest = tensor[torch.from_numpy(~placement.mask())]
    placement.pad = rest[0].item() if len(rest) else placement.pad
    # What even the longest row has after its own values may be a token that the collator added, such as an end token.
    return bool((rest == placement.pad).all()) and (needed == placement.widths or placement.pad in (0, IGNORE))
