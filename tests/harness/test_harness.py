"""lm-eval's own `HFLM`, at a batch size of one, is the reference."""

import importlib
import json
import random
import sys

import lm_eval
import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM, hash_args
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tokenizers import Tokenizer, decoders, models, processors

import batchloom as bl
from batchloom.harness import HarnessModel
from tests.distributed import ranks
from tests.support import POSITIONS, tiny

FAMILIES = {"gpt2": "ForCausalLM", "llama": "ForCausalLM", "t5": "ForSeq2SeqLM", "bart": "ForSeq2SeqLM"}
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def make(family, **options):
    """A tiny model, and a tokenizer that adds a start token and whose merges straddle a context's end."""
    merges = [(" ", "a"), (" ", "b"), ("a", "b"), ("c", "d"), ("\n", "\n"), (":", " ")]
    words = ["<pad>", "<s>", "</s>", "<turn>", *"abcdefghsu :\n", *map("".join, merges)]
    backend = Tokenizer(models.BPE({word: id_ for id_, word in enumerate(words)}, merges))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    tokenizer.model_max_length, tokenizer.name_or_path = POSITIONS, "tiny/letters"
    return tiny(family, FAMILIES[family], vocab_size=len(words), **options), tokenizer


def both(family, **options):
    model, tokenizer = make(family)
    return HarnessModel(model, tokenizer, **options), HFLM(model, tokenizer=tokenizer, **options)


def text(rng, most, least=1):
    return "".join(rng.choices("abcdefgh  ", k=rng.randint(least, most))) + rng.choice("efgh")


def requests(*arguments):
    return [Instance("loglikelihood", {}, own, 0, ("letters", number, 1)) for number, own in enumerate(arguments)]


def prompts(options, number=8, most=12):
    rng = random.Random(0)
    return requests(*((text(rng, most), options) for _ in range(number)))


def assert_same(found, expected, tolerance=2e-4):
    if isinstance(expected, (list, tuple)):
        assert len(found) == len(expected)
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs, tolerance)
    else:
        assert type(found) is type(expected) or expected == 0
        assert found == (pytest.approx(expected, abs=tolerance) if isinstance(expected, float) else expected)


def fed_tokens(model, call):
    counts, module = [], model.encoder if model.config.is_encoder_decoder else model
    with module.get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel())):
        call()
    return sum(counts)


