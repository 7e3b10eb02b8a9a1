"""JSON Lines, read by `json`, and JSON in the shapes that programs give to a table, streamed by `json_stream`."""

from __future__ import annotations

import json
import pickle
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import json_stream
from json_stream.select_tokenizer import default_tokenizer
from json_stream.tokenizer import TokenType

from batchloom.cli.data.files import ROW_CHARACTERS, DataFile, row_too_long
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.part import MAX_COLUMNS, Part, Record, Skipped, filled_lines, part_of_records, too_deep
from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError
from batchloom.core.tree import MAX_DEPTH

JSON_COLUMNS = 100  # In a file with a list for each column, each of which takes a temporary file.
PIECE_CHARACTERS = 2048  # Of a long line at a time. A row's size is known to within one piece.
Rows = Callable[[], Iterator[Record]]
_OBJECT, _LIST, _TEXT = "an object", "a list", "a text"
_SCALARS = {str: _TEXT, int: "a number", float: "a number", bool: "true or false", type(None): "null"}


def read(file: DataFile, dialect: Dialect) -> Part:
    is_spread = re.match(r"\s*(\[\s*\{|\{[ \t]*[\r\n])", file.first_text)  # A list, or objects of several lines.
    if dialect.format == "jsonl" and not (dialect.json_key or is_spread):
        return part_of_records(file, partial(_lines, file))
    rows, has_lines = _find_rows(file, dialect)
    if has_lines and "\n" in file.first_text.strip():
        return part_of_records(file, lambda _: rows())
    # Where the whole file is one line, the row's number says more.
    return part_of_records(file, lambda _: ((row, *record[1:]) for row, record in enumerate(rows(), 1)), "row")


def _lines(file: DataFile, skipped: Skipped) -> Iterator[Record]:
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    for number, line in filled_lines(file.lines(), skipped):
        try:
            row = decoder.decode(line)
            if line.count("[") + line.count("{") > MAX_DEPTH:
                _whole(row)
        except ValueError as error:
            cause = f"{error.msg}, at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise BatchError(
                f"{file.where(number)}: not valid JSON ({cause}). Put one object on each line, or set --format."
            ) from None
        except RecursionError:
            raise too_deep(file.where(number)) from None
        if not isinstance(row, dict):
            raise BatchError(f"{file.where(number)}: expected an object, but found {_kind(row)}. Fix the line.")
        yield number, len(line), row


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0][:40]!r} comes twice")
    return found


def _whole(value: Any, depth: int = 1) -> Any:
    """A streamed value as dicts and lists, within the limit on nesting."""
    if type(value) in _SCALARS:
        return value
    if depth > MAX_DEPTH:
        raise RecursionError
    if hasattr(value, "items"):
        return _object([(key, _whole(item, depth + 1)) for key, item in value.items()])
    return [item if type(item) in _SCALARS else _whole(item, depth + 1) for item in value]


def _kind(value: Any) -> str:
    return _SCALARS.get(type(value)) or (_OBJECT if hasattr(value, "items") else _LIST)


def _tokens(stream: Any) -> Iterator[tuple[int, Any]]:
    """`json_stream` has no option to insist on commas, and would read `["a" "b"]` as two texts."""
    depth, after_value = 0, False
    for kind, token in default_tokenizer(stream):
        mark = token if kind == TokenType.OPERATOR else None
        if mark in ("]", "}"):
            depth -= 1
        elif mark in (",", ":"):
            if not after_value:
                raise ValueError(f"a value is missing before {mark!r}")
        elif after_value and depth:
            raise ValueError("a comma or colon is missing")
        elif mark:
            depth += 1
        after_value = mark in (None, "]", "}")
        yield kind, token


