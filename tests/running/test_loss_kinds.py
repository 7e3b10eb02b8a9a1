"""Losses that no known formula gives: their values in batches, and how their rows are weighed."""

import warnings

import pytest
import torch
import transformers as tf
from torch import nn
from torch.nn import functional

import batchloom as bl
from tests.other_collators import clip, clip_rows, stacked
from tests.support import VOCAB, Pooler, a_class, alone, assert_close, random_lengths, tiny, token_rows

every_size = pytest.mark.parametrize("size", [{}, {"batch_size": 1}, {"batch_size": 2}, {"max_tokens": 50}], ids=str)
LENGTHS = random_lengths(13)
CLASS_WEIGHTS = torch.tensor([1.0, 5.0, 0.2])


class WithLoss(Pooler):
    """`compute(logits, labels)` gets each row's logits, or each token's where the labels are by token."""

    def __init__(self, compute, name="logits"):
        torch.manual_seed(0)
        super().__init__()
        self.compute, self.name = compute, name

    def forward(self, input_ids, labels, attention_mask=None):
        outputs = super().forward(input_ids, attention_mask)
        logits = outputs["logits"] if labels.ndim == 1 else self.head(outputs["states"])
        return {self.name: logits, "loss": self.compute(logits, labels)}


def mean_alone(model, rows, weight=lambda _: 1):
    losses = [float(alone(model, row)["loss"]) * weight(row) for row in rows]
    return sum(losses) / sum(map(weight, rows))


def in_batches(results, rows, size):
    """Whether as few batches ran as without a loss."""
    plain = bl.evaluate(None, rows, step=lambda *_: {}, **size)
    return results.stats["batching"] == "padded" and results.stats["batches"] == plain.stats["batches"]


def by_token(logits, labels):
    return functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


def focal(logits, labels):
    losses = functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def weighted_by_hand(logits, labels):
    weights = CLASS_WEIGHTS[labels]
    return (functional.cross_entropy(logits, labels, reduction="none") * weights).sum() / weights.sum()


def with_a_second_term(logits, labels):
    loss = functional.cross_entropy(logits, labels)
    loss += 0.3 * functional.mse_loss(logits[:, 0], labels.float())
    return loss / 2


@every_size
@pytest.mark.parametrize(
    ("compute", "name"),
    [
        (lambda logits, labels: functional.cross_entropy(logits, labels, label_smoothing=0.2), "logits"),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS), "logits"),
        (nn.CrossEntropyLoss(reduction="sum"), "logits"),
        (nn.CrossEntropyLoss(), "scores"),
        (focal, "logits"),
        (weighted_by_hand, "logits"),
        (with_a_second_term, "logits"),
    ],
    ids=["smoothing", "class weights", "sum", "another name", "focal", "weights by hand", "two terms"],
)
def test_a_models_own_loss_runs_in_batches(compute, name, size):
    # The shortest rows share a class, so the first batch alone would pass for plain cross-entropy.
    model, rows = WithLoss(compute, name), token_rows(LENGTHS, labels=lambda rng, n: rng.randrange(3) * (n > 9))
    results = bl.evaluate(model, rows, keep="loss", **size)
    assert_close(results.padded("loss"), torch.stack([alone(model, row)["loss"] for row in rows]))
    assert results.metrics == {"loss": pytest.approx(mean_alone(model, rows), rel=1e-5)}
    assert in_batches(results, rows, size)


def tagged(lengths):
    return token_rows(lengths, labels=lambda rng, n: [rng.randrange(3) for _ in range(n)])


def length(row):
    return len(row["labels"])


KINDS = {
    "sum": (lambda logits, labels: by_token(logits, labels).sum(), lambda _: 1),
    "mean of labels": (lambda logits, labels: by_token(logits, labels).pow(2).sum() / (labels >= 0).sum(), length),
    "mean of rows": (
        lambda logits, labels: (by_token(logits, labels).sum(1) / (labels >= 0).sum(1)).mean(),
        lambda _: 1,
    ),
    "class weights": (lambda logits, labels: functional.cross_entropy(logits.mT, labels, CLASS_WEIGHTS), length),
}


