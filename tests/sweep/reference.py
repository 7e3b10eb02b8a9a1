"""Rows for a task, and what the plain model gives for each alone. Nothing here uses batchloom."""

import inspect
import random
from dataclasses import dataclass

import torch

from tests.sweep.shrink import CLASSES, FIRST_WORD, VOCAB

LENGTHS = [9, 4, 17, 6, 12, 5, 17, 8]
TARGET_LENGTHS = [3, 7, 5, 9, 2, 6, 4, 7]
NEW_TOKENS = 8
# As a share of the largest value. Rounding in float32 stays well under this, and leaks are far above it.
TOLERANCE = 1e-4


class NotTestableError(Exception):
    pass


@dataclass
class Alone:
    logits: torch.Tensor
    cross_entropy: float
    scored: int
    own_loss: float | None


def token_id(model, name):
    configs = (model.config, model.config.get_text_config(decoder=True))
    return next((id_ for config in configs if (id_ := getattr(config, name, None)) is not None), None)


def make_rows(task, model):
    rng = random.Random(0)

    def words(length):
        return [rng.randrange(FIRST_WORD, VOCAB) for _ in range(length)]

    rows = [{"input_ids": words(length)} for length in LENGTHS]
    for row, target_length in zip(rows, TARGET_LENGTHS, strict=True):
        if task == "seq2seq":
            row["labels"] = words(target_length)
        elif task == "tagging":
            row["labels"] = [rng.choice([*range(CLASSES), -100]) for _ in row["input_ids"][1:]] + [0]
        elif task == "classification":
            row["labels"] = rng.randrange(CLASSES)
            if model.config.is_encoder_decoder:  # These classify at the end token.
                row["input_ids"][-1] = token_id(model, "eos_token_id")
    return rows


def make_families(task, model):
    """Rows with a common start, which then part in twos at several depths. An encoder gets each input twice."""
    rows = make_rows(task, model)
    start = rows[0]["input_ids"][:3]
    for first, second in zip(rows[::2], rows[1::2], strict=True):
        if task == "seq2seq":
            second["input_ids"] = first["input_ids"]
        else:
            first["input_ids"][:3] = start
            second["input_ids"] = first["input_ids"][:-3] + second["input_ids"][:3]
    return rows


def as_choices(task, rows):
    """Every two rows as one row's choices. The last three tokens, or the labels, are scored."""
    parts = [
        (row["input_ids"], row["labels"]) if task == "seq2seq" else (row["input_ids"][:-3], row["input_ids"][-3:])
        for row in rows
    ]
    return [
        {
            "input_ids": [prompt + scored for prompt, scored in pair],
            "completion_mask": [[0] * len(prompt) + [1] * len(scored) for prompt, scored in pair],
        }
        for pair in zip(parts[::2], parts[1::2], strict=True)
    ]


def choice_log_probs(task, row, logits):
    logits, targets = (logits, row["labels"]) if task == "seq2seq" else (logits[-4:-1], row["input_ids"][-3:])
    return logits.double().log_softmax(-1)[range(len(targets)), targets]


def difference(found, expected):
    """The largest gap, as a share of the largest expected value. Infinite if the shapes differ or one is NaN."""
    found, expected = (torch.as_tensor(value, dtype=torch.float64) for value in (found, expected))
    if found.shape != expected.shape:
        return float("inf")
    # Some models rule a token out with a huge negative logit, which must not set the scale.
    scale = expected.where(expected > -1e4, 0).abs().max()
    gaps = (found - expected).abs().where(found != expected, 0)
    return float((gaps.max() / scale.clamp(min=1e-12)).nan_to_num(float("inf"), float("inf")))


def inputs_of(model, row):
    inputs = {name: torch.tensor([value]) for name, value in row.items()}
    if "attention_mask" in inspect.signature(model.forward).parameters:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    return inputs


@torch.no_grad()
def forward_alone(task, model, rows):
    def run(row):
        inputs = inputs_of(model, {"labels": row["input_ids"], **row})
        if task == "seq2seq" and hasattr(model, "prepare_decoder_input_ids_from_labels"):  # FSMT makes none itself.
            inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels=inputs["labels"].clone())
        return model(**inputs)

    found = []
    for row in rows:
        outputs = run(row)
        logits, labels = outputs.logits[0], torch.tensor(row.get("labels", row["input_ids"]))
        scores, targets = (logits[:-1], labels[1:]) if task == "causal" else (logits, labels)
        loss = torch.nn.functional.cross_entropy(scores.double(), targets)
        if not loss.isfinite():
            raise NotTestableError("its loss is not finite")
        own_loss = None if outputs.get("loss") is None else float(outputs.loss.mean())
        found.append(Alone(logits, float(loss), int((targets != -100).sum()), own_loss))

    lengths = [len(row["input_ids"]) for row in rows]
    longest, shortest = lengths.index(max(lengths)), lengths.index(min(lengths))
    if not torch.equal(run(rows[longest]).logits[0], found[longest].logits):
        raise NotTestableError("it is random in eval mode")
    # A model whose last output ignores its first token would pass, whatever leaked into it.
    first, *rest = rows[shortest]["input_ids"]
    changed = run({**rows[shortest], "input_ids": [FIRST_WORD + (first == FIRST_WORD), *rest]}).logits[0]
    last = slice(-1, None) if changed.ndim > 1 else slice(None)
    if difference(changed[last], found[shortest].logits[last]) < 10 * TOLERANCE:
        raise NotTestableError("its first token hardly matters")
    return found


@torch.no_grad()
def generate_alone(model, rows):
    """Each row's new tokens, and the scores from which each was chosen."""
    found = []
    for row in rows:
        made = model.generate(
            **inputs_of(model, row),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            num_beams=1,
            return_dict_in_generate=True,
            output_scores=True,
        )
        found.append((made.sequences[0, -len(made.scores) :].tolist(), torch.cat(made.scores)))
    return found


def same_tokens(found, expected, scores):
    """Whether the tokens are equal, or part ways at a tie that rounding could decide."""
    for token, expected_token, step in zip(found, expected, scores, strict=False):
        if token != expected_token:
            scale = step.where(step > -1e4, 0).abs().max()
            return 0 <= token < len(step) and bool(step[expected_token] - step[token] <= TOLERANCE * scale)
    return len(found) == len(expected)