class _Pass:
    """One pass over a document. `json_stream` is fed a line at a time, so `line` is that of its latest token."""

    def __init__(self, file: DataFile) -> None:
        self.line, self.size, self._file, self._is_at_end = 1, 0, file, False
        self._fault: BaseException | None = None
        self._input = self._pieces()
        self.values = json_stream.load_many(self._input, tokenizer=_tokens)

    def __enter__(self) -> _Pass:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._input.close()
        if self._fault is not None:
            raise self._fault from None
        if isinstance(error, RecursionError):
            raise too_deep(self._file.where(self.line)) from None
        if isinstance(error, ValueError) and not isinstance(error, BatchError):
            problem = "not valid JSON" + " by the end of the file" * self._is_at_end
            raise BatchError(f"{self._file.where(self.line)}: {problem} ({error}). Fix it, or set --format.") from None

    def _pieces(self) -> Generator[str]:
        try:
            ended = False
            for piece in self._file.pieces(PIECE_CHARACTERS):
                self.line, self.size, ended = self.line + ended, self.size + len(piece), piece[-1] in "\r\n"
                if self.size > ROW_CHARACTERS + 1:
                    fix = "Split it, or if it holds the rows pass --json-key"
                    raise row_too_long(self._file.where(self.line), fix)
                yield piece
            self.line, self._is_at_end = self.line + ended, True
        except (BatchError, KeyboardInterrupt) as error:
            self._fault = error  # The tokenizer turns whatever its input raises into an error of its own.
            raise

    def members(self, value: Any) -> Iterator[tuple[str | None, Any]]:
        """Each key (`None` in a list) and its streamed value. `size` counts the characters of one at a time."""
        for member in value.items() if hasattr(value, "items") else zip_longest((), value):
            yield member
            self.size = 0

    def at(self, path: Sequence[str]) -> Any:
        """The value under these keys, in the first value of the file."""
        value: Any = next(self.values, [])
        for wanted in path:
            for key, item in self.members(value):
                if key == wanted:
                    value = item
                    break
                self.skip(item)
        self.size = 0
        return value

    def skip(self, value: Any) -> _Outline:
        length, first_key, first_kind, kind = 0, None, None, _kind(value)
        for key, item in self.members(value) if kind in (_OBJECT, _LIST) else ():
            if not length:
                first_key, first_kind = key, _kind(item)
            if key is not None and type(item) not in _SCALARS:  # It may hold rows, and be far longer than any one.
                self.skip(item)
            length += 1
        return _Outline(kind, length, first_key, first_kind)


class _Outline(NamedTuple):
    """What is known of a value without holding it."""

    kind: str
    length: int
    first_key: str | None
    first_kind: str | None


def _find_rows(file: DataFile, dialect: Dialect) -> tuple[Rows, bool]:
    """A function that reads the rows, and whether each row has a line of its own."""
    path, rest = list[str](), dialect.json_key
    while True:
        with _Pass(file) as document:
            kind = _kind(value := document.at(path))
            if kind == _LIST and not rest:
                return partial(_items, file, path, dialect.names), True
            if kind != _OBJECT:
                fix = "Correct --json-key" if dialect.json_key else "Check the file, or set --format"
                wanted = _OBJECT if rest else "rows"
                raise BatchError(f"{file.where(document.line)}: expected {wanted}, not {kind}. {fix}.")
            pairs = islice(document.members(value), MAX_COLUMNS + 1)
            members = _object([(str(key), document.skip(item)) for key, item in pairs])
            if len(members) > MAX_COLUMNS:  # So many keys can only be row ids, not columns.
                return partial(_items, file, path, dialect.names), True
            for _ in () if path else document.values:
                if rest:
                    raise BatchError(f"{file.where(document.line)}: a second JSON value. --json-key needs one.")
                return partial(_objects, file, None), True
        if not rest:
            return _rows_in_object(file, path, members, dialect)
        key, rest = (rest, "") if rest in members else rest.partition(".")[::2]
        if key not in members:
            raise BatchError(f"{file.name} has no key {key!r}; it has {list(members)[:20]}. Correct --json-key.")
        path.append(key)


