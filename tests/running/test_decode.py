"""Generation that stays batched, against the stock `generate` on each row alone."""

import contextlib
import functools
import random

import pytest
import torch
import transformers
from packaging.version import Version

import batchloom as bl
from tests.simulated_device import simulated
from tests.support import VOCAB, assert_close, family_rows, plain, tiny, token_rows, word_tokenizer

ENDS = [2, 9, 16, 23, 30]
ROWS = [{"input_ids": [*range(20, 30), *row["input_ids"][:20]]} for row in family_rows(14)]
KEEP = ["sequences", "finished"]


def generator(family="llama", attention="sdpa", **options):
    head = "ForSeq2SeqLM" if family in ("t5", "bart") else "ForCausalLM"
    model = tiny(family, head, attention, tie_word_embeddings=False, **options)
    model.generation_config.eos_token_id = ENDS
    return model


def alone(model, row, max_new_tokens=12, **options):
    ids = torch.tensor([row["input_ids"]])
    made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, **options)
    return made[0, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()


def run(model, rows, step, keep=KEEP, **options):
    return bl.evaluate(model, rows, bl.Collator(word_tokenizer()), step=step, keep=keep, **options)


def passes_of(model):
    shapes = []
    embeddings = (model.get_decoder() if model.config.is_encoder_decoder else model).get_input_embeddings()
    embeddings.register_forward_hook(lambda _, given, __: shapes.append(given[0].shape))
    return shapes


MODELS = {
    "llama": generator,
    "eager": functools.partial(generator, attention="eager"),
    "gpt2": functools.partial(generator, "gpt2"),
    "mixtral": functools.partial(generator, "mixtral"),
    "mistral": functools.partial(generator, "mistral", sliding_window=6),
    "gemma2": functools.partial(generator, "gemma2", "eager", sliding_window=6, final_logit_softcapping=2.0),
}


@pytest.mark.parametrize("name", MODELS)
def test_these_models_decode_continuously_as_alone(name):
    model = MODELS[name]()
    results = run(model, ROWS, bl.Generate(12), batch_size=4)
    assert results.stats["batching"] == "continuous"
    assert plain(results.column("sequences")) == [alone(model, row) for row in ROWS]
    assert plain(results.column("finished")) == [int(row["sequences"][-1]) in ENDS for row in results]
    assert len({len(row["sequences"]) for row in results}) > 1


def allowed(row, ids):
    assert row == 0
    return [token for token in range(VOCAB) if (token + len(ids) + int(ids[0])) % 3]


OPTIONS = [
    {"repetition_penalty": 3.0},
    {"no_repeat_ngram_size": 1},
    {"min_length": 40},
    {"min_new_tokens": 7},
    {"encoder_repetition_penalty": 5.0},
    {"bad_words_ids": [[token] for token in range(31, 50)]},
    {"begin_suppress_tokens": list(range(25)), "forced_eos_token_id": 2},
    {"exponential_decay_length_penalty": (2, 1.5)},
    {"prefix_allowed_tokens_fn": allowed},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options)))
def test_every_option_applies_to_each_row_as_it_would_alone(options):
    model, rows = generator(), ROWS[:8]
    results = run(model, rows, bl.Generate(12, **options), batch_size=3)
    assert results.stats["batching"] == "continuous"
    expected = [alone(model, row, **options) for row in rows]
    assert plain(results.column("sequences")) == expected != [alone(model, row) for row in rows]


def test_the_models_own_generation_config_applies_and_keeps_rows_together():
    model = generator()
    model.generation_config.repetition_penalty = 2.0
    results = run(model, ROWS, bl.Generate(12))
    assert results.stats["batching"] == "continuous"
    assert plain(results.column("sequences")) == [alone(model, row) for row in ROWS]


