"""What the commands print. Results go to standard output, and all else to standard error."""

from __future__ import annotations

import json
import math
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """Text in which no character can steer the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def note(message: object, *, every_rank: bool = False) -> None:
    if every_rank or is_first_rank():
        print(printable(message), file=sys.stderr)


def print_report(report: Mapping[str, Any], as_json: bool) -> None:
    if not is_first_rank():
        return
    if as_json:
        # JSON has no NaN. The warning that names the row is on standard error.
        metrics = {name: value if math.isfinite(value) else None for name, value in report["metrics"].items()}
        print(json.dumps({**report, "metrics": metrics}))
        return
    from rich.console import Console
    from rich.table import Table

    table = Table(show_header=False, box=None, pad_edge=False)
    table.add_column()
    table.add_column(justify="right")
    table.add_row("rows", f"{report['rows']:,}")
    for name, value in report["metrics"].items():
        table.add_row(name, f"{value:.4f}", style="bold")
    table.add_row("rows a second", f"{report['rows_per_second']:,.0f}")
    table.add_row("padding", f"{report['padding']:.1%}")
    Console().print(table)
