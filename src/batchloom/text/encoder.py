"""Rows of text, chats and choices to their ids and masks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from batchloom.batching.names import COMPLETION, IDS
from batchloom.core.errors import BatchError, count, option, require_positive
from batchloom.text.chat import Chats
from batchloom.text.examples import LABEL, Example, read_example
from batchloom.text.messages import Message, shown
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


class _Row(NamedTuple):
    example: Example
    texts: list[_Text]


class Encoder:
    """Encodes some rows at a time. An error's `position` is the row's place among them."""

    def __init__(self, tokenizer: Any, max_length: int | None = None, separator: str = " ") -> None:
        require_positive(max_length=max_length)
        if not isinstance(separator, str):
            raise BatchError(f"separator must be text, but it is {shown(separator)}.")
        if not callable(tokenizer) or not hasattr(tokenizer, "convert_ids_to_tokens"):
            raise BatchError(
                f"expected a transformers tokenizer, but got a {type(tokenizer).__name__}. "
                "Pass AutoTokenizer.from_pretrained(name), or a processor's .tokenizer."
            )
        self._tokenizer, self.max_length, self._separator = tokenizer, max_length, separator
        self._opening, self._closing = special_ends(tokenizer)
        self._eos, self._chats = tokenizer.eos_token_id, Chats(tokenizer)
        self._start = self._eos if tokenizer.bos_token_id is None else tokenizer.bos_token_id

    def __call__(self, rows: Sequence[Any], from_arrow: bool = False) -> list[Encoded]:
        """`from_arrow` is as for `read_example`."""
        read = each(lambda row: self._written(read_example(row, from_arrow)), rows)
        tokens = Tokenised(self._tokenizer, [text.text for row in read for text in row.texts])
        numbers = iter(range(len(tokens.ids)))
        return each(lambda row: self._encoded(row, tokens, [next(numbers) for _ in row.texts]), read)

    def cuts_start(self, row: Encoded) -> bool:
        return COMPLETION in row.fields or self._tokenizer.truncation_side == "left"

    def _written(self, example: Example) -> _Row:
        prompt, answers = example.prompt, example.answers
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
        if row.texts[0].spans is None:
            return self._whole(tokens.ids[numbers[0]])
        example, ids, masks = row.example, [], []
        for text, number in zip(row.texts, numbers, strict=True):
            own, mask = tokens.ids[number], tokens.mask(number, text.spans or ())
            if 1 not in mask:
                raise BatchError("it gives no token to score. Fix the row.", text.field)
            if not text.is_chat:  # A chat template writes the special tokens itself.
                opening, closing = self._opening_for(own), self._closing
                ends = [int(id_ == self._eos and not example.has_choices) for id_ in closing]
                own, mask = opening + own + closing, [0] * len(opening) + mask + ends
            if mask[0] and own[0] in (self._start, *self._opening):
                mask[0] = 0
            elif mask[0]:
                if self._start is None:
                    raise BatchError(
                        "no token comes before the first one to score, and the tokenizer has no BOS or EOS token to "
                        "stand there. Give the row a prompt.",
                        "prompt",
                    )
                own, mask = [self._start, *own], [0, *mask]
            ids.append(own)
            masks.append(mask)
        if is_cut := self.max_length is not None and max(map(len, ids)) > self.max_length:
            assert self.max_length is not None
            kept = kept_tokens(masks, self.max_length, [text.field for text in row.texts], row.texts[0].is_chat)
            ids, masks = ([values[kept] for values in rows] for rows in (ids, masks))
        fields: dict[str, Any] = (
            {IDS: ids, COMPLETION: masks} if example.has_choices else {IDS: ids[0], COMPLETION: masks[0]}
        )
        if example.label is not None:
            fields[LABEL] = example.label
        return Encoded(fields, is_cut, any(text.lacks_calls for text in row.texts))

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
