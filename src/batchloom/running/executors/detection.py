"""The default step for a detector, which also gives each row's boxes as torchmetrics takes them."""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType, SimpleNamespace
from typing import Any

import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import DETECTIONS, LABELS, ORIGINAL_SIZE, TARGETS
from batchloom.core.errors import BatchError
from batchloom.core.model import ModelInfo
from batchloom.running.executors.bounds import without_labels
from batchloom.running.executors.model_call import ModelCall
from batchloom.running.options import Options


class DetectionCall(ModelCall):
    """`detections` has `boxes`, `scores` and `labels`. A box is two corners, in pixels of the original picture."""

    axes = MappingProxyType({DETECTIONS: ("row",)})

    def __init__(self, model: ModelInfo, options: Options, processor: Any) -> None:
        super().__init__(model, options)
        self._processor, self._wants_loss = processor, options.wants_loss

    def __call__(self, model: Any, batch: Batch) -> Any:
        is_unlabelled = not self._wants_loss or all(own is None for own in batch.get(LABELS, ()))
        outputs = super().__call__(model, without_labels(batch) if is_unlabelled else batch)
        if hasattr(outputs, "pred_boxes"):
            # In half precision a box's corner would be pixels off.
            exact = SimpleNamespace(logits=outputs.logits.float(), pred_boxes=outputs.pred_boxes.float())
            # Average precision ranks all the boxes, so none is dropped for its score.
            outputs[DETECTIONS] = self._processor.post_process_object_detection(exact, -1.0, _sizes(batch))
        return outputs


def scoring_boxes(options: Options) -> Options:
    if not options.wants_scores or options.predictions not in (None, DETECTIONS):
        return options
    return replace(options, predictions=DETECTIONS, targets=options.targets or true_boxes)


def true_boxes(_: Any, batch: Batch) -> list[dict[str, torch.Tensor] | None]:
    """Those that `encode` kept, or else the model's labels, whose boxes are a centre and a size in fractions."""
    if TARGETS in batch.meta:
        return list(batch.meta[TARGETS])
    if LABELS not in batch:
        raise BatchError("the metrics need each row's true boxes. Give the rows objects, or pass targets=.", LABELS)
    boxes: list[dict[str, torch.Tensor] | None] = []
    for own, (height, width) in zip(batch[LABELS], _sizes(batch), strict=True):
        centres, sizes = own["boxes"].float().view(-1, 2, 2).unbind(1)
        corners = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)
        boxes.append({"boxes": corners * corners.new_tensor([width, height] * 2), "labels": own["class_labels"]})
    return boxes


def _sizes(batch: Batch) -> list[list[int]]:
    """Each picture's height and width. Where nothing states them, boxes stay fractions."""
    blank = [None] * batch.num_rows
    rows = zip(batch.meta.get(ORIGINAL_SIZE, blank), batch.get(LABELS, blank), strict=True)
    return [list(map(int, (labels or {}).get(ORIGINAL_SIZE, (1, 1)) if own is None else own)) for own, labels in rows]
