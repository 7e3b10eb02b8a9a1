"""`Choices`, against each choice run alone through the plain model."""

import math
import random

import pyarrow as pa
import pytest
import torch
import torchmetrics

import batchloom as bl
from tests.support import VOCAB, assert_close, choice_alone, choice_rows, plain, tiny

KEEP = ["log_prob", "is_greedy", "prediction", "token_log_probs"]
MODELS = {"llama": "ForCausalLM", "gpt2": "ForCausalLM", "t5": "ForSeq2SeqLM", "bart": "ForSeq2SeqLM"}


def collator(**options):
    return bl.Collator(objective=bl.Choices(), **options)


def assert_as_alone(model, rows, results):
    right = by_character = 0
    for row, result in zip(rows, results, strict=True):
        alone = [choice_alone(model, *own) for own in zip(row["input_ids"], row["completion_mask"], strict=True)]
        sums = torch.stack([log_probs.sum() for log_probs, _ in alone])
        assert_close(result["log_prob"], sums, 1e-4)
        for found, (log_probs, _) in zip(result["token_log_probs"], alone, strict=True):
            assert_close(torch.as_tensor(found), log_probs, 1e-4)
        assert result["is_greedy"].tolist() == [is_greedy for _, is_greedy in alone]
        assert result["prediction"] == sums.argmax()
        right += int(sums.argmax()) == row["label"]
        by_character += int((sums / torch.tensor(list(map(len, row["choices"])))).argmax()) == row["label"]
    assert results.metrics == {"accuracy": right / len(rows), "accuracy_norm": by_character / len(rows)}


@pytest.mark.parametrize("share", [None, False])
@pytest.mark.parametrize("family", MODELS)
def test_each_choice_scores_as_it_does_alone(family, share):
    model, rows = tiny(family, MODELS[family]), choice_rows(30)
    results = bl.evaluate(model, rows, collator(), keep=KEEP, share=share, max_tokens=200)
    assert_as_alone(model, rows, results)
    assert results.stats["tokens"] == sum(len(ids) for row in rows for ids in row["input_ids"])


@pytest.mark.parametrize("share", [None, False])
def test_the_likeliest_continuation_is_greedy(share):
    model, prompt = tiny("llama", "ForCausalLM", eos_token_id=None), [7, 8, 9]
    best = model.generate(torch.tensor([prompt]), max_new_tokens=3)[0].tolist()
    ids = [best, best[:4], [*best[:5], (best[5] + 1) % VOCAB]]
    masks = [[0] * 3 + [1] * (len(own) - 3) for own in ids]
    row = {"input_ids": ids, "completion_mask": masks}
    results = bl.evaluate(model, [row], collator(), keep="is_greedy", share=share)
    assert results[0]["is_greedy"].tolist() == [True, True, False]
    rows = [{"input_ids": own, "completion_mask": mask} for own, mask in zip(ids, masks, strict=True)]
    for options, keep in [({}, []), ({}, ["logits"]), ({"pack": True}, []), ({"pack": True}, ["logits"])]:
        causal = bl.Collator(objective=bl.CausalLM(), **options)
        results = bl.evaluate(model, rows, causal, keep=["is_greedy", *keep], share=share)
        assert [bool(row["is_greedy"]) for row in results] == [True, True, False]


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_gets_each_prompt_once(family):
    model, rows, seen = tiny(family, "ForSeq2SeqLM"), choice_rows(12), []
    model.get_encoder().register_forward_hook(lambda _, __, made: seen.append(len(made[0])))
    results = bl.evaluate(model, rows, collator(), check=False)
    assert sum(seen) == len(rows)
    prompts = sum(row["completion_mask"][0].count(0) for row in rows)
    assert results.stats["computed_tokens"] == prompts + sum(sum(map(sum, row["completion_mask"])) for row in rows)


def test_a_model_that_sees_its_padding_goes_down_the_ladder_and_names_the_dataset_row():
    model, rows = tiny("llama", "ForCausalLM"), choice_rows(10)
    model.model.norm.register_forward_hook(lambda _, __, states: states + states.mean(1, keepdim=True))
    with pytest.warns(bl.BatchWarning, match=r"dataset row \d it differs"):
        results = bl.evaluate(model, rows, collator(), keep=KEEP)
    assert results.stats["batching"] == "equal shapes"
    assert_as_alone(model, rows, results)


def test_predict_gives_rows_in_order_from_a_stream_and_an_arrow_table():
    model, rows = tiny("llama", "ForCausalLM"), choice_rows(80)
    expected = bl.evaluate(model, rows, collator(), keep=KEEP, share=False)
    for data in (iter(rows), pa.Table.from_pylist(rows)):
        found = list(bl.predict(model, data, collator()))
        assert [row["row_id"] for row in found] == list(range(80))
        assert set(found[0]) == {"row_id", "log_prob", "is_greedy", "prediction"}
        for own, theirs in zip(found, expected, strict=True):
            assert_close(own["log_prob"], theirs["log_prob"], 1e-4)


def test_stored_results_open_with_their_metrics(tmp_path):
    model, rows = tiny("llama", "ForCausalLM"), choice_rows(20)
    bl.evaluate(model, rows, collator(), keep=[*KEEP, "choices"], out=tmp_path / "run")
    results = bl.Results.open(tmp_path / "run")
    assert_as_alone(model, rows, results)
    assert plain(results[3]["choices"]) == rows[3]["choices"]


