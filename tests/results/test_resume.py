"""A folder is taken up by a run that does the same, however it is written, and by no other."""

import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import peft
import pyarrow as pa
import pytest
import torch
from accelerate import cpu_offload

import batchloom as bl
from batchloom.running.output import fingerprint, samples
from tests.support import Pooler, assert_close, random_lengths, tiny, token_rows, word_tokenizer

ROWS = token_rows(random_lengths(24))


def assert_refused(out, run, cause="another evaluation"):
    before = {file.name: file.read_bytes() for file in out.iterdir()}
    with pytest.raises(bl.BatchError, match=cause):
        run()
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_another_adapter_or_none_is_refused(tmp_path, dtype):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny("llama", "ForCausalLM"), config, "a")
    model.add_adapter("b", config)
    model.to(dtype)

    def run():
        return bl.evaluate(model, ROWS, bl.Collator(objective=bl.CausalLM()), batch_size=4, out=tmp_path)

    first = run().metrics
    with model.disable_adapter():
        assert_refused(tmp_path, run, "adapters")
    model.set_adapter("b")
    assert_refused(tmp_path, run, "adapters")
    model.set_adapter("a")
    assert run().metrics == first
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        assert_refused(tmp_path, run, "what it computes: the loss")


def scaled_by(read):
    @torch.no_grad()
    def step(model, batch):
        return model(**batch)["logits"] * read()

    return step


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", ["body", "attribute", "array", "hook"])
def test_a_step_that_does_something_else_is_refused(tmp_path, change, dtype, form):
    model, args, array = Pooler(), SimpleNamespace(temperature=1.0), np.ones(1)
    step = scaled_by(lambda: args.temperature * float(array[0]))

    def run():
        return bl.evaluate(model, form(ROWS), step=step, keep="output", dtype=dtype, batch_size=4, out=tmp_path)

    run()
    if change == "body":
        step = scaled_by(lambda: 1.05)
    elif change == "attribute":
        args.temperature = 1.05
    elif change == "array":
        array[0] = 1.05
    else:
        model.head.register_forward_hook(lambda _, __, logits: logits * 1.05)
    assert_refused(tmp_path, run, "what it computes: output of dataset row")


def test_a_step_that_is_written_otherwise_but_does_the_same_resumes(tmp_path):
    model, calls = Pooler(), []
    bl.evaluate(model, ROWS, step=scaled_by(lambda: 2), keep="output", out=tmp_path)

    def doubled(model, batch):
        calls.append(1)
        logits = model(**batch)["logits"]
        return logits + logits

    assert bl.evaluate(model, ROWS, step=doubled, keep="output", out=tmp_path).stats["resumed_rows"] == len(ROWS)


def test_half_precision_resumes_with_other_batches(tmp_path):
    model = tiny("bert", "ForTokenClassification", hidden_size=128).bfloat16()
    bl.evaluate(model, ROWS, keep="logits", batch_size=7, out=tmp_path)
    assert bl.evaluate(model, ROWS, keep="logits", batch_size=2, out=tmp_path).stats["resumed_rows"] == len(ROWS)


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("budget", [{"batch_size": 3}, {"max_tokens": 200}])
def test_a_small_change_in_half_precision_is_refused_with_other_batches_too(tmp_path, budget, form):
    options = {"keep": "output", "dtype": torch.bfloat16, "out": tmp_path}
    model = Pooler()
    bl.evaluate(model, form(ROWS), step=scaled_by(lambda: 1), batch_size=7, **options)
    changed = {"step": scaled_by(lambda: 1.03), **budget, **options}
    assert_refused(tmp_path, lambda: bl.evaluate(model, form(ROWS), **changed), "what it computes")


