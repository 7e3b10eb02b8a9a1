"""What a task is: how a table's rows become model inputs, what is run, and how the answers are scored."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import typer

from batchloom.batching.names import DECODER, IDS, LABELS, PER_TOKEN
from batchloom.cli.columns import choose_label, texts_of, unused_texts
from batchloom.cli.data.options import Dialect
from batchloom.cli.data.table import Block, Table
from batchloom.cli.exits import RowError
from batchloom.cli.models import Checkpoint, token_limit
from batchloom.cli.options import Options
from batchloom.cli.tasks.labels import Renamings
from batchloom.cli.terminal import note, warning
from batchloom.cli.wording import naming_rows
from batchloom.core.errors import BatchError, count
from batchloom.core.model import ModelInfo, context_length
from batchloom.results.results import Results
from batchloom.results.scoring.tasks import Columns, Measures
from batchloom.running.executors.model_call import ModelCall, ReadingStep
from batchloom.running.options import Options as RunOptions
from batchloom.text.encoder import Encoder
from batchloom.text.tokens import tokenise

Row = dict[str, Any]
TRUNCATED, SKIPPED = "truncated", "skipped"
# The fields that a task or a collator may give the model. A file's column must not be taken for one of them.
INPUT_NAMES = frozenset({*PER_TOKEN, *DECODER, LABELS, "word_ids", "completion_mask", "second_text"})


@dataclass(frozen=True)
class Setup:
    """`scores` is true for `evaluate` and false for `predict`."""

    checkpoint: Checkpoint
    table: Table
    options: Options
    scores: bool
    dialect: Dialect


class Verdict(NamedTuple):
    """One row in a report. The higher `badness`, the worse; `details` stand beside the row's text."""

    badness: float
    details: Mapping[str, object]


class Notice(NamedTuple):
    """What was done with some rows. Their number, such as "3 rows", goes between `before` and `after`."""

    kind: str
    before: str
    after: str = ""
    column: str | None = None

    @classmethod
    def empty(cls, kind: str, column: str) -> Notice:
        return cls(kind, f"{column!r} is empty in", column=column)

    @classmethod
    def truncated(cls, limit: int | None, at_start: bool = False) -> Notice:
        return cls(TRUNCATED, "truncated", f"{'at the start ' * at_start}to {limit:,} tokens")

    def about(self, rows: str) -> str:
        return f"{self.before} {rows} {self.after}".rstrip()


