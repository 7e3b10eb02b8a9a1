"""Word tags to token labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

from batchloom.batching.names import IGNORE
from batchloom.core.errors import BatchError, count

Subwords = Literal["ignore", "repeat"] | Mapping[int, int]


@overload
def align_tags(word_ids: Sequence[int | None], tags: Sequence[int], *, subwords: Subwords = ...) -> list[int]: ...
@overload
def align_tags(
    word_ids: list[list[int | None]], tags: Sequence[int], *, subwords: Subwords = ...
) -> list[list[int]]: ...
def align_tags(word_ids: Sequence[Any], tags: Sequence[int], *, subwords: Subwords = "ignore") -> list[Any]:
    """One label for each token, from one tag for each word.

        encoded = tokenizer(words, is_split_into_words=True)
        row = {**encoded, "labels": align_tags(encoded.word_ids(), tags)}

    A word's first token gets its tag, and special tokens get -100. A word without any token is refused, since its tag
    would drop out of every metric unseen; after truncating, pass only the tags of the words that are left.

    Args:
        word_ids: The word that each token is part of, or `None`. For a text in overlapping windows, a list of those,
            which gives a list of labels for each window. A word is then labelled in the first window that has it.
        tags: Each word's class id.
        subwords: What a word's later tokens get: "ignore" (-100), "repeat" (the same tag), or a mapping of tags, such
            as from each B- tag to its I- tag. Tags that are not in the mapping repeat.
    """
    if subwords not in ("ignore", "repeat") and not isinstance(subwords, Mapping):
        raise BatchError(f"subwords is 'ignore', 'repeat' or a mapping of tags, but got {subwords!r}.")
    if text := [tag for tag in tags if isinstance(tag, str)]:
        raise BatchError(f"tags are class ids, but got {text[0]!r}. Look each one up in the model's label2id.")
    has_windows = len(word_ids) > 0 and isinstance(word_ids[0], Sequence)
    windows, seen = [], set[int | None]()
    for window in word_ids if has_windows else [word_ids]:
        windows.append(_labels([None if word in seen else word for word in window], tags, subwords))
        seen.update(window)
    if lost := [word for word in range(len(tags)) if word not in seen and tags[word] != IGNORE]:
        raise BatchError(
            f"word {lost[0]} of {len(tags)} has no token, so its tag would be lost. If the text is in windows, pass a "
            f"list of all their word_ids. If the row was truncated, pass the first {lost[0]} tags only; if the "
            f"tokenizer drops the word, give it the tag {IGNORE}."
        )
    return windows if has_windows else windows[0]


def _labels(word_ids: Sequence[int | None], tags: Sequence[int], subwords: Subwords) -> list[int]:
    labels, previous = [], None
    for word in word_ids:
        if word is None:
            labels.append(IGNORE)
        elif not 0 <= word < len(tags):
            raise BatchError(f"a token belongs to word {word}, but there are only {count(len(tags), 'tag')}.")
        elif word != previous:
            labels.append(int(tags[word]))
        else:
            tag = int(tags[word])
            labels.append(
                subwords.get(tag, tag) if isinstance(subwords, Mapping) else IGNORE if subwords == "ignore" else tag
            )
        previous = word
    return labels
