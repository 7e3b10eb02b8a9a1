import pytest

from batchloom import BatchError
from batchloom.cli.data import files
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.sources import open_table
from tests.cli.data.samples import columns_of, short

LINES = ["NA", 'Well, "no", she said', "007", "# café\tnoir", "a\u2028b"]
TAGGED = {
    "tokens": [["#", "José", '"'], ["#win", "in", "New", "York", "\xa0"]],
    "tags": [["O", "B-PER", "O"], ["O", "O", "B-LOC", "I-LOC", "O"]],
}


def conll(line="{token}\t{tag}", before="", gap="\n"):
    return gap.join(
        before + "".join(line.format(n=n, token=token, tag=tag) + "\n" for n, (token, tag) in enumerate(pairs, 1))
        for pairs in map(zip, *TAGGED.values())
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n \n "])
def test_plain_text_has_a_row_for_each_filled_line(read, encoding, end):
    assert read("a.txt", end.join(LINES).encode(encoding)) == {"text": LINES}


def test_blank_lines_are_counted_and_lines_keep_their_numbers(table, capsys):
    assert table("a.txt", "a\n\n\nb\n\n").where(1).endswith("a.txt, line 4")
    assert "skipped 2 blank lines; the first is line 2" in capsys.readouterr().err


@pytest.mark.parametrize("lines", [["Hello, world", "Well, then"], ["[Music] plays", "{sic}"], ["Plan B", "Vitamin B"]])
def test_prose_is_not_taken_for_another_format(read, lines):
    assert read("a.txt", "\n".join(lines)) == {"text": lines}


FORMS = {
    "tabs.conll": conll(),
    "spaces.iob": conll("{token} {tag}"),
    "aligned.conll": conll("{token:<9} {tag} "),
    "crlf.conll": conll().replace("\n", "\r\n"),
    "doubled-cr.conll": conll().replace("\n", "\r\r\n"),
    "windows.conll": conll().encode("cp1252"),
    "gaps.conll": "\n" + conll(gap="\t\n\n") + "\n\n",
    "comments.conll": conll(before="# sent_id = 1\n# the text follows\n"),
    "spaced-comments.conll": conll("{token} {tag}", before="# note\n"),
    "header.conll": "token\ttag\n" + conll(),
    "conll2003.txt": "-DOCSTART- -X- -X- O\n\n" + conll("{token} NN I-NP {tag}"),
    "tag-first.bio": conll("{tag}\t{token}"),
    "numbered.tsv": conll("{n}\t{token}\t{tag}\tO"),
    "universal.conllu": conll("{n}\t{token}\t_\t{tag}" + "\t_" * 6, before="# text = x\n1-2\tdu" + "\t_" * 8 + "\n"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_conll_gives_the_same_sentences(read, name):
    found = read(name, FORMS[name])
    assert {column: found[column] for column in TAGGED} == TAGGED


def test_further_columns_are_kept_and_can_be_named(read, table, capsys):
    content = FORMS["conll2003.txt"]
    assert table("a.conll", content).where(1).endswith("a.conll, line 7")
    told = capsys.readouterr().err
    assert "tokens,column 2,column 3,tags" in told
    assert "skipped 1 -DOCSTART- line" in told
    assert read("a.conll", content, column_names="tokens,pos,tags,ner")["tags"][0] == ["I-NP"] * 3


def test_words_without_tags(read):
    assert read("a.conll", "We\nwon\n\nYes\n") == {"tokens": [["We", "won"], ["Yes"]]}


@pytest.mark.parametrize("line", ["word", "#word", "\tO", "a\tb\tO"])
def test_a_line_with_other_columns_is_refused(table, line):
    with pytest.raises(BatchError, match=r"a\.conll, line 11: \d columns?, but there should be 2"):
        table("a.conll", f"{conll()}\n{line}\n")


@pytest.mark.parametrize(
    ("name", "rows"),
    [("wnut17/dev.conll", 1009), ("sst2/dev.tsv", 872), ("gsm8k/test.jsonl", 1319), ("movielens/ratings.csv", 100836)],
)
def test_public_files_have_their_published_rows(public_data, name, rows):
    assert len(open_table([str(public_data / name)], Dialect())) == rows


def test_wnut_loses_no_hashtag(public_data):
    file = public_data / "wnut17/dev.conll"
    tokens = [line.split("\t")[0] for line in file.read_text("utf-8").split("\n") if line]
    assert [token for row in columns_of(open_table([str(file)], Dialect()))["tokens"] for token in row] == tokens


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "line", ["watched\u200bwas", "à vendre", "wait…", "<meta charset='cp1252'>é", "漢" * 3000, "😀" * 3000], ids=short
)
def test_unicode_is_never_taken_for_another_encoding(read, encoding, line):
    assert read("a.txt", f"{line}\nend\n".encode(encoding)) == {"text": [line, "end"]}


def test_an_ascii_file_gets_no_notice(read, capsys):
    assert read("a.txt", "1 +AGE- ~{2~}\n") == {"text": ["1 +AGE- ~{2~}"]}
    assert not capsys.readouterr().err


def test_a_western_file_with_several_accented_lines_is_read(read):
    lines = ["Vélo à vendre", "Très bien, à bientôt", "plain", "perché è così", "größer", "It\u2019s £5"]
    assert read("a.txt", "\n".join(lines).encode("cp1252")) == {"text": lines}


@pytest.mark.parametrize("word", ["café", "déjà", "à", "£5", "Ångström", "naïve"])
def test_english_with_one_accent_is_windows_1252(read, word):
    lines = ["the film was long and the plot was thin"] * 200 + [f"a {word} scene"]
    assert read("a.txt", "\n".join(lines).encode("cp1252")) == {"text": lines}


@pytest.mark.parametrize(
    ("line", "encoding"),
    [("こんにちは", "shift-jis"), ("这部电影很好看", "gbk"), ("정말 좋은 영화", "euc-kr"), ("Фильмы", "cp1251")],
)
def test_another_script_needs_the_flag(read, line, encoding):
    content = f"text,label\n{line},1\n".encode(encoding)
    with pytest.raises(BatchError, match="--encoding"):
        read("a.csv", content)
    assert read("a.csv", content, encoding=encoding)["text"] == [line]


@pytest.mark.parametrize("shift", range(4))
def test_a_character_across_the_end_of_the_sample_is_utf8(read, monkeypatch, shift):
    monkeypatch.setattr(files, "ENCODING_BYTES", 1000)
    text = "é" + "a" * (995 + shift) + "漢a"
    assert read("a.txt", text) == {"text": [text]}


def test_past_the_sample_an_ascii_file_is_utf8(read, monkeypatch):
    monkeypatch.setattr(files, "ENCODING_BYTES", 1000)
    text = "plain\n" * 5000 + "café\n"
    assert read("a.txt", text)["text"][-1] == "café"
    with pytest.raises(BatchError, match=r"line 5001: .*--encoding"):
        read("a.txt", text.encode("cp1252"))
