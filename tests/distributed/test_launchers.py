import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import batchloom as bl
from tests.results import job
from tests.support import plain, save_classifier

PROJECT = Path(__file__).parent.parent.parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.slow
def test_the_command_under_torchrun_prints_once(tmp_path):
    save_classifier(tmp_path / "model")
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"{'ab ' * n},{n % 2}\n" for n in range(1, 8)))
    command = ["-m", "batchloom", "evaluate", tmp_path / "model", tmp_path / "rows.csv", "--json", "--batch-size", "2"]
    one = subprocess.run([sys.executable, *command], capture_output=True, check=True, text=True)
    launch = [*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}"]
    two = subprocess.run(
        [*launch, *command, "--out", tmp_path / "out", "--keep", "logits"], capture_output=True, check=True, text=True
    )
    printed = re.sub(r"\[Gloo\].*", "", two.stdout)  # torch 2.9 prints that it has connected.
    assert json.loads(printed)["metrics"] == pytest.approx(json.loads(one.stdout)["metrics"])
    assert two.stderr.count("text from") == 1
    assert bl.Results.open(tmp_path / "out").padded("logits").shape == (7, 2)


@pytest.mark.slow
def test_two_nodes_restart_after_a_worker_is_killed_and_resume(tmp_path):
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    command = [
        *TORCHRUN,
        "--nnodes=2",
        "--nproc-per-node=1",
        "--max-restarts=3",
        *meeting,
        "-m",
        "tests.distributed.two_nodes",
        tmp_path,
    ]
    # With the launcher's own store, restarted workers would read the addresses of the dead ones.
    environment = {**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}
    launchers = [subprocess.Popen(command, cwd=PROJECT, env=environment) for _ in range(2)]
    try:
        assert [launcher.wait(200) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
    expected = job.evaluate()
    for rank in range(2):
        metrics, resumed = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert (metrics, 0 < resumed < len(job.ROWS)) == (pytest.approx(expected.metrics), True)
    assert repr(plain(list(bl.Results.open(tmp_path / "out")))) == repr(plain(list(expected)))
