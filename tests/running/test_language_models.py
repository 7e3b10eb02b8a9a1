"""One contract for every family: the loss and each token's log-probability are those of the row alone."""

import math

import pytest
import torch
import torchmetrics

import batchloom as bl
from batchloom.running.executors import vocabulary_head
from tests.support import (
    POSITIONS,
    VOCAB,
    a_target,
    alone,
    assert_close,
    random_lengths,
    tiny,
    token_rows,
    word_tokenizer,
)

TOKENIZER = word_tokenizer()
FAMILIES = {
    **dict.fromkeys(["bert", "distilbert", "roberta"], ("ForMaskedLM", bl.MaskedLM(0.3, seed=0))),
    **dict.fromkeys(["gpt2", "llama", "gpt2 packed", "llama packed"], ("ForCausalLM", bl.CausalLM())),
    **dict.fromkeys(["t5", "bart"], ("ForSeq2SeqLM", bl.Seq2Seq())),
    "xlnet": ("ForCausalLM", bl.PermutationLM(0.3, seed=0)),
}
every_family = pytest.mark.parametrize("family", FAMILIES)
LENGTHS = [1, *random_lengths(11), 2]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setitem(vocabulary_head._TILE, "cpu", (16, 25))  # noqa: SLF001


def setting(family, lengths=LENGTHS, **options):
    head, objective = FAMILIES[family]
    rows = token_rows(lengths, **({"labels": a_target} if head == "ForSeq2SeqLM" else {}))
    collator = bl.Collator(TOKENIZER, objective=objective, pack="packed" in family, **options)
    return tiny(family.split()[0], head), rows, collator


def reference(family, model, row):
    """The row's logits, those that have a target, and the targets."""
    objective = FAMILIES[family][1]
    is_causal, inputs = isinstance(objective, bl.CausalLM), dict(row)
    if not is_causal and "labels" not in row:
        inputs = {name: value[0].tolist() for name, value in bl.collate([row], TOKENIZER, objective=objective).items()}
    logits = alone(model, inputs).logits[0]
    targets = torch.tensor([*row["input_ids"][1:], -100] if is_causal else inputs["labels"])
    return logits, logits[targets != -100], targets[targets != -100]


def log_probs(logits, targets):
    return logits.double().log_softmax(-1).gather(1, targets[:, None])[:, 0]


def assert_scores(results, expected):
    assert_close(results.column("token_log_probs"), expected)
    loss = -torch.cat(expected).mean().item()
    assert results.metrics == pytest.approx({"loss": loss, "perplexity": math.exp(loss)}, rel=2e-5)


@every_family
@pytest.mark.parametrize("size", [{}, {"batch_size": 1}, {"batch_size": 3}, {"max_tokens": 40}], ids=str)
@pytest.mark.parametrize("keep", [[], ["logits"]], ids=["sliced head", "whole head"])
def test_scores_equal_the_one_row_reference(family, size, keep):
    model, rows, collator = setting(family, padding_side="left", multiple_of=4 if "max_tokens" in size else None)
    results = bl.evaluate(model, rows, collator, keep=["token_log_probs", "log_prob", "input_ids", *keep], **size)
    expected = [reference(family, model, row) for row in rows]
    assert_scores(results, [log_probs(*parts[1:]) for parts in expected])
    assert_close(results.column("log_prob"), [log_probs(*parts[1:]).sum() for parts in expected])
    assert [ids.tolist() for ids in results.column("input_ids")] == [row["input_ids"] for row in rows]
    if keep:
        assert_close(results.column("logits"), [parts[0] for parts in expected], 1e-4)


@every_family
def test_metrics_pair_each_output_with_its_own_target(family):
    model, rows, collator = setting(family)
    expected = [reference(family, model, row) for row in rows]
    metric = torchmetrics.Accuracy("multiclass", num_classes=VOCAB, top_k=20)
    hits = metric.clone()(torch.cat([parts[1] for parts in expected]), torch.cat([parts[2] for parts in expected]))
    assert bl.evaluate(model, rows, collator, metrics={"top": metric}, max_tokens=50).metrics["top"] == pytest.approx(
        hits.item()
    )


