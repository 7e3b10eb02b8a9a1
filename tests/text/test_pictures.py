"""`encode` and `Collator` with a processor, against that processor on each row."""

import base64
import io
import os

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image, ImageFile

import batchloom as bl
from tests.media import FAMILIES, chats, picture, processed, processor_of, says
from tests.support import plain


def assert_as_the_processor(encoded, rows, processor):
    for batch, row in zip(bl.loader(encoded, bl.Collator(processor), batch_size=1), rows, strict=True):
        del batch["completion_mask"]
        assert plain(dict(batch)) == plain(processed(processor, row))


def png(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def stored(rows, folder):
    """With paths in place of the pictures."""

    def save(image):
        (path := folder / f"{id(image)}.png").write_bytes(png(image))
        return str(path)

    return [{**row, "images": list(map(save, row["images"]))} for row in rows]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_is_the_processors_own(family):
    processor, rows = processor_of(family), chats((1, 3, 2))
    batch = bl.Collator(processor)(bl.encode(rows, processor))
    texts = [processor.apply_chat_template(row["messages"]) for row in rows]
    stock = processor(text=texts, images=[row["images"] for row in rows], padding=True, return_tensors="pt")
    assert processor.decode(batch["input_ids"][1][batch.pop("completion_mask")[1] == 1]) == "it <end>"
    assert plain(dict(batch)) == plain(dict(stock))


@pytest.mark.parametrize(
    "given",
    [
        lambda path: path,
        str,
        lambda path: path.read_bytes(),
        lambda path: {"bytes": None, "path": str(path)},
        lambda path: "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode(),
        Image.open,
        lambda path: np.array(Image.open(path)),
        lambda path: torch.tensor(np.array(Image.open(path))).movedim(-1, 0),
    ],
)
def test_a_picture_may_be_given_in_any_form_and_place(given, tmp_path):
    processor, (row,) = processor_of("qwen2_vl"), chats([1])
    row["images"][0].save(path := tmp_path / "a.png")
    question, answer = row["messages"]
    inside = {**question, "content": [{"type": "image", "image": given(path)}, question["content"][1]]}
    unmarked = {**question, "content": question["content"][1]["text"]}
    rows = [
        {"messages": [question, answer], "images": [given(path)]},
        {"messages": [question, answer], "image": given(path)},
        {"messages": [inside, answer]},
        {"messages": [unmarked, answer], "images": [given(path)]},
        {"prompt": [inside], "completion": "it"},
    ]
    assert_as_the_processor(bl.encode(rows, processor), [row] * len(rows), processor)


def test_a_photo_is_turned_upright_and_transparency_is_the_processors_to_treat(tmp_path):
    processor, (row,) = processor_of("idefics3"), chats([1])
    wide, exif = picture(0).resize((40, 12)), Image.Exif()
    exif[0x0112] = 6
    clear = wide.convert("RGBA")
    clear.putalpha(90)
    given = [png(wide, exif=exif), png(clear), png(wide.convert("L")), png(wide.convert("P"))]
    expected = [wide.rotate(-90, expand=True), *(Image.open(io.BytesIO(own)) for own in given[1:])]
    encoded = bl.encode([{**row, "images": [own]} for own in given], processor)
    assert_as_the_processor(encoded, [{**row, "images": [own]} for own in expected], processor)


class Lazy(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def with_image_feature(rows):
    return datasets.Dataset.from_list(rows).cast_column("images", datasets.Sequence(datasets.Image()))


@pytest.mark.parametrize(
    "kind",
    [
        list,
        lambda rows: [{**row, "images": list(map(Image.open, row["images"]))} for row in rows],
        pa.Table.from_pylist,
        pd.DataFrame,
        Lazy,
        iter,
        with_image_feature,
        lambda rows: with_image_feature(rows).to_iterable_dataset(),
    ],
)
def test_pictures_are_decoded_only_in_the_workers(kind, tmp_path, monkeypatch):
    processor, rows = processor_of("qwen2_vl"), chats()
    data, expected = kind(stored(rows, tmp_path)), [processed(processor, row).get("pixel_values") for row in rows]
    load, main = ImageFile.ImageFile.load, os.getpid()
    monkeypatch.setattr(
        ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded") if os.getpid() == main else load(self)
    )
    collator, encoded = bl.Collator(processor, objective=bl.CausalLM()), bl.encode(data, processor)
    batches = bl.loader(encoded, collator, max_tokens=200, num_workers=1, multiprocessing_context="fork")
    found = {
        row: own.get("pixel_values") for batch in batches for row, own in zip(batch.row_ids, batch.rows(), strict=True)
    }
    assert plain([found[row] for row in range(len(rows))]) == plain(expected)


def test_the_users_data_set_still_decodes_its_pictures(tmp_path):
    data = with_image_feature(stored(chats([1]), tmp_path))
    bl.encode(data, processor_of("llava"))
    assert isinstance(data[0]["images"][0], Image.Image)


@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3", "idefics3"])
def test_a_long_row_loses_text_and_never_a_part_of_a_picture(family):
    processor, pictures = processor_of(family), [picture(1), picture(2)]
    row = {"messages": [says("user", "x" * 60, 2), says("assistant", "yes")], "images": pictures}
    (whole,) = bl.encode([row], processor)
    with pytest.warns(bl.BatchWarning, match="cut 1 row"):
        (cut,) = bl.encode([row], processor, max_length=len(whole["input_ids"]) - 40)
    text, short = (processor.decode(own["input_ids"]) for own in (whole, cut))
    assert short == text[text.index("user\n") + 5 :].replace("x" * 33, "", 1)
    assert torch.equal(bl.collate([cut], processor)["pixel_values"], processed(processor, row)["pixel_values"])
    with pytest.raises(bl.BatchError, match=r"dataset row 0.*never cut"):
        bl.encode([row], processor, max_length=6)
    for side in ("left", "right"):
        with pytest.raises(bl.BatchError, match="max_length would cut through its pictures"):
            bl.collate([whole], processor, max_length=10, truncation_side=side)


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_placeholders_in_plain_text_are_not_scored(family):
    processor = processor_of(family)
    rows = [{"text": f"a {processor.image_token} cat", "image": picture(0)}, {"text": "a dog"}]
    collator, encoded = bl.Collator(processor, objective=bl.CausalLM()), bl.encode(rows, processor)
    assert [processor.decode(own[own >= 0]) for own in collator(encoded)["labels"][:, 1:]] == ["  cat", " dog"]
    del encoded[0]["completion_mask"]
    assert "<image>" not in processor.decode((labels := collator(encoded[:1])["labels"])[labels >= 0])


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"images": []}, "has 0 pictures, but its text has 1 place"),
        ({"images": [picture(0)] * 2}, "has 2 pictures, but its text has 1 place"),
        ({"images": ["no/such.png"]}, "cannot read 'no/such.png' as a picture"),
        ({"images": [b"not a picture"]}, "cannot read the bytes as a picture"),
        ({"images": ["data:image/png;base64,a"]}, "does not go on in base64"),
        ({"images": [5.0, 6.0]}, "picture"),
        ({"images": ["https://example.invalid/a.png"]}, "nothing is downloaded"),
        ({"images": [Image.new("RGB", (1000, 2))]}, "the processor refuses the picture"),
        ({"messages": [says("user", "a", 1, "video"), says("assistant", "b")]}, "text, pictures or sound"),
        ({"messages": [says("user", "a", 1, "audio"), says("assistant", "b")]}, "a model that takes it"),
    ],
)
def test_a_bad_row_is_named(change, problem):
    rows = chats((1, 1))
    with pytest.raises(bl.BatchError, match=problem) as caught:
        bl.encode([rows[0], rows[1] | change], processor_of("qwen2_vl"))
    assert caught.value.row == 1


