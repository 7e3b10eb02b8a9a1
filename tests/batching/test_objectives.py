import pickle
import types

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import batchloom as bl
from tests.support import VOCAB, a_target, plain, random_lengths, tags, tiny, token_rows, word_tokenizer

TOKENIZER = word_tokenizer()
MASK_ID = TOKENIZER.mask_token_id
ROWS = [{"input_ids": [1, *row["input_ids"], 2]} for row in token_rows(random_lengths(40, 40))]


def test_an_end_token_that_is_also_the_pad_token_is_scored():
    batch = bl.collate([{"input_ids": [5, 6, 2]}, {"input_ids": [7, 2]}], pad_id=2, objective=bl.CausalLM())
    assert plain(batch) == {
        "input_ids": [[5, 6, 2], [7, 2, 2]],
        "labels": [[5, 6, 2], [7, 2, -100]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
    }


@pytest.mark.parametrize(
    "prompt",
    [
        {"labels": [-100, -100, 7]},
        {"completion_mask": [0, 0, 1]},
        {"completion_mask": [False, True, True], "labels": [5, -100, 7]},
    ],
)
@pytest.mark.parametrize("pack", [False, True])
def test_the_prompt_stays_ignored(prompt, pack):
    batch = bl.collate([{"input_ids": [5, 6, 7], **prompt}], objective=bl.CausalLM(), pack=pack)
    assert batch["labels"].tolist() == [[-100, -100, 7]]
    assert "completion_mask" not in batch


@pytest.mark.parametrize("name", ["labels", "completion_mask"])
def test_a_per_token_field_of_another_length_is_refused(name):
    with pytest.raises(bl.BatchError) as caught:
        bl.collate([{"input_ids": [5, 6], name: value} for value in ([1, 1], [1])], objective=bl.CausalLM())
    assert (caught.value.field, caught.value.position) == (name, 1)


def test_left_padding_gets_positions_and_no_token_is_scored_from_a_pad():
    model, rows = tiny("gpt2", "ForCausalLM"), [{"input_ids": [5, 6, 7, 8]}, {"input_ids": [9, 10]}]
    left, right = (bl.collate(rows, objective=bl.CausalLM(), padding_side=side) for side in ("left", "right"))
    assert (left["position_ids"][1].tolist(), left["labels"][1].tolist()) == ([0, 0, 0, 1], [-100, -100, -100, 10])
    torch.testing.assert_close(model(**left).loss, model(**right).loss)


@pytest.mark.parametrize("multiple", [None, 8])
def test_the_same_tensors_as_the_stock_collators(multiple):
    ours, stock = {"multiple_of": multiple}, {"pad_to_multiple_of": multiple}
    pairs, tagged = token_rows(random_lengths(7), labels=a_target), token_rows(random_lengths(7), labels=tags)
    cases = [
        (
            ROWS,
            {"objective": bl.CausalLM()},
            transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False, **stock),
        ),
        (tagged, {}, transformers.DataCollatorForTokenClassification(TOKENIZER, **stock)),
        (pairs, {"objective": bl.Seq2Seq()}, transformers.DataCollatorForSeq2Seq(TOKENIZER, **stock)),
    ]
    mbart = transformers.MBartForConditionalGeneration(transformers.MBartConfig(**tiny("bart").config.to_diff_dict()))
    for model in (tiny("t5", "ForSeq2SeqLM"), tiny("bart", "ForSeq2SeqLM", pad_token_id=1), mbart):
        cases.append(
            (
                pairs,
                {"objective": bl.Seq2Seq(), "model": model},
                transformers.DataCollatorForSeq2Seq(TOKENIZER, model, **stock),
            )
        )
    for rows, options, peer in cases:
        assert plain(bl.collate(rows, TOKENIZER, **ours, **options)) == plain(dict(peer([dict(row) for row in rows])))


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
def test_decoder_labels_pad_right_even_when_they_are_as_long_as_the_inputs(form):
    rows = [{"input_ids": [5, 6], "labels": [7, 8]}, {"input_ids": [5], "labels": [9]}]
    (batch,) = bl.loader(
        form(rows), bl.Collator(objective=bl.Seq2Seq(decoder_start_id=1), padding_side="left"), batch_size=2
    )
    assert [batch[name][1].tolist() for name in ("input_ids", "labels", "decoder_input_ids")] == [
        [0, 5],
        [9, -100],
        [1, 9],
    ]
    assert batch.rows() == rows


def by_row(batches):
    return [
        row
        for _, row in sorted(
            (pair for batch in batches for pair in zip(batch.row_ids, batch.rows(), strict=True)),
            key=lambda pair: pair[0],
        )
    ]


SEEDED = [
    lambda: bl.MaskedLM(0.3, seed=1),
    lambda: bl.MaskedLM(0.3, whole_word=True, seed=1),
    lambda: bl.PermutationLM(seed=1),
]


