"""What commit 3e35146 stored opens whole and resumes. The fixtures are that commit's own files."""

import itertools
import json
import shutil
import warnings

import pytest
import torch
import transformers as tf

import batchloom as bl
from tests.stored import jobs
from tests.support import alone, assert_close, plain

WRITTEN_WITH = json.loads((jobs.FOLDER / "gpt2/config.json").read_text())["transformers_version"]
same_transformers = pytest.mark.skipif(
    tf.__version__ != WRITTEN_WITH, reason="version 1 digests the config, whose keys change with transformers"
)


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(jobs.FOLDER / name, tmp_path / name)


def test_every_kind_of_value_opens_whole():
    results = bl.Results.open(jobs.FOLDER / "every-kind")
    assert plain(list(results)) == [
        {
            "layers": [[[1.5, 131072.0]] * n] * 2,
            "pairs": [[a == b for b in range(n)] for a in range(n)],
            "name": f"é{n}",
            "info": {"tags": ["a"] * n},
            "loss": float(n),
        }
        for n in (2, 1, 3)
    ]
    assert (results[0]["layers"][1].dtype, results[0]["pairs"].dtype) == (torch.bfloat16, torch.bool)
    assert results.metrics == {"loss": 2.0, "rows": 3}


def test_a_finished_folder_holds_each_rows_own_results():
    results, model = bl.Results.open(jobs.FOLDER / "finished"), jobs.pooler()
    expected = [alone(model, {"input_ids": row["input_ids"]}) for row in jobs.ROWS]
    assert_close(list(results.column("states")), [outputs["states"][0] for outputs in expected])
    assert results.column("name") == [row["name"] for row in jobs.ROWS]
    logits = torch.cat([outputs["logits"] for outputs in expected])
    labels = torch.tensor([row["label"] for row in jobs.ROWS])
    loss, accuracy = torch.nn.functional.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()
    assert results.metrics == pytest.approx({"loss": loss.item(), "accuracy": accuracy.item()})


def test_a_finished_folder_is_taken_up_whole(copy_of):
    results = jobs.classify(copy_of("finished"))
    assert results.stats["resumed_rows"] == len(jobs.ROWS)
    assert plain(list(results)) == plain(list(bl.Results.open(jobs.FOLDER / "finished")))


@pytest.mark.parametrize(
    "name",
    [
        "half-classify",
        "half-stream",
        "half-teacher",
        pytest.param("half-perplexity", marks=same_transformers),
        pytest.param("half-generate", marks=same_transformers),
    ],
)
def test_a_half_finished_folder_resumes(name, copy_of):
    out, job = copy_of(name), jobs.HALF_FINISHED[name]
    stored = len(bl.Results.open(out, partial=True))
    resumed, unbroken = job(out), job(None)
    assert 0 < resumed.stats["resumed_rows"] == stored < len(resumed)
    for results in (resumed, bl.Results.open(out), job(out)):
        assert results.metrics == pytest.approx(unbroken.metrics, rel=1e-5)
        for column in set(unbroken.names) - {"name"}:
            assert_close(list(results.column(column)), unbroken.column(column))


@same_transformers
def test_a_half_finished_command_resumes(copy_of, tmp_path):
    out = copy_of("half-command")
    stored = len(bl.Results.open(out, partial=True))
    resumed, unbroken = (json.loads(jobs.command(folder).stdout) for folder in (out, tmp_path / "unbroken"))
    assert (resumed["resumed_rows"], resumed["rows"]) == (stored, len(jobs.ROWS))
    assert resumed["metrics"] == pytest.approx(unbroken["metrics"])
    assert_close(bl.Results.open(out).padded("logits"), bl.Results.open(tmp_path / "unbroken").padded("logits"))


def test_a_loader_state_resumes_with_the_rest_of_its_epoch():
    saved, batches = json.loads((jobs.FOLDER / "loader.json").read_text()), jobs.loader()
    batches.load_state_dict(saved["state"])
    assert [batch.row_ids for batch in batches] == saved["rest"] != []


@pytest.mark.parametrize("name", jobs.MISMEASURED)
def test_a_loader_state_resumes_with_its_own_batches_where_rows_are_now_measured_otherwise(name):
    saved, make = json.loads((jobs.FOLDER / "mismeasured.json").read_text())[name], jobs.MISMEASURED[name]
    first, second, new = make(), make(), make()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        first.load_state_dict(saved["state"])
        rows = jobs.rows_in(itertools.islice(first, 2))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert rows + jobs.rows_in(second) == saved["rest"]
    assert any("earlier batchloom" in str(warning.message) for warning in seen) == ("stream" not in name)
    new.set_epoch(2)
    assert jobs.rows_in(new)[3:] != saved["rest"]


def test_after_a_state_of_version_1_a_loader_keeps_its_length_and_a_stream_gets_right_batches_in_the_next_epoch():
    saved = json.loads((jobs.FOLDER / "mismeasured.json").read_text())
    stored, stream, new = (jobs.MISMEASURED[f"a column{form}"]() for form in ("", " in a stream", " in a stream"))
    with pytest.warns(bl.BatchWarning, match="earlier batchloom"):
        stored.load_state_dict(saved["a column"]["state"])
    stream.load_state_dict(saved["a column in a stream"]["state"])
    for batches in (stored, stream, new):
        batches.set_epoch(3)
    assert len(stored) == 3 + len(saved["a column"]["rest"])
    assert jobs.rows_in(stream) == jobs.rows_in(new)


def test_a_loader_state_of_other_lengths_is_still_refused():
    state = json.loads((jobs.FOLDER / "loader.json").read_text())["state"]
    with pytest.raises(bl.BatchError, match="lengths_checksum"):
        bl.loader(jobs.ROWS[::-1], max_tokens=30, shuffle=True, seed=3).load_state_dict(state)


def test_a_resumed_folder_is_of_version_2(copy_of):
    jobs.classify(out := copy_of("half-classify"))
    assert json.loads((out / "manifest.json").read_text())["version"] == 2


def test_rows_that_were_stored_wrong_are_computed_again(copy_of):
    model, out = jobs.pooler(), copy_of("half-leaking")
    with pytest.warns(bl.BatchWarning, match="batching changes"):
        jobs.mean_over_padding(out)
    expected = [alone(model, {"input_ids": row["input_ids"]})["states"][0].mean(0) for row in jobs.ROWS]
    assert_close(list(bl.Results.open(out).column("output")), expected)


@pytest.mark.parametrize(
    ("name", "job", "cause"),
    [
        ("half-classify", lambda out: jobs.classify(out, jobs.ROWS[::-1]), "the data"),
        ("half-stream", lambda out: jobs.classify(out, iter(jobs.ROWS[::-1])), "the data"),
        ("half-classify", lambda out: jobs.classify(out, model=jobs.pooler("teacher")), "the weights"),
        ("half-classify", lambda out: jobs.classify(out, keep=["logits"]), "the options: keep"),
        ("half-teacher", lambda out: jobs.with_a_teacher(out, temperature=3.0), "what it computes"),
        ("half-generate", lambda out: jobs.generate(out, new_tokens=4), "max_new_tokens"),
        ("half-perplexity", lambda out: jobs.perplexity(out, bl.CausalLM("answer")), "completion_mask"),
    ],
)
def test_another_evaluation_is_refused_and_changes_nothing(name, job, cause, copy_of):
    out = copy_of(name)
    with pytest.raises(bl.BatchError, match=cause):
        job(out)
    files = [{file.name: file.read_bytes() for file in folder.iterdir()} for folder in (out, jobs.FOLDER / name)]
    assert files[0] == files[1]
