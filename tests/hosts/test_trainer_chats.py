"""Training on encoded chats, and on shared batches, against each row run alone."""

import datasets
import pytest
import torch
import transformers as tf

import batchloom as bl
from batchloom.hf import Trainer
from tests.hosts.test_trainer_ranks import on_two
from tests.hosts.trainers import ONE_STEP, after_one_step, arguments, loss_alone, skip_unless_packs, weights
from tests.loading.test_stream_state import Stateful
from tests.running.test_log_probs import scores_alone
from tests.support import assert_close, choice_rows, family_rows, tiny, word_tokenizer

TOKENIZER = word_tokenizer(eos_token="[SEP]")
TOKENIZER.chat_template = (
    "{% for m in messages %}{{ m.role[0] }} , {{ m.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}a , {% endif %}"
)
TURNS = [["what is it", answer, *["why", "so"] * (n % 2)] for n, answer in enumerate(["a cat", "a dog", "no", "mine"])]
TURNS += [["who", "me"], ["how far", "very far"], ["where", "here", "when", "now"]]
CHATS = [
    {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]}
    for turns in TURNS
]
FORMS = {"padded": {}, "packed": {"pack": True}, "shared": {"pack": True, "share": True}}


def by_hand(turns):
    row = {"input_ids": [], "labels": []}
    for n, text in enumerate(turns):
        head, said = (TOKENIZER.encode(part, add_special_tokens=False) for part in ("ua"[n % 2] + ",", f"{text} [SEP]"))
        row["input_ids"] += head + said
        row["labels"] += [-100] * len(head) + (said if n % 2 else [-100] * len(said))
    return row


REFERENCE = list(map(by_hand, TURNS))


def causal():
    model = tiny("llama", "ForCausalLM")
    skip_unless_packs(model)
    return model


def trainer_for(model, form, kind=Trainer, source=list, max_tokens=40, **options):
    rows, collator = bl.encode(source(CHATS), TOKENIZER), bl.Collator(TOKENIZER, objective=bl.CausalLM(), **FORMS[form])
    options = arguments(**{"gradient_accumulation_steps": 16, **ONE_STEP, **options})
    return kind(model, options, collator, train_dataset=rows, eval_dataset=rows, max_tokens=max_tokens)


@pytest.mark.parametrize(("source", "max_tokens"), [(list, 40), (datasets.Dataset.from_list, 40), (list, None)])
@pytest.mark.parametrize("form", FORMS)
def test_only_the_assistants_turns_are_trained_on_and_each_example_has_its_loss(form, source, max_tokens):
    trainer = trainer_for(model := causal(), form, source=source, max_tokens=max_tokens)
    loss = loss_alone(model, REFERENCE, 1)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, rel=1e-5)
    each = [loss_alone(model, [row], 1) for row in REFERENCE]
    assert [float(row["loss"]) for row in trainer.results] == pytest.approx(each, rel=1e-4)
    assert trainer.train().training_loss == pytest.approx(loss, rel=1e-5)
    assert_close(weights(model), after_one_step(causal(), REFERENCE, 1))


def _one_step(form):
    trainer_for(model := causal(), form).train()
    return weights(model)


@pytest.mark.parametrize("form", ["packed", "shared"])
def test_on_two_ranks(form):
    expected = after_one_step(causal(), REFERENCE, 1)
    for found in on_two(_one_step, form):
        assert_close(found, expected)


@pytest.mark.parametrize("bf16", [False, True])
def test_lora_with_checkpointing_and_mixed_precision(bf16):
    peft = pytest.importorskip("peft")

    def adapted():
        return peft.get_peft_model(causal(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))

    start, checkpoints = weights(adapted()), {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
    trainer_for(model := adapted(), "shared", bf16=bf16, gradient_checkpointing=True, **checkpoints).train()
    expected = after_one_step(adapted(), REFERENCE, 1)
    assert (weights(model) - expected).norm() < (0.1 if bf16 else 1e-4) * (expected - start).norm()


def test_a_subclass_that_only_watches_the_step_can_share():
    class Watching(Trainer):
        def training_step(self, model, inputs, *args):
            widths.append(inputs["input_ids"].shape[1])
            return super().training_step(model, inputs, *args)

    widths = []
    trainer_for(model := causal(), "shared", Watching).train()
    assert sum(widths) < 0.9 * sum(len(row["input_ids"]) for row in REFERENCE)
    assert_close(weights(model), after_one_step(causal(), REFERENCE, 1))


def test_packs_keep_a_routers_term():
    model = tiny("mixtral", "ForCausalLM", output_router_logits=True, router_aux_loss_coef=1.0)
    skip_unless_packs(model)
    trainer = trainer_for(model, "packed", max_tokens=256)
    expected = model(**trainer.data_collator(trainer.train_dataset))
    assert expected.aux_loss > 1
    assert trainer.train().training_loss == pytest.approx(expected.loss.item(), rel=1e-5)


def test_a_loss_that_sharing_cannot_give_is_refused():
    with pytest.raises(bl.BatchError, match=r"label smoothing.*Leave out share=True"):
        trainer_for(causal(), "shared", label_smoothing_factor=0.1).train()
    with pytest.raises(bl.BatchError, match="Use pack=True without share=True"):
        trainer_for(tiny("mixtral", "ForCausalLM", output_router_logits=True), "shared").train()
    with pytest.raises(bl.BatchError, match="Override compute_loss"):
        Trainer(causal(), arguments(), bl.Collator(objective=bl.Choices()), train_dataset=choice_rows(2)).train()


@pytest.mark.parametrize("form", FORMS)
def test_a_loss_of_ones_own_over_choices(form):
    class Choosing(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            scores = bl.log_probs(model, inputs)
            loss = torch.nn.functional.cross_entropy(scores, inputs["labels"])
            return (loss, {}) if return_outputs else loss

    rows, model, reference = choice_rows(7, prefix=4), causal(), causal()
    loss = torch.stack([-scores_alone(reference, [row]).log_softmax(0)[row["label"]] for row in rows]).mean()
    loss.backward()
    torch.optim.SGD(reference.parameters(), ONE_STEP["learning_rate"]).step()
    collator, options = bl.Collator(objective=bl.Choices(), **FORMS[form]), {"gradient_accumulation_steps": 8}
    trainer = Choosing(model, arguments(**options, **ONE_STEP), collator, train_dataset=rows, max_tokens=128)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)
    trainer.train()
    assert_close(weights(model), weights(reference), 1e-4)


def test_a_stream_resumes_through_its_own_state(tmp_path):
    def run(resume=None):
        model, stream = causal(), Stateful(rows)
        options = arguments(tmp_path, max_steps=14, gradient_accumulation_steps=2, save_strategy="steps", save_steps=12)
        Trainer(model, options, bl.Collator(pack=True, share=True), train_dataset=stream, max_tokens=256).train(resume)
        return weights(model), stream.read

    rows = [row for seed in range(40) for row in family_rows(8, seed)] * 16
    (whole, read), (found, read_again) = run(), run(str(tmp_path / "checkpoint-12"))
    assert torch.equal(found, whole)
    assert read_again < read or not hasattr(tf.Trainer, "get_resumed_dataloader")
