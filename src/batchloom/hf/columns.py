"""Where each column of a dataset goes: to the collator, on to the model, or only to the metric."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset
from transformers.trainer_utils import RemoveColumnsCollator

from batchloom.batching.batch import Batch
from batchloom.batching.collator import Collator
from batchloom.batching.field import Field
from batchloom.batching.names import COMPLETION, LABEL_ALIASES, LABELS, PLACES
from batchloom.batching.objectives.base import Objective
from batchloom.batching.objectives.choices import Choices
from batchloom.batching.reading import own_copy
from batchloom.core.errors import BatchError, NotByRowsError, count
from batchloom.core.model import Borrowed, parameters_of, unwrap
from batchloom.core.tree import walk
from batchloom.hf.subclasses import has_own_loss, is_from, overrides
from batchloom.loading.fetching import CollateWithIds, Fetched
from batchloom.loading.sizes import Lengths
from batchloom.loading.sources import is_instance
from batchloom.running.inputs.collators import is_ours
from batchloom.running.inputs.recording import Recording

_READ_BY_STOCK_COLLATORS = ("special_tokens_mask", "offset_mapping", "chinese_ref")
_ROWS_HELD = 64


class TrainerData:
    """The rows and the collator behind one of the stock trainer's loaders.

    Which columns a model takes is read off that loader, since subclasses choose them through private methods.
    """

    def __init__(self, trainer: Any, loader: Any, rows: Any) -> None:
        self.rows, self.collator = rows, loader.collate_fn
        self._taken: Collection[str] | None = None
        self._removed: Collection[str] = ()
        if isinstance(loader.collate_fn, RemoveColumnsCollator):
            self.collator, self._taken = loader.collate_fn.data_collator, loader.collate_fn.signature_columns
        elif trainer.args.remove_unused_columns and is_instance(rows, "datasets", "Dataset"):
            self._removed = set(rows.column_names) - set(loader.dataset.column_names)
            if (
                rows.format["type"] == "custom"
            ):  # The transform must get the columns that the stock trainer would give it.
                self.rows, self._removed = loader.dataset, ()
        elif isinstance(self.collator, Collator) or is_from(self.collator, "transformers"):
            self._taken = _named_inputs(trainer)
        named, has_kwargs = parameters_of(unwrap(trainer.model).forward)
        self._named = None if has_kwargs or has_own_loss(trainer) else set(named)
        self._also_read = _also_read(self.collator, trainer.args.remove_unused_columns)

    def takes(self, column: str) -> bool:
        """Whether the model gets the column."""
        if column == COMPLETION and isinstance(getattr(self.collator, "objective", None), Choices):
            return True  # The batch has no labels for its tokens.
        return column not in self._removed and (self._taken is None or column in self._taken)

    def reads(self, column: str) -> bool:
        """Whether the collator gets the column."""
        return self._also_read is None or column in self._also_read or self.takes(column)

    def spare(self, batch: Any) -> list[str]:
        """What a `Collator` made unasked, such as an attention mask, and the model's forward cannot take."""
        if self._named is None or not isinstance(batch, Batch):
            return []
        made = {path[0] for path, placement in batch.known_placements.items() if placement.derived}
        return [name for name in batch if name in made and name not in (*self._named, PLACES)]

    def peek(self, number: int) -> list[Any]:
        """The first rows. From now on a stream starts from its first row, also one that can be read only once."""
        if not is_stream(self.rows):
            try:
                return [self.rows[row] for row in range(min(number, len(self.rows)))]
            except (LookupError, TypeError, NotImplementedError) as error:  # A transform may have dropped the row.
                raise NotByRowsError(f"the dataset fails on a single index with {error!r}") from error
        self.rows = self.rows if isinstance(self.rows, _Reread) else _Reread(self.rows)
        return list(islice(self.rows, number))

    def narrowed(self, lengths: Lengths, carried: Collection[str] = ()) -> Any:
        """The rows, without columns that would be decoded for nothing. A `lengths` function may read any."""
        if not is_instance(self.rows, "datasets", "Dataset") or self.rows.format["type"] == "custom":
            return self.rows
        needed = self.rows.column_names if callable(lengths) else [*carried, str(lengths).partition(".")[0]]
        unread = [name for name in self.rows.column_names if not self.reads(name) and name not in needed]
        rows = self.rows.remove_columns(unread) if unread else self.rows
        # Reading the Arrow table is quicker, but gives lists where the user's code expects the dataset's own rows.
        takes_lists = is_ours(self.collator) or is_from(self.collator, "transformers")
        is_plain = is_from(type(rows), "datasets") and (takes_lists or rows.format["type"] is None)
        return rows if is_plain else _AsGiven(rows)

    def carried(self, row: Any) -> list[str]:
        """The columns of text and plain numbers that the model does not get. Pictures and sound would fill memory."""
        if not isinstance(row, Mapping):
            return []
        return [
            name
            for name, value in row.items()
            if (leaves := [leaf for _, leaf in walk(value)])
            and name not in getattr(getattr(self.collator, "media", None), "columns", ())  # This row may have none.
            and all(map(_is_plain, leaves))
            and (not self.takes(name) or any(isinstance(leaf, str) for leaf in leaves))
        ]

    def evaluating(self, row: Any, carried: Collection[str]) -> Any:
        """A collator that puts the carried columns aside, for rows like this one."""
        collator = self.collator
        if not isinstance(collator, Collator):
            return Filtered(collator, self, carried)
        aside = [name for name in row if not self.reads(name) or (name in carried and name not in collator.fields)]
        aside = [name for name in aside if not (self._also_read is None or name in self._also_read)]
        collator = copy.copy(collator)
        collator.fields = collator.fields | dict.fromkeys(aside, Field(meta=True, optional=True))
        return collator


