"""Files whose layout invites a wrong reading, and the advice that the commands give."""

import csv
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from batchloom.cli.tasks.tag import entities
from tests.cli.commands import TEXTS, figures, predicted, run, save, write_rows

TAGS = ["O", "B-LOC", "I-LOC"]
ROWS = [{"text": text, "label": number % 2} for number, text in enumerate(TEXTS)]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save(folder, "bert", "ForSequenceClassification", id2label={0: "NEG", 1: "POS"})[0]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """It takes every word as inside a place, so a row is one entity."""
    folder, model, _ = save(
        tmp_path_factory.mktemp("model"), "bert", "ForTokenClassification", id2label=dict(enumerate(TAGS))
    )
    model.classifier.bias.data[2] = 100
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), "gpt2", "ForCausalLM")[0]


@pytest.fixture
def file(tmp_path):
    def file(content, name="rows.csv"):
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return file


def refusal(*args):
    result = run(*args)
    assert result.exit_code == 3, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("sentence_id,words,labels\n0,in,O\n0,new,B-LOC\n0,york,I-LOC\n", []),
        ("Sentence #,Word,POS,Tag\nSentence: 1,in,P,O\n,new,N,B-LOC\n,york,N,I-LOC\n", []),
        ("n,form,gold\n0,in,O\n0,new,B-LOC\n0,york,I-LOC\n", ["--text", "form", "--label", "gold"]),
    ],
)
def test_one_word_a_row_is_refused(tagger, file, content, flags):
    for command in (["evaluate", tagger], ["check"], ["check", "--model", tagger]):
        assert "one word a row" in refusal(*command, file(content), *flags)


def test_the_advice_for_one_word_a_row_works(tagger, file, tmp_path):
    assert figures("evaluate", tagger, file("new,B-LOC\nyork,I-LOC\n\n".replace(",", "\t"), "a.conll"))["rows"] == 1
    listed = write_rows(tmp_path, [{"words": [word], "tags": ["B-LOC"]} for word in ("rome", "oslo")])
    assert figures("evaluate", tagger, listed)["metrics"]["f1"] == 1
    assert run("check", file("word,label\ngood,1\nbad,0\n"), "--text", "word").exit_code == 0


@pytest.mark.parametrize("pair", ["query,text", "query,document", "question,text", "question,passage"])
def test_a_query_is_paired_with_its_text(classifier, file, pair):
    found = figures("evaluate", classifier, file(f"{pair},label\nwho,a good film,1\nwhy,so so,0\n"))
    assert (found["columns"]["text"], "not given" in found["said"]) == (pair.split(","), False)


def test_text_that_is_left_unused_is_named(classifier, writer, file):
    data = file("id,day,lead,text,label\na b c,2020-01-01 10:00,the worst of all,bad,0\nd e f,,not so bad,fine,1\n")
    assert "text in 'lead'. For a pair" in figures("evaluate", classifier, data)["said"]
    assert "not given" not in figures("evaluate", classifier, data, "--text", "text")["said"]
    data = file("context,question,answer\na film,what,film\n")
    said = figures("evaluate", writer, data, "--max-new-tokens", 1)["said"]
    assert r"--prompt '{context}\n{question}'" in said


def test_a_short_first_line_is_not_lost_silently(file):
    data = file("Great movie\nIt was bad\nSo so\n")
    assert "line 1, 'Great movie', is taken as the header" in run("check", data).stderr
    found = figures("check", data, "--column-names", "text")
    assert (found["rows"], "warning" in found["said"]) == (3, False)
    assert "warning" not in run("check", file("review\nIt was bad\n")).stderr


@pytest.mark.parametrize(("line", "names"), [("{text}\t{label}\n", "text,label"), ("{label}\t{text}\n", "label,text")])
def test_tabs_in_plain_text(classifier, file, line, names):
    data = file("".join(line.format(text=f"{row['text']}, I say.", label=row["label"]) for row in ROWS), "rows.txt")
    assert f"--format tsv --column-names {names}" in run("check", data).stderr
    assert figures("evaluate", classifier, data, "--format", "tsv", "--column-names", names)["rows"] == len(ROWS)
    assert "tab" not in run("check", data, "--format", "text").stderr


def test_entities_quote_the_prose(tagger, tmp_path):
    texts = ["AT&T", "the U.S.  army", "a-b"]
    rows = predicted(tagger, write_rows(tmp_path, [{"text": f" {text} "} for text in texts]), tmp_path / "out")
    assert [[found["text"] for found in row["entities"]] for row in rows] == [[text] for text in texts]
    prose = {"text": "at AT&T now", "offsets": [[0, 2], [3, 5], [5, 6], [6, 7], [8, 11]]}
    found = entities(["at", "AT", "&", "T", "now"], ["O", "B-LOC", "I-LOC", "I-LOC", "O"], prose)
    assert found == [{"text": "AT&T", "type": "LOC", "start": 1, "end": 4}]


