"""lm-eval's requests, answered by `evaluate`. Every result is that of lm-eval's `HFLM` at a batch size of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from jinja2 import TemplateError
from transformers import StoppingCriteriaList

from batchloom.batching.batch import Batch
from batchloom.batching.collator import Collator
from batchloom.batching.names import COMPLETION, IDS, MASK
from batchloom.batching.objectives.causal import CausalLM
from batchloom.batching.objectives.choices import Choices
from batchloom.core.errors import BatchError, require_positive, warn
from batchloom.core.layout import Array
from batchloom.core.model import ModelInfo
from batchloom.results.results import Results
from batchloom.running.api import evaluate
from batchloom.running.executors.generate import Generate

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import LM, TemplateLM
    from lm_eval.models.utils import (
        handle_stop_sequences,
        normalize_gen_kwargs,
        postprocess_generated_text,
        resolve_max_length,
    )
    from lm_eval.models.utils_hf import stop_sequences_criteria
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise ImportError(f'{__name__} needs lm-eval 0.4.13 or later. Run: pip install "batchloom[lm-eval]"') from error

__all__ = ["HarnessModel"]

_SCORES = ("log_prob", "is_greedy")
# A tokenizer's output takes about a hundred bytes a token, so only so many texts' is held at once.
_TEXTS_AT_ONCE = 512


class _Pair(NamedTuple):
    context: Array
    continuation: Array

    def row(self) -> dict[str, Array]:
        return {IDS: np.concatenate(self), COMPLETION: np.repeat(np.int8([0, 1]), list(map(len, self)))}  # type: ignore[arg-type]


class HarnessModel(LM):  # type: ignore[misc]
    """A transformers model for lm-eval, in place of its `HFLM`. A prefix that requests have in common is computed once.

        lm_eval.simple_evaluate(model=HarnessModel(model, tokenizer), tasks=["arc_easy"], num_fewshot=5)

    Inside a process group every rank makes the same call, and the ranks share the requests.

    Args:
        model: A decoder-only or encoder-decoder language model.
        tokenizer: Its tokenizer, which is left unchanged.
        max_length: The most tokens that the model is given. By default its context.
        add_bos_token: Whether the tokenizer adds its special tokens. By default it does, unless the text has the first.
        prefix_token_id: The context of a text that has none. By default the start token, or else the end token.
        think_end_token: A string or a token id. Only what is generated after its last occurrence is the answer.
        chat_template_args: More arguments for the tokenizer's `apply_chat_template`.
        share, check, max_tokens, batch_size, device, dtype, progress, distributed, group: As for `evaluate`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: dict[str, Any] | None = None,
        share: bool | None = None,
        check: bool = True,
        max_tokens: int | None = None,
        batch_size: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        progress: bool | None = None,
        distributed: bool = True,
        group: Any = None,
    ) -> None:
        super().__init__()
        require_positive(max_length=max_length, max_tokens=max_tokens, batch_size=batch_size)
        self._info = info = ModelInfo.of(model)
        if not (info.is_transformers and info.head is not None and (info.shifts_labels or info.is_encoder_decoder)):
            raise BatchError(
                f"HarnessModel needs a causal or an encoder-decoder language model, but got a {type(model).__name__}. "
                "Load one with AutoModelForCausalLM or AutoModelForSeq2SeqLM."
            )
        if not hasattr(tokenizer, "decode"):
            raise BatchError(f"expected a tokenizer, but got a {type(tokenizer).__name__}. Use AutoTokenizer.")
        # lm-eval writes these into its results.
        self.model, self.tokenizer, self.config = model, tokenizer, info.inner.config
        self.max_length: int = max_length or resolve_max_length(self.config, tokenizer)
        self.eot_token_id = tokenizer.eos_token_id
        prefixes = prefix_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id
        if (prefix := next((id_ for id_ in prefixes if id_ is not None), None)) is None:
            raise BatchError("the tokenizer has no start or end token to put before a text. Pass prefix_token_id=.")
        self.prefix_token_id: int = prefix
        is_id = isinstance(think_end_token, str) and think_end_token.isdigit()
        self._think_end = int(str(think_end_token)) if is_id else think_end_token
        self._adds_special, self._chat_args = add_bos_token in (None, True), chat_template_args or {}
        self._share = share
        self._options: dict[str, Any] = {
            "check": check,
            "max_tokens": max_tokens,
            "batch_size": batch_size,
            "device": device,
            "dtype": dtype,
            "progress": progress,
            "distributed": distributed,
            "group": group,
        }

    # The three kinds of request.

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        pairs = self._pairs([request.args for request in requests])
        for request, (context, continuation) in zip(requests, pairs, strict=True):
            if not len(context):
                raise _refusal(request, f"the context {request.args[0]!r} has no tokens. Leave it empty, or add text.")
            if not 0 < len(continuation) <= self.max_length:
                problem = f"the continuation has {len(continuation):,} tokens, but must have 1 to {self.max_length:,}."
                raise _refusal(request, f"{problem} Fix the task.")
        return self._cached("loglikelihood", requests, self._scores(pairs))

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        def windows(ids: Array) -> list[_Pair]:
            rolling = get_rolling_token_windows(ids.tolist(), self.prefix_token_id, self.max_length, context_len=1)
            return [_Pair(*(np.array(part, np.int32) for part in make_disjoint_window(own))) for own in rolling]

        texts = list(map(windows, self._encode([request.args[0] for request in requests])))
        scores = iter(self._scores([pair for pairs in texts for pair in pairs]))
        sums = [sum((log_prob for log_prob, _ in islice(scores, len(pairs))), 0.0) for pairs in texts]
        return self._cached("loglikelihood_rolling", requests, sums)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        alike: dict[str, list[int]] = {}
        for place, request in enumerate(requests):
            alike.setdefault(repr(sorted(request.args[1].items())), []).append(place)
        texts: dict[int, str] = {}
        for places in alike.values():
            some = [requests[place] for place in places]
            texts.update(zip(places, self._cached("generate_until", some, self._generated(some)), strict=True))
        return [texts[place] for place in range(len(requests))]

    def _cached(self, kind: str, requests: list[Instance], answers: list[Any]) -> list[Any]:
        for request, answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial(kind, request.args, answer)
        return answers

    # Chats.

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> Any:
        return TemplateLM.chat_template(self, chat_template)  # It reads only `tokenizer`.

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ends = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        try:
            return str(self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ends, **self._chat_args))
        except TemplateError as error:
            if len(rest := [message for message in chat_history if message["role"] != "system"]) == len(chat_history):
                raise
            warn(f"the system message is left out, as HFLM does, since the chat template refuses the chat: {error}")
            return self.apply_chat_template(rest, add_generation_prompt)

    # Text to tokens. This is not `encode`, which gives a token that straddles the boundary to the continuation.

    def _encode(self, texts: Sequence[str], special: Callable[[str], bool] | None = None) -> list[Array]:
        """Each distinct text is tokenised once. `special` says which get the tokenizer's special tokens."""
        start, ids = self.tokenizer.decode(self.prefix_token_id), dict[str, Array]()
        special = special or (lambda text: self._adds_special and not text.startswith(start))
        for adds, group in groupby(sorted(dict.fromkeys(texts), key=special), special):
            while some := list(islice(group, _TEXTS_AT_ONCE)):
                made = self.tokenizer(some, add_special_tokens=adds, return_attention_mask=False, verbose=False)[IDS]
                ids.update((text, np.array(own, np.int32)) for text, own in zip(some, made, strict=True))
        return [ids[text] for text in texts]

    def _pairs(self, texts: list[tuple[str, str]]) -> list[_Pair]:
        """A context's trailing spaces go to the continuation, whose tokens are those that it adds to the context's."""
        split = [(context.rstrip(), context + continuation) for context, continuation in texts if context]
        contexts = self._encode([context for context, _ in split])
        if self._info.is_encoder_decoder:
            rests = self._encode([whole[len(context) :] for context, whole in split], lambda _: False)
        else:
            wholes = self._encode([whole for _, whole in split])
            rests = [whole[len(context) :] for context, whole in zip(contexts, wholes, strict=True)]
        prefix = np.array([self.prefix_token_id], np.int32)
        bare = self._encode([continuation for context, continuation in texts if not context], lambda _: False)
        with_context = map(_Pair, contexts, rests)
        without = (_Pair(prefix, ids[1:] if np.array_equal(ids[:1], prefix) else ids) for ids in bare)
        return [next(with_context) if context else next(without) for context, _ in texts]

    # Running the model.

    def _run(self, rows: list[Any], objective: Any, keep: Sequence[str], **options: Any) -> Results:
        collator = Collator(self.tokenizer, objective=objective, padding_side="right")
        return evaluate(self.model, rows, collator, keep=keep, **self._options, **options)

    def _scores(self, pairs: list[_Pair]) -> list[tuple[float, bool]]:
        if self._info.is_encoder_decoder:
            return self._as_choices([_Pair(context[-self.max_length :], rest) for context, rest in pairs])
        # The last token is only predicted, so a pair may have one more than the model has positions for.
        pairs = [_Pair(context[-(self.max_length + 1 - len(rest)) :], rest) for context, rest in pairs]
        overhangs = [self._overhang(len(context) + len(rest)) for context, rest in pairs]
        found = {}
        for overhang in sorted(set(overhangs)):
            rows = [pair.row() for pair, own in zip(pairs, overhangs, strict=True) if own == overhang]
            if overhang:
                rows = [{IDS: row[IDS][:-1], "targets": row[IDS][1:], COMPLETION: row[COMPLETION][1:]} for row in rows]
                axes = dict.fromkeys(_SCORES, ("row",))
                results = self._run(rows, None, _SCORES, step=_score_targets, axes=axes, loss=False)
            else:
                results = self._run(rows, CausalLM(), _SCORES, share=self._share)
            found[overhang] = zip(*(results.padded(name).tolist() for name in _SCORES), strict=True)
        return [next(found[overhang]) for overhang in overhangs]

    def _overhang(self, length: int) -> int:
        """0 if the model can be given a pair's last token too. Other pairs run with those that get the same number."""
        if self._info.context is not None and length > self._info.context:
            return min(length, self._info.context + 2)
        return length if length - 1 == self._info.rope_switch else 0

    def _as_choices(self, pairs: list[_Pair]) -> list[tuple[float, bool]]:
        """Neighbours with one context are the choices of a row, for which the encoder runs once."""
        groups = ([pair.row() for pair in own] for _, own in groupby(pairs, lambda pair: pair.context.tobytes()))
        rows = [{name: [choice[name] for choice in group] for name in (IDS, COMPLETION)} for group in groups]
        results = self._run(rows, Choices(), _SCORES) if rows else ()
        return [score for row in results for score in zip(*(row[name].tolist() for name in _SCORES), strict=True)]

    def _generated(self, requests: list[Instance]) -> list[str]:
        """For requests with the same options."""
        options, is_seq2seq = dict(normalize_gen_kwargs(requests[0].args[1])), self._info.is_encoder_decoder
        end = None if self.eot_token_id is None else self.tokenizer.decode(self.eot_token_id)
        until, wanted = handle_stop_sequences(options.pop("until"), end), options.pop("max_gen_toks")
        if (room := self.max_length if is_seq2seq else self.max_length - wanted) <= 0:
            problem = f"max_gen_toks is {wanted:,}, which leaves the context none of {self.max_length:,} tokens."
            raise _refusal(requests[0], f"{problem} Lower it.")
        if options.get("num_return_sequences", 1) != 1:
            raise _refusal(requests[0], "a request has one answer. Use the task's repeats, not num_return_sequences.")
        seed, total = 0, options.pop("max_length", None)
        if options["do_sample"]:
            seed = int(torch.randint(2**62, ()))  # lm-eval has seeded torch.
        else:
            options.pop("temperature", None)

        def new_tokens(length: int) -> int:
            """`HFLM` counts the context into its limit, even where the decoder starts with one token in its place."""
            return int((total or length + wanted) - (1 if is_seq2seq else length))

        def special(text: str) -> bool:
            start = self.tokenizer.bos_token
            return is_seq2seq or (self._adds_special and not (start and text.startswith(start)))

        prompts = [ids[-room:] for ids in self._encode([request.args[0] for request in requests], special)]
        for request, ids in zip(requests, prompts, strict=True):
            if not len(ids) or new_tokens(len(ids)) < 1:
                problem = f"the context has {len(ids):,} tokens, but needs one, and room for one more. Fix the task."
                raise _refusal(request, problem)
        most = max(new_tokens(len(ids)) for ids in prompts)
        options = {"tokenizer": self.tokenizer, "seed": seed, "use_cache": True, **options}
        step = _GenerateUntil(most, stop=list(filter(None, until)), **options)
        special_tokens = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        # `HFLM` overlooks stops among a decoder's first tokens. That shows where the text is not cut at them later.
        is_uncut = self._think_end is not None or bool(({*until} - {end}) & {*special_tokens})
        if step.copies(self.model) > 1 or (is_seq2seq and is_uncut):
            step = _WithStockStops(most, stopping_criteria=StoppingCriteriaList(), **options)
            step.until = until
        step.new_tokens = new_tokens
        results = self._run([{IDS: ids} for ids in prompts], None, ["sequences"], step=step, share=self._share)
        return [self._answer(ids.tolist(), until) for ids in results.column("sequences")]

    def _answer(self, ids: list[int], until: list[str]) -> str:
        if not isinstance(end := self._think_end, int):
            return str(postprocess_generated_text(self.tokenizer.decode(ids, skip_special_tokens=True), until, end))
        ids = ids[len(ids) - ids[::-1].index(end) :] if end in ids else ids
        text = self.tokenizer.decode(ids, skip_special_tokens=True).lstrip()
        return str(postprocess_generated_text(text, until, None))


