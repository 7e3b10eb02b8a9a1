"""A batch made ready to run, beside the input values that its results carry along."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from batchloom.batching.batch import Batch
from batchloom.batching.collator import Collator
from batchloom.batching.names import LABEL_ALIASES, LABELS
from batchloom.batching.objectives.base import Objective
from batchloom.batching.reading import as_objects
from batchloom.core.errors import BatchError
from batchloom.core.model import config_value, unwrap
from batchloom.core.tree import Path, is_under, name_of
from batchloom.loading.fetching import CollateWithIds
from batchloom.results.chunk import Cells, take_cells
from batchloom.running.adoption import adopt, as_given, columns_of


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
    collator.bind_model(model)
    if isinstance(collator.objective, Objective):
        collator.objective = collator.objective.for_evaluation()
    collator.pad_id = pad_id_for(model, collator.pad_id)
    return collator


def pad_id_for(model: Any, otherwise: int) -> int:
    """A decoder's classifier looks for its config's pad id to find the last token."""
    pad_id, classifies = (
        config_value(model, "pad_token_id"),
        type(unwrap(model)).__name__.endswith("ForSequenceClassification"),
    )
    return pad_id if classifies and isinstance(pad_id, int) and pad_id >= 0 else otherwise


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
        columns = columns_of(fetched.rows, self.fields) if needs_rows else {}
        made = super().__call__(fetched)
        batch = made if isinstance(made, Batch) and made.known_num_rows else adopt(made, columns, len(fetched.row_ids))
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
                    carried[known] = as_objects(values) if name_of(path) in batch.meta else as_given(values)
        return Work(batch, carried, [name for name, field in self.fields.items() if field.optional])