@pytest.mark.parametrize("seed", range(6))
def test_any_rows_under_any_budget_generate_as_with_the_stock_code(seed):
    rng, model = random.Random(seed), generator()
    rows = rng.choice([ROWS, family_rows(25, seed), token_rows([rng.choice([1, 2, 3, 45]) for _ in range(25)])])
    sampling = rng.choice([{}, {"do_sample": True, "samples": 3, "top_p": 0.9}, {"do_sample": True, "top_k": 0}])
    step, budget = bl.Generate(rng.choice([1, 2, 12]), seed=seed, **sampling), rng.choice([{}, {"max_tokens": 70}])
    keep = [*KEEP, "token_log_probs"]
    found = run(model, rng.choice([list, iter])(rows), step, keep, **budget)
    stock = run(model, rows, step, keep, share=False)
    assert (found.stats["batching"], stock.stats["batching"]) == ("continuous", "padded")
    for own, theirs in zip(found, stock, strict=True):
        assert plain([own[name] for name in KEEP]) == plain([theirs[name] for name in KEEP])
        assert_close(own["token_log_probs"], theirs["token_log_probs"], 1e-4)


def test_a_finished_rows_place_is_taken_at_once_and_no_position_is_computed_twice():
    model, rows = generator(), [{"input_ids": [*range(20, 40), *row["input_ids"]]} for row in token_rows([6] * 150)]
    shapes, step = passes_of(model), bl.Generate(16, do_sample=True, samples=2)
    sequences = plain(run(model, rows, step, batch_size=4).column("sequences"))
    decoded = sum(len(tokens) - 1 for row in sequences for tokens in row)
    prompts = len({tuple(row["input_ids"][:length]) for row in rows for length in range(1, 27)})
    assert prompts + decoded < sum(shape.numel() for shape in shapes) <= 1.05 * (prompts + decoded)
    steps = [count for count, length in shapes if length == 1]
    assert max(steps) == 8
    assert len(steps) <= decoded / 8 + 16 + 1


def test_the_cache_is_written_in_place_within_the_budget_and_holds_the_common_prefix_once():
    # Older transformers copy grouped keys before attention, and each slot must then hold the prefix.
    heads = {"num_attention_heads": 1, "head_dim": 8} if Version(transformers.__version__) < Version("5.27") else {}
    model, reference = generator(**heads), generator(**heads)
    rows = [{"input_ids": [*range(10, 50), *row["input_ids"]]} for row in token_rows([5] * 30)]
    stores, counts = set(), []

    def note(_, __, inputs):
        if inputs["input_ids"].shape[1] == 1 and len(inputs["input_ids"]) > 1:
            cache = inputs.get("cache", inputs.get("past_key_values"))
            keys = cache.update(*[torch.zeros(len(inputs["input_ids"]), 1, 1, 8)] * 2, 0)[0]
            stores.add((keys.untyped_storage().data_ptr(), keys.untyped_storage().nbytes() // (4 * 8)))
            counts.append(len(keys))

    model.register_forward_pre_hook(note, with_kwargs=True)
    assert plain(run(model, rows, bl.Generate(8), max_tokens=160).column("sequences")) == [
        alone(reference, row, 8) for row in rows
    ]
    ((_, tokens),) = stores
    assert 40 + tokens <= 160
    assert max(counts) == (160 - 40) // (5 + 7)


def test_short_rows_get_narrower_slots_than_a_few_long_ones():
    model, rows = generator(), token_rows([50, 50, *[3] * 40])
    shapes = passes_of(model)
    run(model, rows, bl.Generate(6, eos_token_id=None), max_tokens=120)
    assert max(count for count, _ in shapes) == 120 // (3 + 5)


def test_when_memory_runs_out_fewer_rows_run_and_none_is_lost():
    model, step = generator(), bl.Generate(12, do_sample=True, samples=2)
    expected, calls = plain(run(model, ROWS, step).column("sequences")), []

    def limited(_, given):
        calls.append(1)
        if len(given[0]) > 3 and len(calls) > 12:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(limited)
    with pytest.warns(bl.BatchWarning, match="fewer rows run") as notices:
        results = run(model, ROWS, step)
    assert (len(notices), results.stats["batching"]) == (1, "continuous")
    assert plain(results.column("sequences")) == expected


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_sample_depends_on_the_seed_the_row_and_its_number_only(family):
    model = generator(family)

    def samples(number, seed=1, **options):
        step = bl.Generate(8, do_sample=True, samples=number, seed=seed, temperature=1.5)
        return plain(run(model, ROWS[:6], step, **options).column("sequences"))

    shapes = passes_of(model)
    four = samples(4, check=False)
    assert max(count for count, _ in shapes) > 12
    assert four == samples(4, batch_size=1) == samples(4, share=False) != samples(4, seed=2)
    assert [row[:2] for row in four] == samples(2)
    assert [row[0] for row in four] == samples(1)
    assert all(len(set(map(tuple, row))) > 1 for row in four)


@pytest.mark.parametrize(("family", "share"), [("llama", None), ("llama", False), ("bart", None)])
def test_a_stop_string_ends_its_own_row_and_is_cut_from_the_text(family, share):
    model, tokenizer = generator(family), letters()
    whole = [alone(model, row) for row in ROWS]
    stop, shapes = tokenizer.decode(max(whole, key=len)[1:3]), passes_of(model)
    results = run(
        model, ROWS, bl.Generate(12, stop=stop, tokenizer=tokenizer), [*KEEP, "text"], share=share, check=False
    )
    assert max(count for count, _ in shapes) > len(ROWS) / 2
    for row, tokens in zip(results, whole, strict=True):
        end = next((n for n in range(len(tokens) + 1) if stop in tokenizer.decode(tokens[:n])), None)
        assert row["sequences"].tolist() == tokens[:end]
        assert row["text"] == tokenizer.decode(tokens[:end], skip_special_tokens=True).partition(stop)[0]
        assert row["finished"] == (end is not None or tokens[-1] in ENDS)
    assert plain(results.column("sequences")) != whole


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("llama", {"num_beams": 2}), ("bart", {})], ids=str)
def test_the_stock_stop_strings_run_in_batches_as_alone(family, options):
    model, tokenizer = generator(family), letters()
    whole = [alone(model, row, **options) for row in ROWS]
    stops = [tokenizer.decode(tokens[1:3]) for tokens in whole if len(tokens) > 4][:3]
    stops.append(tokenizer.decode([ROWS[0]["input_ids"][-1], whole[0][0]]))  # It begins in the prompt.
    expected = [alone(model, row, stop_strings=stops, tokenizer=tokenizer, **options) for row in ROWS]
    shapes, step = passes_of(model), bl.Generate(12, stop_strings=stops, tokenizer=tokenizer, **options)
    assert plain(run(model, ROWS, step).column("sequences")) == expected != whole
    assert max(count for count, _ in shapes) > len(ROWS) / 2


