import wave

import numpy as np
import pytest
import torch
import transformers as tf
from packaging.version import Version

import batchloom as bl
from batchloom.hf import Seq2SeqTrainer
from tests.hosts.trainers import arguments, loss_alone
from tests.support import a_target, random_lengths, tiny, token_rows, word_tokenizer

TOKENIZER = word_tokenizer()
ROWS = token_rows(random_lengths(11, 12), labels=a_target)


def generating(**options):
    return arguments(
        kind=tf.Seq2SeqTrainingArguments, predict_with_generate=True, per_device_eval_batch_size=4, **options
    )


def ending_model(family, head):
    """Many tokens end a row, so that rows end at different steps."""
    model = tiny(family, head)
    model.generation_config.eos_token_id = list(range(2, 60, 5))
    return model


def generated_alone(model, row, **options):
    ids = torch.tensor([row["input_ids"]])
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()


def assert_rows(predictions, model, rows, **options):
    expected = [generated_alone(model, row, **options) for row in rows]
    assert len(set(map(len, expected))) > 1
    assert predictions.tolist() == [ids + [0] * (predictions.shape[1] - len(ids)) for ids in expected]


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        ({}, {"max_new_tokens": 7}, {"max_new_tokens": 7}),
        ({"generation_max_length": 5, "generation_num_beams": 2}, {}, {"max_length": 5, "num_beams": 2}),
        ({}, {}, {}),
    ],
)
def test_generated_ids_are_those_of_each_row_alone(ours, settings, options, expected):
    model, seen = ending_model("bart", "ForSeq2SeqLM"), []
    collator = bl.Collator(objective=bl.Seq2Seq()) if ours else tf.DataCollatorForSeq2Seq(TOKENIZER, model)
    trainer = Seq2SeqTrainer(
        model,
        generating(include_for_metrics=["inputs", "loss"], **settings),
        collator,
        compute_metrics=lambda prediction: seen.append(prediction) or {},
    )
    output = trainer.predict([{**row, "answer": f"a{n}"} for n, row in enumerate(ROWS)], **options)

    assert_rows(output.predictions, model, ROWS, **expected)
    assert [ids[ids != -100].tolist() for ids in output.label_ids] == [row["labels"] for row in ROWS]
    assert output.metrics["test_loss"] == pytest.approx(loss_alone(model, ROWS), rel=1e-6)
    assert output.results[3]["sequences"].tolist() == generated_alone(model, ROWS[3], **expected)[1:]
    assert seen[0].results[3]["answer"] == "a3"
    assert seen[0].losses[3] == pytest.approx(loss_alone(model, ROWS[3:4]), rel=1e-5)
    assert len(TOKENIZER.batch_decode(seen[0].inputs)) == len(TOKENIZER.batch_decode(output.predictions)) == 11


@pytest.mark.parametrize("options", [{"max_new_tokens": 6}, {"max_length": 16}])
def test_a_decoder_gives_its_prompt_and_the_new_tokens(options):
    model, rows = ending_model("gpt2", "ForCausalLM"), token_rows(random_lengths(11, 12))
    output = Seq2SeqTrainer(model, generating(), tf.DataCollatorWithPadding(TOKENIZER)).predict(rows, **options)
    assert_rows(output.predictions, model, rows, **options)
    assert output.label_ids is None
    assert output.results.stats["batching"] == (
        "continuous" if Version(tf.__version__) >= Version("4.55") else "padded"
    )


def test_options_reach_each_set_of_a_dict():
    model, seen = ending_model("bart", "ForSeq2SeqLM"), []
    trainer = Seq2SeqTrainer(model, generating(), bl.Collator(), compute_metrics=lambda p: seen.append(p) or {})
    trainer.evaluate({"a": ROWS[:6], "b": ROWS}, max_new_tokens=5)
    assert_rows(seen[1].predictions, model, ROWS, max_new_tokens=5)


