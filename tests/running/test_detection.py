"""From pictures and boxes to a detector's loss and mAP, against each picture through the stock processor and model."""

import io

import numpy as np
import pytest
import torch
import torchmetrics.detection
import transformers as tf
from PIL import Image

import batchloom as bl
from tests.other_collators import detection
from tests.support import assert_close

SIZES = [(40, 40), (60, 30), (30, 50), (80, 80), (40, 40)]
pytestmark = pytest.mark.filterwarnings("ignore:(batching changes|the loss cannot be split)")


@pytest.fixture(scope="module")
def detr():
    size = {"shortest_edge": 32, "longest_edge": 64}
    kind = getattr(tf, "DetrImageProcessorPil", None) or tf.DetrImageProcessor
    return detection()[0].requires_grad_(False), kind(size=size)


def pictures():
    rng, rows = np.random.default_rng(0), []
    for number, size in enumerate(SIZES):
        boxes = [[3.0 + n, 2.0 * n, 20.0 - n, 15.0 + n] for n in range(number)]
        objects = [{"bbox": box, "category_id": n % 3, "area": 99.0, "iscrowd": n // 3} for n, box in enumerate(boxes)]
        rows.append(
            {"image": Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8)), "annotations": objects}
        )
    return rows


def stock_inputs(processor, row):
    return processor(row["image"], annotations={"image_id": 0, "annotations": row["annotations"]}, return_tensors="pt")


def alone(model, processor, rows):
    """Each picture's loss, detections and true boxes."""
    losses, found, wanted = [], [], []
    for row in rows:
        outputs, objects = model(**stock_inputs(processor, row)), row["annotations"]
        losses.append(float(outputs.loss))
        found += processor.post_process_object_detection(outputs, 0, [row["image"].size[::-1]])
        corners = [[x, y, x + wide, y + high] for x, y, wide, high in (own["bbox"] for own in objects)]
        keys = {"labels": "category_id", "area": "area", "iscrowd": "iscrowd"}
        wanted.append({name: torch.tensor([own[key] for own in objects]) for name, key in keys.items()})
        wanted[-1]["boxes"] = torch.tensor(corners).view(-1, 4)
    return losses, found, wanted


def seen_by_a_metric():
    class Seen:
        def __init__(self):
            self.pairs = []

        def update(self, found, wanted):
            self.pairs += zip(found, wanted, strict=True)

        def compute(self):
            self.pairs.sort(key=lambda pair: len(pair[1]["boxes"]) + float(pair[1]["boxes"].sum()) / 1e4)
            return self.pairs

    return Seen()


def as_tensors(pairs):
    return [
        [{name: torch.tensor(values) for name, values in own.items()} for own in side]
        for side in zip(*pairs, strict=True)
    ]


@pytest.mark.parametrize("options", [{}, {"loss": False, "num_workers": 1}], ids=str)
def test_the_loss_the_boxes_and_the_metrics_inputs_are_those_alone(detr, options, tmp_path):
    (model, processor), rows = detr, pictures()
    losses, found, wanted = alone(*detr, rows)
    data, collator = bl.encode(rows, processor), bl.Collator(processor)
    for _ in range(2):  # The second run has only the folder to go by.
        metrics = {"seen": seen_by_a_metric()}
        results = bl.evaluate(model, data, collator, keep="detections", metrics=metrics, out=tmp_path, **options)
        assert_close(results.column("detections"), found, 1e-3)
        guesses, targets = as_tensors(results.metrics["seen"])
        assert_close(guesses, found, 1e-3)
        assert_close(targets[1:], wanted[1:])
        assert results.metrics.get("loss") == (None if options else pytest.approx(np.mean(losses), rel=1e-4))
    assert bl.check(data, collator, model=model).ok


def test_rows_that_the_stock_processor_has_made_are_scored_by_their_labels(detr):
    (model, processor), rows = detr, pictures()[1:4]
    made = [{name: values[0] for name, values in stock_inputs(processor, row).items()} for row in rows]
    results = bl.evaluate(model, made, bl.Collator(processor), metrics={"seen": seen_by_a_metric()})
    _, found, wanted = alone(*detr, rows)
    guesses, targets = as_tensors(results.metrics["seen"])
    assert_close(guesses, found, 1e-3)
    assert_close(targets, [{name: own[name] for name in ("boxes", "labels")} for own in wanted], 1e-3)


