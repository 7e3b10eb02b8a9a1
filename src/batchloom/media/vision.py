"""Rows with one picture, and perhaps the boxes of its objects, to a vision model's inputs and labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from batchloom.batching.names import LABELS, ORIGINAL_SIZE, TARGETS
from batchloom.batching.processors import detects
from batchloom.core.errors import BatchError
from batchloom.core.pictures import open_picture, picture_size
from batchloom.media.rows import Outlines, remaining, require_field

_IMAGE, _OBJECTS = "image", ("objects", "annotations")


class Vision:
    def __init__(self, processor: Any) -> None:
        self._processor, self._outlines = processor, Outlines()
        self._object_fields = _OBJECTS if detects(processor) else ()

    def __call__(self, row: Mapping[str, Any], outline: bool) -> dict[str, Any]:
        given, others = require_field(row, _IMAGE), remaining(row, _IMAGE, *self._object_fields)
        if outline:
            size = picture_size(given, _IMAGE)
            return others | self._outlines.of(size, lambda: self._inputs(np.zeros((*size, 3), np.uint8)))
        picture = np.array(open_picture(given, _IMAGE))
        others |= {ORIGINAL_SIZE: picture.shape[:2]} if self._object_fields else {}
        name = next((name for name in self._object_fields if row.get(name) is not None), None)
        if name is None:
            return others | self._inputs(picture)
        objects = _read_objects(row[name], name)
        inputs = self._inputs(picture, annotations={"image_id": 0, "annotations": objects})
        del inputs[LABELS]["image_id"]
        return others | inputs | {TARGETS: _targets(objects)}

    def _inputs(self, picture: Any, **options: Any) -> dict[str, Any]:
        try:
            made = self._processor(picture, input_data_format="channels_last", return_tensors="pt", **options)
        except (ValueError, RuntimeError) as error:
            raise BatchError(f"the processor refused the picture of shape {picture.shape}: {error}", _IMAGE) from error
        return {name: dict(values[0]) if name == LABELS else values[0] for name, values in made.items()}


def _read_objects(given: Any, field: str) -> list[dict[str, Any]]:
    """As COCO lists them, from such a list or from a list for each key."""
    try:
        if isinstance(given, Mapping):
            keys = [key for key in ("bbox", "category_id", "category", "area", "iscrowd") if given.get(key) is not None]
            columns = (given[key] for key in dict.fromkeys(["bbox", *keys]))
            given = [dict(zip(keys, values, strict=True)) for values in zip(*columns, strict=True)]
        objects = list(map(_read_object, given))
    except (KeyError, TypeError, ValueError):
        raise BatchError(
            "each object needs a 'bbox' of [x, y, width, height] in pixels, and a 'category_id' or 'category' that is "
            f"a class id, but got {str(given)[:120]}. Fix the row.",
            field,
        ) from None
    for box in (own["bbox"] for own in objects):
        if not np.isfinite(box).all() or min(box[2:]) < 0:
            raise BatchError(f"the box {box} is not [x, y, width, height] in pixels. Fix the row.", field)
    if 0 < max((max(own["bbox"]) for own in objects), default=0) <= 1:
        raise BatchError("the boxes lie within one pixel, so they are fractions of the picture. Give pixels.", field)
    return objects


def _read_object(given: Mapping[str, Any]) -> dict[str, Any]:
    x, y, width, height = map(float, given["bbox"])
    category = given["category_id" if "category_id" in given else "category"]
    if int(category) != category or category < 0:
        raise ValueError(category)
    area, is_crowd = float(given.get("area") or width * height), int(given.get("iscrowd") or 0)
    return {"bbox": [x, y, width, height], "category_id": int(category), "area": area, "iscrowd": is_crowd}


def _targets(objects: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """For the metrics. The processor's labels lack crowds, in which a detection is neither right nor wrong."""
    boxes = torch.tensor([own["bbox"] for own in objects]).view(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return {
        "boxes": boxes,
        "labels": torch.tensor([own["category_id"] for own in objects], dtype=torch.int64),
        "area": torch.tensor([own["area"] for own in objects]),
        "iscrowd": torch.tensor([own["iscrowd"] for own in objects], dtype=torch.int64),
    }
