import datasets
import pandas as pd
import pyarrow as pa
import pytest

import batchloom as bl
from tests.support import choice_alone, choice_rows, tiny

ROWS, COLLATOR = choice_rows(5), bl.Collator(objective=bl.Choices())
KINDS = {
    "list": (list, list),
    "table": (pa.Table.from_pylist, pa.Table.to_pylist),
    "frame": (pd.DataFrame, lambda frame: frame.to_dict("records")),
    "dataset": (datasets.Dataset.from_list, list),
    "selected": (lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(4, -1, -1)), list),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("joining") / "reference"
    bl.evaluate(tiny("llama", "ForCausalLM"), ROWS, COLLATOR, keep=["log_prob"], out=folder)
    return bl.Results.open(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_stored_scores_join_their_rows_and_reach_the_batch(stored, kind):
    model, data = tiny("llama", "ForCausalLM"), KINDS[kind][0](ROWS)
    joined = stored.join(data, prefix="ref_")
    assert type(joined) is type(data)
    assert KINDS[kind][1](data) == ROWS
    for row, original in zip(KINDS[kind][1](joined), ROWS, strict=True):
        pairs = zip(row["input_ids"], row["completion_mask"], strict=True)
        expected = [float(choice_alone(model, *pair)[0].sum()) for pair in pairs]
        assert row == {**original, "ref_log_prob": pytest.approx(expected, abs=1e-4)}
    (batch,) = bl.loader(joined, bl.Collator(objective=bl.Choices(), pack=True, share=True), max_tokens=512)
    scores = bl.log_probs(model, batch)
    assert (scores - batch["ref_log_prob"])[scores.isfinite()].abs().max() < 1e-4


def test_a_datasets_format_stays(stored):
    joined = stored.join(datasets.Dataset.from_list(ROWS).with_format("torch", ["label"]))
    assert list(joined[0]) == ["label", "log_prob"]
    assert joined[2]["log_prob"].tolist() == pytest.approx(stored[2]["log_prob"].tolist())


def test_what_cannot_be_joined_is_refused(stored):
    for data, message in [
        (ROWS[:4], "the results have 5 rows and the data 4"),
        (iter(ROWS), "with a length"),
        (stored.join(ROWS), "log_prob.*prefix="),
        ([(1, 2)] * 5, "row 0.*is a tuple"),
    ]:
        with pytest.raises(bl.BatchError, match=message):
            stored.join(data)
