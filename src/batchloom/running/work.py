"""A batch made ready to run, beside the input values that its results carry along."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Batch, Meta
from batchloom.batching.collator import Collator
from batchloom.batching.names import DECODER, IDS, LABEL_ALIASES, LABELS, MASK, PER_TOKEN
from batchloom.batching.objectives.base import Objective
from batchloom.batching.objectives.masking import Masking
from batchloom.batching.placement import Placement
from batchloom.batching.reading import as_objects, check_rows, raw_columns, read_column
from batchloom.core.errors import BatchError
from batchloom.core.model import config_value, unwrap
from batchloom.core.ragged import Ragged
from batchloom.core.tree import Path, is_under, name_of
from batchloom.loading.fetching import CollateWithIds
from batchloom.results.chunk import Cells, take_cells


@dataclass
class Work:
    batch: Batch
    carried: dict[Path, Cells]
    optional: Collection[str] = ()

    def select(self, positions: Sequence[int]) -> Work:
        carried = {path: take_cells(cells, positions) for path, cells in self.carried.items()}
        return Work(self.batch.select(positions), carried, self.optional)

    def inputs(self, name: str) -> dict[Path, Cells]:
        """An input field's values as the rows had them, or else as the collator made them."""
        found = {path: cells for path, cells in self.carried.items() if is_under(path, name)}
        return found or batch_columns(self.batch, name)

    def may_lack(self, name: str) -> bool:
        """Whether the field is optional, so that a whole batch may be without it."""
        names = (name, *LABEL_ALIASES) if name == LABELS else (name,)
        return name not in self.batch and any(known in self.optional for known in names)

    def field_names(self) -> list[str]:
        return [*self.batch, *self.batch.meta]


def batch_columns(batch: Batch, name: str) -> dict[Path, Cells]:
    placed = batch.placements().items()
    found: dict[Path, Cells] = {path: where.extract(tensor) for path, (tensor, where) in placed if is_under(path, name)}
    return found | {path: values for path, values in batch.meta.columns() if is_under(path, name)}


def for_evaluation(collator: Any, model: Any) -> Any:
    """A copy of the collator that pads as the model needs it to, and gives a row the same labels every time."""
    collator = Collator(model=unwrap(model)) if collator is None else collator
    if not callable(collator):
        raise BatchError(f"the collator must be callable, but it is a {type(collator).__name__}.")
    if hasattr(collator, "pad_token_id") and hasattr(collator, "decode"):
        raise BatchError("the third argument is a collator, but got a tokenizer. Pass Collator(tokenizer).")
    if not isinstance(collator, Collator):
        return collator
    collator = copy.copy(collator)
    collator.padding_side = "right"
    collator.meet(model)
    if isinstance(collator.objective, Objective):
        collator.objective = collator.objective.for_evaluation()
    # A decoder's classifier looks for its config's pad id to find the last token.
    if type(unwrap(model)).__name__.endswith("ForSequenceClassification"):
        pad_id = config_value(model, "pad_token_id")
        collator.pad_id = pad_id if isinstance(pad_id, int) and pad_id >= 0 else collator.pad_id
    return collator


def with_fixed_masks(collator: Collator) -> Collator:
    """A copy for validation during training: its masks are those of epoch 0, whichever epoch the original is at."""
    collator = copy.copy(collator)
    if isinstance(collator.objective, Masking):
        collator.objective = copy.deepcopy(collator.objective).for_evaluation()
        collator.set_epoch(0)
    return collator


class MakeWork(CollateWithIds):
    """The `collate_fn` of an evaluation. It runs in the loader's workers, where the original rows still are."""

    def __init__(self, collator: Callable[[Any], Any], carry: Collection[str]) -> None:
        super().__init__(collator)
        self.carry = carry
        self.fields = collator.fields if isinstance(collator, Collator) else {}

    def __call__(self, fetched: Any) -> Work:
        is_ours = isinstance(self.collator, Collator)
        # Before collating, since some other collators edit the rows.
        needs_rows = self.carry or not is_ours
        columns = _columns_of(fetched.rows, self.fields) if needs_rows else {}
        made = super().__call__(fetched)
        batch = made if isinstance(made, Batch) and made.known_num_rows else _adopt(made, columns, len(fetched.row_ids))
        batch.row_ids = fetched.row_ids
        if batch.num_rows != len(fetched.row_ids):
            raise BatchError(
                f"the collator made {batch.num_rows} rows of {len(fetched.row_ids)}. It must keep each row."
            )
        if any(placement.left for placement in batch.known_placements.values()):
            batch = batch.padded_on("right")  # On the left, padding would move every token to another position.
        carried = {}
        for path, values in columns.items():
            renamed = (LABELS,) if path[0] in LABEL_ALIASES and (LABELS,) not in columns else path
            for known in {path, renamed}:
                if any(is_under(known, name) for name in self.carry):
                    carried[known] = as_objects(values) if name_of(path) in batch.meta else _original(values)
        return Work(batch, carried, [name for name, field in self.fields.items() if field.optional])


class Adopting:
    """Another `collate_fn`, whose mappings become batches that know their rows' lengths."""

    def __init__(self, collator: Callable[[Any], Any]) -> None:
        self.collator = collator

    def __call__(self, rows: list[Any]) -> Any:
        columns = _columns_of(rows, {})
        made = self.collator(rows)
        return _adopt(made, columns, len(rows)) if isinstance(made, Mapping) and not isinstance(made, Batch) else made


def _columns_of(rows: Any, fields: Any) -> dict[Path, Any]:
    try:
        return dict(raw_columns(check_rows(rows), fields))
    except BatchError:  # The collator refuses such rows itself, or else it takes rows that are no mappings.
        return {}


def _original(values: Any) -> Cells:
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


def _adopt(made: Any, columns: dict[Path, Any], num_rows: int) -> Batch:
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
    labels = batch.known_placements.get((LABELS,))
    for name in DECODER - {str(path[0]) for path in columns}:
        if labels is not None and labels.fits(batch.get(name)):  # Made from the labels, so as long as they are.
            batch.known_placements[name,] = labels.but(pad=0)
    return batch


def _tokens_as_given(batch: Batch, columns: dict[Path, Any]) -> Placement | None:
    """Rows that came with padding of their own keep it, so that their tokens stay as long as their labels."""
    mask, ids = batch.get(MASK), batch.get(IDS)
    if (MASK,) not in columns or not (torch.is_tensor(mask) and torch.is_tensor(ids)) or not ids.ndim == mask.ndim == 2:
        return None
    found = _place_of(mask, columns[MASK,], 0, on_left=False)
    if found is not None and len(padding := ids[torch.from_numpy(~found.mask())]):
        found.pad = padding[0].item()
    return found


def _place_of(tensor: torch.Tensor, values: Any, pad: float, on_left: bool) -> Placement | None:
    cells = _original(values)
    if not (isinstance(cells, Ragged) and cells.layout.ndim == tensor.ndim - 1 > 0):
        return None
    candidates = (Placement(cells.layout, tuple(tensor.shape[1:]), pad, 0, left) for left in (on_left, not on_left))
    return next((found for found in candidates if _holds(found, tensor, cells.values)), None)


def _holds(placement: Placement, tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """Whether the rows' own values lie in the tensor where this placement says."""
    if any(need > width for need, width in zip(placement.layout.widths(), placement.widths, strict=True)):
        return False
    if not torch.equal(placement.extract(tensor).values, values.to(tensor.dtype)):
        return False
    padding = tensor[torch.from_numpy(~placement.mask())]
    placement.pad = padding[0].item() if len(padding) else placement.pad
    return True