@every_family
def test_the_head_never_sees_a_whole_batch(family):
    model, rows, collator = setting(family, [40] * 5)
    seen = []
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: seen.append(logits[..., 0].numel()))
    bl.evaluate(model, rows, collator)
    assert 0 < max(seen) <= 16


@pytest.mark.parametrize(
    "change",
    [lambda logits: 30 * torch.tanh(logits / 30), lambda logits: logits.clamp(max=3.2)],
    ids=["soft cap", "rare cap"],
)
def test_a_model_that_changes_its_logits_after_the_head_is_not_sliced(change):
    class Capped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny("gpt2", "ForCausalLM")
            self.get_output_embeddings = self.inner.get_output_embeddings

        def forward(self, input_ids, attention_mask=None):
            return {"logits": change(self.inner(input_ids, attention_mask=attention_mask).logits)}

    model, rows = Capped(), token_rows(LENGTHS)
    expected = [
        log_probs(alone(model, row)["logits"][0, :-1], torch.tensor(row["input_ids"][1:]).long()) for row in rows
    ]
    assert_scores(
        bl.evaluate(model, rows, bl.Collator(objective=bl.CausalLM()), keep=["token_log_probs"], max_tokens=30),
        expected,
    )


def test_a_bias_added_after_the_head_counts():
    model, rows, collator = setting("bart")
    model.final_logits_bias.normal_()
    expected = [log_probs(*reference("bart", model, row)[1:]) for row in rows]
    assert_scores(bl.evaluate(model, rows, collator, keep=["token_log_probs"]), expected)


def test_a_head_that_is_no_plain_linear_layer_is_called():
    model, rows, collator = setting("llama")
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Tanh())
    expected = [log_probs(*reference("llama", model, row)[1:]) for row in rows]
    assert_scores(bl.evaluate(model, rows, collator, keep=["token_log_probs"]), expected)


def test_evaluation_seeds_an_unseeded_mask():
    model, rows, _ = setting("bert")
    collator = bl.Collator(TOKENIZER, objective=bl.MaskedLM(0.3))
    first = bl.evaluate(model, rows, collator).metrics
    collator.set_epoch(3)
    assert bl.evaluate(model, rows, collator, batch_size=2).metrics == pytest.approx(first, rel=1e-5)
    assert collator(rows).rows() != collator(rows).rows()


@pytest.mark.parametrize("declared", [False, True])
def test_a_packs_outputs_unpack_exactly(declared):
    model, rows = tiny("llama", attention="eager"), token_rows([1, 1, 16, 2, 7, 3, 2])
    axes = {"hidden_states": ("row", "input_ids", None), "attentions": ("row", None, "input_ids", "input_ids")}
    results = bl.predict(
        model, rows, bl.Collator(pack=True), keep=list(axes), axes=axes if declared else None, max_tokens=16
    )
    for found, row in zip(results, rows, strict=True):
        expected = alone(model, row, output_hidden_states=True, output_attentions=True)
        assert_close([found[name] for name in axes], [[layer[0] for layer in expected[name]] for name in axes])


def test_a_bad_row_in_a_pack_is_named():
    model, rows, collator = setting("gpt2 packed")
    rows[5]["input_ids"][0] = VOCAB
    with pytest.raises(bl.BatchError) as caught:
        bl.evaluate(model, rows, collator)
    assert caught.value.row == 5


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt2 packed"])
@pytest.mark.parametrize("stride", [1, 24, POSITIONS - 1])
def test_a_long_row_is_scored_by_a_sliding_window_each_token_once(family, stride):
    model, rows, collator = setting(family, [5, POSITIONS, POSITIONS + 1, 90 if stride == 1 else 200, 1])
    expected = []
    for ids in (row["input_ids"] for row in rows):
        # Token t is scored in the first window that reaches it.
        starts = [math.ceil(max(t + 1 - POSITIONS, 0) / stride) * stride for t in range(1, len(ids))]
        windows = {
            start: alone(model, {"input_ids": ids[start : start + POSITIONS]}).logits[0] for start in {0, *starts}
        }
        logits = [windows[start][t - 1 - start] for t, start in enumerate(starts, 1)]
        expected.append(log_probs(torch.stack(logits), torch.tensor(ids[1:])) if logits else torch.zeros(0))
    results = bl.evaluate(model, rows, collator, keep=["token_log_probs"], stride=stride, max_tokens=1000)
    assert_scores(results, expected)
    assert (results.stats["windowed_rows"], results.stats["stride"]) == (2, stride)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_long_masked_row_is_scored_in_the_middle_of_its_windows(family):
    model, _, collator = setting(family)
    row = {"input_ids": [1, *token_rows([100])[0]["input_ids"], 2]}
    masked = collator([row]).rows()[0]
    ids, labels = masked["input_ids"], torch.tensor(masked["labels"])
    # Windows of 62 tokens between the special ones start at 1, 33 and 65, and leave 15 on each side to a neighbour.
    windows = [(1, 1, 48), (33, 48, 80), (65, 80, 101)]
    logits = torch.cat(
        [
            alone(model, {"input_ids": [1, *ids[:-1][start : start + 62], 2]}).logits[
                0, low - start + 1 : high - start + 1
            ]
            for start, low, high in windows
        ]
    )
    with pytest.warns(bl.BatchWarning, match="window of 64 tokens with a stride of 32"):
        results = bl.evaluate(model, [row], collator, keep=["token_log_probs"])
    assert_scores(results, [log_probs(logits[labels[1:-1] != -100], labels[labels != -100])])