class _AsGiven(Dataset[Any]):
    def __init__(self, rows: Any) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._rows[index]

    def __getitems__(self, indices: list[int]) -> Any:
        return self._rows.__getitems__(indices)


class _Reread(IterableDataset[Any]):
    """A stream whose rows are set aside as they are read, for a second pass or for the stock loop."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self._rows, self._rest, self._read = rows, iter(rows), Recording()

    def __iter__(self) -> Iterator[Any]:
        try:
            read = iter(self._read)
        except BatchError:  # Too many rows were read to set them aside.
            if (again := iter(self._rows)) is self._rest:
                raise
            return again
        return chain(read, self._unread())

    def _unread(self) -> Iterator[Any]:
        for number, row in enumerate(self._rest, 1):
            self._read.add(row := own_copy(copy.copy(row)))  # A stream may fill one dict again and again.
            if number % _ROWS_HELD == 0:
                self._read.spill()
            yield row


def is_stream(rows: Any) -> bool:
    return isinstance(rows, IterableDataset) or not hasattr(rows, "__len__")


class Filtered:
    """A collator that gets only the columns which it reads, and gives only those which the model takes."""

    heeds_weight = True  # The trainer gives a filler's loss no weight, so one need not have labels to blank out.

    def __init__(self, collator: Callable[[Any], Any], data: TrainerData, carried: Collection[str] = ()) -> None:
        self.collator, self._data, self._carried = collator, copy.copy(data), carried
        self.__wrapped__ = collator
        self._data.rows = None  # Workers get the rows once, as the loader's dataset.

    def __getattr__(self, name: str) -> Any:
        """A loader plans by the collator's options."""
        return getattr(vars(self).get("collator"), name)

    def __call__(self, rows: list[Any]) -> Any:
        if not all(isinstance(row, Mapping) for row in rows):
            return self.collator(rows)
        columns = {name for row in rows for name in row}
        read = set(filter(self._data.reads, columns))
        batch = self.collator([{name: value for name, value in row.items() if name in read} for row in rows])
        if isinstance(batch, Mapping):
            for name in {
                *(name for name in batch if name in read and not self._data.takes(name)),
                *self._data.spare(batch),
            }:
                del batch[name]  # type: ignore[attr-defined]
            for name in self._carried:
                batch.setdefault(name, [row.get(name) for row in rows])  # type: ignore[attr-defined]
        return batch


def _named_inputs(trainer: Any) -> set[str] | None:
    """With `remove_unused_columns=False`: the model's inputs, unless the user's own code may want other columns."""
    model = unwrap(trainer.model)
    named, has_kwargs = parameters_of(model.forward)
    if (
        has_own_loss(trainer)
        or overrides(trainer, "training_step")
        or (has_kwargs and not is_from(type(model), "transformers"))
    ):
        return None
    return {*named, *trainer.label_names, LABELS, *LABEL_ALIASES, *(("shift_labels", "position_ids") * has_kwargs)}


def _also_read(collator: Any, host_removes_columns: bool) -> set[str] | None:
    """What a collator reads besides the model's inputs; `None` for a user's objective or subclass: anything."""
    if not isinstance(collator, Collator):
        return set(() if host_removes_columns else _READ_BY_STOCK_COLLATORS)
    if not is_ours(collator):
        return None
    if collator.objective is None:
        return {name.partition(".")[0] for name in collator.fields}
    if not isinstance(collator.objective, Objective):
        return None
    return {*collator.objective.read_fields, *(name.partition(".")[0] for name in collator.fields)}


def _is_plain(leaf: Any) -> bool:
    if isinstance(leaf, (torch.Tensor, np.ndarray)):
        return not leaf.ndim
    return leaf is None or isinstance(leaf, (str, int, float, list, tuple, dict, np.generic))


def trial_batch(collator: Any, rows: list[Any]) -> Batch:
    """The collator's batch for a dataset's first rows."""
    try:
        with Borrowed(None, None, None).active():  # A collator may draw random numbers.
            batch = CollateWithIds(collator)(Fetched(list(range(len(rows))), own_copy(rows)))
    except BatchError:
        raise
    except Exception as error:  # It may skip this row, and have nothing left.
        problem = f"the collator fails on the first {count(len(rows), 'row')} with {type(error).__name__}: {error}"
        raise NotByRowsError(problem) from error
    if not (isinstance(batch, Mapping) and any(torch.is_tensor(leaf) for _, leaf in walk(batch))):
        raise NotByRowsError("the collator does not give a mapping of tensors")
    return batch if isinstance(batch, Batch) else Batch(batch)