@every_size
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "lengths", [LENGTHS, [4, 4, 4, 9, 2, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4]]
)
def test_rows_are_weighed_as_the_loss_weighs_them(kind, lengths, size):
    model, rows = WithLoss(KINDS[kind][0]), tagged(lengths)
    results = bl.evaluate(model, rows, **size)
    assert results.metrics["loss"] == pytest.approx(mean_alone(model, rows, KINDS[kind][1]), rel=1e-5)
    assert in_batches(results, rows, size)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_loss_that_cannot_be_replayed_is_taken_from_each_row_and_weighed_alike(kind, batch_size):
    compute, weight = KINDS[kind]
    model, rows = WithLoss(lambda *given: torch.tensor(float(compute(*given)))), tagged(LENGTHS)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        results = bl.evaluate(model, iter(rows), batch_size=batch_size)
    assert results.metrics["loss"] == pytest.approx(mean_alone(model, rows, weight), rel=1e-5)
    assert ["one at a time" in str(warning.message) for warning in seen] == [True] * (batch_size > 1)


@pytest.mark.parametrize(
    "compute",
    [
        lambda logits, labels: by_token(logits, labels).sum() / int((labels >= 0).sum()) * 2,
        lambda logits, labels: functional.cross_entropy(logits[labels >= 0], labels[labels >= 0], label_smoothing=0.1),
    ],
    ids=["a plain number", "picked by a mask"],
)
def test_a_replay_that_would_be_wrong_is_not_used_even_unchecked(compute):
    model, rows = WithLoss(compute), tagged([3, 5, 2, 6, 4, 4])
    with pytest.warns(bl.BatchWarning, match="one at a time"):
        results = bl.evaluate(model, rows, batch_size=2, check=False)
    assert results.metrics["loss"] == pytest.approx(mean_alone(model, rows, length), rel=1e-5)


def test_a_bare_causal_loss_is_weighted_by_the_tokens_that_are_predicted():
    model, rows = tiny("llama", "ForCausalLM"), [{**row, "labels": row["input_ids"]} for row in token_rows([2, 9, 4])]
    results = bl.evaluate(model, rows, step=lambda model, batch: {"loss": model(**batch).loss})
    assert results.metrics["loss"] == pytest.approx(mean_alone(model, rows, lambda row: length(row) - 1), rel=1e-6)
    assert results.stats["batches"] == 1


@every_size
@pytest.mark.parametrize("options", [{}, {"multiple_of": 8, "padding_side": "left"}])
def test_an_answers_span_is_scored_against_the_rows_own_tokens(size, options):
    def place(rng, n):
        return rng.randrange(n)

    model, rows = tiny("bert", "ForQuestionAnswering"), token_rows(LENGTHS, start_positions=place, end_positions=place)
    results = bl.evaluate(model, rows, bl.Collator(**options), keep="loss", **size)
    assert_close(results.padded("loss"), torch.stack([alone(model, row).loss for row in rows]))
    assert results.metrics["loss"] == pytest.approx(mean_alone(model, rows), rel=1e-5)
    assert results.stats["batching"] == "padded"


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_ctc_is_the_mean_of_the_rows(reduction, batch_size):
    torch.manual_seed(0)
    config = tf.Wav2Vec2Config(
        vocab_size=VOCAB,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=(8,),
        conv_stride=(4,),
        conv_kernel=(4,),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
        ctc_loss_reduction=reduction,
    )
    model = tf.Wav2Vec2ForCTC(config).eval()
    rows = [
        {"input_values": torch.randn(samples).tolist(), "labels": torch.randint(1, VOCAB, (labels,)).tolist()}
        for samples, labels in [(100, 2), (160, 3), (240, 4), (400, 40)]
    ]
    collator = bl.Collator(fields={"input_values": bl.Field(mask="attention_mask")})
    results = bl.evaluate(model, rows, collator, batch_size=batch_size)
    assert results.metrics["loss"] == pytest.approx(mean_alone(model, rows), rel=1e-5)
    assert results.stats["batches"] == 4 // batch_size


