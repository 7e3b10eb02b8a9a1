"""`python -m benchmarks [NAME ...]`. Exits with 1 if a figure is past its bound, which means a regression.

A bound lies far enough from the figure in docs/benchmarks.md for noise to pass: a quarter to a third for most gains.
Bounds in seconds suit the processor that the page names. A target is where a figure should be. Each section ends by
naming those that it falls short of.
"""

import importlib
import subprocess
import sys

from benchmarks import harness

NAMES = [
    *("collate", "load", "objectives", "pack", "predict", "perplexity", "choices", "generate", "embed", "train"),
    *("preferences", "pictures", "store", "compare", "ranks", "check", "scaling"),
]


def main(names):
    if unknown := set(names) - set(NAMES):
        return f"there is no benchmark {sorted(unknown)}; choose from {NAMES}"
    if len(names) == 1:
        harness.start()
        importlib.import_module(f"benchmarks.{names[0]}").main()
        return harness.finish()
    # A process each, or the objects and the heap that one section leaves would slow the next.
    failed = [name for name in names if subprocess.run([sys.executable, "-m", "benchmarks", name]).returncode]
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or NAMES))