def letters():
    """A tokenizer with a character for each token, as `stop_strings` needs."""
    import tokenizers

    symbols = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ01234567"
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: id_ for id_, symbol in enumerate(symbols)}, []))
    inner.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"do_sample": True, "temperature": 2.0, "repetition_penalty": 1.5}),
        ("llama", {"num_beams": 3}),
        ("t5", {"do_sample": True}),
        ("bart", {"num_beams": 2}),
    ],
    ids=str,
)
def test_log_probabilities_are_the_models_own(family, options):
    model = generator(family)
    results = run(model, ROWS[:6], bl.Generate(8, **options), ["sequences", "log_prob", "token_log_probs"])
    for row, result in zip(ROWS, results, strict=False):
        ids, new = torch.tensor(row["input_ids"]), result["sequences"]
        with torch.no_grad():
            if model.config.is_encoder_decoder:
                logits = model(ids[None], labels=new[None]).logits[0]
            else:
                logits = model(torch.cat([ids, new[:-1]])[None]).logits[0, -len(new) :]
        expected = logits.log_softmax(-1)[range(len(new)), new]
        assert_close(result["token_log_probs"], expected, 1e-4)
        assert float(result["log_prob"]) == pytest.approx(float(expected.sum()), rel=1e-4)


def test_rows_are_checked_without_being_decoded_again():
    model = generator()
    shapes = passes_of(model)
    results = run(model, ROWS, bl.Generate(12, min_new_tokens=12))
    assert results.stats["batching"] == "continuous"
    assert sum(length == 1 for _, length in shapes) <= 12


