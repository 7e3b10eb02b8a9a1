"""From clips to transcripts and losses, against each clip through the stock processor and model."""

import io
import json
import pickle
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch
import transformers as tf
from torch.utils.data import Subset
from torchmetrics.functional.text import word_error_rate
from torchmetrics.text import WordErrorRate

import batchloom as bl
from tests.support import assert_close

RATE, LETTERS = 16000, "abcdefgh"
TEXTS = ["a b", "cab", "d ef g", "h", "bad egg", "fed"]


def clips(seconds, **columns):
    rng = np.random.default_rng(0)
    rows = [{"audio": rng.normal(0, 0.2, int(RATE * own)).astype(np.float32)} for own in seconds]
    return [row | {"text": TEXTS[n]} | {name: own[n] for name, own in columns.items()} for n, row in enumerate(rows)]


def as_file(samples, rate, kind="WAV"):
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind)
    return file.getvalue()


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    vocabulary = tmp_path_factory.mktemp("ctc") / "vocab.json"
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *LETTERS]
    vocabulary.write_text(json.dumps({token: id_ for id_, token in enumerate(tokens)}))
    sizes = {"conv_dim": (8, 8), "conv_kernel": (40, 9), "conv_stride": (20, 8), "num_conv_pos_embedding_groups": 2}
    sizes |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    torch.manual_seed(0)
    model = tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config(vocab_size=len(tokens), feat_extract_norm="layer", **sizes))
    processor = tf.Wav2Vec2Processor(tf.Wav2Vec2FeatureExtractor(), tf.Wav2Vec2CTCTokenizer(str(vocabulary)))
    return model.eval().requires_grad_(False), processor


@pytest.fixture(scope="module")
def whisper():
    """Its window is one second."""
    names = [
        "endoftext",
        "startoftranscript",
        "en",
        "zh",
        "de",
        "translate",
        "transcribe",
        "startofprev",
        "notimestamps",
    ]
    specials = [f"<|{name}|>" for name in names]
    ids = {token: id_ for id_, token in enumerate([*LETTERS, "Ġ", *specials])}
    tokenizer = tf.WhisperTokenizer(ids, [], pad_token=specials[0], additional_special_tokens=specials)
    end, start = ids[specials[0]], ids[specials[1]]
    marks = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": start}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    sizes |= {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 50, "begin_suppress_tokens": None}
    torch.manual_seed(0)
    model = tf.WhisperForConditionalGeneration(
        tf.WhisperConfig(vocab_size=len(ids) + 51, init_std=0.5, **sizes, **marks)
    )
    model.generation_config = tf.GenerationConfig(
        lang_to_id={token: ids[token] for token in specials[2:5]},
        task_to_id={task: ids[f"<|{task}|>"] for task in ("translate", "transcribe")},
        no_timestamps_token_id=ids[specials[-1]],
        prev_sot_token_id=ids[specials[-2]],
        is_multilingual=True,
        alignment_heads=[[0, 0], [0, 1]],
        suppress_tokens=[*range(start, len(ids))],
        **marks,
    )
    processor = tf.WhisperProcessor(tf.WhisperFeatureExtractor(feature_size=8, chunk_length=1), tokenizer)
    return model.eval().requires_grad_(False), processor


def generated_alone(model, processor, audio, **options):
    whole = {"truncation": False, "padding": "longest"} if len(audio) > RATE else {}
    inputs = processor(audio, sampling_rate=RATE, return_attention_mask=True, return_tensors="pt", **whole)
    return model.generate(**inputs, max_new_tokens=6, **options)


def without_end(ids, model):
    return [id_ for id_ in ids.tolist() if id_ != model.config.eos_token_id]


@pytest.mark.parametrize("options", [{}, {"lengths": "seconds", "max_tokens": 1, "num_workers": 1}], ids=str)
def test_ctc_from_clips_to_wer_and_loss(ctc, options):
    (model, processor), rows = ctc, clips([0.3, 0.21, 0.5, 0.11, 0.43, 0.25])
    scoring = {"metrics": {"wer": WordErrorRate()}, "predictions": "text", "targets": "text"}
    collator = bl.Collator(processor)
    results = bl.evaluate(model, bl.encode(rows, processor), collator, keep=["text", "loss"], **scoring, **options)
    alone = [
        model(**processor(row["audio"], text=row["text"], sampling_rate=RATE, return_tensors="pt")) for row in rows
    ]
    texts = [processor.decode(own.logits[0].argmax(-1)) for own in alone]
    assert (results.column("text"), results.stats["batching"]) == (texts, "padded")
    assert_close([float(loss) for loss in results.column("loss")], [float(own.loss) for own in alone], 1e-4)
    assert results.metrics["wer"] == pytest.approx(word_error_rate(texts, TEXTS).item())