def rounding_by_the_batch(model, batch):
    """As kernels in half precision do, it turns near ties by the batch's shape."""
    logits = model(**batch)["logits"]
    return {"logits": logits, "class": (logits[:, 0] + batch.num_rows) // 2 % 2 > 0}


def mean_over_padding(model, batch):
    return {"logits": model(batch["input_ids"])["states"].mean(1)}


@pytest.mark.parametrize("form", [list, iter, lambda rows: iter([pa.Table.from_pylist(rows)])])
@pytest.mark.parametrize("sizes", [(5, 5), (5, 2), (2, 9)])
@pytest.mark.parametrize(("step", "keep"), [(mean_over_padding, "logits"), (rounding_by_the_batch, "class")])
def test_results_that_depend_on_their_batch_resume_unchecked(tmp_path, step, keep, sizes, form):
    model, options = Pooler().bfloat16(), {"step": step, "keep": keep, "check": False, "out": tmp_path}
    first = bl.evaluate(model, form(ROWS), batch_size=sizes[0], **options).padded(keep)
    again = bl.evaluate(model, form(ROWS), batch_size=sizes[1], **options)
    assert again.stats["resumed_rows"] == len(ROWS)
    assert torch.equal(again.padded(keep), first)


def test_rows_of_a_model_that_sees_its_padding_resume_under_another_multiple(tmp_path):
    model, rows = Pooler(), token_rows([5] * 6)
    first = bl.evaluate(model, rows, step=mean_over_padding, keep="logits", out=tmp_path).padded("logits")
    again = bl.evaluate(model, rows, bl.Collator(multiple_of=4), step=mean_over_padding, keep="logits", out=tmp_path)
    assert again.stats["resumed_rows"] == len(rows)
    assert torch.equal(again.padded("logits"), first)


def test_each_stored_batch_is_held_to_the_last_bit_only_on_the_machine_that_made_it(tmp_path, monkeypatch):
    def run(machine, rounding):
        monkeypatch.setattr(fingerprint, "_machine", lambda _: machine)
        return bl.evaluate(model, ROWS, step=scaled_by(lambda: rounding), keep="output", out=tmp_path)

    model = Pooler().bfloat16()
    run("one", 1)
    assert [run("another", 1.02).stats["resumed_rows"] for _ in range(2)] == [len(ROWS)] * 2
    assert_refused(tmp_path, lambda: run("one", 1.02), "what it computes")
    assert_refused(tmp_path, lambda: run("another", 2), "another machine")


def test_half_precision_resumes_with_and_without_packing(tmp_path):
    model = tiny("llama", "ForCausalLM").bfloat16()
    for pack in (False, True):
        collator = bl.Collator(objective=bl.CausalLM(), pack=pack)
        results = bl.evaluate(model, token_rows([9] * 12), collator, keep="log_prob", max_tokens=36, out=tmp_path)
    assert (results.stats["resumed_rows"], results.stats["batching"]) == (12, "padded")  # As the rows really ran.


DECISIONS = {
    "flags": lambda flags: flags,
    "floats": lambda flags: flags.float(),
    "text": lambda flags: ["high" if flag else "low" for flag in flags],
}


def above(threshold, scores, form="flags", seen=None):
    def step(_, batch):
        if seen is not None:
            seen.extend(batch.row_ids)
        return {"decision": DECISIONS[form](scores[batch.row_ids] > threshold), "score": scores[batch.row_ids]}

    return {"step": step, "keep": ["decision", "score"], "check": False}


@pytest.mark.parametrize("form", DECISIONS)
@pytest.mark.parametrize("source", [list, iter])
def test_another_threshold_is_refused_though_it_changes_one_row(tmp_path, source, form):
    rows, scores = token_rows(random_lengths(200)), torch.linspace(0, 1, 200)
    bl.evaluate(None, source(rows), **above(0.5, scores, form), batch_size=4, out=tmp_path)
    changed = {**above(0.505, scores, form), "batch_size": 4, "out": tmp_path}
    assert_refused(tmp_path, lambda: bl.evaluate(None, source(rows), **changed), "decision of dataset row 100")


def test_of_many_stored_rows_a_share_is_computed_again_and_it_has_the_rare_values(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "_MANY_ROWS", 8)
    rows, scores, seen = token_rows(random_lengths(1000)), torch.full((1000,), 0.25), []
    scores[617] = 0.6
    options = {"batch_size": 4, "axes": {"decision": ("row",), "score": ("row",)}, "out": tmp_path}
    bl.evaluate(None, rows, **above(0.5, scores), **options)
    bl.evaluate(None, rows, **above(0.55, scores, seen=seen), **options)
    assert len(seen) == 20
    assert_refused(tmp_path, lambda: bl.evaluate(None, rows, **above(0.7, scores), **options), "dataset row 617")


def test_a_random_choice_is_not_taken_for_a_change(tmp_path):
    options = {"step": lambda _, batch: torch.rand(batch.num_rows) > 0.5, "keep": "output", "check": False}
    bl.evaluate(None, ROWS, **options, out=tmp_path)
    for seed in range(1, 6):
        torch.manual_seed(seed)
        with pytest.warns(bl.BatchWarning, match="'output' is random"):
            bl.evaluate(None, ROWS, **options, out=tmp_path)


def test_a_random_step_resumes_aloud(tmp_path):
    options = {
        "step": lambda _, batch: torch.rand(batch.num_rows, 9),
        "keep": "output",
        "check": False,
        "out": tmp_path,
    }
    first = bl.evaluate(None, ROWS, **options).padded("output")
    torch.manual_seed(1)
    with pytest.warns(bl.BatchWarning, match="'output' is random"):
        assert_close(bl.evaluate(None, ROWS, **options).padded("output"), first, 0)


def test_another_tokenizer_is_refused(tmp_path):
    model, tokenizer = tiny("gpt2", "ForCausalLM"), word_tokenizer()

    def run():
        return bl.evaluate(model, ROWS, bl.Collator(tokenizer), step=bl.Generate(3), keep="text", out=tmp_path)

    run()
    tokenizer.backend_tokenizer.decoder = None
    assert_refused(tmp_path, run, "what it computes: text")
    tokenizer = word_tokenizer()
    tokenizer.add_tokens("rare")
    assert_refused(tmp_path, run, "tokenizer")


def test_an_offloaded_weight_counts_even_if_few_rows_use_it(tmp_path):
    def run(change, offloads=True):
        model = tiny("bert")
        with torch.no_grad():
            model.embeddings.word_embeddings.weight[3] += change
        model = cpu_offload(model, torch.device("cpu")) if offloads else model
        return bl.evaluate(model, ROWS, keep="pooler_output", out=tmp_path)

    run(0)
    assert_refused(tmp_path, lambda: run(1), "the weights")
    assert run(0, offloads=False).stats["resumed_rows"] == len(ROWS)


def test_an_option_that_a_later_release_adds_does_not_make_another_evaluation(tmp_path, monkeypatch):
    def run(field):
        return bl.evaluate(model, ROWS, bl.Collator(fields={"input_ids": field}), keep="logits", out=tmp_path)

    model = Pooler()
    run(bl.Field(pad=1))
    later = dataclasses.make_dataclass("Field", [("fill", str, "pad")], bases=(bl.Field,), frozen=True, kw_only=True)
    monkeypatch.setattr(fingerprint, "DEFAULT_FIELD", later())
    assert run(later(pad=1)).stats["resumed_rows"] == len(ROWS)
    assert_refused(tmp_path, lambda: run(later(pad=1, fill="edge")), "fields.input_ids.fill")


def test_the_fingerprint_holds_plain_settings(tmp_path):
    collator = bl.Collator(objective=bl.CausalLM(), fields={"input_ids": bl.Field(pad=1)})
    bl.evaluate(tiny("gpt2", "ForCausalLM"), ROWS, collator, keep="loss", out=tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    settings = manifest["fingerprint"]["settings"]
    assert (manifest["version"], settings["keep"], settings["fields"]) == (2, ["loss"], {"input_ids": {"pad": 1}})
    assert settings["objective"] == {"CausalLM": {"completion_mask": "completion_mask"}}
