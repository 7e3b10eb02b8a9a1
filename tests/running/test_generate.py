from collections import Counter
from types import SimpleNamespace

import pytest
import torch

import batchloom as bl
from tests.support import POSITIONS, a_target, alone, plain, random_lengths, tiny, token_rows, word_tokenizer

ROWS = token_rows(random_lengths(9, 12))
# Several end tokens, so that a random model ends rows at different lengths.
ENDS = list(range(2, 60, 7))


def generator(family):
    model = tiny(family, "ForSeq2SeqLM" if family in ("t5", "bart") else "ForCausalLM", tie_word_embeddings=False)
    model.generation_config.eos_token_id = ENDS
    return model


def generated_alone(model, row, max_new_tokens=8, **options):
    ids = torch.tensor([row["input_ids"]])
    made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, **options)
    return made[0, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()


def sequences(model, rows, step, collator=None, **size):
    return plain(bl.evaluate(model, rows, collator, step=step, keep=["sequences"], **size).column("sequences"))


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bart"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"repetition_penalty": 3.0, "min_length": 9}], ids=str)
def test_each_row_generates_what_it_would_alone(family, options):
    model = generator(family)
    expected = [generated_alone(model, row, **options) for row in ROWS]
    for size in ({}, {"batch_size": 4}):
        assert sequences(model, ROWS, bl.Generate(8, **options), bl.Collator(multiple_of=4), **size) == expected
    assert options or len(set(map(len, expected))) > 1


@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_decode_sees_each_rows_own_tokens_only(family):
    class Decoder:
        def decode(self, ids, skip_special_tokens):
            return " ".join(map(str, ids))

    model = generator(family)
    model.generation_config.pad_token_id = ENDS[0]
    rows = token_rows(random_lengths(9, 12), labels=a_target) if family == "bart" else ROWS
    collator = bl.Collator(objective=bl.Seq2Seq() if family == "bart" else bl.CausalLM(), pad_id=ENDS[0])
    found = bl.predict(model, rows, collator, step=bl.Generate(8, tokenizer=Decoder()))
    assert [row["text"] for row in found] == [" ".join(map(str, generated_alone(model, row))) for row in rows]


def test_the_collators_tokenizer_decodes_unless_the_rows_have_a_text():
    model, collator = generator("gpt2"), bl.Collator(word_tokenizer())
    (row,) = bl.predict(model, ROWS[:1], collator, step=bl.Generate(8))
    assert row["text"] == word_tokenizer().decode(row["sequences"], skip_special_tokens=True)
    assert (
        next(bl.predict(model, [{**ROWS[0], "text": "mine"}], collator, step=bl.Generate(8), keep=["text"]))["text"]
        == "mine"
    )


@pytest.mark.parametrize(
    ("family", "options", "batching", "most_rows"),
    [
        ("gpt2", {}, "padded", 4),
        ("gpt2", {"repetition_penalty": 1.2}, "equal shapes", 2),
        ("t5", {"repetition_penalty": 1.2}, "padded", 4),
        ("t5", {"encoder_repetition_penalty": 1.2}, "equal shapes", 2),
        ("gpt2", {"max_time": 60.0}, "alone", 1),
    ],
    ids=str,
)
def test_stats_tell_when_the_options_keep_rows_apart(family, options, batching, most_rows):
    model, sizes = generator(family), []
    model.lm_head.register_forward_pre_hook(lambda _, states: sizes.append(len(states[0])))
    results = bl.evaluate(model, token_rows([3, 5, 3, 5]), step=bl.Generate(2, **options), keep="sequences")
    assert (results.stats["batching"], max(sizes)) == (batching, most_rows)


def test_the_step_also_works_on_its_own():
    model = generator("gpt2")
    assert plain(bl.Generate(8)(model, bl.collate(ROWS))["sequences"]) == [generated_alone(model, row) for row in ROWS]


@pytest.mark.parametrize("options", [{"temperature": 1.5, "top_p": 0.9}, {"num_return_sequences": 2}], ids=str)
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_sample_depends_on_the_seed_and_the_row_only(family, options):
    model, rows = generator(family), [*ROWS, ROWS[0]]

    def sample(seed, **size):
        return sequences(model, rows, bl.Generate(8, do_sample=True, seed=seed, **options), **size)

    first = sample(1)
    assert first == sample(1, batch_size=1) == sample(1, batch_size=3) != sample(2)
    assert first[0] != first[-1]


def test_samples_follow_the_models_distribution():
    model = generator("gpt2")
    top = (alone(model, ROWS[0]).logits[0, -1] / 0.5).topk(4)
    drawn = Counter(
        ids[0] for ids in sequences(model, [ROWS[0]] * 3000, bl.Generate(1, do_sample=True, top_k=4, temperature=0.5))
    )
    expected = dict(zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True))
    assert {token: times / 3000 for token, times in drawn.items()} == pytest.approx(expected, abs=0.03)


