"""Vision-language and audio-language models with no declarations, against the stock processor on each row alone."""

import pytest
import torch
import transformers

import batchloom as bl
from batchloom.hf import Trainer
from tests.media import FAMILIES, answer_alone, chats, model_of, picture, processed, processor_of, says
from tests.support import assert_close

every_family = pytest.mark.parametrize("family", [*FAMILIES, "qwen2_audio"])


def set_up(family, counts=(0, 1, 3, 0, 2, 1)):
    return model_of(family), processor_of(family), chats(counts, "audio" if family == "qwen2_audio" else "image")


def as_row(inputs):
    """What a user keeps of the processor's output for one row."""
    tokens = inputs["input_ids"].shape
    return {name: value[0] if value.shape == tokens else value for name, value in inputs.items()}


@every_family
@torch.no_grad()
def test_losses_and_hidden_states_are_those_of_the_rows_alone(family):
    model, processor, rows = set_up(family)
    collator, encoded = bl.Collator(processor, objective=bl.CausalLM()), bl.encode(rows, processor)
    assert bl.check(encoded, collator, model).ok
    results = bl.evaluate(model, encoded, collator, keep=["token_log_probs", "hidden_states"], batch_size=4)
    assert results.stats["batching"] == "padded"
    alone = [answer_alone(model, processor, row) for row in rows]
    for found, (log_probs, states) in zip(results, alone, strict=True):
        assert_close(found["token_log_probs"], log_probs, 1e-4)
        assert_close(found["hidden_states"][-1], states, 1e-4)
    assert results.metrics["loss"] == pytest.approx(-torch.cat([own for own, _ in alone]).mean().item(), abs=1e-4)


@every_family
@torch.no_grad()
def test_rows_that_the_processor_made_need_no_declarations(family):
    model, processor, rows = set_up(family)
    inputs = [processed(processor, row) for row in rows]
    made, collator = list(map(as_row, inputs)), bl.Collator(processor, multiple_of=8)
    assert (report := bl.check(made, collator, model)).ok, report
    results = bl.evaluate(model, made, collator, keep=["logits"])
    assert results.stats["batching"] == "padded"
    for found, own in zip(results, inputs, strict=True):
        assert_close(found["logits"], model(**own).logits[0], 1e-4)


@pytest.mark.parametrize(("family", "beams"), [*((own, 1) for own in [*FAMILIES, "qwen2_audio"]), ("llava", 2)])
def test_generation_is_that_of_the_rows_alone(family, beams):
    model, processor, rows = set_up(family, (0, 1, 3, 2))
    prompts = bl.encode([{**row, "messages": row["messages"][:-1]} for row in rows], processor)
    results = bl.evaluate(
        model, prompts, bl.Collator(processor), step=bl.Generate(4, num_beams=beams), keep=["sequences"]
    )
    for found, row in zip(results, rows, strict=True):
        inputs = processed(processor, row, prompt_only=True)
        made = model.generate(**inputs, max_new_tokens=4, num_beams=beams)
        assert found["sequences"].tolist() == made[0, inputs["input_ids"].shape[1] :].tolist()


def questions_of(rows):
    return [
        {**row, "prompt": row["messages"][:1], "choices": ["yes", "no", "maybe"][: 2 + number % 2], "label": 0}
        for number, row in enumerate(rows)
    ]


def choices_alone(model, processor, row):
    whole = [{**row, "messages": [*row["prompt"], says("assistant", choice)]} for choice in row["choices"]]
    return torch.stack([answer_alone(model, processor, own)[0].sum() for own in whole])


def gradients(model, loss):
    return torch.autograd.grad(loss, [own for own in model.parameters() if own.requires_grad], materialize_grads=True)


@every_family
def test_each_choice_gets_its_rows_pictures(family):
    model, processor, rows = set_up(family, (2, 0, 1))
    questions = questions_of(rows)
    encoded, alone = bl.encode(questions, processor), [choices_alone(model, processor, row) for row in questions]
    collator = bl.Collator(processor, objective=bl.Choices(), padding_side="left")
    assert_close(bl.evaluate(model, encoded, collator, keep=["log_prob"]).column("log_prob"), alone, 1e-4)
    scores = bl.log_probs(model, collator(encoded))
    assert_close(scores[scores > -torch.inf], torch.cat(alone), 1e-4)
    assert_close(gradients(model, scores[:, 0].mean()), gradients(model, sum(own[0] for own in alone) / 3), 1e-3)


