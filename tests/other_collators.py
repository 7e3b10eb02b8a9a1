"""Tiny models whose users write their own collators, with rows for them. Nothing here uses batchloom."""

import torch
import transformers as tf
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from tests.support import token_rows

IMAGE, START = 70, 71


def vision_language():
    """Qwen2-VL, whose pictures' patches are joined end to end. Rows have none, one or two pictures."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = {**sizes, "num_key_value_heads": 1, "vocab_size": 80, "rope_parameters": rope, "initializer_range": 0.3}
    text |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "initializer_range": 0.3}
    marks = {"image_token_id": IMAGE, "vision_start_token_id": START, "video_token_id": 72, "vision_end_token_id": 73}
    model = tf.Qwen2VLForConditionalGeneration(tf.Qwen2VLConfig(text_config=text, vision_config=vision, **marks)).eval()
    rows, pictures = [], [[(2, 2)], [(4, 2), (2, 2)], [], [(4, 4)], [(2, 6)], [(2, 2)]]
    for row, grids in zip(token_rows([5, 3, 9, 4, 7, 2]), pictures, strict=True):
        marked = [id_ for high, wide in grids for id_ in (START, *[IMAGE] * (high * wide // 4))]
        rows.append(
            {
                "input_ids": marked + row["input_ids"],
                "labels": [-100] * len(marked) + row["input_ids"],
                "pixel_values": torch.randn(sum(high * wide for high, wide in grids), 24),
                "image_grid_thw": torch.tensor([(1, *grid) for grid in grids], dtype=torch.int64).view(-1, 3),
            }
        )
    return model, rows, join_patches


def join_patches(rows):
    def padded(name, fill):
        return pad_sequence([torch.as_tensor(row[name]) for row in rows], batch_first=True, padding_value=fill)

    ids = padded("input_ids", 0)
    batch = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": padded("labels", -100)}
    if (ids == IMAGE).any():
        batch |= {name: torch.cat([row[name] for row in rows]) for name in ("pixel_values", "image_grid_thw")}
        batch["mm_token_type_ids"] = (ids == IMAGE).int()
    return batch


def detection():
    """DETR, on pictures of three sizes, whose labels are a list of dicts."""
    torch.manual_seed(0)
    backbone = tf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], out_features=["stage2"])
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _DETR_SIZES.items()}
    config = tf.DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, num_labels=3, init_std=0.3, **sizes)
    rows = [
        {
            "pixel_values": torch.randn(3, *shape),
            "labels": {"class_labels": torch.randint(3, (boxes,)), "boxes": torch.rand(boxes, 4) / 4 + 0.25},
        }
        for shape, boxes in [((64, 64), 1), ((128, 96), 3), ((96, 160), 2), ((64, 64), 4)]
    ]
    return tf.DetrForObjectDetection(config).eval(), rows, pad_pictures


_DETR_SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}


def pad_pictures(rows):
    high, wide = (max(row["pixel_values"].shape[axis] for row in rows) for axis in (1, 2))

    def padded(picture):
        return functional.pad(picture, (0, wide - picture.shape[-1], 0, high - picture.shape[-2]))

    return {
        "pixel_values": torch.stack([padded(row["pixel_values"]) for row in rows]),
        "pixel_mask": torch.stack([padded(torch.ones_like(row["pixel_values"][0])).long() for row in rows]),
        "labels": [row["labels"] for row in rows],
    }


class GraphClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.head = nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x, edge_index, graph, labels):
        nodes = self.mix(x.index_add(0, edge_index[1], x[edge_index[0]])).tanh()
        logits = self.head(torch.zeros(len(labels), 4).index_add(0, graph, nodes))
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits, "nodes": nodes}


def graphs(sizes=(5, 3, 8, 6)):
    torch.manual_seed(0)
    rows = [{"x": torch.randn(n, 4), "edge_index": torch.randint(n, (2, n + 2)), "labels": n % 3} for n in sizes]
    return GraphClassifier(), rows, join_graphs


def join_graphs(rows):
    counts = torch.tensor([len(row["x"]) for row in rows])
    starts = counts.cumsum(0) - counts
    return {
        "x": torch.cat([row["x"] for row in rows]),
        "edge_index": torch.cat([row["edge_index"] + start for row, start in zip(rows, starts, strict=True)], 1),
        "graph": torch.arange(len(rows)).repeat_interleave(counts),
        "labels": torch.tensor([row["labels"] for row in rows]),
    }


class Head(nn.Module):
    """A classifier of whatever `pool` makes of its input."""

    def __init__(self, pool):
        super().__init__()
        torch.manual_seed(0)
        self.pool, self.head = pool, nn.Linear(4, 3)

    def forward(self, x, labels):
        logits = self.head(self.pool(x))
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


def feature_rows(lengths):
    torch.manual_seed(1)
    return [{"x": torch.randn(n, 4), "labels": n % 3} for n in lengths]


def pad_features(rows, wrap=lambda padded: padded):
    padded = pad_sequence([row["x"] for row in rows], batch_first=True)
    return {"x": wrap(padded), "labels": torch.tensor([row["labels"] for row in rows])}


def flatten(rows):
    """All rows as one sequence, whose positions start again."""
    ids = [torch.as_tensor(row["input_ids"]) for row in rows]
    labels = [torch.as_tensor(row.get("labels", row["input_ids"])) for row in rows]
    return {
        "input_ids": torch.cat(ids)[None],
        "position_ids": torch.cat([torch.arange(len(own)) for own in ids])[None],
        "labels": torch.cat([functional.pad(own[1:], (1, 0), value=-100) for own in labels])[None],
    }


@torch.no_grad()
def each_alone(model, rows, collator):
    return [model(**collator([row])) for row in rows]


def mean_loss(outputs, weights=None):
    weights = weights or [1] * len(outputs)
    return sum(float(own["loss"]) * weight for own, weight in zip(outputs, weights, strict=True)) / sum(weights)


def scored_tokens(rows):
    return [sum(label != -100 for label in row["labels"][1:]) for row in rows]


def clip():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {**sizes, "vocab_size": 60, "bos_token_id": 1, "eos_token_id": 2}
    return tf.CLIPModel(
        tf.CLIPConfig(text_config=text, vision_config={**sizes, "image_size": 8, "patch_size": 4})
    ).eval()


def clip_rows(number):
    torch.manual_seed(1)
    return [{"input_ids": torch.randint(5, 60, (6,)), "pixel_values": torch.randn(3, 8, 8)} for _ in range(number)]


def stacked(rows):
    return {**{name: torch.stack([row[name] for row in rows]) for name in rows[0]}, "return_loss": True}