def test_a_long_rows_other_outputs_are_refused():
    model, rows, collator = setting("llama", [5, POSITIONS + 1])
    with pytest.raises(bl.BatchError, match="sliding window") as caught:
        bl.evaluate(model, rows, collator, keep=["hidden_states"])
    assert caught.value.row == 1


def test_a_row_that_comes_padded_on_the_left_scores_as_it_would_without():
    model, _, collator = setting("gpt2")
    padded = bl.evaluate(
        model, [{"input_ids": [0, 0, 7, 8, 9], "attention_mask": [0, 0, 1, 1, 1]}], collator, keep=["token_log_probs"]
    )
    assert_scores(padded, [log_probs(*reference("gpt2", model, {"input_ids": [7, 8, 9]})[1:])])


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5"])
def test_torchmetrics_perplexity_gets_the_logits_of_scored_tokens(family):
    model, rows, collator = setting(family)
    expected = torch.cat([log_probs(*reference(family, model, row)[1:]) for row in rows]).mean().neg().exp().item()
    metrics = {"theirs": torchmetrics.text.Perplexity()}
    assert bl.evaluate(model, rows, collator, metrics=metrics, max_tokens=50).metrics["theirs"] == pytest.approx(
        expected, rel=1e-4
    )


def test_torchmetrics_perplexity_does_not_take_probabilities_for_logits():
    rows, metrics = [{"x": [0.25, 0.75], "label": 0}] * 3, {"theirs": torchmetrics.text.Perplexity()}
    results = bl.evaluate(None, rows, step=lambda _, batch: {"chances": batch["x"]}, metrics=metrics)
    assert results.metrics["theirs"] == pytest.approx(4)


def test_a_field_that_the_collator_made_is_not_reported_as_left_out():
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, input_ids, attention_mask, labels=None):
            return self.inner(input_ids, attention_mask, labels=labels)

    model, rows, _ = setting("t5")
    results = bl.evaluate(Wrapper(), rows, bl.Collator(objective=bl.Seq2Seq(0)), keep=["token_log_probs"])
    assert_scores(results, [log_probs(*reference("t5", model, row)[1:]) for row in rows])


@pytest.mark.parametrize("keep", [[], ["logits"]], ids=["sliced head", "whole head"])
def test_a_model_that_does_not_shift_its_labels_gets_the_next_token_loss(keep):
    model, rows = tiny("bart", "ForCausalLM"), token_rows(LENGTHS)
    results = bl.evaluate(model, rows, bl.Collator(objective=bl.CausalLM()), keep=["token_log_probs", *keep])
    assert_scores(results, [log_probs(*reference("gpt2", model, row)[1:]) for row in rows])


def log_probs_alone(model, ids):
    logits = alone(model, {"input_ids": ids}).logits[0, -len(ids) : -1]
    return logits.log_softmax(-1).gather(1, torch.tensor(ids[1:])[:, None])[:, 0]


def with_adapter(kind):
    peft = pytest.importorskip("peft")
    configs = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }
    return peft.get_peft_model(tiny("llama", "ForCausalLM"), configs[kind]).eval()


