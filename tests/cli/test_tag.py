import csv
import random

import numpy as np
import pytest
import torch
import transformers as tf

from batchloom.results.scoring.entities import mentions
from tests.cli.commands import figures, predicted, run, save, write_rows, write_table, write_texts
from tests.cli.references import entity_scores, spans, word_tags
from tests.support import POSITIONS, in_windows

NAMES = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), "bert", "ForTokenClassification", id2label=dict(enumerate(NAMES)))


@pytest.fixture(scope="module")
def sentences(saved):
    """Words, the model's tags, and IOB2 tags that agree with those in part."""
    rng = random.Random(0)
    words = [["".join(rng.sample("abcdefgh", rng.randint(1, 3))) for _ in range(rng.randint(1, 9))] for _ in range(30)]
    guesses = [word_tags(*saved[1:], row) for row in words]
    wanted = [in_scheme([rng.choice([tag, tag, rng.choice(NAMES)]) for tag in tags], "IOB2") for tags in guesses]
    return words, guesses, wanted


def in_scheme(tags, scheme):
    written, before = ["O"] * len(tags), None
    for kind, start, end in spans(tags):
        letters = ["B" if scheme != "IOB1" or before == (kind, start) else "I", *"I" * (end - start - 1)]
        if scheme == "BIOES":
            letters[-1] = "S" if len(letters) == 1 else "E"
        written[start:end], before = [f"{letter}-{kind}" for letter in letters], (kind, end)
    return written


def write_conll(folder, words, tags):
    blocks = ["".join(map("{}\t{}\n".format, *pair)) for pair in zip(words, tags, strict=True)]
    (folder / "data.conll").write_text("\n".join(blocks))
    return folder / "data.conll"


def entity_metrics(found):
    return {name: found["metrics"][name] for name in ("f1", "precision", "recall")}


def test_every_scheme_gives_the_same_figures(saved, sentences, tmp_path):
    words, guesses, wanted = sentences
    found = [
        figures("evaluate", saved[0], write_conll(tmp_path, words, [in_scheme(tags, scheme) for tags in wanted]))
        for scheme in ("IOB2", "IOB1", "BIOES")
    ]
    assert entity_metrics(found[0]) == pytest.approx(entity_scores(guesses, wanted))
    assert 0.2 < found[0]["metrics"]["f1"] < 0.9
    assert found[0]["metrics"] == found[1]["metrics"] == found[2]["metrics"]
    assert (found[0]["task"], found[0]["unknown_tags"], "warning" in found[1]["said"]) == ("tag", [], False)


def test_any_run_of_tags_is_read_as_the_conll_script_does():
    rng = random.Random(1)
    for _ in range(300):
        tags = rng.choices(NAMES, k=rng.randrange(8))
        assert [(found.type, found.span.start, found.span.end) for found in mentions(tags)] == spans(tags)


@pytest.mark.parametrize(
    ("spell_words", "spell_tags"),
    [
        (" ".join, lambda tags: " ".join(tags).lower()),
        (str, lambda tags: [NAMES.index(tag) for tag in tags]),
        (np.array, lambda tags: np.array([NAMES.index(tag) for tag in tags])),
    ],
)
def test_lists_as_a_csv_file_holds_them(saved, sentences, tmp_path, spell_words, spell_tags):
    words, guesses, wanted = sentences
    with (tmp_path / "data.csv").open("w", newline="") as stream:
        rows = zip(map(spell_words, words), map(spell_tags, wanted), strict=True)
        csv.writer(stream).writerows([("tokens", "ner_tags"), *rows])
    found = figures("evaluate", saved[0], tmp_path / "data.csv")
    assert entity_metrics(found) == pytest.approx(entity_scores(guesses, wanted))


def test_unknown_tags_are_named_count_as_missed_and_can_be_renamed(saved, sentences, tmp_path):
    words, guesses, wanted = sentences
    other = [[tag.replace("LOC", "place") for tag in tags] for tags in wanted]
    found = figures("evaluate", saved[0], write_conll(tmp_path, words, other))
    assert "warning: the model does not know the tags B-place (" in found["said"]
    assert found["unknown_tags"] == ["B-place", "I-place"]
    assert entity_metrics(found) == pytest.approx(entity_scores(guesses, other))
    renamed = figures("evaluate", saved[0], tmp_path / "data.conll", "--label-map", "place=loc")
    assert entity_metrics(renamed) == pytest.approx(entity_scores(guesses, wanted))


