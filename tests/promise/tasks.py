"""Kinds of work to draw from: a model, what its rows hold, and what one row gives when it runs alone.

The references use transformers and torch only. The two that are random by design, hidden tokens and samples, take
their randomness from batchloom on a batch of that one row.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.nn import functional

import batchloom as bl
from tests.support import VOCAB, Pooler, a_target, alone, tiny

IGNORE = -100
END_TOKENS = list(range(2, VOCAB, 5))


@dataclass
class Task:
    """`reference(model, row, row_id)` gives each name in `outputs`, and `loss` as a `(sum, weight)` pair."""

    model: tuple
    fields: Callable  # Of (random, length): the row's fields besides `input_ids`.
    reference: Callable
    outputs: list
    collator: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    per_token: tuple = ("input_ids", "attention_mask", "token_type_ids", "labels", "completion_mask")
    classes: int | None = None  # Where the reference also gives `guesses` and `wanted`, for an accuracy.
    lengths: tuple = (1, 24)
    most_rows: int = 14
    packs: bool = False


@functools.cache
def model_of(family, head="", attention="sdpa", options=()):
    torch.manual_seed(0)
    return Pooler().eval() if family == "plain" else tiny(family, head, attention, **dict(options))


def _ids(rng, length):
    return [rng.randrange(5, VOCAB) for _ in range(length)]


def _ignoring(rng, labels):
    share = rng.choice([0, 0.3, 0.3, 1])
    return [IGNORE if rng.random() < share else label for label in labels]


def _by_class(logits, labels):
    logits, labels = logits.reshape(-1, logits.shape[-1]).double(), torch.as_tensor(labels, dtype=torch.int64).view(-1)
    logits, labels = logits[labels != IGNORE], labels[labels != IGNORE]
    chosen = logits.log_softmax(-1)[range(len(labels)), labels]
    return {
        "loss": (-float(chosen.sum()), len(labels)),
        "log_prob": chosen.sum(),
        "token_log_probs": chosen,
        "guesses": logits.argmax(-1),
        "wanted": labels,
    }


def _forward(model, row, without=("label", "labels", "completion_mask")):
    inputs = {name: value for name, value in row.items() if name not in without}
    eager = model.config._attn_implementation == "eager"  # noqa: SLF001
    outputs = alone(model, inputs, output_hidden_states=True, output_attentions=eager)
    return {
        name: value[0] if torch.is_tensor(value) else [layer[0] for layer in value]
        for name, value in outputs.items()
        if name != "loss" and (torch.is_tensor(value) or name.endswith(("hidden_states", "attentions")))
    }


def _encoder(rng, families, head, **options):
    family, attention = rng.choice(families), rng.choice(["sdpa", "eager"])
    inner = ["hidden_states", *["attentions"] * (attention == "eager")]
    return (family, head, attention, tuple(options.items())), inner


def classify(rng):
    problem = rng.choice(["single_label_classification"] * 2 + ["multi_label_classification", "regression"])
    families = ["bert", "roberta", "distilbert", "gpt2", "llama"]
    classes = 1 if problem == "regression" else 3
    model, inner = _encoder(rng, families, "ForSequenceClassification", num_labels=classes, problem_type=problem)

    def fields(rng, _):
        if problem == "regression":
            return {"label": rng.choice([rng.randint(-16, 16) / 8, -100.0])}
        if problem == "multi_label_classification":
            return {"label": [float(rng.randrange(2)) for _ in range(3)]}
        return {"label": rng.choice([0, 1, 2, 0, 1, 2, IGNORE])}

    def reference(model, row, _):
        found = _forward(model, row)
        if problem == "single_label_classification":
            return found | _by_class(found["logits"], row["label"])
        formula = functional.mse_loss if problem == "regression" else functional.binary_cross_entropy_with_logits
        wanted = torch.tensor(row["label"], dtype=torch.float64).view(-1)
        return found | {"loss": (float(formula(found["logits"].double(), wanted, reduction="sum")), classes)}

    return Task(model, fields, reference, ["logits", *inner], classes=3 if problem.startswith("single") else None)


def tag(rng):
    model, inner = _encoder(rng, ["bert", "roberta", "distilbert", "gpt2"], "ForTokenClassification", num_labels=3)

    def fields(rng, length):
        return {"labels": _ignoring(rng, [rng.randrange(3) for _ in range(length)])}

    def reference(model, row, _):
        found = _forward(model, row)
        return found | _by_class(found["logits"], row["labels"])

    return Task(model, fields, reference, ["logits", *inner], classes=3)


def embed(rng):
    model, inner = _encoder(rng, ["bert"], "")

    def fields(rng, length):
        mask = [1, *(int(rng.random() < 0.8) for _ in range(length - 1))]
        return {"token_type_ids": [rng.randrange(2) for _ in range(length)], "attention_mask": mask}

    return Task(
        model, fields, lambda model, row, _: _forward(model, row), ["last_hidden_state", "pooler_output", *inner]
    )


def choose(rng):
    def fields(rng, length):
        choices = [_ids(rng, rng.randint(1, length)) for _ in range(rng.randint(2, 3))]
        return {"input_ids": choices, "label": rng.randrange(len(choices))}

    def reference(model, row, _):
        logits = torch.cat([alone(model, {"input_ids": [ids]}).logits[0] for ids in row["input_ids"]])
        return {"logits": logits} | _by_class(logits, row["label"])

    model = (rng.choice(["bert", "distilbert"]), "ForMultipleChoice")
    return Task(model, fields, reference, ["logits"], classes=3, most_rows=8)


def _labels_of_next_tokens(row):
    labels, scored = row.get("labels", row["input_ids"]), row.get("completion_mask", [1] * len(row["input_ids"]))
    return [label if counts else IGNORE for label, counts in zip(labels[1:], scored[1:], strict=True)]


def _causal_fields(rng):
    return rng.choice(
        [
            lambda rng, length: {},
            lambda rng, length: {"labels": _ignoring(rng, _ids(rng, length))},
            lambda rng, length: {"completion_mask": [int(rng.random() < 0.6) for _ in range(length)]},
        ]
    )


def causal(rng):
    model, inner = _encoder(rng, ["gpt2", "gpt2", "llama", "llama", "mixtral"], "ForCausalLM")

    def reference(model, row, _):
        found = _forward(model, row)
        return found | _by_class(found["logits"][:-1], _labels_of_next_tokens(row))

    outputs, collator = ["log_prob", "token_log_probs", "logits", *inner], {"objective": bl.CausalLM()}
    return Task(model, _causal_fields(rng), reference, outputs, collator, classes=VOCAB, packs=True)


def slide(rng):
    context = rng.randint(4, 12)
    stride = rng.randint(max(context // 3, 1), context - 1)

    def reference(model, row, _):
        ids = row["input_ids"]
        starts = [max(math.ceil((token + 1 - context) / stride), 0) * stride for token in range(1, len(ids))]
        seen = {start: alone(model, {"input_ids": ids[start : start + context]}).logits[0] for start in set(starts)}
        logits = [seen[start][before - start] for before, start in enumerate(starts)]
        return _by_class(torch.stack(logits) if logits else torch.zeros(0, VOCAB), _labels_of_next_tokens(row))

    model, window = (rng.choice(["gpt2", "llama"]), "ForCausalLM"), {"context": context, "stride": stride}
    outputs, collator = ["log_prob", "token_log_probs"], {"objective": bl.CausalLM()}
    return Task(model, _causal_fields(rng), reference, outputs, collator, window, most_rows=6, packs=True)


def unmask(rng):
    family, vocabulary = rng.choice(["bert", "roberta", "distilbert", "xlnet"]), {"mask_id": 3, "special_ids": [5, 6]}
    if family == "xlnet":
        model, objective = (family, "ForCausalLM"), bl.PermutationLM(0.4, seed=rng.randrange(9), **vocabulary)
    else:
        model, objective = (
            (family, "ForMaskedLM"),
            bl.MaskedLM(0.4, seed=rng.randrange(9), vocab_size=VOCAB, **vocabulary),
        )

    def reference(model, row, _):
        hidden = {name: value[0].tolist() for name, value in bl.collate([row], objective=objective).items()}
        logits = alone(model, {name: value for name, value in hidden.items() if name != "labels"}).logits[0]
        return {"logits": logits} | _by_class(logits, hidden["labels"])

    outputs = ["log_prob", "token_log_probs", "logits"]
    return Task(model, lambda rng, _: {}, reference, outputs, {"objective": objective}, classes=VOCAB)


def translate(rng):
    def fields(rng, length):
        return {"labels": _ignoring(rng, _ids(rng, rng.choice([length, rng.randint(1, 9)])))}

    def reference(model, row, _):
        found = _forward(model, row, without=())
        return found | _by_class(found["logits"], row["labels"])

    model = (rng.choice(["t5", "bart"]), "ForSeq2SeqLM", "eager")
    outputs = ["token_log_probs", "logits", "encoder_last_hidden_state", "cross_attentions", "decoder_hidden_states"]
    return Task(model, fields, reference, outputs, {"objective": bl.Seq2Seq()}, classes=VOCAB, most_rows=10)


def generate(rng):
    family = rng.choice(["gpt2", "llama", "t5", "bart"])
    decoding = rng.choice([{}, {}, {"num_beams": 2}, {"repetition_penalty": 2.0}, {"do_sample": True, "top_k": 8}])
    options = {"max_new_tokens": rng.randint(1, 4), "eos_token_id": END_TOKENS, **decoding}

    def reference(model, row, row_id):
        if "do_sample" in options:
            batch = bl.collate([row])
            batch.row_ids = [row_id]
            return {"sequences": bl.Generate(**options)(model, batch)["sequences"][0]}
        ids = torch.tensor([row["input_ids"]])
        made = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0]
        return {"sequences": made[1 if model.config.is_encoder_decoder else ids.shape[1] :]}

    is_seq2seq = family in ("t5", "bart")
    model, step = (family, "ForSeq2SeqLM" if is_seq2seq else "ForCausalLM"), {"step": bl.Generate(**options)}
    fields = (lambda rng, length: {"labels": a_target(rng, length)}) if is_seq2seq else (lambda rng, _: {})
    collator = {"objective": bl.Seq2Seq()} if is_seq2seq else {}
    return Task(model, fields, reference, ["sequences"], collator, step, most_rows=5)


def _pool(model, batch):
    return model(batch["input_ids"], batch["attention_mask"])


def _weighted_loss(outputs, batch):
    weights = batch["attention_mask"].sum(1)
    return outputs["logits"].square().sum(1) * weights, weights


def pool(rng):
    """A plain module. It takes empty rows, and is cheap enough for data that spans several windows and blocks."""
    own_loss = rng.random() < 0.4

    def reference(model, row, _):
        with torch.no_grad():
            outputs = model(torch.tensor([row["input_ids"]], dtype=torch.int64))
        found = {name: value[0] for name, value in outputs.items()} | _by_class(outputs["logits"], row["label"])
        length = len(row["input_ids"])
        return found | ({"loss": (float(found["logits"].square().sum()) * length, length)} if own_loss else {})

    options = {**rng.choice([{}, {"step": _pool}]), **({"loss": _weighted_loss} if own_loss else {})}
    most_rows = rng.choice([20] * 8 + [300] * 6 + [2500] * 2 + [9000])
    fields, outputs = lambda rng, _: {"label": rng.choice([0, 1, 2, IGNORE])}, ["logits", "states", "pooled"]
    return Task(("plain",), fields, reference, outputs, {}, options, classes=3, lengths=(0, 9), most_rows=most_rows)


TASKS = [classify, classify, tag, embed, choose, causal, causal, slide, unmask, translate, generate, pool, pool]