@pytest.mark.parametrize("how", ["evaluate", "predict"])
def test_a_model_that_is_wrong_in_slots_goes_down_and_every_row_is_redone(how):
    model = generator()

    def by_cache_length(_, args, inputs):
        """As a model does that counts its positions from the cache when it decodes."""
        cache, mask = inputs.get("cache", inputs.get("past_key_values")), inputs.get("attention_mask")
        if inputs["input_ids"].shape[1] == 1 and mask is not None and mask.ndim == 4:
            inputs["position_ids"] = torch.full_like(inputs["position_ids"], cache.get_seq_length())
        return args, inputs

    model.model.register_forward_pre_hook(by_cache_length, with_kwargs=True)
    with pytest.warns(bl.BatchWarning, match="model's own generate.*changes the logits of dataset row"):
        rows = list(getattr(bl, how)(model, ROWS, step=bl.Generate(12), keep="sequences", batch_size=4))
    assert [row["sequences"].tolist() for row in rows] == [alone(model, row) for row in ROWS]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_stopped_run_resumes_and_a_changed_one_is_refused(dtype, tmp_path):
    model, rows = generator().to(dtype), family_rows(40)
    step = bl.Generate(12, do_sample=True, samples=2, stop="w7")
    call, shapes = functools.partial(run, model, rows, step, [*KEEP, "log_prob"], batch_size=2), passes_of(model)

    def stop(*_):
        if len(shapes) > 60:
            raise KeyboardInterrupt

    with model.register_forward_hook(stop), pytest.raises(KeyboardInterrupt):
        call(out=tmp_path)
    changed = model.model.norm.register_forward_hook(lambda _, __, made: 3 * made)
    with changed, pytest.raises(bl.BatchError, match="another evaluation"):
        call(out=tmp_path)
    resumed = call(out=tmp_path, batch_size=5)
    assert 0 < resumed.stats["resumed_rows"] < len(rows)
    assert resumed.stats["batching"] == "continuous"
    assert dtype != torch.float32 or plain(list(resumed.column("sequences"))) == plain(call().column("sequences"))


@pytest.mark.parametrize(
    ("device", "dtype", "context"),
    [
        ("cpu", torch.bfloat16, contextlib.nullcontext),
        ("cpu", None, functools.partial(torch.autocast, "cpu", torch.bfloat16)),
        ("cuda", None, functools.partial(simulated, "cuda")),
        pytest.param("cuda", torch.bfloat16, contextlib.nullcontext, marks=pytest.mark.cuda),
    ],
)
def test_decoding_in_half_precision_and_on_a_device_chooses_near_best_tokens(device, dtype, context):
    model = generator()
    with context():
        results = run(model, ROWS, bl.Generate(12, min_new_tokens=1), device=device, dtype=dtype, batch_size=4)
    assert results.stats["batching"] == "continuous"
    for row, result in zip(ROWS, results, strict=True):
        new = result["sequences"]
        logits = model(torch.tensor([row["input_ids"] + new[:-1].tolist()])).logits[0, -len(new) :][1:]
        assert (logits.max(1).values - logits[range(len(new) - 1), new[1:]] < 0.2).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 2}, "would all be the same"),
        ({"stop": [""]}, "strings that are not empty"),
        ({"stop": "a"}, "need a tokenizer"),
        ({"samples": 2, "num_return_sequences": 2}, "Give one of them"),
    ],
    ids=str,
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(bl.BatchError, match=message):
        bl.evaluate(generator(), ROWS, step=bl.Generate(4, **options))


def test_a_bad_row_is_named():
    rows = [*ROWS[:3], {"input_ids": [5, VOCAB]}]
    with pytest.raises(bl.BatchError, match="dataset row 3"):
        run(generator(), rows, bl.Generate(4))


def test_a_subclass_that_changes_the_outputs_is_called():
    class Reversed(bl.Generate):
        def __call__(self, model, batch):
            return {"sequences": [own.flip(0) for own in super().__call__(model, batch)["sequences"]]}

    model = generator()
    results = run(model, ROWS, Reversed(12), ["sequences"], batch_size=4)
    assert plain(results.column("sequences")) == [alone(model, row)[::-1] for row in ROWS]