def _refusal(request: Instance, problem: str) -> BatchError:
    where = "" if request.task_name is None else f"task {request.task_name!r}, document {request.doc_id}: "
    return BatchError(where + problem)


def _score_targets(model: Any, batch: Batch) -> dict[str, torch.Tensor]:
    """For rows whose last target has no position of its own, and so cannot be a label that the model shifts."""
    logits = model(input_ids=batch[IDS], attention_mask=batch[MASK]).logits[:, -batch[IDS].shape[1] :]
    log_probs, are_greedy = [], []
    for row, targets, scored in zip(logits, batch["targets"].long(), batch[COMPLETION].bool(), strict=True):
        row, targets = row[scored.to(row.device)].float(), targets[scored].to(row.device)
        log_probs.append(-torch.nn.functional.cross_entropy(row, targets, reduction="sum"))
        are_greedy.append((row.argmax(-1) == targets).all())
    return dict(zip(_SCORES, map(torch.stack, (log_probs, are_greedy)), strict=True))


class _GenerateUntil(Generate):
    """Ends each row where `HFLM` would end it alone, which may depend on the length of its context."""

    new_tokens: Callable[[int], int]

    def room(self, prompt_length: int) -> int:
        return self.new_tokens(prompt_length)


class _WithStockStops(_GenerateUntil):
    """With `HFLM`'s own criteria, which end a search when its first beam has a stop string. Rows then run alone."""

    until: list[str]

    def options_for(self, batch: Batch) -> dict[str, Any]:
        return {"stopping_criteria": stop_sequences_criteria(self.tokenizer, self.until, batch[IDS].shape[1], 1)}
