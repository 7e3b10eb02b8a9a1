"""Tiny models, random rows, and the one-row-at-a-time reference. Nothing here uses batchloom."""

import random

import numpy as np
import torch
import transformers as tf
from torch import nn

VOCAB = 60
POSITIONS = 64
# Imported once, in the process from which ranks and other test processes are forked. batchloom must not be among them,
# since the mutation tests import a broken copy.
SLOW_IMPORTS = [
    *("pytest", "torch._dynamo", "torch.distributed.fsdp", "torchmetrics", "datasets", "peft"),
    *("transformers.trainer", "transformers.models.llama.modeling_llama"),
]

_BERT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
_CONFIGS = {
    "bert": {**_BERT, "max_position_embeddings": POSITIONS},
    "roberta": {**_BERT, "max_position_embeddings": POSITIONS + 1},
    "llama": {**_BERT, "max_position_embeddings": POSITIONS, "num_key_value_heads": 1},
    **{
        family: {**_BERT, "max_position_embeddings": POSITIONS, "num_key_value_heads": 1, "head_dim": 8}
        for family in ("mistral", "gemma2", "gemma3_text", "granite", "cohere")
    },
    "mixtral": {**_BERT, "num_key_value_heads": 1, "num_local_experts": 3},
    **{family: {**_BERT, "max_position_embeddings": POSITIONS} for family in ("fnet", "nystromformer", "yoso")},
    "convbert": {**_BERT, "embedding_size": 16},
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24, "max_position_embeddings": POSITIONS},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": POSITIONS},
    "xlnet": {"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 24},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
    "bart": {
        "d_model": 16,
        "max_position_embeddings": POSITIONS,
        "init_std": 0.3,
        "decoder_start_token_id": 2,
        "forced_eos_token_id": None,
        **{
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 24)]
        },
    },
}


def tiny(family, head="", attention="sdpa", **options):
    """A random model whose weights are large enough for every input token to matter."""
    torch.manual_seed(0)
    shared = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}
    config = tf.AutoConfig.for_model(family, **{**shared, **_CONFIGS[family], **options})
    attention = "eager" if family in ("t5", "xlnet", "fnet", "convbert", "nystromformer", "yoso") else attention
    return getattr(tf, f"AutoModel{head}").from_config(config, attn_implementation=attention).eval()


def token_rows(lengths, seed=0, **makers):
    """Rows of random ids. Each maker is a function of `(random, length)` that gives one more field."""
    rng = random.Random(seed)
    return [
        {
            "input_ids": [rng.randrange(5, VOCAB) for _ in range(n)],
            **{name: make(rng, n) for name, make in makers.items()},
        }
        for n in lengths
    ]


def random_lengths(number, most=20, seed=0):
    rng = random.Random(seed)
    return [rng.randint(1, most) for _ in range(number)]


def a_class(rng, _):
    return rng.randrange(3)


def tags(rng, length):
    return [rng.choice([0, 1, 2, -100]) for _ in range(length)]


def a_target(rng, _):
    return [rng.randrange(5, VOCAB) for _ in range(rng.randint(1, 9))]


def alone(model, row, **options):
    """The model's outputs for one row, with no padding and no collator."""
    inputs = {"labels" if name == "label" else name: torch.tensor([value]) for name, value in row.items()}
    with torch.no_grad():
        return model(**inputs, **options)


def in_windows(run, ids, context, stride, specials=0):
    """`run(window)` for each token, from the window that has it nearest the middle of a full one.

    Every window has the row's first and last token if `specials` is 1.
    """
    opening, inner, closing = ids[:specials], ids[specials : len(ids) - specials], ids[len(ids) - specials :]
    room = context - 2 * specials
    starts = range(0, max(len(inner) - room, 0) + stride, stride)
    made = {start: run([*opening, *inner[start : start + room], *closing]) for start in starts}
    owners = [min(starts, key=lambda start: abs(start + (room - 1) / 2 - place)) for place in range(len(inner))]
    middle = [made[start][specials + place - start] for place, start in enumerate(owners)]
    return torch.stack([*made[0][:specials], *middle, *made[starts[-1]][len(made[starts[-1]]) - specials :]])


