"""Which choice a label names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from batchloom.core.errors import BatchError, count
from batchloom.text.messages import plain, shown


def choice_index(label: Any, choices: Sequence[Any]) -> int:
    """A label is an index from 0, a letter from A, or a choice's text. All its readings must agree."""
    label, readings = plain(label), {}
    if isinstance(label, str):
        word = label.strip()
        if word.isascii() and word.isdecimal() and len(word) < 10:
            readings["as an index"] = [int(word)]
        elif word.isascii() and word.isalpha() and len(word) == 1:
            readings["as a letter"] = [ord(word.upper()) - ord("A")]
        texts = [choice.strip() if isinstance(choice, str) else None for choice in choices]
        readings["as text"] = [index for index, text in enumerate(texts) if text == word]
    elif type(label) is int or (type(label) is float and label.is_integer()):
        readings["as an index"] = [int(label)]
    named = [(index, how) for how, indices in readings.items() for index in indices if 0 <= index < len(choices)]
    if not named:
        raise BatchError(
            f"{shown(label)} names none of the {count(len(choices), 'choice')}. Expected an index from 0 to "
            f"{len(choices) - 1}, a letter from A to {chr(ord('A') + min(len(choices), 26) - 1)}, or a choice's text.",
            "label",
        )
    if len({index for index, _ in named}) > 1:
        ways = " and ".join(f"choice {index} {how}" for index, how in named)
        raise BatchError(f"{shown(label)} is ambiguous: it names {ways}. Give the index as a number.", "label")
    return named[0][0]
