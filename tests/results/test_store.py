import contextlib
import gc
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pyarrow as pa
import pytest
import torch
import torchmetrics

import batchloom as bl
from batchloom.results import opening, shard, writer
from tests.results.job import ROWS, Step, assert_ran, evaluate, outcome
from tests.support import Pooler, assert_close, plain, tiny, token_rows, word_tokenizer

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 30000)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "runs" / "a"


def interrupt(out, after=250, **options):
    with pytest.raises(KeyboardInterrupt, match=r"holds \d+ finished rows. Run the same call again"):
        evaluate(out, step := Step(after), **options)
    return step.seen


def shards(out):
    return sorted(out.glob("shard-*"))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    "form", [list, pa.Table.from_pylist, iter, lambda rows: iter(pa.Table.from_pylist(rows).to_batches(70))]
)
def test_an_interrupted_run_resumes_to_the_unbroken_result(out, tmp_path, form):
    seen = interrupt(out, data=form(ROWS)) + interrupt(out, 100, data=form(ROWS))
    resumed = evaluate(out, step := Step(), form(ROWS))
    assert_ran(seen + step.seen, range(len(ROWS)), resumes=2)
    assert resumed.stats["resumed_rows"] == len(set(seen))
    assert outcome(resumed) == outcome(bl.Results.open(out)) == outcome(evaluate(tmp_path / "whole", data=form(ROWS)))
    assert resumed.metrics == pytest.approx(evaluate().metrics)


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("after", [1, 51, 60, 100, 599])
def test_a_resume_repeats_little_wherever_the_run_stopped(out, form, after):
    with contextlib.suppress(KeyboardInterrupt):
        evaluate(out, first := Step(after), form(ROWS))
    evaluate(out, second := Step(), form(ROWS))
    assert_ran(first.seen + second.seen, range(len(ROWS)))


def test_a_run_resumes_with_other_batches_and_from_another_container(out):
    metrics = {"f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"), "rows": len}
    seen = interrupt(out, metrics=metrics)
    resumed = evaluate(
        out, step := Step(), pa.Table.from_pylist(ROWS), metrics=metrics, max_tokens=None, batch_size=7, num_workers=1
    )
    assert_ran(seen + step.seen, range(len(ROWS)))
    assert resumed.metrics == pytest.approx(evaluate(metrics=metrics).metrics)


def test_a_finished_run_computes_only_a_few_rows_again(out):
    first = outcome(evaluate(out))
    assert outcome(evaluate(out, step := Step())) == first
    assert 0 < len(step.seen) <= 8


@pytest.mark.parametrize("objective", [bl.MaskedLM(), None])
def test_a_transformers_model_is_known_again_after_running_and_after_saving(out, tmp_path, objective):
    model = tiny("bert", "ForMaskedLM" if objective else "ForSequenceClassification")
    rows = token_rows([5, 9, 7], **({} if objective else {"label": lambda *_: 1}))
    first = bl.evaluate(
        model, rows, bl.Collator(word_tokenizer(), objective=objective), keep=["hidden_states"], out=out
    )
    model.save_pretrained(tmp_path / "model")
    again = type(model).from_pretrained(tmp_path / "model")
    second = bl.evaluate(
        again, rows, bl.Collator(word_tokenizer(), objective=objective), keep=["hidden_states"], out=out
    )
    assert (second.stats["resumed_rows"], second.metrics) == (3, first.metrics)


def test_an_unfinished_run_opens_only_on_request(out):
    seen = sorted(interrupt(out))
    with pytest.raises(bl.BatchError, match="unfinished"):
        bl.Results.open(out)
    partial, whole = bl.Results.open(out, partial=True), evaluate(keep=["logits", "name"])
    assert (partial.metrics, partial.row_ids, partial.to_arrow()["row_id"].to_pylist()) == ({}, seen, seen)
    assert all(row["name"] == ROWS[row["row_id"]]["name"] for row in partial)
    padded = partial.padded("logits")
    assert torch.equal(padded, whole.padded("logits")[seen, : padded.shape[1]])


def other_weights():
    model = Pooler()
    with torch.no_grad():
        model.head.bias[1] += 1e-6
    return model


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: {"data": [*ROWS[:-1], {**ROWS[-1], "name": "changed"}]}, "the data"),
        (lambda: {"data": [ROWS[1], ROWS[0], *ROWS[2:]]}, "the data"),
        (lambda: {"data": ROWS[:-1]}, "the data"),
        (lambda: {"model": other_weights()}, "the weights"),
        (lambda: {"keep": ["logits"]}, "the options: keep"),
        (lambda: {"dtype": torch.float64}, "the options: dtype"),
        (lambda: {"collator": bl.Collator(max_length=5, overflow="truncate")}, "the options: max_length"),
        (lambda: {"collator": bl.Collator(fields={"labels": bl.Field(pad=0)})}, "the options: fields"),
    ],
)
def test_another_evaluation_is_refused_by_what_differs(out, change, cause):
    interrupt(out, model=Pooler())
    before = contents(out)
    torch.manual_seed(0)
    options = change()
    torch.manual_seed(0)
    with pytest.raises(bl.BatchError, match=f"It differs in {cause}") as caught:
        evaluate(out, **{"model": Pooler(), **options})
    assert sum(f"the {part}" in str(caught.value) for part in ("data", "weights", "options")) == 1
    assert contents(out) == before