@pytest.mark.parametrize("batch_size", [1, 3])
def test_each_scored_pixel_weighs_the_same(batch_size):
    torch.manual_seed(0)
    sizes = {
        "depths": [1],
        "sr_ratios": [1],
        "hidden_sizes": [8],
        "patch_sizes": [3],
        "strides": [2],
        "mlp_ratios": [1],
    }
    config = tf.SegformerConfig(
        num_encoder_blocks=1,
        num_attention_heads=[1],
        decoder_hidden_size=8,
        num_labels=3,
        initializer_range=1.0,
        **sizes,
    )
    model, rows = tf.SegformerForSemanticSegmentation(config).eval(), []
    for share in (0.9, 0.0, 0.98, 0.5, 0.8):
        labels = torch.randint(3, (16, 16)).masked_fill(torch.rand(16, 16) < share, 255)
        rows.append({"pixel_values": torch.randn(3, 16, 16).tolist(), "labels": labels.tolist()})
    results = bl.evaluate(model, rows, batch_size=batch_size)
    expected = mean_alone(model, rows, lambda row: int((torch.tensor(row["labels"]) != 255).sum()))
    assert results.metrics["loss"] == pytest.approx(expected, rel=1e-5)
    assert results.stats["batches"] == -(-5 // batch_size)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_loss_from_a_softmax_in_half_precision_is_still_a_cross_entropy(dtype):
    def as_under_cuda_autocast(model, batch):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits.to(dtype)
        loss = functional.nll_loss(logits[:, :-1].log_softmax(-1).float().mT, batch["labels"][:, 1:])
        return {"logits": logits.float(), "loss": loss}

    model, rows = (
        tiny("llama", "ForCausalLM"),
        [{**row, "labels": row["input_ids"]} for row in token_rows([2, 3, 3, 9])],
    )
    results = bl.evaluate(model, rows, step=as_under_cuda_autocast, batch_size=2, check=False)
    assert results.metrics == pytest.approx(bl.evaluate(model, rows).metrics, rel=0.02)
    assert results.stats["batches"] == 2


# Losses that compare rows.


def in_batch_negatives(model, batch, reduction="mean"):
    vectors = model(batch["input_ids"], batch["attention_mask"])["pooled"]
    scores = vectors @ vectors.roll(1, 1).T
    return {
        "vectors": vectors,
        "loss": functional.cross_entropy(scores, torch.arange(len(scores)), reduction=reduction),
    }


def hardest_negative(model, batch):
    vectors = model(batch["input_ids"], batch["attention_mask"])["pooled"]
    others = batch["labels"][:, None] != batch["labels"]
    return {"vectors": vectors, "loss": ((vectors @ vectors.T).abs() * others).amax(1).mean()}


def plain_batches(step, model, rows, size):
    """The mean over rows of their batch's loss, with the batches of a plain `DataLoader`."""
    batches = torch.utils.data.DataLoader(rows, size, collate_fn=bl.Collator())
    with torch.no_grad():
        return sum(float(step(model, batch)["loss"].mean()) * batch.num_rows for batch in batches) / len(rows)


STEPS = [in_batch_negatives, hardest_negative, lambda model, batch: in_batch_negatives(model, batch, "none")]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("source", [list, iter])
def test_a_loss_that_compares_rows_keeps_the_users_batches(step, source):
    model, rows = Pooler(), token_rows(LENGTHS, labels=a_class)
    with pytest.warns(bl.BatchWarning, match="depends on the batch") as seen:
        results = bl.evaluate(model, source(rows), step=step, batch_size=4, keep="vectors")
    assert len(seen) == 1
    assert results.metrics["loss"] == pytest.approx(plain_batches(step, model, rows, 4), rel=1e-5)
    assert (results.stats["batching"], results.stats["batches"]) == ("as given", 4)
    expected = torch.cat([alone(model, {"input_ids": row["input_ids"]})["pooled"] for row in rows])
    assert_close(results.padded("vectors"), expected)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("size", [{}, {"max_tokens": 50}, {"max_tokens": 1}])
def test_a_loss_that_compares_rows_is_refused_without_a_batch_size(step, size):
    if step is STEPS[2] and size == {"max_tokens": 1}:
        size = {"max_tokens": 40, "batch_size": 4}
    with pytest.raises(bl.BatchError, match=r"depends on the batch.*batch_size="):
        bl.evaluate(Pooler(), token_rows(LENGTHS, labels=a_class), step=step, **size)


def test_a_given_loss_function_may_compare_rows_too():
    def loss(outputs, _):
        scores = outputs["pooled"] @ outputs["pooled"].roll(1, 1).T
        return functional.cross_entropy(scores, torch.arange(len(scores)), reduction="none"), 1

    model, rows = Pooler(), token_rows(LENGTHS)
    with pytest.warns(bl.BatchWarning, match="depends on the batch"):
        found = bl.evaluate(model, rows, loss=loss, batch_size=5).metrics["loss"]
    assert found == pytest.approx(plain_batches(in_batch_negatives, model, rows, 5), rel=1e-5)


def test_clip():
    model, rows = clip(), clip_rows(7)
    with torch.no_grad():
        losses = [model(**stacked(rows[start : start + 4])).loss for start in (0, 4)]
    with pytest.warns(bl.BatchWarning, match="depends on the batch"):
        found = bl.evaluate(model, rows, stacked, batch_size=4).metrics["loss"]
    assert found == pytest.approx(float(4 * losses[0] + 3 * losses[1]) / 7, rel=1e-5)


def test_a_random_loss_is_not_taken_for_one_that_compares_rows():
    model = WithLoss(lambda logits, labels: functional.cross_entropy(logits + torch.randn_like(logits), labels))
    with pytest.warns(bl.BatchWarning, match="one at a time"):
        assert bl.evaluate(model, token_rows(LENGTHS, labels=a_class)).stats["batching"] == "alone"


def test_the_users_batches_are_not_halved_or_changed_by_resuming(tmp_path):
    def fails_later(model, batch):
        if batch.row_ids == [8, 9, 10, 11]:
            raise torch.OutOfMemoryError
        return in_batch_negatives(model, batch)

    model, rows = Pooler(), token_rows(LENGTHS)
    with pytest.warns(bl.BatchWarning), pytest.raises(bl.BatchError, match="does not fit in memory"):
        bl.evaluate(model, rows, step=fails_later, batch_size=4, out=tmp_path)
    for budget in ({"batch_size": 5}, {}, {"batch_size": 4, "max_tokens": 999}):
        with pytest.raises(bl.BatchError, match=r"another evaluation.*batch_size=4"):
            bl.evaluate(model, rows, step=in_batch_negatives, **budget, out=tmp_path)
    with pytest.warns(bl.BatchWarning, match="depends on the batch"):
        results = bl.evaluate(model, rows, step=in_batch_negatives, batch_size=4, out=tmp_path)
    assert results.metrics["loss"] == pytest.approx(plain_batches(in_batch_negatives, model, rows, 4), rel=1e-5)
    assert (results.stats["batching"], results.stats["resumed_rows"]) == ("as given", 8)


class AroundAnIterator(torch.utils.data.IterableDataset):
    """Reading it again goes on from where the last reader stopped."""

    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        return self.rows


@pytest.mark.parametrize("source", [iter, AroundAnIterator])
@pytest.mark.parametrize("stores", [False, True])
def test_unchecked_a_loss_that_compares_rows_gets_every_row_of_a_stream(source, stores, tmp_path):
    model, rows, out = Pooler(), token_rows([3, 9, 5] * 400), tmp_path if stores else None
    with pytest.warns(bl.BatchWarning, match="depends on the batch"):
        results = bl.evaluate(model, source(rows), step=in_batch_negatives, batch_size=100, check=False, out=out)
    assert len(results) == len(rows)
    assert results.metrics["loss"] == pytest.approx(plain_batches(in_batch_negatives, model, rows, 100), rel=1e-5)


@pytest.mark.parametrize("source", [iter, AroundAnIterator])
def test_unchecked_such_a_loss_is_refused_if_it_shows_when_a_streams_first_rows_are_gone(source):
    def step(model, batch):
        return in_batch_negatives(model, batch) if min(batch.row_ids) >= 1100 else {}

    with pytest.warns(bl.BatchWarning), pytest.raises(bl.BatchError, match="were not set aside"):
        bl.evaluate(Pooler(), source(token_rows([3, 9, 5] * 800)), step=step, batch_size=100, check=False)
