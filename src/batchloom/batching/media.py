"""A processor's pictures and sounds in a batch. How its fields join is found by giving it a few blank ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from batchloom.batching import arrow_values
from batchloom.batching.batch import Batch
from batchloom.batching.field import Field, MediaField
from batchloom.batching.media_items import CHAT_COLUMNS, KINDS, Kind, Size
from batchloom.batching.names import IDS, MASK
from batchloom.batching.placement import Placement
from batchloom.batching.reading import Rows, read_column
from batchloom.core.errors import BatchError, count
from batchloom.core.layout import Ints

# So many rows are read at a time where each may hold decoded pictures.
MEDIA_BLOCK_ROWS = 8
# Idefics3 takes this in place of pixels.
ENCODED = "image_hidden_states"


class Medium:
    """One kind, as one processor takes it.

    Attributes:
        token: What stands for an item in a text. The processor replaces it with a run of `placeholder` ids and others.
        fields: Those that the processor makes of items. `main` has the items' values.
        marks: The fields with an entry for each token, and that entry at a placeholder. Elsewhere it is 0.
    """

    def __init__(self, kind: Kind, processor: Any, part: Any, declared: Collection[str]) -> None:
        self.kind, self._processor, self._part = kind, processor, part
        self.columns = [column for column in kind.columns if column not in declared]
        self.token, tokenizer = str(getattr(processor, f"{kind.name}_token")), processor.tokenizer
        # Gemma3's processor looks for the token that opens a picture, and only its tokenizer names the placeholder.
        name = tokenizer.special_tokens_map.get(f"{kind.name}_token", self.token)
        self.placeholder: int = tokenizer.convert_tokens_to_ids(name)
        two, one = (self._process(list(map(kind.blank, sizes))) for sizes in (kind.trials[:2], kind.trials[2:]))
        ids = two[IDS]
        made = {name: value for name, value in two.items() if name not in (IDS, MASK) and torch.is_tensor(value)}
        self.marks = {name: int(made.pop(name).max()) for name in list(made) if made[name].shape[:2] == ids.shape}
        is_placeholder = ids == self.placeholder
        if not (made and is_placeholder.any()) or not all(
            torch.equal(two[name].long(), is_placeholder * mark) for name, mark in self.marks.items()
        ):
            raise BatchError(
                f"a {type(processor).__name__} does more with {kind.noun}s than put placeholders into the text. "
                "Run it on each row yourself, and declare its fields with Field(join=)."
            )
        # Idefics3 has an axis of rows before that of pictures. The others have only the pictures, or their patches.
        self._stacked = {name for name, value in made.items() if len(value) == 1}
        self._axes = {name: value.ndim - (name in self._stacked) for name, value in made.items()}
        self.fields = {
            name: MediaField(join=None if name in self._stacked else "concat", vary=range(axes), optional=True)
            for name, axes in self._axes.items()
        }
        self.main = max(made, key=lambda name: made[name].numel())
        rates = {Fraction(self._placeholders(own), self._entries(own[self.main])) for own in (two, one)}
        self._tokens_an_entry = rates.pop() if len(rates) == 1 else None
        self._texts: dict[Size, str] = {}
        self._distinct: dict[str, str] = {}

    def _process(self, items: list[Any], **options: Any) -> Any:
        given = {self.kind.columns[0]: [items] if self.kind.name == "image" else items}
        if hasattr(self._part, "sampling_rate"):
            options["sampling_rate"] = self._part.sampling_rate
        try:
            text = [self.token * len(items)]
            return self._processor(text=text, **given, add_special_tokens=False, return_tensors="pt", **options)
        except MemoryError:
            raise
        except Exception as error:
            problem = f"the processor refuses the {self.kind.noun} ({type(error).__name__}: {error})"
            raise BatchError(f"{problem}. Fix the row.") from error

    def _placeholders(self, made: Any) -> int:
        return int((made[IDS] == self.placeholder).sum())

    def _entries(self, main: torch.Tensor) -> int:
        """How many pictures, tiles or patches it holds."""
        return main.shape[main.ndim - self._axes[self.main]]

    def text_for(self, item: Any) -> str:
        """What the processor puts in place of the item's token. That goes by its size, so a blank one can stand in."""
        size = self.kind.size(item, self._part)
        if size not in self._texts:
            made = self._process([self.kind.blank(size)], return_text_replacement_offsets=True)
            if "text_replacement_offsets" not in made:
                raise BatchError(
                    f"this {type(self._processor).__name__} does not tell which text stands for a {self.kind.noun}. "
                    "Upgrade transformers, or run the processor on each row yourself."
                )
            text = made["text_replacement_offsets"][0][0]["replacement"]
            self._texts[size] = self._distinct.setdefault(text, text)
        return self._texts[size]

    def process_row(self, row: dict[str, Any]) -> int | None:
        """Replace the row's items with the processor's fields. Returns how many placeholders they need, if known."""
        column = self.main
        try:
            for column in self.fields:
                row[column] = self._as_one_row(row.get(column), self._axes[column])
            if (main := row[self.main]) is not None:
                # A processor that got several rows has filled the shorter ones up with black tiles.
                entries = int(main.flatten(1).any(1).sum()) if self.main in self._stacked else len(main)
                return self._tokens_an_entry and int(self._tokens_an_entry * entries)  # type: ignore[return-value]
            column, items = self.kind.items(row, self.columns)
            if not items:
                return 0
            made = self._process([self.kind.decode(item, self._part) for item in items])
        except BatchError as error:
            error.field = column
            raise
        row.update({name: self._as_one_row(made[name], axes) for name, axes in self._axes.items()})
        return self._placeholders(made)

    def _as_one_row(self, value: Any, axes: int) -> torch.Tensor | None:
        """A row may have the processor's axis of rows, and one with a single picture may lack that of pictures."""
        if value is not None and not torch.is_tensor(value):
            column = read_column([value])
            if column is None or not torch.is_tensor(value := column.ragged[0]):
                raise BatchError("is not one array of numbers, as the processor makes it. Fix the row.")
        if value is None or not value.numel():
            return None
        made: torch.Tensor = value
        return made[None] if made.ndim == axes - 1 else made[0] if made.shape[: made.ndim - axes] == (1,) else made


