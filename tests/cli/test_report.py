import re
from html.parser import HTMLParser

import numpy as np
import pytest

from batchloom import BatchError
from batchloom.cli.report import charts, tables
from batchloom.cli.report.page import require_writable, write_report
from batchloom.core.markup import as_html

HOSTILE = "</style></title><script>alert(1)</script><img src='http://localhost/x'>\"&amp;\x1b\u202e\ud800"


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def bars(section):
    return [bar.get("title") for bar in section.iterfind("div/div[2]/div")]


def test_text_stays_text_wherever_it_is_put(tmp_path):
    sections = [
        tables.verdict(HOSTILE, False),
        tables.metrics({HOSTILE: HOSTILE}),
        tables.notes([HOSTILE]),
        tables.findings(HOSTILE, True, [(HOSTILE, HOSTILE, [HOSTILE])], HOSTILE),
        tables.table(HOSTILE, [HOSTILE], [[HOSTILE]]),
        tables.worst_rows([tables.WorstRow(HOSTILE, [HOSTILE, HOSTILE], {HOSTILE: HOSTILE})]),
        charts.confusion([HOSTILE, "b"], [[1, 2], [3, 4]]),
        None,
    ]
    write_report(tmp_path / "a.html", HOSTILE, {HOSTILE: HOSTILE}, sections)
    source = (tmp_path / "a.html").read_text(encoding="utf-8")
    page = Parsed(source)
    assert not page.tags & {"script", "img", "link", "iframe", "a"}
    assert not page.attributes & {"src", "href"}
    assert page.text.count(HOSTILE[:-3] + r"\x1b\u202e\ud800") == 21
    assert "default-src 'none'" in source and not re.search(r"url\(|@import", source)


def test_the_matrix_has_true_classes_down_and_predicted_across():
    rows = charts.confusion(["a", "b"], [[5, 1], [0, 2000]]).iterfind("div/table/tr")
    assert [["".join(cell.itertext()) for cell in row] for row in rows] == [
        ["", "a", "b"],
        ["a", "5", "1"],
        ["b", "0", "2,000"],
    ]


def test_many_classes_give_the_commonest_mistakes():
    counts = np.eye(500, dtype=int) * 9
    counts[7, 3], counts[2, 400] = 2, 5
    rows = charts.confusion([f"c{n}" for n in range(500)], counts).iterfind("div/table/tbody/tr")
    assert [[cell.text for cell in row] for row in rows] == [["c2", "c400", "5", "14"], ["c7", "c3", "2", "11"]]


@pytest.mark.parametrize("seed", range(12))
def test_each_bar_counts_the_rows_in_its_range(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(rng.uniform(0, 6), rng.choice([0, 0.4, 2]), 300).astype(int)
    total = 0
    for title in bars(charts.length_histogram(lengths)):
        low, high, rows = re.fullmatch(r"(\d+)-?(\d*): (\d+) rows?", title.replace(",", "")).groups()
        assert int(rows) == ((lengths >= int(low)) & (lengths <= int(high or low))).sum()
        total += int(rows)
    assert total == 300


def test_rows_past_the_limit_are_counted():
    assert "4 rows past the limit of 8" in as_html(charts.length_histogram([3, 8, 9], [1, 2, 4], limit=8))


def test_the_loss_weighs_tokens_and_leaves_out_rows_without_one():
    section = charts.loss_by_length([2, 2, 4, 4], [4.0, 1.0, 3.0, np.nan], [1, 3, 2, 0])
    assert bars(section) == ["2: loss 1.7500 over 2 rows", "3: no rows", "4: loss 3.0000 over 1 row"]


def test_nothing_to_show_gives_no_section():
    empty = [charts.length_histogram([]), charts.loss_by_length([1], [np.nan]), charts.confusion(["a"], [[0]])]
    assert [*empty, tables.metrics({}), tables.notes([]), tables.worst_rows([])] == [None] * 6


def test_a_long_text_is_cut():
    assert len(as_html(tables.worst_rows([tables.WorstRow("here", "x" * 10**6)]))) < 1000


def test_a_path_that_cannot_be_a_report_is_refused(tmp_path):
    (tmp_path / "folder.html").mkdir()
    for name, cause in {
        "data.csv": "does not end in .html",
        "folder.html": "is a folder",
        "no/a.html": "not there",
    }.items():
        with pytest.raises(BatchError, match=cause):
            require_writable(tmp_path / name)
    with pytest.raises(BatchError):
        write_report(tmp_path / f"{'x' * 300}.html", "title", {}, [])
