"""How near a generated text is to its references: ROUGE and BLEU."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable

import numpy as np
import torch

from batchloom.core.layout import Array

ROUGES = ("rouge1", "rouge2", "rougeL")


def rouge_scores(guess: str, references: list[str]) -> dict[str, float]:
    from torchmetrics.functional.text import rouge_score

    scores = rouge_score([guess], [references], normalizer=_words_only, rouge_keys=ROUGES)
    return {name: float(scores[f"{name}_fmeasure"]) for name in ROUGES}


def _words_only(text: str) -> str:
    """As ROUGE's own, but for every script: it keeps only a to z and digits, and would score Greek as empty."""

    def spell(mark: str) -> str:
        if unicodedata.category(mark)[0] not in "LM" and not mark.isdecimal():
            return " "
        return f" {mark} " if "\u3040" <= mark <= "\u9fff" else mark  # Chinese and Japanese have no spaces.

    return "".join(map(spell, text.lower()))


def bleu_counts(rows: Iterable[tuple[list[str], list[str]]]) -> Array:
    """For each row's guesses and references: their lengths, and of 1 to 4 words the n-grams that match and all."""
    from torchmetrics.text import SacreBLEUScore

    metric, found = SacreBLEUScore(), []
    for guesses, references in rows:
        metric.reset()
        metric.update(guesses, [references] * len(guesses))
        counts = metric.preds_len, metric.target_len, metric.numerator, metric.denominator
        found.append(torch.hstack(counts).tolist())
    return np.array(found)


def bleu(length: Array, reference_length: Array, *grams: Array) -> Array:
    """From the totals of `bleu_counts`."""
    matching, every = np.array(grams[:4]), np.array(grams[4:])
    brevity = np.exp(np.minimum(1 - reference_length / length, 0))
    return np.where(matching.all(0), brevity * np.exp(np.log(matching / every).mean(0)), 0)