@pytest.mark.parametrize("objective", SEEDED)
def test_a_seeded_mask_belongs_to_the_row(objective):
    collator = bl.Collator(TOKENIZER, objective=objective())
    expected = [collator([row]).rows()[0] for row in ROWS]
    left = bl.Collator(TOKENIZER, objective=objective(), padding_side="left", multiple_of=8)
    assert by_row(bl.loader(ROWS, collator, batch_size=7, shuffle=True, num_workers=2)) == expected
    assert by_row(bl.loader(pa.Table.from_pylist(ROWS), left, max_tokens=100)) == expected
    assert pickle.loads(pickle.dumps(collator))(ROWS).rows() == expected
    collator.set_epoch(1)
    assert sum(new != old for new, old in zip(collator(ROWS).rows(), expected, strict=True)) > len(ROWS) / 2


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_persistent_workers_see_the_new_epoch(context):
    collator = pickle.loads(pickle.dumps(bl.Collator(objective=bl.MaskedLM(seed=0, mask_id=3, vocab_size=VOCAB))))
    loader = DataLoader(
        ROWS, 40, collate_fn=collator, num_workers=1, persistent_workers=True, multiprocessing_context=context
    )
    seen = []
    for epoch in range(2):
        collator.set_epoch(epoch)
        (batch,) = loader
        seen.append(batch.rows())
        assert seen[-1] == collator(ROWS).rows()
    assert seen[0] != seen[1]


def test_without_a_seed_masks_are_fresh_and_follow_torchs_generator():
    collator = bl.Collator(TOKENIZER, objective=bl.MaskedLM())
    first, second = collator(ROWS).rows(), collator(ROWS).rows()
    torch.manual_seed(0)
    assert collator(ROWS).rows() == first != second


@pytest.mark.parametrize("objective", [bl.MaskedLM(1.0), bl.MaskedLM(1.0, whole_word=True), bl.PermutationLM(1.0)])
def test_padding_and_special_tokens_are_never_chosen(objective):
    rows = [
        {"input_ids": [1, 9, 2, 9, 2], "special_tokens_mask": [1, 0, 1, 1, 1], "attention_mask": [1] * 5},
        {"input_ids": [1, 8, 7], "special_tokens_mask": [0] * 3, "attention_mask": [1, 1, 0]},
    ]
    batch = bl.collate(rows, TOKENIZER, pad_id=20, objective=objective)
    assert batch["labels"].tolist() == [[-100, 9, -100, -100, -100], [-100, 8, -100, -100, -100]]
    assert "special_tokens_mask" not in batch


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(("rate", "masked", "random"), [(0.15, 0.8, 0.1), (0.4, 0.5, 0.5), (0.1, 1.0, 0.0)])
def test_the_shares_are_as_asked(seed, rate, masked, random):
    ids = torch.randint(5, VOCAB, (1000, 200))
    objective = bl.MaskedLM(rate, mask_share=masked, random_share=random, seed=seed)
    batch = bl.collate([{"input_ids": row} for row in ids], TOKENIZER, objective=objective)
    chosen, shown = batch["labels"] != -100, batch["input_ids"]
    assert torch.equal(torch.where(chosen, batch["labels"], shown), ids)
    replaced = shown[(shown != ids) & (shown != MASK_ID)]
    shares = [chosen.float().mean(), (shown == MASK_ID).sum() / chosen.sum(), len(replaced) / chosen.sum() * 55 / 54]
    assert shares == pytest.approx([rate, masked, random], abs=0.008)
    assert set(replaced.tolist()) == (set(range(5, VOCAB)) if random else set())
    # No place is favoured, and neighbours are independent.
    assert chosen.float().mean(0).std() < 1.3 * (rate * (1 - rate) / 1000) ** 0.5
    assert (chosen[:, 1:] & chosen[:, :-1]).float().mean() == pytest.approx(rate**2, abs=0.003)


@pytest.mark.parametrize("gives_word_ids", [False, True])
def test_a_word_is_chosen_whole(gives_word_ids):
    encodings = [TOKENIZER(" ".join("abcdef"[:n] for n in random_lengths(30, 6, seed))) for seed in range(30)]
    rows = [{"input_ids": e["input_ids"], **({"word_ids": e.word_ids()} if gives_word_ids else {})} for e in encodings]
    batch = bl.collate(rows, TOKENIZER, objective=bl.MaskedLM(0.3, whole_word=True))
    words = {}
    for number, (encoding, row) in enumerate(zip(encodings, batch.rows(), strict=True)):
        for word, label in zip(encoding.word_ids()[1:-1], row["labels"][1:-1], strict=True):
            words.setdefault((number, word), set()).add(label != -100)
    assert all(len(chosen) == 1 for chosen in words.values())
    assert np.mean([chosen == {True} for chosen in words.values()]) == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize("side", ["left", "right"])
def test_no_permutation_target_can_see_its_own_token(side):
    model = tiny("xlnet", "ForCausalLM")
    batch = bl.collate(ROWS[:6], TOKENIZER, objective=bl.PermutationLM(0.4, seed=0), padding_side=side)
    logits, targets = model(**batch).logits, (batch["labels"] != -100).nonzero()
    assert len(targets) > 20
    for row, place in targets[::3]:
        peeking = {**batch, "input_ids": batch["input_ids"].clone()}
        peeking["input_ids"][row, place] = 9
        torch.testing.assert_close(model(**peeking).logits[row, place], logits[row, place])
    one = bl.collate(ROWS[2:3], TOKENIZER, objective=bl.PermutationLM(0.4, seed=0))
    assert plain(batch.select([2])) == plain(one)