@pytest.mark.skipif(not hasattr(torchmetrics.detection, "MeanAveragePrecision"), reason="needs torchvision")
def test_torchmetrics_mean_average_precision(detr):
    (model, processor), rows = detr, pictures()
    for row, own in zip(rows[1:], alone(*detr, rows)[1][1:], strict=True):  # So that some boxes are right.
        left, top, right, bottom = own["boxes"][0].tolist()
        row["annotations"][0] |= {
            "bbox": [left, top, right - left, 0.8 * (bottom - top)],
            "category_id": int(own["labels"][0]),
        }
    metric, data = torchmetrics.detection.MeanAveragePrecision(), bl.encode(rows, processor)
    results = bl.evaluate(model, data, bl.Collator(processor), metrics={"boxes": metric})
    expected = metric(*alone(*detr, rows)[1:])
    assert 0 < results.metrics["boxes"]["map"] == pytest.approx(float(expected["map"]))


def test_a_metric_that_takes_other_boxes_is_refused(detr):
    (model, processor), metric = detr, seen_by_a_metric()
    metric.box_format = "xywh"
    with pytest.raises(bl.BatchError, match="box_format='xywh'"):
        bl.evaluate(model, bl.encode(pictures(), processor), bl.Collator(processor), metrics={"map": metric})


def test_pictures_without_objects_are_predicted(detr, device):
    (model, processor), rows = detr, pictures()
    data = bl.encode([{"image": row["image"]} for row in rows], processor)
    found = bl.predict(model, data, bl.Collator(processor), keep="detections", device=device)
    assert_close([row["detections"] for row in found], alone(*detr, rows)[1], 1e-2)


@pytest.mark.parametrize("has_mask", [True, False])
def test_a_training_batch_is_padded_and_masked_with_each_rows_own_boxes(detr, has_mask):
    (model, processor), rows = detr, pictures()[:3]
    data = [{k: v for k, v in row.items() if has_mask or k != "pixel_mask"} for row in bl.encode(rows, processor)]
    batch, stock = bl.collate(data, processor), processor([row["image"] for row in rows], return_tensors="pt")
    assert_close({name: batch[name] for name in stock}, dict(stock))
    assert_close(
        [own["boxes"] for own in batch["labels"]], [stock_inputs(processor, row)["labels"][0]["boxes"] for row in rows]
    )
    assert model(**batch).loss.isfinite()


def test_every_form_of_a_picture_and_its_objects_gives_the_same_row(detr, tmp_path):
    row, processor, exif = pictures()[2], detr[1], Image.Exif()
    picture, exif[0x0112] = row["image"], 6
    picture.rotate(90, expand=True).save(path := tmp_path / "turned.png", exif=exif)
    picture.convert("RGBA").save(file := io.BytesIO(), "PNG")
    pixels = np.array(picture)
    forms = [path, str(path), {"bytes": file.getvalue(), "path": None}, pixels, torch.tensor(pixels).movedim(2, 0)]
    objects = {"bbox": np.array([own["bbox"] for own in row["annotations"]]), "category": [0, 1], "area": [99, 99]}
    data, expected = (
        bl.encode([{"image": form, "objects": objects} for form in forms], processor),
        bl.encode([row], processor)[0],
    )
    for found, outline in zip(data, data.outlines(), strict=True):
        assert_close({name: found[name] for name in expected}, expected)
        assert outline["pixel_values"].shape == expected["pixel_values"].shape


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "no such.png"}, "'image', dataset row 1: cannot read 'no such.png'"),
        ({"image": b"GIF89a"}, "row 1: cannot read the bytes"),
        ({"image": torch.rand(3, 9, 9)}, "row 1: cannot read the Tensor.*uint8"),
        ({"annotations": [{"bbox": [1, 2, 3], "category_id": 0}]}, "'annotations', dataset row 1: each object needs"),
        ({"annotations": [{"bbox": [1, 2, 3, 4], "category": "cat"}]}, "row 1: each object needs"),
        ({"objects": {"bbox": [[1, 2, 3, 4]], "category": [0, 1]}}, "'objects', dataset row 1: each object needs"),
        ({"objects": {"bbox": [[5, 5, -3, 4]], "category": [0]}}, r"row 1: the box \[5.0, 5.0, -3.0, 4.0\]"),
        ({"objects": {"bbox": [[0.1, 0.1, 0.5, 0.5]], "category": [0]}}, "row 1: the boxes .* are fractions"),
    ],
)
def test_a_bad_picture_or_box_is_named(detr, change, message):
    (model, processor), rows = detr, pictures()
    rows[1] |= change
    with pytest.raises(bl.BatchError, match=message):
        bl.evaluate(model, bl.encode(rows, processor), bl.Collator(processor))