def test_words_that_are_cut_off_or_give_no_tokens_count_as_missed(saved, tmp_path):
    words = [["ab"] * 40, ["a", "", "b"], []]
    wanted = [["B-PER", "B-LOC"] * 20, ["O", "B-LOC", "O"], []]
    guesses = [word_tags(*saved[1:], row, truncation=True, max_length=POSITIONS) for row in words[:2]]
    rows = [{"tokens": row, "tags": tags} for row, tags in zip(words, wanted, strict=True)]
    found = figures("evaluate", saved[0], write_rows(tmp_path, rows), "--max-length", POSITIONS)
    assert entity_metrics(found) == pytest.approx(entity_scores(guesses, wanted))
    assert (found["rows"], found["truncated_rows"], found["skipped_rows"]) == (2, 1, 1)
    assert "are tagged O, in 2 rows" in found["said"]


@pytest.mark.parametrize(("flags", "window"), [([], (POSITIONS, 32)), (["--context", 12, "--stride", 3], (12, 3))])
def test_every_word_of_a_long_document_is_tagged(saved, sentences, tmp_path, flags, window):
    _, model, tokenizer = saved
    words = [[word for sentence in sentences[0] for word in sentence], ["ab", "c"]]
    wanted = [[tag for tags in sentences[2] for tag in tags], ["O", "B-PER"]]
    guesses, losses = [], []
    for row, tags in zip(words, wanted, strict=True):
        encoding = tokenizer(row, is_split_into_words=True)
        logits = in_windows(lambda ids: model(torch.tensor([ids])).logits[0], encoding["input_ids"], *window, 1)
        firsts = logits[[encoding.word_ids().index(word) for word in range(len(row))]]
        guesses.append([NAMES[best] for best in firsts.argmax(1)])
        losses += (-firsts.log_softmax(1)[range(len(row)), list(map(NAMES.index, tags))]).tolist()
    found = figures("evaluate", saved[0], file := write_conll(tmp_path, words, wanted), *flags)
    assert entity_metrics(found) == pytest.approx(entity_scores(guesses, wanted))
    assert found["metrics"]["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert (found["windowed_rows"], found["truncated_rows"], "sliding window" in found["said"]) == (1, 0, not flags)
    assert [row["prediction"] for row in predicted(saved[0], file, tmp_path / "out", *flags)] == guesses
    assert run("check", file, "--model", saved[0]).exit_code == 0


@pytest.mark.parametrize("flags", [["--context", POSITIONS + 1], ["--stride", POSITIONS]], ids=str)
def test_a_window_that_cannot_work_is_a_usage_error(saved, tmp_path, flags):
    result = run("predict", saved[0], write_texts(tmp_path), "--out", tmp_path / "out", *flags)
    assert (result.exit_code, flags[0] in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("kind", "names", "is_named_once"),
    [
        ("csv", ("Sentence #", "Word", "Tag"), True),
        ("jsonl", ("sentence_id", "tokens", "labels"), False),
        ("parquet", ("sentence", "token", "ner_tag"), False),
    ],
)
def test_a_table_with_a_word_in_each_row_is_grouped(saved, sentences, tmp_path, kind, names, is_named_once):
    words, guesses, wanted = sentences
    rows = [
        dict(zip((*names, "pos"), (None if is_named_once and place else number, word, tag, "N"), strict=True))
        for number, sentence in enumerate(zip(words, wanted, strict=True))
        for place, (word, tag) in enumerate(zip(*sentence, strict=True))
    ]
    file, flags = write_table(tmp_path, rows, kind), ["--group-by", names[0].lower()]
    found = figures("evaluate", saved[0], file, *flags)
    assert (found["rows"], entity_metrics(found)) == (len(words), pytest.approx(entity_scores(guesses, wanted)))
    stored = predicted(saved[0], file, tmp_path / "out", *flags)
    assert [(int(row[names[0]]), row[names[1]], row["prediction"]) for row in stored] == [
        *zip(range(len(words)), words, guesses, strict=True)
    ]
    for model in ([], ["--model", saved[0]]):
        assert figures("check", file, *flags, *model)["rows"] == len(words)


def test_sentence_ids_that_start_again_need_their_documents(saved, tmp_path):
    (file := tmp_path / "a.csv").write_text("doc,n,word,tag\na,1,b,O\n,,c,O\n,2,d,O\nb,1,e,O\n")
    result = run("evaluate", saved[0], file, "--group-by", "n")
    assert (result.exit_code, "line 5: 'n' is '1' again" in result.stderr) == (3, True)
    assert figures("evaluate", saved[0], file, "--group-by", "doc", "--group-by", "n")["rows"] == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("n,word,tag\n,a,O\n1,b,O\n", "line 2: 'n' is empty"),
        ("id,word,tag\n1,a,O\n", "Correct --group-by"),
        ("n,word,tag\n1,a,O\n2,b,O\n2,c,\n", "line 3: an empty tag"),
    ],
)
def test_bad_groups(saved, tmp_path, content, message):
    (file := tmp_path / "a.csv").write_text(content)
    result = run("evaluate", saved[0], file, "--group-by", "n")
    assert (result.exit_code, message in result.stderr) == (3, True)


