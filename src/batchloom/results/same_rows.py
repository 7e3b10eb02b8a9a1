"""Whether two runs had the same rows in the same order, which pairing them takes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from batchloom.batching.names import COMPLETION, DECODER, IDS, LABEL_ALIASES, LABELS, PER_TOKEN, TOKEN_POSITIONS
from batchloom.batching.row_hashes import hash_values
from batchloom.core.errors import BatchError, count, option, warn
from batchloom.core.layout import Array
from batchloom.results.reader import as_list, blocks_of
from batchloom.results.scorecard import Scorecard
from batchloom.results.scoring.tasks import listed

_TOKENISED = {*PER_TOKEN, *DECODER, *TOKEN_POSITIONS, LABELS, COMPLETION, "offset_mapping", "word_ids", "length"}
_TARGETS = {LABELS, *LABEL_ALIASES}
Pairs = dict[str, tuple[Array, Array]]


def require_same_rows(a: Scorecard, b: Scorecard, same: Sequence[str]) -> None:
    """With `same`, only those columns count. Otherwise every field of both does, but for what a tokenizer made."""
    if len(a.all_rows) != len(b.all_rows):
        rows = f"{len(a.all_rows):,} and {count(len(b.all_rows), 'row')}"
        raise BatchError(f"the runs have {rows}, so they cannot be paired. Evaluate both on the same data.")
    if same:
        _require_equal(_pairs(a, b, same), "")
        return
    if a.record.data and a.record.data == b.record.data:
        return
    is_whole = a.row_scores.is_hashed and b.row_scores.is_hashed
    inputs = sorted(a.input_names | b.input_names)
    pairs = _pairs(a, b, [name for name in inputs if _knows(a, name) and _knows(b, name)])
    hint = f" If they differ on purpose, name a column that identifies a row with {option('same')}."
    if None not in (
        a.record.command,
        b.record.command,
    ):  # A prompt, a limit and the model's own classes make all but the file's columns.
        stored = {name: pair for name, pair in pairs.items() if a.has(name) and b.has(name)}
        if _identify(stored, pairs.get(IDS)):
            _require_equal({name: pair for name, pair in stored.items() if name != "label"}, hint)
            if "label" in stored and not _are_renamed(a, b):
                _require_equal({"label": stored["label"]}, hint)
            return
    elif is_whole and a.record.about.get("tokenizer") != b.record.about.get("tokenizer"):
        texts = {name: pair for name, pair in pairs.items() if name not in _TOKENISED or _are_classes(name, a, b)}
        pairs = texts if _identify(texts, pairs.get(IDS)) else pairs
    _require_equal(pairs, hint)
    if is_whole and pairs.keys() - _TARGETS:
        return
    if a.record.data and b.record.data:
        raise BatchError(
            f"the runs had other rows, or had them in another order: {a.record.data}, and {b.record.data}.{hint}"
        )
    targets = [card.scores.target_totals() if card.scores else None for card in (a, b)]
    if targets[0] is not None and targets[1] is not None:
        _require_equal({"targets": (targets[0], targets[1])}, hint)
    warn("the runs stored too little of their data to prove that they had the same rows. They are paired by position.")


def _knows(card: Scorecard, name: str) -> bool:
    """A run without hashes may have kept the field."""
    return name in card.input_names if card.row_scores.is_hashed else card.has(name)


def _are_classes(name: str, *cards: Scorecard) -> bool:
    """One label a row is no tokenizer's work."""
    return name == LABELS and all(card.stats.get("loss_weight") == len(card.all_rows) for card in cards)


def _pairs(a: Scorecard, b: Scorecard, names: Iterable[str]) -> Pairs:
    def hashes(card: Scorecard, name: str) -> Array:
        if name in card.row_scores.hashes(0):
            return card.row_scores.hashes(len(card.all_rows))[name]
        reader = card.reader(name)
        return np.concatenate(
            [hash_values(as_list(reader.take(rows))) for rows in blocks_of(len(card.all_rows), [reader])]
        )

    return {name: (hashes(a, name), hashes(b, name)) for name in names}


def _joined(columns: Iterable[Array]) -> Array:
    joined: Array = np.zeros(1, np.int64)
    for hashes in columns:
        joined = joined * 0x100000001B3 + hashes.astype(np.int64)
    return joined


def _identify(pairs: Pairs, tokens: tuple[Array, Array] | None) -> bool:
    """Whether these fields tell the rows apart nearly as well as their tokens do. A label or a source does not."""
    own = [pair[0] for name, pair in pairs.items() if name not in _TARGETS]
    return bool(own) and (tokens is None or len(np.unique(_joined(own))) >= 0.9 * len(np.unique(tokens[0])))


def _are_renamed(a: Scorecard, b: Scorecard) -> bool:
    """Two models may name the same classes otherwise, or give the same names other ids."""
    first, second = ((card.record.command or {}).get("classes") for card in (a, b))
    if not first or not second or first == second:
        return False
    rows = zip(*(map(listed, card.reader("label")) for card in (a, b)), strict=True)
    labels = {(tuple(map(str, ours)), tuple(map(str, theirs))) for ours, theirs in rows}
    by_id = dict(zip(first, second, strict=False))
    return all(tuple(map(by_id.get, ours)) == theirs for ours, theirs in labels) or all(
        set(map(str.casefold, ours)) == set(map(str.casefold, theirs)) for ours, theirs in labels
    )


def _require_equal(pairs: Pairs, hint: str) -> None:
    if not (differing := {name: rows for name, (a, b) in pairs.items() if len(rows := np.flatnonzero(a != b))}):
        return
    first, second = (np.sort(_joined(side)) for side in zip(*pairs.values(), strict=True))
    name, rows = next(iter(differing.items()))
    where = f"{name!r} differs in {count(len(rows), 'row')}, first in row {rows[0]}"
    if np.array_equal(first, second):
        raise BatchError(f"the runs had their rows in another order: {where}. Evaluate both in the same order.")
    raise BatchError(f"the runs had other rows: {where}. Evaluate both on the same data.{hint}")