def task(name, files, cache, **settings):
    data = {"data_files": {split: str(file) for split, file in files.items()}, "cache_dir": str(cache)}
    return {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", **settings}


def run(model, tasks, **options):
    manager = TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(model=model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Otherwise `datasets` reports each load, `HFLM` asks the hub for a revision, and lm-eval takes seconds on pip."""
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(HFLM, "get_model_info", lambda _: {})
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("tasks"), random.Random(0)
    files = {split: folder / f"{split}.jsonl" for split in ("train", "test")}
    for file in files.values():
        rows = [
            {"q": text(rng, 9), "choices": [text(rng, 3) for _ in range(3)], "label": row % 3, "page": text(rng, 170)}
            for row in range(3)
        ]
        file.write_text("\n".join(map(json.dumps, rows)))
    asks = {"doc_to_text": "{{q}}\na:", "training_split": "train", "num_fewshot": 2}
    kinds = {
        "multiple_choice": {**asks, "doc_to_choice": "choices", "doc_to_target": "label"},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "page"},
        "generate_until": {**asks, "doc_to_target": "q", "generation_kwargs": {"until": ["h"], "max_gen_toks": 6}},
    }
    return lambda: [task(kind, files, folder, output_type=kind, **own) for kind, own in kinds.items()]


@pytest.mark.parametrize(("family", "chat"), [("gpt2", False), ("llama", True), ("t5", False)])
def test_simple_evaluate_gives_what_it_gives_with_hflm(family, chat, tasks):
    found, expected = (run(model, tasks(), apply_chat_template=chat, system_instruction="be") for model in both(family))
    assert len(expected["samples"]) == 3
    for name, samples in expected["samples"].items():
        for part in ("arguments", "resps"):
            assert_same([own[part] for own in found["samples"][name]], [own[part] for own in samples])
        metrics = {key: value for key, value in expected["results"][name].items() if isinstance(value, float)}
        assert {key: found["results"][name][key] for key in metrics} == pytest.approx(metrics, rel=1e-3) != {}
        assert chat == ("<s>s:be" in samples[0]["arguments"][0][0]) or name == "loglikelihood_rolling"
    assert found["max_length"] == expected["max_length"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES),
        ("gpt2", {"max_length": 9, "add_bos_token": False}),
        ("llama", {"prefix_token_id": 3, "add_bos_token": True}),
    ],
)
def test_pairs_and_texts_are_tokenised_and_cut_as_by_hflm(family, options):
    ours, theirs = both(family, **options)
    odd = [("", "ab"), ("", "<s>ab"), ("<s>e", " a"), ("<turn>e", "f"), ("e \n ", "ab"), ("ea", "bcd"), ("e:", " ab")]
    long = [(("efgh" * 30)[:length], "fg") for length in (6, 7, 8, 60, 61, 62, 63, 64, 100)]
    pairs = requests(*odd, *long, *odd[:2], *((context, end) for context in ("e", "f" * 70) for end in "abcdefghsu:"))
    assert_same(ours.loglikelihood(pairs), theirs.loglikelihood(pairs))
    texts = requests(("",), ("<s>a",), *((("efg" * 50)[:length],) for length in (1, 62, 63, 64, 65, 127, 140)))
    assert_same(ours.loglikelihood_rolling(texts), theirs.loglikelihood_rolling(texts))


@pytest.mark.parametrize("context", ["efg", "efg" * 30])
def test_only_the_likeliest_continuation_is_greedy(context):
    ours, theirs = both("llama")
    pairs = requests(*((context, word) for word in ours.tokenizer.get_vocab() if not word.isspace()))
    found = ours.loglikelihood(pairs)
    assert_same(found, theirs.loglikelihood(pairs))
    assert sum(is_greedy for _, is_greedy in found) == 1


def test_a_pair_whose_last_token_is_past_the_switch_of_a_rotary_scaling():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 16}
    model, tokenizer = make("llama", rope_scaling={"rope_type": "longrope", "factor": 4.0, **factors})
    pairs = requests(*((("efgh" * 9)[:length], "fg") for length in range(12, 18)))
    assert_same(
        HarnessModel(model, tokenizer).loglikelihood(pairs), HFLM(model, tokenizer=tokenizer).loglikelihood(pairs)
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("ignore:with stopping_criteria, rows generate one at a time")
def test_generation_is_that_of_hflm(family):
    ours, theirs = both(family)
    mixed = [
        *prompts({"until": ["e", "ab", "<turn>"], "max_gen_toks": 10}),
        *prompts({"until": "g", "max_new_tokens": 5, "do_sample": False, "temperature": 0.7}, 2),
        *prompts({"until": ["c"], "max_gen_toks": 5, "num_beams": 2}, 2),
        *prompts({"max_gen_toks": 5, "max_length": 18, "repetition_penalty": 1.5}, 2),
        *requests(("<s>ef", {"max_gen_toks": 3})),
        *requests(("efg" * 30, {"max_gen_toks": 3 if family != "bart" else 1})),
    ]
    random.Random(0).shuffle(mixed)
    expected = theirs.generate_until(mixed)
    assert ours.generate_until(mixed) == expected
    assert len(set(expected)) > 3


@pytest.mark.parametrize("end", ["e", 8])
def test_thinking_is_cut_off_as_by_hflm(end):
    ours, theirs = both("llama", think_end_token=end)
    asked = prompts({"max_gen_toks": 12})
    assert ours.generate_until(asked) == theirs.generate_until(asked) != both("llama")[0].generate_until(asked)


def test_a_model_without_an_end_token_stops_too():
    model, tokenizer = make("llama", eos_token_id=None)
    asked = prompts({"until": ["e"], "max_gen_toks": 10})
    assert HarnessModel(model, tokenizer).generate_until(asked) == HFLM(model, tokenizer=tokenizer).generate_until(
        asked
    )


def test_rows_generate_together_from_one_copy_of_their_examples_and_no_further_than_their_stop_strings():
    ours, theirs = both("llama")
    options = {"until": list("abcdefgh"), "max_gen_toks": 20}
    asked = requests(*(("efgh" * 9 + first + second, options) for first in "efgh" for second in "efghsu"))
    counts = [fed_tokens(ours.model, lambda model=model: model.generate_until(asked)) for model in (ours, theirs)]
    assert counts[0] < counts[1] / 2


def test_repeats_are_sampled_apart_and_follow_torchs_seed():
    ours, asked = both("llama")[0], requests(("ef", {"temperature": 1.5, "max_gen_toks": 8})) * 6

    def sampled(seed):
        torch.manual_seed(seed)
        return ours.generate_until(asked)

    assert sampled(1) == sampled(1) != sampled(2)
    assert len(set(sampled(1))) > 3


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_common_context_is_computed_once(family):
    ours, theirs = both(family)
    pairs = requests(*(("efgh" * 12, f"{a}{b}e") for a in "efgh" for b in "efghsu"))
    counts = [fed_tokens(ours.model, lambda model=model: model.loglikelihood(pairs)) for model in (ours, theirs)]
    assert counts[0] < counts[1] / 3


def test_answers_reach_lm_evals_cache(tmp_path):
    ours = both("llama")[0]
    cache = CachingLM(ours, str(tmp_path / "cache.db"))
    kinds = {
        "loglikelihood": ("e", "f"),
        "loglikelihood_rolling": ("ef",),
        "generate_until": ("e", {"max_gen_toks": 3}),
    }
    for kind, arguments in kinds.items():
        assert getattr(ours, kind)([]) == []
        assert getattr(ours, kind)(requests(arguments)) == [cache.dbdict[hash_args(kind, arguments)]]
    cache.dbdict.close()


def test_chats_are_written_as_by_hflm():
    ours, theirs = both("llama", chat_template_args={"mark": "u"})
    chat = [{"role": role, "content": "ef"} for role in ("system", "user", "assistant")]
    assert ours.chat_template(True) == theirs.chat_template(True) == TEMPLATE
    ours.tokenizer.chat_template = "{{ mark }}" + TEMPLATE
    assert ours.tokenizer_name == theirs.tokenizer_name == "tiny__letters"
    assert (
        ours.apply_chat_template(chat, False) == theirs.apply_chat_template(chat, False) == "u<s>s:ef</s>u:ef</s>a:ef"
    )
    ours.tokenizer.chat_template = "{{ raise_exception('no') if messages[0].role == 'system' }}" + TEMPLATE
    with pytest.warns(bl.BatchWarning, match="system message is left out"):
        assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)


def _answers(_, build):
    model, rng = build(*make("llama")), random.Random(0)
    pairs = requests(*((context, text(rng, 4)) for context in [text(rng, 30, 20) for _ in range(40)] for _ in range(4)))
    return fed_tokens(model.model, lambda: model.loglikelihood(pairs)), [
        model.loglikelihood(pairs),
        model.loglikelihood_rolling(requests(("efg" * 50,))),
        model.generate_until(prompts({"until": ["e"], "max_gen_toks": 6})),
    ]


def test_ranks_share_the_requests_and_each_gets_every_answer():
    try:
        found = ranks.on_ranks(2, _answers, HarnessModel)
    finally:
        ranks.stop()
    alone, _ = _answers(0, HarnessModel)
    _, expected = _answers(0, lambda model, tokenizer: HFLM(model, tokenizer=tokenizer))
    for tokens, answers in found:
        assert_same(answers, expected)
        assert tokens < 0.7 * alone


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("loglikelihood", ("e", ""), "the continuation has 0 tokens"),
        ("loglikelihood", ("e", "f" * 65), "the continuation has 65 tokens, but must have 1 to 64"),
        ("loglikelihood", (" ", "e"), "the context ' ' has no tokens"),
        ("generate_until", ("e", {}), "max_gen_toks is 256"),
        ("generate_until", ("", {"max_gen_toks": 4}), "the context has 0 tokens"),
        ("generate_until", ("e", {"max_gen_toks": 4, "num_return_sequences": 2}), "a request has one answer"),
    ],
)
def test_a_request_that_has_no_answer_is_refused_by_name(kind, arguments, message):
    with pytest.raises(bl.BatchError, match=f"task 'letters', document 0: {message}"):
        getattr(HarnessModel(*make("gpt2"), add_bos_token=False), kind)(requests(arguments))


def test_what_is_no_language_model_or_tokenizer_is_refused():
    model, tokenizer = make("gpt2")
    for wrong in ("distilgpt2", tiny("bert", "ForMaskedLM"), model.transformer):
        with pytest.raises(bl.BatchError, match="needs a causal or an encoder-decoder language model"):
            HarnessModel(wrong, tokenizer)
    with pytest.raises(bl.BatchError, match="expected a tokenizer, but got a str"):
        HarnessModel(model, "distilgpt2")


def test_without_lm_eval_the_import_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "batchloom.harness")
    monkeypatch.setitem(sys.modules, "lm_eval.api.model", None)
    with pytest.raises(ImportError, match=r'pip install "batchloom\[lm-eval\]"'):
        importlib.import_module("batchloom.harness")


@pytest.mark.real_model
@pytest.mark.timeout(900)
def test_distilgpt2_on_arc_easy(public_data, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    arc = {
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "{{choices.label.index(answerKey)}}",
        "doc_to_choice": "{{choices.text}}",
    }
    files = {"test": public_data / "arc/easy-validation.jsonl"}
    found = run(HarnessModel(model, tokenizer), [task("arc", files, tmp_path, **arc)])
    scores = found["results"]["arc"]
    assert (scores["acc,none"], scores["acc_norm,none"]) == pytest.approx((249 / 570, 189 / 570))
    some = found["samples"]["arc"][::30]
    pairs = requests(*(pair for sample in some for pair in sample["arguments"]))
    expected = HFLM(model, tokenizer=tokenizer, batch_size=8).loglikelihood(pairs)
    assert_same([score for sample in some for score in sample["filtered_resps"]], expected, 1e-3)
