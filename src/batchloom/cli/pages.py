"""What `--report` shows, for `evaluate` and for `check`."""

from __future__ import annotations

import heapq
import math
import reprlib
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from batchloom.checking.findings import FindingGroup
from batchloom.checking.report import Report, headline
from batchloom.cli.columns import TEXTS
from batchloom.cli.data.table import Table
from batchloom.cli.options import CheckOptions
from batchloom.cli.report import charts, tables
from batchloom.cli.report.page import write_report
from batchloom.cli.rows import Spool
from batchloom.cli.tasks.base import Task
from batchloom.cli.terminal import slice_table, span, warnings_so_far
from batchloom.results.results import Results

_WORST_ROWS = 12
_MOST_GROUPS, _EXAMPLES, _MOST_FIELDS = 30, 5, 100


def write_evaluation_page(
    path: Path, summary: Mapping[str, Any], task: Task, spool: Spool, results: Results, texts: list[str]
) -> None:
    """One pass over the results. `texts` are the fields under which the spool's rows hold the text columns."""
    lengths = np.array(spool.lengths)
    losses, weights = np.full(len(spool), np.nan), np.ones(len(spool))
    worst: list[tuple[float, int, Mapping[str, object]]] = []
    for index, (row, result) in enumerate(zip(spool, results, strict=True) if task.scores else ()):
        losses[index], weights[index] = result.get("loss", np.nan), result.get("loss_weight", 1)
        if weights[index] or "prediction" in result:
            badness, details = task.judge(row, {"row_id": index, **result})
            entry = (math.inf if math.isnan(badness) else badness, -index, details)
            (heapq.heappush if len(worst) < _WORST_ROWS else heapq.heappushpop)(worst, entry)
    quoted = []
    for _, place, details in sorted(worst, reverse=True):
        row = spool[-place]
        text = task.text_of(row) or [str(row[name]) for name in texts]
        quoted.append(tables.WorstRow(spool.where(-place), text, details))
    facts = {"Model": summary["model"], "Data": task.table.name, "Task": summary["task"], "Rows": summary["rows"]}
    by_token = weights if "loss_weight" in task.scored else None
    intervals = summary.get("intervals", {})
    header, *slices = slice_table(summary) if "by" in summary and summary["metrics"] else [[]]
    sections = [
        tables.metrics(summary["metrics"], {name: f"95%: {span(own)}" for name, own in intervals.items() if own}),
        tables.table(f"By {header[0]}", header, slices, numbers_from=1) if slices else None,
        tables.notes(warnings_so_far()),
        *task.sections(),
        charts.loss_by_length(lengths, losses, by_token) if np.isfinite(losses).any() else None,
        charts.length_histogram(lengths, limit=task.limit),
        tables.worst_rows(quoted, task.worst),
    ]
    write_report(path, "Evaluation", facts, sections)


def write_check_page(
    path: Path, report: Report, table: Table, where: Callable[[int], str], texts: list[str], options: CheckOptions
) -> None:
    groups, limits = report.groups[:_MOST_GROUPS], report.limits
    shown = {row for group in groups if group.has_rows for row in group.rows[:_EXAMPLES].tolist()}
    texts = texts or [name for name in table.columns if name.casefold() in TEXTS][:1]
    cells = _cells(table, shown, [*texts, *(group.field for group in groups if group.field in table.columns)])
    lengths = report.length_figures()
    figures = {"rows": report.rows, "with faults": report.rows_with(True), "with warnings": report.rows_with(False)}
    figures |= {"median length": lengths["median"], "longest": lengths["longest"]} if lengths else {}
    padding = [(way.options, way.batches, f"{way.share:.1%}") for way in report.padding]
    fields = [(field.name, field.type, field.shape, field.missing) for field in report.fields[:_MOST_FIELDS]]
    left_out = f"The first {len(fields)} of {len(report.fields):,}." if len(report.fields) > len(fields) else None
    more = len(report.groups) - len(groups)
    sections = [
        tables.verdict(report.verdict(), report.ok),
        tables.metrics(figures),
        *(_findings(group, where, cells, texts) for group in groups),
        tables.notes(warnings_so_far() + [f"{more:,} more kinds of finding are in --json."] * bool(more), "Notes"),
        charts.length_histogram(list(report.lengths), list(report.lengths.values()), limits.context),
        tables.table(
            "Padding", ("loader options", "batches", "padding"), padding, "Packing needs a causal model.", half=True
        ),
        tables.table("Fields", ("field", "type", "shape", "missing"), fields, left_out),
    ]
    facts = {"Data": table.name, "Model": options.model, "Tokenizer": options.tokenizer}
    write_report(path, "Data check", {**facts, "Vocabulary": limits.vocabulary, "Context": limits.context}, sections)


def _cells(table: Table, rows: set[int], columns: list[str]) -> dict[int, dict[str, Any]]:
    """The few rows that are quoted are read again, so that the pass itself need keep none."""
    found: dict[int, dict[str, Any]] = {}
    for block in table.blocks() if rows else ():
        if inside := [row for row in rows if 0 <= row - block.start < len(block)]:
            values = {name: block.column(name) for name in set(columns)}
            found |= {row: {name: own[row - block.start] for name, own in values.items()} for row in inside}
        if len(found) == len(rows):
            break
    return found


def _findings(
    group: FindingGroup, where: Callable[[int], str], cells: dict[int, dict[str, Any]], texts: list[str]
) -> Element | None:
    brief = reprlib.Repr()
    brief.maxlist = 16
    items = []
    for finding in islice(group, _EXAMPLES):
        own = {} if finding.row is None else cells[finding.row]
        values = [own[name] for name in texts or [group.field or ""] if own.get(name) not in (None, "")]
        quoted = [value if isinstance(value, str) else brief.repr(value) for value in values]
        items.append((finding.problem, "" if finding.row is None else where(finding.row), quoted))
    caption = f"The first {len(items)}. --json lists them all." if len(group) > len(items) else None
    return tables.findings(headline(group) or "the data", group.is_fault, items, caption)
