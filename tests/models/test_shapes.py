"""Pretrained vision-language, speech, detection and tagging models on public data, against each row alone."""

import json
import re

import pytest
import safetensors.torch
import soundfile
import soxr
import torch
import transformers as tf
from huggingface_hub import hf_hub_download
from PIL import Image
from torchmetrics.functional.text import word_error_rate
from torchmetrics.text import WordErrorRate

import batchloom as bl
from tests.media import answer_alone, processed, says
from tests.support import assert_close, in_windows

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]
DIGITS = ["ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE"]
SCORING = {"metrics": {"wer": WordErrorRate()}, "predictions": "text", "targets": "text"}


def spoken_digits(public_data, step):
    return [{"audio": path, "text": DIGITS[int(path.name[0])]} for path in sorted(public_data.glob("fsdd/*"))[::step]]


def inputs_of(processor, row, **options):
    samples = soxr.resample(*soundfile.read(row["audio"], dtype="float32"), 16000)
    return processor(samples, sampling_rate=16000, return_tensors="pt", **options)


def test_wav2vec2_on_spoken_digits(public_data):
    name, rows = "facebook/wav2vec2-base-960h", spoken_digits(public_data, 8)
    model, processor = tf.AutoModelForCTC.from_pretrained(name), tf.AutoProcessor.from_pretrained(name)
    with pytest.warns(bl.BatchWarning, match="batching changes"):  # It normalises over its padding too.
        results = bl.evaluate(model, bl.encode(rows, processor), bl.Collator(processor), keep="logits", **SCORING)
    with torch.no_grad():
        alone = [model(**inputs_of(processor, row, text=row["text"])) for row in rows]
    assert_close(results.column("logits"), [own.logits[0] for own in alone], 1e-3)
    texts = [processor.decode(own.logits[0].argmax(-1)) for own in alone]
    loss = sum(float(own.loss) for own in alone) / len(rows)
    wer = word_error_rate(texts, [row["text"] for row in rows]).item()
    assert results.metrics == pytest.approx({"loss": loss, "wer": wer}, rel=1e-3)


def test_whisper_on_spoken_digits_in_each_rows_language(public_data):
    name, rows = "openai/whisper-tiny", spoken_digits(public_data, 8)
    model, processor = tf.AutoModelForSpeechSeq2Seq.from_pretrained(name), tf.AutoProcessor.from_pretrained(name)
    rows = [row | {"language": language} for row, language in zip(rows, ["en", "ja", "en", None], strict=True)]
    data, collator = bl.encode(rows, processor), bl.Collator(processor)
    results = bl.evaluate(model, data, collator, step=bl.Generate(8), keep="text", **SCORING)
    alone = [model.generate(**inputs_of(processor, row), language=row["language"], max_new_tokens=8)[0] for row in rows]
    assert results.column("text") == processor.batch_decode(alone, skip_special_tokens=True)
    assert results.stats["batching"] == "padded"

    options = {"return_token_timestamps": True, "language": "en"}
    (found,) = bl.predict(model, [data[0]], collator, step=bl.Generate(8, **options))
    inputs = inputs_of(processor, rows[0], return_attention_mask=True)
    times = model.generate(**inputs, max_new_tokens=8, **options)["token_timestamps"][0]
    assert_close(found["token_timestamps"][:-1], times)


def detr_without_timm(name):
    """Its backbone's weights go into transformers' own ResNet, since timm needs torchvision."""
    config = tf.AutoConfig.from_pretrained(name)
    config.backbone_config = tf.ResNetConfig(out_features=["stage4"])
    model = tf.DetrForObjectDetection.from_pretrained(name, config=config)
    weights = {}
    for key, weight in safetensors.torch.load_file(hf_hub_download(name, "model.safetensors")).items():
        parts = r"encoder\.model\.(?:layer(\d)\.(\d)\.)?(conv|bn|downsample\.)(\d)\.(weight|bias|running_\w+)"
        if found := re.search(parts, key):
            stage, block, kind, number, leaf = found.groups()
            part = "shortcut" if kind == "downsample." else f"layer.{int(number) - 1}"
            place = f"encoder.stages.{int(stage) - 1}.layers.{block}.{part}" if stage else "embedder.embedder"
            weights[f"{place}.{'convolution' if weight.ndim == 4 else 'normalization'}.{leaf}"] = weight
    next(part for part in model.modules() if isinstance(part, tf.ResNetBackbone)).load_state_dict(weights)
    return model.eval().requires_grad_(False)


