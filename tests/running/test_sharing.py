"""Shared prefixes: each row scores as it does alone, and each distinct prefix is computed once."""

import contextlib
import functools
import random

import peft
import pyarrow as pa
import pytest
import torch
import torchmetrics

import batchloom as bl
from batchloom.loading import spans
from tests.simulated_device import simulated
from tests.support import VOCAB, assert_close, choice_alone, choice_rows, family_rows, tiny, token_rows

CAUSAL, CHOICES = bl.Collator(objective=bl.CausalLM()), bl.Collator(objective=bl.Choices())
KEEP = ["log_prob", "token_log_probs", "is_greedy"]
# What it costs to try the model out, and to run a few rows alone.
CHECKS = 57 + 4 * 40


def llama(**options):
    return tiny("llama", "ForCausalLM", **options)


def assert_as_alone(model, rows, results, tolerance=1e-4):
    for row, result in zip(rows, results, strict=True):
        ids = row["input_ids"]
        log_probs, is_greedy = choice_alone(model, ids, row.get("completion_mask", [1] * len(ids)))
        assert_close(result["token_log_probs"], log_probs, tolerance)
        assert tolerance > 1e-4 or not len(log_probs) or result["is_greedy"] == is_greedy


def distinct(rows):
    """The prefixes that a scored token follows."""
    sequences = [ids for row in rows for ids in (row["input_ids"] if "choices" in row else [row["input_ids"]])]
    return len({tuple(ids[:length]) for ids in sequences for length in range(1, len(ids))})


def passes_of(model):
    """A list that gains the number of tokens in each pass."""
    passes = []
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: passes.append(given[0].numel()))
    return passes


SHARING = {
    "llama": llama,
    "eager": functools.partial(llama, attention="eager"),
    "gpt2": functools.partial(tiny, "gpt2", "ForCausalLM"),
    "mixtral": functools.partial(tiny, "mixtral", "ForCausalLM"),
    "mistral": functools.partial(tiny, "mistral", "ForCausalLM", sliding_window=6),
    "gemma2": functools.partial(tiny, "gemma2", "ForCausalLM", "eager", sliding_window=6, final_logit_softcapping=2.0),
    "gemma3": functools.partial(
        tiny, "gemma3_text", "ForCausalLM", sliding_window=6, layer_types=["sliding_attention", "full_attention"]
    ),
    "granite": functools.partial(tiny, "granite", "ForCausalLM", logits_scaling=3.0),
    "cohere": functools.partial(tiny, "cohere", "ForCausalLM"),
    "lora": lambda: peft.get_peft_model(
        llama(), peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False, task_type="CAUSAL_LM")
    ).eval(),
}


@pytest.mark.parametrize("name", SHARING)
@pytest.mark.parametrize("max_tokens", [None, 16])
def test_these_models_share_and_score_as_alone(name, max_tokens):
    model, rows = SHARING[name](), family_rows(24)
    results = bl.evaluate(model, rows, CAUSAL, keep=KEEP, max_tokens=max_tokens)
    assert results.stats["batching"] == "shared"
    assert_as_alone(model, rows, results)


@pytest.mark.parametrize("seed", range(12))
def test_any_tree_under_any_budget_scores_as_alone(seed):
    rng, model = random.Random(seed), llama()
    rows = family_rows(rng.randint(20, 50), seed=seed, masks=rng.random() < 0.6)
    budget = rng.choice([{}, {"batch_size": 1}, {"batch_size": 5}, {"max_tokens": 7}, {"max_tokens": 40}])
    collator = bl.Collator(objective=bl.CausalLM(), **rng.choice([{}, {"pack": True}, {"multiple_of": 8}]))
    data = rng.choice([list, iter, pa.Table.from_pylist])(rows)
    results = bl.evaluate(model, data, collator, keep=KEEP[1:], num_workers=int(seed == 0), **budget)
    assert results.stats["batching"] == "shared"
    assert_as_alone(model, rows, results)
    unshared = bl.evaluate(model, rows, CAUSAL, share=False)
    assert results.metrics == pytest.approx(unshared.metrics, rel=1e-5)
    assert unshared.stats["computed_tokens"] == unshared.stats["tokens"] == results.stats["tokens"]