def test_a_budget_in_seconds_is_planned_without_decoding(ctc, monkeypatch):
    rows = [{"audio": as_file(row["audio"][::2], RATE // 2)} for row in clips([0.3, 0.2, 0.5, 0.1, 0.4, 0.25])]
    rows = Subset(bl.encode(rows, ctc[1]), range(6))
    with monkeypatch.context() as patch:
        patch.delattr(soundfile, "read")
        loader = bl.loader(rows, bl.Collator(ctc[1]), lengths="seconds", max_tokens=1)
        assert len(loader) < 4
    batches = list(loader)
    assert max(batch["input_values"].numel() for batch in batches) <= RATE
    assert sorted(own for batch in batches for own in batch.meta["seconds"]) == [0.1, 0.2, 0.25, 0.3, 0.4, 0.5]


def test_every_form_of_a_clip_gives_the_same_inputs(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 220 * np.arange(rate // 4) / rate) / 2

    stereo, path = np.stack([tone(RATE) + 0.1, tone(RATE) - 0.1]), tmp_path / "é a.flac"
    path.write_bytes(as_file(tone(44100), 44100, "FLAC"))
    decoder = SimpleNamespace(get_all_samples=lambda: SimpleNamespace(data=torch.tensor(stereo), sample_rate=RATE))
    forms = [tone(RATE).tolist(), torch.tensor(tone(RATE)), stereo, stereo.T, (tone(RATE) * 2**15).astype(np.int16)]
    forms += [path, str(path), {"path": str(path), "bytes": None}, {"path": "gone", "bytes": as_file(stereo.T, RATE)}]
    forms += [{"array": tone(8000), "sampling_rate": 8000}, decoder]
    rows = [*({"audio": form} for form in forms), {"audio": tone(8000), "sampling_rate": 8000}]
    for row in pickle.loads(pickle.dumps(bl.encode(rows[:1], tf.Wav2Vec2FeatureExtractor()))):
        assert row["seconds"] == 0.25
    for row in bl.encode(rows, tf.Wav2Vec2FeatureExtractor(do_normalize=False)):
        assert_close(row["input_values"][100:-100], tone(RATE)[100:-100], 1e-3)


@pytest.mark.parametrize("convert", [iter, pa.Table.from_pylist, lambda rows: pa.Table.from_pylist(rows).to_reader()])
def test_clips_come_from_streams_and_tables(ctc, convert):
    (model, processor), rows = ctc, [{"audio": row["audio"].tolist()} for row in clips([0.1, 0.2, 0.15])]
    found, expected = (bl.encode(data, processor) for data in (convert(rows), rows))
    found, expected = (list(bl.predict(model, data, bl.Collator(processor))) for data in (found, expected))
    assert [row["text"] for row in found] == [row["text"] for row in expected]
    assert all(row["text"] for row in found)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"audio": None}, "'audio', dataset row 1: missing"),
        ({"audio": "no such.wav"}, "row 1: cannot read 'no such.wav'.*No such file"),
        ({"audio": b"RIFF and no more"}, "row 1: cannot read its bytes"),
        ({"audio": []}, "row 1: has no samples"),
        ({"audio": [1, 2, 3]}, "row 1: expected a sound file.*int64"),
        ({"audio": np.zeros((80, 3000))}, r"row 1: expected a sound file.*\(80, 3000\)"),
        ({"audio": [0.0, float("nan")] * 900}, "row 1: has a sample that is NaN"),
        ({"sampling_rate": 0}, "'sampling_rate', dataset row 1"),
        ({"text": "BAD EGG"}, "'text', dataset row 1: the tokenizer does not know most"),
        ({"text": 7}, "'text', dataset row 1: expected a transcript"),
    ],
)
def test_a_bad_clip_is_named(ctc, change, message):
    rows = clips([0.1, 0.2])
    rows[1] |= change
    with pytest.raises(bl.BatchError, match=message):
        bl.evaluate(ctc[0], bl.encode(rows, ctc[1]), bl.Collator(ctc[1]))


def test_whisper_takes_each_rows_language_and_task(whisper):
    model, processor = whisper
    own = {"language": ["en", "de", None, "zh", "de", "en"], "task": [None, None, None, None, "translate", None]}
    rows = clips([0.3, 0.9, 0.5, 0.2, 0.7, 0.6], **own)
    scoring = {"metrics": {"wer": WordErrorRate()}, "predictions": "text", "targets": "text"}
    step, keep = bl.Generate(6, language="zh"), ["sequences", "text"]
    results = bl.evaluate(model, bl.encode(rows, processor), bl.Collator(processor), step=step, keep=keep, **scoring)
    alone = [
        generated_alone(*whisper, row["audio"], language=row["language"] or "zh", task=row["task"])[0] for row in rows
    ]
    assert [without_end(ids, model) for ids in results.column("sequences")] == [ids.tolist() for ids in alone]
    assert alone[1].tolist() != generated_alone(*whisper, rows[1]["audio"], language="zh")[0].tolist()
    texts = [processor.decode(ids, skip_special_tokens=True) for ids in alone]
    assert (results.column("text"), results.stats["batching"]) == (texts, "padded")
    assert results.metrics["wer"] == pytest.approx(word_error_rate(texts, TEXTS).item())


def test_a_clip_longer_than_whispers_window_is_not_cut_and_changes_no_other(whisper):
    (model, processor), rows = whisper, clips([0.4, 2.5, 1.0, 1.7, 0.2])
    data, step = bl.encode(rows, processor), bl.Generate(6, language="en")
    results = bl.evaluate(model, data, bl.Collator(processor), step=step, keep="sequences", check=False)
    alone = [generated_alone(*whisper, row["audio"], language="en")[0].tolist() for row in rows]
    assert [without_end(ids, model) for ids in results.column("sequences")] == alone
    assert data[1]["input_features"].shape == (8, 250)
    with pytest.raises(bl.BatchError, match=r"dataset row [13]"):
        bl.evaluate(model, data, bl.Collator(processor))


def test_whispers_token_timestamps(whisper):
    (model, processor), rows = whisper, clips([0.4, 1.0, 0.7])
    options = {"language": "en", "return_token_timestamps": True}
    with pytest.warns(bl.BatchWarning, match="one at a time"):
        found = list(
            bl.predict(model, bl.encode(rows, processor), bl.Collator(processor), step=bl.Generate(6, **options))
        )
    for own, row in zip(found, rows, strict=True):
        alone = generated_alone(*whisper, row["audio"], **options)
        assert without_end(own["sequences"], model) == alone["sequences"][0].tolist()
        assert own["token_timestamps"].shape == own["sequences"].shape
        assert_close(own["token_timestamps"][: alone["sequences"].shape[1]], alone["token_timestamps"][0])


@pytest.mark.parametrize("objective", [None, bl.Seq2Seq()], ids=["no objective", "Seq2Seq"])
def test_whispers_labels_start_with_the_rows_language(whisper, objective):
    (model, processor), rows = whisper, clips([0.3, 0.9, 0.5], language=["en", "German", "zh"])
    data, collator = bl.encode(rows, processor), bl.Collator(processor, objective=objective)
    results, expected = bl.evaluate(model, data, collator, keep="loss"), []
    assert bl.check(data, collator, model=model).ok
    for row, code in zip(rows, ["en", "de", "zh"], strict=True):
        text = f"<|{code}|><|transcribe|><|notimestamps|>{row['text']}<|endoftext|>"
        labels = processor.tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
        expected.append(
            float(model(**processor(row["audio"], sampling_rate=RATE, return_tensors="pt"), labels=labels).loss)
        )
    assert_close([float(loss) for loss in results.column("loss")], expected, 1e-4)
    assert processor.tokenizer.language is None
    with pytest.raises(bl.BatchError, match="dataset row 0: Whisper has no language 'en_us'"):
        bl.encode([rows[0] | {"language": "en_us"}], processor)[0]


def test_a_folder_is_not_resumed_with_other_languages(whisper, tmp_path):
    model, processor = whisper

    def run(language):
        rows = bl.encode([{"audio": row["audio"], "language": language} for row in clips([0.3, 0.5])], processor)
        return bl.evaluate(model, rows, bl.Collator(processor), step=bl.Generate(6), keep="text", out=tmp_path)

    assert run("en").column("text") == run("en").column("text")
    with pytest.raises(bl.BatchError, match="another"):
        run("de")
