"""A file's tags to the model's."""

from __future__ import annotations

from collections import Counter
from typing import Any

from batchloom.batching.names import IGNORE
from batchloom.cli.tasks.entities import OUTSIDE, as_iob2, marks_entities, split_tag
from batchloom.cli.tasks.labels import Renamings, are_unnamed, listed, spelled, whole_number
from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError

_SHOWN = 24


class TagNames:
    """`names` are the model's, by id. `data_names` are a data set's own for its ids, which need not be the same."""

    def __init__(self, names: list[str], data_names: list[str] | None, renamings: Renamings) -> None:
        if data_names is not None and are_unnamed(names) and len(names) == len(data_names):
            names = data_names
        self.names, self._numbered, self._renamed = names, data_names or names, renamings
        self.marks_entities = marks_entities(names)
        self._said = data_names is not None or are_unnamed(names)
        self._by_name = {name.casefold(): name for name in names}
        self._kinds = {kind.casefold(): kind for _, kind in map(split_tag, names)}
        self._ids = {(split_tag(name) if self.marks_entities else name): id_ for id_, name in enumerate(names)}
        self._unknown = Counter[str]()

    def name_of(self, value: Any) -> str:
        """The tag as the model spells it, if it knows it."""
        text = spelled(value)
        number = None if text.casefold() in self._by_name or text in self._renamed else whole_number(text)
        if not text:
            raise BatchError("an empty tag. Fill it in, or remove the row.")
        if text.startswith("-1") or (number is not None and number >= len(self._numbered)):
            found = f"the tag {text[:40]!r}"
            raise BatchError(f"{found}, but the tags are {listed(self._numbered)}. Use their ids or names.")
        if number is not None:
            text = self._numbered[number]
            if not self._said:
                self._said = True
                note(f"numbers among the tags are read as the model's ids: {listed(self.names)}")
        text = self._renamed.of(text)
        if not self.marks_entities:
            return self._by_name.get(text.casefold(), text)
        letter, kind = split_tag(text)
        kind = self._renamed.of(kind)
        return OUTSIDE if kind.upper() in ("", OUTSIDE) else f"{letter}-{self._kinds.get(kind.casefold(), kind)}"

    def ids_of(self, tags: list[str]) -> list[int]:
        """For the loss, which is then the same whichever scheme the file has. Unknown tags are left out of it."""
        if not self.marks_entities:
            ids = [self._ids.get(tag, IGNORE) for tag in tags]
        else:
            parts = [*map(split_tag, as_iob2(tags)), (OUTSIDE, "")]
            ids = [self._id(*part, ends=parts[place + 1][0] != "I") for place, part in enumerate(parts[:-1])]
        self._unknown.update(tag for tag, id_ in zip(tags, ids, strict=True) if id_ == IGNORE)
        return ids

    def _id(self, letter: str, kind: str, ends: bool) -> int:
        """In the model's scheme: its own letters for an entity's last word if it has them, and I if it has no B."""
        letters = ({"B": "SU", "I": "EL"}.get(letter, "") if ends else "") + letter + "I"
        return next((self._ids[known, kind] for known in letters if (known, kind) in self._ids), IGNORE)

    def warn(self) -> list[str]:
        """Name the tags that the model does not know, and return them."""
        if unknown := sorted(self._unknown):
            shown = ", ".join(f"{tag[:40]} ({self._unknown[tag]:,})" for tag in unknown[:_SHOWN])
            more = f" and {len(unknown) - _SHOWN:,} more" if unknown[_SHOWN:] else ""
            fix = "Rename a type with --label-map OLD=NEW"
            fix = "Name them, as in --label-map LABEL_0=O,LABEL_1=B-PER" if are_unnamed(self.names) else fix
            note(
                f"warning: the model does not know the tags {shown}{more}. They count as missed, and are left out of "
                f"the loss. Its own are {', '.join(self.names[:_SHOWN])}. {fix}."
            )
        return unknown
