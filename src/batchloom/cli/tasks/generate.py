"""An answer to each prompt, scored against reference answers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import typer

from batchloom.batching.batch import Batch
from batchloom.cli.data.table import Block
from batchloom.cli.exits import RowError
from batchloom.cli.models import token_limit
from batchloom.cli.options import Options
from batchloom.cli.tasks.answers import Grader, has_marked_number, majority, usual_ks
from batchloom.cli.tasks.base import Notice, Row, Setup, Task, Verdict
from batchloom.cli.tasks.exercises import Exercises
from batchloom.cli.tasks.prompts import wants_chat
from batchloom.cli.tasks.shots import Shots
from batchloom.cli.terminal import warning
from batchloom.core.errors import BatchError, count
from batchloom.core.model import context_length
from batchloom.results.results import Results
from batchloom.results.scoring import tasks
from batchloom.results.scoring.tasks import Columns, Measures, listed
from batchloom.results.scoring.texts import ROUGES, rouge_scores
from batchloom.running.executors.completions import Completion
from batchloom.running.executors.generate import Generate
from batchloom.text.chat import Chats
from batchloom.text.messages import read_tools

_NEW_TOKENS = 128
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\r": "\r", r"\\": "\\"}


class Answering(Generate):
    """`Generate`, with its text under a name that a file's own `text` column does not hide."""

    axes = MappingProxyType({**Generate.axes, "prediction": ("row",)})

    def outputs(self, model: Any, batch: Batch, completions: list[list[Completion]]) -> dict[str, list[Any]]:
        made = super().outputs(model, batch, completions)
        made["prediction"] = made.pop("text")
        return made


def _decoding(options: Options) -> dict[str, Any]:
    """The arguments of `Generate` that the flags call for."""
    samples, temperature = options.samples or 1, options.temperature
    if options.top_p is not None and not 0 < options.top_p <= 1:
        raise typer.BadParameter(f"expected above 0 and at most 1, but found {options.top_p}.", param_hint="--top-p")
    if not temperature and (samples > 1 or options.top_p is not None):
        problem = "nothing is sampled without a temperature above 0. Add one, such as --temperature 0.7."
        raise typer.BadParameter(problem, param_hint="--samples" if samples > 1 else "--top-p")
    if "" in (options.stop or ()):
        raise typer.BadParameter(r"it is empty. For a new line, write '\n' in quotes.", param_hint="--stop")
    stops = {re.sub(r"\\[ntr\\]", lambda match: _ESCAPES[match[0]], text) for text in options.stop or ()}
    given = {"temperature": temperature, "top_p": options.top_p, "num_beams": options.num_beams}
    settings = {"do_sample": bool(temperature), "num_return_sequences": 1, "stop": sorted(stops), "samples": samples}
    return settings | {name: value for name, value in given.items() if value}


