"""Run by torchrun. On the first attempt, one worker is killed when some rows are on disk."""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

from tests.results import job


class Mortal(job.Step):
    def __call__(self, model, batch):
        if dist.get_rank() == 1 and len(self.seen) > 100 and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(model, batch)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    results = job.evaluate(folder / "out", Mortal(pause=0.05))
    (folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps([results.metrics, results.stats["resumed_rows"]]))
    dist.destroy_process_group()
