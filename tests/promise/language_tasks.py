"""Language-model tasks. Hidden tokens and samples are random by design, so their references take the randomness from
batchloom, on a batch of that one row.
"""

import math

import pytest
import torch

import batchloom as bl
from tests.promise.tasks import IGNORE, Task, a_model, by_class, forward, ignoring, random_ids
from tests.support import VOCAB, a_target, alone

END_TOKENS = list(range(2, VOCAB, 5))


def labels_of_next_tokens(row):
    labels, scored = row.get("labels", row["input_ids"]), row.get("completion_mask", [1] * len(row["input_ids"]))
    return [label if counts else IGNORE for label, counts in zip(labels[1:], scored[1:], strict=True)]


def _causal_fields(rng):
    return rng.choice(
        [
            lambda rng, length: {},
            lambda rng, length: {"labels": ignoring(rng, random_ids(rng, length))},
            lambda rng, length: {"completion_mask": [int(rng.random() < 0.6) for _ in range(length)]},
        ]
    )


def causal(rng):
    model, inner = a_model(rng, ["gpt2", "gpt2", "llama", "llama", "mixtral"], "ForCausalLM")

    def reference(model, row, _):
        found = forward(model, row)
        return found | by_class(found["logits"][:-1], labels_of_next_tokens(row))

    outputs, collator = ["log_prob", "token_log_probs", "logits", *inner], {"objective": bl.CausalLM()}
    return Task(model, _causal_fields(rng), reference, outputs, collator, classes=VOCAB, packs=True)


def share(rng):
    """Rows made of two tokens, which have prefixes in common at every depth."""
    model, others = a_model(rng, ["gpt2", "llama", "mixtral"], "ForCausalLM")[0], _causal_fields(rng)

    def fields(rng, length):
        return {"input_ids": rng.choices([5, 6], [6, 1], k=length), **others(rng, length)}

    def reference(model, row, _):
        return by_class(forward(model, row)["logits"][:-1], labels_of_next_tokens(row))

    outputs, collator = ["log_prob", "token_log_probs"], {"objective": bl.CausalLM()}
    return Task(model, fields, reference, outputs, collator, most_rows=30, packs=True)


def score_choices(rng):
    """Prompts with prefixes in common, and choices that start alike. No two are the same, which would be a tie."""
    family = rng.choice(["gpt2", "llama", "mixtral", "t5", "bart"])
    is_seq2seq = family in ("t5", "bart")

    def fields(rng, length):
        prompt, ends = rng.choices([5, 6], [6, 1], k=length), rng.sample(range(7, VOCAB), rng.randint(1, 4))
        choices = [[*rng.choices([5, 6], k=rng.randrange(3)), end] for end in ends]
        masks = [[0] * length + [1] * len(own) for own in choices]
        label = rng.randrange(len(choices))
        return {"input_ids": [prompt + own for own in choices], "completion_mask": masks, "label": label}

    def reference(model, row, _):
        start, found = row["completion_mask"][0].index(1), []
        for ids in row["input_ids"]:
            if is_seq2seq:
                logits = alone(model, {"input_ids": ids[:start], "labels": ids[start:]}).logits[0]
            else:
                logits = alone(model, {"input_ids": ids}).logits[0, start - 1 : -1]
            found.append(by_class(logits, ids[start:]))
        totals = torch.stack([own["log_prob"] for own in found])
        return {
            "log_prob": totals,
            "token_log_probs": [own["token_log_probs"] for own in found],
            "is_greedy": [torch.equal(own["guesses"], own["wanted"]) for own in found],
            "prediction": totals.argmax(),
            "is_right": totals.argmax() == row["label"],
        }

    model, collator = (family, "ForSeq2SeqLM" if is_seq2seq else "ForCausalLM"), {"objective": bl.Choices()}
    outputs, options = ["log_prob", "token_log_probs", "is_greedy", "prediction"], {"share": rng.choice([None, False])}
    return Task(model, fields, reference, outputs, collator, options, lengths=(1, 16), has_loss=False, truncates=False)


