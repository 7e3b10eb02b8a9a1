import re
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import batchloom as bl
from tests.support import random_nested_rows, token_rows

ROWS = [{"input_ids": [5, 6, 7], "label": 1, "id": "a"}, {"input_ids": [8], "label": 0, "id": "b"}]
MARKS = {"padding": ".", "real": "#", "the next row of a pack": "+", "ignored (mask 0, label -100)": "-", "scored": "s"}


def pictures(batch):
    """Each drawing as lines of text, read as a person would: by the legend's colours."""
    page = ElementTree.fromstring(batch._repr_html_())
    marks = {key[0].get("style").removeprefix("color:"): MARKS[key[0].tail.strip()] for key in page.findall("div/span")}
    drawn = {}
    for line in page.iterfind("table/tr"):
        if (svg := line.find("td/svg")) is not None:
            width, height = map(int, svg.get("viewBox").split()[2:])
            cells = np.full((height, width), "?")
            for path in svg:
                for start, row, length in np.array(re.findall(r"M(\d+) (\d+)h(\d+)", path.get("d")), int):
                    cells[row, start : start + length] = marks[path.get("stroke")]
            drawn[line[0].text] = list(map("".join, cells))
    return drawn


def test_a_batch_prints_as_a_table():
    assert repr(bl.collate(ROWS, padding_side="left")).splitlines() == [
        "Batch of 2 rows",
        "field           shape   dtype  padding",
        "input_ids       (2, 3)  int64  33.3% on the left",
        "attention_mask  (2, 3)  int64  33.3% on the left",
        "labels          (2,)    int64",
        "meta['id']      (2,)    str",
    ]


def test_padding_masks_and_ignored_labels_are_drawn_where_they_are():
    rows = [{"input_ids": [5, 0, 7], "attention_mask": [1, 1, 0]}, {"input_ids": [8, 9], "attention_mask": [1, 1]}]
    drawn = pictures(bl.collate(rows, padding_side="left", objective=bl.CausalLM()))
    assert drawn["input_ids"] == ["###", ".##"]
    assert drawn["attention_mask"] == ["##-", ".##"]
    assert drawn["labels"] == ["ss-", ".-s"]


def test_a_pack_shows_where_its_rows_meet():
    batch = bl.collate(token_rows([3, 2, 1]), pack=True, multiple_of=8)
    assert pictures(batch)["input_ids"] == ["###++#.."]
    assert pictures(batch)["labels"] == ["-ss-s-.."]
    assert repr(batch).startswith("Batch of 3 rows, packed") and "25.0%" in repr(batch)


def test_each_choice_has_a_line():
    batch = bl.collate([{"input_ids": [[5, 6], [7]]}, {"input_ids": [[8]]}])
    assert pictures(batch)["input_ids"] == ["##", "#.", "#.", ".."]


def test_a_rebuilt_batch_finds_its_padding_from_its_mask():
    batch = bl.Batch(dict(bl.collate(ROWS)))
    assert pictures(batch)["input_ids"] == ["###", "#.."]
    assert "33.3%" in repr(batch)
    pack = bl.Batch(dict(bl.collate(token_rows([3, 2, 1]), pack=True)))
    assert pictures(pack)["input_ids"] == ["###++#"]
    assert "a pack of 3" in repr(pack)


def test_a_large_batch_has_a_small_picture():
    rows = token_rows([900 + row for row in range(100)], **{f"f{n}_mask": lambda _, n: [0, 1] * n for n in range(60)})
    batch = bl.collate(rows)
    page = batch._repr_html_()
    assert len(page) < 300_000 and "at most 32 rows" in page
    assert len(repr(batch).splitlines()) < 50 and repr(batch).endswith("and 22 more")


def test_names_stay_text():
    batch = bl.collate([{"<img src=x>\x1b[2J": [1], "<b>": "<script>"}])
    page = ElementTree.fromstring(batch._repr_html_())
    assert page.find("table/tr[2]/td").text == "<img src=x>\\x1b[2J"
    assert {element.tag for element in page.iter()} == {"div", "b", "table", "tr", "th", "td"}
    assert "\x1b" not in repr(batch)


@pytest.mark.parametrize(
    "batch",
    [
        bl.Batch(),
        bl.Batch(a=torch.tensor(1), b=[torch.zeros(2, 3)], c=None, d={}, e=["x"], attention_mask=torch.ones(2, 3, 3)),
        bl.Batch(input_ids=torch.zeros(0, 3), labels=torch.zeros(2, 0), f=torch.eye(2).to_sparse()),
        bl.collate([{"input_ids": []}]),
        bl.collate(ROWS).to("meta"),
        bl.collate(token_rows([3, 2]), objective=bl.PermutationLM(mask_id=3)),
        bl.collate(
            [{"x": torch.zeros(3, 2, 4)}, {"x": torch.zeros(3, 5, 1)}, {}],
            fields={"x": bl.Field(vary=(1, 2), mask="pixel_mask", optional=True)},
        ),
    ],
)
def test_any_batch_can_be_shown(batch):
    assert all(name in repr(batch) for name in batch)
    assert all("?" not in line for lines in pictures(batch).values() for line in lines)


def test_nested_batches_can_be_shown():
    for seed in range(60):
        rows, optional = random_nested_rows(seed)
        batch = bl.collate(rows, fields=dict.fromkeys(optional, bl.Field(optional=True)))
        assert all("?" not in line for lines in pictures(batch).values() for line in lines)
