"""The commands' flags, and which tasks take them. `--help` imports this, so it imports nothing heavy."""

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer


class TaskSpec(NamedTuple):
    """A task is the module of its name in `tasks`, whose `make(setup)` gives a `Task`.

    Attributes:
        needs: The model that the task is for, as a message names it.
        heads: How the names of such models' classes end. With none, any model will do.
        flags: The fields of `Options` that it takes, of those that not every task does.
    """

    needs: str
    heads: tuple[str, ...]
    flags: tuple[str, ...]


_CAUSAL = ("ForCausalLM", "LMHeadModel")
_GENERATING = (*_CAUSAL, "ForConditionalGeneration")
SHOT_FLAGS = ("shots", "shots_from")
_PROMPT_FLAGS = ("prompt", "chat", "system", *SHOT_FLAGS)
_DECODING_FLAGS = ("max_new_tokens", "stop", "num_beams", "temperature", "top_p", "samples")
GENERATION_FLAGS = (*_PROMPT_FLAGS, *_DECODING_FLAGS, "answer", "numeric")

TASKS = {
    "classify": TaskSpec("a sequence classifier", ("ForSequenceClassification",), ("label_map",)),
    "rank": TaskSpec("a reranker", ("ForSequenceClassification",), ("query", "cutoff")),
    "tag": TaskSpec("a token classifier", ("ForTokenClassification",), ("label_map", "context", "stride")),
    "masked": TaskSpec(
        "a masked language model",
        ("ForMaskedLM", "ForPreTraining", "WithLMHeadModel"),
        ("context", "stride", "mask_rate"),
    ),
    "causal": TaskSpec("a causal language model", _CAUSAL, ("context", "stride")),
    "generate": TaskSpec("a model that generates", _GENERATING, GENERATION_FLAGS),
    "choice": TaskSpec(
        "a model that scores choices",
        (*_GENERATING, "ForMultipleChoice"),
        (*_PROMPT_FLAGS, "choices", "label_map"),
    ),
    "embed": TaskSpec("an encoder", (), ("pooling", "normalize", "prompt")),
}

if TYPE_CHECKING:
    TaskName = Enum
else:
    TaskName = Enum("TaskName", {name: name for name in TASKS}, type=str)


class Precision(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class Pooling(str, Enum):
    mean = "mean"
    cls = "cls"
    max = "max"
    last = "last"
    none = "none"


def _panel(title: str | None) -> Any:
    def flag(text: str, metavar: str | None = None, *names: str, **options: Any) -> Any:
        return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=title, show_default=False, **options)

    return flag


_main, _running, _language = _panel(None), _panel("Running"), _panel("Tasks causal, masked and tag")
_prompting, _choosing = _panel("Tasks generate and choice"), _panel("Task choice")
_generating, _embedding = _panel("Task generate"), _panel("Task embed")
_ranking = _panel("Task rank")
_text, _tokens, _padding = _panel("Files of text"), _panel("Files with input_ids"), _panel("Padding")


