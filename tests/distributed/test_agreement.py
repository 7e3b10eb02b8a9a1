"""Ranks that would lose rows or mix results are stopped, all of them. Sound ones are not, and none waits for ever."""

import contextlib
import copy
import itertools
import random
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import batchloom as bl
from batchloom.distributed import meeting
from batchloom.running.inputs import sharing
from tests.distributed.ranks import on_ranks, refusal
from tests.promise.draws import Replayed, Tensors
from tests.results import job
from tests.running.test_loss_kinds import in_batch_negatives, plain_batches
from tests.support import Pooler, assert_close, random_lengths, token_rows

ROWS = [{**row, "n": n} for n, row in enumerate(token_rows(random_lengths(600)))]
SWAPPED = [*ROWS[:301], ROWS[302], ROWS[301], *ROWS[303:]]


def make_unlike_loaders(rank, kind):
    data, options = {
        "seed": (ROWS, {"seed": 42 + rank}),
        "budget": (ROWS, {"batch_size": 8 + rank}),
        "rows": (ROWS[rank:], {}),
        "two rows": (SWAPPED if rank else ROWS, {}),
        "order": (Tensors(ROWS[::-1] if rank else ROWS), {}),
        "stream seed": (iter(ROWS), {"seed": rank}),
        "stream order": (iter(random.Random(rank).sample(ROWS, 600)), {}),
        "empty stream": (iter(ROWS[: 9 * rank]), {}),
        "failure": (ROWS, {"max_tokens": 99, "lengths": lambda _: 1 // (1 - rank)}),
    }[kind]
    return str(refusal(bl.loader, data, **{"batch_size": 8, "shuffle": True, "shard": True, **options}))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("seed", "seed, which is 42 on rank 0 and 43 on rank 1"),
        ("budget", "batch_size"),
        ("rows", "[600, 599] rows"),
        ("two rows", "another order"),
        ("order", "another order"),
        ("stream seed", "seed"),
        ("stream order", "another order"),
        ("empty stream", "no rows"),
        ("failure", "on rank 1: ZeroDivisionError"),
    ],
)
def test_loaders_that_would_lose_rows_are_refused_on_every_rank(kind, cause):
    assert all(cause in message for message in on_ranks(2, make_unlike_loaders, kind))


class Augmented(Tensors):
    def __init__(self, rng):
        super().__init__(ROWS[:60])
        self.rng = rng

    def __getitem__(self, index):
        return {**self.rows[index], "noise": self.rng.random()}


def use_sound_data(rank):
    random.seed(rank)
    state = random.getstate()
    made = [
        bl.loader(ROWS[:60], batch_size=8, seed=rank, shard=True),
        bl.loader(Augmented(random), max_tokens=64, shuffle=True, shard=True, lengths=lambda _: random.randint(1, 9)),
        bl.loader(Augmented(random.Random(rank)), batch_size=8, shuffle=True, shard=True),
        bl.loader(iter(ROWS[:60]), batch_size=8, shuffle=True, shard=True),
    ]
    assert random.getstate() == state
    results = bl.evaluate(None, Augmented(random.Random(rank)), step=lambda *_: None, keep="n", sharded=False)
    assert results.padded("n").tolist() == list(range(60))
    return [[n for batch in loader for n in batch["n"].tolist()] for loader in made]


def test_random_augmentation_and_an_unused_seed_raise_no_alarm():
    for first, second in zip(*on_ranks(2, use_sound_data), strict=True):
        assert sorted(first + second) == list(range(60))


def train_on(loader):
    """With a collective in each step, which hangs unless the steps are equal."""
    steps = []
    for batch in loader:
        dist.all_reduce(torch.zeros(1))
        steps.append(batch["n"].tolist() if batch.weight else [])
    return steps


