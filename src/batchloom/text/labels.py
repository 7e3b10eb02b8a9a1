"""Which choice a label names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from batchloom.core.errors import BatchError, count, phrase
from batchloom.text.messages import plain, shown

AS_INDEX = "as an index"


def by_name(label: Any, names: Sequence[Any]) -> Any:
    """The index of the choice that the data itself calls so, as ARC calls the first `"1"`. Otherwise the label."""
    places = [at for at, name in enumerate(names) if isinstance(label, str) and str(name).strip() == label.strip()]
    return places[0] if len(places) == 1 else label


def readings(label: Any, choices: Sequence[Any]) -> list[tuple[int, str]]:
    """Each choice that the label can name, and how: as an index from 0, as a letter from A, or as its text."""
    label, found = plain(label), []
    if isinstance(label, str):
        word = label.strip()
        if word.isascii() and word.isdecimal() and len(word) < 10:
            found.append((int(word), AS_INDEX))
        elif word.isascii() and word.isalpha() and len(word) == 1:
            found.append((ord(word.upper()) - ord("A"), "as a letter"))
        found += [(at, "as text") for at, text in enumerate(choices) if isinstance(text, str) and text.strip() == word]
    elif type(label) is int or (type(label) is float and label.is_integer()):
        found.append((int(label), AS_INDEX))
    return [(index, how) for index, how in found if 0 <= index < len(choices)]


def choice_index(label: Any, choices: Sequence[Any]) -> int:
    """All the label's readings must agree."""
    if not (named := readings(label, choices)):
        raise BatchError(
            f"{shown(plain(label))} names none of the {count(len(choices), 'choice')}. Expected an index from 0 to "
            f"{len(choices) - 1}, a letter from A to {chr(ord('A') + min(len(choices), 26) - 1)}, or a choice's text. "
            f"{phrase('Fix the label.')}",
            "label",
        )
    if len({index for index, _ in named}) > 1:
        ways = " and ".join(f"choice {index} {how}" for index, how in named)
        raise BatchError(
            f"{shown(label)} is ambiguous: it names {ways}. {phrase('Give its index as an int.')}", "label"
        )
    return named[0][0]
