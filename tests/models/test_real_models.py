"""Pretrained models on public data, against published or one-row figures."""

import itertools
import json
import subprocess
import sys

import pytest
import transformers

import batchloom as bl
from tests.distributed import ranks

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]
SST2_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def command(*args):
    done = subprocess.run(
        [sys.executable, "-m", "batchloom", *args, "--json"], capture_output=True, text=True, check=True
    )
    assert "warning" not in done.stderr
    return json.loads(done.stdout)


def test_sst2_matches_the_model_card(public_data):
    report = command("evaluate", SST2_MODEL, public_data / "sst2/dev.tsv")
    assert (report["rows"], report["metrics"]["accuracy"]) == (872, 794 / 872)
    assert report["metrics"]["loss"] == pytest.approx(0.3902, abs=5e-5)
    assert report["padding"] < 0.08


def test_the_demo():
    report = command("demo")
    assert (report["rows"], report["correct"]) == (60, 51)


@pytest.fixture(scope="module")
def distilgpt2():
    name = "distilbert/distilgpt2"
    return transformers.AutoModelForCausalLM.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)


def wikitext(public_data, tokenizer):
    lines = filter(None, map(str.strip, (public_data / "wikitext2/valid.txt").read_text("utf-8").splitlines()))
    return [dict(tokenizer(line)) for line in itertools.islice(lines, 96)]


@pytest.mark.parametrize(("pack", "size"), [(False, {}), (False, {"batch_size": 8}), (True, {"max_tokens": 1500})])
def test_distilgpt2_gives_the_one_row_loss(public_data, distilgpt2, pack, size):
    model, tokenizer = distilgpt2
    collator = bl.Collator(tokenizer, objective=bl.CausalLM(), pack=pack)
    results = bl.evaluate(model, wikitext(public_data, tokenizer), collator, **size)
    assert results.stats["loss_weight"] == 10074
    assert results.metrics["loss"] == pytest.approx(4.10315, abs=1e-4)
    assert results.metrics["perplexity"] == pytest.approx(60.531, abs=1e-2)


@pytest.mark.parametrize(
    ("name", "head"), [("distilbert/distilgpt2", "ForCausalLM"), ("google/flan-t5-small", "ForSeq2SeqLM")]
)
def test_greedy_text_is_that_of_each_row_alone(name, head):
    model, tokenizer = (
        getattr(transformers, f"AutoModel{head}").from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    prompts = ["Translate to German: Good morning.", "Why?", "The longest river in Africa, by most counts, is the"]
    found = bl.predict(model, [tokenizer(prompt) for prompt in prompts], bl.Collator(tokenizer), step=bl.Generate(12))
    for row, prompt in zip(found, prompts, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        made = model.generate(**inputs, max_new_tokens=12)[0, 1 if "t5" in name else inputs["input_ids"].shape[1] :]
        assert (row["sequences"].tolist(), row["text"]) == (
            made.tolist(),
            tokenizer.decode(made, skip_special_tokens=True),
        )


@pytest.mark.parametrize(
    "name", ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
)
def test_whole_word_masking_with_each_kind_of_tokenizer(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    encoded = tokenizer("Unquestionably the antidisestablishmentarian hippopotamuses tokenised marmalade")
    batch = bl.collate([encoded] * 200, tokenizer, objective=bl.MaskedLM(0.5, whole_word=True))
    chosen = (batch["labels"] != -100)[:, 1:-1]
    always_together = (chosen[:, 1:] == chosen[:, :-1]).all(0).tolist()
    assert always_together == [first == second for first, second in itertools.pairwise(encoded.word_ids()[1:-1])]


@pytest.mark.parametrize("size", [2, 3])
def test_sst2_on_several_ranks(public_data, size):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={size}", "--standalone", "--local-addr=127.0.0.1"]
    command = [
        sys.executable,
        *launcher,
        "-m",
        "batchloom",
        "evaluate",
        SST2_MODEL,
        public_data / "sst2/dev.tsv",
        "--json",
    ]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (report["rows"], report["correct"], report["metrics"]["loss"]) == (872, 794, pytest.approx(0.3902, abs=5e-5))


def distilgpt2_loss(_, rows):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return bl.evaluate(model, rows, bl.Collator(objective=bl.CausalLM())).metrics["loss"]


@pytest.mark.parametrize("size", [2, 3])
def test_distilgpt2_on_several_ranks(public_data, distilgpt2, size, monkeypatch):
    monkeypatch.setattr(ranks, "TIME_LIMIT", 300)
    try:
        losses = ranks.on_ranks(size, distilgpt2_loss, wikitext(public_data, distilgpt2[1]))
    finally:
        ranks.stop()
    assert losses == [pytest.approx(4.10315, abs=1e-4)] * size
