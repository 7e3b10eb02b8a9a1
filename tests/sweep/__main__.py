"""Compares every transformers architecture that can be shrunk with its rows alone. See docs/models.md."""

import argparse
import os
import sys

from tqdm import tqdm

from tests.sweep import page
from tests.sweep.runs import FAILED, RIGHT, WRONG, all_models
from tests.sweep.workers import sweep_in_workers


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="starts of class names, such as FNet or BartForCausalLM; default all")
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="default: one for each core")
    parser.add_argument("--verbose", action="store_true", help="print every run, not only the wrong and failed")
    parser.add_argument("--write", action="store_true", help="rewrite the figures in docs/models.md")
    options = parser.parse_args()
    if options.write and options.names:
        parser.error("--write needs the whole sweep, so give no names")
    models = all_models()
    starts = tuple(name.lower() for name in options.names)
    for start in starts:
        if not any(name.lower().startswith(start) for _, name in models):
            parser.error(f"no model class starts with {start!r}")
    models = [(task, name) for task, name in models if name.lower().startswith(starts or "")]

    outcomes = []
    for found in tqdm(sweep_in_workers(models, options.processes), total=len(models), disable=None, leave=False):
        outcomes += found
        for outcome in found:
            if options.verbose or options.names or outcome.verdict in (WRONG, FAILED):
                tqdm.write(str(outcome))
    print(f"\n{page.counts(outcomes)}")
    if options.write:
        page.write(outcomes)
    verdicts = {outcome.verdict for outcome in outcomes}
    return int(WRONG in verdicts or FAILED in verdicts or RIGHT not in verdicts)


if __name__ == "__main__":
    sys.exit(main())
