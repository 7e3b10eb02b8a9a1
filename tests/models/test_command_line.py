"""Each task from the command line, with a pretrained model on public data, against one row at a time."""

import json

import pytest
import torch
import transformers as tf

import batchloom as bl
from tests.cli.commands import exported, figures, predicted, write_texts
from tests.cli.references import answer, entity_scores, forward, masked_loss, text_scores, word_tags
from tests.support import assert_close

pytestmark = pytest.mark.real_model


def load(name, head):
    return getattr(tf, f"AutoModel{head}").from_pretrained(name), tf.AutoTokenizer.from_pretrained(name)


def first_lines(path, number):
    return [line.strip() for line in path.read_text(encoding="utf-8").split("\n") if line.strip()][:number]


def test_classify(public_data, tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = load(name, "ForSequenceClassification")
    rows = predicted(name, public_data / "sst2/train-4000.tsv", tmp_path / "out", "--limit", 32)
    logits = torch.cat([forward(model, tokenizer(row["text_a"])).logits for row in rows])
    assert [row["prediction"] for row in rows] == [model.config.id2label[id_] for id_ in logits.argmax(1).tolist()]
    assert_close(torch.tensor([row["score"] for row in rows]), logits.softmax(1).amax(1))


def test_tag(public_data, tmp_path):
    name, file = "dslim/bert-base-NER", public_data / "wnut17/dev.conll"
    model, tokenizer = load(name, "ForTokenClassification")
    blocks = file.read_text(encoding="utf-8").split("\n\n")[:80]
    sentences = [[line.split("\t") for line in block.split("\n")] for block in blocks]
    guesses = [word_tags(model, tokenizer, [word for word, _ in lines]) for lines in sentences]
    wanted = [[tag.replace("person", "PER").replace("location", "LOC") for _, tag in lines] for lines in sentences]
    flags = ["--limit", 80, "--label-map", "person=PER,location=LOC", "--out", tmp_path / "out"]
    found, expected = figures("evaluate", name, file, *flags), entity_scores(guesses, wanted)
    assert [row["prediction"] for row in exported(tmp_path / "out")] == guesses
    assert {metric: found["metrics"][metric] for metric in expected} == pytest.approx(expected)
    assert found["metrics"]["f1"] > 0.2
    assert "does not know the tags" in found["said"]
    assert "B-product" in found["said"]


def test_causal(public_data):
    found = figures("evaluate", "distilbert/distilgpt2", public_data / "wikitext2/valid.txt", "--limit", 96)
    assert found["tokens"] == 10074
    assert found["metrics"] == pytest.approx({"loss": 4.10315, "perplexity": 60.531}, rel=1e-5)


def test_masked(public_data):
    name, file = "distilbert/distilbert-base-uncased", public_data / "wikitext2/valid.txt"
    model, tokenizer = load(name, "ForMaskedLM")
    collator = bl.Collator(tokenizer, objective=bl.MaskedLM(0.15, seed=0))
    rows = [collator([{"input_ids": tokenizer(line)["input_ids"]}]) for line in first_lines(file, 16)]
    found = figures("evaluate", name, file, "--limit", 16)
    assert found["metrics"]["loss"] == pytest.approx(masked_loss(model, rows), rel=1e-5)


def test_generate(public_data, tmp_path):
    name, file = "google/flan-t5-small", public_data / "gsm8k/test.jsonl"
    model, tokenizer = load(name, "ForSeq2SeqLM")
    rows = list(map(json.loads, first_lines(file, 12)))
    made = [answer(model, tokenizer, tokenizer(f"Solve: {row['question']}")["input_ids"], 32) for row in rows]
    flags = ["--limit", 12, "--prompt", "Solve: {question}", "--max-new-tokens", 32, "--out", tmp_path / "out"]
    found = figures("evaluate", name, file, *flags)
    assert [row["prediction"] for row in exported(tmp_path / "out")] == made
    assert found["metrics"] == pytest.approx(text_scores(made, [row["answer"] for row in rows]), abs=1e-6)
    assert found["metrics"]["bleu"] > 0


def test_chat(tmp_path):
    name, texts = "HuggingFaceTB/SmolLM2-135M-Instruct", ["Name a colour.", "What is the capital of France, please?"]
    model, tokenizer = load(name, "ForCausalLM")
    turns = [[{"role": "user", "content": text}] for text in texts]
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]
    rows = predicted(name, write_texts(tmp_path, texts), tmp_path / "out", "--chat", "--max-new-tokens", 10)
    assert [row["prediction"] for row in rows] == [answer(model.float(), tokenizer, ids, 10) for ids in prompts]


def test_embed(public_data, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = load(name, "")
    texts = [json.loads(line)["text"] for line in first_lines(public_data / "instructions/prompts.jsonl", 805)]
    texts = [*texts[:24], max(texts, key=len)]
    assert len(tokenizer(texts[-1])["input_ids"]) > 256
    states = [forward(model, tokenizer(text, truncation=True, max_length=256)).last_hidden_state for text in texts]
    rows = predicted(name, write_texts(tmp_path, texts), tmp_path / "out")
    expected = torch.nn.functional.normalize(torch.cat([row.mean(1) for row in states]))
    assert_close(torch.tensor([row["embedding"] for row in rows]), expected)


def test_choice(public_data):
    data, prompt = public_data / "arc/easy-validation.jsonl", r"Question: {question}\nAnswer:"
    found = figures("evaluate", "distilbert/distilgpt2", data, "--prompt", prompt)
    assert (found["task"], found["rows"], "warning" in found["said"]) == ("choice", 570, False)
    assert found["metrics"] == pytest.approx({"accuracy": 249 / 570, "accuracy_norm": 189 / 570})
    assert found["computed_tokens"] < 0.35 * found["total_tokens"]