class Notices:
    """Counts the rows that were not taken as they are, and says each kind once, with its first row."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self._first: dict[str, tuple[Notice, str]] = {}
        self._in_block: set[tuple[str, int]] = set()

    def add(self, notice: Notice, block: Block, position: int) -> None:
        kind = notice.kind
        self.counts[kind] += (kind, position) not in self._in_block
        self._in_block.add((kind, position))
        self._first.setdefault(kind, (notice, block.where(position)))

    def next_block(self) -> None:
        """Within a block a row counts once, even if both its texts were cut."""
        self._in_block.clear()

    def say(self) -> None:
        for kind, (notice, where) in self._first.items():
            warning(f"{notice.about(count(self.counts[kind], 'row'))}; the first is {where}.")


class Task(ABC):
    """The constructor chooses the columns. Then come `load`, `encode` for each block, `run_options` and `score`.

    Attributes:
        head: What follows `AutoModel` in the name of the class that loads the model.
        texts, label: The chosen columns.
        outputs: What `--out` stores of the model's answers.
        scored: The outputs that `score` and `judge` read.
        derived: The names that `derive` may give. `--out` gets them when the run has ended.
        notes: Fields of the encoded rows that are not for the model. Those in `stored` go to `--out` too.
        metrics: The names of what `score` returns. The loss comes from `evaluate` itself.
        measures: What `score` returned.
        facts: More keys for `--json`.
        limit: The most tokens in a row.
        slides: Whether a longer row is scored by a sliding window.
        has_choices: Whether a row has a list of ids for each choice.
        takes_pairs: Whether `--text` may be given twice.
    """

    head: str
    texts: list[str]
    label: str | None = None
    outputs: tuple[str, ...]
    scored: tuple[str, ...] = ()
    derived: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    stored: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    takes_pairs = slides = has_choices = False
    objective: Any = None
    unused_weights: tuple[str, ...] = ()
    worst = "The rows with the highest loss."

    def __init__(self, setup: Setup) -> None:
        self.checkpoint, self.table = setup.checkpoint, setup.table
        self.options, self.scores = setup.options, setup.scores
        self.notices, self.tokenizer = Notices(), setup.checkpoint.tokenizer
        self.renamings = Renamings(self.options.label_map)
        self.facts: dict[str, Any] = {}
        self.measures: Measures = {}
        self.limit: int | None = None

    def choose_label(self, usual: Sequence[str], required: bool = True) -> str | None:
        """`predict` needs none, but carries it along."""
        options = self.options
        return choose_label(self.table, options.label, required and self.scores, usual, options.text or ())

    def announce(self, name: str) -> None:
        note(f"task {name}: {self.describe()}")
        self.warn_of_unused_texts()

    def describe(self) -> str:
        """The choices that were made, for the user to check."""
        labels = f", labels from {self.label!r}" if self.label and self.scores else ""
        return f"text from {' and '.join(map(repr, self.texts))}{labels}"

    def warn_of_unused_texts(self) -> None:
        """Unless the user chose the columns."""
        options = self.options
        if options.text or options.prompt is not None:
            return
        if unused := unused_texts(
            self.table, [*self.texts, self.label, *self.other_columns(), *self.table.slicing, *(options.keep or ())]
        ):
            names = ", ".join(map(repr, unused[:5]))
            warning(f"the model is not given the text in {names}. {self.how_to_use(unused[0])}")

    def other_columns(self) -> list[str]:
        """Those that the model is given beside `texts`."""
        return []

    def how_to_use(self, unused: str) -> str:
        if self.takes_pairs and len(self.texts) == 1:
            return f"For a pair, pass both in the model's order: --text {unused!r} --text {self.texts[0]!r}."
        return "Choose with --text."

    def quoted_columns(self) -> list[str]:
        """The columns that `--out` stores beside each answer."""
        return self.texts

    def load(self) -> Any:
        wants_weights = any("attentions" in name for name in self.options.keep or ())
        attention = {"attn_implementation": "eager"} if wants_weights else {}
        model = self.checkpoint.load_model(self.head, self.options.dtype.value, self.unused_weights, **attention)
        context, asked = context_length(model), self.options.max_length
        # For a model with no last position, such as T5, the tokenizer's limit is advice that the user may overrule.
        self.limit = token_limit(asked, context, None if asked and not context else self.tokenizer.model_max_length)
        return model

    def check_window(self, most: int | None, usual: int | None) -> int | None:
        """The tokens in a window, for a model that takes `most` and by default gets `usual`."""
        window = self.options.context or usual
        if most and window and window > most:
            raise typer.BadParameter(f"the model takes at most {most:,} tokens.", param_hint="--context")
        if self.options.stride and self.options.stride >= (window or 0):
            problem = f"it must be below the window's {window:,} tokens." if window else "it needs --context."
            raise typer.BadParameter(problem, param_hint="--stride")
        return window

    @abstractmethod
    def encode(self, block: Block) -> Sequence[Row | None]:
        """One entry for each row of the block: the model's inputs and the `notes`, or `None` to skip it."""

    def length(self, row: Row) -> int:
        return len(row[IDS])

    def warn(self) -> None:
        """Say what was found while encoding."""
        self.notices.say()
        self.renamings.warn_of_unused()

    @abstractmethod
    def run_options(self, model: Any, keep: Sequence[str]) -> dict[str, Any]:
        """For `evaluate`, such as its `step`."""

    def settings(self) -> dict[str, Any]:
        """What decides the stored values, beside the rows, the weights and `run_options`. A resumed run compares it."""
        return {}

    def figures(self, stats: Row) -> dict[str, Any]:
        """More keys for `--json`, from the run's `stats`."""
        return {}

    def score(self, column: Columns) -> Measures:
        """The metrics, from the `scored` outputs and the encoded rows' fields."""
        return {}

    def derive(self, stored: Row) -> Row:
        """What follows from a row's `outputs` and `stored` fields, by flags that a resumed run may change."""
        return {}

    def conclude(self, results: Results) -> None:  # noqa: B027
        """Say what the answers show. `predict` calls this too."""

    def judge(self, row: Row, result: Row) -> Verdict:
        return Verdict(float(result["loss"]), {"loss": float(result["loss"])})

    def text_of(self, row: Row) -> Sequence[str] | None:
        """What a report quotes of the row, if that is not its text columns."""
        return None

    def sections(self) -> list[Element | None]:
        """The task's own parts of a report. `score` has run."""
        return []

    def read_texts(self, block: Block, name: str) -> list[str]:
        texts = texts_of(block, name)
        for position, text in enumerate(texts):
            if not text.strip():
                self.notices.add(Notice.empty(f"empty {name}", name), block, position)
        return texts

    def encode_rows(self, block: Block, rows: Sequence[Row], columns: Mapping[str, str | None]) -> list[Row]:
        return encode_rows(Encoder(self.tokenizer, self.limit), block, rows, columns, self.notices)

    def tokenise(
        self, block: Block, *texts: Sequence[Any], owners: Sequence[int] | None = None, **options: Any
    ) -> list[Any]:
        """Pairs and words too, with all the tokenizer's fields. It cuts long ones, since it knows which special tokens
        must stay. `owners` has each text's row, where rows have several.
        """
        special = self.tokenizer.num_special_tokens_to_add(pair=len(texts) == 2)
        if self.limit is not None and self.limit <= special * options.get("add_special_tokens", True):
            raise BatchError(f"--max-length {self.limit} leaves no room for text beside the special tokens. Raise it.")

        def encode(positions: Sequence[int], limit: int | None) -> list[Row]:
            columns = ([column[position] for position in positions] for column in texts)
            return token_rows(self.tokenizer, *columns, truncation=bool(limit), max_length=limit, **options)

        rows = encode(range(len(texts[0])), self.limit and self.limit + 1)
        if too_long := [position for position, row in enumerate(rows) if self.limit and len(row[IDS]) > self.limit]:
            notice = Notice.truncated(self.limit, self.tokenizer.truncation_side == "left")
            for position, row in zip(too_long, encode(too_long, self.limit), strict=True):
                rows[position] = row
                self.notices.add(notice, block, position if owners is None else owners[position])
        return rows

    def encode_texts(self, block: Block, *texts: Sequence[str], **options: Any) -> list[Row]:
        """As `tokenise`, for a task that has an answer for every row."""
        rows = self.tokenise(block, *texts, **options)
        for position, row in enumerate(rows):
            if not row[IDS]:
                raise RowError(block.where(position), "the text gives no tokens. Remove the row.")
        return rows


