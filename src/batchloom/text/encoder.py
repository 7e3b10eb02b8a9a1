"""Rows of text, chats and choices to their ids and masks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, TypeVar

from batchloom.batching.media import Media
from batchloom.batching.names import COMPLETION, IDS
from batchloom.core.errors import BatchError, count, option, require_positive
from batchloom.text.chat import Chats
from batchloom.text.examples import LABEL, Example, is_unanswered, read_example, read_prompt
from batchloom.text.messages import Message, shown
from batchloom.text.placeholders import Placeholders
from batchloom.text.tokens import Span, Tokenised, special_ends

_T = TypeVar("_T")


class Encoded(NamedTuple):
    """The fields that a row gains, whether it was cut, and whether the chat template left out its tool calls."""

    fields: dict[str, Any]
    is_cut: bool = False
    lacks_calls: bool = False


class _Text(NamedTuple):
    """One sequence before it is tokenised: the characters to score, if not all, and the field that they came from."""

    text: str
    spans: list[Span] | None
    field: str
    is_chat: bool = False
    lacks_calls: bool = False
    media: Sequence[Span] = ()  # The characters that stand for pictures and sounds.


class _Row(NamedTuple):
    example: Example
    texts: list[_Text]


class Encoder:
    """Encodes some rows at a time. An error's `position` is the row's place among them."""

    def __init__(
        self, tokenizer: Any, max_length: int | None = None, separator: str = " ", prompts: bool | None = False
    ) -> None:
        """With `prompts`, rows are encoded to generate from. With `None`, the first row decides."""
        self.media, self._prompts, self._drops_answers = Media.of(tokenizer), prompts, bool(prompts)
        if not hasattr(tokenizer, "convert_ids_to_tokens") and hasattr(tokenizer, "tokenizer"):
            template, tokenizer = getattr(tokenizer, "chat_template", None), copy.copy(tokenizer.tokenizer)
            tokenizer.chat_template = template or tokenizer.chat_template
        require_positive(max_length=max_length)
        if not isinstance(separator, str):
            raise BatchError(f"separator must be text, but it is {shown(separator)}.")
        if not callable(tokenizer) or not hasattr(tokenizer, "convert_ids_to_tokens"):
            raise BatchError(
                f"expected a transformers tokenizer, but got a {type(tokenizer).__name__}. "
                "Pass AutoTokenizer.from_pretrained(name), or AutoProcessor.from_pretrained(name)."
            )
        self._tokenizer, self.max_length, self._separator = tokenizer, max_length, separator
        self._opening, self._closing = special_ends(tokenizer)
        kinds = [medium.kind.name for medium in self.media.media] if self.media else []
        self._eos, self._chats = tokenizer.eos_token_id, Chats(tokenizer, kinds)
        self._start = self._eos if tokenizer.bos_token_id is None else tokenizer.bos_token_id

    def __call__(self, rows: Sequence[Any], from_arrow: bool = False) -> list[Encoded]:
        """`from_arrow` is as for `read_example`."""
        if self._prompts is None and len(rows):
            self._prompts = is_unanswered(rows[0])
        read = each(lambda row: self._read(row, from_arrow), rows)
        tokens = Tokenised(self._tokenizer, [text.text for row in read for text in row.texts])
        numbers = iter(range(len(tokens.ids)))
        return each(lambda row: self._encoded(row, tokens, [next(numbers) for _ in row.texts]), read)

    def cuts_start(self, row: Encoded) -> bool:
        return COMPLETION in row.fields or self._tokenizer.truncation_side == "left"

    def _read(self, row: Any, from_arrow: bool) -> _Row:
        example = read_prompt(row, from_arrow, self._drops_answers) if self._prompts else read_example(row, from_arrow)
        if self.media is None:
            return self._written(example)
        placeholders, texts = Placeholders(self.media, row), []
        for text in self._written(placeholders.placed_in(example)).texts:
            longer, spans, media = placeholders.expand(text.text, text.spans)
            texts.append(text._replace(text=longer, spans=spans, media=media))
        return _Row(example, texts)

    def _written(self, example: Example) -> _Row:
        prompt, answers = example.prompt, example.answers
        if prompt is not None and not answers:
            text = prompt if isinstance(prompt, str) else self._chats.prompt(prompt, example.tools)
            return _Row(example, [_Text(text, [], "prompt", is_chat=not isinstance(prompt, str))])
        if prompt is None:
            return _Row(example, [_Text(text, None, name) for name, text in answers])
        if not isinstance(prompt, str):
            return _Row(example, [self._chat(prompt, answer, example.tools, name) for name, answer in answers])
        # Spaces at the end of a prompt are the start of the next word, so they are scored with a choice.
        start, before = (
            (len(prompt.rstrip()), prompt + self._separator) if example.has_choices else (len(prompt), prompt)
        )
        return _Row(example, [_Text(before + text, [(start, len(before + text))], name) for name, text in answers])

    def _chat(self, prompt: list[Message], answer: list[Message], tools: list[Any] | None, name: str) -> _Text:
        try:
            text, spans = self._chats.render(prompt + answer, tools, len(prompt))
        except BatchError as error:
            error.field = name
            raise
        calls = [call for message in answer for call in message.get("tool_calls", ()) if isinstance(call, dict)]
        called = [function.get("name") for call in calls if isinstance(function := call.get("function", call), dict)]
        said = "".join(text[start:stop] for start, stop in spans) if called else ""
        return _Text(text, spans, name, True, any(isinstance(tool, str) and tool not in said for tool in called))

    def _encoded(self, row: _Row, tokens: Tokenised, numbers: list[int]) -> Encoded:
        if row.texts[0].spans is None and not row.texts[0].media:
            return self._whole(tokens.ids[numbers[0]])
        if not row.texts[0].spans:
            return self._unanswered(row.texts[0], tokens, numbers[0])
        example, ids, masks, held = row.example, [], [], []
        for text, number in zip(row.texts, numbers, strict=True):
            own, mask, media = (
                tokens.ids[number],
                tokens.mask(number, text.spans or ()),
                self._media(text, tokens, number),
            )
            if text.media:
                mask = [
                    scored & ~is_media for scored, is_media in zip(mask, tokens.mask(number, text.media), strict=True)
                ]
            if 1 not in mask:
                raise BatchError("it gives no token to score. Fix the row.", text.field)
            if not text.is_chat:  # A chat template writes the special tokens itself.
                opening, closing = self._opening_for(own), self._closing
                ends = [int(id_ == self._eos and not example.has_choices) for id_ in closing]
                own, mask = opening + own + closing, [0] * len(opening) + mask + ends
                media = [0] * len(opening) + media + [0] * len(closing)
            if mask[0] and own[0] in (self._start, *self._opening):
                mask[0] = 0
            elif mask[0]:
                if self._start is None:
                    raise BatchError(
                        "no token comes before the first one to score, and the tokenizer has no BOS or EOS token to "
                        "stand there. Give the row a prompt.",
                        "prompt",
                    )
                own, mask, media = [self._start, *own], [0, *mask], [0, *media]
            ids.append(own)
            masks.append(mask)
            held.append(media)
        if is_cut := self.max_length is not None and max(map(len, ids)) > self.max_length:
            held = [
                [own & ~scored for own, scored in zip(*pair, strict=True)] for pair in zip(held, masks, strict=True)
            ]
            texts = [_text_of(mask, media) for mask, media in zip(masks, held, strict=True)]
            kept = kept_tokens(texts, self._room(held), [text.field for text in row.texts], row.texts[0].is_chat)
            ids, masks = ([_cut(*pair, kept) for pair in zip(rows, held, strict=True)] for rows in (ids, masks))
        fields: dict[str, Any] = (
            {IDS: ids, COMPLETION: masks} if example.has_choices else {IDS: ids[0], COMPLETION: masks[0]}
        )
        if example.label is not None:
            fields[LABEL] = example.label
        return Encoded(fields, is_cut, any(text.lacks_calls for text in row.texts))

    def _unanswered(self, text: _Text, tokens: Tokenised, number: int) -> Encoded:
        """A prompt, of which nothing is scored; or plain text with pictures, where only the text is scored."""
        ids, held, is_prompt = tokens.ids[number], self._media(text, tokens, number), text.spans is not None
        mask = [int(not (is_prompt or is_media)) for is_media in held]
        opening = [] if text.is_chat else self._opening_for(ids)
        # An encoder's input needs its closing tokens. A prompt that a decoder continues must not have them.
        closing = [] if text.is_chat or (is_prompt and self._opening) else self._closing
        ids, held = opening + ids + closing, [1] * len(opening) + held + [1] * len(closing)
        mask = [0] * len(opening) + mask + [int(not is_prompt)] * len(closing)
        if is_cut := self.max_length is not None and len(ids) > self.max_length:
            room, keeps_end = self._room([held]), is_prompt or self._tokenizer.truncation_side == "left"
            ids, mask = (_cut(values, held, slice(-room, None) if keeps_end else slice(room)) for values in (ids, mask))
        return Encoded({IDS: ids, COMPLETION: mask}, is_cut)

    def _media(self, text: _Text, tokens: Tokenised, number: int) -> list[int]:
        """1 for the tokens of pictures and sounds, and for a special token on either side, which may frame them."""
        own, ids = tokens.mask(number, text.media), tokens.ids[number]
        if not text.media:
            return own
        beside = zip(ids, [0, *own], own, [*own[1:], 0], strict=False)
        return [int(here or (id_ in self._special and (before or after))) for id_, before, here, after in beside]

    @cached_property
    def _special(self) -> set[int]:
        return set(self._tokenizer.added_tokens_decoder)

    def _room(self, held: list[list[int]]) -> int:
        """How many tokens of text fit beside those that are never cut."""
        assert self.max_length is not None
        if (room := self.max_length - (taken := max(map(sum, held)))) < 1:
            raise BatchError(
                f"its pictures, sounds and special tokens take {count(taken, 'token')} and are never cut, which "
                f"leaves no room for text. Raise {option('max_length', self.max_length)}, or make the pictures smaller."
            )
        return room

    def _opening_for(self, ids: list[int]) -> list[int]:
        """A text that was rendered elsewhere may have its BOS already."""
        return [] if ids[: len(self._opening)] == self._opening else self._opening

    def _whole(self, ids: list[int]) -> Encoded:
        """Plain text has no prompt to lose, so it is cut as the tokenizer would."""
        ids = ids if self._opening_for(ids) else ids[len(self._opening) :]
        room = len(ids) if self.max_length is None else self.max_length - len(self._opening) - len(self._closing)
        if is_cut := len(ids) > room:
            if room < 1:
                limit = option("max_length", self.max_length)
                raise BatchError(f"{limit} leaves no room for text beside the special tokens. Raise it.")
            ids = ids[-room:] if self._tokenizer.truncation_side == "left" else ids[:room]
        return Encoded({IDS: self._opening + ids + self._closing}, is_cut)


def _text_of(values: list[int], held: list[int]) -> list[int]:
    return [value for value, is_held in zip(values, held, strict=True) if not is_held]


def _cut(values: list[int], held: list[int], kept: slice) -> list[int]:
    """Values marked in `held` always stay. The slice `kept` chooses among the rest."""
    stays = list(held)
    for place in _text_of(list(range(len(values))), held)[kept]:
        stays[place] = 1
    return list(compress(values, stays))


def kept_tokens(masks: list[list[int]], most: int, fields: Sequence[str], may_lose_end: bool) -> slice:
    """What stays of a long row. All its choices lose as many tokens, so that they are scored after the same prompt.

    With `may_lose_end`, what follows the last scored token may go too, since it changes no score of a causal model.
    """
    # One token stays before the first scored one, which is predicted from it.
    start = min(max(map(len, masks)) - most, max(min(mask.index(1) for mask in masks) - 1, 0))
    for field, mask in zip(fields, masks, strict=True):
        if (needed := len(mask) - (mask[::-1].index(1) if may_lose_end else 0) - start) > most:
            raise BatchError(
                f"with all but one token of its prompt cut, the row still has {count(needed, 'token')}, but at most "
                f"{most:,} fit, and scored tokens are never cut. Raise {option('max_length')}, or shorten the row.",
                field,
            )
    return slice(start, start + most)


def each(work: Callable[[Any], _T], rows: Sequence[Any]) -> list[_T]:
    """An error gets its row's place as its `position`."""
    done: list[_T] = []
    try:
        for row in rows:
            done.append(work(row))
    except BatchError as error:
        error.position = len(done)
        raise
    return done
