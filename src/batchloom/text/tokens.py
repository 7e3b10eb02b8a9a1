"""The one call of a tokenizer, and which of its tokens hold which characters."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from batchloom.batching.names import IDS

Span = tuple[int, int]  # A start and a stop, as in a slice.


def tokenise(tokenizer: Any, *texts: Sequence[Any], **options: Any) -> Any:
    """Texts or pairs, all at once. There is no attention mask, since the collator makes it."""
    return tokenizer(*texts, return_attention_mask=False, verbose=False, **options)


def special_ends(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before a text, and those that it puts after."""
    bare, whole = (tokenise(tokenizer, ["a"], add_special_tokens=special)[IDS][0] for special in (False, True))
    start = next(at for at in range(len(whole)) if whole[at : at + len(bare)] == bare)
    return whole[:start], whole[start + len(bare) :]


class Tokenised:
    """The `ids` of some texts, with no special tokens added."""

    def __init__(self, tokenizer: Any, texts: list[str]) -> None:
        self._tokenizer, self._texts = tokenizer, texts
        made = tokenise(tokenizer, texts, add_special_tokens=False, return_token_type_ids=False) if texts else {IDS: []}
        self.ids: list[list[int]] = made[IDS]
        self._encodings = getattr(made, "encodings", None)

    def mask(self, number: int, spans: Sequence[Span]) -> list[int]:
        """1 for each token of that text that holds any character of a span."""
        mask = [0] * len(self.ids[number])
        for span in spans:
            first, stop = self._by_offsets(number, *span) if self._encodings else self._by_prefixes(number, *span)
            mask[first:stop] = [1] * (stop - first)
        return mask

    def _by_offsets(self, number: int, start: int, stop: int) -> Span:
        assert self._encodings
        ids, text, offsets = self.ids[number], self._texts[number], self._encodings[number].token_to_chars
        tokens = range(len(ids))
        first = bisect_left(tokens, True, key=lambda token: offsets(token)[1] > start)
        if first < len(ids):
            begins, ends = offsets(first)
            # Such a token swallows the spaces after it, and so does not hold them.
            first += begins < start and not text[start:ends].strip() and ids[first] in self._swallowing
        if stop == len(text):
            return first, len(ids)
        # Some tokenizers give a lone space no width, so its start alone would not tell.
        return first, bisect_left(tokens, True, first, key=lambda token: offsets(token) > (stop, stop))

    @cached_property
    def _swallowing(self) -> set[int]:
        return {id_ for id_, token in self._tokenizer.added_tokens_decoder.items() if token.rstrip}

    def _by_prefixes(self, number: int, start: int, stop: int) -> Span:
        """For a tokenizer written in Python, which gives no offsets."""
        first, _ = self._tokens_before(number, start)
        whole, straddles = self._tokens_before(number, stop)
        return first, min(whole + straddles, len(self.ids[number]))

    def _tokens_before(self, number: int, place: int) -> tuple[int, bool]:
        """How many tokens lie wholly before that character, and whether the next one starts before it."""
        ids, text = self.ids[number], self._texts[number]
        own = ids if place == len(text) else Tokenised(self._tokenizer, [text[:place]]).ids[0]
        if ids[: len(own)] == own:
            return len(own), False

        def spelt(part: list[int]) -> str:
            return str(self._tokenizer.decode(part, clean_up_tokenization_spaces=False))

        before = spelt(own)
        whole = next((at for at, pair in enumerate(zip(ids, own, strict=False)) if pair[0] != pair[1]), len(ids))
        while whole < len(ids) and before.startswith(spelt(ids[: whole + 1])):
            whole += 1
        return whole, spelt(ids[:whole]) != before
