"""Any bytes in a results folder give results or a `BatchError`.

Accidents never pass the checksums, so they give the right values or none. A forger can mend the checksums, and so can
write any values; those must be read as the format says, or be refused.
"""

import json
import os
import pickle
import random
import shutil
import zlib
from pathlib import Path

import pyarrow as pa
import pytest
import torch

import batchloom as bl
from batchloom.results import opening, writer
from tests.fuzzing import ODD_VALUES, bounded, damage, damage_json
from tests.results.job import ROWS, evaluate, outcome
from tests.support import plain

pytestmark = pytest.mark.filterwarnings("ignore::batchloom.BatchWarning")
DRAWS = [80, pytest.param(4000, marks=[pytest.mark.fuzz, pytest.mark.timeout(3600)])]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "SHARD_BYTES", 4000)
        evaluate(folder, data=ROWS[:14])
    assert len(list(folder.glob("shard-*"))) > 1
    return [folder, Path(__file__).parents[1] / "stored/version-1/every-kind"]


class Copy:
    """A copy of a results folder, whose files can be replaced with their checksums mended."""

    def __init__(self, original, folder):
        shutil.rmtree(folder, ignore_errors=True)
        self.folder = shutil.copytree(original, folder)
        self.manifest = json.loads((folder / "manifest.json").read_text())
        self.shards, self.index = list(self.manifest["shards"]), self.manifest["index"]

    def table(self, name):
        return pa.ipc.open_file((self.folder / name).read_bytes()).get_batch(0)

    def seal(self, manifest):
        if isinstance(manifest, dict):
            manifest.pop("checksum", None)
            text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
            manifest["checksum"] = f"{zlib.crc32(text.encode()):08x}"
        (self.folder / "manifest.json").write_text(json.dumps(manifest))

    def forge(self, name, content, **options):
        if not isinstance(content, bytes):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_file(sink, content.schema, options=pa.ipc.IpcWriteOptions(**options)) as file:
                file.write(content)
            content = sink.getvalue().to_pybytes()
        forged = f"{name[:-14]}{zlib.crc32(content):08x}.arrow"
        (self.folder / name).unlink()
        (self.folder / forged).write_bytes(content)
        if name == self.index:
            self.manifest["index"] = forged
        sizes = self.manifest["shards"].items()
        self.manifest["shards"] = dict((forged, len(content)) if old == name else (old, size) for old, size in sizes)
        self.seal(self.manifest)


def read(folder, rng, monkeypatch):
    """The results and each row by its id, or `None` for both if they are refused."""
    monkeypatch.setattr(opening, "_VERIFY_AT_OPEN_BYTES", rng.choice([0, 2**26]))
    try:
        results = bl.Results.open(folder, partial=rng.random() < 0.3)
        rows = dict(zip(results.row_ids, results, strict=True))
        for name in results.names:
            repr(plain(list(results.column(name))))
        repr((results, rows))
    except bl.BatchError:
        return None, None
    return results, {id_: {key: value for key, value in row.items() if key != "row_id"} for id_, row in rows.items()}


@pytest.mark.parametrize("draws", DRAWS)
def test_accidents_give_the_right_values_or_an_error(originals, tmp_path, monkeypatch, draws):
    truths, refused = [bl.Results.open(folder) for folder in originals], 0
    for seed in range(draws):
        rng, truth = random.Random(seed), truths[seed % 2]
        folder = Copy(originals[seed % 2], tmp_path / "copy").folder
        file, other = rng.sample(sorted([*folder.glob("*.arrow"), folder / "manifest.json"]), 2)
        content = other.read_bytes() if rng.random() < 0.1 else damage(file.read_bytes(), rng)
        file.unlink()
        rng.choice([lambda *_: None, lambda path, _: path.mkdir(), *[Path.write_bytes] * 10])(file, content)
        with bounded(f"seed {seed}"):
            results, rows = read(folder, rng, monkeypatch)
            refused += results is None
            if results is not None:
                assert repr(plain(rows)) == repr(plain({id_: truth[id_] for id_ in rows}))
                assert not results.metrics or outcome(results) == outcome(truth)
    assert 0.3 * draws < refused < draws