def test_metric_objects_get_the_predictions():
    model, rows = tiny("llama", "ForCausalLM"), choice_rows(20)
    accuracy = torchmetrics.Accuracy("multiclass", num_classes=5)
    metrics = bl.evaluate(model, rows, collator(), metrics={"theirs": accuracy}).metrics
    assert metrics["theirs"] == pytest.approx(metrics["accuracy"])


def test_rows_without_a_label_or_without_text_leave_out_what_needs_it():
    model, rows = tiny("llama", "ForCausalLM"), choice_rows(12)
    labelled = bl.evaluate(model, rows[:6], collator()).metrics
    assert bl.evaluate(model, [*rows[:6], *({**row, "label": -1} for row in rows[6:])], collator()).metrics == labelled
    without = [{name: value for name, value in row.items() if name != "choices"} for row in rows[:6]]
    assert bl.evaluate(model, without, collator()).metrics == {"accuracy": labelled["accuracy"]}
    without = [{name: value for name, value in row.items() if name != "label"} for row in rows]
    assert bl.evaluate(model, without, collator()).metrics == {}


def test_a_row_with_many_choices_keeps_to_the_budget():
    model, rng, sizes = tiny("llama", "ForCausalLM"), random.Random(0), []
    ids = [[5, 6, 7, *rng.sample(range(5, VOCAB), 4)] for _ in range(200)]
    row = {"input_ids": ids, "completion_mask": [[0] * 3 + [1] * 4] * 200, "choices": ["a"] * 200, "label": 0}
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: sizes.append(given[0].numel()))
    for share in (None, False):
        sizes.clear()
        results = bl.evaluate(model, [row], collator(), keep=KEEP, max_tokens=64, share=share)
        assert max(sizes) <= 64
        assert_as_alone(model, [row], results)


def test_choices_longer_than_the_context_are_scored_by_windows():
    model, rows = tiny("llama", "ForCausalLM"), choice_rows(4, prefix=70)
    results = bl.evaluate(model, rows, collator(), keep=KEEP, stride=16)
    flat = [
        {"input_ids": ids, "completion_mask": mask}
        for row in rows
        for ids, mask in zip(row["input_ids"], row["completion_mask"], strict=True)
    ]
    expected = bl.evaluate(model, flat, bl.Collator(objective=bl.CausalLM()), keep="log_prob", stride=16)
    assert_close(torch.cat([row["log_prob"] for row in results]), torch.stack([row["log_prob"] for row in expected]))
    assert results.stats["windowed_rows"] == 4


def test_a_score_that_is_not_a_number_makes_no_prediction():
    model, rows = tiny("llama", "ForCausalLM"), choice_rows(6)
    rows[4]["input_ids"][0][0] = 3
    model.get_input_embeddings().weight.data[3] = math.nan
    with pytest.warns(bl.BatchWarning, match="NaN or infinite for dataset row 4, and"):
        results = bl.evaluate(model, rows, collator(), keep="prediction")
    assert math.isnan(results.metrics["accuracy"])
    assert [int(row["prediction"]) == -1 for row in results] == [False] * 4 + [True, False]


def with_id(row, token):
    return {"input_ids": [row["input_ids"][0], *([*ids[:-1], token] for ids in row["input_ids"][1:])]}


@pytest.mark.parametrize("share", [None, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: {"label": 5}, r"'label', dataset row 3: is 5, but the row has \d choices"),
        (lambda row: with_id(row, VOCAB), r"'input_ids', dataset row 3: .*\n.*token id 60 is outside"),
        (lambda row: {"completion_mask": [[0] * len(ids) for ids in row["input_ids"]]}, "row 3: choice 0 has no token"),
        (
            lambda row: {"completion_mask": [[1] * len(ids) for ids in row["input_ids"]]},
            "row 3: choice 0 has no prompt",
        ),
        (lambda row: {"completion_mask": [[0, 1]] * len(row["input_ids"])}, "row 3: has lists of the lengths"),
        (lambda row: {"input_ids": [], "completion_mask": []}, "row 3: there are no choices"),
    ],
)
def test_a_bad_row_is_named(change, message, share):
    rows = choice_rows(6)
    rows[3] |= change(rows[3])
    with pytest.raises(bl.BatchError, match=message):
        bl.evaluate(tiny("llama", "ForCausalLM"), rows, collator(), share=share)


def test_what_would_give_a_wrong_score_is_refused():
    model, rows = tiny("llama", "ForCausalLM"), choice_rows(6)
    with pytest.raises(bl.BatchError, match="would lose its end"):
        bl.evaluate(model, rows, collator(max_length=6, overflow="truncate"))
    with pytest.raises(bl.BatchError, match="index of a choice, but it is 'B'"):
        bl.evaluate(model, [{**row, "label": "B"} for row in rows], collator())
    with pytest.raises(bl.BatchError, match=r"Make the rows with encode\(\)"):
        bl.evaluate(model, [{"input_ids": [5, 6]}], collator())
    with pytest.raises(bl.BatchError, match="'inputs_embeds': is an input of the model"):
        bl.evaluate(model, [{**row, "inputs_embeds": [1.0]} for row in rows], collator())
    for head in ("ForMaskedLM", "ForMultipleChoice"):
        with pytest.raises(bl.BatchError, match="needs a causal or an encoder-decoder language model"):
            bl.evaluate(tiny("bert", head), rows, collator())
