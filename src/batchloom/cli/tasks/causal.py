"""How well a language model predicts each row's next tokens."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
import typer

from batchloom.batching.names import COMPLETION, IDS, IGNORE, LABELS, MASK
from batchloom.batching.objectives.causal import CausalLM
from batchloom.cli.columns import TEXTS, USUAL_LABELS, as_list, choose_texts, texts_of
from batchloom.cli.data.table import Block
from batchloom.cli.exits import ModelError, RowError
from batchloom.cli.tasks.base import SKIPPED, Notice, Row, Setup, Task
from batchloom.cli.tasks.transcripts import Transcripts
from batchloom.cli.terminal import warning
from batchloom.cli.wording import naming_rows
from batchloom.core.compare import agree
from batchloom.core.errors import count
from batchloom.core.model import context_length, vocabulary_size
from batchloom.text.encoder import kept_tokens

_MASKS = (COMPLETION, "assistant_masks")


class LanguageTask(Task):
    """Each text is a row of its own. A long one is not cut, since `evaluate` scores it by a sliding window."""

    outputs: tuple[str, ...] = ("loss", "loss_weight", "log_prob")
    scored, slides = ("loss", "loss_weight"), True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.options.label is not None:
            raise typer.BadParameter("this task scores the texts themselves. Leave it out.", param_hint="--label")
        self.texts = self.choose_texts(self.choose_label(USUAL_LABELS, required=False))

    def choose_texts(self, label: str | None) -> list[str]:
        return choose_texts(self.table, self.options.text or [], label, pairs=False)

    def load(self) -> Any:
        model = super().load()
        self.limit, most = self.options.max_length, context_length(model)
        self.check_window(most, most)
        return model

    def encode(self, block: Block) -> Sequence[Row | None]:
        name = self.texts[0]
        return self.without_blanks(block, [{"text": text} for text in texts_of(block, name)], {"text": name})

    def without_blanks(self, block: Block, given: list[Row], columns: dict[str, str]) -> list[Row | None]:
        rows: list[Row | None] = []
        for position, row in enumerate(self.encode_rows(block, given, columns)):
            if is_blank := COMPLETION not in row and not (given[position]["text"].strip() and row[IDS]):
                name = columns["text"]
                self.notices.add(Notice(SKIPPED, "skipped", f"with no text in {name!r}", name), block, position)
            rows.append(None if is_blank else row)
        return rows

    def run_options(self, model: Any, keep: Sequence[str]) -> dict[str, Any]:
        return {"context": self.options.context, "stride": self.options.stride}

    def figures(self, stats: Row) -> Row:
        if not stats["loss_weight"]:
            warning("no token was scored, so there is no loss. The texts are too short, or too few are masked.")
        return {"tokens": round(stats["loss_weight"]), "windowed_rows": stats["windowed_rows"]}


class CausalTask(LanguageTask):
    head, objective = "ForCausalLM", CausalLM()

    def run_options(self, model: Any, keep: Sequence[str]) -> dict[str, Any]:
        require_causal(self, model)
        return super().run_options(model, keep)

    def figures(self, stats: Row) -> Row:
        return super().figures(stats) | computed_tokens(stats)


class Causal(CausalTask):
    """Text, chats, or prompts with their completions."""

    def choose_texts(self, label: str | None) -> list[str]:
        self._transcripts = Transcripts(self.table, self.options.text or [], label)
        return self._transcripts.columns

    def describe(self) -> str:
        hint = "" if self.scores else "; it scores the texts, and --task generate continues them"
        return self._transcripts.describe() + hint

    def encode(self, block: Block) -> Sequence[Row | None]:
        transcripts = self._transcripts
        rows = self.without_blanks(block, transcripts.rows(block), transcripts.fields)
        for row in filter(None, () if transcripts.is_plain else rows):
            row.setdefault(COMPLETION, [1] * len(row[IDS]))
        return rows

    def text_of(self, row: Row) -> Sequence[str] | None:
        return None if self._transcripts.is_plain else [self.tokenizer.decode(row[IDS])]


class CausalOnIds(CausalTask):
    """A file that is tokenised already, perhaps with masks or labels that say what to score."""

    def choose_texts(self, label: str | None) -> list[str]:
        lists = (name for name in (*_MASKS, LABELS, MASK) if name in self.table.columns)
        self._others = [name for name in lists if name != LABELS or any(map(as_list, self.table.sample(name)))]
        return [IDS]

    def describe(self) -> str:
        return f"token ids from {IDS!r}" + "".join(f", with {name!r}" for name in self._others)

    def warn_of_unused_texts(self) -> None:
        """They are what the ids were made from."""

    def quoted_columns(self) -> list[str]:
        return []

    def text_of(self, row: Row) -> Sequence[str]:
        return [self.tokenizer.decode(row[IDS])]

    def load(self) -> Any:
        model = super().load()
        self._vocabulary = vocabulary_size(model) or len(self.tokenizer)
        return model

    def encode(self, block: Block) -> Sequence[Row | None]:
        columns = {name: block.column(name) for name in (IDS, *self._others)}
        return [self._row({name: cells[at] for name, cells in columns.items()}, block, at) for at in range(len(block))]

    def _row(self, cells: Row, block: Block, position: int) -> Row | None:
        where = block.where(position)
        row = {name: self._numbers(name, cell, where) for name, cell in cells.items()}
        for name, values in row.items():
            if len(values) != len(row[IDS]):
                problem = f"{count(len(values), 'value')} in {name!r} for {count(len(row[IDS]), 'token')}. Fix the row."
                raise RowError(where, problem, name)
        if MASK in row:  # The file's own padding.
            real = row.pop(MASK)
            row = {name: list(compress(values, real)) for name, values in row.items()}
        if not row[IDS]:
            self.notices.add(Notice(SKIPPED, "skipped", "with no tokens", IDS), block, position)
            return None
        if self.limit is None or len(row[IDS]) <= self.limit:
            return row
        kept = slice(self.limit)
        limiting = [
            [value != IGNORE for value in row[name]] if name == LABELS else row[name] for name in row if name != IDS
        ]
        if 1 in (scored := [int(all(bits)) for bits in zip(*limiting, strict=True)]) and 0 in scored[1:]:
            with naming_rows(block, {IDS: IDS}, position):
                kept = kept_tokens([scored], self.limit, [IDS], may_lose_end=True)
        self.notices.add(Notice.truncated(self.limit), block, position)
        return {name: values[kept] for name, values in row.items()}

    def _numbers(self, name: str, cell: Any, where: str) -> list[int]:
        items, size = as_list(cell), self._vocabulary if name in (IDS, LABELS) else 2
        if items is None:
            raise RowError(where, f"expected a list in {name!r}, but found {repr(cell)[:40]}. Fix the row.", name)
        items = [int(item) if isinstance(item, str) and item.isdecimal() and len(item) < 19 else item for item in items]
        for item in items:
            if not isinstance(item, int) or not (0 <= item < size or (item == IGNORE and name == LABELS)):
                fix = "Tokenise with the model's own tokenizer." if name == IDS else "Fix the row."
                problem = f"expected whole numbers from 0 to {size - 1:,} in {name!r}, but found {repr(item)[:40]}."
                raise RowError(where, f"{problem} {fix}", name)
        return list(map(int, items))


def require_causal(task: Task, model: Any) -> None:
    """XLNet and BERT load as causal models too, and would be shown each token that they are to predict."""
    middle = len(task.tokenizer) // 2
    samples = torch.tensor([[middle, middle + 1, last] for last in (middle + 2, middle - 1)], device=model.device)
    with torch.no_grad():
        first, second = (model(input_ids=ids[None]).logits[0, :-1] for ids in samples)
    if not agree(first, second, half=task.options.dtype.value != "float32"):
        raise ModelError(f"{task.checkpoint.name} sees the tokens that follow, so it is no causal language model.")


def computed_tokens(stats: Row) -> Row:
    return {"total_tokens": stats["tokens"], "computed_tokens": stats["computed_tokens"]} if "tokens" in stats else {}


def make(setup: Setup) -> Task:
    table, given = setup.table, setup.options.text
    has_ids = IDS in table.columns and (given == [IDS] or not (given or any(map(table.has, TEXTS))))
    return CausalOnIds(setup) if has_ids else Causal(setup)
