import random
import time
import warnings
from unittest import mock

import pyarrow as pa
import pytest
import torch
import torchmetrics
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

import batchloom as bl
from batchloom.distributed.models import without_ddp
from batchloom.distributed.ranks import Ranks
from batchloom.running.inputs import sharing
from tests.distributed.ranks import on_ranks, refusal
from tests.results import job
from tests.support import (
    VOCAB,
    Pooler,
    a_class,
    a_target,
    alone,
    assert_close,
    leaking_late,
    plain,
    random_lengths,
    tiny,
    token_rows,
    wide_rows_last,
)


def echo(_, batch):
    return {"logits": torch.nn.functional.one_hot(batch["guess"], 2).float()}


def counted_once(_, number, form):
    rows = [{"guess": int(n == 0), "label": 1, "n": n} for n in range(number)]
    metrics = {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=2)}
    results = bl.evaluate(None, form(rows), step=echo, keep=["n"], metrics=metrics, batch_size=2)
    own = [row["row_id"] for row in bl.predict(None, form(rows), step=echo, batch_size=2)]
    return results.metrics.get("accuracy"), plain(results.column("n")), own


@pytest.mark.parametrize("size", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", [list, iter])
def test_every_row_counts_once_and_comes_in_order(size, form):
    for number in range(10):
        found = on_ranks(size, counted_once, number, form)
        assert [each[:2] for each in found] == [
            (pytest.approx(1 / number) if number else None, list(range(number)))
        ] * size
        assert sorted(row for each in found for row in each[2]) == list(range(number))
        assert all(each[2] == sorted(each[2]) for each in found)


def predicted_ids(_):
    rows = token_rows(random_lengths(30))
    return [row["row_id"] for row in bl.predict(Pooler(), rows, keep=["logits"], batch_size=3)]


def test_each_rank_predicts_in_input_order_though_its_batches_go_by_length():
    first, second = on_ranks(2, predicted_ids)
    assert (first, second, sorted(first + second)) == (sorted(first), sorted(second), list(range(30)))


def uneven_streams(rank, sharded):
    rows = iter([{"x": x} for x in [[10, 12, 13], [11], []][rank]])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = bl.evaluate(None, rows, step=lambda _, batch: batch["x"], keep=["output"], sharded=sharded)
    return results.padded("output").tolist(), sum("sharded=True" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("sharded", [None, True])
def test_uneven_streams_end(sharded):
    assert on_ranks(3, uneven_streams, sharded) == [([10, 11, 12, 13], sharded is None)] * 3


def failing_on_one_rank(rank, place, lazily):
    def fail(at):
        if (rank, at) == (1, place):
            raise OSError("the cable is cut")

    def rows():
        for n in range(4000):
            if n == 300:
                fail("data")
            yield {"x": n}

    def step(_, batch):
        fail("step")
        time.sleep(0.05 * (place == "step"))
        return batch["x"]

    started, options = time.monotonic(), {"step": step, "batch_size": 1 if place == "step" else 100}
    if lazily:
        error = refusal(lambda: list(bl.predict(None, rows(), **options)))
    else:
        error = refusal(bl.evaluate, None, rows(), metrics={"m": lambda _: fail("metric")}, **options)
    return str(error), time.monotonic() - started, bl.gather([rank])


@pytest.mark.parametrize(
    ("place", "lazily"), [("step", False), ("data", False), ("metric", False), ("step", True), ("data", True)]
)
def test_one_ranks_failure_is_every_ranks_and_the_group_goes_on(place, lazily):
    for message, seconds, afterwards in on_ranks(3, failing_on_one_rank, place, lazily):
        assert "on rank 1" in message
        assert "OSError: the cable is cut" in message
        assert (seconds < 20, afterwards) == (True, [0, 1, 2])


def drawn(rank, size, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, rows = (
        Pooler(rng.randint(1, 6)),
        token_rows(random_lengths(rng.randint(1, 40), 9, seed), seed, label=a_class, name=lambda _, n: str(n)),
    )
    forms = {
        "list": rows,
        "table": pa.Table.from_pylist(rows),
        "stream": iter(rows),
        "parts": iter(rows[rank::size]),
        "list parts": rows[rank::size],
    }
    form = rng.choice(list(forms))
    metrics = {
        "accuracy": torchmetrics.Accuracy("multiclass", num_classes=3),
        **rng.choice([{}, {"agreement": job.Agreement()}]),
    }
    options = {
        **rng.choice([{}, {"max_tokens": rng.randint(1, 40)}, {"batch_size": rng.randint(1, 5)}]),
        "num_workers": int(seed == 7),
    }
    with mock.patch.multiple(sharing, _WINDOW_ROWS_A_RANK=rng.randint(1, 9), STREAM_WINDOW_ROWS=rng.randint(1, 9)):
        results = bl.evaluate(
            model, forms[form], keep=["states", "name"], metrics=metrics, sharded="parts" in form or None, **options
        )

    expected = [alone(model, {"input_ids": row["input_ids"]}) for row in rows]
    assert_close(results.column("states"), [outputs["states"][0] for outputs in expected])
    assert results.column("name") == [row["name"] for row in rows]
    chances = torch.cat([outputs["logits"] for outputs in expected]).softmax(1)
    own = chances[range(len(rows)), [row["label"] for row in rows]]
    reference = {"loss": -own.log().mean(), "accuracy": (own == chances.amax(1)).float().mean(), "agreement": own.sum()}
    assert results.metrics == pytest.approx({name: reference[name].item() for name in ("loss", *metrics)}, rel=1e-5)
    return results.metrics


@pytest.mark.parametrize("size", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_any_number_of_ranks_equals_the_one_row_reference(size):
    for seed in range(10):
        first, *others = on_ranks(size, drawn, size, seed)
        assert all(metrics == first for metrics in others), seed


def tokens_seen(_):
    seen = []
    rows = token_rows([200] * 4 + [2] * 400)
    bl.evaluate(None, rows, step=lambda _, batch: seen.append(batch["input_ids"].numel()), max_tokens=200)
    return sum(seen)


def test_work_is_balanced_by_tokens():
    assert on_ranks(2, tokens_seen) == [800, 800]


def mistaken(rank, kind):
    rows, options = [{"x": 1, "y": 1}] * 600, {"batch_size": 300}
    if kind == "lengths":
        rows = rows[rank:]
    elif kind == "the last row":
        rows = [*rows, {"x": rank, "y": 1}]
    elif kind == "late":
        rows = iter([*rows, {"x": rank, "y": 1}])
    elif kind == "options":
        options = {"batch_size": 2 + rank}
    elif kind == "a field":
        rows = rows[:300] + [{"x": 1}] * 300
    return str(refusal(bl.evaluate, None, rows, step=lambda *_: None, **options))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("lengths", "different data"),
        ("the last row", "different data"),
        ("late", "streams differ"),
        ("options", "different batches"),
        ("a field", "'y', dataset row 300"),
    ],
)
def test_ranks_that_would_lose_or_skip_rows_are_stopped(kind, cause):
    assert all(cause in message for message in on_ranks(2, mistaken, kind))


def own_evaluation(rank):
    metrics = {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=2)}
    return (
        rank
        or bl.evaluate(None, [{"guess": 1, "label": 1}], step=echo, metrics=metrics, distributed=False).metrics[
            "accuracy"
        ]
    )


def test_one_rank_can_evaluate_by_itself():
    assert on_ranks(2, own_evaluation) == [1.0, 1]


def under_ddp(rank):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
    wrapped, inputs = torch.nn.parallel.DistributedDataParallel(model), torch.randn(3, 2)
    wrapped(inputs + rank).sum().backward()
    results = bl.evaluate(wrapped, [{"x": x} for x in inputs], keep=["output"], batch_size=1)
    assert_close(results.padded("output"), model.eval()(inputs))
    wrapped.train()(inputs).sum().backward()
    return results.padded("output").tolist()


def test_a_ddp_model_runs_with_rank_0s_buffers_and_trains_on():
    first, second = on_ranks(2, under_ddp)
    assert first == second


def sharded_model(family, size, as_trainer=False, **options):
    model = tiny(family, "ForSeq2SeqLM" if family == "t5" else "ForCausalLM")
    mesh = init_device_mesh("cpu", (size,))
    for module in [module for module in model.modules() if type(module).__name__.endswith(("Block", "DecoderLayer"))]:
        fully_shard(module, mesh=mesh, **options)
    if as_trainer:  # It shards the last norm and the head as one, and makes `generate` gather the root.
        fully_shard([model.model.norm, model.lm_head], mesh=mesh, reshard_after_forward=False)
    fully_shard(model, mesh=mesh, **options)
    if as_trainer:
        register_fsdp_forward_method(model, "generate")
    return model


def under_fsdp(_, size, family, options, number):
    whole, model = (
        tiny(family, "ForSeq2SeqLM" if family == "t5" else "ForCausalLM"),
        sharded_model(family, size, **options),
    )
    rows = token_rows(random_lengths(number, 9), **({"labels": a_target} if family == "t5" else {}))
    collator = bl.Collator(objective=bl.Seq2Seq() if family == "t5" else bl.CausalLM())
    for run in (
        {"step": bl.Generate(5, eos_token_id=list(range(2, 60, 4))), "keep": ["sequences"]},
        {"step": bl.Generate(2, num_beams=2), "keep": ["sequences"]},
        {"keep": ["token_log_probs"]},
    ):
        found = bl.evaluate(model, rows, collator, max_tokens=30, **run)
        expected = bl.evaluate(whole, rows, collator, batch_size=1, distributed=False, **run)
        assert_close(list(found), list(expected))
        assert found.metrics == pytest.approx(expected.metrics, rel=1e-5)
    assert sum(bl.gather(len(list(bl.predict(model, rows, collator, keep=["logits"], max_tokens=20))))) == number

    def assert_trains():
        for each in (model, whole):
            each(**collator(rows)).loss.backward()
        found = [weight.grad.full_tensor() for weight in model.parameters()]
        assert_close(found, [weight.grad for weight in whole.parameters()], 1e-4)

    assert_trains()
    error = refusal(bl.evaluate, model, [*rows, {**rows[0], "input_ids": [VOCAB]}], collator, max_tokens=30)
    assert_trains()
    return error.row


@pytest.mark.parametrize(
    ("size", "number", "options"),
    [
        (2, 9, {}),
        (3, 1, {"reshard_after_forward": True}),
        pytest.param(2, 9, {"reshard_after_forward": True}, marks=pytest.mark.slow),
        pytest.param(2, 5, {"reshard_after_forward": False}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_an_fsdp_model_scores_generates_names_a_bad_row_and_trains_on(size, number, options, family):
    assert on_ranks(size, under_fsdp, size, family, options, number) == [number] * size


@pytest.mark.parametrize("number", [1, 9])
def test_so_does_one_that_is_sharded_as_the_trainer_does_it(number):
    assert on_ranks(2, under_fsdp, 2, "llama", {"as_trainer": True}, number) == [number] * 2


def to_folder(rank, size, out, form, limit):
    data = {"list": job.ROWS, "stream": iter(job.ROWS), "parts": iter(job.ROWS[rank::size])}[form]
    step, sent = job.Step(limit if rank == size - 1 else None, RuntimeError), []

    def exchange(ranks, parts, real=Ranks.exchange):
        sent.append(sum(map(len, parts)))
        return real(ranks, parts)

    with mock.patch.object(Ranks, "exchange", exchange):
        if limit is not None:
            refusal(job.evaluate, out, step, data, sharded=form == "parts")
            return step.seen, None, sum(sent)
        return step.seen, job.evaluate(out, step, data, sharded=form == "parts"), sum(sent)


@pytest.mark.parametrize(
    ("form", "before", "after"), [("list", 2, 3), ("list", 3, 1), ("stream", 1, 2), ("parts", 2, 2)]
)
def test_a_folder_resumes_on_another_number_of_ranks_and_no_outputs_travel(tmp_path, form, before, after):
    runs = on_ranks(before, to_folder, before, tmp_path, form, 60) + on_ranks(
        after, to_folder, after, tmp_path, form, None
    )
    job.assert_ran([row for seen, _, _ in runs for row in seen], range(len(job.ROWS)), resumes=after)
    expected = job.evaluate()
    for results in [bl.Results.open(tmp_path), *(results for _, results, _ in runs[before:])]:
        assert [plain(list(results.column(name))) for name in ("logits", "name")] == [
            plain(expected.column(name)) for name in ("logits", "name")
        ]
        torch.testing.assert_close(results.padded("loss"), expected.padded("loss"), equal_nan=True)
        assert results.metrics == pytest.approx(expected.metrics)
    assert sum(sent for _, _, sent in runs) < 40 * len(job.ROWS) + 8000


def to_own_folder(rank, root):
    step = job.Step()
    return str(refusal(job.evaluate, root / str(rank), step)), step.seen


def test_a_folder_that_is_not_shared_is_refused_before_any_step(tmp_path):
    job.evaluate(tmp_path / "1")
    for message, seen in on_ranks(2, to_own_folder, tmp_path):
        assert ("ranks [1] do not see the folder" in message, seen) == (True, [])


def with_another_part(rank, out):
    job.evaluate(out, data=iter([] if rank else job.ROWS[:5]), sharded=True)
    return str(refusal(job.evaluate, out, data=iter(job.ROWS[5:7] if rank else job.ROWS[:5]), sharded=True))


def test_a_part_of_which_nothing_is_stored_cannot_change_and_renumber_the_others(tmp_path):
    assert all("how many rows each rank has" in message for message in on_ranks(2, with_another_part, tmp_path))


def ddp_within_a_group(rank):
    model, group = torch.nn.BatchNorm1d(2), torch.distributed.new_group([1, 2])
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    model.running_mean.fill_(rank)
    if rank:
        without_ddp(wrapped, together=True, group=group)
    return model.running_mean[0].item()


def test_a_ddp_model_does_not_wait_for_ranks_outside_the_group():
    assert on_ranks(3, ddp_within_a_group) == [0, 1, 1]


def failing_in_the_check_of_packing(rank):
    model = sharded_model("gpt2", 2)
    if rank == 1:
        model.transformer.h[0].mlp.register_forward_pre_hook(lambda *_: 1 / 0)
    return str(refusal(bl.evaluate, model, token_rows([3, 4]), bl.Collator(pack=True)))


def test_a_rank_that_fails_in_the_check_of_packing_does_not_leave_the_others_gathering_weights():
    assert all("on rank 1" in message for message in on_ranks(2, failing_in_the_check_of_packing))


def failing_late(rank, size, form, out):
    rows = wide_rows_last(300)
    data = {"list": rows, "stream": iter(rows), "parts": iter(rows[rank::size])}[form]
    metrics = {"mean": torchmetrics.MeanAbsoluteError()}
    options = {"step": leaking_late, "keep": "logits", "batch_size": 20, "sharded": form == "parts"}
    with (
        mock.patch.multiple(sharing, _WINDOW_ROWS_A_RANK=40, STREAM_WINDOW_ROWS=40),
        pytest.warns(bl.BatchWarning, match="batching changes") as caught,
    ):
        results = bl.evaluate(None, data, metrics=metrics, out=out, **options)
    return results.padded("logits")[:, 0].tolist(), results.metrics["mean"], results.stats["batching"], len(caught)


@pytest.mark.parametrize("form", ["list", "stream", "parts"])
@pytest.mark.parametrize(("size", "stores"), [(2, False), (3, True)])
def test_one_ranks_late_failure_makes_every_rank_redo_its_rows(size, stores, form, tmp_path):
    lengths = [len(row["input_ids"]) for row in wide_rows_last(300)]
    expected = (lengths, pytest.approx(sum(lengths) / 300), "equal shapes", 1)
    assert on_ranks(size, failing_late, size, form, tmp_path if stores else None) == [expected] * size


def predicting_with_a_leak(_):
    with pytest.warns(bl.BatchWarning, match="batching changes"):
        rows = bl.predict(None, wide_rows_last(100), step=leaking_late, batch_size=20)
        return [(row["row_id"], row["logits"].item()) for row in rows]


def test_no_rank_predicts_a_row_from_a_rung_that_another_finds_wrong():
    first, second = on_ranks(2, predicting_with_a_leak)
    assert sorted(first + second) == list(enumerate(len(row["input_ids"]) for row in wide_rows_last(100)))


def measuring_in_seconds(_):
    sizes, rows = [], [{"x": [float(n)] * 1000, "seconds": 1.9} for n in range(60)]

    def step(_, batch):
        sizes.append(batch.num_rows)
        return {"first": batch["x"][:, 0]}

    options = {"keep": ["first"], "axes": {"first": ("row",)}, "check": False, "max_tokens": 19, "lengths": "seconds"}
    with mock.patch.object(sharing, "WINDOW_BYTES", 20 * 32200):
        results = bl.evaluate(None, iter(rows), step=step, **options)
    return plain(results.column("first")), sizes


def test_ranks_share_fractional_lengths_and_windows_that_end_at_their_bytes():
    assert on_ranks(2, measuring_in_seconds) == [(list(range(60)), [10] * 3)] * 2