@pytest.mark.parametrize("family", ["llava", "gemma3", "idefics3"])
def test_a_picture_is_encoded_once_for_all_its_choices(family):
    model, processor, (row,) = set_up(family, [2])
    seen = []
    first_layer = next(module for module in model.modules() if isinstance(module, torch.nn.Conv2d))
    first_layer.register_forward_hook(lambda _, given, __: seen.append(len(given[0])))
    question = {"prompt": row["messages"][:1], "images": row["images"], "choices": ["a", "b", "c"]}
    bl.evaluate(model, bl.encode([question], processor), bl.Collator(processor, objective=bl.Choices()), check=False)
    assert seen == [processed(processor, row)["pixel_values"].shape[:-3].numel()]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{"padding_side": "left", "multiple_of": 8}, {"pack": True}])
def test_a_training_batch_gives_the_gradients_of_its_rows_alone(family, options):
    model, processor, rows = set_up(family, (0, 1, 3))
    collator = bl.Collator(processor, objective=bl.CausalLM(), **options)
    if "pack" in options and family not in ("llava", "idefics3"):
        with pytest.raises(bl.BatchError, match="Do not pack"):
            collator(bl.encode(rows, processor))
        return
    batch, alone = collator(bl.encode(rows, processor)), [answer_alone(model, processor, row)[0] for row in rows]
    scores, expected = bl.log_probs(model, batch), gradients(model, -torch.cat(alone).mean())
    assert_close(scores, torch.stack([own.sum() for own in alone]), 1e-4)
    for loss in model(**batch).loss, -scores.sum() / sum(map(len, alone)):
        assert_close(gradients(model, loss), expected, 1e-4)


@pytest.mark.parametrize(("family", "pack"), [("qwen2_vl", False), ("idefics3", False), ("idefics3", True)])
def test_the_trainer_keeps_the_pictures(family, pack, tmp_path):
    model, processor, rows = set_up(family)
    reference = model_of(family)
    alone = -torch.cat([answer_alone(reference, processor, row)[0] for row in rows]).mean()
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=1,
        optim="sgd",
        learning_rate=1,
        max_grad_norm=0,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    encoded = bl.encode(rows, processor)
    trainer = Trainer(model, arguments, bl.Collator(processor, objective=bl.CausalLM(), pack=pack), encoded, encoded)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(alone.item(), abs=1e-4)
    trainer.train()
    alone.backward()
    for new, old in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(new, old if old.grad is None else old - old.grad, 1e-4)


