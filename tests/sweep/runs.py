"""Runs one model class through batchloom in each way that fits it, and compares with its rows alone."""

import warnings
from dataclasses import dataclass
from functools import partial
from unittest import mock

from transformers.models.auto import modeling_auto

import batchloom as bl
from tests.sweep.reference import (
    NEW_TOKENS,
    TOLERANCE,
    as_choices,
    choice_log_probs,
    difference,
    forward_alone,
    generate_alone,
    make_families,
    make_rows,
    same_tokens,
    token_id,
)
from tests.sweep.shrink import FIRST_WORD, tiny_model

TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "classification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "tagging": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
RIGHT, REFUSED, WRONG, FAILED, NOT_TESTABLE = VERDICTS = ("right", "refused", "wrong", "failed", "not testable")


@dataclass
class Outcome:
    model: str
    task: str
    run: str
    verdict: str
    detail: str = ""
    rung: str | None = None
    warned: bool = False

    def __str__(self):
        rung = f" on the rung '{self.rung}'" if self.rung else ""
        warning = "" if self.verdict != WRONG else ", with a warning" if self.warned else ", with NO warning"
        return f"{self.model} ({self.task}, {self.run}): {self.verdict}{rung}{warning}. {self.detail}".strip()


def all_models():
    """Every `(task, class name)`, with the classes of one family together."""
    pairs = {(task, name) for task, names in TASKS.items() for name in names.values()}
    return sorted(pairs, key=lambda pair: pair[::-1])


def sweep_model(task, name):
    """The outcome of each run of one class."""
    # Merely importing some models makes transformers look for attention kernels on the Hub.
    with warnings.catch_warnings(), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        warnings.simplefilter("ignore")
        try:
            model = tiny_model(name, **({"is_decoder": True} if task == "causal" else {}))
        except Exception as error:
            return [Outcome(name, task, "all", NOT_TESTABLE, f"Cannot be shrunk: {brief(error)}")]
        # Speech models with a plain decoder are listed among the seq2seq ones.
        kind = "causal" if task == "seq2seq" and not model.config.is_encoder_decoder else task
        outcome = partial(Outcome, name, task)
        outcomes = forward_runs(kind, model, outcome)
        if kind in ("causal", "seq2seq"):
            outcomes += [*sharing_runs(kind, model, outcome), *generating_runs(kind, model, outcome)]
        return outcomes


def forward_runs(task, model, outcome):
    objective = {
        "causal": bl.CausalLM(),
        "seq2seq": bl.Seq2Seq(),
        "masked": bl.MaskedLM(0.5, random_share=0, seed=0, mask_id=FIRST_WORD - 1, special_ids=[]),
    }.get(task)
    collator = partial(bl.Collator, pad_id=token_id(model, "pad_token_id"), objective=objective)
    rows = shown = make_rows(task, model)
    if task == "masked":  # A seeded mask depends on the row only, so the reference can be shown the same one.
        batches = [collator()([row]) for row in rows]
        shown = [{name: batch[name][0].tolist() for name in ("input_ids", "labels")} for batch in batches]
    try:
        expected = forward_alone(task, model, shown)
    except Exception as error:
        return [outcome("padded", NOT_TESTABLE, f"Alone: {brief(error)}")]

    def run(keep, **options):
        return bl.evaluate(model, rows, collator(model=model, **options), keep=keep, progress=False)

    def run_unlabelled():
        inputs = [{"input_ids": row["input_ids"]} for row in rows]
        return bl.evaluate(model, inputs, collator(objective=None), keep=["logits"], loss=False, progress=False)

    runs = {"padded": partial(run, ["logits", "loss"])}
    if task not in ("seq2seq", "masked"):  # An unusual loss may make rows run alone, which would hide a leak.
        runs["padded, logits only"] = run_unlabelled
    if objective is not None:  # Without logits to keep, the vocabulary head takes another route.
        runs["padded, loss only"] = partial(run, ["loss"])
    if task == "causal":
        runs["packed"] = partial(run, ["logits", "loss"], pack=True)
        runs["packed, loss only"] = partial(run, ["loss"], pack=True)
    return [judge(outcome, name, call, partial(compare_forward, expected, name)) for name, call in runs.items()]