def test_batch_metrics_and_label_smoothing_while_generating():
    model, parts = ending_model("bart", "ForSeq2SeqLM"), []
    options = generating(batch_eval_metrics=True, label_smoothing_factor=0.1)

    def compute_metrics(prediction, compute_result):
        parts.append(prediction.predictions)

    trainer = Seq2SeqTrainer(
        model, options, tf.DataCollatorForSeq2Seq(TOKENIZER, model), compute_metrics=compute_metrics
    )
    loss = trainer.evaluate(ROWS, max_new_tokens=5)["eval_loss"]
    assert_rows(parts[1].numpy(), model, ROWS[4:8], max_new_tokens=5)
    logits = [model(**{name: torch.tensor([ids]) for name, ids in row.items()}).logits[0] for row in ROWS]
    labels = torch.tensor(np.concatenate([row["labels"] for row in ROWS]))
    expected = torch.nn.functional.cross_entropy(torch.cat(logits), labels, label_smoothing=0.1)
    assert loss == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.real_model
def test_whisper_with_a_collator_of_the_users_own(public_data):
    processor = tf.AutoProcessor.from_pretrained("openai/whisper-tiny")
    model, rows = tf.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny"), []
    for name, text in (("0_george_0", "zero"), ("6_theo_0", "six, I said"), ("9_jackson_0", "nine")):
        with wave.open(str(public_data / f"fsdd/{name}.wav")) as file:
            sound = np.frombuffer(file.readframes(file.getnframes()), np.int16).repeat(2) / 2**15
        features = processor.feature_extractor(sound, sampling_rate=16000)["input_features"][0]
        rows.append({"input_features": features, "labels": processor.tokenizer(text)["input_ids"][1:]})

    def collate(rows):
        labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["labels"]) for row in rows], True, -100)
        return {"input_features": torch.tensor(np.stack([row["input_features"] for row in rows])), "labels": labels}

    stock, ours = (
        kind(model, generating(), collate, processing_class=processor.tokenizer).predict(rows, language="en")
        for kind in (tf.Seq2SeqTrainer, Seq2SeqTrainer)
    )
    texts = [processor.batch_decode(output.predictions, skip_special_tokens=True) for output in (stock, ours)]
    assert texts[0] == texts[1]
    assert all(texts[1])
    assert ours.metrics["test_loss"] == pytest.approx(stock.metrics["test_loss"], rel=1e-4)


def test_a_subclass_that_calls_the_loop_itself_keeps_its_options():
    class Direct(Seq2SeqTrainer):
        def predict(self, rows, **options):
            self._gen_kwargs = options
            return self.evaluation_loop(self.get_test_dataloader(rows), "Prediction")

    model = ending_model("bart", "ForSeq2SeqLM")
    with pytest.warns(bl.BatchWarning, match="one at a time"):
        predictions = Direct(model, generating(), bl.Collator()).predict(ROWS, max_new_tokens=5).predictions
    assert_rows(predictions, model, ROWS, max_new_tokens=5)


@pytest.mark.parametrize("max_length", [19, 20])
def test_the_models_own_max_length(max_length):
    model = tiny("gpt2", "ForCausalLM", eos_token_id=None)
    model.generation_config.max_length = max_length
    output = Seq2SeqTrainer(model, generating(), bl.Collator()).predict(token_rows([12]))
    assert output.predictions[0].tolist() == generated_alone(model, token_rows([12])[0])


def test_a_decoders_prompt_stays_in_front_of_its_tokens():
    model, rows = tiny("bart", "ForSeq2SeqLM"), [{**row, "decoder_input_ids": [2, 9, 11]} for row in token_rows([4, 7])]
    output = Seq2SeqTrainer(model, generating(), bl.Collator()).predict(rows, max_length=8)
    for found, row in zip(output.predictions, rows, strict=True):
        assert found.tolist() == generated_alone(model, row, decoder_input_ids=torch.tensor([[2, 9, 11]]), max_length=8)
