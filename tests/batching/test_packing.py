import random

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers

import batchloom as bl
from batchloom.loading.best_fit import best_fit
from tests.support import alone, assert_close, plain, random_lengths, tiny, token_rows

ROWS = [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("training", [False, True])
def test_packed_rows_stay_apart(family, attention, training):
    model = tiny(family, "ForCausalLM", attention, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0).train(training)
    batch = bl.Collator(pack=True, model=model)(ROWS)
    assert model.training == training
    assert plain(batch) == {
        "input_ids": [[5, 6, 7, 8, 9]],
        "position_ids": [[0, 1, 2, 0, 1]],
        "labels": [[-100, 6, 7, -100, 9]],
        "use_cache": False,
    }
    assert_close(model(**batch).logits[:, 3:], alone(model, ROWS[1]).logits)


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
def test_the_same_tensors_as_the_stock_flattening_collator(form):
    rows = token_rows(random_lengths(9), attention_mask=lambda _, n: [1] * n)
    ours = bl.collate(form(rows), pack=True, cu_seq_lens=True, seq_idx=True)
    assert ours.pop("use_cache") is False
    torch.testing.assert_close(
        dict(ours), transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(rows)
    )


@pytest.mark.parametrize("multiple", [None, 8])
def test_a_pack_unpacks_and_can_be_selected_from(multiple):
    rows = token_rows([3, 1, 0, 5], weights=lambda _, n: [0.5] * n, number=lambda _, n: n, name=lambda _, n: str(n))
    collator = bl.Collator(pack=True, cu_seq_lens=True, multiple_of=multiple, padding_side="left")
    batch = collator(rows)
    assert (batch.num_rows, batch["weights"].shape) == (4, (1, 16 if multiple else 9))
    assert [{name: row[name] for name in rows[0]} for row in batch.rows()] == rows
    assert plain(batch.select([3, 0])) == plain(collator([rows[3], rows[0]]))


@pytest.mark.parametrize(
    ("family", "head", "reason"),
    [
        ("bert", "ForMaskedLM", "see each other|not causal"),
        ("distilbert", "ForMaskedLM", "see each other"),
        ("roberta", "ForMaskedLM", "see each other|place in the pack"),
        ("gpt2", "ForSequenceClassification", "one prediction"),
        ("t5", "ForSeq2SeqLM", "fails on a pack"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_or_head_that_cannot_take_packs_is_refused(family, head, reason, dtype):
    model = tiny(family, head).to(dtype)
    with pytest.raises(bl.BatchError, match=reason):
        bl.Collator(pack=True, model=model)
    with pytest.raises(bl.BatchError, match=reason):
        bl.evaluate(model, ROWS, bl.Collator(pack=True))


def test_a_model_that_ignores_the_restart_of_positions_is_refused():
    class Absolute(torch.nn.Embedding):
        def forward(self, input_ids, position_ids):
            return super().forward(input_ids) + torch.arange(input_ids.shape[1])[:, None]

    with pytest.raises(bl.BatchError, match="its place in the pack"):
        bl.Collator(pack=True, model=Absolute(20, 4))


def test_a_step_that_joins_packed_rows_gets_them_padded():
    model, options = tiny("gpt2"), {"step": lambda model, batch: model(batch["input_ids"]), "keep": "last_hidden_state"}
    with pytest.warns(bl.BatchWarning, match="packing changes the output"):
        results = bl.evaluate(model, ROWS, bl.Collator(pack=True), **options)
    assert results.stats["batching"] == "padded"
    expected = [alone(model, {"input_ids": row["input_ids"]}).last_hidden_state[0] for row in ROWS]
    assert_close(results.column("last_hidden_state"), expected)


def test_what_cannot_be_packed_is_refused():
    with pytest.raises(bl.BatchError, match="causal"):
        bl.Collator(pack=True, objective=bl.Seq2Seq())
    with pytest.raises(bl.BatchError, match="row 1 of the batch: has zeros"):
        bl.collate([{"input_ids": [5, 0], "attention_mask": mask} for mask in ([1, 1], [1, 0])], pack=True)


def test_the_plan_fills_packs_as_the_textbook_algorithm_does():
    for seed in range(200):
        rng = random.Random(seed)
        capacity = rng.randint(1, 40)
        lengths = sorted(
            (rng.randint(1, rng.choice([capacity, capacity // 3 + 1])) for _ in range(rng.randint(1, 80))), reverse=True
        )
        fills = []
        for length in lengths:
            fitting = [fill for fill in fills if fill + length <= capacity]
            fills.append(fills.pop(fills.index(max(fitting))) + length if fitting else length)
        assert sorted(np.bincount(best_fit(np.array(lengths), capacity), lengths).tolist()) == sorted(fills), seed


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("options", [{}, {"batch_size": 3}, {"shuffle": True}])
def test_a_loader_packs_each_row_once_within_the_budget(form, options):
    rows = token_rows([*random_lengths(200), 0, 70])
    batches = list(bl.loader(form(rows), bl.Collator(pack=True, multiple_of=8), max_tokens=66, **options))
    found = {
        row_id: row["input_ids"] for batch in batches for row_id, row in zip(batch.row_ids, batch.rows(), strict=True)
    }
    assert (sum(batch.num_rows for batch in batches), found) == (
        202,
        {n: row["input_ids"] for n, row in enumerate(rows)},
    )
    assert [batch.row_ids for batch in batches if batch["input_ids"].numel() > 66] == [[201]]
    if "batch_size" in options:
        assert max(batch.num_rows for batch in batches) == 3
    else:
        assert len(batches) <= sum(random_lengths(200)) // 64 + 2


def test_a_rows_own_positions_are_not_discarded():
    with pytest.raises(bl.BatchError, match="row 1 of the batch: does not count up"):
        bl.collate([{"input_ids": [5, 6], "position_ids": positions} for positions in ([0, 1], [3, 4])], pack=True)