def test_predictions_are_by_word(saved, tmp_path):
    rows = predicted(saved[0], write_texts(tmp_path, ["ab, cde f", "g"]), tmp_path / "out")
    assert [row["words"] for row in rows] == [["ab", ",", "cde", "f"], ["g"]]
    for row in rows:
        assert row["prediction"] == word_tags(*saved[1:], row["words"])
        assert len(row["score"]) == len(row["words"])
        assert [(e["type"], e["start"], e["end"]) for e in row["entities"]] == spans(row["prediction"])
        assert all(e["text"] == " ".join(row["words"][e["start"] : e["end"]]) for e in row["entities"])


def test_tags_that_the_model_only_numbers_can_be_named(sentences, tmp_path):
    words, guesses, wanted = sentences
    save(tmp_path, "bert", "ForTokenClassification", num_labels=5)
    names = ",".join(f"LABEL_{id_}={name}" for id_, name in enumerate(NAMES))
    found = figures("evaluate", tmp_path, write_conll(tmp_path, words, wanted), "--label-map", names)
    assert entity_metrics(found) == pytest.approx(entity_scores(guesses, wanted))


def test_parts_of_speech_have_accuracy_only(tmp_path):
    saved = save(tmp_path, "bert", "ForTokenClassification", id2label={0: "NOUN", 1: "VERB"})
    words = ["ab", "c", "def", "g"]
    found = figures("evaluate", tmp_path, write_conll(tmp_path, [words], [["noun"] * 4]))
    assert list(found["metrics"]) == ["accuracy", "loss"]
    assert found["metrics"]["accuracy"] == word_tags(*saved[1:], words).count("NOUN") / 4


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tokens": ["a", "b"], "tags": ["O"]}, "line 2: 2 words in 'tokens', but 1 tag"),
        ({"tokens": ["a"], "tags": [9]}, "line 2: the tag '9'"),
        ({"tokens": ["a"], "tags": [None]}, "line 2: an empty tag"),
        ({"tokens": [5], "tags": ["O"]}, "line 2: expected words"),
        ({"tags": ["O"]}, "line 2: expected words"),
    ],
)
def test_bad_rows(saved, tmp_path, row, message):
    result = run("evaluate", saved[0], write_rows(tmp_path, [{"tokens": ["a"], "tags": ["O"]}, row]))
    assert (result.exit_code, message in result.stderr) == (3, True)


def test_the_words_of_a_long_text_are_found_without_a_search_for_each(saved, tmp_path, monkeypatch):
    searches, search = [], tf.BatchEncoding.word_to_chars
    monkeypatch.setattr(tf.BatchEncoding, "word_to_chars", lambda *args: searches.append(1) or search(*args))
    (row,) = predicted(saved[0], write_texts(tmp_path, ["ab,  cde " * 500]), tmp_path / "out")
    assert row["words"] == ["ab", ",", "cde"] * 500
    assert not searches
