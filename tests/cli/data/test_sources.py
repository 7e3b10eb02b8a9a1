import gc
import gzip
import io
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from batchloom import BatchError
from batchloom.cli.data.options import Dialect, with_dialect
from batchloom.cli.data.sources import open_table
from tests.cli.data.samples import COLUMNS, as_arrow, as_parquet, columns_of, delimited, json_lines, rows_of, short


def read_all(*names, **dialect):
    return columns_of(open_table(list(map(str, names)), Dialect(**dialect)))


@pytest.fixture
def pipe_in(monkeypatch):
    def pipe_in(content):
        raw = content.encode() if isinstance(content, str) else content
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(raw)))

    return pipe_in


def test_several_files_join_by_column_name(save, capsys):
    capitals = {"Label": COLUMNS["label"], "TEXT": COLUMNS["text"]}
    files = [save("a.csv", delimited()), save("b.parquet", as_parquet(capitals)), save("empty.csv", "")]
    files += [save("c.jsonl", json_lines(capitals)), save("d.txt", "\nlast\n")]
    table = open_table(files, Dialect())
    assert columns_of(table) == {"text": [*COLUMNS["text"] * 3, "last"], "label": [*COLUMNS["label"] * 3, None]}
    places = ["d.txt, line 2", "a.csv, line 7", "b.parquet, row 1", "c.jsonl, line 6"]
    assert [Path(table.where(row)).name for row in (18, 4, 6, 17)] == places
    assert [block.start for block in table.blocks()] == [0, 6, 12, 18]
    told = capsys.readouterr().err
    assert "d.txt lacks 1 column" in told
    assert "empty.csv has no rows" in told


def test_a_pattern_is_expanded_in_order(save, tmp_path):
    for name in "ba":
        save(f"{name}.txt", name)
    assert read_all(tmp_path / "*.txt") == {"text": ["a", "b"]}


@pytest.mark.parametrize(
    "content",
    [
        delimited(),
        delimited("\t"),
        json_lines(),
        json.dumps(rows_of()),
        as_parquet(),
        gzip.compress(as_arrow(), mtime=0),
    ],
    ids=range(6),
)
def test_standard_input_reads_again_and_leaves_no_file(pipe_in, tmp_path, monkeypatch, content):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pipe_in(content)
    table = open_table(["-"], Dialect())
    assert columns_of(table) == columns_of(table) == COLUMNS
    assert table.where(0).startswith("standard input, ")
    del table
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_standard_input_that_reads_two_ways_needs_the_flag(pipe_in):
    lines = ["It was good, I think.", "No, it was not."]
    pipe_in("\n".join(lines))
    with pytest.raises(BatchError, match="--format text"):
        read_all("-")
    pipe_in("\n".join(lines))
    assert read_all("-", format="txt") == {"text": lines}


def test_standard_input_is_not_shared_between_ranks(pipe_in, monkeypatch):
    pipe_in(delimited())
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(BatchError, match="only a piece"):
        read_all("-")


def test_a_real_pipe_into_a_process_that_never_imports_torch():
    script = (
        "import sys; from batchloom.cli.data.options import Dialect; assert 'pyarrow' not in sys.modules\n"
        "from batchloom.cli.data.sources import open_table\n"
        "print(next(open_table(['-'], Dialect()).blocks()).column('label'), 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], input=as_parquet(), capture_output=True, check=True)
    assert (done.stdout.decode().strip(), done.stderr) == (f"{COLUMNS['label']} False", b"")


def test_a_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[delimited().encode()], daemon=True).start()
    assert read_all(tmp_path / "pipe") == COLUMNS


@pytest.mark.parametrize("content", [delimited(), as_parquet()], ids=["csv", "parquet"])
def test_a_file_that_changes_between_passes_is_refused(table, save, content):
    found = table("a", content)
    save("a", content * 2)
    with pytest.raises(BatchError, match="changed while it was being read"):
        columns_of(found)


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.xlsx", b"PK\x03\x04", {}, "save the sheet as CSV"),
        ("a.csv.zst", b"\x28\xb5\x2f\xfd", {}, "Unpack it"),
        ("a.parquet", "version https://git-lfs", {}, "git lfs pull"),
        ("a.csv.gz", gzip.compress(delimited().encode(), mtime=0)[:-5], {}, "not a whole gzip file"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + b"a" * 99, {}, "--format"),
        ("a.csv", "a", {"format": "xml"}, "--format takes one of"),
        ("a.csv", "a", {"encoding": "hex"}, "no text encoding"),
        ("a.csv", "a", {"delimiter": "::"}, "--delimiter takes"),
        ("a.csv", "a", {"decimal": "x"}, "--decimal takes"),
        ("a.csv", "a", {"column_names": "a,a"}, "--column-names takes"),
        ("a.csv", "a", {"split": "test"}, "is one file"),
    ],
    ids=short,
)
def test_what_cannot_be_read_says_what_to_do(table, name, content, flags, message):
    with pytest.raises(BatchError, match=message):
        table(name, content, **flags)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *[(name, "is not there") for name in ("missing", "nowhere/a.csv", "here/typo", "./a/b", "*.csv")],
        ("here", "is a folder"),
        (os.devnull, "not a file"),
        ("a" * 5000, "cannot be read"),
    ],
    ids=short,
)
def test_a_wrong_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, name, message):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(BatchError, match=message) as caught:
        read_all(name)
    assert "pip install" not in str(caught.value)


def test_the_flags_reach_a_command_as_one_dialect():
    app, seen = typer.Typer(), []

    @app.command()
    @with_dialect
    def command(data: Annotated[list[str], typer.Argument()], dialect: Dialect, size: int = 1):
        seen.append((data, dialect, size))

    CliRunner().invoke(app, ["a", "-", "--no-quotes", "--header-line", "3", "--size", "2"], catch_exceptions=False)
    assert seen == [(["a", "-"], Dialect(quotes=False, header_line=3), 2)]
    assert "Reading the data" in CliRunner().invoke(app, ["--help"]).output
