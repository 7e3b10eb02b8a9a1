"""What the commands print. Results go to standard output, and all else to standard error."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from batchloom.core.text import aligned, shortened, visible

_warnings: list[str] = []


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def note(message: object, *, every_rank: bool = False) -> None:
    _write(visible(message), every_rank)


def warning(message: object) -> None:
    """A note that `--report` lists too."""
    _warnings.append(text := visible(message))
    _write(f"warning: {text}", every_rank=False)


def _write(text: str, every_rank: bool) -> None:
    if every_rank or is_first_rank():
        from tqdm import tqdm

        tqdm.write(text, file=sys.stderr)  # Above a progress bar, not through it.
        sys.stderr.flush()


def warnings_so_far() -> list[str]:
    return list(_warnings)


def forget_warnings() -> None:
    _warnings.clear()


def print_json(report: Mapping[str, Any]) -> None:
    """JSON has no NaN or infinity, so they become null. The warning that gives the cause is on standard error."""
    print(json.dumps(json.loads(json.dumps(report, default=str), parse_constant=lambda _: None)))


def print_report(report: Mapping[str, Any], as_json: bool) -> None:
    if not is_first_rank():
        return
    if as_json:
        print_json(report)
        return
    lines = {name: f"{report[name]:,}" for name in ("rows", "queries") if name in report}
    lines |= {
        name.replace("_", " "): f"{report[name]:,}" for name in ("skipped_rows", "truncated_rows") if report.get(name)
    }
    lines |= {"rows at the token limit": f"{report['unfinished_rows']:,}"} if report.get("unfinished_rows") else {}
    lines |= {name: f"{value:.4f}" for name, value in report["metrics"].items()}
    lines |= {"rows a second": f"{report['rows_per_second']:,.{int(report['rows_per_second'] < 10)}f}"}
    lines |= {"padding": f"{report['padding']:.1%}"}
    if "computed_tokens" in report:
        computed, total = report["computed_tokens"], report["total_tokens"]
        lines |= {"tokens computed" + ", with checks" * (computed > total): f"{computed:,} of {total:,}"}
    width = max(map(len, lines)) + max(map(len, lines.values())) + 2
    styled = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    for name, value in lines.items():
        line, interval = name + value.rjust(width - len(name)), report.get("intervals", {}).get(name)
        line = f"\x1b[1m{line}\x1b[0m" if styled and name in report["metrics"] else line
        print(f"{line}  (95%: {span(interval)})" if interval else line)
    if "by" in report and report["metrics"]:
        rows = slice_table(report)
        print("", *aligned(rows, right=range(1, len(rows[0]))), sep="\n")


def span(interval: tuple[float, float] | None) -> str:
    return "none" if interval is None else "{:.4f} to {:.4f}".format(*interval)


def slice_table(report: Mapping[str, Any]) -> list[list[str]]:
    """A header, and a line for each slice. Only the first metric has room for its interval."""
    first, *others = report["metrics"]
    rows = [[report["by_column"], "rows", first, "95% interval", *others]]
    for name, own in report["by"].items():
        head, *rest = (f"{own[metric]:.4f}" if metric in own else "none" for metric in report["metrics"])
        rows.append([shortened(name, 60), f"{own['rows']:,}", head, span(own["intervals"].get(first)), *rest])
    return rows
