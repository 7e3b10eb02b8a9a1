"""An answer to each prompt, scored against reference answers."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import torch
import typer

from batchloom.batching.batch import Batch
from batchloom.cli.columns import TEXTS, text_problem
from batchloom.cli.data.names import how_to_fix
from batchloom.cli.data.table import Block
from batchloom.cli.exits import RowError
from batchloom.cli.models import token_limit
from batchloom.cli.tasks.base import Notice, Row, Setup, Task, Verdict
from batchloom.cli.tasks.prompts import Prompts, wants_chat
from batchloom.cli.terminal import warning
from batchloom.core.errors import BatchError, count
from batchloom.core.model import context_length
from batchloom.results.results import Results
from batchloom.running.executors.generate import Generate
from batchloom.text.chat import Chats
from batchloom.text.messages import ASSISTANT

_PROMPT_COLUMNS = (*TEXTS, "prompt", "question", "instruction", "input", "source", "article", "messages")
_REFERENCES = (
    "answer",
    "answers",
    "reference",
    "references",
    "target",
    "summary",
    "highlights",
    "output",
    "response",
    "completion",
    "translation",
    "label",
)
_ROUGES = ("rouge1", "rouge2", "rougeL")
_NEW_TOKENS = 128
# Not a part of a version such as 1.2.3.
_NUMBER = re.compile(r"(?<![\d.])(?:(?<!\w)[-+\u2212])?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|(?<!\w)\.\d+)(?!\.?\d)")


class Answering(Generate):
    """`Generate`, with its text under a name that a file's own `text` column does not hide."""

    axes: Any = dict.fromkeys(("sequences", "prediction", "finished"), ("row",))

    def __call__(self, model: Any, batch: Batch) -> dict[str, list[Any]]:
        made, ends = super().__call__(model, batch), self.setting(model, "eos_token_id")
        ends = ends if isinstance(ends, (list, tuple)) else [ends]
        finished = [len(ids) < self.max_new_tokens or int(ids[-1]) in ends for ids in made["sequences"]]
        return {"sequences": made["sequences"], "prediction": made["text"], "finished": finished}


