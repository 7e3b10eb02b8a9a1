"""A batch made ready to run, and the other forms that its rows can take: fewer, unpadded, or padded otherwise."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from batchloom.batching.batch import Batch
from batchloom.batching.column import collecting_rounded_fields, report_rounding
from batchloom.batching.names import IDS, LABEL_ALIASES, LABELS, MASK
from batchloom.batching.packing import PACK_ITEMS
from batchloom.batching.placement import round_up
from batchloom.batching.reading import ARROW_TABLES, Rows, as_objects, own_copy
from batchloom.batching.row_hashes import hash_fields
from batchloom.core.errors import BatchError
from batchloom.core.layout import Array, Layout
from batchloom.core.tree import Path, is_under, name_of, walk
from batchloom.loading.fetching import CollateWithIds, Fetched
from batchloom.loading.plan import Budget
from batchloom.loading.sources import IndexedRows
from batchloom.results.chunk import Cells, as_cells, take_cells
from batchloom.running.inputs.adoption import (
    AdoptedBatch,
    adopt,
    as_given,
    columns_of,
    is_fully_placed,
    may_lose_padding,
    require_one_for_one,
)
from batchloom.running.inputs.collators import CollatorInfo
from batchloom.running.inputs.outline import arrays, lists_of_one, outline
from batchloom.running.unbatch.axes import BatchAxes, InputAxis


class Preparer:
    """The `collate_fn` of an evaluation. It runs in the loader's workers, where the original rows still are.

    Args:
        carry: The input fields whose values the results carry along.
        read: The fields that the step reads, if known. Precision lost in other fields' tensors is not reported.
        hashes: Whether the batches have a hash of each row's fields.
    """

    def __init__(
        self, collator: CollatorInfo, carry: Collection[str], read: Set[str] = frozenset(), hashes: bool = False
    ) -> None:
        self._read, self._hashes = read, hashes
        self.collator, self._carry, self._collate = collator, carry, CollateWithIds(collator.collate)

    def __call__(self, fetched: Fetched) -> PreparedBatch | None:
        """A worker sends no rows back, and nothing where the collator failed: the main process fetches them again."""
        prepared = self.prepare(fetched)
        if get_worker_info() is None:
            return prepared
        return None if prepared.failure is not None else prepared.coming_from(None)

    def prepare(self, fetched: Fetched) -> PreparedBatch:
        origin = Origin(self, fetched)
        try:
            batch, columns = self.collate(fetched)
        except Exception as error:
            if self.collator.is_ours or isinstance(error, BatchError):
                raise
            batch = Batch()
            batch.row_ids, batch.known_num_rows = fetched.row_ids, len(fetched.row_ids)
            return PreparedBatch(batch, {}, origin, may_cut=False, failure=error)
        if any(placement.left for placement in batch.known_placements.values()):
            batch = _padded_on_the_right(batch)
        carried = {}
        for path, values in columns.items():
            renamed = (LABELS,) if path[0] in LABEL_ALIASES and (LABELS,) not in columns else path
            for known in {path, renamed}:
                if any(is_under(known, name) for name in self._carry):
                    carried[known] = as_objects(values) if name_of(path) in batch.meta else as_given(values)
        hashes = hash_fields(fetched.rows) if self._hashes else {}
        return PreparedBatch(batch, carried, may_cut=self.may_cut(batch), hashes=hashes).coming_from(origin)

    def collate(self, fetched: Fetched) -> tuple[Batch, dict[Path, Any]]:
        """The collator's batch, and the rows' own columns if they are needed."""
        rows: Any = fetched.rows
        is_ours = self.collator.is_ours
        columns = columns_of(rows, self.collator.fields, is_ours) if self._carry or not is_ours else {}
        if not is_ours:
            fetched = fetched._replace(
                rows=rows.to_pylist() if isinstance(rows, ARROW_TABLES) else own_copy(list(rows))
            )
        with collecting_rounded_fields() as rounded:
            batch = adopt(self._collate(fetched), columns, len(fetched.row_ids))
        for name in rounded:
            # A model that names no field of the batch gets one by position.
            if name.partition(".")[0] in (*self._read, LABELS) or self._read.isdisjoint(batch.keys() - {LABELS}):
                report_rounding(name)
        require_one_for_one(batch, columns, fetched.row_ids)
        batch.row_ids = fetched.row_ids
        return batch, columns

    def may_cut(self, batch: Batch) -> bool:
        """A user's objective may add a field whose rows lie in no known place."""
        return self.collator.is_ours and (self.collator.objective is None or is_fully_placed(batch))


