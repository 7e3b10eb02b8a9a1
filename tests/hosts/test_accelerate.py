"""The recipe in docs/hosts.md, as it is printed there, under `accelerate launch`."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.hosts.trainers import after_one_step, loss_alone
from tests.support import assert_close, random_lengths, tiny, token_rows

ROOT = Path(__file__).parents[2]
ROWS = [{**row, "labels": row["input_ids"]} for row in token_rows(random_lengths(9))]
BEFORE = """
import sys, torch
import batchloom as bl
from tests.hosts.test_accelerate import ROWS
from tests.support import tiny
model, train_rows, dev_rows, epochs, tokenizer = tiny("llama", "ForCausalLM"), ROWS, ROWS, 1, None
optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""
AFTER = """
state = accelerator.unwrap_model(model).state_dict()
torch.save((accelerator.num_processes, results.metrics["loss"], state), f"{sys.argv[1]}/{accelerator.process_index}")
accelerator.end_training()
"""


@pytest.mark.slow
def test_the_recipe_takes_the_step_of_one_process_and_evaluates_exactly(tmp_path):
    recipe = re.search(r"## Accelerate\n.*?```python\n(.*?)```", (ROOT / "docs/hosts.md").read_text(), re.DOTALL)[1]
    (tmp_path / "loop.py").write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r}){BEFORE}{recipe}{AFTER}")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    # `--multi_gpu` is how accelerate starts several processes on one machine; `--cpu` alone would need MPI.
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
    done = subprocess.run([sys.executable, *launch, tmp_path / "loop.py", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    for rank in (0, 1):
        ranks, loss, state = torch.load(tmp_path / str(rank), map_location="cpu")
        model = tiny("llama", "ForCausalLM")
        expected = after_one_step(model, ROWS, 1)
        assert ranks == 2
        assert loss == pytest.approx(loss_alone(model, ROWS, 1), rel=1e-5)
        assert_close(torch.cat([state[name].flatten() for name, _ in model.named_parameters()]), expected)
