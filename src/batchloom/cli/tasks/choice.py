"""Which of each row's choices a language model finds likeliest, or a multiple-choice head picks."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import typer

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, LABELS
from batchloom.batching.objectives.choices import Choices
from batchloom.cli.columns import text_problem
from batchloom.cli.data.table import Block, Table
from batchloom.cli.exits import RowError
from batchloom.cli.options import flag_of
from batchloom.cli.tasks.base import Row, Setup, Task, Verdict, reading_step
from batchloom.cli.tasks.causal import computed_tokens, require_causal
from batchloom.cli.tasks.prompts import wants_chat
from batchloom.cli.tasks.questions import Questions
from batchloom.cli.tasks.shots import Shots, Solved
from batchloom.cli.wording import naming_rows
from batchloom.results.scoring import tasks
from batchloom.results.scoring.tasks import Columns, Measures
from batchloom.text.examples import LABEL, read_example
from batchloom.text.messages import content_text


class ChoiceTask(Task):
    """`value` is the output that has a number for each choice."""

    value: str
    has_choices = True
    worst = "The rows whose right choice is farthest behind the best."

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        is_chat = wants_chat(self.options, self.tokenizer, by_default=False)
        self.questions = questions = Questions(self.table, self.options, self.scores, is_chat)
        self.texts, self.label, self.renamings = questions.texts, questions.label, questions.renamings
        self.scored = ("prediction", self.value)

    def describe(self) -> str:
        return self.questions.describe()

    def other_columns(self) -> list[str]:
        tools = self.table.tools if self.questions.is_chat else None
        return [*self.questions.choices, *filter(None, [tools])]

    def how_to_use(self, unused: str) -> str:
        return f"To include it, pass a template such as --prompt '{{{unused}}}\\n{{{(self.texts or [unused])[0]}}}'."

    def length(self, row: Row) -> int:
        return max(map(len, row[IDS]))

    def warn(self) -> None:
        super().warn()
        self.questions.warn()

    def judge(self, row: Row, result: Row) -> Verdict:
        label, guess, values = row[LABEL], int(result["prediction"]), result[self.value]
        behind = float(values[guess] - values[label])
        said = {"label": _spoken(row["choices"][label]), "predicted": _spoken(row["choices"][guess])}
        return Verdict(behind, {**said, "behind by": behind})


def _spoken(choice: Any) -> str:
    return choice if isinstance(choice, str) else content_text(choice[-1] if isinstance(choice, list) else choice)


class ByLikelihood(ChoiceTask):
    objective, value = Choices(), "log_prob"
    outputs = ("prediction", "log_prob", "is_greedy")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options = self.options
        self._is_seq2seq = getattr(self.checkpoint.config, "is_encoder_decoder", False)
        self.head = "ForSeq2SeqLM" if self._is_seq2seq else "ForCausalLM"
        self.stored = ("choices", LABEL) if self.scores else ("choices",)
        if options.shots and self.questions.prompts is None:
            raise typer.BadParameter("the rows have no prompt to put examples before.", param_hint="--shots")
        self._shots = Shots(setup, self._examples_of)

    def _examples_of(self, table: Table) -> Callable[[Block], Iterator[Solved]]:
        questions = Questions(table, self.options, True, self.questions.is_chat)

        def read(block: Block) -> Iterator[Solved]:
            for position, row in enumerate(questions.rows(block)):
                with naming_rows(block, questions.fields, position):
                    example = read_example(row, block.arrow is not None)
                yield Solved(example.prompt, example.answers[example.label or 0][1], (row["prompt"], row["choices"]))

        return read

    def describe(self) -> str:
        return super().describe() + self._shots.describe() + "; with the chat template" * self.questions.is_chat

    def settings(self) -> Row:
        options = self.options
        return {
            "prompt": options.prompt,
            "shots": options.shots or 0,
            "chat": self.questions.is_chat,
            "system": options.system,
        }

    def encode(self, block: Block) -> Sequence[Row | None]:
        given = self.questions.rows(block)
        prompted = [{**row, "prompt": self._after_examples(row["prompt"])} for row in given]
        made = self.encode_rows(block, prompted, self.questions.fields)
        return [
            None
            if self._shots.skips((row["prompt"], row["choices"]), self.notices, block, position)
            else {**own, "choices": row["choices"]}
            for position, (own, row) in enumerate(zip(made, given, strict=True))
        ]

    def _after_examples(self, prompt: Any) -> Any:
        prompts = self.questions.prompts
        return prompt if prompt is None or prompts is None else self._shots.before(prompt, prompts.system)

    def run_options(self, model: Any, keep: Sequence[str]) -> dict[str, Any]:
        if not self._is_seq2seq:
            require_causal(self, model)
        return {"lengths": None}

    def figures(self, stats: Row) -> Row:
        return computed_tokens(stats) | {"tokens": stats["tokens"], "shots": len(self._shots)}


class ByHead(ChoiceTask):
    """The model reads each choice with the prompt, as a pair of texts."""

    head, value = "ForMultipleChoice", "logits"
    outputs, metrics = ("prediction", "logits"), ("accuracy",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        for flag in ("shots", "shots_from", "chat", "system"):
            if getattr(self.options, flag):
                raise typer.BadParameter("it is for language models. Leave it out.", param_hint=flag_of(flag))
        self.notes = self.stored = ("choices", LABEL) if self.scores else ("choices",)

    def encode(self, block: Block) -> Sequence[Row]:
        given = self.questions.rows(block)
        for position, row in enumerate(given):
            if found := next(filter(None, map(text_problem, [row["prompt"], *row["choices"]])), None):
                raise RowError(block.where(position), f"expected text, but found {found}. Fix the row.")
        owners = [position for position, row in enumerate(given) for _ in row["choices"]]
        pairs = [given[owner]["prompt"] for owner in owners], [choice for row in given for choice in row["choices"]]
        made, rows = iter(self.tokenise(block, *pairs, owners=owners)), []
        for row in given:
            own = list(islice(made, len(row["choices"])))
            labels = {LABELS: row[LABEL], LABEL: row[LABEL]} if self.scores else {}
            rows.append({name: [pair[name] for pair in own] for name in own[0]} | {"choices": row["choices"], **labels})
        return rows

    def run_options(self, model: Any, keep: Sequence[str]) -> dict[str, Any]:
        return {**reading_step(model, keep, self.scores, _read, {"prediction": ("row",)}), "lengths": None}

    def score(self, column: Columns) -> Measures:
        self.facts["correct"] = sum(map(operator.eq, column("prediction"), column(LABEL)))
        return tasks.of_choices(column)


def _read(outputs: Any, batch: Batch) -> Row:
    return {"prediction": outputs["logits"].argmax(-1).tolist()}


def make(setup: Setup) -> Task:
    has_head = (setup.checkpoint.config.architectures or [""])[0].endswith("ForMultipleChoice")
    return ByHead(setup) if has_head else ByLikelihood(setup)
