"""`log_probs` and its gradients, against each sequence run alone."""

import copy
import pickle
import random

import peft
import pytest
import torch
import transformers as tf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: PLC2701

import batchloom as bl
from tests.distributed.ranks import on_ranks
from tests.support import assert_close, choice_rows, family_rows, tiny, token_rows

FORMS = {
    "padded": {},
    "left": {"padding_side": "left", "multiple_of": 8},
    "packed": {"pack": True, "multiple_of": 64},
    "shared": {"pack": True, "share": True, "multiple_of": 8},
}
ROWS, CHOICES = family_rows(7, masks=True), choice_rows(4, prefix=5)


def collator_for(rows, form, **options):
    return bl.Collator(objective=bl.Choices() if "choices" in rows[0] else bl.CausalLM(), **FORMS[form], **options)


def tokens_alone(model, ids, mask):
    ids = torch.tensor(ids)
    logits = model(input_ids=ids[None]).logits[0, -len(ids) : -1]
    return logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0] * torch.tensor(mask[1:])


def scores_alone(model, rows):
    pairs = [(row["input_ids"], row["completion_mask"]) for row in rows]
    pairs = [pair for row in pairs for pair in zip(*row, strict=True)] if "choices" in rows[0] else pairs
    return torch.stack([tokens_alone(model, *pair).sum() for pair in pairs])


def loss_of(scores):
    """Each sequence has a weight of its own, which depends on nothing but its score."""
    return (scores[scores > -torch.inf] / 30).square().sum()


def gradients(model, loss=None):
    if loss is not None:
        model.zero_grad()
        loss.backward()
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: grad.full_tensor() if hasattr(grad, "full_tensor") else grad.clone() for name, grad in found.items()}


def assert_as_alone(model, rows, form):
    found, expected = bl.log_probs(model, collator_for(rows, form)(rows)), scores_alone(model, rows)
    assert_close(found[found > -torch.inf], expected, 1e-4)
    assert_close(gradients(model, loss_of(found)), gradients(model, loss_of(expected)), 2e-4)