def sharing_runs(task, model, outcome):
    rows = make_families(task, model)
    try:
        expected = forward_alone(task, model, rows)
    except Exception as error:
        return [outcome("choices", NOT_TESTABLE, f"Alone: {brief(error)}")]

    def run(data, objective, keep):
        collator = bl.Collator(pad_id=token_id(model, "pad_token_id"), objective=objective, model=model)
        # A tree takes several pieces, and a row's choices meet in an encoder's batch.
        return bl.evaluate(model, data, collator, keep=keep, max_tokens=64 if task == "seq2seq" else 12, progress=False)

    def compare_choices(results):
        found = [own for row in results for own in row["token_log_probs"]]
        alone = [choice_log_probs(task, row, own.logits) for row, own in zip(rows, expected, strict=True)]
        gap = max(map(difference, found, alone))
        return WRONG if gap > TOLERANCE else RIGHT, f"Off by: {gap:.0e}."

    choices = partial(run, as_choices(task, rows), bl.Choices(), "token_log_probs")
    outcomes = [judge(outcome, "choices" if task == "seq2seq" else "shared, choices", choices, compare_choices)]
    if task == "causal":
        name, losses = "shared, loss only", partial(run, rows, bl.CausalLM(), "loss")
        outcomes.append(judge(outcome, name, losses, partial(compare_forward, expected, name)))
    return outcomes


def generating_runs(task, model, outcome):
    rows = [row["input_ids"] for row in make_rows(task, model)]
    yield generating_run(model, outcome, "generating", rows)
    if task == "causal":  # Three slots, so that rows take the places of others.
        rows = [max(rows, key=len)[:8] + row[:8] for row in rows[:5]]
        yield generating_run(model, outcome, "generating, common prefix", rows, batch_size=3)


def generating_run(model, outcome, name, prompts, **budget):
    rows = [{"input_ids": ids} for ids in prompts]
    try:
        expected = generate_alone(model, rows)
    except Exception as error:
        return outcome(name, NOT_TESTABLE, f"Alone: {brief(error)}")

    def run():
        collator = bl.Collator(pad_id=token_id(model, "pad_token_id"))
        step = bl.Generate(NEW_TOKENS, do_sample=False, num_beams=1)
        return bl.evaluate(model, rows, collator, step=step, keep=["sequences"], progress=False, **budget)

    return judge(outcome, name, run, partial(compare_tokens, expected))


def judge(outcome, name, run, compare):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", bl.BatchWarning)
        try:
            results = run()
            verdict, detail = compare(results)
        except Exception as error:
            words = "pack=True cannot be used" if "packed" in name else "Choices() needs a causal"
            refused = isinstance(error, bl.BatchError) and words in str(error)
            return outcome(name, REFUSED if refused else FAILED, brief(error))
    warned = any(issubclass(warning.category, bl.BatchWarning) for warning in caught)
    return outcome(name, verdict, detail, results.stats.get("batching"), warned)


def compare_forward(expected, run, results):
    gaps, note = ({}, "") if "logits only" in run else loss_gaps(expected, results)
    if "loss only" not in run:
        gaps["logits"] = largest_gap(results, "logits", [row.logits for row in expected])
    detail = ", ".join(f"{name} {gap:.0e}" for name, gap in gaps.items())
    return WRONG if max(gaps.values()) > TOLERANCE else RIGHT, f"Off by: {detail}. {note}"


def loss_gaps(expected, results):
    gap = largest_gap(results, "loss", [row.cross_entropy for row in expected])
    # A model's own loss may be another: unshifted, summed, or with more terms. That is also a value of the row alone,
    # but how its rows weigh in a total is not defined.
    if any(row.own_loss and difference(row.own_loss, row.cross_entropy) > TOLERANCE for row in expected):
        own_gap = largest_gap(results, "loss", [row.own_loss for row in expected])
        if own_gap < gap:
            return {"row losses": own_gap}, "Compared with its own loss, which is not the plain cross-entropy."
    total = sum(row.cross_entropy * row.scored for row in expected) / sum(row.scored for row in expected)
    return {"row losses": gap, "total loss": difference(results.metrics["loss"], total)}, ""


def largest_gap(results, name, expected):
    return max(difference(row[name], value) for row, value in zip(results, expected, strict=True))


def compare_tokens(expected, results):
    pairs = enumerate(zip(results, expected, strict=True))
    wrong = [number for number, (row, alone) in pairs if not same_tokens(row["sequences"].tolist(), *alone)]
    return (WRONG, f"Other tokens in rows {wrong}.") if wrong else (RIGHT, "")


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
