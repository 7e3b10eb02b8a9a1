"""`python -m benchmarks [NAME ...]`. Exits with 1 if a figure is past its bound.

Bounds on gains and times lie about a quarter from the figures in docs/benchmarks.md, so that noise passes and a
regression does not. Those on batchloom's own share, on memory and on growth with the rows are fixed.
Gains that come from kernels hold on the processor that the page names.
"""

import importlib
import sys

from benchmarks import harness

NAMES = [
    *("collate", "load", "objectives", "pack", "predict", "perplexity", "choices", "generate", "embed", "train"),
    *("preferences", "pictures", "store", "compare", "ranks", "check", "scaling"),
]

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"there is no benchmark {sorted(unknown)}; choose from {NAMES}")
    harness.start()
    for name in sys.argv[1:] or NAMES:
        importlib.import_module(f"benchmarks.{name}").main()
    sys.exit(f"missed: {'; '.join(harness.missed)}" if harness.missed else 0)
