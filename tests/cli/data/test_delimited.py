import csv
import gzip

import pytest

from batchloom import BatchError
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.sources import open_table
from tests.cli.data.samples import COLUMNS, columns_of, delimited, short

CLEAN = delimited(lineterminator="\n")
FORMS = {
    "plain.csv": CLEAN,
    "crlf.CSV": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r").replace("café\r", "café\n"),
    "doubled-cr.csv": delimited(lineterminator="\r\r\n"),
    "no-last-newline.csv": CLEAN.rstrip(),
    "end-of-file-mark.csv": CLEAN + "\x1a",
    "mark.csv": CLEAN.encode("utf-8-sig"),
    "utf16.tsv": delimited("\t").encode("utf-16"),
    "excel-unicode.txt": delimited("\t").encode("utf-16"),
    "utf32.csv": CLEAN.encode("utf-32"),
    "unmarked-utf16.csv": CLEAN.encode("utf-16-be"),
    "windows.csv": CLEAN.encode("cp1252"),
    "semicolons.csv": delimited(";"),
    "tabs.csv": delimited("\t"),
    "commas.tsv": CLEAN,
    "hint.csv": "sep=|\r\n" + delimited("|"),
    "all-quoted.tsv": delimited("\t", quoting=csv.QUOTE_ALL),
    "title.csv": "Reviews\r\nExported today,\r\n\r\n" + CLEAN,
    "title-with-a-comma.csv": "Reviews, May 2024\n" + CLEAN,
    "title-in-semicolons.csv": "Reviews, May 2024;\n;\n" + delimited(";"),
    "notes-above.csv": "Exported by,Ana\nRows,6\n\n" + CLEAN,
    "comment.tsv": "# from the survey\n" + delimited("\t"),
    "blank-rows.csv": CLEAN.replace("007", "\n,\n  \n007") + ",\n",
    "ruled.csv": CLEAN.replace("NA", "----,-\nNA"),
    "spaces.csv": CLEAN.replace("text,label", " text , label "),
    "typed-spaces.csv": CLEAN.replace(",l", ", l").replace(",0", ", 0").replace(",1", ", 1"),
    "trailing-commas.csv": delimited().replace("\r\n", ",\r\n"),
    "joined.csv": "\ufeff" + CLEAN.replace("a;b", "\ufefftext,label\na;b"),
    "packed.csv.gz": gzip.compress(delimited(";").encode("utf-16")),
    "no-ending": CLEAN,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_table(read, name):
    assert read(name, FORMS[name]) == COLUMNS


def test_headers_match_apart_from_capitals_and_spacing(table):
    found = table("a.csv", "Review Text , LABEL\u200b\nfine,1\n")
    assert found.named("review_text", "--text") == "Review Text"
    assert found.usual(["label"], "label", "--label") == found.columns[1]
    with pytest.raises(BatchError, match=r"no column 'stars'.*--label"):
        found.named("stars", "--label")


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("id,text\n1, = Lobster = \n2, It lives \n", {"id": ["1", "2"], "text": [" = Lobster = ", " It lives "]}),
        ('id,text\n1, "a, b"\n2, "c, d"\n', {"id": ["1", "2"], "text": ["a, b", "c, d"]}),
        (",text\n0,a\n1,b\n", {"column 1": ["0", "1"], "text": ["a", "b"]}),
        ("0,1\na,3\nb,4\n", {"0": ["a", "b"], "1": ["3", "4"]}),
        ("text\nyes; no\ntext\nup; down\n", {"text": ["yes; no", "text", "up; down"]}),
        ("Utterance\nyes; no\nwell\nthen\n", {"Utterance": ["yes; no", "well", "then"]}),
        ("Satz;Wert\nja, gut;0,5\nso, so;1,5\n", {"Satz": ["ja, gut", "so, so"], "Wert": ["0,5", "1,5"]}),
        ("a,b\nx,\ny,\nz,w\n", {"a": ["x", "y", "z"], "b": ["", "", "w"]}),
        ("text,label\na\u2028b\x85c\x0c,1\n", {"text": ["a\u2028b\x85c\x0c"], "label": ["1"]}),
    ],
    ids=short,
)
def test_text_is_not_mistaken_for_layout(read, content, columns):
    assert read("a.csv", content) == columns


