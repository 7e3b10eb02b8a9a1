"""Which of a table's columns hold the texts, the labels and the ids, and whether they hold what they seem to."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from batchloom.cli.data.names import how_to_fix, plain
from batchloom.cli.data.table import Block, Table
from batchloom.cli.exits import RowError
from batchloom.cli.terminal import warning
from batchloom.core.errors import BatchError

USUAL_LABELS = ("label", "labels", "target", "class", "sentiment", "category", "gold_label")
SCORES = ("score", "similarity", "similarity_score", "rating")
RELEVANCES = (*USUAL_LABELS, "relevance", "relevant", "is_relevant", "rel", *SCORES)
_QUERIES = ("query_id", "qid", "question_id", "query", "question")
TEXTS = ("text", "sentence", "text_a", "review", "content", "tweet", "comment", "document")
WORDS = ("tokens", "words")
TAGS = ("tags", "ner_tags", "labels", "label", "ner")
_WORD, _TAG = ("word", "token"), ("tag", "ner_tag")
_PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("question", "sentence"),
    *((asked, found) for asked in ("query", "question") for found in ("passage", "text", "document")),
    *(("query", found) for found in ("doc", "candidate")),
)
_ID = re.compile(r"(?i:(.*[\s_.-])?(id|idx|uid|uuid|guid)|index|key)|.*[a-z]I[Dd]")
_QUOTED = re.compile(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?""")
_SURROGATE = re.compile("[\ud800-\udfff]")
_TEXT_NAMES = {*TEXTS, "query", "question", "context", "passage", "title", "premise", "hypothesis", "instruction"}
_TEXT_NAMES |= {"input", "prompt"}
# Three words, or a run of Chinese or Japanese.
_PROSE = re.compile(r"[^\W\d]\S*\s+\S*[^\W\d]\S*\s+\S*[^\W\d]|[\u3040-\u9fff]{6}")


def choose_label(
    table: Table,
    given: str | None,
    required: bool = False,
    usual: Sequence[str] = USUAL_LABELS,
    texts: Sequence[str] = (),
) -> str | None:
    """The column that the user named, or else the one with a usual name that is not among the `texts` they named."""
    if given is not None:
        return table.named(given, "--label")
    found = [name for name in usual if table.has(name) and plain(name) not in map(plain, texts)]
    if required and not found:
        raise BatchError(
            f"{table.name}: no column has a usual name for the label. The columns are {table.listing()}. "
            "Name it with --label, or use predict for data without labels."
        )
    return table.usual(found, "label", "--label") if required or len(found) == 1 else None


def choose_texts(
    table: Table, given: Sequence[str], label: str | None, usual: Sequence[str] = TEXTS, pairs: bool = True
) -> list[str]:
    """One column, or a pair: as the user named them, by their usual names, or else the only one that is left."""
    if len(given) > 1 + pairs:
        raise BatchError(f"--text names one column{', or two for a pair of texts' if pairs else ' for this task'}.")
    free = [pair for pair in _PAIRS if pairs and plain(label or "") not in map(plain, pair)]
    names = given or next((pair for pair in free if all(map(table.has, pair))), ())
    if names:
        texts = [table.named(name, "--text") for name in names]
    else:
        taken = {label, *id_columns(table)}
        others = [name for name in table.columns if name not in taken]
        texts = [table.usual(usual, "text", "--text", otherwise=others)]
    if label in texts:
        raise BatchError(f"the column {label!r} cannot be both the text and the label. Set --text and --label.")
    return texts


def usual_words(table: Table) -> Sequence[str]:
    """The usual names for a column of words, if the table has one. A file with a word a row may say "word"."""
    return next((names for names in (WORDS, _WORD * bool(table.group_keys)) if any(map(table.has, names))), ())


def usual_tags(table: Table) -> Sequence[str]:
    return (*TAGS, *_TAG) if table.group_keys else TAGS


def holds_words(table: Table, column: str) -> bool:
    return bool(table.group_keys) or column.rpartition(".")[2].casefold() in WORDS


def query_column(table: Table) -> str | None:
    """The column that says which query a row belongs to, if one has a usual name. An id comes before a text."""
    return _first(table, _QUERIES)


def id_columns(table: Table) -> list[str]:
    return [name for name in table.columns if _ID.fullmatch(name) or name in table.group_keys]


