"""Nothing of the user's is deleted, an old run goes only once a new one has rows, and plain file systems will do."""

import errno
import fcntl
import os
import stat
import weakref
from pathlib import Path

import pytest
import torch

import batchloom as bl
from batchloom.results import shard, writer
from tests.results.job import ROWS, Step, evaluate
from tests.results.test_store import contents

OLD, NEW = ROWS[:20], ROWS[20:50]


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        ({"keep": ["logist"]}, bl.BatchError),
        ({"step": Step(0, RuntimeError)}, bl.BatchError),
        ({"step": Step(0)}, KeyboardInterrupt),
        ({"data": []}, bl.BatchError),
    ],
    ids=["a typo", "a failing step", "ctrl-c", "no rows"],
)
def test_a_run_that_stores_no_row_leaves_the_old_one(tmp_path, mistake, error):
    evaluate(tmp_path, data=OLD)
    before = contents(tmp_path)
    with pytest.raises(error) as caught:
        evaluate(tmp_path, overwrite=True, **{"data": NEW, **mistake})
    assert contents(tmp_path) == before
    assert "finished row" not in str(caught.value)


def test_a_failed_check_does_not_make_a_run_without_rows_replace_the_old_one(tmp_path):
    def step(_, batch):
        if batch.num_rows > 1 and batch["attention_mask"].all():
            raise KeyboardInterrupt  # The first batch on the lower rung.
        return torch.full((batch.num_rows, 1), float(batch["input_ids"].shape[1]))

    evaluate(tmp_path, data=OLD)
    before, rows = contents(tmp_path), [{"input_ids": [5] * length} for length in (9, 9, 9, 4)]
    with pytest.raises(KeyboardInterrupt), pytest.warns(bl.BatchWarning, match="batching changes"):
        bl.evaluate(None, rows, step=step, keep="output", batch_size=4, out=tmp_path, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["index-20240101.arrow", "shard-000001-20240101.arrow"])
def test_a_file_that_is_only_named_like_ours_is_kept(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for overwrite in (False, True):
        with pytest.raises(bl.BatchError, match=name):
            evaluate(tmp_path, data=OLD, overwrite=overwrite)
    assert contents(tmp_path) == {name: b"mine"}

    with pytest.raises(KeyboardInterrupt):
        evaluate(out := tmp_path / "run", Step(5), OLD)
    (out / name).write_text("mine")
    assert len(evaluate(out, data=OLD)) == len(OLD)
    with pytest.raises(bl.BatchError, match=name):
        evaluate(out, data=NEW, overwrite=True)
    assert (out / name).read_text() == "mine"


def test_another_programs_manifest_is_kept_beside_a_lock_file(tmp_path):
    (tmp_path / "manifest.json").write_text('{"mine": 1}')
    (tmp_path / "writer.lock").touch()
    with pytest.raises(bl.BatchError, match="not a results folder"):
        evaluate(tmp_path, data=OLD, overwrite=True)
    assert (tmp_path / "manifest.json").read_text() == '{"mine": 1}'


def failing_with(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_or_folder_syncs_and_with_litter_will_do(tmp_path, monkeypatch, number):
    def fsync(descriptor, real=os.fsync):
        (failing_with(errno.EINVAL) if stat.S_ISDIR(os.fstat(descriptor).st_mode) else real)(descriptor)

    monkeypatch.setattr(fcntl, "lockf", failing_with(number))
    monkeypatch.setattr(os, "fsync", fsync)
    (litter := tmp_path / ".nfs00000000012a4b5c00000001").write_text("open elsewhere")
    evaluate(tmp_path, data=OLD)
    evaluate(tmp_path, data=NEW, overwrite=True)
    assert list(bl.Results.open(tmp_path).column("name")) == [row["name"] for row in NEW]
    assert litter.exists()


def test_a_disk_that_fails_to_sync_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing_with(errno.EIO))
    with pytest.raises(bl.BatchError, match="cannot write results"):
        evaluate(tmp_path, data=OLD)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="counts the process's memory maps")
def test_any_number_of_shards_takes_a_bounded_number_of_memory_maps(tmp_path, monkeypatch):
    def read_table(*args, real=shard.read_table, **options):
        maps.append(Path("/proc/self/maps").read_text().count(str(tmp_path)))
        return real(*args, **options)

    maps, rows = [], ROWS[:14]
    monkeypatch.setattr(writer, "SHARD_BYTES", 1)
    for name, value in {"_MOST_OPEN": 3, "_MAP_FROM_BYTES": 0, "read_table": read_table}.items():
        monkeypatch.setattr(shard, name, value)
    monkeypatch.setattr(shard.Shard, "_open", weakref.WeakKeyDictionary())
    expected = repr(list(evaluate(data=rows, batch_size=1)))
    for _ in range(2):
        assert repr(list(evaluate(tmp_path, data=rows, batch_size=1))) == expected
    assert bl.Results.open(tmp_path).to_arrow()["name"].to_pylist() == [row["name"] for row in rows]
    assert (len(list(tmp_path.glob("shard-*"))), 0 < max(maps) <= 5) == (14, True)
