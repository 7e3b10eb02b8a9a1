"""Which of each row's choices a language model finds likeliest, or a multiple-choice head picks."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import typer

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, LABELS
from batchloom.batching.objectives.choices import Choices
from batchloom.cli.columns import text_problem
from batchloom.cli.data.sources import open_table
from batchloom.cli.data.table import Block, Table
from batchloom.cli.exits import RowError
from batchloom.cli.options import flag_of
from batchloom.cli.tasks.base import SKIPPED, Notice, Row, Setup, Task, Verdict, reading_step
from batchloom.cli.tasks.causal import computed_tokens, require_causal
from batchloom.cli.tasks.prompts import wants_chat
from batchloom.cli.tasks.questions import Questions
from batchloom.cli.wording import naming_rows
from batchloom.core.errors import BatchError, count
from batchloom.text.examples import LABEL, Example, read_example
from batchloom.text.messages import ASSISTANT, Message, content_text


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
        return self.questions.choices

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
        if options.shots_from is not None and options.shots is None:
            raise typer.BadParameter("say how many examples with --shots N.", param_hint="--shots-from")
        self._source = _open_examples(setup) if options.shots else self.table
        self._examples: list[Example] = []
        self._asked: list[tuple[Any, Any]] = []
        if options.shots:
            self._read_examples(options.shots)

    def _read_examples(self, shots: int) -> None:
        if self.questions.prompts is None:
            raise typer.BadParameter("the rows have no prompt to put examples before.", param_hint="--shots")
        if shots > (most := len(self._source) - (self._source is self.table)):
            problem = f"--shots {shots} is too many: {self._source.name} can give {count(most, 'example')}."
            raise BatchError(f"{problem} Lower it, or name a longer file with --shots-from.")
        questions = Questions(self._source, self.options, True, self.questions.is_chat)
        for whole in self._source.blocks():
            block = whole.cut(0, shots - len(self._examples))
            for position, row in enumerate(questions.rows(block)):
                with naming_rows(block, questions.fields, position):
                    self._examples.append(read_example(row, block.arrow is not None))
                self._asked.append((row["prompt"], row["choices"]))
            if len(self._examples) == shots:
                return

    def describe(self) -> str:
        shots = f"; after the first {count(len(self._examples), 'row')} of {self._source.name}, solved"
        return super().describe() + shots * bool(self._examples) + "; with the chat template" * self.questions.is_chat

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
        rows: list[Row | None] = [{**own, "choices": row["choices"]} for own, row in zip(made, given, strict=True)]
        for position in (at for at, row in enumerate(given) if (row["prompt"], row["choices"]) in self._asked):
            if self._source is self.table:
                self.notices.add(Notice(SKIPPED, "skipped", "that --shots gives as examples"), block, position)
                rows[position] = None
            else:
                self.notices.add(Notice("given away", "the examples give away the answer to"), block, position)
        return rows

    def _after_examples(self, prompt: Any) -> Any:
        """As text, in lm-eval's layout. In a chat, each example is a turn of the user and one of the assistant."""
        solved = [(example.prompt, example.answers[example.label or 0][1]) for example in self._examples]
        if prompt is None or self.questions.prompts is None:
            return prompt
        if all(isinstance(asked, str) for asked in [prompt, *(asked for asked, _ in solved)]):
            return "".join(f"{asked} {answer}\n\n" for asked, answer in solved) + prompt
        turns = [turn for asked, answer in solved for turn in (*_turns(asked, "user"), *_turns(answer, ASSISTANT))]
        own = _turns(prompt, "user")
        start = int(own[0]["role"] == "system")
        return [
            *self.questions.prompts.system,
            *own[:start],
            *(turn for turn in turns if turn["role"] != "system"),
            *own[start:],
        ]

    def run_options(self, model: Any, keep: Sequence[str]) -> dict[str, Any]:
        if not self._is_seq2seq:
            require_causal(self, model)
        return {"lengths": None}

    def figures(self, stats: Row) -> Row:
        return computed_tokens(stats) | {"tokens": stats["tokens"], "shots": len(self._examples)}


def _turns(said: Any, role: str) -> list[Message]:
    return [{"role": role, "content": said}] if isinstance(said, str) else list(said)


def _open_examples(setup: Setup) -> Table:
    """With `--split`, a data set's examples come from its split `train`."""
    if (name := setup.options.shots_from) is None:
        return setup.table
    if os.path.isfile(name):  # noqa: PTH113 (Path raises for a name that is too long)
        return open_table([name], replace(setup.dialect, split=None, subset=None))
    return open_table([name], replace(setup.dialect, split=setup.dialect.split and "train"))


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

    def score(self, answered: Iterable[tuple[Row, Row]]) -> dict[str, float]:
        hits = [row[LABEL] == int(result["prediction"]) for row, result in answered]
        self.facts["correct"] = sum(hits)
        return {"accuracy": sum(hits) / len(hits)}


def _read(outputs: Any, batch: Batch) -> Row:
    return {"prediction": outputs["logits"].argmax(-1).tolist()}


def make(setup: Setup) -> Task:
    has_head = (setup.checkpoint.config.architectures or [""])[0].endswith("ForMultipleChoice")
    return ByHead(setup) if has_head else ByLikelihood(setup)
