"""`torchrun` on two hosts, which are network namespaces joined by a cable. Making them takes root and iproute2."""

import json
import os
import shutil
import subprocess
import sys
import time
import uuid

import pytest

import batchloom as bl
from tests.support import assert_close, save_classifier

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("ip") or os.geteuid() != 0, reason="needs root and iproute2"),
]
BAD_DATA = "exitcode  : 3"
ROWS = 9000  # More than the window that two ranks finish before they must meet.


def ip(*words):
    subprocess.run(["ip", *words], check=True)


class Hosts:
    def __init__(self):
        self.names, self.launchers = [f"batchloom-{uuid.uuid4().hex[:8]}" for _ in range(2)], []

    def connect(self):
        for name in self.names:
            ip("netns", "add", name)
        ip("link", "add", "cable", "netns", self.names[0], "type", "veth", "peer", "cable", "netns", self.names[1])
        for rank, name in enumerate(self.names):
            ip("-n", name, "address", "add", f"192.0.2.{rank + 1}/24", "dev", "cable")
            ip("-n", name, "link", "set", "lo", "up")
            ip("-n", name, "link", "set", "cable", "up")

    def set_cable(self, state):
        ip("-n", self.names[1], "link", "set", "cable", state)

    def launch(self, command, unshared=None):
        """Each host has its own empty disk at the folder `unshared`."""
        mount = ["sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', unshared] if unshared else []
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=192.0.2.1"]
        options = {"env": {**os.environ, "GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}, "text": True}
        self.launchers = [
            subprocess.Popen(
                ["ip", "netns", "exec", name, *mount, *torchrun, f"--node-rank={rank}", *command],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                **options,
            )
            for rank, name in enumerate(self.names)
        ]

    def outputs(self):
        return [launcher.communicate(timeout=150) for launcher in self.launchers]

    def remove(self):
        for name in self.names:
            pids = subprocess.run(["ip", "netns", "pids", name], capture_output=True, text=True).stdout.split()
            subprocess.run(["kill", "-KILL", *pids], capture_output=True)
            subprocess.run(["ip", "netns", "delete", name])


@pytest.fixture
def hosts():
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("root may not make namespaces here, as in most containers")
    hosts = Hosts()
    try:
        hosts.connect()
        yield hosts
    finally:
        hosts.remove()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The command, and its results on one process."""
    folder = tmp_path_factory.mktemp("job")
    save_classifier(folder / "model")
    lines = (f"{'ab ' * (n % 11)}{' '.join(chr(97 + int(digit)) for digit in str(n))},{n % 2}\n" for n in range(ROWS))
    (folder / "rows.csv").write_text("text,label\n" + "".join(lines))
    command = ["-m", "batchloom", "evaluate", folder / "model", folder / "rows.csv", "--json"]
    subprocess.run([sys.executable, *command, "--out", folder / "out", "--keep", "logits"], check=True)
    return command, bl.Results.open(folder / "out")


def test_without_a_shared_folder_the_metrics_are_right_and_storing_is_refused(hosts, job, tmp_path):
    command, expected = job
    hosts.launch(command, unshared=tmp_path)
    assert json.loads(hosts.outputs()[0][0])["metrics"] == pytest.approx(expected.metrics)
    hosts.launch([*command, "--out", tmp_path / "out"], unshared=tmp_path)
    for _, errors in hosts.outputs():
        assert "do not see the folder" in errors
        assert BAD_DATA in errors


def test_a_host_that_is_cut_off_is_an_error_on_both_and_the_run_resumes(hosts, job, tmp_path):
    command, expected = [*job[0], "--out", tmp_path, "--keep", "logits", "--batch-size", "1"], job[1]
    hosts.launch(command)
    while not any(tmp_path.glob("shard-*.arrow")):
        assert all(launcher.poll() is None for launcher in hosts.launchers), hosts.outputs()
        time.sleep(0.01)
    hosts.set_cable("down")
    for _, errors in hosts.outputs():
        assert "lost contact with another rank" in errors
        assert BAD_DATA in errors
    hosts.set_cable("up")
    hosts.launch(command)
    summary = json.loads(hosts.outputs()[0][0])
    assert 0 < summary["resumed_rows"] < len(expected)
    assert summary["metrics"] == pytest.approx(expected.metrics)
    found = bl.Results.open(tmp_path)
    assert found.column("text") == expected.column("text")
    assert_close(found.padded("logits"), expected.padded("logits"))
