"""What is generated for a prompt: where it ends, and for the stock `generate`, how likely its tokens were."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from batchloom.core.errors import BatchError, option


class Completion(NamedTuple):
    """`is_finished` is false if only the limit on new tokens ended it. `log_probs` is empty unless kept.

    `times` are the seconds at which the tokens are spoken, if a speech model was asked for them.
    """

    tokens: torch.Tensor
    is_finished: bool
    log_probs: torch.Tensor
    times: torch.Tensor | None = None


class Stops:
    """What ends a completion: a token in `ends`, or a string in `texts` or in `stock`.

    `stock` is transformers' `stop_strings`, which may begin in the prompt.
    """

    def __init__(self, ends: Any, texts: Sequence[str], stock: Any, tokenizer: Any) -> None:
        self.ends: list[int] = torch.as_tensor([] if ends is None else ends).long().reshape(-1).tolist()
        self._texts, self._tokenizer, self._stock = texts, tokenizer, None
        self.has_strings = bool(texts or stock)
        if self.has_strings and not hasattr(tokenizer, "decode"):
            raise BatchError("stop strings need a tokenizer. Pass Generate(tokenizer=), or Collator(tokenizer).")
        if stock:
            import transformers

            self._stock = transformers.StopStringCriteria(tokenizer, stock)
        # A token has at least a byte. One more keeps the space before the first.
        strings = [*texts, *([stock] if isinstance(stock, str) else stock or ())]
        self._reach = max((len(text.encode()) for text in strings), default=0) + 1

    def has_ended(self, prompt: Any, new: list[int]) -> bool:
        """Whether the last of the `new` tokens is an end token, or completes a stop string."""
        return new[-1] in self.ends or (self.has_strings and self.has_string(prompt, new))

    def has_string(self, prompt: Any, new: list[int]) -> bool:
        last = new[-self._reach :]
        if self._texts and any(map(self._tokenizer.decode(last).__contains__, self._texts)):
            return True
        return self._stock is not None and bool(self._stock(torch.tensor([[*prompt[-self._reach :], *last]]), None))

    def cut(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self._texts if stop in text), default=None)]


class Watcher:
    """Follows one call of the stock `generate`, as a logits processor, a stopping criterion and a hook on the model.

    Beams change places, so a token's log-probability is noted under its row and all the new tokens up to it.
    """

    def __init__(self, stops: Stops, paddings: list[int], notes_log_probs: bool) -> None:
        self._stops, self._paddings, self._notes = stops, paddings, notes_log_probs
        self._prompts: list[list[int]] = [[] for _ in paddings]
        self._start: int | None = None
        self._last: torch.Tensor | None = None
        self._places: dict[tuple[int, ...], int] = {}
        self._log_probs: dict[int, float] = {}

    def see_outputs(self, _: Any, __: Any, made: Any) -> None:
        self._last = made.logits[:, -1].float().log_softmax(-1)

    def see_prefixes(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._start is None:
            self._start, firsts = ids.shape[1], ids[:: len(ids) // len(self._paddings)].tolist()
            self._prompts = [prompt[padding:] for prompt, padding in zip(firsts, self._paddings, strict=True)]
        if self._notes:
            self._places = {tuple(key): place for place, key in enumerate(self._keys(ids))}
        return scores

    def __call__(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        keys = self._keys(ids)
        if self._last is not None:
            places = torch.tensor([self._places[tuple(key[:-1])] for key in keys], device=self._last.device)
            found = self._last[places, ids[:, -1].to(places.device)].tolist()
            self._log_probs.update(zip((hash(tuple(key)) for key in keys), found, strict=True))
        stops = [self._stops.has_strings and self._stops.has_string(self._prompts[row], new) for row, *new in keys]
        return torch.tensor(stops, device=ids.device)

    def _keys(self, ids: torch.Tensor) -> list[list[int]]:
        copies = len(ids) // len(self._paddings)
        return [[place // copies, *new] for place, new in enumerate(ids[:, self._start :].tolist())]

    def completion(self, row: int, made: list[int], most: int) -> Completion:
        """From what `generate` returned for the row, which may go on past its end."""
        ends = (
            length for length in range(1, len(made) + 1) if self._stops.has_ended(self._prompts[row], made[:length])
        )
        length = next(ends, None)
        new, log_probs = made[:length], torch.zeros(0)
        if self._notes:
            found = [self._log_probs.get(hash((row, *new[:stop]))) for stop in range(1, len(new) + 1)]
            if None in found:
                raise BatchError(
                    f"this model's generate gives no log-probabilities. Leave them out of {option('keep')}."
                )
            log_probs = torch.tensor(found)
        return Completion(torch.tensor(new, dtype=torch.int64), length is not None or len(new) < most, log_probs)
