import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import normalize

from tests.cli.commands import TEXTS, figures, predicted, run, save, write_rows, write_texts
from tests.cli.references import forward
from tests.support import assert_close


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save(tmp_path_factory.mktemp("encoder"), "bert", "")


def states(saved, texts=TEXTS, **options):
    return [forward(saved[1], saved[2](text, **options)).last_hidden_state[0] for text in texts]


def check_embeddings(folder, tmp_path, expected, *flags):
    rows = predicted(folder, write_texts(tmp_path), tmp_path / "out", *flags)
    assert_close([torch.tensor(row["embedding"]) for row in rows], expected)


def describe(folder, modules, **files):
    entries = [{"path": name, "type": f"sentence_transformers.models.{name}"} for name in modules]
    files["modules"] = [{"path": "", "type": "sentence_transformers.models.Transformer"}, *entries]
    for name, content in {**files, **{f"{name}/config": config for name, config in modules.items()}}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("flags", "pool"),
    [
        ([], lambda row: row.mean(0)),
        (["--pooling", "cls", "--normalize"], lambda row: normalize(row[0], dim=0)),
        (["--pooling", "max"], lambda row: row.amax(0)),
        (["--pooling", "last"], lambda row: row[-1]),
        (["--pooling", "none"], lambda row: row),
    ],
)
def test_pooling(plain, tmp_path, flags, pool):
    check_embeddings(plain[0], tmp_path, list(map(pool, states(plain))), *flags)


def test_the_sentence_transformers_config_is_followed(tmp_path):
    saved = save(tmp_path, "bert", "")
    modules = {
        "Pooling": {"pooling_mode_weightedmean_tokens": True, "pooling_mode_cls_token": True},
        "Dense": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "Normalize": {},
    }
    prompts = {"prompts": {"query": "Q "}, "default_prompt_name": "query"}
    text = {"max_seq_length": 12, "do_lower_case": True}
    describe(tmp_path, modules, sentence_bert_config=text, config_sentence_transformers=prompts)
    weight, bias = torch.randn(4, 32) / 8, torch.randn(4)
    save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "Dense/model.safetensors")
    expected = []
    for row in states(saved, [f"q {text}" for text in TEXTS], truncation=True, max_length=12):
        places = torch.arange(1.0, len(row) + 1)
        expected.append(normalize((weight @ torch.cat([row[0], places @ row / places.sum()]) + bias).tanh(), dim=0))
    check_embeddings(tmp_path, tmp_path, expected)


def test_a_module_that_cannot_be_followed_is_refused(tmp_path):
    saved = save(tmp_path, "bert", "")
    describe(tmp_path, {"LSTM": {}})
    result = run("predict", tmp_path, write_texts(tmp_path), "--out", tmp_path / "out")
    assert (result.exit_code, "the module LSTM" in result.stderr) == (4, True)
    check_embeddings(tmp_path, tmp_path, [row[0] for row in states(saved)], "--pooling", "cls")


@pytest.mark.parametrize(("family", "head"), [("bert", "ForMaskedLM"), ("bart", "ForSeq2SeqLM")])
def test_the_encoder_of_another_model(tmp_path, family, head):
    _, model, tokenizer = save(tmp_path, family, head)
    encoder = model.get_encoder() if family == "bart" else model.base_model
    check_embeddings(tmp_path, tmp_path, [row.mean(0) for row in states((0, encoder, tokenizer))], "--task", "embed")


def test_a_saved_t5_encoder(tmp_path):
    saved = save(tmp_path, "t5", "ForTextEncoding")
    check_embeddings(tmp_path, tmp_path, [row.mean(0) for row in states(saved)])


def test_pairs_are_scored_by_their_cosine(plain, tmp_path):
    vectors, labels = normalize(torch.stack([row.mean(0) for row in states(plain)])), [3, 1, 4, 1.5, 5, 9, 2, 6]
    cosines = (vectors * vectors.roll(1, 0)).sum(1).numpy()
    rows = [{"sentence1": TEXTS[n], "sentence2": TEXTS[n - 1], "score": labels[n]} for n in range(8)]
    found = figures("evaluate", plain[0], write_rows(tmp_path, rows), "--report", tmp_path / "a.html")
    ranks = [np.argsort(np.argsort(side)) for side in (cosines, labels)]
    expected = {"pearson": np.corrcoef(cosines, labels)[0, 1], "spearman": np.corrcoef(*ranks)[0, 1]}
    assert (found["metrics"], "warning" in found["said"]) == (pytest.approx(expected, abs=1e-4), False)


def test_single_texts_have_nothing_to_score(plain, tmp_path):
    found = figures("evaluate", plain[0], write_texts(tmp_path))
    assert (found["rows"], found["metrics"], "nothing to score" in found["said"]) == (8, {}, True)


def test_another_pooling_does_not_resume(plain, tmp_path):
    command = ["predict", plain[0], write_texts(tmp_path), "--out", tmp_path / "out"]
    assert [figures(*command)["resumed_rows"] for _ in range(2)] == [0, 8]
    assert "holds another evaluation" in run(*command, "--pooling", "cls").stderr


@pytest.mark.parametrize(
    ("prompt", "wrap"),
    [("ask ", "ask {}"), ("ask {text} so", "ask {} so"), ("{title} {text}", "hi {}"), ("passage", "doc {}")],
)
def test_a_prompt_is_a_prefix_a_template_or_one_of_the_models(tmp_path, prompt, wrap):
    saved = save(tmp_path, "bert", "")
    prompts = {"prompts": {"query": "q ", "passage": "doc "}, "default_prompt_name": "query"}
    describe(tmp_path, {"Pooling": {"pooling_mode": "mean"}}, config_sentence_transformers=prompts)
    data = write_rows(tmp_path, [{"text": text, "title": "hi"} for text in TEXTS])
    figures("predict", tmp_path, data, "--out", tmp_path / "out", "--prompt", prompt)
    assert run("export", tmp_path / "out", tmp_path / "vectors.npy").exit_code == 0
    expected = torch.stack([row.mean(0) for row in states(saved, map(wrap.format, TEXTS))])
    assert_close(torch.from_numpy(np.load(tmp_path / "vectors.npy")), expected)
