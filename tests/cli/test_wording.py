"""The library's messages name flags and lines on the command line, and leave the user's own text as it is."""

import pytest

import batchloom as bl
from batchloom.cli.wording import in_command_terms
from batchloom.core.errors import dataset_row, option, phrase
from tests.cli.commands import run, save, write_rows


@pytest.mark.parametrize(
    ("given", "in_python", "as_flag"),
    [
        (("overwrite", True), "overwrite=True", "--overwrite"),
        (("batch_size", 1), "batch_size=1", "--batch-size 1"),
        (("max_tokens",), "max_tokens=", "--max-tokens"),
        (("max_length",), "max_length=", "--max-length"),
        (("stride",), "stride=", "--stride"),
        (("keep",), "keep=", "--keep"),
        (("out",), "out=", "--out"),
        (("check", False), "check=False", "check=False"),
    ],
)
def test_an_option_is_spelt_as_its_flag_if_it_has_one(given, in_python, as_flag):
    with in_command_terms():
        assert option(*given) == as_flag
    assert option(*given) == in_python


def test_a_phrase_is_looked_up_whole():
    with in_command_terms():
        assert phrase("the same call") == "the same command"
        assert phrase("Results.open(folder, partial=True)") == "export --partial"
        assert phrase("not the same call") == "not the same call"


def test_a_row_is_named_by_its_line_and_the_rest_of_the_message_stays():
    with pytest.raises(bl.BatchError) as caught, in_command_terms("a.csv, line {}".format):
        raise bl.BatchError(f"holds 'dataset row 9, keep=1', unlike {dataset_row(4)}.", "input_ids", row=3)
    assert str(caught.value) == "a.csv, line 3: holds 'dataset row 9, keep=1', unlike a.csv, line 4."
    assert dataset_row(4) == "dataset row 4"


def test_a_path_that_looks_like_an_option_is_shown_as_typed(tmp_path):
    folder = tmp_path / "runs" / "stride=128"
    result = run("export", folder, tmp_path / "rows.csv")
    assert result.exit_code and str(folder) in result.stderr


def test_check_quotes_a_cell_that_looks_like_an_option_as_it_is(tmp_path):
    rows = [{"input_ids": [1, 2], "Field(meta=True)": value} for value in (1, 2, 3, "text")]
    report = run("check", write_rows(tmp_path, rows)).stdout
    assert "field 'Field(meta=True)'" in report and "from the model with --meta FIELD" in report
    model = save(tmp_path / "model", "bert", "ForSequenceClassification")[0]
    data = write_rows(tmp_path, [{"text": "fine", "label": 0}, {"text": "bad", "label": "Field(optional=True)"}])
    assert "the label 'Field(optional=True)'" in run("check", data, "--model", model).stdout


def test_a_notice_names_a_column_as_it_is(tmp_path):
    data = write_rows(tmp_path, [{"ROWS": "fine"}, {"ROWS": " "}])
    assert "'ROWS' is empty in this row." in run("check", data, "--text", "ROWS").stdout
