"""Saved data sets are written by `datasets` itself. A local folder stands in for the hub."""

import json
import sys

import pytest

from batchloom import BatchError
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.sources import open_table
from tests.cli.data.samples import columns_of

datasets = pytest.importorskip("datasets")
TAGS = ["O", "B-PER"]
COLUMNS = {"label": [1, 0, 1], "tags": [[0, 1], [], [1]], "grid": [[[1, 2]], [[3, 4]], [[5, 6]]]}


def data_set(classes=("neg", "pos")):
    features = {
        "label": datasets.ClassLabel(names=list(classes)),
        "tags": datasets.Sequence(datasets.ClassLabel(names=TAGS)),
        "grid": datasets.Array2D((1, 2), "int32"),
    }
    return datasets.Dataset.from_dict(COLUMNS, datasets.Features(features))


def opened(*names, **dialect):
    return open_table(list(map(str, names)), Dialect(**dialect))


def assert_whole(table):
    assert columns_of(table) == COLUMNS
    assert list(map(table.class_names, COLUMNS)) == [["neg", "pos"], TAGS, None]


def test_a_saved_data_set_needs_no_extra(tmp_path, monkeypatch):
    data_set().select([2, 0, 1]).select([1, 2, 0]).save_to_disk(tmp_path, num_shards=2)
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert_whole(opened(tmp_path))
    with pytest.raises(BatchError, match="no splits"):
        opened(tmp_path, split="test")
    next(tmp_path.glob("*.arrow")).unlink()
    with pytest.raises(BatchError, match=r"\.arrow is missing"):
        opened(tmp_path)


def test_one_of_several_splits_must_be_chosen(tmp_path):
    datasets.DatasetDict(train=data_set().select([0]), test=data_set()).save_to_disk(tmp_path)
    for split in None, "dev":
        with pytest.raises(BatchError, match=r"\['train', 'test'\] with --split"):
            opened(tmp_path, split=split)
    assert_whole(opened(tmp_path, split="test"))


@pytest.mark.parametrize("state", ["{", "[]", json.dumps({"_data_files": [{"filename": "../outside.arrow"}]})])
def test_a_damaged_list_of_files_is_refused(tmp_path, state):
    (tmp_path / "state.json").write_text(state)
    with pytest.raises(BatchError, match=r"state\.json is missing or damaged"):
        opened(tmp_path)


def test_files_that_number_their_classes_differently_are_not_mixed(tmp_path):
    data_set().to_parquet(tmp_path / "a.parquet")
    data_set(["pos", "neg"]).to_parquet(tmp_path / "b.parquet")
    assert_whole(opened(tmp_path / "a.parquet"))
    with pytest.raises(BatchError, match="name the ids in 'label' differently"):
        opened(tmp_path / "a.parquet", tmp_path / "b.parquet").class_names("label")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder, load = tmp_path / "hub" / "owner" / "reviews", datasets.load_dataset
    folder.mkdir(parents=True)
    data_set().to_parquet(folder / "test.parquet")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def load_from_folder(name, *args, **options):
        assert not options.get("trust_remote_code")
        if name != "owner/reviews":
            raise FileNotFoundError(f"no data set {name}.")
        return load(str(folder), *args, cache_dir=str(tmp_path / "cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", load_from_folder)
    return folder


def test_a_hub_data_set(hub):
    assert_whole(opened("owner/reviews"))
    part = opened("owner/reviews", split="test[1:]")
    assert (columns_of(part)["label"], part.where(1)) == ([0, 1], "owner/reviews, row 2")


def test_a_hub_data_set_that_does_not_load_says_why(hub, monkeypatch):
    data_set().to_parquet(hub / "train.parquet")
    with pytest.raises(BatchError, match="several splits"):
        opened("owner/reviews")
    with pytest.raises(BatchError, match=r"did not load from the hub: .*dev"):
        opened("owner/reviews", split="dev")
    with pytest.raises(BatchError, match="did not load from the hub: no data set owner/other"):
        opened("owner/other")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(BatchError, match="pip install datasets"):
        opened("owner/reviews")