def test_several_beams_come_back_as_a_list():
    model = generator("t5")
    found = sequences(model, ROWS, bl.Generate(8, num_beams=3, num_return_sequences=2))
    assert [(len(both), both[0]) for both in found] == [(2, generated_alone(model, row, num_beams=3)) for row in ROWS]


def test_a_row_near_the_last_position_is_not_carried_past_it_by_its_neighbours():
    model, rows = generator("gpt2"), token_rows([POSITIONS - 1, 3])
    model.generation_config.eos_token_id = generated_alone(model, rows[0], 1)
    assert sequences(model, rows, bl.Generate(8), batch_size=2) == [generated_alone(model, row) for row in rows]


def test_the_budget_allows_for_new_tokens_and_beams():
    model, sizes = generator("gpt2"), []
    model.register_forward_pre_hook(lambda _, __, inputs: sizes.append(len(inputs["input_ids"])), with_kwargs=True)
    sequences(model, token_rows([4] * 12), bl.Generate(16, num_beams=2), max_tokens=160, check=False)
    assert max(sizes) == 160 // 20


def test_extra_inputs_reach_generate():
    class WithPicture(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.t5, self.project = generator("t5"), torch.nn.Linear(3, 16)
            self.config, self.generation_config = self.t5.config, self.t5.generation_config

        def generate(self, input_ids, attention_mask, image, image_mask, **options):
            embeds = torch.cat([self.project(image), self.t5.shared(input_ids)], 1)
            mask = torch.cat([image_mask[:, None].expand(-1, 2), attention_mask], 1)
            return self.t5.generate(inputs_embeds=embeds, attention_mask=mask, **options)

    model = WithPicture().eval()
    rows = [{**row, "image": 5 * torch.randn(2, 3) if n % 2 else None} for n, row in enumerate(ROWS)]
    collator = bl.Collator(fields={"image": bl.Field(shape=(2, 3), optional=True, mask="image_mask")})
    expected = [generated_alone(model.t5, row) for row in rows]
    for n in range(1, len(rows), 2):
        ids = torch.tensor([rows[n]["input_ids"]])
        made = model.generate(ids, torch.ones_like(ids), rows[n]["image"][None], torch.ones(1).long(), max_new_tokens=8)
        expected[n] = made[0, 1:].tolist()
    assert (
        sequences(model, rows, bl.Generate(8), collator) == expected != [generated_alone(model.t5, row) for row in rows]
    )


@pytest.mark.parametrize(("model", "collator"), [("bert", None), ("gpt2", bl.Collator(pack=True))])
def test_what_cannot_generate_is_refused(model, collator):
    with pytest.raises(bl.BatchError, match="generate"):
        sequences(tiny(model), ROWS, bl.Generate(2), collator)


@pytest.mark.parametrize("side", [0, 1])
def test_rows_that_come_padded_generate_as_they_would_without(side):
    def padded(values):
        return [0, 0] * side + values + [0, 0] * (1 - side)

    model = generator("gpt2")
    rows = [
        {"input_ids": padded(row["input_ids"]), "attention_mask": padded([1] * len(row["input_ids"]))} for row in ROWS
    ]
    assert sequences(model, rows, bl.Generate(8)) == [generated_alone(model, row) for row in ROWS]


def test_a_decoder_prefix_is_used_with_or_without_labels():
    model, rows = (
        generator("bart"),
        [{**row, "decoder_input_ids": [2, 11, 12][: 2 + n % 2]} for n, row in enumerate(ROWS)],
    )
    prefixes = [torch.tensor([row["decoder_input_ids"]]) for row in rows]
    expected = [
        generated_alone(model, row, decoder_input_ids=ids)[ids.shape[1] - 1 :]
        for row, ids in zip(rows, prefixes, strict=True)
    ]
    for data in (rows, [{**row, "labels": [7, 8, 9]} for row in rows]):
        assert sequences(model, data, bl.Generate(8)) == expected


def test_a_forced_first_token_goes_by_each_rows_own_length():
    model, rows = generator("gpt2"), token_rows([1, 4, 6])
    expected = [generated_alone(model, row, forced_bos_token_id=10) for row in rows]
    assert sequences(model, rows, bl.Generate(8, forced_bos_token_id=10)) == expected


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_model_that_strips_the_end_token_and_pads_with_it_ends_each_row_alike(batch_size):
    class Transcriber:
        config = SimpleNamespace(model_type="whisper", is_encoder_decoder=True, decoder_start_token_id=1)
        generation_config = SimpleNamespace(pad_token_id=2, eos_token_id=2)

        def generate(self, input_ids, attention_mask, **_):
            return torch.where(attention_mask == 1, input_ids, 2)

    rows = [{"input_ids": [7] * length} for length in (1, 3, 4)]
    results = bl.evaluate(Transcriber(), rows, step=bl.Generate(4), keep=["sequences"], batch_size=batch_size)
    assert [ids.tolist() for ids in results.column("sequences")] == [[7, 2], [7, 7, 7, 2], [7, 7, 7, 7]]
