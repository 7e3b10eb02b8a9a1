"""Sequence classification: a table's texts and labels to rows, and a model's answers to a report."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import count as naturals
from typing import Any

import torch

from batchloom.batching.collator import Collator
from batchloom.cli.exits import ModelError
from batchloom.cli.table import Table
from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError, count
from batchloom.core.model import context_length
from batchloom.running.evaluate import evaluate

_LABELS = ("label", "labels", "target", "class", "sentiment", "category", "gold_label")
_TEXTS = ("text", "sentence", "text_a", "review", "content", "tweet", "comment", "document")
_PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("question", "sentence"),
)
_NO_LIMIT = 10**9


@dataclass(frozen=True)
class Columns:
    texts: list[str]
    label: str


def choose_columns(table: Table, texts: list[str], label: str | None) -> Columns:
    if len(texts) > 2:
        raise BatchError("--text names one column, or two for a pair of texts.")
    label = table.usual(_LABELS, "label", "--label") if label is None else table.named(label, "--label")
    texts = texts or next((list(pair) for pair in _PAIRS if all(map(table.has, pair))), [])
    if texts:
        texts = [table.named(name, "--text") for name in texts]
    else:
        texts = [table.usual(_TEXTS, "text", "--text", otherwise=[name for name in table.columns if name != label])]
    if label in texts:
        raise BatchError(f"the column {label!r} cannot be both the text and the label. Set --text and --label.")
    for name in texts:
        for row, text in enumerate(table.columns[name]):
            if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
                found = "nothing" if text is None else repr(text)[:40]
                raise BatchError(f"{table.where(row)}: expected text in {name!r}, but found {found}. Fix the row.")
        if blank := [row for row, text in enumerate(table.columns[name]) if not text.strip()]:
            note(f"warning: {name!r} is empty in {count(len(blank), 'row')}; the first is {table.where(blank[0])}.")
    note(f"text from {' and '.join(map(repr, texts))}, labels from {label!r}")
    return Columns(texts, label)


def classify(
    model: Any, tokenizer: Any, table: Table, columns: Columns, max_length: int | None, **options: Any
) -> dict[str, Any]:
    """Evaluate the model on the table. `options` are those of `evaluate`."""
    import torchmetrics

    classes = model.config.num_labels
    if classes < 2 or model.config.problem_type not in (None, "single_label_classification"):
        raise ModelError("the model does not choose one class for each text. Evaluate it from Python instead.")
    labels = _class_ids(table, columns.label, model.config.id2label)
    encoded, truncated = _tokenise(tokenizer, table, columns.texts, max_length, context_length(model))
    if model.config.pad_token_id is None:
        # A decoder takes the last token that is not its pad id, so that must be an id in which no row ends.
        endings = {ids[-1] for ids in encoded["input_ids"]}
        model.config.pad_token_id = next(id_ for id_ in naturals() if id_ not in endings)
    encoded["labels"] = labels
    rows = [dict(zip(encoded, values, strict=True)) for values in zip(*encoded.values(), strict=True)]
    metrics = {
        "confusion": torchmetrics.ConfusionMatrix("multiclass", num_classes=classes),
        "f1": torchmetrics.F1Score("binary")
        if classes == 2
        else torchmetrics.F1Score("multiclass", num_classes=classes, average="macro"),
    }
    try:
        results = evaluate(model, rows, Collator(tokenizer), metrics=metrics, **options)
    except BatchError as error:
        raise error if error.row is None else BatchError(f"{table.where(error.row)}: {error.problem}") from None
    correct = int(torch.tensor(results.metrics["confusion"]).trace())
    return {
        "rows": len(results),
        "metrics": {"accuracy": correct / len(results), "f1": results.metrics["f1"], "loss": results.metrics["loss"]},
        "correct": correct,
        "f1_average": "binary" if classes == 2 else "macro",
        "rows_per_second": (len(results) - results.stats.get("resumed_rows", 0)) / results.stats["seconds"],
        "padding": results.stats["padding"],
        "truncated_rows": truncated,
        "columns": {"text": columns.texts, "label": columns.label},
    }


def _class_ids(table: Table, column: str, names: dict[int, str]) -> list[int]:
    """Labels are class ids, or the model's own names for its classes in any letter case."""
    values = [str(int(value) if isinstance(value, bool) else value).strip() for value in table.columns[column]]
    by_name = {str(name).strip().casefold(): id_ for id_, name in names.items()}
    by_id = {value: id_ for value in set(values) if (id_ := _whole_number(value)) in names}
    # Where classes are named "1" to "5", the name wins: that is what the model was trained on.
    named = {value: by_name[value.casefold()] for value in set(values) if value.casefold() in by_name}
    numbered = {_whole_number(name): id_ for name, id_ in by_name.items() if _whole_number(name) is not None}
    if numbered and all(_whole_number(value) in numbered for value in set(values)):
        by_id = {value: numbered[_whole_number(value)] for value in set(values)}
    known = named | by_id
    for row, value in enumerate(values):
        if value not in known or table.columns[column][row] is None:
            found = "no label" if table.columns[column][row] in (None, "") else f"the label {value[:40]!r}"
            raise BatchError(
                f"{table.where(row)}: {found} in {column!r}, but the model's classes are "
                f"{dict(list(names.items())[:12])}. Use their ids or names."
            )
    return [known[value] for value in values]


def _whole_number(text: str) -> int | None:
    """`1`, `1.0`, `1,0` and `1.0e+00`, but not `1,000`."""
    match = re.fullmatch(r"\+?(\d{1,9})(?:\.0{1,2}|,0{1,2}|(?:\.0+)?[eE][+-]?0+)?", text)
    return int(match[1]) if match else None


def _tokenise(
    tokenizer: Any, table: Table, names: list[str], max_length: int | None, context: int | None
) -> tuple[dict[str, list[Any]], int]:
    """The encoded texts, and how many were cut. The tokenizer cuts, since it knows which special tokens must stay."""
    texts = [table.columns[name] for name in names]
    limit = min(max_length or _NO_LIMIT, context or _NO_LIMIT, tokenizer.model_max_length or _NO_LIMIT)
    if limit <= tokenizer.num_special_tokens_to_add(pair=len(texts) == 2):
        raise BatchError(f"--max-length {limit} leaves no room for text beside the special tokens. Raise it.")
    encoded = dict(tokenizer(*texts, verbose=False))
    too_long = [row for row, ids in enumerate(encoded["input_ids"]) if len(ids) > limit]
    if too_long:
        cut = tokenizer(*([column[row] for row in too_long] for column in texts), truncation=True, max_length=limit)
        for name, values in cut.items():
            for row, value in zip(too_long, values, strict=True):
                encoded[name][row] = value
        note(
            f"warning: truncated {count(len(too_long), 'row')} to {limit} tokens; "
            f"the first is {table.where(too_long[0])}."
        )
    if [] in encoded["input_ids"]:
        raise BatchError(f"{table.where(encoded['input_ids'].index([]))}: the text gives no tokens. Remove the row.")
    return encoded, len(too_long)