def text_problem(value: Any) -> str | None:
    """What a cell holds in place of a text that a tokenizer can take."""
    if isinstance(value, str) and not _SURROGATE.search(value):
        return None
    return "nothing" if value is None else repr(value)[:40]


def texts_of(block: Block, name: str) -> list[str]:
    texts = block.column(name)
    for position, text in enumerate(texts):
        if found := text_problem(text):
            fix = how_to_fix(name, text, "--text")
            raise RowError(block.where(position), f"expected text in {name!r}, but found {found}. {fix}", name)
    return texts


def as_list(cell: Any) -> list[Any] | None:
    """A cell's list, also where a CSV file holds it as JSON or as Python prints it."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]"):
        # NumPy prints no commas, and Python would join such neighbouring strings into one.
        source = _QUOTED.sub(lambda match: match[0] + "," * bool(match[1]), cell.strip())
        for parse, text in ((json.loads, cell), (ast.literal_eval, source)):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return found if isinstance(found := parse(text), list) else None
        return cell.strip()[1:-1].split() if re.fullmatch(r"[\d\s]+", cell.strip()[1:-1]) else None
    return cell if isinstance(cell, list) else None


def as_chat(cell: Any) -> Any:
    """A cell's messages if it has any, also where a CSV file holds them as text. Otherwise the cell."""
    items = as_list(cell) if isinstance(cell, str) else None
    return items if items and all(isinstance(item, dict) and "role" in item for item in items) else cell


def holds_chats(table: Table, column: str) -> bool:
    cells = table.sample(column)
    return any(isinstance(cell, list) and cell and isinstance(cell[0], dict) for cell in cells) or (
        plain(column) == "messages" and any(as_chat(cell) is not cell for cell in cells)
    )


def refuse_word_rows(table: Table, texts: Sequence[str] | None, label: str | None, for_tagger: bool) -> None:
    """A table with a row for each word would be tagged without context, and its entities cut into single words."""
    words = texts[0] if texts else _first(table, (*WORDS, *_WORD, *TEXTS), table.columns)
    tags = label or _first(table, (*TAGS, *_TAG))
    if words is None or table.group_keys or len(table) < 2 or not (for_tagger or tags):
        return
    words = table.named(words, "--text")
    if not _are_single(table.sample(words)):
        return
    if tags is None:
        warning(f"each row of {words!r} is one word, so it is tagged alone. Join them with --group-by COLUMN.")
        return
    cells = table.sample(tags := table.named(tags, "--label"))
    if _are_single(cells) and (for_tagger or plain(words) in WORDS or any(str(cell)[:2] == "B-" for cell in cells)):
        raise BatchError(
            f"{table.name} has one word a row, in {words!r} with its tag in {tags!r}, but a row must be a whole "
            "sentence. Name the column of sentence ids with --group-by. Without one, save those two columns as a "
            ".conll file with no header and a blank line after each sentence. If these are sentences of one word, "
            'write them as lists: ["Paris"].'
        )


def _first(table: Table, usual: Iterable[str], otherwise: Sequence[str] = ()) -> str | None:
    found = (column for name in usual for column in table.columns if plain(column) == plain(name))
    return next(found, otherwise[0] if len(otherwise) == 1 else None)


def _are_single(cells: Sequence[Any]) -> bool:
    """Nearly all, since a token such as `2 1/2` may hold a space."""
    filled = [cell for cell in cells if cell is not None and str(cell).strip()]
    single = sum(
        not isinstance(cell, dict) and as_list(cell) is None and len(str(cell).split()) == 1 for cell in filled
    )
    return single > 1 and single >= 0.95 * len(filled)


def unused_texts(table: Table, used: Iterable[str | None]) -> list[str]:
    """The other columns whose first rows read as text."""
    known = {*(plain(name) for name in used if name), *map(plain, (*USUAL_LABELS, *id_columns(table)))}
    return [name for name in table.columns if plain(name) not in known and _is_text(name, table.sample(name))]


def _is_text(name: str, cells: Sequence[Any]) -> bool:
    texts = [cell[:200] for cell in cells if isinstance(cell, str) and cell.strip()]
    if plain(name) in _TEXT_NAMES:
        return bool(texts)
    return 2 * sum(as_list(text) is None and bool(_PROSE.search(text)) for text in texts) > len(texts)
