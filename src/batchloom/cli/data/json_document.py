"""A JSON file, in the shapes that programs give to a table. It is read a row at a time, however it is laid out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

from batchloom.cli.data import limits
from batchloom.cli.data.decoding import Text
from batchloom.cli.data.files import DataFile
from batchloom.cli.data.json_values import Scanner, kind_of
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.part import Part, Record, part_of_records
from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError


@dataclass
class _Member:
    """What is known of a value without holding it: where it starts, and of what it is a list or an object."""

    offset: int
    opener: str
    length: int = 0
    first_key: str | None = None
    first_item: type | None = None


def read(file: DataFile, dialect: Dialect) -> Part:
    text = Text(file, dialect.encoding)
    rows, has_lines = _find_rows(text, dialect)
    # Where the whole file is one line, the row's number says more.
    if has_lines and "\n" in text.start().strip():
        return part_of_records(file.name, lambda _: rows())
    return part_of_records(
        file.name, lambda _: ((row, size, values) for row, (_, size, values) in enumerate(rows(), 1)), unit="row"
    )


def _find_rows(text: Text, dialect: Dialect) -> tuple[Callable[[], Iterator[Record]], bool]:
    """A function that reads the rows, and whether each row has a line of its own."""
    scanner, offset, path = Scanner(text), 0, dialect.json_key
    while scanner.peek() == "{":
        members = _outline(scanner)
        if members is None:
            return partial(_items, text, offset, dialect.names), True
        if not offset and scanner.peek():
            if path:
                raise BatchError(f"{text.where(scanner.line)}: a second JSON value. --json-key needs a file with one.")
            return partial(_objects, text, 0), True
        if not path:
            return _rows_in_object(text, offset, members, dialect)
        key, path = (path, "") if path in members else path.partition(".")[::2]
        if key not in members:
            raise BatchError(f"{text.name} has no key {key!r}; it has {list(members)[:20]}. Correct --json-key.")
        scanner = Scanner(text, offset := members[key].offset)
    if path or scanner.peek() not in "[":
        found = "a list" if scanner.peek() == "[" else kind_of(scanner.value())
        fix = "Correct --json-key" if dialect.json_key else "Check the file, or set --format"
        raise BatchError(f"{text.where(scanner.line)}: expected {'an object' if path else 'rows'}, not {found}. {fix}.")
    return partial(_items, text, offset, dialect.names), True


def _outline(scanner: Scanner) -> dict[str, _Member] | None:
    """The members of the object at the cursor, or `None` if there are too many for any but rows under their ids."""
    members: dict[str, _Member] = {}
    for key in scanner.members():
        if str(key) in members:
            raise scanner.invalid(f"the key {str(key)[:40]!r} comes twice")
        if len(members) == limits.COLUMNS:
            return None
        members[str(key)] = _skip(scanner, depth=1)
    return members


def _skip(scanner: Scanner, depth: int) -> _Member:
    member = _Member(scanner.offset, scanner.peek())
    if member.opener not in ("[", "{"):
        scanner.value()
        return member
    for key in scanner.members():
        # A list within an object may be the rows, and so be far longer than any one row.
        opener = scanner.peek()
        if key is not None and opener in ("[", "{") and depth < limits.NESTING:
            _skip(scanner, depth + 1)
            kind: type = list if opener == "[" else dict
        else:
            kind = type(scanner.value())
        if not member.length:
            member.first_key, member.first_item = key, kind
        member.length += 1
    return member


def _rows_in_object(
    text: Text, offset: int, members: dict[str, _Member], dialect: Dialect
) -> tuple[Callable[[], Iterator[Record]], bool]:
    lists = {key: member for key, member in members.items() if member.opener == "["}
    of_objects = [key for key, member in lists.items() if member.first_item is dict]
    if "columns" in lists and "data" in lists and lists["data"].first_item in (list, None):  # pandas' "split".
        names = dialect.names or list(map(str, Scanner(text, lists["columns"].offset).value()))
        return partial(_items, text, lists["data"].offset, names), True
    if members and len(lists) == len(members) > len(of_objects) and len({m.length for m in lists.values()}) == 1:
        return partial(_columns, text, members), False
    if len(of_objects) > 1:
        raise BatchError(f"{text.name}: the rows could be under any of {of_objects[:20]}. Name one with --json-key.")
    if of_objects:
        note(f"{text.name}: taking the rows under {of_objects[0]!r}. If that is wrong, pass --json-key.")
        return partial(_items, text, lists[of_objects[0]].offset, None), True
    if members and all(member.opener == "{" for member in members.values()):
        if all(map(str.isdigit, members)):
            return partial(_items, text, offset, None), True
        if all((member.first_key or "").isdigit() for member in members.values()):  # pandas' default.
            return partial(_columns, text, members), False
        if len(members) > 1 and len({(member.first_key, member.length) for member in members.values()}) == 1:
            note(f"{text.name}: taking each of {list(members)[:3]} and the like as one row's id.")
            return partial(_items, text, offset, None), True
    if any(member.opener in "[{" for member in members.values()):
        raise BatchError(
            f"{text.name}: found neither a list of objects nor columns of one length among {list(members)[:20]}. "
            "Name the rows with --json-key, as in result.items, or pass --format jsonl if the file is one row."
        )
    return partial(_objects, text, offset, once=True), True


def _objects(text: Text, offset: int, once: bool = False) -> Iterator[Record]:
    """Objects one after another, as in JSON Lines."""
    scanner = Scanner(text, offset)
    while scanner.peek():
        line, start, value = scanner.line, scanner.offset, scanner.value()
        if not isinstance(value, dict):
            raise BatchError(f"{text.where(line)}: expected an object, but found {kind_of(value)}. Fix the row.")
        yield line, scanner.offset - start, value
        if once:
            return


def _items(text: Text, offset: int, names: Sequence[str] | None) -> Iterator[Record]:
    """A list of objects, of texts or of lists of cells; or an object of objects."""
    scanner, first = Scanner(text, offset), None
    if names is not None and len(set(names)) < len(names):
        raise BatchError(f"{text.name}: two of the columns {list(names)[:20]} have one name. Pass --column-names.")
    for row, _ in enumerate(scanner.members(), 1):
        line, start, value = scanner.line, scanner.offset, scanner.value()
        first = first or kind_of(value)
        if kind_of(value) != first or not isinstance(value, (dict, list, str)):
            expected = first if row > 1 else "an object"
            raise BatchError(
                f"{text.where(line)}: expected {expected} as row {row}, but found {kind_of(value)}. Fix it."
            )
        if isinstance(value, list):
            if names is None or len(names) != len(value):
                raise BatchError(
                    f"{text.where(line)}: row {row} is a list of {len(value)} values, but there are "
                    f"{len(names or ())} column names. Fix the row, or pass --column-names."
                )
            value = dict(zip(names, value, strict=True))
        yield line, scanner.offset - start, {"text": value} if isinstance(value, str) else value
    if not offset and scanner.peek():
        raise scanner.invalid("more follows the end of the rows")


def _columns(text: Text, members: dict[str, _Member]) -> Iterator[Record]:
    """A list or an object for each column, each read with a cursor of its own."""
    if len(members) > limits.JSON_COLUMNS:
        raise BatchError(f"{text.name}: more than {limits.JSON_COLUMNS} columns, which is the limit. Save JSON Lines.")

    def cells(scanner: Scanner) -> Iterator[tuple[str | None, int, Any]]:
        for key in scanner.members():
            start, value = scanner.offset, scanner.value()
            yield key, scanner.offset - start, value

    cursors = [cells(Scanner(text, member.offset)) for member in members.values()]
    for row, found in enumerate(zip_longest(*cursors, fillvalue=(False, 0, None)), 1):
        keys, sizes, values = zip(*found, strict=True)
        if len(set(keys)) > 1:
            raise BatchError(f"{text.name}, row {row}: the columns list different rows. Save the table as JSON Lines.")
        if sum(sizes) > limits.ROW_CHARACTERS:
            raise limits.row_too_long(f"{text.name}, row {row}")
        yield row, sum(sizes), dict(zip(members, values, strict=True))
