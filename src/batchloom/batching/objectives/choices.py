"""Choosing the likeliest of several continuations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from batchloom.batching.batch import Batch
from batchloom.batching.names import COMPLETION, IDS, IGNORE, LABEL_ALIASES, LABELS
from batchloom.batching.objectives.base import Objective
from batchloom.core.errors import BatchError, ShapeError, count
from batchloom.core.layout import Ints

_NO_LABEL = (-1, IGNORE)


class Choices(Objective):
    """Scores each of a row's choices by a language model's log-probability. Rows may have any number of them.

        rows = encode([{"prompt": "2 + 2 =", "choices": ["3", "4"], "label": 1}], tokenizer)
        results = evaluate(model, rows, Collator(tokenizer, objective=Choices()), keep=["log_prob", "prediction"])

    A row has `input_ids` and a `completion_mask` for each choice, as `encode` makes them, and perhaps the index of the
    right one as its `label`. A batch has the shape `(rows, choices, tokens)`. An encoder-decoder model gets the tokens
    that are not scored as its input.
    """

    meta_fields = ("choices", "chosen", "rejected")
    read_fields = (COMPLETION,)

    def __call__(self, batch: Batch) -> Batch:
        ids, mask = batch.placed(IDS), batch.placed(COMPLETION)
        for name, found in ((IDS, ids), (COMPLETION, mask)):
            if found is None or found[0].ndim != 3 or (name == IDS and found[0].is_floating_point()):
                raise BatchError(
                    "Choices needs one list of whole numbers for each choice of a row; the batch has the fields "
                    f"{list(batch)} and the meta fields {list(batch.meta)}. "
                    "Make the rows with encode(), from the columns 'prompt' and 'choices'.",
                    field=name,
                )
        assert ids is not None and mask is not None
        real, choices = ids[1].mask(), ids[1].layout.shapes[:, 0]
        if mask[0].shape != real.shape or (mask[1].mask() != real).any():
            own, theirs = ([list(map(len, row)) for row in found[1].values(found[0])] for found in (mask, ids))
            position = next((row for row in range(len(own)) if own[row] != theirs[row]), 0)
            problem = f"has lists of the lengths {own[position]}, but input_ids has {theirs[position]}. Fix the row."
            raise ShapeError(problem, field=COMPLETION, position=position)
        if batch.truncated_rows:
            problem = "a choice would lose its end, and so seem likelier. Cut the prompt, with encode(max_length=)."
            raise BatchError(problem, field=IDS, position=batch.truncated_rows[0])
        scored = (mask[0].numpy() != 0) & real
        opening = real & ~scored & (real.cumsum(2) == 1)
        for problem, counts in (("has no token to score", scored), ("has no prompt to follow", opening)):
            if len(wrong := np.argwhere(~counts.any(2) & (np.arange(real.shape[1]) < choices[:, None]))):
                position, choice = wrong[0].tolist()
                raise BatchError(f"choice {choice} {problem}. Fix the row.", field=COMPLETION, position=position)
        if not choices.all():
            raise BatchError("there are no choices. Remove the row.", field=IDS, position=int(choices.argmin()))
        self.answers(batch)
        return batch

    def answers(self, batch: Batch) -> Ints:
        """Each row's label, or -1 where it has none."""
        choices = batch.known_placements[IDS,].layout.shapes[:, 0]
        for name in (LABELS, *LABEL_ALIASES):
            for position, label in enumerate(batch.meta.get(name, ())):
                if label is not None:
                    problem = f"must be the index of a choice, but it is {label!r}. encode() makes one of it."
                    raise BatchError(problem, field=name, position=position)
        if (found := batch.placed(LABELS)) is None:
            return np.full(len(choices), -1)
        labels, placement = found
        name = str((placement.source or (LABELS,))[0])
        if labels.ndim != 1 or labels.dtype == torch.bool:
            raise BatchError("must be the index of one choice. Fix the rows.", field=name, position=0)
        values = labels.numpy()
        is_given = ~np.isin(values, _NO_LABEL) & (True if placement.present is None else placement.present)
        if (wrong := is_given & ~((values >= 0) & (values < choices) & (values % 1 == 0))).any():
            position = int(wrong.argmax())
            problem = f"is {values[position]}, but the row has {count(choices[position], 'choice')}, counted from 0."
            raise BatchError(f"{problem} Fix the row.", field=name, position=position)
        return np.where(is_given, values, -1).astype(np.int64)

    def characters(self, batch: Batch) -> list[list[int] | None]:
        """For each row, how long the text of each choice is, if the row has that."""
        absent = [None] * batch.num_rows
        columns = zip(*(batch.meta.get(name, absent) for name in self.meta_fields), strict=True)
        found: list[list[int] | None] = []
        for (choices, *pair), number in zip(columns, batch.known_placements[IDS,].layout.shapes[:, 0], strict=True):
            texts = choices.get("text", ()) if isinstance(choices, Mapping) else pair if choices is None else choices
            lengths = [_length(text) for text in texts if text is not None] if hasattr(texts, "__len__") else []
            found.append(lengths if len(lengths) == number else None)
        return found


def _length(choice: Any) -> int:
    """Of text, or of what the assistant says in messages."""
    if isinstance(choice, Mapping):
        is_said = choice.get("role", "assistant") == "assistant"
        return _length(choice.get("content") or choice.get("text") or "") if is_said else 0
    return sum(map(_length, choice)) if isinstance(choice, (list, tuple, np.ndarray)) else len(str(choice))