@pytest.mark.parametrize("rows", [ROWS, CHOICES, ROWS[:1]], ids=["rows", "choices", "one row"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_scores_and_gradients_are_those_of_the_rows_alone(family, form, rows):
    assert_as_alone(tiny(family, "ForCausalLM"), rows, form)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention": "eager", "vocab_size": 1300, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 4}),
        ("gemma2", {"attention": "eager", "sliding_window": 4, "final_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 3.0}),
        ("cohere", {}),
        ("mixtral", {}),
        ("llama", {"logit_scale": 5.0}),  # A setting that this model does not use.
    ],
)
def test_windows_experts_and_scaled_logits(family, options):
    model = tiny(family, "ForCausalLM", **options)
    assert_as_alone(
        model, [*ROWS, {"input_ids": [5, model.config.vocab_size - 1], "completion_mask": [0, 1]}], "shared"
    )


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("form", ["packed", "shared"])
def test_lora_with_gradient_checkpointing(form, reentrant):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj", *["lm_head"] * reentrant], init_lora_weights=False)
    model = tiny("llama", "ForCausalLM")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_as_alone(peft.get_peft_model(model, config).train(), CHOICES, form)


def test_a_tuned_prompt_is_scored_padded_and_refused_shared():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(tiny("llama", "ForCausalLM"), config)
    assert_as_alone(model, ROWS, "left")
    with pytest.raises(bl.BatchError, match=r"tuned prompt\. Use pack=False"):
        collator_for(ROWS, "shared", model=model)


@pytest.mark.parametrize("how", ["autocast", "weights"])
def test_half_precision_is_as_near_to_float32_as_the_rows_alone_are(how):
    model = tiny("llama", "ForCausalLM", vocab_size=3000, initializer_range=0.1)
    exact = gradients(model, loss_of(scores_alone(model, ROWS)))
    model = model.bfloat16() if how == "weights" else model
    with torch.autocast("cpu", enabled=how == "autocast"):
        found, alone = bl.log_probs(model, collator_for(ROWS, "shared")(ROWS)), scores_alone(model, ROWS)
    assert found.dtype == torch.float32

    def error(scores):
        return sum((grad - exact[name]).square().sum() for name, grad in gradients(model, loss_of(scores)).items())

    assert error(found) < 3 * error(alone)


def test_gradients_accumulate_over_a_loaders_batches():
    model, rows = tiny("llama", "ForCausalLM"), family_rows(20, masks=True)
    expected = gradients(model, loss_of(scores_alone(model, rows)))
    model.zero_grad()
    for batch in bl.loader(rows, collator_for(rows, "shared", model=model), max_tokens=48, shuffle=True):
        loss_of(bl.log_probs(model, batch)).backward()
    assert_close(gradients(model), expected, 2e-4)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        made = func(*args, **(kwargs or {}))
        self.size = max(self.size, made.numel() if torch.is_tensor(made) else 0)
        return made


@pytest.mark.parametrize("head", ["plain", "lora"])
def test_the_logits_of_all_positions_are_neither_made_nor_kept(head):
    model, rows, kept = tiny("llama", "ForCausalLM", vocab_size=8000), token_rows([60] * 12), []
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"])) if head == "lora" else model
    batch = bl.Collator(objective=bl.CausalLM())(rows)
    with Largest() as largest:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            scores = bl.log_probs(model, batch)
        scores.sum().backward()
    assert max(largest.size, sum(kept)) < 12 * 60 * 8000 / 4


@pytest.mark.parametrize("form", FORMS)
def test_values_for_each_token_lie_where_the_labels_do(form):
    model, batch = tiny("gpt2", "ForCausalLM"), collator_for(ROWS, form)(ROWS)
    found, scored = bl.log_probs(model, batch, per_token=True), batch["labels"] != -100
    scored[:, 0] = False
    expected = torch.cat([tokens_alone(model, *row.values()) for row in ROWS])
    assert_close(found[scored], expected[expected != 0], 1e-4)
    assert not found[~scored].any()


def test_an_absent_choice_cannot_win_and_a_row_with_nothing_to_score_gives_zero_gradients():
    model = tiny("llama", "ForCausalLM")
    found = bl.log_probs(model, collator_for(CHOICES, "shared")(CHOICES))
    assert found.isfinite().sum(1).tolist() == [len(row["choices"]) for row in CHOICES]
    assert found.isneginf().any()
    found = bl.log_probs(model, collator_for(ROWS, "shared")([{"input_ids": [5, 6], "completion_mask": [0, 0]}]))
    assert found.tolist() == [0]
    assert not any(grad.any() for grad in gradients(model, found.sum()).values())


def test_other_collators_batches_with_padding_on_both_sides_or_packed():
    model, rng = tiny("gpt2", "ForCausalLM"), random.Random(0)
    before = [rng.randint(0, 44 - len(row["input_ids"])) for row in ROWS]

    def padded(lists):
        return torch.tensor([([0] * n + values + [0] * 44)[:44] for n, values in zip(before, lists, strict=True)])

    batch = {name: padded([row[name] for row in ROWS]) for name in ROWS[0]}
    batch["attention_mask"] = padded([[1] * len(row["input_ids"]) for row in ROWS])
    assert_close(bl.log_probs(model, batch), scores_alone(model, ROWS), 1e-4)
    whole = [{**row, "completion_mask": [1] * len(row["input_ids"])} for row in ROWS]
    assert_close(bl.log_probs(model, tf.DataCollatorWithFlattening()(whole)), scores_alone(model, whole), 1e-4)


@pytest.mark.parametrize("form", ["left", "packed"])
def test_rows_that_bring_positions_on_several_axes(form):
    class TakesAxes(tf.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, position_ids=None, use_cache=None):
            first = position_ids if position_ids is None or position_ids.ndim == 2 else position_ids[0]
            return super().forward(input_ids, attention_mask, first, use_cache=use_cache)

    model, fields = TakesAxes(tiny("llama", "ForCausalLM").config), {"position_ids": bl.Field(token_axis=1)}
    rows = [{**row, "position_ids": [list(range(len(row["input_ids"])))] * 3} for row in ROWS]
    assert_close(bl.log_probs(model, collator_for(rows, form, fields=fields)(rows)), scores_alone(model, ROWS), 1e-4)


def test_a_model_that_changes_its_logits_is_right_and_says_what_it_costs():
    class Odd(tf.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, **options):
            return tf.modeling_outputs.CausalLMOutput(None, super().forward(input_ids, attention_mask).logits.sin())

    with pytest.warns(bl.BatchWarning, match="holds those of all positions"):
        assert_as_alone(Odd(tiny("llama", "ForCausalLM").config), ROWS, "padded")


def test_a_shared_batch_has_each_prefix_once_and_gives_its_rows_back():
    rows = [{"input_ids": ids} for ids in ([5, 6, 7], [8], [5, 6, 9, 9], [5, 6, 7])]
    batch = pickle.loads(pickle.dumps(bl.Collator(pack=True, share=True)(rows)))
    assert batch["input_ids"].tolist() == [[5, 6, 7, 9, 9, 8]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 2, 3, 0]]
    assert [row["input_ids"] for row in batch.rows()] == [row["input_ids"] for row in rows]
    assert batch.select([2, 1])["input_ids"].tolist() == [[5, 6, 9, 9, 8]]
    assert "4 rows, shared" in repr(batch)
    with pytest.raises(bl.BatchError, match=r"Write log_probs\(model, batch\)"):
        tiny("llama", "ForCausalLM")(**batch)


@pytest.mark.parametrize("form", ["packed", "shared"])
@pytest.mark.parametrize("rows", [ROWS, CHOICES], ids=["rows", "choices"])
def test_the_training_collator_also_evaluates_and_checks(rows, form):
    model, collator = tiny("llama", "ForCausalLM"), collator_for(rows, form)
    found = bl.evaluate(model, rows, collator, keep="log_prob").column("log_prob")
    assert_close(torch.cat([torch.as_tensor(row).view(-1) for row in found]), scores_alone(model, rows), 1e-4)
    assert bl.check(rows, collator).ok


def _bloom():
    return tf.BloomForCausalLM(tf.BloomConfig(vocab_size=60, hidden_size=16, n_layer=1, n_head=2))


class DropsTheMask(tf.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, position_ids=None, use_cache=None, **_):
        return super().forward(input_ids, position_ids=position_ids, use_cache=use_cache)


def _maskless():
    return DropsTheMask(tiny("llama", "ForCausalLM").config)


@pytest.mark.parametrize(("make", "setting"), [(_bloom, "pack=False"), (_maskless, "pack=True without share=True")])
def test_a_model_that_cannot_share_is_refused_with_the_setting_that_works(make, setting):
    model = make()
    with pytest.raises(bl.BatchError, match=f"share=True cannot be used.*Use {setting}"):
        collator_for(ROWS, "shared", model=model)
    with pytest.raises(bl.BatchError, match=f"Use {setting}"):
        bl.log_probs(model, collator_for(ROWS, "shared")(ROWS))
    assert_as_alone(model, ROWS, "padded" if setting == "pack=False" else "packed")


@pytest.mark.parametrize("form", FORMS)
def test_rows_on_both_sides_of_a_rotary_switch_are_refused(form):
    scaling = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny("llama", "ForCausalLM", max_position_embeddings=16, rope_parameters=scaling)
    with pytest.raises(bl.BatchError, match="would change a row of 5"):
        bl.log_probs(model, collator_for(ROWS, form)(token_rows([5, 24])))
    assert_as_alone(model, token_rows([5, 16], completion_mask=lambda _, n: [1] * n), form)


def test_what_cannot_be_scored_is_refused():
    model, shared = tiny("gpt2", "ForCausalLM"), collator_for(ROWS, "shared")
    for given, batch, message in [
        (model, ROWS, "takes a collated batch"),
        (model, bl.collate(token_rows([3])), "objective=CausalLM"),
        (model, shared([{"input_ids": [5, 6]}, {"input_ids": [5, 60]}]), "row 1.*token id 60"),
        (model, shared([{"input_ids": [5, 6], "token_type_ids": [0, 1]}]), "token_type_ids.*only tokens can be shared"),
        (tiny("bert", "ForMaskedLM"), shared(ROWS), "causal language models"),
    ]:
        with pytest.raises(bl.BatchError, match=message):
            bl.log_probs(given, batch)
    with pytest.raises(bl.BatchError, match="positions on several axes"):
        collator_for(ROWS, "shared", fields={"position_ids": bl.Field(token_axis=1)})(
            [{"input_ids": [5], "position_ids": [[0]] * 3}]
        )
    for options, message in [({}, "Add pack=True"), ({"pack": True, "seq_idx": True}, "cannot describe shared")]:
        with pytest.raises(bl.BatchError, match=message):
            bl.Collator(share=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"pack": True, "multiple_of": 64}, {"pack": True, "share": True, "multiple_of": 64}]
)
def test_packs_padded_to_the_budget_compile_once(options):
    graphs, model, rows = [], tiny("llama", "ForCausalLM", num_hidden_layers=1), family_rows(30, masks=True)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward, dynamic=False)
    counts = []
    for batch in bl.loader(rows, bl.Collator(**options), max_tokens=64):
        found = bl.log_probs(compiled, batch)
        found.sum().backward()
        assert_close(found, scores_alone(model, [rows[row] for row in batch.row_ids]), 1e-4)
        counts.append(len(graphs))
    assert len(counts) > 2
    assert 0 < counts[0] == counts[-1]