@pytest.mark.filterwarnings("ignore::batchloom.BatchWarning")
def test_detr_on_photographs_of_several_sizes(public_data):
    name = "facebook/detr-resnet-50"
    model = detr_without_timm(name)
    processor = tf.AutoProcessor.from_pretrained(name, size={"shortest_edge": 224, "longest_edge": 400})
    # A bird and two people. The boxes are model-labelled.
    objects = {156: (16, [115, 84, 177, 184]), 667: (1, [211, 50, 54, 90]), 234: (1, [56, 3, 160, 192])}
    rows, losses, found = [], [], []
    for number, (category, box) in objects.items():
        path, own = public_data / f"scienceqa/images/{number}.png", [{"bbox": box, "category_id": category, "area": 1}]
        rows.append({"image": path, "annotations": own})
        picture = Image.open(path).convert("RGB")
        outputs = model(**processor(picture, annotations={"image_id": 0, "annotations": own}, return_tensors="pt"))
        losses.append(float(outputs.loss))
        found += processor.post_process_object_detection(outputs, 0, [picture.size[::-1]])
    for loss in (None, False):
        results = bl.evaluate(model, bl.encode(rows, processor), bl.Collator(processor), keep="detections", loss=loss)
        assert_close(results.column("detections"), found, 1e-2)
        assert results.metrics == pytest.approx({} if loss is False else {"loss": sum(losses) / 3}, rel=1e-4)
    assert [int(own["labels"][own["scores"].argmax()]) for own in found] == [16, 1, 1]


def test_a_document_longer_than_berts_context_is_tagged_to_its_end(public_data):
    name = "dslim/bert-base-NER"
    model, tokenizer = tf.AutoModelForTokenClassification.from_pretrained(name), tf.AutoTokenizer.from_pretrained(name)
    text = (public_data / "wikitext2/valid.txt").read_text("utf-8")[:2200] + " It was sold to Angela Merkel."
    (row,) = bl.encode([{"text": text}], tokenizer)
    with pytest.warns(bl.BatchWarning, match="longer than the model's context"):
        (found,) = bl.predict(model, [row], bl.Collator(tokenizer))
    with torch.no_grad():
        expected = in_windows(lambda ids: model(torch.tensor([ids])).logits[0], row["input_ids"], 512, 256, 1)
    assert_close(found["logits"], expected, 1e-3)
    assert "B-PER" in [model.config.id2label[best] for best in found["logits"][-6:].argmax(-1).tolist()]


@torch.no_grad()
def test_smolvlm_on_science_questions_with_no_one_and_two_pictures(public_data):
    name, folder = "HuggingFaceTB/SmolVLM-256M-Instruct", public_data / "scienceqa"
    model = tf.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    # Tiles of a quarter of the usual side keep it quick. A picture is cut into as many as four.
    sizes = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4}
    processor = tf.AutoProcessor.from_pretrained(name, **sizes)
    problems = list(map(json.loads, (folder / "problems.jsonl").read_text("utf-8").strip().split("\n")))
    shown = [problem for problem in problems if problem["image"] and len(problem["choices"]) == 2][:2]
    pictures, rows, log_probs, answers = [folder / problem["image"] for problem in shown], [], [], []
    for problem, own in zip([problems[0], *shown], [[], pictures[:1], pictures[::-1]], strict=True):
        prompt = [says("user", problem["question"], len(own))]
        rows.append({"prompt": prompt, "choices": problem["choices"], "label": problem["answer"], "images": own})
        row = {"images": [Image.open(path).convert("RGB") for path in own]}
        chats = [row | {"messages": [*prompt, says("assistant", choice)]} for choice in problem["choices"]]
        log_probs.append(torch.stack([answer_alone(model, processor, chat)[0].sum() for chat in chats]))
        inputs = processed(processor, chats[0], prompt_only=True)
        answers.append(model.generate(**inputs, max_new_tokens=3)[0, inputs["input_ids"].shape[1] :].tolist())

    encoded, collator = bl.encode(rows, processor), bl.Collator(processor, objective=bl.Choices())
    assert bl.check(encoded, collator, model).ok
    results = bl.evaluate(model, encoded, collator, keep="log_prob")
    assert_close(results.column("log_prob"), log_probs, 1e-3)
    prompts = bl.encode(rows, processor, add_generation_prompt=True)
    made = bl.evaluate(model, prompts, bl.Collator(processor), step=bl.Generate(3), keep="sequences")
    assert [own.tolist() for own in made.column("sequences")] == answers
    assert results.stats["batching"] == made.stats["batching"] == "padded"
