"""JSON values, one at a time from a file of any size."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from batchloom.cli.data import limits
from batchloom.cli.data.decoding import Text, line_ends
from batchloom.core.errors import BatchError

_SPACE = re.compile(r"[ \t\r\n]*")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
# A number or a word that is cut by the end of the buffer can look whole, or look wrong. None is this long.
_MARGIN = 32


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0][:40]!r} comes twice")
    return found


DECODER = json.JSONDecoder(object_pairs_hook=_object)


def is_too_deep(source: str) -> bool:
    """Whether this valid JSON is nested past the limit."""
    if source.count("[") + source.count("{") <= limits.NESTING:
        return False
    outside_strings = "".join(source.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    brackets = outside_strings.encode().translate(None, _NOT_BRACKETS)
    return max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > limits.NESTING


def kind_of(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "a text", bool: "true or false", type(None): "null"}
    return names.get(type(value), "a number")


class Scanner:
    """A cursor in a JSON file. It steps through lists and objects, and decodes only the values that are asked for."""

    def __init__(self, text: Text, offset: int = 0) -> None:
        self._text, self._chunks = text, text.chunks()
        self._buffer, self._at, self._dropped = "", 0, 0
        self._line, self._counted = 1, 0
        while self.offset < offset and self._fill():
            self._at = min(offset - self._dropped, len(self._buffer))

    @property
    def offset(self) -> int:
        """How many characters lie before the cursor."""
        return self._dropped + self._at

    @property
    def line(self) -> int:
        self._line += line_ends(self._buffer[self._counted : self._at])
        self._counted = self._at
        return self._line

    def peek(self) -> str:
        """The next character that is not a space, or an empty string at the end."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._at)
                if end < len(self._buffer) - _MARGIN or not self._grow():
                    break
            except json.JSONDecodeError as error:
                may_go_on = error.pos >= len(self._buffer) - _MARGIN or error.msg.startswith("Unterminated")
                if not (may_go_on and self._grow()):
                    self._at = error.pos
                    raise self.invalid(error.msg.removesuffix(" at")) from None
            except ValueError as error:
                raise self.invalid(str(error)) from None
            except RecursionError:
                raise limits.too_deep(self._text.where(self.line)) from None
        if end - self._at > limits.ROW_CHARACTERS:
            raise self._too_long()
        if is_too_deep(self._buffer[self._at : end]):
            raise limits.too_deep(self._text.where(self.line))
        self._at = end
        return value

    def members(self) -> Iterator[str | None]:
        """Step through the list or object at the cursor. After each key (`None` in a list), read its value."""
        closer = "]" if self._take("[{") == "[" else "}"
        if self.peek() == closer:
            self._take(closer)
            return
        while True:
            key = None
            if closer == "}":
                if self.peek() != '"':
                    raise self.invalid("expected a key in double quotes")
                key = self.value()
                self._take(":")
            self.peek()
            yield key
            if self._take("," + closer) == closer:
                return

    def invalid(self, cause: str) -> BatchError:
        near = self._buffer[self._at : self._at + 20]
        place = f"at {near!r}" if near else "at the end of the file"
        return BatchError(f"{self._text.where(self.line)}: not valid JSON ({cause}, {place}). Fix it, or set --format.")

    def _take(self, marks: str) -> str:
        mark = self.peek()
        if not mark or mark not in marks:
            raise self.invalid(f"expected {' or '.join(map(repr, marks))}")
        self._at += 1
        return mark

    def _too_long(self) -> BatchError:
        return limits.row_too_long(self._text.where(self.line), "Split it, or if it holds the rows pass --json-key")

    def _grow(self) -> bool:
        """Double what is held, so that a long value is decoded only a few times."""
        held = len(self._buffer) - self._at
        if held > limits.ROW_CHARACTERS + _MARGIN:
            raise self._too_long()
        return self._fill(min(held, limits.ROW_CHARACTERS - held))

    def _fill(self, at_least: int = 1) -> bool:
        more = []
        for chunk in self._chunks:
            more.append(chunk)
            if (at_least := at_least - len(chunk)) <= 0:
                break
        if more:
            self._line, self._dropped = self.line, self.offset
            self._buffer, self._at, self._counted = "".join([self._buffer[self._at :], *more]), 0, 0
        return bool(more)
