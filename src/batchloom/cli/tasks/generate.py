"""An answer to each prompt, scored against reference answers."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import typer

from batchloom.batching.batch import Batch
from batchloom.cli.columns import text_problem
from batchloom.cli.data.nested import how_to_fix
from batchloom.cli.data.table import Block
from batchloom.cli.models import token_limit
from batchloom.cli.tasks.base import Row, Setup, Task, Verdict
from batchloom.cli.tasks.prompts import Prompts
from batchloom.cli.terminal import note
from batchloom.core.errors import BatchError, count
from batchloom.core.model import context_length
from batchloom.results.results import Results
from batchloom.running.generate import Generate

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
        self._prompts = Prompts(self.table, options, self.label, self.tokenizer)
        self.texts = self._prompts.columns
        self.notes = self.stored = ("reference",) if self.scores else ()
        try:
            self._answer = None if options.answer is None else re.compile(options.answer)
        except re.error as error:
            raise typer.BadParameter(f"it is no regular expression: {error}.", param_hint="--answer") from None

    def describe(self) -> str:
        return super().describe() + ("; with the chat template" if self._prompts.is_chat else "")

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

    def encode(self, block: Block) -> list[Row]:
        # A chat template has written the special tokens already.
        options = {"add_special_tokens": not self._prompts.is_chat, "return_token_type_ids": False}
        rows = self.encode_texts(block, self._prompts.of(block), **options)
        for position, cell in enumerate(block.column(self.label) if self.scores and self.label else ()):
            several = isinstance(cell, list)
            texts = [str(item) if isinstance(item, (int, float)) else item for item in (cell if several else [cell])]
            if found := next(filter(None, map(text_problem, texts or [None])), None):
                fix = how_to_fix(self.label or "", cell, "--label")
                raise BatchError(
                    f"{block.where(position)}: expected an answer in {self.label!r}, but found {found}. {fix}"
                )
            if not any(text.strip() for text in texts):
                self.notices.add("no answer", f"{self.label!r} is empty in ROWS", block, position)
            if self._answer is not None and not any(map(self._answer.search, texts)):
                self.notices.add("no match", f"--answer finds nothing in {self.label!r} in ROWS", block, position)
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
            note(
                f"warning: {count(cut, 'answer')} reached the limit of {count(self._new_tokens, 'new token')} "
                "before the model ended them. Raise it with --max-new-tokens."
            )

    def _essence(self, text: str) -> str | None:
        if self._answer is None:
            return text.strip()
        matches = list(self._answer.finditer(text))
        return (matches[-1][int(bool(self._answer.groups))] or "").strip() if matches else None

    def score(self, answered: Iterable[tuple[Row, Row]]) -> dict[str, float]:
        from torchmetrics.text import SacreBLEUScore

        # In float32 its counts would stop growing. Every rank scores all rows, so their states must not be added.
        bleu = SacreBLEUScore(sync_on_compute=False).set_dtype(torch.float64)
        sums, rows = defaultdict[str, float](float), 0
        for row, result in answered:
            guess, references = result["prediction"], _references(row)
            essence = self._essence(guess)
            sums["exact_match"] += essence is not None and essence in map(self._essence, references)
            for name, value in rouge_scores(guess, references).items():
                sums[name] += value
            bleu.update([guess], [references])
            rows += 1
        return {**{name: total / rows for name, total in sums.items()}, "bleu": float(bleu.compute())}

    def judge(self, row: Row, result: Row) -> Verdict:
        rouge = rouge_scores(result["prediction"], _references(row))["rougeL"]
        return Verdict(-rouge, {"predicted": result["prediction"], "reference": _references(row)[0], "rougeL": rouge})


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