@pytest.mark.parametrize("budget", [{}, {"max_tokens": 48}, {"batch_size": 3}])
@pytest.mark.parametrize("collator", [CAUSAL, CHOICES], ids=["causal", "choices"])
def test_each_prefix_is_computed_once_and_repeated_rows_are_free(collator, budget):
    model, rows = llama(), choice_rows(60, prefix=20) if collator is CHOICES else family_rows(200)
    passes = passes_of(model)
    once = bl.evaluate(model, rows, collator, **budget).stats["computed_tokens"]
    assert once == sum(passes)
    assert distinct(rows) < once <= 1.015 * distinct(rows) + CHECKS
    thrice = bl.evaluate(model, rows * 3, collator, **budget).stats
    assert thrice["computed_tokens"] <= 1.015 * distinct(rows) + CHECKS < thrice["tokens"] / 4


def test_the_head_scores_a_common_prefix_once(monkeypatch):
    model, start = llama(), token_rows([40])[0]["input_ids"]
    rows, sizes = [{"input_ids": [*start, 5 + row % 50, 5 + row // 50]} for row in range(200)], []
    monkeypatch.setattr(
        model.lm_head, "forward", lambda x, run=model.lm_head.forward: sizes.append(x[..., 0].numel()) or run(x)
    )
    assert_as_alone(llama(), rows, bl.evaluate(model, rows, CAUSAL, keep=KEEP, batch_size=10))
    assert sum(sizes) < distinct(rows) + 20 * 3 + CHECKS


def test_a_long_prefix_runs_in_pieces_beside_one_path():
    model, rows, shapes = llama(max_position_embeddings=2048), choice_rows(40, prefix=700), []

    def note(_, __, inputs):
        if (mask := inputs.get("attention_mask")) is not None and mask.ndim == 4:
            shapes.append(mask.shape[2:])

    model.register_forward_pre_hook(note, with_kwargs=True)
    assert bl.evaluate(model, rows, CHOICES, max_tokens=64).stats["batching"] == "shared"
    assert max(new for new, _ in shapes) <= 64
    assert max(seen for _, seen in shapes) <= 700 + 17 + 64


def test_rows_are_sorted_a_span_at_a_time_and_only_spans_that_gain_share(monkeypatch):
    monkeypatch.setattr(spans, "_SPAN_ROWS", 16)
    model, rows = llama(), family_rows(16) + token_rows([30] * 16)
    passes = passes_of(model)
    results = bl.evaluate(model, rows, CAUSAL, keep=KEEP, check=False)
    assert passes[-1] == 16 * 30
    assert results.stats["computed_tokens"] < results.stats["tokens"]
    assert_as_alone(model, rows, results)


def test_rows_with_nothing_in_common_run_as_without_sharing():
    model, rows = llama(), token_rows([30, 25, 40, 31, 12, 28])
    passes = passes_of(model)
    assert bl.evaluate(model, rows, CAUSAL).stats["batching"] == "padded"
    by_default = passes.copy()
    passes.clear()
    bl.evaluate(model, rows, CAUSAL, share=False)
    assert passes == by_default


def test_perplexity_as_a_metric_object_shares():
    model, rows = llama(), family_rows(30, masks=True)
    results = bl.evaluate(model, rows, CAUSAL, metrics={"theirs": torchmetrics.text.Perplexity(ignore_index=-100)})
    assert results.stats["batching"] == "shared"
    assert results.metrics["theirs"] == pytest.approx(
        bl.evaluate(model, rows, CAUSAL, share=False).metrics["perplexity"]
    )


@pytest.mark.parametrize("keep", ["logits", "hidden_states"])
def test_other_outputs_turn_sharing_off_and_share_true_says_why(keep):
    assert bl.evaluate(llama(), family_rows(9), CAUSAL, keep=keep).stats["batching"] == "padded"
    with pytest.warns(bl.BatchWarning, match="prefixes are not shared.*more than losses"):
        bl.evaluate(llama(), family_rows(9), CAUSAL, keep=keep, share=True)


def test_rows_that_need_more_than_their_tokens_run_apart():
    model, rows = llama(), [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in family_rows(20)]
    rows[3]["attention_mask"][2] = rows[5]["attention_mask"][-1] = 0
    rows[7] = {"input_ids": rows[7]["input_ids"][:10] * 8, "attention_mask": [1] * 80}
    positioned = [{**row, "position_ids": list(range(0, 2 * len(row["input_ids"]), 2))} for row in family_rows(20)]
    for data, batching in ((rows, "shared"), (positioned, "padded")):
        found, expected = (bl.evaluate(model, data, CAUSAL, keep=KEEP, stride=32, share=own) for own in (None, False))
        assert found.stats["batching"] == batching
        for own, theirs in zip(found, expected, strict=True):
            assert_close(own["token_log_probs"], theirs["token_log_probs"], 1e-4)


def test_rows_past_a_rotary_switch_do_not_share_the_scale_of_shorter_ones():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, rows = llama(max_position_embeddings=20, rope_parameters=rope), family_rows(20)
    with pytest.warns(bl.BatchWarning, match="batching changes"):  # The longer rows, which are padded.
        results = bl.evaluate(model, rows, CAUSAL, keep=KEEP, context=64)
    short = [row for row in rows if len(row["input_ids"]) <= 20]
    assert 5 < len(short) < 15
    assert bl.evaluate(model, short, CAUSAL, context=64).stats["batching"] == "shared"
    for row, result in zip(rows, results, strict=True):
        assert_as_alone(llama(max_position_embeddings=20, rope_parameters=rope), [row], [result])


def mixing_neighbours(model):
    """As a convolution does, whatever the mask."""
    model.model.layers[0].mlp.register_forward_hook(
        lambda _, given, made: made + 0.03 * torch.nn.functional.pad(given[0], (0, 0, 1, -1))
    )


def ignoring_positions(model):
    model.model.register_forward_pre_hook(
        lambda _, args, inputs: (args, inputs | {"position_ids": None}), with_kwargs=True
    )


def changing_its_logits(model):
    model.register_forward_hook(lambda _, __, made: type(made)(logits=made.logits.clamp(max=1)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", [mixing_neighbours, ignoring_positions, changing_its_logits])
def test_a_model_that_cannot_share_goes_down_without_a_false_alarm(change, dtype):
    model, rows = llama().to(dtype), family_rows(20)
    change(model)
    passes = passes_of(model)
    results = bl.evaluate(model, rows, CAUSAL, keep=KEEP, max_tokens=64, check=False)
    assert results.stats["batching"] == "padded"
    assert max(passes) <= 64
    assert_as_alone(model, rows, results, 1e-4 if dtype == torch.float32 else 0.1)
    with pytest.warns(bl.BatchWarning, match="prefixes are not shared.*: the model"):
        bl.evaluate(model, rows, CAUSAL, share=True)


def test_attention_that_takes_no_mask_gets_none():
    import transformers

    def fused(_, query, key, value, mask, **__):
        assert mask is None or mask.ndim == 2
        weights = (query @ key.mT).exp().tril()
        return (weights / weights.sum(-1, keepdim=True) @ value).transpose(1, 2), None

    transformers.AttentionInterface.register("fused", fused)
    with pytest.warns(bl.BatchWarning, match="attention takes no mask"):
        bl.evaluate(llama(attention="fused"), family_rows(9), CAUSAL, share=True)


@pytest.mark.parametrize("how", ["memory", "folder", "stream", "predict"])
def test_a_fault_that_shows_late_redoes_every_row(how, tmp_path):
    """The model has a window of its own that its config does not name, and only the last rows reach past it."""
    model = llama()

    def with_window(_, args, inputs):
        if (mask := inputs.get("attention_mask")) is None or mask.ndim == 2:
            places = torch.arange(inputs["input_ids"].shape[1])
            seen = (places <= places[:, None]) & (places > places[:, None] - 32)
            return args, inputs | {"attention_mask": seen.expand(len(inputs["input_ids"]), 1, -1, -1)}
        return None

    model.model.register_forward_pre_hook(with_window, with_kwargs=True)
    rows = [{"input_ids": row["input_ids"][:24]} for row in family_rows(30)]
    rows += [{"input_ids": [VOCAB - 1] * 3 + row["input_ids"]} for row in token_rows([50, 55])]
    options = {"keep": KEEP, "max_tokens": 32, "check": False}
    with pytest.warns(bl.BatchWarning, match="prefixes are not shared.*changes the scores of dataset row 3[01]"):
        if how == "predict":
            results = list(bl.predict(model, rows, CAUSAL, **options))
        else:
            data, out = iter(rows) if how == "stream" else rows, tmp_path if how == "folder" else None
            results = bl.evaluate(model, data, CAUSAL, out=out, **options)
            assert results.stats["batching"] == "padded"
    assert_as_alone(model, rows, results)


def test_a_failure_that_only_trees_meet_is_told_at_the_end():
    model, rows = llama(), family_rows(40)

    def fussy(_, __, inputs):
        if "position_ids" in inputs and inputs["position_ids"][0, 0]:
            raise RuntimeError("no cache, please")

    model.register_forward_pre_hook(fussy, with_kwargs=True)
    with pytest.warns(bl.BatchWarning, match="not shared.*no cache, please"):
        assert_as_alone(model, rows, bl.evaluate(model, rows, CAUSAL, keep=KEEP, max_tokens=32))


def test_pieces_shrink_when_memory_runs_out():
    model, rows = llama(), family_rows(100)

    def limited(_, given):
        if given[0].numel() > 70:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(limited)
    results = bl.evaluate(model, rows, CAUSAL, keep=KEEP)
    assert results.stats["batching"] == "shared"
    assert_as_alone(model, rows, results)


@pytest.mark.parametrize(("source", "dtype"), [(iter, torch.float32), (list, torch.bfloat16)])
@pytest.mark.parametrize("collator", [CAUSAL, CHOICES], ids=["causal", "choices"])
def test_a_stopped_run_resumes_sharing_and_a_changed_one_is_refused(collator, source, dtype, tmp_path):
    model, rows = llama().to(dtype), choice_rows(60, prefix=20) if collator is CHOICES else family_rows(150)
    passes, run = passes_of(model), functools.partial(bl.evaluate, model, collator=collator, keep=KEEP, max_tokens=48)
    whole = run(source(rows))
    passes.clear()

    def stop(*_):
        if len(passes) > 18:
            raise KeyboardInterrupt

    with model.register_forward_hook(stop), pytest.raises(KeyboardInterrupt):
        run(source(rows), out=tmp_path)
    with (
        model.model.norm.register_forward_hook(lambda _, __, made: 2 * made),
        pytest.raises(bl.BatchError, match="another evaluation"),
    ):
        run(source(rows), out=tmp_path)
    resumed = run(source(rows), out=tmp_path)
    assert 0 < resumed.stats["resumed_rows"] < len(rows)
    assert resumed.stats["computed_tokens"] < resumed.stats["tokens"] / 2
    for own, theirs in zip(resumed, whole, strict=True):
        assert_close(own["log_prob"], theirs["log_prob"], 1e-4 if dtype == torch.float32 else 0.05)


@pytest.mark.parametrize(
    ("device", "dtype", "context"),
    [
        ("cpu", torch.bfloat16, contextlib.nullcontext),
        ("cpu", torch.float16, contextlib.nullcontext),
        ("cpu", None, functools.partial(torch.autocast, "cpu", torch.bfloat16)),
        ("cuda", None, functools.partial(simulated, "cuda")),
        ("mps", None, functools.partial(simulated, "mps")),
        pytest.param("cuda", torch.bfloat16, contextlib.nullcontext, marks=pytest.mark.cuda),
    ],
)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_choices_share_in_half_precision_and_on_a_device(name, device, dtype, context):
    model, rows = SHARING[name](), choice_rows(20, prefix=12)
    with context():
        results = bl.evaluate(model, rows, CHOICES, keep=KEEP, device=device, dtype=dtype, max_tokens=64)
    assert results.stats["batching"] == "shared"
    for own, theirs in zip(results, bl.evaluate(model, rows, CHOICES, keep=KEEP, share=False), strict=True):
        assert_close(own["log_prob"], theirs["log_prob"], 0.05)
