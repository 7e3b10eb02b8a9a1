"""The command `compare`: two folders to a table, JSON or a page."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from batchloom.cli.data.names import plain
from batchloom.cli.options import CompareOptions
from batchloom.cli.report import charts, tables
from batchloom.cli.report.page import write_report
from batchloom.cli.slices import slice_names
from batchloom.cli.terminal import note, print_json, warnings_so_far
from batchloom.cli.wording import compare_wording
from batchloom.core.errors import BatchError, count
from batchloom.core.text import aligned, shortened, visible
from batchloom.results.comparison import HEADER, cells_of, compare
from batchloom.results.results import Results

# How many mended rows, and how many broken ones, each form lists.
_IN_TERMINAL, _ON_PAGE, _IN_JSON = 3, 12, 1000
# Other batches round otherwise, and may do so to one side in most rows.
_ROUNDING = 1e-5
_CHANGES, _TARGETS = ("mended", "broken"), {"label", "tags", "reference"}


def run_compare(a: Path, b: Path, options: CompareOptions, report: Path | None, as_json: bool) -> None:
    with compare_wording().active():
        summary = _summary(a, b, options)
    if as_json:
        print_json(summary)
    else:
        print("\n".join(_lines(summary, _IN_TERMINAL if options.show is None else options.show)))
    for text in summary["notes"]:
        note(text)
    if report is not None:
        _write_page(report, summary, _ON_PAGE if options.show is None else options.show)
        note(f"wrote the report {report}")


def _summary(a: Path, b: Path, options: CompareOptions) -> dict[str, Any]:
    runs = Results.open(a), Results.open(b)
    by, cluster = _stored(runs, options.by, "--by"), _stored(runs, options.cluster, "--cluster")
    found = compare(*runs, cluster=cluster, same=options.same or (), seed=options.seed, resamples=options.resamples)
    names = sorted(found.metrics, key=("loss", "perplexity").__contains__)
    summary: dict[str, Any] = {
        **{
            side: {"folder": str(at), "model": run.stats.get("model")}
            for side, at, run in zip("ab", (a, b), runs, strict=True)
        },
        "rows": found.rows,
        "resampled": {found.unit: found.units},
        "metrics": {name: found.metrics[name] for name in names},
    }
    if by is not None:
        slices = found.by(by)
        summary |= {"by_column": by, "by": dict(zip(slice_names(slices), slices.values(), strict=True))}
    shown = _IN_JSON if options.show is None else options.show
    for change, rows in zip(_CHANGES, (found.mended, found.broken), strict=True):
        summary |= {f"{change}_rows": len(rows), change: found.show(rows[:shown])}
    return summary | {"judged_by": found.judged_by, "notes": found.notes}


def _stored(runs: tuple[Results, Results], column: str | None, flag: str) -> str | None:
    """The name that a file's column has in the folders."""
    if column is None:
        return None
    names = list(dict.fromkeys(name for run in runs for name in run.names))
    alike = (name for wanted in (column, f"input_{column}") for name in names if plain(name) == plain(wanted))
    if found := column if column in names else next(alike, column if column.partition(".")[0] in names else None):
        return found
    raise BatchError(
        f"neither folder holds the column {column!r}; they hold {names}. To add it, repeat the evaluate command of "
        f"one of them with {flag} {column}. That does not run the rows again."
    )


def _verdict(figures: Mapping[str, Any]) -> str:
    if figures["interval"] is None:
        return ""
    low, high = figures["interval"]
    if max(abs(low), abs(high)) <= _ROUNDING * abs(figures["a"]):
        return "equal on these rows"
    return "b is higher" if low > 0 else "b is lower" if high < 0 else "could be chance"


def _slices_of(summary: Mapping[str, Any], metric: str) -> list[tuple[str, int, Mapping[str, Any]]]:
    return [(name, own["rows"], own[metric]) for name, own in summary.get("by", {}).items() if metric in own]


def _title(side: Mapping[str, Any]) -> str:
    return f"{side['folder']} ({side['model']})" if side["model"] else str(side["folder"])


def _resampled(summary: Mapping[str, Any]) -> str:
    ((unit, number),) = summary["resampled"].items()
    return count(summary["rows"], "row") + ("" if unit == "rows" else f" in {number:,} {unit}")