class GenerateTask(Task):
    outputs = scored = ("prediction", "finished")
    metrics, worst = ("exact_match", *_ROUGES, "bleu"), "The rows with the lowest ROUGE-L."

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options, self._is_seq2seq = self.options, getattr(self.checkpoint.config, "is_encoder_decoder", False)
        self.head = "ForSeq2SeqLM" if self._is_seq2seq else "ForCausalLM"
        self.label = self.choose_label(_REFERENCES)
        self._is_chat, self._chats = wants_chat(options, self.tokenizer, by_default=True), Chats(self.tokenizer)
        self._prompts = Prompts(self.table, options, self.label, _PROMPT_COLUMNS)
        self.texts = self._prompts.columns
        self.notes = self.stored = ("reference",) if self.scores else ()
        try:
            self._answer = None if options.answer is None else re.compile(options.answer)
        except re.error as error:
            raise typer.BadParameter(f"it is no regular expression: {error}.", param_hint="--answer") from None

    def describe(self) -> str:
        return super().describe() + ("; with the chat template" if self._is_chat else "")

    def how_to_use(self, unused: str) -> str:
        return f"To include it, pass a template such as --prompt '{{{unused}}}\\n{{{self.texts[0]}}}'."

    def load(self) -> Any:
        model = super().load()
        context = context_length(model)
        self._new_tokens = self.options.max_new_tokens or min(_NEW_TOKENS, (context or 2 * _NEW_TOKENS) // 2)
        if context is not None and self._new_tokens >= context:
            raise typer.BadParameter(f"the model takes {context:,} tokens in all.", param_hint="--max-new-tokens")
        if not self._is_seq2seq:  # The answer needs positions too, and follows from the prompt's end.
            self.limit = token_limit(self.limit, context and context - self._new_tokens)
            self.tokenizer.truncation_side = "left"
        return model

    def _chat_prompts(self, block: Block) -> list[str]:
        prompts = []
        for position, messages in enumerate(self._prompts.chats(block)):
            try:
                if messages[-1]["role"] == ASSISTANT:
                    raise BatchError("the messages end with the assistant's. Move it to a column of its own.")
                prompts.append(self._chats.prompt(self._prompts.system + messages))
            except BatchError as error:
                raise RowError(block.where(position), error.problem) from None
        return prompts

    def settings(self) -> Row:
        """Not `--answer`, which changes a metric and no stored value."""
        return {"prompt": self.options.prompt, "chat": self._is_chat, "system": self.options.system}

    def encode(self, block: Block) -> list[Row]:
        # A chat template has written the special tokens already.
        options = {"add_special_tokens": not self._is_chat, "return_token_type_ids": False}
        rows = self.encode_texts(
            block, self._chat_prompts(block) if self._is_chat else self._prompts.texts(block), **options
        )
        for position, cell in enumerate(block.column(self.label) if self.scores and self.label else ()):
            several = isinstance(cell, list)
            texts = [str(item) if isinstance(item, (int, float)) else item for item in (cell if several else [cell])]
            if found := next(filter(None, map(text_problem, texts or [None])), None):
                fix = how_to_fix(self.label or "", cell, "--label")
                problem = f"expected an answer in {self.label!r}, but found {found}. {fix}"
                raise RowError(block.where(position), problem, self.label)
            if not any(text.strip() for text in texts):
                self.notices.add(Notice.empty("no answer", self.label or ""), block, position)
            if self._answer is not None and not any(map(self._answer.search, texts)):
                notice = Notice("no match", f"--answer finds nothing in {self.label!r} in", column=self.label)
                self.notices.add(notice, block, position)
            rows[position]["reference"] = texts if several else texts[0]
        return rows

    def run_options(self, model: Any, keep: Sequence[str]) -> dict[str, Any]:
        options = self.options
        settings: dict[str, Any] = {"do_sample": bool(options.temperature), "num_return_sequences": 1}
        settings |= {"temperature": options.temperature} if options.temperature else {}
        settings |= {"num_beams": options.num_beams} if options.num_beams else {}
        step = Answering(self._new_tokens, tokenizer=self.tokenizer, seed=options.seed, **settings)
        return {"step": step, "loss": False}

    def conclude(self, results: Results) -> None:
        self.facts["unfinished_rows"] = cut = sum(not finished for finished in results.column("finished"))
        if cut:
            warning(
                f"{count(cut, 'answer')} reached the limit of {count(self._new_tokens, 'new token')} "
                "before the model ended them. Raise it with --max-new-tokens."
            )

    def _extracted(self, text: str) -> str | Decimal | None:
        return text.strip() if self._answer is None else answer_in(text, self._answer)

    def score(self, answered: Iterable[tuple[Row, Row]]) -> dict[str, float]:
        from torchmetrics.text import SacreBLEUScore

        # In float32 its counts would stop growing. Every rank scores all rows, so their states must not be added.
        bleu = SacreBLEUScore(sync_on_compute=False).set_dtype(torch.float64)
        sums, rows = defaultdict[str, float](float), 0
        for row, result in answered:
            guess, references = result["prediction"], _references(row)
            extracted = self._extracted(guess)
            sums["exact_match"] += extracted is not None and extracted in map(self._extracted, references)
            for name, value in rouge_scores(guess, references).items():
                sums[name] += value
            bleu.update([guess], [references])
            rows += 1
        return {**{name: total / rows for name, total in sums.items()}, "bleu": float(bleu.compute())}

    def judge(self, row: Row, result: Row) -> Verdict:
        rouge = rouge_scores(result["prediction"], _references(row))["rougeL"]
        return Verdict(-rouge, {"predicted": result["prediction"], "reference": _references(row)[0], "rougeL": rouge})


def answer_in(text: str, pattern: re.Pattern[str]) -> str | Decimal | None:
    """The pattern's last match, or its first group. A number is taken whole, and by its value."""
    if not (matches := list(pattern.finditer(text))):
        return None
    match, group = matches[-1], int(bool(pattern.groups))
    found, (start, stop) = (match[group] or "").strip(), match.span(group)
    if _NUMBER.fullmatch(found.rstrip(".,")) or found.replace(",", "").isdecimal():
        start = text.index(found, start)
        stop = start + len(found := found.rstrip(".,"))
        for number in _NUMBER.finditer(text):
            # `\d+` stops at the comma of 276,000 and at the point of 3.5. A pattern that goes past them means to split.
            before = text[number.start() : start] if match.start() == start else ""
            after = text[stop : number.end()] if match.end() == stop else ""
            if number.start() <= start and stop <= number.end():
                found = before * before.endswith((",", ".")) + found + after * after.startswith((",", "."))
    return Decimal(found.replace(",", "").replace("\u2212", "-")) if _NUMBER.fullmatch(found) else found


def _references(row: Row) -> list[str]:
    return row["reference"] if isinstance(row["reference"], list) else [row["reference"]]


def rouge_scores(guess: str, references: list[str]) -> dict[str, float]:
    from torchmetrics.functional.text import rouge_score

    scores = rouge_score([guess], [references], normalizer=_words_only, rouge_keys=_ROUGES)
    return {name: float(scores[f"{name}_fmeasure"]) for name in _ROUGES}


def _words_only(text: str) -> str:
    """As ROUGE's own, but for every script: it keeps only a to z and digits, and would score Greek as empty."""

    def spell(mark: str) -> str:
        if unicodedata.category(mark)[0] not in "LM" and not mark.isdecimal():
            return " "
        return f" {mark} " if "\u3040" <= mark <= "\u9fff" else mark  # Chinese and Japanese have no spaces.

    return "".join(map(spell, text.lower()))


make = GenerateTask