def family_rows(number, seed=0, masks=False):
    """Rows of up to 40 tokens, each of which begins as an earlier one does, to any depth. Some are repeated."""
    rng = random.Random(seed)
    sequences = [[rng.randrange(5, VOCAB - 1) for _ in range(16)]]
    while len(sequences) < number:
        start = (earlier := rng.choice(sequences))[: rng.randint(len(earlier) // 2, len(earlier) + 4)]
        sequences.append([*start, *(rng.randrange(5, VOCAB) for _ in range(rng.choice([0, 2, 5, 9])))][:40])
    rows = [{"input_ids": ids} for ids in rng.sample(sequences, number)]
    for row in rows if masks else ():
        row["completion_mask"] = [int(rng.random() < 0.5) for _ in row["input_ids"]]
    return rows


def choice_rows(number, prefix=0, seed=0):
    """Rows of two to five choices, whose prompts all start with the same `prefix` tokens."""
    rng = random.Random(seed)

    def tokens(length):
        return [rng.randrange(5, VOCAB) for _ in range(length)]

    rows, start = [], tokens(prefix)
    for _ in range(number):
        prompt, choices = (
            start + tokens(rng.randint(3, 12)),
            [tokens(rng.randint(1, 5)) for _ in range(rng.randint(2, 5))],
        )
        rows.append(
            {
                "input_ids": [prompt + choice for choice in choices],
                "completion_mask": [[0] * len(prompt) + [1] * len(choice) for choice in choices],
                "choices": ["x" * rng.randint(1, 20) for _ in choices],
                "label": rng.randrange(len(choices)),
            }
        )
    return rows


@torch.no_grad()
def choice_alone(model, ids, mask):
    """The log-probability of each token that the mask marks, and whether all are the likeliest."""
    ids, mask = torch.tensor(ids, device=model.device), torch.tensor(mask, device=model.device).bool()
    if model.config.is_encoder_decoder:
        logits, targets = model(input_ids=ids[~mask][None], labels=ids[mask][None]).logits[0], ids[mask]
    else:
        logits, targets = model(input_ids=ids[None]).logits[0, :-1][mask[1:]], ids[1:][mask[1:]]
    log_probs = logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]
    return log_probs.cpu(), bool((logits.argmax(-1) == targets).all())


def assert_close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def plain(value):
    """Nested lists and dicts, for comparing with `==`."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, (torch.Tensor, np.ndarray)) else value


class Pooler(nn.Module):
    """A plain module that masks its padding. `hidden` may equal a batch's width, to tempt a guess."""

    def __init__(self, hidden=8):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, hidden), nn.Linear(hidden, 3)

    def forward(self, input_ids, attention_mask=None):
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        states = self.embed(input_ids)
        pooled = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        return {"logits": self.head(pooled), "states": states, "pooled": pooled}


def wide_rows_last(number):
    """Short rows, and ten long ones at the end. Every eighth starts with the id 1."""
    rows = token_rows([*random_lengths(number - 10, 12), *range(35, 45)], labels=lambda *_: 0.0)
    for row in rows[4::8]:
        row["input_ids"] = [1] * 11
    return rows


def leaking_late(_, batch):
    """A step whose leak shows in every wide batch, but in narrow ones only for a row that a check would not pick."""
    ids, lengths = batch["input_ids"], batch["attention_mask"].sum(1)
    leaks = (ids[:, 0] == 1) | (ids.shape[1] > 32)
    return {"logits": torch.where(leaks, ids.shape[1], lengths)[:, None].float()}


def random_nested_rows(seed):
    """Rows of one random schema, and the names of the fields that some rows lack. Floats are exact in float32."""
    rng = random.Random(seed)
    leaves = {
        "int": lambda: rng.randint(-(2**40), 2**40),
        "small": lambda: rng.randrange(100),
        "float": lambda: rng.randint(-400, 400) / 8,
        "bool": lambda: rng.random() < 0.5,
        "str": lambda: rng.choice(["", "a", "NA", "é"]),
    }
    optional = []

    def schema(name, depth):
        if depth < 3 and (depth == 0 or rng.random() < 0.25):
            parts = {
                key: schema(f"{name}.{key}".lstrip("."), depth + 1) for key in rng.sample("abcde", rng.randint(1, 4))
            }
            return lambda first: {key: make(first) for key, make in parts.items()}
        kind, ndim = rng.choice(list(leaves)), rng.randrange(4)
        fixed = [None, *(rng.randint(1, 3) if kind == "float" else None for _ in range(3))]

        def value(first, axis=0):
            if axis == ndim:
                return leaves[kind]()
            return [value(first, axis + 1) for _ in range(fixed[axis] or rng.randint(first, 4))]

        if rng.random() < 0.2:
            optional.append(name)
            return lambda first: value(first) if first or rng.random() < 0.6 else None
        return value

    make = schema("", 0)
    rows = [make(row == 0) for row in range(rng.randint(1, 7))]
    rng.shuffle(rows)
    return rows, optional


def save_classifier(folder, family="bert", **options):
    """A tiny classifier with a real tokenizer, as `save_pretrained` leaves them."""
    model, tokenizer = tiny(family, "ForSequenceClassification", **options), word_tokenizer()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def word_tokenizer(**options):
    """A WordPiece tokenizer that spells every word out, one letter a token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    letters = "abcdefghijklmnopqrstuvwxyz"
    words = [
        "[PAD]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "[UNK]",
        *letters,
        *(f"##{letter}" for letter in letters),
        '"',
        "é",
        ",",
    ]
    backend = Tokenizer(models.WordPiece({word: id_ for id_, word in enumerate(words)}, unk_token="[UNK]"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    specials = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "cls", "sep", "mask", "unk")}
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, **{**specials, **options})


def wav2vec2_frames(config):
    """The lengths function for wav2vec2's frames."""

    def frames(batch):
        lengths = batch["attention_mask"].sum(1)
        for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
            lengths = (lengths - kernel) // stride + 1
        return lengths

    return frames
