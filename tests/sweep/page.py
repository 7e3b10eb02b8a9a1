"""The sweep's figures, as they stand in docs/models.md."""

from collections import Counter, defaultdict
from pathlib import Path

import torch
import transformers

from tests.sweep.runs import NOT_TESTABLE, RIGHT, TASKS, VERDICTS

PAGE = Path(__file__).parents[2] / "docs/models.md"
MARK = "<!-- The rest is written by: python -m tests.sweep --write -->\n"


def table(header, rows):
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def counts(outcomes):
    made = [outcome for outcome in outcomes if outcome.verdict != NOT_TESTABLE]
    tested, listed = ({outcome.model for outcome in some} for some in (made, outcomes))
    by_task = Counter((outcome.task, outcome.verdict) for outcome in outcomes)
    rows = [[task, *(by_task[task, verdict] for verdict in VERDICTS)] for task in TASKS]
    rows.append(["all", *(sum(by_task[task, verdict] for task in TASKS) for verdict in VERDICTS)])
    return (
        f"{len(made):,} runs over {len(tested)} of {len(listed)} model classes, "
        f"with transformers {transformers.__version__} and torch {torch.__version__}.\n\n"
        + table(["Task", *map(str.capitalize, VERDICTS)], rows)
    )


def lower_rungs(outcomes):
    models = defaultdict(set)
    for outcome in outcomes:
        run = outcome.run.partition(",")[0]
        highest = run if run in ("shared", "packed") else "padded"
        highest = "continuous" if (run, outcome.task) == ("generating", "causal") else highest
        if outcome.verdict == RIGHT and outcome.rung not in (None, highest, "continuous"):
            models[run, outcome.rung].add(outcome.model)
    rows = [[run, rung, ", ".join(sorted(names))] for (run, rung), names in sorted(models.items())]
    return table(["Run", "Ended on", "Models"], rows) if rows else "No model ran on a lower rung."


def write(outcomes, page=PAGE):
    method = page.read_text().partition(MARK)[0]
    page.write_text(f"{method}{MARK}\n## Counts\n\n{counts(outcomes)}\n\n## Lower rungs\n\n{lower_rungs(outcomes)}\n")
