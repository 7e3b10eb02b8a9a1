"""The tasks. Each is the module of its name, whose `make(setup)` gives a `Task`, and one entry in `TASKS`."""

from __future__ import annotations

from typing import NamedTuple


class Kind(NamedTuple):
    """
    Attributes:
        needs: The model that the task is for, as a message names it.
        heads: How the names of such models' classes end. With none, any model will do.
        flags: The fields of `Options` that it takes, of those that not every task does.
    """

    needs: str
    heads: tuple[str, ...]
    flags: tuple[str, ...]


_CAUSAL = ("ForCausalLM", "LMHeadModel")
GENERATION_FLAGS = ("prompt", "chat", "system", "max_new_tokens", "num_beams", "temperature", "answer")

TASKS = {
    "classify": Kind("a sequence classifier", ("ForSequenceClassification",), ("label_map",)),
    "tag": Kind("a token classifier", ("ForTokenClassification",), ("label_map",)),
    "masked": Kind(
        "a masked language model",
        ("ForMaskedLM", "ForPreTraining", "WithLMHeadModel"),
        ("context", "stride", "mask_rate"),
    ),
    "causal": Kind("a causal language model", _CAUSAL, ("context", "stride")),
    "generate": Kind("a model that generates", (*_CAUSAL, "ForConditionalGeneration"), GENERATION_FLAGS),
    "embed": Kind("an encoder", (), ("pooling", "normalize")),
}
