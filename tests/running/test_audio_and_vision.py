import contextlib

import pytest
import torch
import transformers

import batchloom as bl
from tests.support import assert_close, wav2vec2_frames


@pytest.mark.parametrize("norm", ["layer", "group"])
@pytest.mark.parametrize("is_declared", [False, True])
def test_wav2vec2_frames_are_those_of_the_clip_alone(norm, is_declared):
    sizes = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2), "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, feat_extract_norm=norm, **sizes
    )
    model, rows = (
        transformers.Wav2Vec2ForCTC(config).eval(),
        [{"input_values": torch.randn(n)} for n in (400, 133, 290, 404)],
    )
    collator = bl.Collator(fields={"input_values": bl.Field(mask="attention_mask")})
    axes = {"logits": ("row", wav2vec2_frames(config), None)} if is_declared else None

    # Group norm takes its mean over the padding too.
    with pytest.warns(bl.BatchWarning, match="'logits'") if norm == "group" else contextlib.nullcontext():
        results = bl.evaluate(model, rows, collator, keep=["logits"], axes=axes)
    expected = [model(row["input_values"][None]).logits[0] for row in rows]
    assert results.stats["batching"] == ("padded" if norm == "layer" else "equal shapes")
    assert_close(results.column("logits"), expected)


@pytest.mark.parametrize("size", [{}, {"batch_size": 2}, {"max_tokens": 90}], ids=str)
def test_images_of_differing_sizes(size):
    class Segmenter(torch.nn.Conv2d):
        def forward(self, pixel_values, pixel_mask):
            assert pixel_mask.numel() <= size.get("max_tokens", 999)
            maps = super().forward(pixel_values) * pixel_mask[:, None]
            return {"maps": maps, "pooled": maps.sum((2, 3)) / pixel_mask.sum((1, 2))[:, None]}

    model = Segmenter(3, 4, 3, padding=1)
    rows = [{"pixel_values": torch.randn(3, *shape)} for shape in [(4, 4), (3, 3), (7, 2), (3, 9), (5, 6), (6, 5)]]
    collator = bl.Collator(fields={"pixel_values": bl.Field(vary=(1, 2), mask="pixel_mask")})
    for found, row in zip(bl.evaluate(model, rows, collator, keep=["maps", "pooled"], **size), rows, strict=True):
        maps = torch.nn.functional.conv2d(row["pixel_values"], model.weight, model.bias, padding=1)
        assert_close(found, {"maps": maps, "pooled": maps.mean((1, 2))})
