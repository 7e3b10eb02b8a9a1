import math

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional

import batchloom as bl
from tests.support import (
    Pooler,
    a_class,
    a_target,
    alone,
    assert_close,
    random_lengths,
    tags,
    tiny,
    token_rows,
    word_tokenizer,
)

every_size = pytest.mark.parametrize("size", [{}, {"batch_size": 1}, {"batch_size": 2}, {"max_tokens": 50}], ids=str)
LENGTHS = random_lengths(13)


def scored(row):
    labels = row["labels"]
    return sum(label != -100 for label in labels) if isinstance(labels, list) and type(labels[0]) is int else 1


def reference_loss(model, rows, weight=scored):
    rows = [row for row in rows if weight(row)]
    return sum(alone(model, row)["loss"].item() * weight(row) for row in rows) / sum(map(weight, rows))


def vector(rng, _):
    return [float(rng.random() < 0.5) for _ in range(3)]


@every_size
@pytest.mark.parametrize(
    ("head", "options", "label"),
    [
        ("ForSequenceClassification", {"num_labels": 3}, a_class),
        ("ForSequenceClassification", {"num_labels": 3}, lambda rng, _: [rng.randrange(3)]),
        ("ForSequenceClassification", {"num_labels": 1}, lambda rng, _: rng.random()),
        ("ForSequenceClassification", {"num_labels": 3, "problem_type": "regression"}, vector),
        ("ForSequenceClassification", {"num_labels": 3, "problem_type": "multi_label_classification"}, vector),
        ("ForTokenClassification", {"num_labels": 3}, tags),
    ],
    ids=["classes", "classes in lists", "regression", "three outputs", "several labels", "tokens"],
)
def test_known_losses_equal_the_one_row_reference(head, options, label, size):
    model, rows = tiny("bert", head, **options), token_rows(LENGTHS, labels=label)
    results = bl.evaluate(model, rows, keep=["loss"], **size)
    assert results.metrics == {"loss": pytest.approx(reference_loss(model, rows), rel=1e-5)}
    expected = torch.stack([alone(model, row).loss for row in rows])
    torch.testing.assert_close(results.padded("loss").float(), expected, equal_nan=True, rtol=1e-4, atol=1e-5)


@every_size
@pytest.mark.parametrize("how", ["logits", "function", "vector"])
def test_tokens_weigh_equally_and_an_ignored_row_weighs_nothing(size, how):
    rows = [
        {"cost": [4.0], "labels": [0]},
        {"cost": [1.0] * 3, "labels": [0] * 3},
        {"cost": [9.0] * 2, "labels": [-100] * 2},
    ]

    def step(_, batch):
        logits = torch.stack([-batch["cost"], torch.log1p(-torch.exp(-batch["cost"]))], -1)
        return {"logits": {"logits": logits}, "function": batch["cost"], "vector": {"loss": batch["cost"]}}[how]

    def loss(costs, batch):
        return (costs * (batch["labels"] != -100)).sum(1), (batch["labels"] != -100).sum(1)

    results = bl.evaluate(None, rows, step=step, loss=loss if how == "function" else None, **size)
    assert results.metrics["loss"] == pytest.approx(1.75)


class OwnLoss(Pooler):
    def forward(self, input_ids, labels, attention_mask=None):
        logits = super().forward(input_ids, attention_mask)["logits"]
        return {"logits": logits, "loss": functional.cross_entropy(logits, labels)}


def test_soft_labels():
    model, rows = OwnLoss(), token_rows(LENGTHS, labels=lambda rng, _: rng.sample([0.125, 0.25, 0.625], 3))
    assert bl.evaluate(model, rows).metrics["loss"] == pytest.approx(reference_loss(model, rows), rel=1e-5)


def test_a_bfloat16_loss_is_not_rounded_to_bfloat16():
    model, rows = (
        tiny("bert", "ForSequenceClassification", num_labels=3).bfloat16(),
        token_rows(LENGTHS, labels=a_class),
    )
    results = bl.evaluate(model, rows, keep=["logits", "labels"])
    expected = functional.cross_entropy(results.padded("logits").double(), results.padded("labels"))
    assert results.metrics["loss"] == pytest.approx(expected.item(), rel=1e-12)


@every_size
def test_a_causal_models_loss_is_shifted(size):
    model, rows = tiny("gpt2", "ForCausalLM"), [{**row, "labels": row["input_ids"]} for row in token_rows(LENGTHS)]
    expected = reference_loss(model, rows, lambda row: len(row["labels"]) - 1)
    assert bl.evaluate(model, rows, **size).metrics["loss"] == pytest.approx(expected, rel=1e-5)