@dataclass(frozen=True)
class Options:
    """The flags of `evaluate` and `predict`. A flag that only some tasks take is `None` unless it was given."""

    task: Annotated[TaskName | None, _main(f"{', '.join(TASKS)}. By default from the model's config.", "NAME")] = None
    text: Annotated[list[str] | None, _main("The text column. Give it twice for a pair.", "COLUMN")] = None
    label: Annotated[str | None, _main("The column of labels, tags or reference answers.", "COLUMN")] = None
    label_map: Annotated[list[str] | None, _main("Read a label as another, as in person=PER.", "OLD=NEW")] = None
    keep: Annotated[list[str] | None, _main("One more output or column to store in --out.", "NAME")] = None
    overwrite: Annotated[bool, _main("Start over in --out.", None, "--overwrite")] = False
    limit: Annotated[int | None, _main("Use only the first N rows.", "N", min=1)] = None
    max_length: Annotated[int | None, _main("Cut texts to this many tokens.", "N", min=1)] = None

    max_tokens: Annotated[int | None, _running("The most tokens in a batch.", "N", min=1)] = None
    batch_size: Annotated[int | None, _running("The most rows in a batch.", "N", min=1)] = None
    device: Annotated[str | None, _running("Such as cpu or cuda:1. By default a GPU if there is one.", "NAME")] = None
    dtype: Annotated[Precision, _running("float32 (the default), bfloat16 or float16.", "NAME")] = Precision.float32
    trust_remote_code: Annotated[bool, _running("Run the model's own code.", None, "--trust-remote-code")] = False
    seed: Annotated[int, _running("For masks, sampling and intervals. By default 0.", "N", min=0)] = 0

    context: Annotated[int | None, _language("Run longer rows in windows of N tokens.", "N", min=3)] = None
    stride: Annotated[int | None, _language("How far the window moves. By default half of it.", "N", min=1)] = None
    mask_rate: Annotated[float | None, _language("The share to mask. By default 0.15.", "X", min=0, max=1)] = None

    prompt: Annotated[str | None, _prompting("A template: 'Q: {question} A:'. For embed, also a prefix.", "TEXT")] = (
        None
    )
    chat: Annotated[bool | None, _prompting("Use the chat template, as generate does by default.")] = None
    system: Annotated[str | None, _prompting("A system message for the chat template.", "TEXT")] = None
    shots: Annotated[int | None, _prompting("Put N solved examples before each prompt.", "N", min=0)] = None
    shots_from: Annotated[str | None, _prompting("Their file. By default DATA's first rows.", "FILE")] = None

    max_new_tokens: Annotated[int | None, _generating("The longest answer. By default 128.", "N", min=1)] = None
    stop: Annotated[list[str] | None, _generating(r"End an answer at this text, as in '\n\n'. Repeatable.", "TEXT")] = (
        None
    )
    num_beams: Annotated[int | None, _generating("Search with N beams.", "N", min=1)] = None
    temperature: Annotated[float | None, _generating("Sample at this temperature.", "X", min=0)] = None
    top_p: Annotated[float | None, _generating("Sample from the likeliest tokens that add up to X.", "X")] = None
    samples: Annotated[int | None, _generating("Sample N answers a row, for pass@k and a vote.", "N", min=1)] = None
    answer: Annotated[str | None, _generating("Exact match compares this pattern's last match.", "REGEX")] = None
    numeric: Annotated[bool | None, _generating("Compare each text's final number.", None, "--numeric")] = None

    choices: Annotated[list[str] | None, _choosing("The column of choices, or each choice's.", "COLUMN")] = None

    query: Annotated[str | None, _ranking("Rows with the same value here are one query's.", "COLUMN")] = None
    cutoff: Annotated[list[int] | None, _ranking("Score the top K. By default 10. Repeatable.", "K", min=1)] = None

    pooling: Annotated[Pooling | None, _embedding("mean, cls, max, last, or none for each token's.", "HOW")] = None
    normalize: Annotated[bool | None, _embedding("Scale each vector to length 1.")] = None


@dataclass(frozen=True)
class CheckOptions:
    """The flags of `check`."""

    tokenizer: Annotated[str | None, _main("Tokenises text, and gives the vocabulary and context.", "NAME")] = None
    model: Annotated[str | None, _main("Also gives the task and classes. Only its config is read.", "NAME")] = None
    context: Annotated[int | None, _main("The most tokens in a row, if not the model's.", "N", min=1)] = None
    max_length: Annotated[int | None, _main("Longer rows will be cut, so are no fault.", "N", min=1)] = None
    trust_remote_code: Annotated[bool, _main("Run the model's own code.", None, "--trust-remote-code")] = False

    text: Annotated[list[str] | None, _text("The text column. Give it twice for a pair.", "COLUMN")] = None
    label: Annotated[str | None, _text("The column of labels, tags or answers.", "COLUMN")] = None
    task: Annotated[TaskName | None, _text("As for evaluate. It needs --model.", "NAME")] = None
    label_map: Annotated[list[str] | None, _text("As for evaluate. It needs --model.", "OLD=NEW")] = None
    prompt: Annotated[str | None, _text("As for evaluate. It needs --model.", "TEXT")] = None
    choices: Annotated[list[str] | None, _text("The column of choices, or each choice's.", "COLUMN")] = None
    shots: Annotated[int | None, _text("As for evaluate. It needs --model.", "N", min=0)] = None
    shots_from: Annotated[str | None, _text("As for evaluate. It needs --model.", "FILE")] = None

    optional: Annotated[list[str] | None, _tokens("A numeric field that rows may lack.", "FIELD")] = None
    meta: Annotated[list[str] | None, _tokens("A field that is not for the model.", "FIELD")] = None

    batch_size: Annotated[int, _padding("The rows in a fixed batch. By default 32.", "N", min=1)] = 32
    max_tokens: Annotated[int, _padding("The budget of a batch or pack. By default 4096.", "N", min=1)] = 4096


By = Annotated[str | None, _main("Give the metrics for each value of this column too.", "COLUMN")]
Cluster = Annotated[str | None, _main("Intervals draw rows with the same value here together.", "COLUMN")]


@dataclass(frozen=True)
class CompareOptions:
    """The flags of `compare`."""

    by: By = None
    cluster: Cluster = None
    same: Annotated[list[str] | None, _main("Only this column need agree between the runs.", "COLUMN")] = None
    show: Annotated[int | None, _main("List N mended and N broken rows.", "N", min=0)] = None
    seed: Annotated[int, _main("For the resamples. By default 0.", "N", min=0)] = 0
    resamples: Annotated[int | None, _main("How many. By default 2,000.", "N", min=100)] = None


def flag_of(field: str) -> str:
    return f"--{field.replace('_', '-')}"
