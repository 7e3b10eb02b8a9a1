"""Where batching would change a value, the run goes down a rung, says so once, and gives each row its own results."""

import copy
import itertools
import warnings
from contextlib import contextmanager

import pyarrow as pa
import pytest
import torch
import torchmetrics
import transformers as tf

import batchloom as bl
from batchloom.running.inputs import recording
from tests.support import (
    POSITIONS,
    VOCAB,
    Pooler,
    a_class,
    alone,
    assert_close,
    leaking_late,
    plain,
    random_lengths,
    tiny,
    token_rows,
    wide_rows_last,
)

ROWS = token_rows([9, 3, 12, 5])
MIXED = token_rows([9, 4, 17, 6, 12, 5, 17, 8])


@contextmanager
def one_notice(match):
    with pytest.warns(bl.BatchWarning, match=match) as caught:
        yield
    assert [warning.category for warning in caught].count(bl.BatchWarning) == 1


def large_model():
    """It leaves no room for the checks that are optional."""
    return torch.nn.Linear(2**15, 2**15, device="meta")


def step_alone(step, model, rows):
    with torch.no_grad():
        return [step(model, bl.collate([row])) for row in rows]


@pytest.mark.parametrize(
    ("leak", "rung"),
    [
        (lambda states: states.mean(1), "equal shapes"),
        (lambda states: states[:, -1], "equal shapes"),
        (lambda states: states[:, 0] / states.shape[1], "equal shapes"),
        (lambda states: states[:, 0] - states[:, 0].mean(0), "alone"),
    ],
    ids=["mean over padding", "last position", "amount of padding", "other rows"],
)
@pytest.mark.parametrize("run", [bl.evaluate, bl.predict])
def test_a_step_that_sees_its_padding_or_other_rows_is_named_and_cured(leak, rung, run):
    def step(model, batch):
        outputs = model(**batch)
        return {"sound": outputs["pooled"], "leaky": leak(outputs["states"])}

    model, rows = Pooler(), token_rows([9, 3, 12, 5, 9, 5])
    with one_notice("the output 'leaky': for dataset row 1 .* a pass for each"):
        results = run(model, rows, step=step, keep=["sound", "leaky"])
        found = [row["leaky"] for row in results]
    assert_close(found, [outputs["leaky"][0] for outputs in step_alone(step, model, rows)])
    assert run is bl.predict or results.stats["batching"] == rung


def test_without_the_check_each_batch_runs_once_and_stays_padded():
    calls = []

    def step(model, batch):
        calls.append(batch.num_rows)
        return model(**batch)["states"].mean(1)

    results = bl.evaluate(Pooler(), ROWS, step=step, keep="output", axes={"output": ("row", None)}, check=False)
    assert (calls, results.stats["batching"]) == ([4], "padded")


def test_rows_of_equal_shape_stay_together_and_have_no_padding():
    model, rows = tiny("fnet", "ForTokenClassification"), token_rows([5, 9] * 10)
    with one_notice("equal shape"):
        results = bl.evaluate(model, rows, bl.Collator(multiple_of=4), keep="logits", batch_size=20)
    assert (results.stats["batches"], results.stats["padding"]) == (2, 0)
    assert_close(results.column("logits"), [alone(model, row).logits[0] for row in rows])


def test_a_loss_that_counts_padding_is_cured():
    def loss(outputs, batch):
        return outputs["states"].square().sum((1, 2)), batch["attention_mask"].sum(1)

    model = Pooler()
    with one_notice("'loss'"):
        found = bl.evaluate(model, ROWS, loss=loss).metrics["loss"]
    assert found == pytest.approx(sum(alone(model, row)["states"].square().sum().item() for row in ROWS) / 29)


@pytest.mark.parametrize("family", ["fnet", "convbert", "nystromformer", "yoso"])
@pytest.mark.parametrize("size", [{}, {"batch_size": 3}], ids=str)
def test_architectures_that_see_their_padding(family, size):
    model = tiny(family, "ForSequenceClassification", num_labels=3)
    rows = [{**row, "label": n % 3} for n, row in enumerate(MIXED)]
    with one_notice("batching changes"):
        results = bl.evaluate(model, rows, keep="logits", **size)
    assert_close(results.padded("logits"), torch.cat([alone(model, row).logits for row in rows]))
    assert results.metrics["loss"] == pytest.approx(sum(alone(model, row).loss.item() for row in rows) / 8, rel=1e-5)