def test_no_loss_is_assumed_for_labels_that_may_need_shifting():
    rows = [{**row, "labels": row["input_ids"]} for row in token_rows([5, 6])]
    with pytest.warns(bl.BatchWarning, match="shifting"):
        results = bl.evaluate(tiny("gpt2", "ForCausalLM"), rows, step=lambda model, batch: model(batch["input_ids"]))
    assert results.metrics == {}


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_nan_is_reported_with_its_row_and_stays_in_the_total(batch_size):
    rows = token_rows(LENGTHS, labels=lambda rng, _: rng.random())
    rows[7]["labels"] = math.nan
    with pytest.warns(bl.BatchWarning, match="dataset row 7,"):
        results = bl.evaluate(tiny("bert", "ForSequenceClassification", num_labels=1), rows, batch_size=batch_size)
    assert math.isnan(results.metrics["loss"])
    assert results.stats["nonfinite_loss_rows"] == [7]


@every_size
def test_rows_without_an_optional_label_weigh_nothing(size):
    model, rows = tiny("bert", "ForSequenceClassification", num_labels=3), token_rows(LENGTHS, labels=a_class)
    mixed = rows + token_rows([3, 30, 30])
    metrics = {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=3)}
    found = bl.evaluate(model, mixed, bl.Collator(fields={"labels": bl.Field(optional=True)}), metrics=metrics, **size)
    assert found.metrics == pytest.approx(bl.evaluate(model, rows, metrics=metrics).metrics)


@every_size
@pytest.mark.parametrize("own_loss", [True, False])
def test_too_few_token_labels_are_not_hidden_by_padding(size, own_loss):
    rows = token_rows([4, 6, 6, 5, 7, 3], labels=lambda rng, n: [1] * n)
    rows[3]["labels"].pop()
    step = None if own_loss else lambda model, batch: model(batch["input_ids"], batch["attention_mask"])
    with pytest.raises(bl.BatchError) as caught:
        bl.evaluate(tiny("bert", "ForTokenClassification"), rows, step=step, **size)
    assert (caught.value.field, caught.value.row) == ("labels", 3)


def test_a_loss_function_must_answer_for_each_row():
    with pytest.raises(bl.BatchError, match="each of the 2 rows"):
        bl.evaluate(Pooler(), token_rows([3, 4]), loss=lambda outputs, _: (outputs["logits"].sum(), 1))


@every_size
def test_an_absent_choice_never_wins(size):
    def choices(rng, n):
        return [a_target(rng, n) for _ in range(2 + n % 3)]

    model, rows = (
        tiny("bert", "ForMultipleChoice"),
        token_rows(LENGTHS, input_ids=choices, labels=lambda rng, _: rng.randrange(2)),
    )
    logits = []
    for row in rows:
        pooled = torch.cat([alone(model.bert, {"input_ids": ids}).pooler_output for ids in row["input_ids"]])
        logits.append(model.classifier(pooled)[:, 0].detach())
    metrics = {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=4)}
    results = bl.evaluate(model, rows, keep=["logits"], metrics=metrics, **size)
    assert_close(results.column("logits"), logits)
    pairs = [(scores, row["labels"]) for scores, row in zip(logits, rows, strict=True)]
    assert results.metrics == pytest.approx(
        {
            "loss": sum(-scores.log_softmax(0)[label].item() for scores, label in pairs) / len(rows),
            "accuracy": sum(scores.argmax().item() == label for scores, label in pairs) / len(rows),
        },
        rel=1e-5,
    )


def given_logits(_, batch):
    return {"logits": batch["x"]}


