"""Words' tags as entities. seqscore reads them as the CoNLL script does."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from seqscore.encoding import REPAIR_CONLL, get_encoding

OUTSIDE = "O"
_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?", re.IGNORECASE | re.DOTALL)
_IOB2 = get_encoding("BIO")


def split_tag(tag: str) -> tuple[str, str]:
    """The letter and the entity type. A bare type is inside an entity."""
    if tag.upper() == OUTSIDE:
        return OUTSIDE, ""
    match = _TAG.fullmatch(tag)
    return (match[1].upper(), match[2] or "entity") if match else ("I", tag)


def as_iob2(tags: Sequence[str]) -> list[str]:
    """From IOB1, IOB2, IO, BIOES or BILOU: every entity starts with B."""
    plain, ended = [], False
    for letter, kind in map(split_tag, tags):
        plain.append(f"{'B' if letter in 'BSU' or ended else 'I'}-{kind}" if kind else OUTSIDE)
        ended = letter in "ESLU"
    return list(_IOB2.repair_labels(plain, REPAIR_CONLL))


def mentions(tags: Sequence[str]) -> list[Any]:
    """Each has a `type`, and a `span` of words with a `start` and an `end`."""
    return list(_IOB2.decode_labels(as_iob2(tags)))