@dataclass(frozen=True)
class Origin:
    """The rows that a batch was made from. Where `fetched` has none, `source` is asked for them again."""

    preparer: Preparer
    fetched: Fetched
    source: IndexedRows | None = None

    def rows(self, positions: Sequence[int]) -> Rows:
        if self.source is not None:
            return self.source.take([self.fetched.row_ids[position] for position in positions])
        rows: Any = self.fetched.rows
        return rows.take(positions) if isinstance(rows, ARROW_TABLES) else [rows[position] for position in positions]

    def only(self, positions: Sequence[int]) -> Origin:
        ids = [self.fetched.row_ids[position] for position in positions]
        rows = [] if self.source is not None else self.rows(positions)
        return replace(self, fetched=self.fetched._replace(row_ids=ids, rows=rows))

    def prepare(self, positions: Sequence[int]) -> PreparedBatch:
        ids = [self.fetched.row_ids[position] for position in positions]
        return self.preparer.prepare(self.fetched._replace(row_ids=ids, rows=self.rows(positions)))

    def collate(self, positions: Sequence[int]) -> Batch:
        return self.prepare(positions).inputs()


@dataclass(eq=False)
class PreparedBatch:
    """What an executor gets.

    Attributes:
        carried: Input values that the results carry along, as the rows had them.
        hashes: A number for each row's value in each input field.
        may_cut: Whether some of the rows can be taken out of `batch`. If not, they are collated again.
        failure: What another collator raised, in place of a batch.
        rounded: The same rows as the collator pads them, for a model that fails on them without that padding.
        packed: The pack that these padded rows came out of.
        budget: Set if it was planned for sharing prefixes. To run unshared, it must first be split to fit this.
        may_share: Whether it may run on the top rung.
        is_alone: It is one row, with no more padding than the model needs, so its results are right by definition.
        is_checked: Its results will be compared with others, so the executor notes its logits too.
    """

    batch: Batch
    carried: dict[Path, Cells]
    origin: Origin | None = None
    may_cut: bool = True
    failure: Exception | None = None
    rounded: PreparedBatch | None = None
    packed: PreparedBatch | None = None
    budget: Budget | None = None
    may_share: bool = True
    is_alone: bool = False
    is_checked: bool = False
    hashes: dict[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.batch.num_rows

    @property
    def row_ids(self) -> list[int]:
        return self.batch.row_ids or []

    @cached_property
    def axes(self) -> BatchAxes:
        return BatchAxes(self.batch)

    @cached_property
    def size(self) -> int:
        """How many numbers the batch holds, padding included."""
        return sum(leaf.numel() for _, leaf in walk(self.batch) if torch.is_tensor(leaf))

    def inputs(self) -> Batch:
        if self.failure is not None:
            raise self.failure
        return self.batch

    def coming_from(self, origin: Origin | None) -> PreparedBatch:
        self.origin = origin
        if isinstance(self.batch, AdoptedBatch):
            self.batch.collate_again = None if origin is None else origin.collate
        return self

    # Other forms of the rows.

    def take(self, positions: Sequence[int]) -> PreparedBatch:
        """Some of the rows, as the collator pads them. One row always has the form that the user gave it."""
        positions = list(positions)
        if self.packed is not None:
            part = self.packed.take(positions)
            return part.unpacked() if len(positions) > 1 else part
        if self.origin is not None and not self.may_cut:
            part = self.origin.prepare(positions)
        else:
            carried: dict[Path, Cells] = {path: take_cells(cells, positions) for path, cells in self.carried.items()}
            origin = None if self.origin is None else self.origin.only(positions)
            part = PreparedBatch((self.rounded or self).batch.select(positions), carried).coming_from(origin)
        part.hashes = {name: own[positions] for name, own in self.hashes.items()}
        part.is_checked = self.is_checked
        return part

    def unpadded(self, positions: Sequence[int]) -> PreparedBatch:
        """Some rows of equal shape, without the padding up to a multiple or a fixed width."""
        part = self.take(positions)
        has_padding = bool(part.axes.padded_groups) or part.axes.pack_width is not None
        # Only a mask shows that what another collator added is padding, and not part of the input.
        if has_padding and (part.may_cut or may_lose_padding(part.batch)):
            bare = Batch.select(part.batch, slice(None), multiple_of=1)  # It keeps every row.
            part = replace(part, batch=bare, rounded=part if BatchAxes(bare).widths != part.axes.widths else None)
        part.is_alone = len(part) == 1
        return part

    def within(self, budget: Budget) -> list[PreparedBatch]:
        """Rows of tokens in batches of like lengths."""
        tokens = self.axes.placements[IDS,]
        lengths = round_up(tokens.layout.shapes[:, 0], tokens.multiple)
        order = np.argsort(-lengths, kind="stable")
        bounds = budget.cut(np.column_stack([np.ones_like(order), lengths[order]]))
        return [self.take(part.tolist()) for part in np.split(order, bounds[1:-1])]

    def shapes(self) -> list[Hashable]:
        """For each row, a key that only rows of the same shapes share."""
        if self.may_cut or self.origin is None:
            shapes = [placement.layout.shapes for placement in self.axes.placements.values()]
            return [row.tobytes() for row in np.hstack([np.zeros((len(self), 0), np.int64), *shapes])]
        alone = (self.unpadded([position]).batch for position in range(len(self)))
        # A list that has an entry for each row needs no padding.
        lists = ((row, lists_of_one(row)) for row in alone)
        return [
            tuple((axis, size) for axis, size in outline(arrays(row, ())).items() if axis[0][:1] not in of_rows)
            for row, of_rows in lists
        ]

    def unpacked(self) -> PreparedBatch:
        """A pack's rows, padded. They keep their positions, which a step that was written for packs may read."""
        batch, tokens = self.batch.copy(), self.axes.placements[IDS,]
        for path, placement in self.axes.placements.items():
            if placement.packed:
                padded = placement.but(packed=False)
                padded.widths = padded.narrowest()
                batch.known_placements[path] = padded
        batch = _placed_anew(self.batch, batch)
        for name in set(PACK_ITEMS) - {"position_ids"}:
            batch.pop(name, None)
        batch.known_placements[MASK,] = mask = batch.known_placements[IDS,].but(pad=0, source=None, derived=True)
        batch[MASK], batch.packing = torch.from_numpy(mask.mask()).to(self.batch[IDS].dtype), None
        return replace(self, batch=batch, packed=self) if tokens.packed else self

    def padded_to(self, widths: Mapping[Any, int], fills: Mapping[Path, float]) -> PreparedBatch:
        """The same rows with some axes this wide, and with these values in the padding of some fields."""
        batch = self.batch.copy()
        for path, placement in self.axes.placements.items():
            wider = tuple(max(widths.get((path, axis), 0), own) for axis, own in enumerate(placement.widths))
            batch.known_placements[path] = placement.but(widths=wider, pad=fills.get(path, placement.pad))
        return replace(self, batch=_placed_anew(self.batch, batch), rounded=None, is_alone=False)

    def shortened(self, axes: Sequence[InputAxis], length: int) -> PreparedBatch:
        """The row that is longest on these axes, alone and cut to a length on them."""
        row = self.unpadded([int(self.axes.lengths(axes[0]).argmax())])
        batch = row.batch
        for path, axis in axes:
            tensor, placement = batch.placements()[path]
            cut = placement.but(layout=placement.layout.clip(axis, length))
            cut.widths = cut.narrowest()
            values = cut.place(placement.extract(tensor).clip(axis, length))
            batch = batch.map_tensors(lambda own, kept: values if own == path else kept)  # noqa: B023
            batch.known_placements[path] = cut
        return replace(row, batch=batch, rounded=None, is_checked=False)

    def with_single_entries_repeated(self) -> PreparedBatch | None:
        """Each joined field with one entry a row, repeated until it is the longest. `None` if there is none."""
        lengths = {axis: self.axes.lengths(axis) for axis in self.axes.joined_axes}
        if not (single := dict(axis for axis, own in lengths.items() if (own == 1).all())):
            return None
        times = 1 + int(max(map(np.max, lengths.values())))
        batch = self.batch.map_tensors(
            lambda path, own: own.repeat_interleave(times, single[path]) if path in single else own
        )
        for path, axis in single.items():
            placement = self.axes.placements[path]
            shapes = placement.layout.shapes.copy()
            shapes[:, axis] = times
            widths = tuple(own * times if place == axis else own for place, own in enumerate(placement.widths))
            batch.known_placements[path] = placement.but(layout=Layout(shapes), widths=widths)
        return PreparedBatch(batch, self.carried)

    def after(self, other: PreparedBatch, position: int) -> PreparedBatch | None:
        """One row of another batch and then this batch's only row, collated together if the rows are at hand."""
        if self.origin is None or other.origin is None:
            return None
        parts = other.origin.rows([position]), self.origin.rows([0])
        rows = [row for part in parts for row in (part.to_pylist() if isinstance(part, ARROW_TABLES) else part)]
        ids = [other.row_ids[position], *self.row_ids]
        pair = other.origin.preparer.prepare(other.origin.fetched._replace(row_ids=ids, rows=rows))
        pair.is_checked = True
        return pair if other.packed is None else pair.unpacked()

    # The input fields, for the results.

    def field(self, name: str) -> dict[Path, Cells]:
        """An input field's values as the rows had them, or else as the collator made them."""
        found = {path: cells for path, cells in self.carried.items() if is_under(path, name)}
        return found or self.collated_field(self.batch, name)

    def collated_field(self, batch: Batch, name: str) -> dict[Path, Cells]:
        """A field of this batch or of an edited copy, by row."""
        value = batch.get(name)
        if isinstance(value, list) and len(value) == len(self):
            return {(name,): as_cells(value)}
        placed = batch.placements().items()
        found: dict[Path, Cells] = {path: at.extract(tensor) for path, (tensor, at) in placed if is_under(path, name)}
        if torch.is_tensor(value) and not found:  # Joined end to end.
            alone = [value] if len(self) == 1 else [self.take([row]).inputs()[name] for row in range(len(self))]
            found = {(name,): as_cells(alone)}
        return found | {path: values for path, values in batch.meta.columns() if is_under(path, name)}

    def field_names(self) -> list[str]:
        return [*self.batch, *self.batch.meta]


def _padded_on_the_right(batch: Batch) -> Batch:
    """On the left, padding would move every token to another position."""
    moved = batch.padded_on("right")
    moved.known_placements = {
        path: placement
        for path, placement in moved.known_placements.items()
        if path in batch.known_placements or placement.sequence_axis is not None
    }
    return moved


def _placed_anew(old: Batch, new: Batch) -> Batch:
    """`new`, with the values of `old` moved to the places that it gives them."""
    placed = old.placements()

    def move(path: Path, tensor: torch.Tensor) -> torch.Tensor:
        if path not in placed or path not in new.known_placements:
            return tensor
        return new.known_placements[path].place(placed[path][1].extract(tensor))

    return new.map_tensors(move)
