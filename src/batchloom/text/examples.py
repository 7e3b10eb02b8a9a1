"""What a row asks to have scored, whatever its columns. No tokenizer is needed for that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from batchloom.batching.reading import require_mapping
from batchloom.core.errors import BatchError, option
from batchloom.text.labels import by_name, choice_index
from batchloom.text.messages import ASSISTANT, Message, plain, read_messages, read_text, read_tools, shown

LABEL = "label"
PAIR = ("chosen", "rejected")
# All that is read of a row.
COLUMNS = ("text", "messages", "tools", "prompt", "completion", "choices", *PAIR, LABEL)


@dataclass(frozen=True)
class Example:
    """A prompt and its answers, which are all text or all messages.

    Attributes:
        prompt: `None` for plain text, which is then the one answer.
        answers: Each one's field, and its text or messages. A prompt to generate from has none.
    """

    prompt: str | list[Message] | None
    answers: list[tuple[str, Any]]
    tools: list[Any] | None = None
    has_choices: bool = False
    label: int | None = None


def read_example(row: Any, from_arrow: bool = False) -> Example:
    """With `from_arrow`, any `None` in a message or a tool stands for a key that it does not have."""
    require_mapping(row)
    has = {name for name in COLUMNS if row.get(name) is not None}
    if "choices" in has:
        choices, names = named_choices(row["choices"])
        if not isinstance(choices, list) or not choices:
            raise BatchError(f"expected a list of choices, but found {shown(choices)}. Fix the row.", "choices")
        label = choice_index(by_name(row[LABEL], names), choices) if LABEL in has else None
        example = _answered(row, [("choices", choice) for choice in choices], from_arrow)
        return replace(example, has_choices=True, label=label)
    if has.intersection(PAIR):
        return replace(_answered(row, [(name, row.get(name)) for name in PAIR], from_arrow), has_choices=True, label=0)
    if "completion" in has:
        return _answered(row, [("completion", row["completion"])], from_arrow)
    if "messages" in has:
        return _chat(row, [], [("messages", read_messages(row["messages"], "messages", from_arrow))], from_arrow)
    if "text" in has:
        return Example(None, [("text", read_text(row["text"], "text"))])
    filled = [name for name, value in row.items() if value is not None]
    raise BatchError(
        "expected text, messages, or a prompt with a completion, with choices, or with chosen and rejected, but "
        f"the row has only {filled}. Rename or fill its columns."
    )


def is_unanswered(row: Any) -> bool:
    """Whether the row is only a prompt, or a chat in which only the system and the user have spoken."""
    has = {name for name in COLUMNS if row.get(name) is not None} if isinstance(row, Mapping) else set()
    if not has.isdisjoint(("completion", "choices", *PAIR)) or "messages" not in has:
        return has - {"tools", LABEL} == {"prompt"}
    messages = plain(row["messages"])
    roles = (
        [own.get("role") if isinstance(own, Mapping) else None for own in messages]
        if isinstance(messages, list)
        else []
    )
    return "user" in roles and all(role in ("system", "developer", "user") for role in roles)


def read_prompt(row: Any, from_arrow: bool, may_be_answered: bool) -> Example:
    """What the model is to go on from: the row's `prompt`, or its chat without the assistant's last turn."""
    require_mapping(row)
    name = next((name for name in ("messages", "prompt", "text") if row.get(name) is not None), "prompt")
    name = "prompt" if row.get("prompt") is not None and row.get("completion") is not None else name
    if name != "messages" and (isinstance(row.get(name), str) or row.get(name) is None):
        prompt: Any = read_text(row.get(name), name)
    else:
        prompt = read_messages(row[name], name, from_arrow)
    ends_in_answer = name == "messages" and prompt[-1]["role"] == ASSISTANT
    if not may_be_answered and (
        ends_in_answer or any(row.get(own) is not None for own in ("completion", "choices", *PAIR))
    ):
        raise BatchError(
            "the row has an answer, but the first row has none, so the rows were taken for prompts to generate from. "
            f"Give the first row its answer, or pass {option('add_generation_prompt', True)} to leave out all answers."
        )
    if not (prompt := prompt[:-1] if ends_in_answer else prompt):
        raise BatchError("there is nothing to generate from. Give the row a prompt.", name)
    return Example(prompt, [], read_tools(row.get("tools"), from_arrow))


def named_choices(cell: Any) -> tuple[Any, Sequence[Any]]:
    """The choices, and their names if they come as ARC's do: `{"text": [...], "label": [...]}`."""
    if not isinstance(cell, Mapping) or not isinstance(choices := plain(cell.get("text")), list):
        return plain(cell), ()
    names = plain(cell.get(LABEL))
    return choices, names if isinstance(names, list) and len(names) == len(choices) else ()


def as_messages(value: Any, role: str, field: str, from_arrow: bool) -> list[Message]:
    """Text is one message of that role."""
    return read_messages({"role": role, "content": value} if isinstance(value, str) else value, field, from_arrow)


def _answered(row: Mapping[str, Any], answers: list[tuple[str, Any]], from_arrow: bool) -> Example:
    given = row.get("prompt")
    for name, answer in answers:
        if not isinstance(answer := plain(answer), (str, list, Mapping)) or not answer:
            raise BatchError(f"expected text or messages to score, but found {shown(answer)}. Fix the row.", name)
    if isinstance(given, str) and all(isinstance(answer, str) for _, answer in answers):
        return Example(read_text(given, "prompt"), [(name, read_text(answer, name)) for name, answer in answers])
    chats = [as_messages(answer, ASSISTANT, name, from_arrow) for name, answer in answers]
    prompt = (
        []
        if given is None or (isinstance(given, str) and not given)
        else as_messages(given, "user", "prompt", from_arrow)
    )
    if all(chat[0]["role"] in ("system", "user") and all(message in chat for message in prompt) for chat in chats):
        # Each answer is a whole chat, so the prompt is what they have in common.
        most = min(map(len, chats)) - 1
        shared = next((at for at in range(most) if any(chat[at] != chats[0][at] for chat in chats)), most)
        prompt, chats = chats[0][:shared], [chat[shared:] for chat in chats]
    elif given is None:
        fix = "Rename the column that has the question. For no prompt, give ''."
        raise BatchError(f"expected text or messages, but found nothing. {fix}", "prompt")
    return _chat(row, prompt, [(name, chat) for (name, _), chat in zip(answers, chats, strict=True)], from_arrow)


def _chat(row: Mapping[str, Any], prompt: list[Message], answers: list[tuple[str, Any]], from_arrow: bool) -> Example:
    for name, answer in answers:
        if ASSISTANT not in (roles := [message["role"] for message in answer]):
            problem = f"no message has the role {ASSISTANT!r}, so there is nothing to score."
            raise BatchError(f"{problem} The roles are {shown(roles)}. Fix the row.", name)
    return Example(prompt, answers, read_tools(row.get("tools"), from_arrow))