def encode_rows(
    encoder: Encoder, block: Block, rows: Sequence[Row], columns: Mapping[str, str | None], notices: Notices
) -> list[Row]:
    """The fields that `encode` gives these rows, one for each of the block's. `columns` is as for `naming_rows`."""
    with naming_rows(block, columns):
        encoded = encoder(rows, from_arrow=block.arrow is not None)
    for position, row in enumerate(encoded):
        if row.is_cut:
            notices.add(Notice.truncated(encoder.max_length, encoder.cuts_start(row)), block, position)
        if row.lacks_calls:
            notices.add(Notice("calls", "the chat template leaves out the tool calls of"), block, position)
    return [row.fields for row in encoded]


def token_rows(tokenizer: Any, *texts: Sequence[Any], **options: Any) -> list[Row]:
    """One row for each text or pair, without an attention mask, which the collator makes."""
    made = tokenise(tokenizer, *texts, **options)
    rows = [dict(zip(made, values, strict=True)) for values in zip(*made.values(), strict=True)]
    for number, row in enumerate(rows if options.get("is_split_into_words") else ()):
        row["word_ids"] = made.word_ids(number)
    return rows


def reading_step(
    model: Any,
    keep: Sequence[str],
    wants_loss: bool,
    read: Callable[..., Row],
    axes: Mapping[str, Any],
    **settings: Any,
) -> dict[str, Any]:
    """Options for a step that adds `read(outputs, batch, **settings)` to the model's own outputs."""
    call = ModelCall(ModelInfo.of(model), RunOptions(keep=tuple(keep), wants_loss=wants_loss))
    step = ReadingStep(call, functools.partial(read, **settings))
    return {"step": step, "axes": dict(axes), "loss": None if wants_loss else False}