def slide(rng):
    context = rng.randint(4, 12)
    stride = rng.randint(max(context // 3, 1), context - 1)

    def reference(model, row, _):
        ids = row["input_ids"]
        starts = [max(math.ceil((token + 1 - context) / stride), 0) * stride for token in range(1, len(ids))]
        seen = {start: alone(model, {"input_ids": ids[start : start + context]}).logits[0] for start in set(starts)}
        logits = [seen[start][before - start] for before, start in enumerate(starts)]
        return by_class(torch.stack(logits) if logits else torch.zeros(0, VOCAB), labels_of_next_tokens(row))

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
        return {"logits": logits} | by_class(logits, hidden["labels"])

    outputs = ["log_prob", "token_log_probs", "logits"]
    return Task(model, lambda rng, _: {}, reference, outputs, {"objective": objective}, classes=VOCAB)


def translate(rng):
    def fields(rng, length):
        return {"labels": ignoring(rng, random_ids(rng, rng.choice([length, rng.randint(1, 9)])))}

    def reference(model, row, _):
        found = forward(model, row, without=())
        return found | by_class(found["logits"], row["labels"])

    model = (rng.choice(["t5", "bart"]), "ForSeq2SeqLM", "eager")
    outputs = ["token_log_probs", "logits", "encoder_last_hidden_state", "cross_attentions", "decoder_hidden_states"]
    return Task(model, fields, reference, outputs, {"objective": bl.Seq2Seq()}, classes=VOCAB, most_rows=10)


def generated(model, ids, options):
    made = model.generate(
        ids, attention_mask=torch.ones_like(ids), output_scores=True, return_dict_in_generate=True, **options
    )
    if "num_beams" not in options and (torch.cat(made.scores).topk(2).values.diff().abs() < 2e-6).any():
        pytest.skip("two tokens are within rounding of each other, so either is right")
    return made.sequences[0]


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
        made = generated(model, ids, options)
        return {"sequences": made[1 if model.config.is_encoder_decoder else ids.shape[1] :]}

    is_seq2seq = family in ("t5", "bart")
    model, step = (family, "ForSeq2SeqLM" if is_seq2seq else "ForCausalLM"), {"step": bl.Generate(**options)}
    fields = (lambda rng, length: {"labels": a_target(rng, length)}) if is_seq2seq else (lambda rng, _: {})
    collator = {"objective": bl.Seq2Seq()} if is_seq2seq else {}
    return Task(model, fields, reference, ["sequences"], collator, step, most_rows=5, has_loss=False)


def decode(rng):
    """Prompts with prefixes in common, and answers that end at different times, so that rows leave and join."""
    rules = [{}, {"repetition_penalty": 2.0}, {"no_repeat_ngram_size": 2}, {"min_new_tokens": 3}, {"min_length": 9}]
    options = {"max_new_tokens": rng.randint(2, 8), "eos_token_id": END_TOKENS, **rng.choice(rules)}

    def fields(rng, length):
        return {"input_ids": [*rng.choices([5, 6], [6, 1], k=length - 1), *random_ids(rng, 1)]}

    def reference(model, row, _):
        ids = torch.tensor([row["input_ids"]])
        made = generated(model, ids, options)
        new, logits = made[ids.shape[1] :], alone(model, {"input_ids": made.tolist()}).logits[0, ids.shape[1] - 1 : -1]
        scores = {name: by_class(logits, new)[name] for name in ("log_prob", "token_log_probs")}
        return scores | {"sequences": new, "finished": int(new[-1]) in END_TOKENS}

    model = a_model(rng, ["gpt2", "llama", "mixtral"], "ForCausalLM")[0]
    outputs, step = ["sequences", "finished", "log_prob", "token_log_probs"], {"step": bl.Generate(**options)}
    return Task(model, fields, reference, outputs, {}, step, most_rows=8, has_loss=False)


LANGUAGE_TASKS = [causal, causal, share, score_choices, slide, unmask, translate, generate, decode]
