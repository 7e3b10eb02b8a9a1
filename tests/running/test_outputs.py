"""Kept outputs equal those of each row run alone."""

import dataclasses
import random
import weakref

import datasets
import pyarrow as pa
import pytest
import torch
import transformers

import batchloom as bl
from batchloom.running.executors.device import Transfer
from tests.support import (
    POSITIONS,
    Pooler,
    a_class,
    a_target,
    alone,
    assert_close,
    plain,
    random_lengths,
    tiny,
    token_rows,
    word_tokenizer,
)

SIZES = [{}, {"batch_size": 1}, {"batch_size": 2}, {"batch_size": 3}, {"max_tokens": 45}, {"max_tokens": 10**4}]
every_size = pytest.mark.parametrize("size", SIZES, ids=str)


def assert_as_alone(results, model, rows, names, **options):
    assert len(results) == len(rows)
    for found, row in zip(results, rows, strict=True):
        expected = alone(model, row, **options)
        for name in names:
            value = expected[name]
            assert_close(found[name], tuple(layer[0] for layer in value) if isinstance(value, tuple) else value[0])


@every_size
@pytest.mark.parametrize("family", ["bert", "distilbert", "gpt2"])
def test_hidden_states_and_attentions_have_each_rows_own_length(family, size):
    model, rows = tiny(family, attention="eager"), token_rows([19, 2, 22, 3, 16, 1, 2, POSITIONS])
    names = ["last_hidden_state", "hidden_states", "attentions"]
    results = bl.evaluate(model, rows, bl.Collator(padding_side="left"), keep=names, **size)
    assert [tuple(results[row]["attentions"][0].shape) for row in (1, 3)] == [(2, 2, 2), (2, 3, 3)]
    assert_as_alone(results, model, rows, names, output_hidden_states=True, output_attentions=True)


@every_size
def test_cross_attentions_follow_two_fields_even_when_the_first_batch_has_them_equal(size):
    rows = token_rows([1, 2], labels=lambda _, n: [7] * n) + token_rows(random_lengths(12, 9), labels=a_target)
    model, names = tiny("t5", "ForSeq2SeqLM"), ["logits", "cross_attentions", "encoder_last_hidden_state"]
    assert_as_alone(bl.evaluate(model, rows, keep=names, **size), model, rows, names, output_attentions=True)


@pytest.mark.parametrize("lengths", [[8, 8, 8, 8, 8, 8, 8, 3], [3, 2, 3], [2, 1], [2, 2, 5, 4], [8, 8]])
@pytest.mark.parametrize("multiple", [None, 8])
def test_sizes_that_coincide_are_not_taken_for_axes(lengths, multiple):
    model, rows = Pooler(hidden=8), token_rows(lengths)
    for batch_size in (2, 8):
        results = bl.evaluate(
            model, rows, bl.Collator(multiple_of=multiple), keep=["logits", "states", "pooled"], batch_size=batch_size
        )
        assert_as_alone(results, model, rows, results.names)


def test_a_model_that_insists_on_rounded_widths_can_be_probed():
    def step(model, batch):
        assert batch["input_ids"].shape[1] % 8 == 0
        return model(**batch)

    model, rows = Pooler(hidden=8), token_rows([3, 5, 8, 11])
    results = bl.evaluate(model, rows, bl.Collator(multiple_of=8), step=step, keep=["states", "pooled"], batch_size=2)
    assert_as_alone(results, model, rows, results.names)


@pytest.mark.parametrize("depth", [0, 1], ids=["in step", "a batch behind"])
def test_results_equal_the_one_row_reference_at_any_budget(depth, monkeypatch):
    monkeypatch.setattr(Transfer, "depth", depth)
    forms = [list, iter, pa.Table.from_pylist, datasets.Dataset.from_list]
    for seed in range(60):
        rng = random.Random(seed)
        model = Pooler(hidden=rng.randint(1, 6))
        rows = token_rows(random_lengths(rng.randint(1, 25), rng.randint(1, 9), seed), seed)
        size = rng.choice([{"max_tokens": rng.randint(1, 60)}, {"batch_size": rng.randint(1, 7)}])
        collator = bl.Collator(pad_id=rng.randrange(9), multiple_of=rng.choice([None, 2, 5]))
        run = rng.choice([bl.evaluate, bl.predict])
        names = ["logits", "states", "pooled"]
        assert_as_alone(list(run(model, rng.choice(forms)(rows), collator, keep=names, **size)), model, rows, names)


@every_size
def test_results_are_in_input_order(size):
    rows = [{"input_ids": [value] * n} for value, n in zip([10, 11, 12, 13], [1, 4, 2, 3], strict=True)]
    results = bl.evaluate(None, rows, step=lambda _, batch: batch["input_ids"][:, 0], keep=["output"], **size)
    assert results.padded("output").tolist() == [10, 11, 12, 13]


@dataclasses.dataclass
class Odd:
    nothing: None
    mean: float
    words: list
    version: str
    cache: object
    total: torch.Tensor
    ids: torch.Tensor