@dataclass(frozen=True)
class _Quote:
    """A row's texts, and the short values that stand beside them."""

    where: str
    texts: list[str]
    details: dict[str, str]

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> _Quote:
        inputs = {name: _spelled(value) for name, value in row.items() if name not in ("row_id", "a", "b")}
        longest = max(sorted(inputs.keys() - _TARGETS), key=lambda name: len(inputs[name]), default=None)
        short = {
            name: text for name, text in inputs.items() if name in _TARGETS or (len(text) < 30 and name != longest)
        }
        said = {side: ", ".join(map(_spelled, _without_flags(row[side]))) for side in "ab"}
        return cls(f"row {row['row_id']:,}", [text for name, text in inputs.items() if name not in short], short | said)


def _without_flags(said: Mapping[str, Any]) -> list[Any]:
    """Beside a prediction, a 0 or 1 for wrong or right says nothing new."""
    *answers, (name, score) = _with_answer_named(said).items()
    is_flag = name in ("accuracy", "exact_match", "top class") and score in (0, 1)
    last = (
        [] if is_flag and answers else [("wrong", "right")[int(score)] if is_flag else f"{name} {tables.number(score)}"]
    )
    return [*(value for _, value in answers), *last]


def _with_answer_named(said: Mapping[str, Any]) -> dict[str, Any]:
    """An answer that was taken from a generated text would look like more of that text."""
    named, answer = dict(said), _spelled(said.get("extracted_answer", ""))
    if answer.split() == _spelled(said.get("prediction", "")).split():
        named.pop("extracted_answer", None)
    elif "extracted_answer" in said:
        named["extracted_answer"] = f"answer {answer}"
    return named


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_spelled, value))
    return tables.number(value) if isinstance(value, float) else str(value)


def _lines(summary: Mapping[str, Any], shown: int) -> list[str]:
    lines = [*(f"{side}: {_one_line(_title(summary[side]), 200)}" for side in "ab"), _resampled(summary), ""]
    table = [["", "rows", *HEADER, ""]]
    for name, figures in summary["metrics"].items():
        table.append([name, f"{summary['rows']:,}", *cells_of(figures), _verdict(figures)])
        table += [
            [f"  {value}", f"{rows:,}", *cells_of(own), _verdict(own)] for value, rows, own in _slices_of(summary, name)
        ]
    lines += aligned(
        table if "by" in summary else [[name, *cells] for name, _, *cells in table], range(1, 5 + ("by" in summary))
    )
    for change in _CHANGES if summary["judged_by"] else ():
        lines += ["", f"{change}: {count(summary[f'{change}_rows'], 'row')}, by {summary['judged_by']}"]
        for quote in map(_Quote.of, summary[change][:shown]):
            lines.append(f"  {quote.where}: {_one_line(' | '.join(quote.texts), 100)}")
            lines.append("    " + "; ".join(_one_line(f"{name}: {text}", 60) for name, text in quote.details.items()))
    return lines


def _one_line(text: str, limit: int) -> str:
    return shortened(visible(text).replace("\n", "\\n"), limit)


def _write_page(path: Path, summary: Mapping[str, Any], shown: int) -> None:
    sections: list[Element | None] = []
    for name, figures in summary["metrics"].items():
        lines = [("all rows", summary["rows"], figures), *_slices_of(summary, name)]
        sections.append(charts.intervals(name, _verdict(figures), summary.get("by_column"), lines))
    sections.append(tables.notes([*summary["notes"], *warnings_so_far()], "Notes"))
    for change, how in zip(_CHANGES, ("better", "worse"), strict=True):
        quotes = [tables.WorstRow(own.where, own.texts, own.details) for own in map(_Quote.of, summary[change][:shown])]
        caption = f"Where b does {how} than a, by {summary['judged_by']}. The largest changes come first."
        title = f"{change.capitalize()}: {count(summary[f'{change}_rows'], 'row')}"
        sections.append(tables.worst_rows(quotes, caption, title, half=True))
    write_report(
        path, "Comparison", {side: _title(summary[side]) for side in "ab"} | {"Data": _resampled(summary)}, sections
    )