def test_a_choice_that_happens_to_agree_does_not_hide_its_logits():
    model = tiny("fnet", "ForSequenceClassification")
    with torch.no_grad():
        model.classifier.bias[0] = 100
    with one_notice("'logits'"):
        bl.evaluate(model, MIXED, step=lambda model, batch: model(batch["input_ids"]).logits.argmax(-1), keep="output")


def test_a_row_with_nothing_to_score_does_not_hide_a_leak():
    model = tiny("fnet", "ForMaskedLM")
    rows = [
        {**row, "labels": [id_ if len(row["input_ids"]) > 9 else -100 for id_ in row["input_ids"]]} for row in MIXED
    ]
    with one_notice("batching changes"):
        found = bl.evaluate(model, rows, keep="loss")
    assert found[4]["loss"] == pytest.approx(alone(model, rows[4]).loss.item(), rel=1e-5)


def test_a_leak_that_spares_lengths_which_fill_a_block_is_found_in_a_large_model():
    def step(model, batch):
        lengths = batch["attention_mask"].sum(1)
        return torch.clamp((lengths + 3) // 4 * 4, max=batch["input_ids"].shape[1]).float()

    with one_notice("batching changes"):
        results = bl.evaluate(large_model(), MIXED, step=step, keep="output")
    assert results.padded("output").tolist() == [len(row["input_ids"]) for row in MIXED]


@pytest.mark.parametrize("start", [20, 40, 55])
@pytest.mark.parametrize("run", [bl.evaluate, bl.predict])
def test_a_leak_that_starts_at_some_width_is_found_in_a_large_model(start, run):
    def step(model, batch):
        return batch["attention_mask"].sum(1) + 0.5 * (batch["input_ids"].shape[1] > start)

    lengths = [*range(1, 61)] * 2
    with one_notice("batching changes"):
        results = run(large_model(), token_rows(lengths), step=step, keep="output", batch_size=7)
        assert [row["output"].item() for row in results] == [n + 0.5 * (n > start) for n in lengths]


def mean_id(_, batch):
    return batch["input_ids"].float().mean(1)


def scaled_last_position(_, batch):
    """As a rotary scaling does, it leaves position 0 alone."""
    return (batch["attention_mask"].sum(1) - 1.0) * (1 + (batch["input_ids"].shape[1] > 6))


@pytest.mark.parametrize("lengths", [[1, 4, 7, 7], [1] * 4 + [5, 7, 7, 7], [1] * 4 + [3] * 4 + [3, 7, 7, 7]])
@pytest.mark.parametrize("step", [mean_id, scaled_last_position])
def test_a_row_of_one_token_does_not_stand_in_for_longer_ones(step, lengths):
    rows = token_rows(lengths)
    with one_notice("batching changes"):
        results = bl.evaluate(large_model(), rows, step=step, keep="output", batch_size=4)
    assert_close(results.padded("output"), torch.cat(step_alone(step, None, rows)))


def test_rows_of_one_token_cost_no_check_for_each_batch():
    def step(_, batch):
        seen.append(len(batch["input_ids"]))
        return batch["attention_mask"].sum(1)

    seen, rows = [], token_rows([1] * 8 + [*range(2, 62)] * 2)
    bl.evaluate(large_model(), rows, step=step, keep="output", batch_size=4)
    assert sum(seen) <= len(rows) + 10


def test_the_other_values_in_the_padding_are_not_the_rows_only_id():
    rows = [{"input_ids": ids} for ids in ([9, 9], [9, 9], [5, 6, 7], [5, 6, 7, 8])]
    with one_notice("batching changes"):
        results = bl.evaluate(large_model(), rows, step=mean_id, keep="output", batch_size=2)
    assert results.padded("output").tolist() == [9, 9, 6, 6.5]


def test_a_maximum_over_padding_is_found_though_the_most_padded_rows_are_right():
    rows = [{"x": [1.0] * n} for n in range(1, 8)] + [{"x": [-1.0] * 8}, {"x": [2.0] * 9}]
    with one_notice("dataset row 7 "):
        results = bl.evaluate(None, rows, step=lambda _, batch: batch["x"].amax(1), keep="output")
    assert results.padded("output").tolist() == [1] * 7 + [-1, 2]


def test_a_sum_over_zeros_and_a_search_for_the_pad_id_stay_padded():
    rows = [{"x": [1.0] * n} for n in range(1, 8)]
    assert bl.evaluate(None, rows, step=lambda _, batch: batch["x"].sum(1), keep="output").stats["batching"] == "padded"
    assert bl.evaluate(tiny("gpt2", "ForSequenceClassification"), MIXED, keep="logits").stats["batching"] == "padded"


def test_an_argmax_that_lands_in_padding_is_found_in_any_batch():
    rows = [{"x": [1.0] * n} for n in (1, 2, 12, 13, 11)] + [{"x": [-1.0] * 10}]
    with one_notice("dataset row 5 "):
        results = bl.evaluate(None, rows, step=lambda _, batch: batch["x"].argmax(1), keep="output", batch_size=2)
    assert results.padded("output").tolist() == [0] * 6


@pytest.mark.parametrize(
    "leak",
    [
        lambda out: out["pooled"] + 0.02 * out["states"].mean(1),
        lambda out: out["pooled"] * (1 + out["states"].shape[1] / 150),
    ],
    ids=["contents", "amount"],
)
def test_a_small_leak_is_found_under_bfloat16_noise(leak):
    model = Pooler()
    model.config = tf.BertConfig(max_position_embeddings=POSITIONS)
    with one_notice("'output'"):
        bl.evaluate(model, ROWS, step=lambda model, batch: leak(model(**batch)), keep="output", dtype=torch.bfloat16)


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "llama", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sound_models_pass_in_half_precision(family, dtype):
    model, rows = tiny(family, "ForSequenceClassification", num_labels=3), token_rows(random_lengths(30), label=a_class)
    results = bl.evaluate(model, rows, keep=["logits", "hidden_states"], dtype=dtype, batch_size=8)
    assert (results[0]["logits"].dtype, results.stats["batching"]) == (dtype, "padded")


def test_autocast_inside_a_model_is_no_leak():
    model = tiny("bert", "ForTokenClassification", hidden_size=128)
    inside = torch.autocast("cpu", torch.bfloat16)(model.forward)
    model.forward = lambda input_ids, attention_mask: {"logits": inside(input_ids, attention_mask).logits.float()}
    assert bl.evaluate(model, token_rows(random_lengths(40, 60)), keep="logits").stats["batching"] == "padded"


def long_rope(switch):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": switch}
    return {"rope_type": "longrope", "factor": 2.0, **factors}


@pytest.mark.parametrize("switch", [6, 20, 30, 44])
@pytest.mark.parametrize(
    "collator", [bl.Collator(objective=bl.CausalLM()), bl.Collator(pack=True)], ids=["padded", "packed"]
)
def test_rotary_scaling_that_follows_the_width_leaves_short_rows_alone(switch, collator):
    model = tiny("llama", "ForCausalLM", rope_scaling=long_rope(switch))
    rows = token_rows([2, 3, 4, 5, 7, 18, 19, 21, 29, 31, 43, 45, 50, 52])
    with one_notice("changes the output"):
        results = bl.evaluate(model, rows, collator, keep="loss", max_tokens=130)
    expected = [alone(model, {**row, "labels": row["input_ids"]}).loss for row in rows]
    assert_close(results.column("loss"), expected)


def test_dynamic_rotary_scaling_gives_each_row_what_a_fresh_model_would():
    model = tiny("llama", rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    rows = token_rows([2, 3, 40, POSITIONS, 2 * POSITIONS, 3 * POSITIONS])
    expected = [alone(copy.deepcopy(model), row).last_hidden_state[0] for row in rows]
    with one_notice("last_hidden_state"):
        results = bl.evaluate(model, rows, keep="last_hidden_state", batch_size=2)
    assert_close(results.column("last_hidden_state"), expected)


def test_a_step_that_lets_packed_rows_see_each_other_runs_padded():
    def step(model, batch):
        return {"logits": model(batch["input_ids"], batch.get("attention_mask")).logits}

    model = tiny("llama", "ForCausalLM")
    with one_notice("packing changes .* rows run padded"):
        results = bl.evaluate(model, MIXED, bl.Collator(pack=True), step=step, keep="logits", max_tokens=40)
    assert results.stats["batching"] == "padded"
    assert_close(results.column("logits"), [alone(model, row).logits[0] for row in MIXED])


def test_a_step_that_takes_no_padding_runs_without():
    def step(model, batch):
        assert batch["attention_mask"].all(), "no padding, please"
        return model(**batch)

    model = Pooler()
    with one_notice("fails on . rows together .*no padding, please"):
        results = bl.evaluate(model, MIXED, step=step, keep="logits")
    assert_close(results.padded("logits"), torch.cat([alone(model, row)["logits"] for row in MIXED]))


def test_a_decoder_classifier_gets_the_pad_id_that_it_looks_for():
    model = tiny("gpt2", "ForSequenceClassification", pad_token_id=3)
    results = bl.evaluate(model, ROWS, bl.Collator(pad_id=0), keep=["logits"])
    assert_close(results.padded("logits"), torch.cat([alone(model, row).logits for row in ROWS]))


def generated_alone(model, row, **options):
    ids = torch.tensor([row["input_ids"]])
    made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, **options)
    return made[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("family", ["bart", "xlnet"])
def test_generation_that_sees_its_padding(family):
    model = tiny(family, "ForCausalLM", tie_word_embeddings=False)
    with one_notice("batching changes"):
        results = bl.evaluate(model, MIXED, step=bl.Generate(6), keep="sequences")
    assert plain(results.column("sequences")) == [generated_alone(model, row) for row in MIXED]


def test_generated_tokens_that_happen_to_agree_do_not_hide_their_logits():
    model = tiny("bart", "ForCausalLM", tie_word_embeddings=False)
    step = bl.Generate(3, suppress_tokens=[id_ for id_ in range(VOCAB) if id_ != 7])
    with one_notice("'logits'"):
        assert plain(bl.evaluate(model, MIXED, step=step, keep="sequences").column("sequences")) == [[7] * 3] * 8


def test_a_masked_logit_does_not_hide_a_leak_in_the_others():
    def step(model, batch):
        return torch.nn.functional.pad(model(**batch)["states"].mean(1), (0, 1), value=-1e9)

    with one_notice("'output'"):
        bl.evaluate(Pooler(), ROWS, step=step, keep="output")


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_a_function_of_allowed_tokens_sees_each_row_as_it_would_alone(options):
    def allowed(position, ids):
        return [(int(ids[0]) + len(ids) + position + step) % 50 + 5 for step in range(3)]

    model, options = tiny("gpt2", "ForCausalLM"), {**options, "prefix_allowed_tokens_fn": allowed}
    results = bl.evaluate(model, MIXED, step=bl.Generate(6, **options), keep="sequences")
    assert plain(results.column("sequences")) == [generated_alone(model, row, **options) for row in MIXED]
    assert results.stats["batching"] == ("padded" if "num_beams" in options else "continuous")


def test_a_row_that_generates_past_a_rotary_switch_takes_no_other_with_it():
    model = tiny("llama", "ForCausalLM", rope_scaling=long_rope(20), eos_token_id=None)
    results = bl.evaluate(model, MIXED, step=bl.Generate(6), keep="sequences")
    assert plain(results.column("sequences")) == [generated_alone(model, row) for row in MIXED]


# Rows that were made before a check failed.

LATE = wide_rows_last(1100)
LATE_ALONE = [step_alone(leaking_late, None, [row])[0]["logits"][0].tolist() for row in LATE]
FORMS = {"list": list, "generator": iter, "tables": lambda rows: iter(pa.Table.from_pylist(rows).to_batches(300))}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("where", ["memory", "spilled", "folder", "workers"])
def test_a_late_failure_redoes_the_earlier_rows_their_totals_and_their_metrics(form, where, tmp_path):
    options = {"spilled": {"memory_limit": 0}, "folder": {"out": tmp_path}, "workers": {"num_workers": 1}}.get(
        where, {}
    )
    metrics = {"sum": torchmetrics.MeanAbsoluteError()}
    with one_notice("batching changes"):
        results = bl.evaluate(
            None, FORMS[form](LATE), step=leaking_late, keep="logits", metrics=metrics, batch_size=50, **options
        )
    for found in (results, *([bl.Results.open(tmp_path)] if where == "folder" else [])):
        assert (found.padded("logits").tolist(), found.stats["padding"]) == (LATE_ALONE, 0)
        assert found.metrics["sum"] == pytest.approx(sum(value for (value,) in LATE_ALONE) / len(LATE))


def test_rows_that_were_cut_count_once_though_they_ran_twice():
    collator = bl.Collator(max_length=41, overflow="truncate")
    with pytest.warns(bl.BatchWarning) as caught:
        results = bl.evaluate(None, iter(LATE), collator, step=leaking_late, keep="logits", batch_size=50)
    cut = sum(len(row["input_ids"]) > 41 for row in LATE)
    assert results.stats["truncated_rows"] == cut
    assert [f"truncated {cut} rows" in str(warning.message) for warning in caught] == [False, True]


def test_a_stream_too_long_to_set_aside_is_refused_and_not_wrong(monkeypatch):
    monkeypatch.setattr(recording, "MOST_BYTES", 1000)
    with one_notice("batching changes"), pytest.raises(bl.BatchError, match="came from a stream"):
        bl.evaluate(None, iter(LATE), step=leaking_late, keep="logits", batch_size=50)
    sound = bl.evaluate(None, iter(LATE), step=lambda _, batch: batch["input_ids"][:, 0], keep="output")
    assert len(sound) == len(LATE)


@pytest.mark.parametrize("form", [list, iter])
def test_predict_yields_no_row_of_a_window_before_all_its_checks(form):
    rows = LATE[-60:]
    with one_notice("batching changes"):
        found = list(bl.predict(None, form(rows), step=leaking_late, batch_size=5))
    assert [(row["row_id"], row["logits"].tolist()) for row in found] == list(enumerate(LATE_ALONE[-60:]))


def test_predict_holds_back_first_rows_that_passed_their_check_by_luck():
    rows = token_rows([3, 3, 3, 2, 4, *range(35, 40)])
    rows[1]["input_ids"][0] = 1
    with one_notice("batching changes"):
        found = [row["logits"].item() for row in bl.predict(None, rows, step=leaking_late, batch_size=5)]
    assert found == [len(row["input_ids"]) for row in rows]


def test_predict_on_an_endless_stream_goes_down_and_on():
    model, stream = tiny("fnet", "ForSequenceClassification"), itertools.cycle(MIXED)
    with one_notice("batching changes"):
        found = [row["logits"] for row in itertools.islice(bl.predict(model, stream), 200)]
    assert_close(found, [alone(model, row).logits[0] for row in MIXED] * 25)


def test_a_folder_resumes_on_the_rung_that_it_had_reached(tmp_path):
    def stopping(model, batch):
        if batch["attention_mask"].all() and batch.num_rows > 10 and next(passes) == 5:
            raise KeyboardInterrupt
        return leaking_late(model, batch)

    passes, options = itertools.count(), {"keep": "logits", "batch_size": 400, "out": tmp_path}
    with one_notice("batching changes"), pytest.raises(KeyboardInterrupt):
        bl.evaluate(None, LATE, step=stopping, **options)
    partial = bl.Results.open(tmp_path, partial=True)
    assert partial.padded("logits").tolist() == [LATE_ALONE[row] for row in partial.row_ids] != []
    results = bl.evaluate(None, LATE, step=leaking_late, **options)
    assert (results.padded("logits").tolist(), results.stats["resumed_rows"]) == (LATE_ALONE, len(partial))


def test_rows_that_were_stored_unchecked_are_checked_when_they_are_taken_up(tmp_path):
    model, options = tiny("fnet", "ForSequenceClassification"), {"keep": "logits", "batch_size": 4, "out": tmp_path}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        bl.evaluate(model, MIXED, check=False, **options)
    with one_notice("batching changes"):
        bl.evaluate(model, MIXED, **options)
    assert_close(bl.Results.open(tmp_path).padded("logits"), torch.cat([alone(model, row).logits for row in MIXED]))