def odd_step(_, batch):
    ids, words = batch["input_ids"], [f"row {index}" for index in batch.row_ids]
    return {
        "odd": Odd(None, ids.sum().item() / len(ids), words, "v1", object(), ids.sum(), ids),
        "words": words,
        "total": ids.sum(),
    }


@every_size
def test_values_without_a_row_axis_are_those_of_the_row_alone(size):
    rows = token_rows([3, 1, 2, 2])
    with pytest.warns(bl.BatchWarning, match="one at a time"):
        results = bl.evaluate(None, rows, step=odd_step, keep=["odd"], **size)
    for index, (found, row) in enumerate(zip(results.column("odd"), rows, strict=True)):
        total = sum(row["input_ids"])
        assert type(found.pop("cache")) is object
        assert plain(found) == {
            "nothing": None,
            "mean": total,
            "words": f"row {index}",
            "version": "v1",
            "total": total,
            "ids": row["input_ids"],
        }


def test_odd_outputs_that_are_not_kept_cost_nothing():
    results = bl.evaluate(None, token_rows([3, 1, 2]), step=odd_step, keep=["words", "odd.ids"])
    assert (results.column("words"), results.stats["batches"]) == (["row 0", "row 1", "row 2"], 1)


@every_size
def test_generated_rows_hold_no_padding(size):
    def generate(_, batch):
        return {
            "sequences": [
                torch.cat([ids[mask == 1], torch.tensor([2])]) for ids, mask in zip(*batch.values(), strict=True)
            ]
        }

    results = bl.evaluate(None, [{"input_ids": [5]}, {"input_ids": [6, 7]}], step=generate, keep=["sequences"], **size)
    assert plain(results.column("sequences")) == [[5, 2], [6, 7, 2]]


def test_bfloat16_is_kept_exactly():
    results = bl.evaluate(
        None, [{"x": 1.5}, {"x": 131072.0}], step=lambda _, batch: batch["x"].bfloat16(), keep=["output"]
    )
    assert (results[0]["output"].dtype, results.padded("output").tolist()) == (torch.bfloat16, [1.5, 131072.0])


@pytest.mark.parametrize("options", [{"axes": {"logits": ("row", "input_ids", None)}, "check": False}, {}])
def test_logits_are_freed_before_the_next_step(options):
    class Hits:
        total = 0

        def update(self, predictions, targets):
            self.total += int((predictions.argmax(-1) == targets).sum())

        def compute(self):
            return self.total

    made, alive = [], []

    def step(_, batch):
        alive.append(sum(reference() is not None for reference in made))
        logits = torch.nn.functional.one_hot(batch["input_ids"], 1000).float()
        made.append(weakref.ref(logits))
        return {"logits": logits}

    rows = [{"input_ids": [5, 6, 7, 8], "labels": [5, 6, 0, 0]}] * 8
    assert bl.evaluate(None, rows, step=step, metrics={"hits": Hits()}, batch_size=2, **options).metrics["hits"] == 16
    assert alive == [0] * (4 if options else 5)


@pytest.mark.parametrize("empty", [[], iter([]), pa.table({"input_ids": []})])
def test_no_rows_give_no_metrics(empty):
    import torchmetrics

    results = bl.evaluate(
        Pooler(), empty, keep=["logits"], metrics={"rows": len, "accuracy": torchmetrics.Accuracy("binary")}
    )
    assert (len(results), results.metrics, list(results), results.column("logits")) == (0, {}, [], [])


@every_size
def test_rows_may_lie_on_any_axis_or_be_folded_with_the_width_or_squeezed_away(size):
    def step(model, batch):
        out = model(**batch)
        return {
            "time_major": out["states"].transpose(0, 1),
            "flat": out["states"].flatten(0, 1),
            "score": out["logits"][:, :1].squeeze(),
        }

    model, rows = Pooler(), token_rows([4, 2, 7, 7, 3])
    for found, row in zip(bl.predict(model, rows, step=step, **size), rows, strict=True):
        expected = alone(model, row)
        assert_close(
            [found["time_major"], found["flat"], found["score"]],
            [expected["states"][0]] * 2 + [expected["logits"][0, 0]],
        )


def test_router_logits_come_back_by_row():
    model, rows = tiny("mixtral"), token_rows([4, 2, 7])
    for found, row in zip(bl.evaluate(model, rows, keep=["router_logits"]), rows, strict=True):
        assert_close(found["router_logits"], alone(model, row, output_router_logits=True).router_logits)


def test_a_cache_is_kept_only_when_named():
    model, rows = tiny("gpt2"), token_rows([4, 2, 7])
    assert set(next(bl.predict(model, rows, step=lambda model, batch: model(**batch)))) == {
        "row_id",
        "last_hidden_state",
    }
    keys, values = bl.evaluate(model, rows, keep=["past_key_values"])[1]["past_key_values"][1]
    assert_close([keys, values], [part[0] for part in list(alone(model, rows[1]).past_key_values)[1][:2]])


