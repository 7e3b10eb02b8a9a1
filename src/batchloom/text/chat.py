"""A chat's text, and where in it the assistant speaks.

A turn is what the model would write: from the end of the generation prompt up to and including the end token. The
start of a chat, rendered alone, is not always the start of the whole: Qwen3 drops earlier reasoning, and Mistral moves
the system message. So turns are looked for in the whole text, between the places where the other messages are found.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, pairwise
from typing import Any

from batchloom.core.errors import BatchError
from batchloom.text.messages import ASSISTANT, Message, content_text, is_media
from batchloom.text.tokens import Span, tokenise

Render = Callable[..., str]
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_PIECE = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)
# Unicode reserves these two characters for a program's own use.
_MARKER = re.compile("\ufdd0(\\d+)\ufdd1")
_THINK = re.compile(r"(</?think>\s*)+$")
_GENERATION_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# Digits, which a template that changes case or escapes leaves alone.
_PROBES = ("70310001", "70310002", "70310003", "70310004")


class _Unknown(Exception):
    """Why the turns cannot be found."""


class _Refused(_Unknown):
    """The template raised an error."""


class Chats:
    """Renders chats by a tokenizer's template."""

    def __init__(self, tokenizer: Any, media: Collection[str] = ()) -> None:
        """`media` are the types of parts, besides text, that a message may have."""
        self._tokenizer, self._media = tokenizer, media
        self._formats: dict[tuple[str, bool], _Format] = {}

    def render(self, messages: list[Message], tools: list[Any] | None, first: int = 0) -> tuple[str, list[Span]]:
        """The text, and the characters of each assistant turn from the message `first` on."""
        text, messages = self._accepted(messages, tools, prompts=False)
        render = partial(self._render, tools=tools)
        template = self._tokenizer.get_chat_template(None, tools)
        try:
            if (key := (template, bool(tools))) not in self._formats:
                self._formats[key] = _Format.of(render, self._tokenizer)
            return text, _Turns(render, self._formats[key], messages, text).spans(first)
        except _Unknown as reason:
            if _GENERATION_MARK.search(template) and (spans := self._marked(messages, tools, text, first)):
                said = "".join(text[start:stop] for start, stop in spans)
                if all(_holds(said, message) for message in messages[first:] if message["role"] == ASSISTANT):
                    return text, spans
            raise BatchError(
                f"cannot tell which tokens are the assistant's, since {reason}. Put each assistant turn of the chat "
                "template between {% generation %} and {% endgeneration %}, or give the row as text."
            ) from None

    def prompt(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        """The text after which the assistant writes its next turn."""
        return self._accepted(messages, tools, prompts=True)[0]

    def _accepted(self, messages: list[Message], tools: list[Any] | None, prompts: bool) -> tuple[str, list[Message]]:
        if not getattr(self._tokenizer, "chat_template", None):
            raise BatchError(
                "the row has messages, but the tokenizer has no chat template. Use the tokenizer of a chat model, "
                "or give the row as text."
            )
        contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
        for part in (part for content in contents for part in content if is_media(part)):
            if part["type"] not in self._media:
                raise BatchError(
                    f"a message has a part of the type {part['type']!r}, which a tokenizer cannot encode. "
                    "Pass encode() the processor of a model that takes it."
                )
        with suppress(_Refused):
            return self._render(messages, tools, prompts), messages
        # Some templates want a content beside tool calls, and others want none.
        messages = [{"content": "", **message} for message in messages]
        try:
            return self._render(messages, tools, prompts), messages
        except _Refused as error:
            raise BatchError(f"{error}. Fix the row.") from None

    def _render(self, messages: list[Message], tools: list[Any] | None, prompts: bool = False) -> str:
        return str(self._apply(self._as_taken(messages), tools=tools, tokenize=False, add_generation_prompt=prompts))

    def _apply(self, messages: list[Message], **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # A template raises what it likes.
            raise _Refused(f"the chat template refuses the messages: {str(error).rstrip('.')}") from None

    def _as_taken(self, messages: list[Message]) -> list[Message]:
        return list(map(_in_parts, messages)) if self._needs_parts else messages

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of vision-language models leave out a content that is plain text, and say nothing."""

        def writes(message: Message) -> bool:
            with suppress(_Refused):
                return _PROBES[0] in self._apply([message], tokenize=False)
            return False

        probe = {"role": "user", "content": _PROBES[0]}
        return not writes(probe) and writes(_in_parts(probe))

    def _marked(self, messages: list[Message], tools: list[Any] | None, text: str, first: int) -> list[Span]:
        """By the template's own marks. They come last, since templates differ in what they put between them."""
        tokenizer = self._tokenizer
        if not tokenizer.is_fast:
            return []
        made = self._apply(self._as_taken(messages), tools=tools, return_dict=True, return_assistant_tokens_mask=True)
        offsets = tokenise(tokenizer, [text], add_special_tokens=False).encodings[0].offsets
        is_special = [id_ in tokenizer.added_tokens_decoder for id_ in made["input_ids"]] + [False]
        spans = []
        for is_marked, run in groupby(range(len(offsets)), made["assistant_masks"].__getitem__):
            if is_marked:
                tokens = list(run)
                # Older transformers mark only the first of a last character's tokens.
                while tokens[-1] + 1 < len(offsets) and offsets[tokens[-1] + 1][0] < offsets[tokens[-1]][1]:
                    tokens.append(tokens[-1] + 1)
                lacks_end = is_special[tokens[-1] + 1] and not any(is_special[token] for token in tokens[-2:])
                spans.append((offsets[tokens[0]][0], offsets[tokens[-1] + lacks_end][1]))
        turns = [number for number, message in enumerate(messages) if message["role"] == ASSISTANT]
        if turns[0] >= first:
            return spans
        return spans[bisect_left(turns, first) :] if len(spans) == len(turns) else []


@dataclass(frozen=True)
class _Format:
    """What a template writes around an assistant's turn.

    Attributes:
        header: What comes before each turn.
        lead_in: What the generation prompt has after the header, though not every turn does, such as `<think>`.
        unprompted: The end of the header, if the template leaves it out of the generation prompt.
        end: What ends a turn that others follow, up to and including the end token. Empty if there is none.
        trailer: What follows the last turn's end token.
    """

    header: str
    lead_in: str
    unprompted: str
    end: str
    trailer: str

    @classmethod
    def of(cls, render: Render, tokenizer: Any) -> _Format:
        chat = [{"role": role, "content": text} for role, text in zip(("user", ASSISTANT) * 2, _PROBES, strict=True)]
        parts = re.split(f"({'|'.join(_PROBES)})", render(chat))
        if tuple(parts[1::2]) != _PROBES:
            raise _Unknown("the chat template does not write each message once, in order and as it is")
        opening, before, between, before_last, closing = parts[::2]
        bare, prompt = (render(chat[:3], prompts=prompts).rpartition(_PROBES[2])[2] for prompts in (False, True))
        gap = _shared(before, before_last)
        if prompt == bare:  # The header comes with the user's message, as Llama 2's does, or is never prompted for.
            header, lead_in = gap.rstrip(" "), ""
            unprompted = header[len(prompt) :] if header.startswith(prompt) else ""
        else:
            given = _shared(prompt, gap)
            header, lead_in, unprompted = given[len(_shared(bare, prompt)) :], prompt[len(given) :], ""
            if lead_in and (not header or _TAG.sub("", gap[len(given) :]).strip()):
                raise _Unknown(f"the chat template prompts for a turn with {prompt!r}, but starts one with {gap!r}")
        opener = _PIECE.match(opening.removeprefix(tokenizer.bos_token or "").lstrip())
        ending = partial(_ending, eos=tokenizer.eos_token, opener=opener[0] if opener else "")
        end = last_end = ending(_shared(closing, between))
        if not end and (last_end := ending(closing)) and (tag := _TAG.match(between)):
            end = ending(tag[0])  # The last turn has an end token of its own.
        return cls(header, lead_in, unprompted, end, closing[len(last_end) :])


def _shared(text: str, other: str, start: int = 0) -> str:
    """The start of `text` that `other` has at `start`, in whole tags and words."""
    stops = (piece.start() for piece in _PIECE.finditer(text) if not other.startswith(piece[0], start + piece.start()))
    return text[: next(stops, len(text))]


def _ending(text: str, eos: str | None, opener: str) -> str:
    """Of the text after a turn's content, the part that the model writes before it stops."""
    if eos and eos in text:
        return text[: text.index(eos) + len(eos)]
    # A template that always prompts goes on to open another turn.
    return text.rstrip().removesuffix(opener).rstrip() or (text.rstrip() if opener == eos else "")


class _Turns:
    """Finds the assistant's turns in one chat's text."""

    def __init__(self, render: Render, format: _Format, messages: list[Message], text: str) -> None:
        self._render, self._format, self._messages, self._text = render, format, messages, text
        self._marked = [_with_markers(message, number) for number, message in enumerate(messages)]
        self._places = self._find_others()

    def _find_others(self) -> dict[int, Span]:
        """Where the other roles' contents lie, by the message's number. Empty if markers change what is written."""
        try:
            parts = _MARKER.split(self._render(self._marked))
        except _Refused:
            return {}
        found: dict[int, list[int]] = {}
        place = 0
        for part, number in zip(parts[::2], parts[1::2], strict=False):
            found.setdefault(int(number), []).append(place := place + len(part))
        if "".join(parts[::2]) != self._text:
            return {}
        if any(later < earlier for earlier, later in pairwise(found)):
            raise _Unknown("the chat template changes the order of the messages")
        return {number: (places[0], places[1]) for number, places in found.items() if len(places) == 2}

    def spans(self, first: int) -> list[Span]:
        messages, spans = self._messages, []
        for before, after in pairwise([-1, *self._places, len(messages)]):
            turns = [number for number in range(before + 1, after) if messages[number]["role"] == ASSISTANT]
            if not turns or turns[-1] < first:
                continue
            low = self._places[before][1] if before >= 0 else 0
            high = self._places[after][0] if after < len(messages) else len(self._text)
            starts = self._after_headers(messages[before + 1 : after], len(turns), low, high)
            starts = starts or [self._after_prompt(turn, before, low) for turn in turns]
            for turn, start, limit in zip(turns, starts, [*starts[1:], high], strict=True):
                stop = self._stop(turn, low, start, limit)
                if stop < start or not _holds(self._text[start:stop], messages[turn]):
                    raise _Unknown(f"the chat template leaves out or moves the content of message {turn}")
                spans += [(start, stop)] * (turn >= first)
                low = stop
        return spans

    def _after_headers(self, messages: list[Message], turns: int, low: int, high: int) -> list[int]:
        """The turns' starts, if each has one header and no message quotes it."""
        header, text = self._format.header, self._text
        if (
            not header.strip()
            or text.count(header, low, high) != turns
            or repr(header.split()[0])[1:-1] in str(messages)
        ):
            return []
        starts = []
        for _ in range(turns):
            low = text.index(header, low) + len(header)
            starts.append(low + len(_shared(self._format.lead_in, text, low)))
        return starts

    def _after_prompt(self, turn: int, before: int, low: int) -> int:
        """A turn's start, by what the generation prompt has after the last message that was found."""
        if not turn:
            raise _Unknown("the chat starts with the assistant, and the chat template gives that turn no header")
        if before < 0:
            prompt = self._render(self._messages[:turn], prompts=True)
        else:
            prompt = _MARKER.sub("", self._render(self._marked[:turn], prompts=True).rpartition(_marker(before))[2])
        for given in (
            prompt + self._format.unprompted,
            prompt.removesuffix(self._format.lead_in),
            _THINK.sub("", prompt),
        ):
            if self._text.startswith(given, low):
                return low + len(given)
        raise _Unknown(f"the chat template rewrites what comes before message {turn} once that message is added")

    def _stop(self, turn: int, low: int, start: int, limit: int) -> int:
        messages, text, format = self._messages, self._text, self._format
        if turn == len(messages) - 1:
            return len(text.removesuffix(format.trailer))
        is_bounded = turn + 1 in self._places or messages[turn + 1]["role"] == ASSISTANT
        place = text.rfind(format.end, start, limit) if format.end and is_bounded else -1
        if place >= 0 and not messages[turn].get("tool_calls"):
            return place + len(format.end)
        # A call may have another end token, so look for as much as possible of how the chat would end with this turn.
        own = self._render(messages[: turn + 1]).removesuffix(format.trailer)
        sizes = range(1, min(len(own), limit - low) + 1)
        size = bisect_left(sizes, True, key=lambda size: text.find(own[-size:], low, limit) < 0)
        if size >= len(_PIECE.findall(own[-100:] or " ")[-1]):
            return text.index(own[-size:], low) + size
        if place >= 0:
            return place + len(format.end)
        raise _Unknown(f"the chat template ends message {turn} in another way once more messages follow")


def _holds(text: str, message: Message) -> bool:
    """Templates drop reasoning, so only the last word after it must be there."""
    words = re.findall(r"\w+", content_text(message)[-200:].rpartition("</think>")[2])
    return not words or words[-1].casefold() in text.casefold()


def _in_parts(message: Message) -> Message:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _marker(number: int) -> str:
    return f"\ufdd0{number}\ufdd1"


def _with_markers(message: Message, number: int) -> Message:
    """A marker at each end of the content, inside the spaces that a template may trim."""
    content, marker = message.get("content"), _marker(number)
    if message["role"] in (ASSISTANT, "system", "developer"):  # A template may put the last two anywhere.
        return message

    def opened(text: str) -> str:
        return text[: len(text) - len(text.lstrip())] + marker + text.lstrip()

    def closed(text: str) -> str:
        return text.rstrip() + marker + text[len(text.rstrip()) :]

    if isinstance(content, str):
        return {**message, "content": closed(opened(content))}
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        parts = [dict(part) for part in content]
        if texts := [part for part in parts if "text" in part]:
            texts[0]["text"] = opened(str(texts[0]["text"]))
            texts[-1]["text"] = closed(str(texts[-1]["text"]))
            return {**message, "content": parts}
    return message
