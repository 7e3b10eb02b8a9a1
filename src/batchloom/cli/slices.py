"""`--by` and `--cluster` for `evaluate`, and the interval beside each metric."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from batchloom.cli.data.table import Block, Table
from batchloom.cli.exits import RowError
from batchloom.cli.terminal import note
from batchloom.core.layout import Ints
from batchloom.results.scorecard import Scorecard
from batchloom.results.scoring.bootstrap import FEWEST_UNITS, Bootstrap, NoIntervalError, require_few_slices
from batchloom.results.scoring.measures import numbered
from batchloom.results.scoring.tasks import RANKINGS
from batchloom.results.scoring.texts import ROUGES

# The means of a value from 0 to 1 for each row or query. "recall" without a cutoff counts entities, and is not one.
_SHARES = {"accuracy", "accuracy_norm", "exact_match", "pass", "majority_vote", *ROUGES, *RANKINGS}


class Grouping:
    """The columns are no part of the run, so a finished folder can be sliced in another way without running again.

    Attributes:
        values: For each of the columns, the value of each row that is run.
    """

    def __init__(self, table: Table, by: str | None, cluster: str | None) -> None:
        self.by = None if by is None else table.named(by, "--by")
        self.cluster = None if cluster is None else table.named(cluster, "--cluster")
        self.values: dict[str, list[Any]] = {name: [] for name in (self.by, self.cluster) if name is not None}
        table.slicing.update(self.values)
        self._texts: dict[str, str] = {}

    def add(self, block: Block, positions: list[int]) -> None:
        for name, values in self.values.items():
            cells = block.column(name)
            for position in positions:
                cell = cells[position]
                if isinstance(cell, str):  # Equal texts are held once.
                    cell = self._texts.setdefault(cell, cell) if cell.strip() else None
                if name == self.cluster and (cell is None or cell != cell):
                    raise RowError(block.where(position), f"no cluster in {name!r}. Give each row one.", name)
                values.append(cell)

    def check(self) -> None:
        """Before the run."""
        if self.by is not None:
            require_few_slices(len(numbered(self.values[self.by])[1]))

    def figures(self, card: Scorecard, metrics: Mapping[str, float], seed: int) -> dict[str, Any]:
        """More keys for `--json`."""
        clusters = None if self.cluster is None else numbered(self.values[self.cluster])
        bootstrap, reasons = card.bootstrap(clusters, seed, None), dict[str, str]()
        found: dict[str, Any] = {"intervals": _intervals(card, bootstrap, card.all_rows, metrics, reasons)}
        for reason in dict.fromkeys(reasons.values()) if len(card.all_rows) >= FEWEST_UNITS else ():
            note(f"no interval for {', '.join(name for name in reasons if reasons[name] == reason)}: {reason}")
        if self.by is not None:
            found |= {"by_column": self.by, "by": {}}
            slices = card.slices(self.values[self.by])
            for name, rows in zip(slice_names(slices), slices.values(), strict=True):
                own = card.values(rows)
                own = {metric: own[metric] for metric in metrics if metric in own}
                found["by"][name] = {"rows": len(rows), **own, "intervals": _intervals(card, bootstrap, rows, own, {})}
        return found


def _intervals(
    card: Scorecard, bootstrap: Bootstrap, rows: Ints, values: Mapping[str, float], reasons: dict[str, str]
) -> dict[str, Any]:
    found = dict.fromkeys(values)
    for name, value in values.items():
        try:
            if name in card.unmeasured:
                raise NoIntervalError(card.unmeasured[name])
            (interval,) = bootstrap.intervals([card.measures[name]], rows, [""], [{"": value}])
            if interval is not None and math.isclose(*interval):
                interval = _without_spread(name, value, int(bootstrap.units(rows).max()) + 1)
            found[name] = interval
        except NoIntervalError as error:
            reasons[name] = error.problem
    return found


def _without_spread(name: str, value: float, units: int) -> tuple[float, float]:
    """Ten right answers resample to 1 every time, but show only that the share is over 0.69 (Clopper and Pearson)."""
    if value not in (0, 1) or name.partition("@")[0] not in _SHARES or name == "recall":
        raise NoIntervalError("every resample gives the same value, which does not show how sure that is")
    least = 0.025 ** (1 / units)
    return (least, 1.0) if value else (0.0, 1 - least)


def slice_names(values: Mapping[Any, Any]) -> list[str]:
    """As text. Where the number 1 and the text "1" are both there, texts are quoted."""
    names = ["(empty)" if value in (None, "") else str(value) for value in values]
    return names if len(set(names)) == len(names) else list(map(repr, values))
