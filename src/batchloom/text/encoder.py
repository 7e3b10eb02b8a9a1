"""Rows of text, chats and choices to their ids and masks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from batchloom.batching.names import IDS
from batchloom.batching.reading import require_mapping
from batchloom.core.errors import BatchError, count, option, require_positive
from batchloom.text.chat import Chats
from batchloom.text.labels import choice_index
from batchloom.text.messages import ASSISTANT, Message, plain, read_messages, read_text, read_tools, shown
from batchloom.text.tokens import Span, Tokenised, special_ends

SCORED, LABEL = "completion_mask", "label"
# All that is read of a row.
COLUMNS = ("text", "messages", "tools", "prompt", "completion", "choices", "chosen", "rejected", LABEL)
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


@dataclass
class _Row:
    texts: list[_Text]
    has_choices: bool = False
    label: dict[str, int] = field(default_factory=dict)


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
        """With `from_arrow`, any `None` in a message or a tool stands for a key that it does not have."""
        read = _each(lambda row: self._read(row, from_arrow), rows)
        tokens = Tokenised(self._tokenizer, [text.text for row in read for text in row.texts])
        numbers = iter(range(len(tokens.ids)))
        return _each(lambda row: self._encoded(row, tokens, [next(numbers) for _ in row.texts]), read)

    def _read(self, row: Any, from_arrow: bool) -> _Row:
        require_mapping(row)
        has = {name for name in COLUMNS if row.get(name) is not None}
        if "choices" in has:
            choices = plain(row["choices"])
            if not isinstance(choices, list) or not choices:
                raise BatchError(f"expected a list of choices, but found {shown(choices)}. Fix the row.", "choices")
            label = {LABEL: choice_index(row[LABEL], choices)} if LABEL in has else {}
            return _Row(self._choices(row, [("choices", choice) for choice in choices], from_arrow), True, label)
        if has & {"chosen", "rejected"}:
            pair = [(name, row.get(name)) for name in ("chosen", "rejected")]
            return _Row(self._choices(row, pair, from_arrow), True, {LABEL: 0})
        if "completion" in has:
            prompt, completion = row.get("prompt"), row["completion"]
            if not (isinstance(prompt, str) and isinstance(completion, str)):
                return _Row(self._answers(row, [("completion", completion)], from_arrow))
            text = read_text(prompt, "prompt") + read_text(completion, "completion")
            return _Row([_Text(text, [(len(prompt), len(text))], "completion")])
        if "messages" in has:
            messages = read_messages(row["messages"], "messages", from_arrow)
            return _Row([self._chat([], messages, read_tools(row.get("tools"), from_arrow), "messages")])
        if "text" in has:
            return _Row([_Text(read_text(row["text"], "text"), None, "text")])
        filled = [name for name, value in row.items() if value is not None]
        raise BatchError(
            "expected text, messages, or a prompt with a completion, with choices, or with chosen and rejected, but "
            f"the row has only {filled}. Rename or fill its columns."
        )

    def _choices(self, row: Mapping[str, Any], choices: list[tuple[str, Any]], from_arrow: bool) -> list[_Text]:
        prompt = row.get("prompt")
        for name, choice in choices:
            if not isinstance(choice := plain(choice), (str, list, Mapping)) or not choice:
                raise BatchError(f"expected text or messages to score, but found {shown(choice)}. Fix the row.", name)
        if not (isinstance(prompt, str) and all(isinstance(choice, str) for _, choice in choices)):
            return self._answers(row, choices, from_arrow)
        # Spaces at the end of a prompt are the start of the next word, so they are scored with it.
        start = len(read_text(prompt, "prompt").rstrip())
        texts = [(name, prompt + self._separator + read_text(choice, name)) for name, choice in choices]
        return [_Text(text, [(start, len(text))], name) for name, text in texts]

    def _answers(self, row: Mapping[str, Any], answers: list[tuple[str, Any]], from_arrow: bool) -> list[_Text]:
        """Where the prompt or an answer is messages. Text is then the user's prompt, or the assistant's answer."""

        def as_messages(value: Any, role: str, name: str) -> list[Message]:
            return read_messages(
                {"role": role, "content": value} if isinstance(value, str) else value, name, from_arrow
            )

        chats, given = [as_messages(answer, ASSISTANT, name) for name, answer in answers], row.get("prompt")
        prompt = [] if given is None else as_messages(given, "user", "prompt")
        if all(chat[0]["role"] in ("system", "user") for chat in chats) and all(
            message in chat for chat in chats for message in prompt
        ):
            # Each answer is a whole chat, so the prompt is what they have in common.
            most = min(map(len, chats)) - 1
            shared = next((at for at in range(most) if any(chat[at] != chats[0][at] for chat in chats)), most)
            prompt, chats = chats[0][:shared], [chat[shared:] for chat in chats]
        elif given is None:
            raise BatchError("expected text or messages, but found nothing. For no prompt, give ''.", "prompt")
        tools = read_tools(row.get("tools"), from_arrow)
        return [self._chat(prompt, chat, tools, name) for chat, (name, _) in zip(chats, answers, strict=True)]

    def _chat(self, prompt: list[Message], answer: list[Message], tools: list[Any] | None, name: str) -> _Text:
        roles = [message["role"] for message in answer]
        if ASSISTANT not in roles:
            problem = (
                f"no message has the role {ASSISTANT!r}, so there is nothing to score. The roles are {shown(roles)}."
            )
            raise BatchError(f"{problem} Fix the row.", name)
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
        ids, masks = [], []
        for text, number in zip(row.texts, numbers, strict=True):
            own, mask = tokens.ids[number], tokens.mask(number, text.spans or ())
            if 1 not in mask or text.spans == [(len(text.text),) * 2]:
                raise BatchError("it gives no token to score. Fix the row.", text.field)
            if not text.is_chat:  # A chat template writes the special tokens itself.
                opening, closing = self._opening_for(own), self._closing
                ends = [int(id_ == self._eos and not row.has_choices) for id_ in closing]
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
        is_cut = self.max_length is not None and max(map(len, ids)) > self.max_length
        if is_cut:
            kept = self._kept(row, masks)
            ids, masks = ([values[part] for values, part in zip(rows, kept, strict=True)] for rows in (ids, masks))
        fields = {IDS: ids, SCORED: masks, **row.label} if row.has_choices else {IDS: ids[0], SCORED: masks[0]}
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

    def _kept(self, row: _Row, masks: list[list[int]]) -> list[slice]:
        """All choices lose as many tokens, so that they are scored after the same prompt."""
        assert self.max_length is not None
        # One token stays before the first scored one, which is predicted from it.
        start = min(max(map(len, masks)) - self.max_length, min(mask.index(1) for mask in masks) - 1)
        for text, mask in zip(row.texts, masks, strict=True):
            # What follows a chat's last assistant turn changes no score.
            needed = len(mask) - (mask[::-1].index(1) if text.is_chat else 0) - start
            if needed > self.max_length:
                raise BatchError(
                    f"with all but one token of its prompt cut, the row still has {count(needed, 'token')}, but at "
                    f"most {self.max_length:,} fit, and scored tokens are never cut. Raise {option('max_length')}, or "
                    "shorten the row.",
                    text.field,
                )
        return [slice(start, start + self.max_length)] * len(masks)


def _each(work: Callable[[Any], _T], rows: Sequence[Any]) -> list[_T]:
    done: list[_T] = []
    try:
        for row in rows:
            done.append(work(row))
    except BatchError as error:
        error.position = len(done)
        raise
    return done