def forged_table(table, rng):
    """The table with one column, or one piece of metadata, changed."""
    fields, columns, metadata = list(table.schema), table.columns, dict(table.schema.metadata or {})
    place, way = rng.randrange(len(fields)), rng.randrange(6)
    field, values = fields[place], columns[place].to_pylist()
    if way == 0:
        del fields[place], columns[place]
    elif way == 1 and metadata:
        metadata[b"batches"] = json.dumps(damage_json(json.loads(metadata[b"batches"]), rng))
    elif way == 2 and field.metadata:
        texts = ["tensor", "json", "text", "bool", "int64", "float16", "qint8", json.dumps(rng.choice(ODD_VALUES))]
        fields[place] = field.with_metadata({**field.metadata, rng.choice(list(field.metadata)): rng.choice(texts)})
    else:
        if way == 3:
            rng.shuffle(values)
        elif field.type == pa.large_string():
            values[rng.randrange(len(values))] = rng.choice([None, "[" * 5000, json.dumps(rng.choice(ODD_VALUES))])
        else:
            values = damage_json(values, rng)
        try:
            columns[place] = pa.array(values, field.type if way < 5 else None)
            return pa.record_batch(
                columns,
                pa.schema([*fields[:place], field.with_type(columns[place].type), *fields[place + 1 :]], metadata),
            )
        except (pa.ArrowException, TypeError, ValueError, OverflowError):
            return table.slice(0, rng.randrange(len(table)))
    return pa.record_batch(columns, pa.schema(fields, metadata))


def assert_as_documented(copy, rows):
    """Each row's logits are those that its shard has under its row id."""
    for name in copy.manifest["shards"]:
        stored = {row["row_id"]: row for row in copy.table(name).to_pylist()} if rows.keys() else {}
        for id_ in stored.keys() & rows.keys():
            logits = rows[id_].get("logits")
            if torch.is_tensor(logits):
                assert repr(logits.reshape(-1).tolist()) == repr(stored[id_]["logits"])
                assert list(logits.shape) == stored[id_]["logits:shape"]


@pytest.mark.parametrize("draws", DRAWS)
@pytest.mark.parametrize("forgery", ["manifest", "bytes", "table"])
def test_forgeries_give_results_or_an_error(originals, tmp_path, monkeypatch, forgery, draws):
    refused = 0
    for seed in range(draws):
        rng, copy = random.Random(seed), Copy(originals[seed % 2], tmp_path / "copy")
        name = rng.choice([*copy.shards, *copy.shards, copy.index])
        if forgery == "manifest":
            copy.seal(damage_json(copy.manifest, rng))
        elif forgery == "bytes":
            copy.forge(name, damage((copy.folder / name).read_bytes(), rng))
        else:
            copy.forge(name, forged_table(copy.table(name), rng))
        with bounded(f"seed {seed}"):
            results, rows = read(copy.folder, rng, monkeypatch)
            refused += results is None
            if forgery == "table" and results is not None and results.metrics:
                assert_as_documented(copy, rows)
    assert 0.1 * draws < refused < draws


def with_column(table, name, values):
    columns = [pa.array(values, field.type) if field.name == name else table[field.name] for field in table.schema]
    return pa.record_batch(columns, table.schema)


@pytest.fixture
def copy(originals, tmp_path):
    return Copy(originals[0], tmp_path / "copy")


def test_an_index_that_points_at_other_rows_is_refused_even_after_pickling(copy, monkeypatch):
    monkeypatch.setattr(opening, "_VERIFY_AT_OPEN_BYTES", 0)
    index = copy.table(copy.index)
    copy.forge(copy.index, index.take([1, 0, *range(2, len(index))]))
    for results in bl.Results.open(copy.folder), pickle.loads(pickle.dumps(bl.Results.open(copy.folder))):
        with pytest.raises(bl.BatchError, match="rows that the index lists"):
            results[0]


def test_a_huge_row_id_costs_no_memory(copy):
    table = copy.table(copy.shards[0])
    copy.manifest.update(finished=False, rows=None)
    copy.forge(copy.shards[0], with_column(table, "row_id", [2**62, *table["row_id"].to_pylist()[1:]]))
    assert bl.Results.open(copy.folder, partial=True).row_ids[-1] == 2**62


@pytest.mark.parametrize("compression", ["zstd", "lz4"])
def test_a_compressed_shard_is_not_unpacked(copy, compression):
    copy.forge(copy.shards[0], copy.table(copy.shards[0]), compression=compression)
    with pytest.raises(bl.BatchError, match="not stored plainly"):
        bl.Results.open(copy.folder)


@pytest.mark.parametrize("changes", [{"rows": 2**62}, {"rows": 2**62, "shards": {}}, {"run": "another"}])
def test_a_manifest_that_is_not_that_of_the_shards_is_refused(copy, changes):
    copy.seal({**copy.manifest, **changes})
    with pytest.raises(bl.BatchError):
        bl.Results.open(copy.folder)


@pytest.mark.parametrize("pattern", ["manifest.json", "shard-*"])
def test_a_pipe_in_place_of_a_file_is_not_waited_for(copy, pattern):
    file = next(copy.folder.glob(pattern))
    file.unlink()
    os.mkfifo(file)
    with pytest.raises(bl.BatchError, match=file.name):
        bl.Results.open(copy.folder)
    if pattern != "manifest.json":
        assert 0 < len(bl.Results.open(copy.folder, partial=True)) < 14