def test_states_after_a_tuned_prompt_are_cut_where_only_another_field_is_padded():
    model, rows = with_adapter("prompt"), token_rows([2, 2, 4, 4, 7, 7])
    rows = [{**row, "marks": [1] * (1 + number % 2)} for number, row in enumerate(rows)]
    results = bl.evaluate(model, rows, keep=["logits", "hidden_states", "marks"], batch_size=2)
    assert_close(results.column("logits"), [alone(model, {"input_ids": row["input_ids"]}).logits[0] for row in rows])


@pytest.mark.parametrize("keep", [[], ["logits"]])
@pytest.mark.parametrize("kind", ["lora", "prompt", "prefix", "router"])
def test_adapters_and_routers_have_log_probabilities_in_batches(kind, keep):
    model = tiny("mixtral", "ForCausalLM", output_router_logits=True) if kind == "router" else with_adapter(kind)
    rows = token_rows([5, 9, 2, 7, 12])
    results = bl.evaluate(
        model, rows, bl.Collator(objective=bl.CausalLM()), keep=["token_log_probs", "log_prob", *keep]
    )
    expected = [log_probs_alone(model, row["input_ids"]) for row in rows]
    assert_close(results.column("token_log_probs"), expected)
    assert_close(results.padded("log_prob"), torch.stack([row.sum() for row in expected]))
    assert results.metrics["perplexity"] == pytest.approx(float((-torch.cat(expected).mean()).exp()), rel=1e-5)
    assert (results.stats["batching"], results.stats["batches"]) == ("padded", 1)
    for name in keep:
        assert_close(results.column(name), [alone(model, row).logits[0] for row in rows])


def test_a_tuned_prompt_predicts_the_first_of_a_rows_own_labels():
    model, rows = with_adapter("prompt"), [{**row, "labels": row["input_ids"]} for row in token_rows([5, 9, 2])]
    expected = [-alone(model, row).loss * len(row["labels"]) for row in rows]
    assert_close(bl.evaluate(model, rows, keep="log_prob").padded("log_prob"), torch.stack(expected))


def test_a_window_leaves_room_for_a_tuned_prompt():
    model, collator = with_adapter("prompt"), bl.Collator(objective=bl.CausalLM())
    ids = token_rows([70])[0]["input_ids"]
    found = bl.evaluate(model, [{"input_ids": ids}], collator, keep="token_log_probs", stride=30)[0]["token_log_probs"]
    assert_close(found, torch.cat([log_probs_alone(model, ids[:61]), log_probs_alone(model, ids[30:])[30:]]))


@pytest.mark.parametrize("name", ["assistant_masks", "completion_mask"])
def test_only_the_marked_tokens_of_a_chat_are_scored(name):
    model, rows = tiny("llama", "ForCausalLM"), token_rows([5, 9], **{name: lambda _, n: [0] * (n - 2) + [1, 1]})
    results = bl.evaluate(model, rows, bl.Collator(objective=bl.CausalLM()), keep="token_log_probs")
    assert_close(results.column("token_log_probs"), [log_probs_alone(model, row["input_ids"])[-2:] for row in rows])


def test_a_misspelt_mask_is_refused_but_prompts_need_none():
    collator, rows = bl.Collator(objective=bl.CausalLM("typo")), token_rows([5, 9])
    with pytest.raises(bl.BatchError, match="completion_mask= names it") as caught:
        collator(rows)
    assert caught.value.field == "typo"
    assert len(list(bl.predict(tiny("llama", "ForCausalLM"), rows, collator, step=bl.Generate(2)))) == 2


def test_a_completion_that_was_cut_off_has_no_log_probability():
    model, rows = (
        tiny("llama", "ForCausalLM"),
        token_rows([5, 12, 6, 1], completion_mask=lambda _, n: [0] * (n - 1) + [1]),
    )
    collator = bl.Collator(objective=bl.CausalLM(), max_length=8, overflow="truncate")
    with pytest.warns(bl.BatchWarning) as seen:
        found = bl.evaluate(model, rows, collator, keep="log_prob").padded("log_prob")
    assert any("log_prob is NaN for dataset row 1," in str(warning.message) for warning in seen)
    assert found.isnan().tolist() == [False, True, False, False]
    assert_close(found[0], log_probs_alone(model, rows[0]["input_ids"])[-1])