@pytest.mark.parametrize("side", ["left", "right"])
def test_permutation_leaves_each_row_a_token_to_see_so_that_none_attends_to_padding(side):
    model, rows, objective = (
        tiny("xlnet", "ForCausalLM"),
        token_rows([1, 2, 3, 9]),
        bl.PermutationLM(1, seed=0, mask_id=3),
    )
    batch = bl.collate(rows, objective=objective, padding_side=side)
    assert (batch["labels"] != -100).sum(1).tolist() == [0, 1, 2, 8]
    for row, logits, real in zip(rows, model(**batch).logits, batch["attention_mask"].bool(), strict=True):
        torch.testing.assert_close(
            logits[real], model(**bl.collate([row], objective=objective)).logits[0], atol=1e-4, rtol=0
        )


def test_permutation_hides_its_share_in_short_spans():
    batch = bl.collate(token_rows([301] * 40), TOKENIZER, objective=bl.PermutationLM(0.25, max_span=3))
    hidden = batch["labels"] != -100
    assert hidden.float().mean() == pytest.approx(0.25, abs=0.01)
    assert not hidden.unfold(1, 7, 1).all(-1).any()


@pytest.mark.parametrize(
    "make",
    [
        lambda: bl.MaskedLM(15),
        lambda: bl.MaskedLM(mask_share=0.8, random_share=0.3),
        lambda: bl.Collator(objective=bl.MaskedLM()),
        lambda: bl.Collator(objective=bl.MaskedLM(mask_id=3)),
        lambda: bl.Collator(objective=bl.CausalLM),
        lambda: bl.collate([{"text": "a"}], objective=bl.CausalLM()),
        lambda: bl.collate([{"input_ids": [5], "label": 1}], objective=bl.CausalLM()),
        lambda: bl.collate(ROWS, objective=bl.MaskedLM(whole_word=True, mask_id=3, vocab_size=9)),
    ],
)
def test_what_an_objective_cannot_do_is_refused(make):
    with pytest.raises(bl.BatchError):
        make()


@pytest.mark.parametrize(("subwords", "later"), [("ignore", [-100, -100]), ("repeat", [1, 3]), ({1: 2}, [2, 3])])
def test_word_tags_go_to_each_words_first_token(subwords, later):
    word_ids = TOKENIZER(["ab", "c", "de"], is_split_into_words=True).word_ids()
    assert bl.align_tags(word_ids, [1, 0, 3], subwords=subwords) == [-100, 1, later[0], 0, 3, later[1], -100]


@pytest.mark.parametrize("word_tags", [[1], [1, 2, 3], ["O", "O"]])
def test_tags_that_do_not_match_the_words_are_refused(word_tags):
    with pytest.raises(bl.BatchError):
        bl.align_tags([None, 0, 1, None], word_tags)


@pytest.mark.parametrize("mask", [1, [[1, 1], [1, 1]]])
@pytest.mark.parametrize("objective", [bl.CausalLM(), bl.MaskedLM(mask_id=3, vocab_size=9)])
def test_a_mask_with_other_axes_than_the_tokens_is_not_broadcast(mask, objective):
    with pytest.raises(bl.BatchError, match="one entry for each token"):
        bl.collate([{"input_ids": [5, 6], "attention_mask": mask}] * 2, objective=objective)


@pytest.mark.parametrize("known_from", ["model", "processor"])
def test_placeholders_of_pictures_are_not_scored(known_from):
    options = {"model": tiny("llama", "ForCausalLM", image_token_id=9)}
    if known_from == "processor":
        options = {"tokenizer": types.SimpleNamespace(tokenizer=word_tokenizer(), image_token_id=9)}
    batch = bl.Collator(objective=bl.CausalLM(), **options)([{"input_ids": [5, 9, 9, 6, 2]}])
    assert batch["labels"].tolist() == [[5, -100, -100, 6, 2]]


def test_labels_that_hold_the_start_token_give_it_to_the_decoder_once():
    rows = [{"labels": [7, 5, 6, 2]}, {"labels": [8, 2]}, {"labels": [7, 2]}]
    batch = bl.Collator(objective=bl.Seq2Seq(decoder_start_id=7))(rows)
    assert batch["labels"].tolist() == [[5, 6, 2], [8, 2, -100], [2, -100, -100]]
    assert batch["decoder_input_ids"][0].tolist() == [7, 5, 6]
    assert batch.select([2])["labels"].tolist() == [[2]]


def test_a_start_token_that_also_ends_a_row_stays_a_label():
    collator = bl.Collator(objective=bl.Seq2Seq(), model=tiny("bart", "ForSeq2SeqLM"))
    assert collator([{"input_ids": [5], "labels": [2, 6, 2]}])["labels"].tolist() == [[2, 6, 2]]