def test_check_finds_a_file_that_was_cut_short():
    processor, rows = processor_of("llava"), chats((1, 1, 1))
    rows[1]["images"] = [png(picture(0))[:200]]
    (fault,) = bl.check(bl.encode(rows, processor), bl.Collator(processor)).faults
    assert (fault.row, fault.field) == (1, "images")


def test_a_sound_is_resampled_to_the_processors_rate():
    soxr = pytest.importorskip("soxr")
    processor, (row,) = processor_of("qwen2_audio"), chats([1], "audio")
    given = [{**row, "audio": {"array": row["audio"][0], "sampling_rate": rate}} for rate in (16000, 11025)]
    resampled = {**row, "audio": [soxr.resample(row["audio"][0], 11025, 16000)]}
    assert_as_the_processor(bl.encode(given, processor), [row, resampled], processor)


def test_one_picture_a_row_without_an_axis_of_pictures_is_stacked_as_ever():
    processor, rows = processor_of("llava"), chats((1, 1))
    made = [{name: value[0].tolist() for name, value in processed(processor, row).items()} for row in rows]
    expected = bl.collate(made, processor.tokenizer)
    declared = {"pixel_values": bl.Field(shape=(3, 16, 16))}
    for data, fields in ((made, None), (pa.Table.from_pylist(made), None), (made, declared)):
        assert plain(dict(bl.collate(data, processor, fields=fields))) == plain(dict(expected))


def test_rows_without_answers_are_prompts():
    processor, rows = processor_of("llava"), chats((1, 0))
    unanswered = [{**row, "messages": row["messages"][:1]} for row in rows]
    expected = [processed(processor, row, prompt_only=True)["input_ids"][0].tolist() for row in rows]
    for encoded in (bl.encode(unanswered, processor), bl.encode(rows, processor, add_generation_prompt=True)):
        assert [row["input_ids"] for row in encoded] == expected
        assert not any(any(row["completion_mask"]) for row in encoded)
    with pytest.raises(bl.BatchError, match=r"dataset row 1.*first row has none"):
        bl.encode([unanswered[0], rows[1]], processor)
    with pytest.raises(bl.BatchError, match=r"dataset row 1.*nothing to score"):
        bl.encode([rows[0], unanswered[1]], processor)