@pytest.mark.parametrize("other", [bl.Generate(3), bl.Generate(2, num_beams=2), bl.Generate(2, seed=1)])
def test_other_generation_options_are_refused(out, other):
    model, rows = tiny("gpt2", "ForCausalLM"), token_rows([3, 4])
    for _ in range(2):
        bl.evaluate(model, rows, step=bl.Generate(2), keep=["sequences"], out=out)
    with pytest.raises(bl.BatchError, match="step"):
        bl.evaluate(model, rows, step=other, keep=["sequences"], out=out)


@pytest.mark.parametrize(
    "rows",
    [[*ROWS[:300], ROWS[0], *ROWS[301:512]], ROWS[:256], ROWS[:500], ROWS],
    ids=["changed", "a block short", "short", "long"],
)
def test_a_stream_that_replays_differently_is_refused(out, rows):
    first = outcome(evaluate(out, data=iter(ROWS[:512])))
    with pytest.raises(bl.BatchError, match="the data differs"):
        evaluate(out, data=iter(rows))
    assert outcome(bl.Results.open(out)) == first


def test_overwrite_starts_over(out):
    evaluate(out)
    evaluate(out, data=ROWS[:5], overwrite=True)
    assert (len(bl.Results.open(out)), sum(len(shard.Shard(file).row_ids) for file in shards(out))) == (5, 5)


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_with_other_files_is_left_alone(tmp_path, name, overwrite):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(bl.BatchError):
        evaluate(tmp_path, overwrite=overwrite)
    assert contents(tmp_path) == {name: b'{"mine": 1}'}


def test_a_file_put_beside_the_results_stops_overwriting_but_not_resuming(out):
    interrupt(out)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(bl.BatchError, match=r"notes\.txt"):
        evaluate(out, overwrite=True)
    assert (len(evaluate(out)), (out / "notes.txt").read_text()) == (len(ROWS), "mine")


def test_a_second_writer_in_the_same_process_is_refused(out):
    def step(model, batch):
        with pytest.raises(bl.BatchError, match="another run is writing"):
            evaluate(out, overwrite=True)
        return Step()(model, batch)

    assert len(evaluate(out, step, ROWS[:3])) == 3


def flip(file, place):
    data = bytearray(file.read_bytes())
    data[int(place * len(data))] ^= 4
    file.write_bytes(data)


DAMAGE = {
    "missing": Path.unlink,
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-100]),
    "emptied": lambda file: file.write_bytes(b""),
    "a bit flipped": lambda file: flip(file, 0.6),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("lazily", [False, True])
def test_damage_is_named_the_rest_is_usable_and_resuming_mends_it(out, damage, lazily, monkeypatch):
    expected = outcome(evaluate(out))
    file = shards(out)[2]
    lost = sorted(shard.Shard(file).row_ids.tolist())
    DAMAGE[damage](file)
    if lazily:
        monkeypatch.setattr(opening, "_VERIFY_AT_OPEN_BYTES", 0)
    with pytest.raises(bl.BatchError, match=file.name):
        bl.Results.open(out)[lost[0]]
    with pytest.warns(bl.BatchWarning, match=file.name):
        assert sorted([*bl.Results.open(out, partial=True).row_ids, *lost]) == list(range(len(ROWS)))
    with pytest.warns(bl.BatchWarning, match="recomputing"):
        evaluate(out, step := Step())
    assert_ran(step.seen, lost)
    assert outcome(bl.Results.open(out)) == expected


def test_no_changed_bit_in_any_file_comes_back_as_a_value(out, monkeypatch):
    monkeypatch.setattr(opening, "_VERIFY_AT_OPEN_BYTES", 0)
    expected, rng = outcome(evaluate(out, data=ROWS[:20])), random.Random(0)
    for file in [out / "manifest.json", *out.glob("*.arrow")] * 40:
        flip(file, place := rng.random())
        try:
            assert outcome(bl.Results.open(out)) == expected
        except bl.BatchError:
            pass  # Either is right: a change to the manifest's spacing harms nothing.
        finally:
            flip(file, place)
    assert outcome(bl.Results.open(out)) == expected