def same_tokens(family):
    """Rows that differ only in the colours of their pictures."""
    model, processor, (row,) = set_up(family, [1])
    return model, processor, [{**row, "images": [picture(seed).resize((24, 16))]} for seed in range(4)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("ignore:.*(not shared|decod):batchloom.BatchWarning")
@torch.no_grad()
def test_rows_with_the_same_tokens_and_other_pictures_share_nothing(family):
    model, processor, rows = same_tokens(family)
    alone = [answer_alone(model, processor, own)[0].sum() for own in rows]
    assert len({round(own.item(), 3) for own in alone}) == len(rows)
    encoded, made = bl.encode(rows, processor), [as_row(processed(processor, row)) for row in rows]
    made = [{**own, "completion_mask": row["completion_mask"]} for own, row in zip(made, encoded, strict=True)]
    declared = dict.fromkeys([name for name in made[0] if name.startswith(("pixel", "image"))], bl.Field(join="concat"))
    sharing = bl.Collator(processor, pack=True, share=True)
    for data, collator in (
        (encoded, sharing),
        (made, bl.Collator(processor.tokenizer, fields=declared, objective=bl.CausalLM())),
    ):
        results = bl.evaluate(model, data, collator, keep=["log_prob"], share=True, check=False)
        assert_close(results.column("log_prob"), alone, 1e-4)
    for collator, data in (
        (sharing, encoded),
        (bl.Collator(processor.tokenizer, fields=declared, pack=True, share=True), made),
        (bl.Collator(processor, objective=bl.Choices(), pack=True), bl.encode(questions_of(rows), processor)),
    ):
        with pytest.raises(bl.BatchError, match=r"be shared, or packed by choice|Do not pack"):
            bl.log_probs(model, collator(data))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("ignore::batchloom.BatchWarning")
def test_prompts_with_the_same_tokens_generate_from_their_own_pictures(family):
    model, processor, rows = same_tokens(family)
    prompts, options = bl.encode(rows, processor, add_generation_prompt=True), {"share": True, "check": False}
    results = bl.evaluate(model, prompts, bl.Collator(processor), step=bl.Generate(2), keep="log_prob", **options)
    for found, row in zip(results, rows, strict=True):
        inputs = processed(processor, row, prompt_only=True)
        made = model.generate(**inputs, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
        assert_close(found["log_prob"], torch.cat(made.logits).log_softmax(-1).amax(-1).sum().item(), 1e-4)


@torch.no_grad()
def test_a_folder_is_resumed_only_with_the_same_pictures(tmp_path):
    model, processor, rows = same_tokens("llava")
    collator, alone = bl.Collator(processor, objective=bl.CausalLM()), [answer_alone(model, processor, r) for r in rows]
    for options in ({"num_workers": 2, "batch_size": 2}, {"out": tmp_path}, {"out": tmp_path}):
        results = bl.evaluate(model, bl.encode(rows, processor), collator, keep=["log_prob"], **options)
        assert_close(results.column("log_prob"), [own.sum() for own, _ in alone], 1e-4)
    with pytest.raises(bl.BatchError, match="overwrite"):
        bl.evaluate(model, bl.encode(rows[::-1], processor), collator, keep=["log_prob"], out=tmp_path)


@torch.no_grad()
def test_a_model_that_mixes_up_pictures_is_found_after_rows_of_text():
    model, processor, rows = set_up("llava", (0, 0, 0, 1, 1, 1))
    model.model.multi_modal_projector.register_forward_hook(lambda _, __, made: made.flip(0))
    collator = bl.Collator(processor, objective=bl.CausalLM())
    with pytest.warns(bl.BatchWarning, match="differs from that row run alone"):
        results = bl.evaluate(model, bl.encode(rows, processor), collator, keep=["token_log_probs"], batch_size=3)
    for found, row in zip(results, rows, strict=True):
        assert_close(found["token_log_probs"], answer_alone(model, processor, row)[0], 1e-4)


@torch.no_grad()
def test_a_rows_own_positions_on_three_axes_reach_the_model():
    model, processor, rows = set_up("qwen2_vl", (0, 1, 2))
    inputs = [processed(processor, row) for row in rows]
    for own in inputs:
        own["position_ids"] = torch.arange(own["input_ids"].shape[1]) * torch.tensor([1, 2, 3])[:, None, None]
    made = [{**as_row(own), "position_ids": own["position_ids"][:, 0]} for own in inputs]
    for found, own in zip(bl.evaluate(model, made, bl.Collator(processor), keep=["logits"]), inputs, strict=True):
        assert_close(found["logits"], model(**own).logits[0], 1e-4)


def test_no_window_cuts_through_a_picture():
    model, processor, rows = set_up("llava", (0, 2))
    with pytest.raises(bl.BatchError, match=r"dataset row 1.*would cut through"):
        bl.evaluate(model, bl.encode(rows, processor), bl.Collator(processor, objective=bl.CausalLM()), context=16)


@pytest.mark.parametrize("family", FAMILIES)
def test_check_names_rows_whose_placeholders_and_pictures_disagree(family):
    model, processor, rows = set_up(family)
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    made = [as_row(processed(processor, row)) for row in rows]
    pixels = [name for name in made[2] if name.startswith(("pixel", "image"))]
    for own in (encoded := bl.encode(rows, processor)), made:
        names = ["images"] if own is encoded else pixels
        own[0], own[4] = ({**own[at], **{name: own[2][name] for name in names}} for at in (0, 4))
        own[1] = {name: value for name, value in own[1].items() if name not in names}
        faults = bl.check(own, bl.Collator(processor)).faults
        assert sorted(fault.row for fault in faults) == [0, 1, 4]
        assert all("placeholder" in fault.problem for fault in faults)
    if family != "idefics3":  # Without the processor, the model's config tells.
        collator = bl.Collator(processor.tokenizer, fields=dict.fromkeys(pixels, bl.Field(join="concat")))
        assert sorted(fault.row for fault in bl.check(made, collator, model).faults) == [0, 1, 4]
        assert "Give the Collator the model's processor" in str(bl.check([made[2]] * 2, bl.Collator(), model))