def _rows_in_object(
    file: DataFile, path: list[str], members: Mapping[str, _Outline], dialect: Dialect
) -> tuple[Rows, bool]:
    lists = {key: member for key, member in members.items() if member.kind == _LIST}
    of_objects = [key for key, member in lists.items() if member.first_kind == _OBJECT]
    if "columns" in lists and "data" in lists and lists["data"].first_kind in (_LIST, None):  # pandas' "split".
        with _Pass(file) as document:
            names = dialect.names or list(map(str, _whole(document.at([*path, "columns"]))))
        return partial(_items, file, [*path, "data"], names), True
    if members and len(lists) == len(members) > len(of_objects) and len({m.length for m in lists.values()}) == 1:
        return _columns(file, path, list(members)), False
    if len(of_objects) > 1:
        raise BatchError(f"{file.name}: the rows could be under any of {of_objects[:20]}. Name one with --json-key.")
    if of_objects:
        note(f"{file.name}: taking the rows under {of_objects[0]!r}. If that is wrong, pass --json-key.")
        return partial(_items, file, [*path, of_objects[0]], None), True
    if members and all(member.kind == _OBJECT for member in members.values()):
        if all(map(str.isdigit, members)):
            return partial(_items, file, path, None), True
        if all((member.first_key or "").isdigit() for member in members.values()):  # pandas' default.
            return _columns(file, path, list(members)), False
        if len(members) > 1 and len({(member.first_key, member.length) for member in members.values()}) == 1:
            note(f"{file.name}: taking each of {list(members)[:3]} and the like as one row's id.")
            return partial(_items, file, path, None), True
    if any(member.kind in (_OBJECT, _LIST) for member in members.values()):
        raise BatchError(
            f"{file.name}: found neither a list of objects nor columns of one length among {list(members)[:20]}. "
            "Name the rows with --json-key, as in result.items, or pass --format jsonl if the file is one row."
        )
    return partial(_objects, file, path), True


def _objects(file: DataFile, path: Sequence[str] | None) -> Iterator[Record]:
    """The one object at `path` or, without it, objects one after another."""
    with _Pass(file) as document:
        for _, value in document.members(document.values if path is None else [document.at(path)]):
            line, row = document.line, _whole(value)
            if not isinstance(row, dict):
                raise BatchError(f"{file.where(line)}: expected an object, but found {_kind(row)}. Fix the row.")
            yield line, document.size, row


def _items(file: DataFile, path: Sequence[str], names: Sequence[str] | None) -> Iterator[Record]:
    """A list of objects, of texts or of lists of cells; or an object of objects."""
    if names is not None and len(set(names)) < len(names):
        raise BatchError(f"{file.name}: two of the columns {list(names)[:20]} have one name. Pass --column-names.")
    with _Pass(file) as document:
        first = None
        for row, (_, item) in enumerate(document.members(document.at(path)), 1):
            line, kind, value = document.line, _kind(item), _whole(item)
            if kind != (first := first or kind) or kind not in (_OBJECT, _LIST, _TEXT):
                expected = first if row > 1 else _OBJECT
                raise BatchError(f"{file.where(line)}: expected {expected} as row {row}, but found {kind}. Fix it.")
            if kind == _LIST:
                if names is None or len(names) != len(value):
                    raise BatchError(
                        f"{file.where(line)}: row {row} is a list of {len(value)} values, but there are "
                        f"{len(names or ())} column names. Fix the row, or pass --column-names."
                    )
                value = dict(zip(names, value, strict=True))
            yield line, document.size, {"text": value} if kind == _TEXT else value
        for _ in () if path else document.values:
            raise ValueError("more follows the end of the rows")


def _columns(file: DataFile, path: Sequence[str], names: Sequence[str]) -> Rows:
    """A list or an object for each column. Each is copied to a temporary file, so that all can be read in step."""
    if len(names) > JSON_COLUMNS:
        raise BatchError(f"{file.name}: more than {JSON_COLUMNS} columns, which is the limit. Save JSON Lines.")

    def pickled(column: Any) -> Iterator[bytes]:
        return (pickle.dumps((key, _whole(cell), document.size)) for key, cell in document.members(column))

    def cells(copy: DataFile) -> Iterator[tuple[str | None, Any, int]]:
        with copy.open() as stream:
            while stream.peek(1):
                yield pickle.load(stream)

    def rows() -> Iterator[Record]:
        for row, found in enumerate(zip_longest(*map(cells, copies), fillvalue=(False, None, 0)), 1):
            keys, values, sizes = zip(*found, strict=True)
            if len(set(keys)) > 1:
                raise BatchError(f"{file.name}, row {row}: the columns list different rows. Save it as JSON Lines.")
            if sum(sizes) > ROW_CHARACTERS:
                raise row_too_long(f"{file.name}, row {row}")
            yield row, sum(sizes), dict(zip(names, values, strict=True))

    with _Pass(file) as document:
        copies = [DataFile.temporary(file.name, pickled(column)) for _, column in document.members(document.at(path))]
    return rows
