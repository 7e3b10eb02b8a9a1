"""Kinds of work to draw from: a model, what its rows hold, and what one row gives when it runs alone.

The references here use transformers and torch only.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch.nn import functional

import batchloom as bl
from tests.support import VOCAB, Pooler, alone, tiny

IGNORE = -100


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
    has_loss: bool = True
    truncates: bool = True


@functools.cache
def model_of(family, head="", attention="sdpa", options=()):
    torch.manual_seed(0)
    return Pooler().eval() if family == "plain" else tiny(family, head, attention, **dict(options))


def random_ids(rng, length):
    return [rng.randrange(5, VOCAB) for _ in range(length)]


def ignoring(rng, labels):
    share = rng.choice([0, 0.3, 0.3, 1])
    return [IGNORE if rng.random() < share else label for label in labels]


def by_class(logits, labels):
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


def forward(model, row, without=("label", "labels", "completion_mask")):
    inputs = {name: value for name, value in row.items() if name not in without}
    outputs = alone(model, inputs, output_hidden_states=True, output_attentions=True)
    return {
        name: value[0] if torch.is_tensor(value) else [layer[0] for layer in value if layer is not None]
        for name, value in outputs.items()
        if name != "loss" and (torch.is_tensor(value) or name.endswith(("hidden_states", "attentions")))
    }


def a_model(rng, families, head, **options):
    family, attention = rng.choice(families), rng.choice(["sdpa", "eager"])
    inner = ["hidden_states", *["attentions"] * (attention == "eager")]
    return (family, head, attention, tuple(options.items())), inner


def classify(rng):
    problem = rng.choice(["single_label_classification"] * 2 + ["multi_label_classification", "regression"])
    families = ["bert", "roberta", "distilbert", "gpt2", "llama"]
    classes = 1 if problem == "regression" else 3
    model, inner = a_model(rng, families, "ForSequenceClassification", num_labels=classes, problem_type=problem)

    def fields(rng, _):
        if problem == "regression":
            return {"label": rng.choice([rng.randint(-16, 16) / 8, -100.0])}
        if problem == "multi_label_classification":
            return {"label": [float(rng.randrange(2)) for _ in range(3)]}
        return {"label": rng.choice([0, 1, 2, 0, 1, 2, IGNORE])}

    def reference(model, row, _):
        found = forward(model, row)
        if problem == "single_label_classification":
            return found | by_class(found["logits"], row["label"])
        formula = functional.mse_loss if problem == "regression" else functional.binary_cross_entropy_with_logits
        wanted = torch.tensor(row["label"], dtype=torch.float64).view(-1)
        return found | {"loss": (float(formula(found["logits"].double(), wanted, reduction="sum")), classes)}

    return Task(model, fields, reference, ["logits", *inner], classes=3 if problem.startswith("single") else None)


def tag(rng):
    model, inner = a_model(rng, ["bert", "roberta", "distilbert", "gpt2"], "ForTokenClassification", num_labels=3)

    def fields(rng, length):
        return {"labels": ignoring(rng, [rng.randrange(3) for _ in range(length)])}

    def reference(model, row, _):
        found = forward(model, row)
        return found | by_class(found["logits"], row["labels"])

    return Task(model, fields, reference, ["logits", *inner], classes=3)


def tag_in_windows(rng):
    task, context = tag(rng), rng.randint(4, 12)
    stride = rng.randint(max(context // 3, 1), context - 1)

    def reference(model, row, _):
        ids, logits = row["input_ids"], []
        last = max(math.ceil((len(ids) - context) / stride), 0)
        for token in range(len(ids)):
            start = min(max((token - (context - stride + 1) // 2) // stride, 0), last) * stride
            logits.append(alone(model, {"input_ids": ids[start : start + context]}).logits[0, token - start])
        return {"logits": torch.stack(logits)} | by_class(torch.stack(logits), row["labels"])

    window = {"context": context, "stride": stride}
    return replace(task, reference=reference, outputs=["logits"], options=window, most_rows=6)


def embed(rng):
    model, inner = a_model(rng, ["bert"], "")

    def fields(rng, length):
        mask = [1, *(int(rng.random() < 0.8) for _ in range(length - 1))]
        return {"token_type_ids": [rng.randrange(2) for _ in range(length)], "attention_mask": mask}

    outputs = ["last_hidden_state", "pooler_output", *inner]
    return Task(model, fields, lambda model, row, _: forward(model, row), outputs, has_loss=False)


def choose(rng):
    def fields(rng, length):
        choices = [random_ids(rng, rng.randint(1, length)) for _ in range(rng.randint(2, 3))]
        return {"input_ids": choices, "label": rng.randrange(len(choices))}

    def reference(model, row, _):
        logits = torch.cat([alone(model, {"input_ids": [ids]}).logits[0] for ids in row["input_ids"]])
        return {"logits": logits} | by_class(logits, row["label"])

    model = (rng.choice(["bert", "distilbert"]), "ForMultipleChoice")
    return Task(model, fields, reference, ["logits"], classes=3, most_rows=8)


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
        found = {name: value[0] for name, value in outputs.items()} | by_class(outputs["logits"], row["label"])
        length = len(row["input_ids"])
        return found | ({"loss": (float(found["logits"].square().sum()) * length, length)} if own_loss else {})

    options = {**rng.choice([{}, {"step": _pool}]), **({"loss": _weighted_loss} if own_loss else {})}
    most_rows = rng.choice([20] * 8 + [300] * 6 + [2500] * 2 + [9000])
    fields, outputs = lambda rng, _: {"label": rng.choice([0, 1, 2, IGNORE])}, ["logits", "states", "pooled"]
    return Task(("plain",), fields, reference, outputs, {}, options, classes=3, lengths=(0, 9), most_rows=most_rows)


def _pass_messages(model, x, edge_index, graph):
    states = model(x[:, None], torch.ones_like(x[:, None]))["pooled"]
    nodes = states.index_add(0, edge_index[1], states[edge_index[0]].tanh())
    logits = nodes.new_zeros(int(graph.max()) + 1, 3).index_add(0, graph, nodes[:, :3])
    return {"nodes": nodes, "edges": (nodes[edge_index[0]] - nodes[edge_index[1]]).sum(1), "logits": logits}


def _graph_step(model, batch):
    return _pass_messages(model, batch["x"], batch["edge_index"], batch["graph"])


def join(rng):
    """Graphs, with an output for each node, each edge and each row."""

    def fields(rng, length):
        edges = rng.choice([1, length, rng.randint(1, 9)])
        ends = [[rng.randrange(length) for _ in range(edges)] for _ in range(2)]
        return {"x": random_ids(rng, length), "edge_index": ends, "label": rng.randrange(3)}

    @torch.no_grad()
    def reference(model, row, _):
        x = torch.tensor(row["x"])
        found = _pass_messages(model, x, torch.tensor(row["edge_index"]), torch.zeros_like(x))
        return found | {"logits": found["logits"][0]} | by_class(found["logits"], row["label"])

    joined = {"x": bl.Field(join="concat", index="graph"), "edge_index": bl.Field(join="concat", axis=1, offset_by="x")}
    outputs, step = ["nodes", "edges", "logits"], {"step": _graph_step}
    return Task(("plain",), fields, reference, outputs, {"fields": joined}, step, (), 3, (1, 9), 30, truncates=False)
