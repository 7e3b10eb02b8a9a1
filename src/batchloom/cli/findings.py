"""What `evaluate --report` shows, gathered in one pass over the results."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from batchloom.cli.report import charts, tables
from batchloom.cli.report.page import write_report
from batchloom.cli.spool import Spool
from batchloom.cli.tasks.base import Task
from batchloom.cli.terminal import warnings_so_far
from batchloom.results.results import Results

_WORST_ROWS = 12


def write_findings(
    path: Path, summary: Mapping[str, Any], task: Task, spool: Spool, results: Results, texts: list[str]
) -> None:
    """`texts` are the fields under which the spool's rows hold the text columns."""
    lengths = np.array(spool.lengths)
    losses, weights = np.full(len(spool), np.nan), np.ones(len(spool))
    worst: list[tuple[float, int, Mapping[str, object]]] = []
    for index, (row, result) in enumerate(zip(spool, results, strict=True) if task.scores else ()):
        losses[index], weights[index] = result.get("loss", np.nan), result.get("loss_weight", 1)
        if weights[index] or "prediction" in result:
            badness, details = task.judge(row, result)
            entry = (math.inf if math.isnan(badness) else badness, -index, details)
            (heapq.heappush if len(worst) < _WORST_ROWS else heapq.heappushpop)(worst, entry)
    quoted = []
    for _, place, details in sorted(worst, reverse=True):
        row = spool[-place]
        text = task.text_of(row) or [str(row[name]) for name in texts]
        quoted.append(tables.WorstRow(spool.where(-place), text, details))
    facts = {"Model": summary["model"], "Data": task.table.name, "Task": summary["task"], "Rows": summary["rows"]}
    by_token = weights if "loss_weight" in task.scored else None
    sections = [
        tables.metrics(summary["metrics"]),
        tables.notes(warnings_so_far()),
        *task.sections(),
        charts.loss_by_length(lengths, losses, by_token) if np.isfinite(losses).any() else None,
        charts.length_histogram(lengths, limit=task.limit),
        tables.worst_rows(quoted, task.worst),
    ]
    write_report(path, "Evaluation", facts, sections)
