"""Tiny vision-language and audio-language models with their stock processors, and chats for them."""

import functools

import numpy as np
import tokenizers
import torch
import transformers as tf
from PIL import Image

FAMILIES = ["llava", "qwen2_vl", "qwen2_5_vl", "gemma3", "idefics3"]
_SPECIAL = ["<pad>", "<s>", "<end>", "<turn>", "<image>", "<open>", "<close>", "<video>", "<audio>"]
_SPECIAL += ["<fake_token_around_image>", "<global-img>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))]
_TEMPLATE = (
    "<s>{% for message in messages %}<turn>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}PLACE{% endif %}{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
_LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def _tokenizer(**named):
    """A token for each byte."""
    vocabulary = {piece: id_ for id_, piece in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(_SPECIAL)
    ends = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<end>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, extra_special_tokens=named, **ends)


class _Qwen2VLProcessor(tf.Qwen2VLProcessor):
    """Without its part for videos, which needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return None if argument is None else super().check_argument_for_proper_class(name, argument)


@functools.cache
def processor_of(family):
    def template(place):
        return {"chat_template": _TEMPLATE.replace("PLACE", place)}

    square = {"height": 16, "width": 16}
    if family == "llava":
        pictures = tf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=square)
        options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return tf.LlavaProcessor(pictures, _tokenizer(), **options, **template("<image>"))
    if family == "gemma3":
        tokenizer = _tokenizer(image_token="<image>", boi_token="<open>", eoi_token="<close>")
        return tf.Gemma3Processor(
            tf.Gemma3ImageProcessor(size=square), tokenizer, image_seq_length=4, **template("<open>")
        )
    if family == "idefics3":
        pictures = tf.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        return tf.Idefics3Processor(pictures, _tokenizer(), image_seq_len=4, **template("<image>"))
    if family == "qwen2_audio":
        sounds = tf.WhisperFeatureExtractor(feature_size=8, chunk_length=3)
        return tf.Qwen2AudioProcessor(sounds, _tokenizer(), audio_token="<audio>", **template("<open><audio><close>"))
    pictures = tf.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    tokenizer = _tokenizer(image_token="<image>", video_token="<video>")
    return _Qwen2VLProcessor(pictures, tokenizer, None, **template("<open><image><close>"))


def model_of(family):
    tokenizer = processor_of(family).tokenizer
    id_of = tokenizer.convert_tokens_to_ids
    ends = {"pad_token_id": id_of("<pad>"), "bos_token_id": id_of("<s>"), "eos_token_id": id_of("<end>")}
    text = {**_LAYERS, **ends, "num_hidden_layers": 2, "num_key_value_heads": 1, "vocab_size": len(tokenizer)}
    vision, options = {**_LAYERS, "image_size": 16, "patch_size": 4}, {"image_token_id": id_of("<image>")}
    if family == "llava":
        text, vision = text | {"model_type": "llama"}, vision | {"patch_size": 8, "num_hidden_layers": 2}
    elif family == "gemma3":
        text, options = text | {"head_dim": 8, "sliding_window": 24}, options | {"mm_tokens_per_image": 4}
    elif family == "idefics3":
        options |= {"scale_factor": 2, "pad_token_id": id_of("<pad>")}
    elif family.endswith("vl"):
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        vision = {"depth": 1, "num_heads": 2, "patch_size": 4, "hidden_size": 16}
        later = {"out_hidden_size": 16, "intermediate_size": 24, "window_size": 16, "fullatt_block_indexes": []}
        vision |= {"embed_dim": 16} if family == "qwen2_vl" else later
        options |= {"video_token_id": id_of("<video>"), "vision_start_token_id": id_of("<open>")}
    if family == "qwen2_audio":
        sound = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
        sound |= {"num_mel_bins": 8, "max_source_positions": 150}
        config = tf.Qwen2AudioConfig(audio_config=sound, text_config=text, audio_token_index=id_of("<audio>"))
        model = tf.Qwen2AudioForConditionalGeneration(config)
    else:
        config = tf.AutoConfig.for_model(family, text_config=text, vision_config=vision, **options)
        model = tf.AutoModelForImageTextToText.from_config(config)
    torch.manual_seed(0)
    for weight in model.parameters():  # Large enough for every pixel and position to matter.
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1) / 2, std=0.3)
    model.generation_config.update(**ends)
    return model.eval()


def picture(seed):
    rng = np.random.default_rng(seed)
    return Image.fromarray(rng.integers(256, size=(*rng.integers(10, 50, 2), 3), dtype=np.uint8))


def sound(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=rng.integers(2000, 9000)).astype(np.float32)


def says(role, text, items=0, kind="image"):
    return {"role": role, "content": [*[{"type": kind}] * items, {"type": "text", "text": text}]}


def chats(counts=(0, 1, 3, 0, 2, 1), kind="image"):
    """One for each number of pictures or sounds."""
    make, column = (picture, "images") if kind == "image" else (sound, "audio")
    return [
        {
            "messages": [says("user", "what" + "?" * 3 * row, items, kind), says("assistant", "it is"[: 2 + row])],
            column: [make(10 * row + number) for number in range(items)],
        }
        for row, items in enumerate(counts)
    ]


def processed(processor, row, prompt_only=False):
    """The stock processor's inputs for one chat."""
    messages = row["messages"][:-1] if prompt_only else row["messages"]
    text = processor.apply_chat_template(messages, add_generation_prompt=prompt_only)
    items = {"images": [row["images"]]} if row.get("images") else {}
    items |= {"audio": row["audio"], "sampling_rate": 16000} if row.get("audio") else {}
    return dict(processor(text=[text], **items, add_special_tokens=False, return_tensors="pt"))


def answer_alone(model, processor, row):
    """The log-probability of each token of the last turn, and the last hidden states."""
    inputs, start = processed(processor, row), processed(processor, row, prompt_only=True)["input_ids"].shape[1]
    outputs, ids = model(**inputs, output_hidden_states=True), inputs["input_ids"][0, :-1]  # Less the last line end.
    log_probs = outputs.logits[0, start - 1 : len(ids) - 1].log_softmax(-1)
    return log_probs.gather(1, ids[start:, None])[:, 0], outputs.hidden_states[-1][0]