@every_size
@pytest.mark.parametrize(
    ("metric", "shape", "classes", "prepare"),
    [
        (torchmetrics.Accuracy("binary"), (), (2,), torch.sigmoid),
        (torchmetrics.Accuracy("binary"), (1,), (2,), lambda x: x[:, 0].sigmoid()),
        (torchmetrics.AUROC("binary"), (2,), (2,), lambda x: x.softmax(-1)[:, 1]),
        (torchmetrics.AUROC("multiclass", num_classes=3), (3,), (3,), lambda x: x.softmax(-1)),
        (torchmetrics.F1Score("multilabel", num_labels=3), (3,), (2, 3), torch.sigmoid),
        (torchmetrics.MeanSquaredError(), (1,), (5,), lambda x: x[:, 0]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_metric_objects_equal_one_call_on_all_rows(metric, shape, classes, prepare, size):
    # Many logits lie between 0 and 1, where torchmetrics would take a small batch of them for probabilities.
    logits, labels = torch.randn(40, *shape) * 0.5 + 0.4, torch.randint(classes[0], (40, *classes[1:]))
    rows = [{"x": x, "label": label} for x, label in zip(logits, labels, strict=True)]
    expected = metric.clone()(prepare(logits), labels).item()
    assert bl.evaluate(None, rows, step=given_logits, metrics={"m": metric}, **size).metrics["m"] == pytest.approx(
        expected
    )


def test_probabilities_are_not_squashed_again():
    rows = [{"x": [x], "label": int(x > 0)} for x in (-2.0, -1.0, 1.0, 3.0)]
    results = bl.evaluate(nn.Sigmoid(), rows, metrics={"accuracy": torchmetrics.Accuracy("binary")}, batch_size=2)
    assert results.metrics == {"accuracy": 1.0}


@every_size
def test_token_metrics_see_no_padding_and_no_ignored_positions(size):
    model, rows = tiny("bert", "ForTokenClassification", num_labels=3), token_rows(LENGTHS, labels=tags)
    guesses = torch.cat([alone(model, row).logits[0].argmax(-1) for row in rows])
    labels = torch.tensor([label for row in rows for label in row["labels"]])
    metric = torchmetrics.ConfusionMatrix("multiclass", num_classes=3)
    metric.update(torch.tensor([0]), torch.tensor([1]))
    expected = torch.bincount((3 * labels + guesses)[labels != -100], minlength=9).view(3, 3).tolist()

    for predictions in (None, lambda outputs, _: outputs.logits.argmax(-1)):
        assert bl.evaluate(model, rows, metrics={"m": metric}, predictions=predictions, **size).metrics["m"] == expected
    assert metric.compute().sum() == 1


def test_metrics_may_take_other_fields_and_text():
    rows = [{"x": 1, "said": said, "meant": "a b"} for said in ("a b", "a c")]
    metrics = {"wer": torchmetrics.text.WordErrorRate()}
    options = {"step": lambda _, batch: {"text": batch.meta["said"]}, "predictions": "text", "targets": "meant"}
    assert bl.evaluate(None, rows, metrics=metrics, **options).metrics == {"wer": 0.25}


def test_a_function_gets_the_finished_results():
    rows = [{"x": [float(n)]} for n in range(5)]
    metrics = {"last": lambda results: results.padded("logits")[-1, 0]}
    assert bl.evaluate(None, rows, step=given_logits, keep=["logits"], metrics=metrics, batch_size=2).metrics == {
        "last": 4.0
    }


def test_a_metric_without_targets_says_what_is_missing():
    with pytest.raises(bl.BatchError, match="targets=") as caught:
        bl.evaluate(Pooler(), token_rows([3]), metrics={"m": torchmetrics.Accuracy("multiclass", num_classes=3)})
    assert caught.value.field == "labels"


@every_size
def test_metrics_inside_a_collection_or_wrapper_get_probabilities_too(size):
    rows = [{"x": x, "label": label} for x, label in [(0.2, 1), (0.3, 1), (-2.0, 0), (3.0, 1)]]
    metrics = {"all": torchmetrics.MetricCollection({"a": torchmetrics.Accuracy("binary")})}
    assert bl.evaluate(None, rows, step=given_logits, metrics=metrics, **size).metrics == {"all": {"a": 1.0}}


def test_a_regression_target_of_minus_100_is_a_number():
    model, rows = (
        tiny("bert", "ForSequenceClassification", num_labels=1),
        token_rows([3, 4], labels=lambda _, n: -100.0 * (n - 3)),
    )
    expected = pytest.approx(reference_loss(model, rows), rel=1e-5)
    assert bl.evaluate(model, rows, metrics={"mse": torchmetrics.MeanSquaredError()}).metrics == {
        "loss": expected,
        "mse": expected,
    }


@every_size
def test_exact_match_judges_whole_rows(size):
    rows = [
        {"x": functional.one_hot(torch.tensor(guess), 3).float(), "labels": [0, 1, 2][: len(guess)]}
        for guess in ([0, 1], [0, 1, 1], [0])
    ]
    metrics = {"exact": torchmetrics.ExactMatch("multiclass", num_classes=3)}
    assert bl.evaluate(None, rows, step=given_logits, metrics=metrics, **size).metrics["exact"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("side", [3, 4])
def test_segmentation_has_its_classes_first(side):
    logits, labels = torch.randn(5, 3, side, side), torch.randint(3, (5, side, side))
    rows = [{"x": x, "labels": y} for x, y in zip(logits, labels, strict=True)]
    found = bl.evaluate(
        None,
        rows,
        step=given_logits,
        metrics={"accuracy": torchmetrics.Accuracy("multiclass", num_classes=3)},
        batch_size=2,
    )
    assert found.metrics == pytest.approx(
        {
            "loss": functional.cross_entropy(logits, labels).item(),
            "accuracy": (logits.argmax(1) == labels).float().mean().item(),
        }
    )


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_vector_as_long_as_its_rows_tokens_stays_a_vector(batch_size):
    model = tiny("bert", "ForSequenceClassification", num_labels=3, problem_type="regression")
    rows = token_rows([3, 3, 3, 5, 5, 5], labels=lambda rng, _: [rng.random() for _ in range(3)])
    metrics = {"cosine": torchmetrics.CosineSimilarity("mean")}
    found = bl.evaluate(model, rows, bl.Collator(multiple_of=8), metrics=metrics, batch_size=batch_size).metrics
    cosines = [functional.cosine_similarity(alone(model, row).logits, torch.tensor([row["labels"]])) for row in rows]
    assert found == pytest.approx(
        {"loss": reference_loss(model, rows), "cosine": torch.cat(cosines).mean().item()}, rel=1e-4
    )


def test_an_image_metric_gets_whole_images():
    images, wanted = torch.rand(2, 5, 1, 16, 16)
    rows = [{"x": x, "labels": y} for x, y in zip(images, wanted, strict=True)]
    metric = torchmetrics.image.StructuralSimilarityIndexMeasure(data_range=1.0)
    found = bl.evaluate(None, rows, step=lambda _, batch: batch["x"], metrics={"ssim": metric}, batch_size=2)
    assert found.metrics["ssim"] == pytest.approx(metric(images, wanted).item(), abs=1e-6)


def test_a_classifier_that_reads_the_last_position_gets_no_padding():
    model, rows = tiny("xlnet", "ForSequenceClassification"), token_rows([3, 5, 9, 2])
    results = bl.evaluate(model, rows, keep="logits")
    assert_close(results.padded("logits"), torch.cat([alone(model, row).logits for row in rows]))


def test_a_small_loss_over_a_large_vocabulary_is_recognised_in_spite_of_rounding():
    logits = torch.randn(4, 3, 50000) * 3 - 100
    labels = logits.argmax(-1)
    logits.scatter_add_(-1, labels[..., None], torch.full((4, 3, 1), 7.0))

    def step(model, batch):
        own = logits[batch.row_ids]
        return {"logits": own, "loss": torch.nn.functional.cross_entropy(own.flatten(0, 1), batch["labels"].flatten())}

    rows = [{"input_ids": [5, 6, 7], "labels": own.tolist()} for own in labels]
    results = bl.evaluate(None, rows, step=step, batch_size=2, keep="log_prob")
    expected = torch.nn.functional.cross_entropy(logits.double().flatten(0, 1), labels.flatten())
    assert results.metrics["loss"] == pytest.approx(float(expected), abs=1e-4)


def test_a_metric_never_compares_a_value_with_itself():
    rows, metrics = [{"x": 1, "text": "a b"}] * 2, {"wer": torchmetrics.text.WordErrorRate()}
    options = {"metrics": metrics, "predictions": "text", "targets": "text"}
    assert bl.evaluate(None, rows, step=lambda _, b: {"text": ["a c"] * b.num_rows}, **options).metrics == {"wer": 0.5}
    with pytest.raises(bl.BatchError, match="compare it with itself"):
        bl.evaluate(None, rows, step=given_logits, **options)


def test_generated_text_is_scored_against_the_rows_own_text():
    model, tokenizer = tiny("t5", "ForSeq2SeqLM"), word_tokenizer()
    rows, step = token_rows([4, 6], text=lambda *_: "some other words"), bl.Generate(4)
    metric = torchmetrics.text.CharErrorRate()
    options = {"metrics": {"cer": metric}, "predictions": "text", "targets": "text"}
    made = [model.generate(torch.tensor([row["input_ids"]]), max_new_tokens=4)[0] for row in rows]
    expected = metric.clone()(tokenizer.batch_decode(made, skip_special_tokens=True), [row["text"] for row in rows])
    assert bl.evaluate(model, rows, bl.Collator(tokenizer), step=step, **options).metrics["cer"] == float(expected) > 0


@pytest.mark.parametrize(
    "options",
    [
        {"keep": ["weight"]},
        {"keep": ["weight", "sequences"], "step": bl.Generate(2)},
        {"lengths": "weight"},
        {"loss": lambda outputs, batch: (outputs.logits[:, 0, 0], batch["weight"])},
    ],
    ids=["kept", "kept beside generation", "lengths", "read by the loss"],
)
def test_a_field_that_has_a_use_is_not_reported_as_left_out(options):
    rows = token_rows([3, 4], weight=lambda _, n: n)
    assert len(bl.evaluate(tiny("llama", "ForCausalLM"), rows, **options)) == 2
    with pytest.warns(bl.BatchWarning, match="left out"):
        bl.evaluate(tiny("llama", "ForCausalLM"), rows)
