import datetime
import decimal
import gzip
import multiprocessing
import os
import signal

import pyarrow as pa
import pytest

from batchloom import BatchError
from batchloom.cli.data import columnar
from tests.cli.data.samples import COLUMNS, as_arrow, as_parquet, columns_of

FORMS = {
    "a.parquet": as_parquet(),
    "groups.pq": as_parquet(row_group_size=4, compression="zstd", write_page_checksum=True),
    "packed.parquet.gz": gzip.compress(as_parquet()),
    "misnamed.csv": as_parquet(),
    "file.arrow": as_arrow(rows=4),
    "stream.arrow": as_arrow(new=pa.ipc.new_stream, rows=4),
    "a.feather": as_arrow(compression="lz4"),
    "no-ending": as_arrow(new=pa.ipc.new_stream),
}
TYPED = {
    "ids": pa.array([[1, 2], None, []], pa.large_list(pa.int32())),
    "pairs": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
    "kinds": pa.array(["a", None, "a"]).dictionary_encode(),
    "tags": pa.ListArray.from_arrays([0, 1, 1, 2], pa.array(["O", "B"]).dictionary_encode()),
    "image": pa.array([{"bytes": b"\0", "path": None}] * 3),
    "notes": pa.array([[("a", 1)], [], None], pa.map_(pa.string(), pa.int8())),
    "day": pa.array([datetime.date(2024, 2, 1)] * 3),
    "price": pa.array([decimal.Decimal("1.50")] * 3),
    "nothing": pa.nulls(3),
    "nothings": pa.array([[None] * 4, [None], []]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_table(table, name):
    found = table(name, FORMS[name])
    assert columns_of(found) == COLUMNS
    assert all(isinstance(block.arrow, pa.Table) for block in found.blocks())
    assert found.where(5).endswith(f"{name}, row 6")


@pytest.mark.parametrize("write", [as_parquet, as_arrow])
def test_values_are_those_that_pyarrow_gives(table, write):
    (block,) = table("a", write(TYPED)).blocks()
    assert block.rows() == pa.table(TYPED).to_pylist()
    assert block.arrow["kinds"].type == pa.string()


def test_two_passes_can_go_on_at_once_and_one_can_be_dropped(table):
    found = table("a", as_parquet({"n": range(20000)}))
    next(found.blocks())
    pairs = list(zip(found.blocks(), found.blocks(), strict=True))
    assert [n for one, other in pairs if one.arrow == other.arrow for n in one.column("n")] == list(range(20000))
    assert pairs[-1][0].where(0).endswith(f"row {pairs[-1][0].start + 1}")


@pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="the patch reaches only a fork")
def test_a_crash_of_the_decoder_is_an_error_and_the_next_file_opens(table, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(columnar.parquet, "ParquetFile", lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(BatchError, match="decoding it crashed"):
            table("a", as_parquet())
    assert columns_of(table("b", as_parquet())) == COLUMNS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", "text,label\n", "not a whole Parquet file"),
        ("a.parquet", as_parquet()[:-9], "not a whole Parquet file"),
        ("a.parquet", as_parquet(compression="none", write_page_checksum=True).replace(b"twice", b"thric"), "CRC"),
        ("a.arrow", as_arrow()[:-9], "not a whole Arrow file"),
        ("a.arrow", FORMS["stream.arrow"] * 2, "more follows"),
        ("a.arrow", FORMS["stream.arrow"][:-8], "has no end"),
        ("a.arrow", as_arrow().replace("é".encode(), b"\xff\xff"), "not a whole Arrow file"),
        ("a.arrow", as_arrow(pa.table([[1], [2]], names=["a", "a"])), "two columns are named 'a'"),
        ("a.arrow", as_arrow({"day": pa.array([0, 2**30], pa.date32())}), "row 2: Python cannot hold"),
        ("a.parquet", as_parquet({"a": pa.array([], pa.int8())}), "no rows"),
    ],
    ids=range(10),
)
def test_a_broken_file_is_refused(read, name, content, message):
    with pytest.raises(BatchError, match=f"{name}.*{message}"):
        read(name, content)


def test_the_decoder_imports_nothing_from_the_current_folder(tmp_path, table, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    assert columns_of(table("a", as_parquet())) == COLUMNS
