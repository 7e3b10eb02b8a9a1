"""Pictures and sounds in a row's text: each one's token becomes what the processor would write for it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from batchloom.batching.media import Media
from batchloom.core.errors import BatchError, count
from batchloom.text.examples import Example
from batchloom.text.messages import Message
from batchloom.text.tokens import Span


class Placeholders:
    """Those of one row."""

    def __init__(self, media: Media, row: Mapping[str, Any]) -> None:
        self._found = []
        for medium in media.media:
            column, items = medium.kind.items(row, medium.columns)
            try:
                self._found.append((medium, column, list(map(medium.text_for, items))))
            except BatchError as error:
                error.field = column
                raise

    def placed_in(self, example: Example) -> Example:
        """In a chat that does not say where its pictures stand, they open the user's first message."""
        if not isinstance(example.prompt, list):
            return example
        whole = [*example.prompt, *(message for _, answer in example.answers for message in answer)]
        parts = [part for message in whole for part in _parts(message)]
        missing = [
            {"type": medium.kind.name}
            for medium, _, texts in self._found
            if not any(medium.kind.holds(part) or medium.token in str(part.get("text")) for part in parts)
            for _ in texts
        ]
        if not missing:
            return example

        def opened(messages: list[Message]) -> list[Message]:
            first = next((message for message in messages if message["role"] == "user"), None)
            return [{**own, "content": [*missing, *_parts(own)]} if own is first else own for own in messages]

        if any(message["role"] == "user" for message in example.prompt):
            return replace(example, prompt=opened(example.prompt))
        return replace(example, answers=[(name, opened(answer)) for name, answer in example.answers])

    def expand(self, text: str, spans: list[Span] | None) -> tuple[str, list[Span] | None, list[Span]]:
        """The longer text, where `spans` lie in it, and where the items do."""
        changes: list[tuple[int, int, str]] = []
        for medium, column, texts in self._found:
            places = [match.span() for match in re.finditer(re.escape(medium.token), text)]
            if len(places) != len(texts):
                items, marks = count(len(texts), medium.kind.noun), count(len(places), "place")
                fix = f"Mark each with {{'type': {medium.kind.name!r}}} in a message, or {medium.token!r} in text."
                raise BatchError(f"the row has {items}, but its text has {marks} for one. {fix}", column)
            changes += [(*place, own) for place, own in zip(places, texts, strict=True)]

        def moved(span: Span) -> Span:
            start, stop = (
                at + sum(len(new) - (end - begin) for begin, end, new in changes if end <= at) for at in span
            )
            return start, stop

        for start, stop, new in sorted(changes, reverse=True):
            text = text[:start] + new + text[stop:]
        return text, spans and list(map(moved, spans)), [moved(change[:2]) for change in changes]


def _parts(message: Message) -> list[Any]:
    content = message.get("content", [])
    if isinstance(content, list):
        return [part for part in content if isinstance(part, dict)]
    return [{"type": "text", "text": content}]