def test_shards_of_another_run_are_not_taken_for_this_ones(out, tmp_path):
    interrupt(out)
    evaluate(tmp_path / "other", data=ROWS[::-1])
    for file in shards(tmp_path / "other"):
        shutil.copy(file, out)
    assert evaluate(out).column("name") == [row["name"] for row in ROWS]
    assert all((out / file.name).exists() for file in shards(tmp_path / "other"))


def test_rows_before_a_failing_step_stay(out):
    with pytest.raises(bl.BatchError):
        evaluate(out, step := Step(250, RuntimeError))
    assert bl.Results.open(out, partial=True).row_ids == sorted(step.seen)


def test_writing_overlaps_the_steps(out, monkeypatch):
    writing, stepped, real = threading.Event(), threading.Event(), shard.checksum

    def slow_checksum(file):
        writing.set()
        assert stepped.wait(20), "no step ran while a shard was being written"
        return real(file)

    def step(model, batch):
        if writing.wait(0.01):
            stepped.set()
        return Step()(model, batch)

    monkeypatch.setattr(shard, "checksum", slow_checksum)
    assert len(evaluate(out, step)) == len(ROWS)


def test_an_object_that_needs_pickle_is_refused_on_disk_and_kept_when_spilling(out):
    rows = [{"x": 1, "thing": object()} for _ in range(3)]
    with pytest.raises(bl.BatchError, match="without pickle") as caught:
        bl.evaluate(None, rows, step=lambda *_: None, keep=["thing"], out=out)
    assert caught.value.field == "thing"
    spilled = bl.evaluate(None, rows, step=lambda *_: None, keep=["thing"], memory_limit=0, batch_size=1)
    assert spilled.column("thing") == [row["thing"] for row in rows]


def test_the_temporary_store_lasts_as_long_as_the_results(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    expected = evaluate()
    assert not list(tmp_path.iterdir())
    results = evaluate(memory_limit=5000)
    assert outcome(results) == outcome(expected)
    column = results.column("name")
    del results
    gc.collect()
    assert len(list(tmp_path.glob("*/shard-*"))) > 1
    assert column == expected.column("name")
    del column
    assert not list(tmp_path.iterdir())
    with pytest.raises(KeyboardInterrupt):
        evaluate(step=Step(300), memory_limit=5000)
    assert not list(tmp_path.iterdir())


def test_a_newer_version_is_refused_by_name(out):
    evaluate(out, data=ROWS[:3])
    (out / "manifest.json").write_text(json.dumps({**json.loads((out / "manifest.json").read_text()), "version": 3}))
    for call in (bl.Results.open, evaluate):
        with pytest.raises(bl.BatchError, match="format version 3"):
            call(out)


def test_the_reader_in_the_docs_needs_only_pyarrow(out):
    (code,) = re.findall(r"```python\n(import json.*?)```", (HERE.parents[1] / "docs/results.md").read_text(), re.S)
    results = evaluate(out)
    call = f"print(json.dumps([row.tolist() for row in read({str(out)!r}, 'logits')]))"
    script = f"{code}\n{call}\nimport sys\nassert 'torch' not in sys.modules"
    found = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert found == plain(list(results.column("logits")))


@pytest.mark.slow
def test_a_column_past_2_gib_in_one_batch(out):
    size = 2**30 + 8

    def step(_, batch):
        return batch["n"].to(torch.uint8)[:, None].expand(-1, size)

    bl.evaluate(
        None,
        [{"n": n} for n in (1, 2, 3)],
        step=step,
        keep=["output"],
        axes={"output": ("row", None)},
        check=False,
        out=out,
    )
    last = bl.Results.open(out)[2]["output"]
    assert_close([torch.tensor(len(last)), last.min(), last.max()], [torch.tensor(n) for n in (size, 3, 3)], 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda layer, changed: {
            "model": torch.nn.Sequential(layer, torch.nn.Tanh() if changed else torch.nn.Sigmoid())
        },
        lambda layer, changed: {"model": (lambda used: lambda x: used(x))(torch.nn.Linear(2, 2) if changed else layer)},
        lambda layer, changed: {
            "model": None,
            "step": (lambda used: lambda _, batch: used(input=batch["x"]))(torch.nn.Linear(2, 2) if changed else layer),
        },
    ],
    ids=["another activation", "a function's module", "a step's module"],
)
def test_weights_are_known_wherever_they_are_held(out, make):
    layer, options = torch.nn.Linear(2, 2), {"data": [{"x": [1.0, -2.0]}], "keep": ["output"], "out": out}
    for _ in range(2):
        bl.evaluate(**make(layer, False), **options)
    with pytest.raises(bl.BatchError, match="the weights"):
        bl.evaluate(**make(layer, True), **options)
