"""Each task's right answers, one row at a time. Nothing here uses batchloom or its metric libraries."""

import re
from collections import Counter

import sacrebleu
import torch


def forward(model, encoding):
    with torch.no_grad():
        return model(input_ids=torch.tensor([encoding["input_ids"]]))


def word_tags(model, tokenizer, words, **options):
    encoding = tokenizer(words, is_split_into_words=True, **options)
    best, owners = forward(model, encoding).logits[0].argmax(-1).tolist(), encoding.word_ids()
    return [model.config.id2label[best[owners.index(word)]] if word in owners else "O" for word in range(len(words))]


def spans(tags):
    """An entity starts at a B, or at an I that does not go on from a tag of its type."""
    found = []
    for place, tag in enumerate(tags):
        if tag.startswith("I") and place and tags[place - 1][2:] == tag[2:]:
            found[-1][2] += 1
        elif tag != "O":
            found.append([tag[2:], place, place + 1])
    return list(map(tuple, found))


def entity_scores(guesses, wanted):
    found, true = (
        {(row, *span) for row, tags in enumerate(side) for span in spans(tags)} for side in (guesses, wanted)
    )
    hits = len(found & true)
    return {"f1": 2 * hits / (len(found) + len(true)), "precision": hits / len(found), "recall": hits / len(true)}


def causal_losses(model, ids):
    logits = forward(model, {"input_ids": ids}).logits[0, :-1].double()
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")


def masked_loss(model, masked_rows):
    """Each row is a batch of one, with its masks and labels drawn."""
    with torch.no_grad():
        scored = [(row, int((row["labels"] != -100).sum())) for row in masked_rows]
        return sum(model(**row).loss.item() * size for row, size in scored if size) / sum(size for _, size in scored)


def answer(model, tokenizer, ids, new_tokens, **options):
    ids = torch.tensor([ids])
    made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, **options)[0]
    return tokenizer.decode(made[1 if model.config.is_encoder_decoder else ids.shape[1] :], skip_special_tokens=True)


def _common_length(first, second):
    above = [0] * (len(second) + 1)
    for word in first:
        row = [0]
        for place, other in enumerate(second):
            row.append(above[place] + 1 if word == other else max(row[-1], above[place + 1]))
        above = row
    return above[-1]


def _rouge(guess, wanted, size):
    sides = [re.findall(r"[^\W_]+", text.lower()) for text in (guess, wanted)]
    if size == "L":
        return 2 * _common_length(*sides) / max(sum(map(len, sides)), 1)
    first, second = (Counter(zip(*(words[skip:] for skip in range(size)), strict=False)) for words in sides)
    return 2 * (first & second).total() / max(first.total() + second.total(), 1)


def text_scores(guesses, wanted):
    pairs = list(zip(guesses, wanted, strict=True))
    return {
        "exact_match": sum(guess.strip() == answer.strip() for guess, answer in pairs) / len(pairs),
        **{f"rouge{size}": sum(_rouge(*pair, size) for pair in pairs) / len(pairs) for size in (1, 2, "L")},
        "bleu": sacrebleu.corpus_bleu(guesses, [wanted], smooth_method="none").score / 100,
    }