class Media:
    """Every kind that a processor takes.

    Attributes:
        fields: The declarations that a user would otherwise write.
    """

    def __init__(self, media: list[Medium]) -> None:
        self.media = media
        self.placeholders = [medium.placeholder for medium in media]
        self.columns = [column for medium in media for column in medium.columns]
        self.fields: dict[str, Field] = dict.fromkeys([*self.columns, *CHAT_COLUMNS], MediaField(meta=True))
        self.fields |= {name: field for medium in media for name, field in medium.fields.items()}

    @classmethod
    def of(cls, processor: Any, declared: Mapping[str, Field] | None = None) -> Media | None:
        """`None` for a tokenizer, and for a processor whose texts have no placeholders, as CLIP's and Whisper's.

        Columns that the user has `declared` are not read as pictures, and pixels declared as padded are left to that.
        """
        media, declared = [], declared or {}
        for kind in KINDS if hasattr(processor, "tokenizer") else ():
            part = next(filter(None, (getattr(processor, name, None) for name in kind.parts)), None)
            if part is not None and getattr(processor, f"{kind.name}_token", None):
                media.append(Medium(kind, processor, part, declared))
        media = [own for own in media if own.main not in declared or declared[own.main].join == "concat"]
        return cls(media) if media else None

    def process(self, rows: Rows) -> tuple[list[dict[str, Any]], list[list[int | None]]]:
        """The rows with tensors for their items, and for each row how many placeholders of each kind it must have."""
        rows, needed = list(map(dict, rows)) if isinstance(rows, list) else self._as_dicts(rows), []
        for row in rows:
            try:
                needed.append([medium.process_row(row) for medium in self.media])
            except BatchError as error:
                error.position = len(needed)
                raise
            for column in self.columns:
                row.pop(column, None)
        return rows, needed

    def _as_dicts(self, table: Any) -> list[dict[str, Any]]:
        """Pixels do not become Python numbers on the way."""
        ready = [name for medium in self.media for name in medium.fields if name in table.column_names]
        rows: list[dict[str, Any]] = table.drop_columns(ready).to_pylist()
        for name in ready:
            for position, row in enumerate(rows):
                column = read_column(arrow_values.unwrap(table[name].slice(position, 1)))
                row[name] = None if column is None else column.ragged[0]
        return rows

    def complete(self, batch: Batch, needed: list[list[int | None]]) -> None:
        """Refuse a row whose placeholders do not fit its items, and add the fields that mark them."""
        if (found := batch.placed(IDS)) is None or not found[1].layout.ndim or ENCODED in batch:
            return
        ids, tokens = found
        marks: dict[str, Any] = {}
        for medium, own in zip(self.media, zip(*needed, strict=True), strict=True):
            is_placeholder = (ids == medium.placeholder) & torch.from_numpy(tokens.mask())
            _require_placeholders(medium, batch, placeholder_counts(is_placeholder, tokens), own)
            marks |= {name: marks.get(name, 0) + is_placeholder * mark for name, mark in medium.marks.items() if mark}
        for name in marks.keys() - batch.keys():
            batch[name], batch.known_placements[name,] = marks[name], tokens.but(pad=0, source=None, derived=True)


def media_in(batch: Batch) -> list[str]:
    """The fields that have entries for some rows' pictures or sounds, and not for each row or token."""
    joined = (path for path, own in batch.known_placements.items() if own.vanishes or own.join_axis is not None)
    return list(dict.fromkeys(str(path[0]) for path in joined if path[0] in batch))


def repeated_media(batch: Batch, owners: Ints) -> dict[str, tuple[torch.Tensor, Placement]]:
    """Those fields for sequences that belong to these rows: each choice gets its row's pictures."""
    placed = ((name, batch.placed(name)) for name in media_in(batch))
    return {name: own[1].select(own[0], owners, None) for name, own in placed if own is not None}


def placeholder_counts(is_placeholder: torch.Tensor, tokens: Placement) -> list[list[int]]:
    """For each row, how many each of its sequences has."""
    by_row = tokens.extract(is_placeholder).pad().numpy().sum(-1)
    if by_row.ndim == 1:
        return by_row[:, None].tolist()  # type: ignore[no-any-return]
    return [np.ravel(own[:number]).tolist() for own, number in zip(by_row, tokens.layout.shapes[:, 0], strict=True)]


def _require_placeholders(medium: Medium, batch: Batch, counts: list[list[int]], needed: Sequence[int | None]) -> None:
    noun = medium.kind.noun
    for position, (own, expected) in enumerate(zip(counts, needed, strict=True)):
        if wrong := [found for found in own if (not found if expected is None else found != expected)]:
            has = f"has {count(wrong[0], 'placeholder')} for {noun}s"
            if position in batch.truncated_rows and wrong[0] < (expected or 1):
                problem = f"max_length would cut through its {noun}s. Raise it, or cut with encode(max_length=)."
            elif expected == 0:
                problem = f"{has}, but the row has no {noun}. Give it {medium.kind.columns[0]!r} or {medium.main!r}."
            else:
                problem = f"{has}, but the row's {noun}s need {expected or 'some'}. Encode the row with this processor."
            raise BatchError(problem, field=IDS, position=position)