def test_quotes_in_a_plain_tsv_are_text_and_swallow_no_rows(read):
    texts = ['" the start', "middle", 'the end "', '"yes" she said', '"whole"']
    assert read("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))["text"] == texts


def test_one_late_line_decides_for_the_whole_file(read):
    assert read("a.tsv", "text\tlabel\n" + "a\t1\n" * 90000 + '"b ""c"""\t0\n')["text"][-1] == 'b "c"'
    assert read("a.csv", b"text,label\n" + b"a,1\n" * 90000 + b"caf\xe9,0\n")["text"][-1] == "café"


@pytest.mark.parametrize(
    ("content", "message", "flags", "texts"),
    [
        ('text\tlabel\n"one\t1\ntwo"\t0\n', r"line 2.*--quotes", {"quotes": True}, ["one\t1\ntwo"]),
        ('text\tlabel\n"one\t1\ntwo"\t0\n', r"line 2.*--no-quotes", {"quotes": False}, ['"one', 'two"']),
        ('text,label\n"yes" she said,1\n', r"line 2.*--no-quotes", {"quotes": False}, ['"yes" she said']),
        (
            "good film,1\nbad film,0\n",
            r"line 1: .*--column-names",
            {"column_names": "text, n"},
            ["good film", "bad film"],
        ),
        ("good,pos\nfine,pos\n", r"line 1: .*--column-names", {"column_names": "text,n"}, ["good", "fine"]),
        (
            "It was a good film.\nNo.\n",
            r"line 1: .*--column-names",
            {"column_names": "text"},
            ["It was a good film.", "No."],
        ),
        (
            "a,b;c\nd,e;f\n",
            r"line 1: .*--delimiter",
            {"delimiter": ";", "header_line": 1, "column_names": "text,n"},
            ["d,e"],
        ),
    ],
    ids=short,
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(read, content, message, flags, texts):
    with pytest.raises(BatchError, match=message):
        read("a.csv", content)
    assert read("a.csv", content, **flags)["text"] == texts


def test_the_header_line_can_be_named(read):
    assert read("a.csv", 'text,"open\nx,y\n2023,2024\n1,2\n', header_line=3) == {"2023": ["1"], "2024": ["2"]}
    with pytest.raises(BatchError, match="line 9: there is no header"):
        read("a.csv", CLEAN[:20], header_line=9)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('text,label\n"a\nb",1\nc,d,1\ne,1\n', "line 4: 3 cells"),
        ("text,label\na,b,1\nc,d,1\ne,f,1\n", "line 2: 3 cells"),
        ("words,kind\na,b,c\nd,e,f\ng,h,i\n", "line 2: 3 cells"),
        ("text\nhello, world\nwell, then\n", "line 2: 2 cells"),
        ("text,label\na,1\nb\n", "line 3: 1 cell"),
        ('text,label\na,1\n"b,1\nc,0\n', "line 3: a quoted cell"),
        ("text,text\na,1\n", "line 1: two columns"),
        ("text,label\n", "no rows"),
        ("", "no rows"),
        ("\n\n", "is empty"),
        ("text,label\r\né,1\r\n".encode() + b"\xc3", "not UTF-8.*--encoding"),
        ("text,label\na,1\nb\0,1\n", "line 3: a NUL"),
        (CLEAN.encode("utf-16")[:-1], "--encoding"),
    ],
    ids=short,
)
def test_a_broken_file_is_refused_with_its_line(table, content, message):
    with pytest.raises(BatchError, match=rf"a\.csv.*{message}"):
        table("a.csv", content)


def test_skipped_lines_are_told_once_however_often_the_rows_are_read(table, capsys):
    found = table("a.csv", "Reviews\ntext,label\ncafé,1\n\n,\nb,0\nTotal,1\n\n".encode("cp1252"))
    assert columns_of(found) == columns_of(found)
    assert found.where(1).endswith("a.csv, line 6")
    told = capsys.readouterr().err
    for notice in (
        "Windows-1252",
        "1 line above",
        "2 empty rows; the first is line 4",
        "line 7: the last row looks like",
    ):
        assert told.count(notice) == 1


@pytest.mark.parametrize(
    ("cell", "number"),
    [
        *[("0,5", 0.5), ("1.5", 1.5), (" -2 ", -2), ("\u22121,5e2", -150), ("007", 7), ("0,125", 0.125), (".5", 0.5)],
        *[("1.234,5", 1234.5), ("1,234.5", 1234.5), ("1 234,5", 1234.5), ("1.234.567", 1234567), ("\uff14", 4)],
        *[(other, None) for other in ("", "NA", "nan", "inf", "1e999", "1_0", "1,2,3", "10²", None, [1], 10**400)],
        *[(3, 3), (0.25, 0.25), (float("nan"), None)],
    ],
    ids=short,
)
def test_numbers_that_read_only_one_way(table, cell, number):
    assert table("a.csv", CLEAN).number(cell) == number


@pytest.mark.parametrize(
    ("content", "flags", "number"),
    [
        ("score;text\n1,234;a\n0,5;b\n", {}, 1.234),
        ("score;text\n1.234;a\n0,5;b\n", {}, 1234),
        ("score;text\n1,234;a\n0.5;b\n", {}, 1234),
        ("score,text\n1.234,a\n", {}, 1.234),
        ("score;text\n1,234;a\n", {"decimal": "comma"}, 1.234),
        ("score;text\n1,234;a\n0,5;b\n", {"decimal": "point"}, 1234),
        ("score;text\n1,234;a\n", {}, None),
        ("score;text\n1.234;a\n", {}, None),
        ("score;text\n1,234;a\n0,5;b\n0.5;c\n", {}, None),
    ],
)
def test_a_number_that_reads_both_ways_goes_by_the_others_or_the_flag(table, content, flags, number):
    found = table("a.csv", content, **flags)
    cell = columns_of(found)["score"][0]
    if number is None:
        with pytest.raises(BatchError, match=r"a\.csv, line 2: .*--decimal"):
            found.number(cell)
    else:
        assert found.number(cell) == number


def test_one_files_decimal_mark_is_not_lent_to_another(save):
    files = [save("a.csv", "score;text\n1,234;a\n0,5;b\n"), save("b.csv", "score,text\n1.234,a\n0.5,b\n")]
    with pytest.raises(BatchError, match="--decimal"):
        open_table(files, Dialect()).number("1.234")