def train_on_parts(rank, workers):
    def make():
        with pytest.warns(bl.BatchWarning, match="streams differ"):
            return bl.loader(part, batch_size=8, window=32, shard=True, num_workers=workers)

    part = Replayed(ROWS[100:140] if rank else ROWS[:100])
    loader, resumed = make(), make()
    epochs = [train_on(loader), train_on(loader)]
    train_on(itertools.islice(loader, 7))
    resumed.load_state_dict(bl.gather([loader.state_dict()])[0])
    assert epochs[0] == epochs[1]
    assert train_on(resumed) == epochs[0][7:]
    return epochs[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_streams_of_unequal_length_take_equal_steps_and_lose_no_row(workers):
    first, second = on_ranks(2, train_on_parts, workers)
    assert (len(first), len(second), sorted(itertools.chain(*first, *second))) == (13, 13, list(range(140)))


def train_on_a_stream_that_is_cut_short(rank):
    rows = ({"n": n} for n in range(1200 if rank else 2400))
    return str(refusal(train_on, bl.loader(rows, batch_size=100, shard=True)))


def test_streams_that_begin_alike_and_end_apart_are_refused_on_every_rank_at_the_same_step():
    assert all("2,400 rows, 1,200 rows" in message for message in on_ranks(2, train_on_a_stream_that_is_cut_short))


def look_on_one_rank(rank, form):
    loader = bl.loader(form(ROWS[:60]), batch_size=8, window=16, shard=True)
    with mock.patch.multiple(meeting, MEETING_SECONDS=0.1, PASS_SECONDS=0.1):
        if rank == 0:
            assert len(list(loader)) == 4
            next(iter(loader))
            with pytest.warns(bl.BatchWarning, match="not compared"):
                assert len(list(bl.loader(form(ROWS[:60]), batch_size=8, shard=True))) == 4
        dist.barrier()
        if rank == 0:  # While the other has begun, and waits in its first step.
            list(loader)
        steps = train_on(loader)
    return steps, str(refusal(bl.loader, ROWS, batch_size=8, shuffle=True, seed=rank, shard=True))


@pytest.mark.parametrize("form", [list, Replayed])
def test_one_rank_may_make_or_read_a_loader_by_itself(form):
    (first, message), (second, _) = on_ranks(2, look_on_one_rank, form)
    assert sorted(itertools.chain(*first, *second)) == list(range(60))
    assert "differ in seed" in message


def run_unlike(rank, kind, folder):
    def step(model, batch):
        steps.append(1)
        return model(batch["input_ids"])

    model, steps, options, rows = Pooler(128), [], {"keep": "logits"}, ROWS
    with torch.no_grad():
        if kind == "one weight":
            model.embed.weight[17, 5] += 1e-6 * rank
        elif kind == "weights in another order":
            model.embed.weight.copy_(model.embed.weight.roll(rank, 0))
    if kind == "another layer" and rank:
        model.extra = torch.nn.Linear(1, 1)
    rows = SWAPPED if kind == "two rows" and rank else ROWS
    options |= {"two rows": {"sharded": False}, "keep": {"keep": ["logits", "states"][rank]}}.get(kind, {})
    options |= {"sharded": True} if kind == "sharded" and rank else {}
    errors = [refusal(bl.evaluate, model, rows, step=step, out=folder if rank else None, **options)]
    if kind != "out":
        errors.append(refusal(bl.predict, model, rows, step=step, **options))
    return list(map(str, errors)), steps


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("one weight", "embed.weight differs"),
        ("weights in another order", "embed.weight differs"),
        ("another layer", "different weights"),
        ("two rows", "another order"),
        ("keep", "differ in keep"),
        ("sharded", "differ in sharded="),
        ("out", "out="),
    ],
)
def test_runs_that_would_be_a_mix_are_refused_on_every_rank_before_any_step(kind, cause, tmp_path):
    for messages, steps in on_ranks(2, run_unlike, kind, tmp_path):
        assert (all(cause in message for message in messages), steps) == (True, [])


def run_with_drifted_statistics(rank):
    model, inputs = torch.nn.BatchNorm1d(2), torch.randn(6, 2)
    expected, rows = copy.deepcopy(model).eval()(inputs), [{"x": x} for x in inputs]
    model.running_mean += rank
    for dtype in (None, torch.float64):
        assert_close(bl.evaluate(model, rows, keep="output", batch_size=1, dtype=dtype).padded("output"), expected)
    for row in bl.predict(model, rows, batch_size=1):
        assert_close(row["output"], expected[row["row_id"]])
    return model.running_mean.tolist()


def test_buffers_that_drifted_in_training_are_rank_0s_for_the_run_only():
    assert on_ranks(2, run_with_drifted_statistics) == [[0, 0], [1, 1]]


def run_replicas_of_shards(rank):
    torch.manual_seed(rank)
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards"))
    return str(refusal(bl.evaluate, fully_shard(torch.nn.Linear(2, 2), mesh=mesh), [{"x": [1.0, 2.0]}]))


def test_a_shard_is_compared_with_its_replicas():
    assert all("different weights" in message for message in on_ranks(2, run_replicas_of_shards))


def run_shrinking_data(_):
    def step(*_):
        del rows[40:]

    rows = ROWS[:60]
    with mock.patch.object(sharing, "_WINDOW_ROWS_A_RANK", 10):
        return str(refusal(bl.evaluate, None, rows, step=step))


def test_data_that_shrinks_under_a_run_is_refused():
    assert all("had 60 rows, but 40 were run" in message for message in on_ranks(2, run_shrinking_data))


def run_coupled(_, out, failing_row):
    def step(model, batch):
        if batch.row_ids[0] == failing_row and batch.num_rows == 7:
            raise torch.OutOfMemoryError
        return in_batch_negatives(model, batch)

    torch.manual_seed(0)
    with (
        warnings.catch_warnings(),
        mock.patch.object(sharing, "WINDOW_BYTES", 5000),
        contextlib.suppress(bl.BatchError),
    ):
        warnings.filterwarnings("ignore", ".*depends on the batch")
        bl.evaluate(Pooler(), iter(token_rows(random_lengths(60))), step=step, batch_size=7, out=out)


def test_a_loss_that_compares_rows_has_the_same_batches_on_ranks_whose_windows_end_early_and_after_a_resume(tmp_path):
    on_ranks(2, run_coupled, tmp_path, 49)
    on_ranks(2, run_coupled, tmp_path, None)
    torch.manual_seed(0)
    results, expected = (
        bl.Results.open(tmp_path),
        plain_batches(in_batch_negatives, Pooler(), token_rows(random_lengths(60)), 7),
    )
    assert 0 < results.stats["resumed_rows"] < 60
    assert results.metrics["loss"] == pytest.approx(expected, rel=1e-5)


def overwrite(rank, out, keep):
    with contextlib.suppress(bl.BatchError):
        job.evaluate(out, data=job.ROWS[20:50], keep=keep, overwrite=True)


def test_ranks_replace_an_old_run_only_with_rows(tmp_path):
    job.evaluate(tmp_path, data=job.ROWS[:20])
    before = sorted(tmp_path.iterdir())
    on_ranks(2, overwrite, tmp_path, ["nmae"])
    assert (sorted(tmp_path.iterdir()), len(bl.Results.open(tmp_path))) == (before, 20)
    on_ranks(2, overwrite, tmp_path, ["name"])
    assert list(bl.Results.open(tmp_path).column("name")) == [row["name"] for row in job.ROWS[20:50]]
    assert not [file for file in before if file.suffix == ".arrow" and file.exists()]