@pytest.mark.parametrize(("typo", "is_early"), [("dat", True), ("when", False)])
def test_a_typo_in_keep_leaves_the_folder_usable(classifier, tmp_path, typo, is_early):
    command = ["predict", classifier, write_rows(tmp_path, [{"text": "so", "date": 1}]), "--out", tmp_path / "out"]
    assert "['text', 'date']" in refusal(*command, "--keep", typo)
    assert (tmp_path / "out").exists() != is_early
    assert "date" in figures(*command, "--keep", "date")["stored"]
    assert "--overwrite" in refusal(*command)


def test_advice_on_labels(classifier, tagger, file, tmp_path):
    said = refusal("evaluate", classifier, file("text,label\nso,\nbad,0\n"))
    assert "Fill it in, or remove the row" in said
    assert "--label-map" not in said
    data = file("text,label\nso,1\nbad,0\n")
    assert "label '1' in 'label', read as 'good'" in refusal(
        "evaluate", classifier, data, "--label-map", "0=bad,1=good"
    )
    assert "nothing for 'Two'. " in figures("evaluate", classifier, data, "--label-map", "1=pos,Two=neg")["said"]
    data = write_rows(tmp_path, [{"words": ["rome"], "tags": ["B-city"]}])
    assert "nothing for 'town'. " in figures("evaluate", tagger, data, "--label-map", "city=LOC,town=LOC")["said"]


def test_too_many_cells(classifier, file):
    assert "Put double quotes around a text that holds ','" in refusal("check", file("text,label\nso,1\na, b,0\n"))
    assert "double quotes" not in refusal("check", file("text,label\nso,1\nb\nc,0\n"))


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_dotted_names(classifier, tmp_path, ending):
    wanted = figures("evaluate", classifier, write_rows(tmp_path, ROWS))["metrics"]
    rows = [{"data": row, "meta": {"by": [{"name": row["text"][0]}]}} for row in ROWS]
    data = write_rows(tmp_path, rows)
    if ending == "parquet":
        parquet.write_table(pa.Table.from_pylist(rows), data := tmp_path / "data.parquet")
    flags = ["--text", "data.text", "--label", "data.label"]
    assert figures("evaluate", classifier, data, *flags)["metrics"] == wanted
    assert run("check", data, "--model", classifier, *flags).exit_code == 0
    stored = predicted(classifier, data, tmp_path / "out", *flags, "--keep", "meta.by.0.name")
    assert [(row["data.text"], row["meta.by.0.name"]) for row in stored] == [(text, text[0]) for text in TEXTS]
    assert "'data.label'" in refusal("evaluate", classifier, data)
    assert "with --text: data.text" in refusal("evaluate", classifier, data, "--text", "data", *flags[2:])
    assert "no column 'data.txt'" in refusal("evaluate", classifier, data, "--text", "data.txt", *flags[2:])


def test_dotted_names_in_generation(writer, tmp_path):
    data = write_rows(tmp_path, [{"q": {"text": "who"}, "answers": {"text": ["a", "b"], "answer_start": [0, 1]}}])
    command = ["evaluate", writer, data, "--prompt", "Q {q.text}", "--max-new-tokens", 1]
    assert "with --label: answers.text" in refusal(*command)
    figures(*command, "--label", "answers.text", "--out", tmp_path / "out")
    run("export", tmp_path / "out", tmp_path / "out.csv")
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (row["q.text"], json.loads(row["reference"])) == ("who", ["a", "b"])


def test_arguments_that_are_not_data(classifier, file, tmp_path):
    data = file("text\tlabel\nso\t0\n", "rows.tsv")
    assert f"--model {classifier}" in refusal("check", classifier, data)
    assert "--model gpt2" in refusal("check", "gpt2", data)
    assert "*.tsv" in refusal("check", tmp_path)
    said = run("evaluate", classifier, data, "--task", "sentiment").stderr
    assert ("'sentiment' is not" in said, "Value error" in said) == (True, False)


def test_figures_that_mean_little(classifier, file, tmp_path):
    assert "'POS', which no row has" in figures("evaluate", classifier, file("text,label\nso,0\nbad,0\n"))["said"]
    scorer = save(tmp_path / "model", "bert", "ForSequenceClassification", num_labels=1)[0]
    assert "raw output" in figures("evaluate", scorer, file("text,label\nso,0\nbad,1\n"))["said"]
    assert "raw output" not in figures("evaluate", scorer, file("text,label\nso,0.5\nbad,1\n"))["said"]