def test_one_layer_can_be_kept():
    model, rows = tiny("bert"), token_rows([4, 2])
    results = bl.evaluate(model, rows, keep=["hidden_states.-1"])
    assert list(results[1]["hidden_states"]) == [-1]
    assert_close(results.column("hidden_states.-1")[1], alone(model, rows[1]).last_hidden_state[0])


@pytest.mark.parametrize(("name", "advice"), [("logit", "last_hidden_state"), ("attentions", "eager")])
def test_a_kept_name_that_is_absent_or_empty_is_refused(name, advice):
    with pytest.raises(bl.BatchError, match=advice) as caught:
        bl.evaluate(tiny("bert"), token_rows([3]), keep=[name])
    assert caught.value.field == name


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
@pytest.mark.parametrize("workers", [0, 1])
def test_inputs_are_carried_with_their_original_values(form, workers):
    rows = token_rows(
        [3, 1, 2],
        label=a_class,
        time=lambda rng, _: 1.7e9 + rng.random(),
        m=lambda _, n: {"id": f"r{n}", "tags": ["a"] * (n - 1)},
    )
    collator = bl.Collator(objective=lambda batch: {**batch, "input_ids": batch["input_ids"] * 0})
    results = bl.evaluate(
        Pooler(), form(rows), collator, keep=list(rows[0]), dtype=torch.bfloat16, batch_size=2, num_workers=workers
    )
    assert plain(list(results)) == rows


def test_an_output_wins_a_clash_of_names():
    results = bl.evaluate(None, [{"x": 1}], step=lambda _, batch: {"x": -batch["x"]}, keep=["x"])
    assert results[0]["x"] == -1


def frames(_, batch):
    return {"frames": batch["audio"].unfold(1, 4, 4).sum(-1)}


AUDIO = [{"audio": torch.arange(float(n))} for n in (9, 30, 10, 17, 18)]


@pytest.mark.parametrize("batch_size", [2, 5])
def test_an_axis_can_be_given_a_lengths_function(batch_size):
    collator = bl.Collator(fields={"audio": bl.Field(mask="mask")})
    axes = {"frames": ("row", lambda batch: batch["mask"].sum(1) // 4)}
    results = bl.evaluate(None, AUDIO, collator, step=frames, keep=["frames"], axes=axes, batch_size=batch_size)
    assert plain(results.column("frames")) == [row["audio"].unfold(0, 4, 4).sum(-1).tolist() for row in AUDIO]


def test_a_width_that_depends_on_the_values_is_not_taken_for_fixed():
    rows = [{"n": n} for n in (2, 2, 5, 3)]
    with pytest.raises(bl.BatchError, match="lengths function"):
        bl.evaluate(
            None,
            rows,
            step=lambda _, batch: torch.ones(batch.num_rows, batch["n"].max()),
            keep=["output"],
            batch_size=2,
        )


def test_declared_axes_without_the_check_run_each_batch_once():
    calls = []

    def step(model, batch):
        calls.append(batch.num_rows)
        return {**model(**batch, output_attentions=True), "names": list(map(str, batch.row_ids))}

    model, rows = tiny("t5", "ForSeq2SeqLM"), token_rows([4, 2, 7, 5], labels=a_target)
    axes = {"cross_attentions": ("row", None, "labels", "input_ids"), "names": ("row",)}
    results = bl.evaluate(model, rows, step=step, keep=list(axes), axes=axes, check=False, batch_size=2)
    assert (calls, results.column("names")) == ([2, 2], ["0", "1", "2", "3"])
    assert_as_alone(results, model, rows, ["cross_attentions"], output_attentions=True)


@pytest.mark.parametrize(
    "axes",
    [
        ("row", None),
        ("row", None, "input_ids"),
        ("row", "nothing", None),
        (None, None, None),
        ("row", lambda _: [99, 1], None),
    ],
)
def test_a_wrong_declaration_is_refused(axes):
    with pytest.raises(bl.BatchError) as caught:
        bl.evaluate(Pooler(), token_rows([4, 2]), keep=["states"], axes={"states": axes})
    assert caught.value.field == "states"


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_stock_collator_gives_the_same_results(side):
    collator = transformers.DataCollatorForSeq2Seq(word_tokenizer(padding_side=side))
    model, rows = tiny("bart", "ForSeq2SeqLM"), token_rows(random_lengths(9, 9), labels=a_target)
    names = ["logits", "encoder_last_hidden_state"]
    assert_as_alone(bl.evaluate(model, rows, collator, keep=names, batch_size=4), model, rows, names)


def test_a_collator_may_tokenise():
    model, tokenizer, texts = tiny("bert"), word_tokenizer(), ["abc", "a", "ab cd"]
    results = bl.evaluate(
        model, texts, lambda rows: tokenizer(rows, padding=True, return_tensors="pt"), keep=["last_hidden_state"]
    )
    assert_as_alone(results, model, [{"input_ids": tokenizer(text)["input_ids"]} for text in texts], results.names)