class GenerateTask(Task):
    outputs = scored = ("prediction", "finished")
    derived = ("extracted_answer", "is_correct", "majority_answer", "majority_is_correct")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options, self._is_seq2seq = self.options, getattr(self.checkpoint.config, "is_encoder_decoder", False)
        self.head = "ForSeq2SeqLM" if self._is_seq2seq else "ForCausalLM"
        self._decoding, self._samples = _decoding(options), options.samples or 1
        self._is_chat, self._chats = wants_chat(options, self.tokenizer, by_default=True), Chats(self.tokenizer)
        self._exercises = Exercises(self.table, options, self.scores, self._is_chat)
        self.texts, self.label = self._exercises.prompts.columns, self._exercises.label
        self._tools = self.table.tools if self._is_chat else None
        self._shots = Shots(setup, lambda table: Exercises(table, options, True, self._is_chat).solved)
        self.notes = self.stored = ("reference",) if self.scores else ()
        try:
            pattern = None if options.answer is None else re.compile(options.answer)
        except re.error as error:
            raise typer.BadParameter(f"it is no regular expression: {error}.", param_hint="--answer") from None
        self._grader = Grader(pattern, bool(options.numeric))
        self._ks = {f"pass@{k}": k for k in usual_ks(self._samples) if self._samples > 1}
        self.metrics = ("exact_match", *self._ks, *["majority_vote"] * bool(self._ks), *ROUGES, "bleu")
        self.worst = f"The rows with {'the fewest right answers, and then ' * self._grader.extracts}the lowest ROUGE-L."

    def describe(self) -> str:
        chosen = super().describe()
        if self._exercises.uses_turns:
            otherwise = f", or else from {self.label!r}" if self.label else ""
            chosen = f"text from {self.texts[0]!r}, labels from the assistant's last turn{otherwise}"
        stops = f"; stopping at {' or '.join(map(repr, self._decoding['stop']))}" if self.options.stop else ""
        return chosen + self._shots.describe() + "; with the chat template" * self._is_chat + stops

    def other_columns(self) -> list[str]:
        return [self._tools] if self._tools else []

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

    def settings(self) -> Row:
        """Not `--answer` or `--numeric`: what follows from them is worked out again from the stored texts."""
        options = self.options
        return {"prompt": options.prompt, "shots": len(self._shots), "chat": self._is_chat, "system": options.system}

    def encode(self, block: Block) -> list[Row | None]:
        given = list(self._exercises.rows(block))
        tools = block.column(self._tools) if self._tools else [None] * len(block)
        texts = [self._whole_prompt(prompt, tools[at], block, at) for at, (prompt, *_) in enumerate(given)]
        # A chat template has written the special tokens already.
        options = {"add_special_tokens": not self._is_chat, "return_token_type_ids": False}
        rows: list[Any] = self.encode_texts(block, texts, **options)
        for position, (prompt, reference, column) in enumerate(given):
            if self._shots.skips(prompt, self.notices, block, position):
                rows[position] = None
            elif self.scores:
                self._check_references(listed(reference), column or "", block, position)
                rows[position]["reference"] = reference
        return rows

    def _whole_prompt(self, prompt: Any, tools: Any, block: Block, position: int) -> str:
        whole = self._shots.before(prompt, self._exercises.prompts.system)
        if not self._is_chat:
            return str(whole)
        try:
            return self._chats.prompt(whole, read_tools(tools, block.arrow is not None))
        except BatchError as error:
            raise RowError(block.where(position), error.problem) from None

    def _check_references(self, texts: list[str], column: str, block: Block, position: int) -> None:
        if not any(text.strip() for text in texts):
            self.notices.add(Notice.empty("no answer", column), block, position)
        if not self._grader.expected(texts):
            if self._grader.is_numeric:
                problem = f"--numeric needs a number in {column!r}, but found {repr(texts[0])[:60]}. Fix the row."
                raise RowError(block.where(position), problem, column)
            notice = Notice("no match", f"--answer finds nothing in {column!r} in", column=column)
            self.notices.add(notice, block, position)

    def warn(self) -> None:
        super().warn()
        if self._shots and not (self._is_chat or self._is_seq2seq or self.options.stop):
            warning("after its answer the model may make up more examples. Give --stop the text that starts one.")

    def run_options(self, model: Any, keep: Sequence[str]) -> dict[str, Any]:
        step = Answering(self._new_tokens, tokenizer=self.tokenizer, seed=self.options.seed, **self._decoding)
        return {"step": step, "loss": False}

    def figures(self, stats: Row) -> Row:
        return {"samples": self._samples, "shots": len(self._shots), "batching": stats["batching"]}

    def conclude(self, results: Results) -> None:
        cut = [sum(not finished for finished in listed(own)) for own in results.column("finished")]
        self.facts["unfinished_rows"] = rows = sum(map(bool, cut))
        if rows:
            answers = count(sum(cut), "answer") + f" in {count(rows, 'row')}" * (self._samples > 1)
            warning(
                f"{answers} reached the limit of {count(self._new_tokens, 'new token')} "
                "before the model ended them. Raise it with --max-new-tokens."
            )
        if self._grader.extracts:
            texts = (text for own in results.column("prediction") for text in listed(own))
            self.facts["unanswered"] = lacking = sum(self._grader.answer(text) is None for text in texts)
            if lacking:
                flag = "--numeric" if self._grader.pattern is None else "--answer"
                warning(f"{flag} finds no answer in {count(lacking, 'generated text')}.")

    def derive(self, stored: Row) -> Row:
        if not (self.scores or self._grader.extracts):
            return {}
        answers = list(map(self._grader.answer, listed(stored["prediction"])))
        expected = self._grader.expected(listed(stored["reference"]) if self.scores else [])
        made: Row = {"extracted_answer": answers, "is_correct": [answer in expected for answer in answers]}
        if self._samples > 1:
            made |= {"majority_answer": (voted := majority(answers)), "majority_is_correct": voted in expected}
        else:
            made = {name: values[0] for name, values in made.items()}
        return {name: value for name, value in made.items() if self.scores or name.endswith("answer")}

    def score(self, column: Columns) -> Measures:
        if not self._grader.extracts and all(has_marked_number(listed(own)[0]) for own in column("reference")):
            warning("exact_match compares whole texts. To compare the numbers that #### marks, pass --numeric.")
        rows = zip(column("prediction"), column("reference"), strict=True)
        graded = (self.derive({"prediction": said, "reference": wanted}) for said, wanted in rows)
        right, voted = zip(*((own["is_correct"], own.get("majority_is_correct")) for own in graded), strict=True)
        return tasks.of_answers(column, self.metrics, right, voted if self._ks else None)

    def judge(self, row: Row, result: Row) -> Verdict:
        """Of several samples, it shows the first."""
        guesses, references = listed(result["prediction"]), listed(row["reference"])
        rouge = sum(rouge_scores(guess, references)["rougeL"] for guess in guesses) / len(guesses)
        details: Row = {"predicted": guesses[0], "reference": references[0], "rougeL": rouge}
        if not self._grader.extracts:
            return Verdict(-rouge, details)
        grades = self.derive(row | result)
        found = ", ".join("none" if answer is None else answer for answer in listed(grades["extracted_answer"]))
        answers = {"answer": found, "expected": ", ".join(sorted(self._grader.expected(references)))}
        return Verdict(-2 * sum(listed(grades["is_correct"])) - rouge, answers | details)


make = GenerateTask