def test_on_a_device(device):
    model = tiny("llama", "ForCausalLM")
    expected = scores_alone(model, CHOICES).detach()
    for form in FORMS:
        with torch.no_grad():
            found = bl.log_probs(model.to(device), collator_for(CHOICES, form)(CHOICES).to(device)).cpu()
        assert_close(found[found.isfinite()], expected, 1e-4)


def _wrapped(model, how):
    if how.startswith("ddp"):
        return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=how == "ddp, finding unused")
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if "bf16" in how else MixedPrecisionPolicy()
    options = {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": policy, "reshard_after_forward": True}
    for module in [*model.model.layers, *[model.lm_head] * ("head" in how), model]:
        fully_shard(module, **options)
    return model


def _on_a_rank(_, how, rows):
    model = tiny("llama", "ForCausalLM", vocab_size=1100).train()
    model.gradient_checkpointing_enable()
    wrapped, weights = _wrapped(model, how), []
    collator = collator_for(rows, "shared", model=wrapped if "head" in how else None)
    for batch in bl.loader(rows, collator, max_tokens=8, shard=True):
        (2 * loss_of(bl.log_probs(wrapped, batch))).backward()
        weights.append(batch.weight)
    return gradients(model), weights


@pytest.mark.parametrize("how", ["ddp", "ddp, finding unused", "fsdp", "fsdp with the head apart", "fsdp in bf16"])
def test_gradients_on_two_ranks_with_a_filler(how):
    model, rows = tiny("llama", "ForCausalLM", vocab_size=1100), copy.deepcopy(CHOICES[:3])
    expected, replies = gradients(model, loss_of(scores_alone(model, rows))), on_ranks(2, _on_a_rank, how, rows)
    assert [weights for _, weights in replies] == [[1, 1], [1, 0]]
    for found, _ in replies:
        for name, grad in expected.items():
            assert (found[name] - grad).norm() < (0.1 if "bf16" in how else 1e-4) * grad.norm(), name
