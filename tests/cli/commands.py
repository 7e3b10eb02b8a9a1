"""Running the commands in this process, on tiny saved models."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import transformers as tf
from typer.testing import CliRunner

from batchloom.cli.app import app
from tests.support import tiny, word_tokenizer

TEXTS = ["a good film", "bad", "not so bad at all", "fine", "the worst of the year", "so so", "zzz", "quite"]


def run(*args, **options):
    runner = CliRunner()
    runner.mix_stderr = False  # Before click 8.2 the two streams were one by default.
    return runner.invoke(app, list(map(str, args)), catch_exceptions=False, **options)


def figures(*args):
    """What `--json` prints, with standard error under `said`."""
    result = run(*args, "--json")
    assert result.exit_code == 0, result.stderr
    return {**json.loads(result.stdout), "said": result.stderr}


def exported(folder):
    file = folder.with_suffix(".jsonl")
    assert run("export", folder, file, "--overwrite").exit_code == 0
    return [json.loads(line) for line in file.read_text().splitlines()]


def predicted(model, data, folder, *flags):
    said = figures("predict", model, data, "--out", folder, "--overwrite", *flags)["said"]
    assert "batching changes" not in said
    return exported(folder)


def save(folder, family, head, tokenizer=None, **options):
    """The folder, and the model and tokenizer as a user would load them from it."""
    model = tiny(family, head, **options)
    model.save_pretrained(folder)
    (tokenizer or word_tokenizer()).save_pretrained(folder)
    return folder, model, tf.AutoTokenizer.from_pretrained(folder)


def write_rows(folder, rows, name="data.jsonl"):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


def write_table(folder, rows, kind):
    names, file = list(dict.fromkeys(name for row in rows for name in row)), folder / f"data.{kind}"
    if kind == "jsonl":
        return write_rows(folder, rows)
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist([{name: row.get(name) for name in names} for row in rows]), file)
        return file
    with file.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, names)
        writer.writeheader()
        writer.writerows({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()} for row in rows)
    return file


def write_texts(folder, texts=TEXTS):
    return write_rows(folder, [{"text": text} for text in texts])
