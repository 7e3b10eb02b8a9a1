"""Another collator's batch as a `Batch`, with each row's place found from the mask and from the rows themselves."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Batch, Meta
from batchloom.batching.names import DECODER, IDS, IGNORE, LABELS, MASK, PER_TOKEN
from batchloom.batching.placement import Placement
from batchloom.batching.reading import as_objects, check_rows, raw_columns, read_column
from batchloom.core.errors import BatchError
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path
from batchloom.results.chunk import Cells


class Adopting:
    """Another `collate_fn`, whose mappings become batches that know their rows' lengths."""

    def __init__(self, collator: Callable[[Any], Any]) -> None:
        self.collator = collator

    def __getattr__(self, name: str) -> Any:
        """A loader plans by the collator's options."""
        return getattr(vars(self).get("collator"), name)

    def __call__(self, rows: list[Any]) -> Any:
        columns = columns_of(rows, {})
        made = self.collator(rows)
        return adopt(made, columns, len(rows)) if isinstance(made, Mapping) and not isinstance(made, Batch) else made


def columns_of(rows: Any, fields: Any) -> dict[Path, Any]:
    try:
        return dict(raw_columns(check_rows(rows), fields))
    except BatchError:  # The collator refuses such rows itself, or else it takes rows that are no mappings.
        return {}


def as_given(values: Any) -> Cells:
    try:
        column = read_column(values, exact=True)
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
    if not isinstance(made, Mapping):
        raise BatchError(
            f"the collator must return a mapping of model inputs, but it returned a {type(made).__name__}."
        )
    is_meta = {name for name, value in made.items() if isinstance(value, list) and len(value) == num_rows}
    batch = Batch({name: value for name, value in made.items() if name not in is_meta})
    batch.meta = Meta(((name,), made[name]) for name in is_meta)
    batch.known_num_rows = batch.num_rows
    if (tokens := _tokens_as_given(batch, columns)) is not None:
        batch.known_placements[IDS,] = tokens
    placed = batch.placements()
    on_left = (MASK,) in placed and placed[(MASK,)][1].left
    for path, (tensor, placement) in placed.items():
        is_tokens = (MASK,) in placed and path[-1] in PER_TOKEN
        if not is_tokens and path in columns:
            placement = _place_of(tensor, columns[path], placement.pad, on_left) or placement
        batch.known_placements[path] = placement
    _place_decoder(batch, columns)
    return batch


def _place_decoder(batch: Batch, columns: dict[Path, Any]) -> None:
    """A decoder's inputs that were made from the labels are as long as those."""
    labels = batch.known_placements.get((LABELS,))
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
    if any(need > width for need, width in zip(needed, placement.widths, strict=True)):
        return False
    if not torch.equal(placement.extract(tensor).values, values.to(tensor.dtype)):
        return False
    rest = tensor[torch.from_numpy(~placement.mask())]
    placement.pad = rest[0].item() if len(rest) else placement.pad
    # What even the longest row has after its own values may be a token that the collator added, such as an end token.
    return bool((rest == placement.pad).all()) and (needed == placement.widths or placement.pad in (0, IGNORE))
