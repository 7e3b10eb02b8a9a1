"""A row's cells as the plain text, messages and tools that a tokenizer takes."""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from batchloom.batching.media_items import KINDS
from batchloom.core.errors import BatchError

Message = dict[str, Any]
ASSISTANT = "assistant"
_SURROGATE = re.compile("[\ud800-\udfff]")
# Where a null may be meant: in a call's arguments, a tool's answer, and a parameter's schema.
_MAY_HOLD_NULL = ("arguments", "content", "default", "const")


def plain(value: Any) -> Any:
    """Arrays and tensors as lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value


def read_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise BatchError(f"expected text, but found {shown(value)}. Fix the row.", field)
    if not value.isascii() and (half := _SURROGATE.search(value)):
        raise BatchError(f"the text holds {half[0]!a}, which is half of a character. Fix the row.", field)
    return value


def shown(value: Any) -> str:
    return "nothing" if value is None else reprlib.repr(value)


def read_messages(value: Any, field: str, from_arrow: bool) -> list[Message]:
    """Copies, without the `None` that Arrow gives each message for the keys that only others have."""
    given = [value] if isinstance(value, Mapping) else plain(value)
    if not isinstance(given, list) or not given or not all(map(_is_message, given)):
        found = next((item for item in given if not _is_message(item)), given) if isinstance(given, list) else given
        raise BatchError(
            f"expected messages such as [{{'role': 'user', 'content': 'Hi'}}], but found {shown(found)}. Fix the row.",
            field,
        )
    from_arrow = from_arrow or any(item is None for one in given for key, item in one.items() if key != "content")
    messages = [_without_fillers(_without_media(message), from_arrow, field) for message in given]
    for message in messages:
        content = message.get("content")
        if content is None:
            message.pop("content", None)
            if not message.get("tool_calls"):
                raise BatchError(f"a message of the {message['role']} has no content. Fix the row.", field)
        elif message["role"] != "tool" and not isinstance(content, str):
            for part in content if isinstance(content, list) else [None]:
                if not (is_media(part) or (isinstance(part, dict) and isinstance(part.get("text"), str))):
                    raise BatchError(
                        "a message's content must be text, or parts that are text, pictures or sound, but found "
                        f"{shown(part or content)}. Fix the row.",
                        field,
                    )
        if message.get("tool_calls") == []:  # Templates ask whether the key is there.
            del message["tool_calls"]
    return messages


def is_media(part: Any) -> bool:
    return any(kind.holds(part) for kind in KINDS)


def _without_media(message: Message) -> Message:
    """A template needs to know only where a picture or a sound stands."""
    if not isinstance(content := plain(message.get("content")), list) or not any(map(is_media, content)):
        return message
    parts = [next(({"type": kind.name} for kind in KINDS if kind.holds(part)), part) for part in content]
    return {**message, "content": parts}


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("role"), str)


def read_tools(value: Any, from_arrow: bool) -> list[Any] | None:
    """Schemas or functions. Data sets often hold the schemas as JSON, since no two have the same keys."""
    try:
        tools = json.loads(value.strip() or "null") if isinstance(value, str) else plain(value)
        if isinstance(tools, list):
            tools = [json.loads(tool) if isinstance(tool, str) else tool for tool in tools]
    except (ValueError, RecursionError):
        tools = value
    if tools is not None and not isinstance(tools, list):
        raise BatchError(f"expected a list of tools, or its JSON, but found {shown(value)}. Fix the row.", "tools")
    return _without_fillers(tools, from_arrow, "tools") or None


def _without_fillers(value: Any, from_arrow: bool, field: str) -> Any:
    if isinstance(value, str):
        return read_text(value, field)
    if isinstance(value := plain(value), list):
        return [_without_fillers(item, from_arrow, field) for item in value]
    if not isinstance(value, Mapping):
        return value
    kept = {}
    for key, item in value.items():
        if key in _MAY_HOLD_NULL and not from_arrow and (item is None or isinstance(item, Mapping)):
            kept[key] = item
        elif item is not None:
            kept[key] = _without_fillers(item, from_arrow, field)
    return kept


def content_text(message: Message) -> str:
    content = message.get("content", "")
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else str(content)
