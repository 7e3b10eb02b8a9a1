"""A tag for each word, scored by whole entities. seqscore reads the tags as the CoNLL script does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import torch
from seqscore import scoring

from batchloom.batching.batch import Batch
from batchloom.batching.names import IDS, IGNORE, LABELS
from batchloom.batching.tags import align_tags
from batchloom.cli.columns import (
    TEXTS,
    as_list,
    choose_texts,
    holds_words,
    refuse_word_rows,
    text_problem,
    usual_tags,
    usual_words,
)
from batchloom.cli.data.names import how_to_fix
from batchloom.cli.data.table import Block
from batchloom.cli.exits import ModelError, RowError
from batchloom.cli.models import token_limit
from batchloom.cli.report import tables
from batchloom.cli.tasks.base import SKIPPED, Notice, Row, Setup, Task, Verdict, reading_step
from batchloom.cli.tasks.labels import Renamings, are_unnamed, class_names, listed, spelled, whole_number
from batchloom.cli.terminal import note, warning
from batchloom.core.errors import BatchError, count
from batchloom.core.model import context_length
from batchloom.results.scoring import tasks
from batchloom.results.scoring.entities import OUTSIDE, as_iob2, mentions, split_tag
from batchloom.results.scoring.tasks import Columns, Measures

_SHOWN = 24
_STARTS, _PROSE = "word_starts", "word_source"


def marks_entities(names: Sequence[str]) -> bool:
    """As opposed to giving each word a class of its own, such as a part of speech."""
    return OUTSIDE in names or any(name[:2] in ("B-", "I-", "B_", "I_") for name in names)


def entities(words: Sequence[str], tags: Sequence[str], prose: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """`prose` has the `text` that the words were cut from, and each one's `offsets` in it."""

    def quote(start: int, end: int) -> str:
        if prose is None:
            return " ".join(words[start:end])
        return str(prose["text"][prose["offsets"][start][0] : prose["offsets"][end - 1][1]]).strip()

    spans = [(found.type, found.span.start, found.span.end) for found in mentions(tags)]
    return [{"text": quote(start, end), "type": kind, "start": start, "end": end} for kind, start, end in spans]


class TagNames:
    """A file's tags to the model's `names`. `data_names` are a data set's own for its ids, which may differ."""

    def __init__(self, names: list[str], data_names: list[str] | None, renamings: Renamings) -> None:
        if data_names is not None and are_unnamed(names) and len(names) == len(data_names):
            names = data_names
        self.names, self._numbered, self._renamed = names, data_names or names, renamings
        self.marks_entities = marks_entities(names)
        self._said = data_names is not None or are_unnamed(names)
        self._by_name = {name.casefold(): name for name in names}
        self._kinds = {kind.casefold(): kind for _, kind in map(split_tag, names)}
        self._ids = {(split_tag(name) if self.marks_entities else name): id_ for id_, name in enumerate(names)}
        self._unknown = Counter[str]()

    def name_of(self, value: Any) -> str:
        """The tag as the model spells it, if it knows it."""
        text = spelled(value)
        number = None if text.casefold() in self._by_name or text in self._renamed else whole_number(text)
        if not text:
            raise BatchError("an empty tag. Fill it in, or remove the row.")
        if text.startswith("-1") or (number is not None and number >= len(self._numbered)):
            found = f"the tag {text[:40]!r}"
            raise BatchError(f"{found}, but the tags are {listed(self._numbered)}. Use their ids or names.")
        if number is not None:
            text = self._numbered[number]
            if not self._said:
                self._said = True
                note(f"numbers among the tags are read as the model's ids: {listed(self.names)}")
        text = self._renamed.of(text)
        if not self.marks_entities:
            return self._by_name.get(text.casefold(), text)
        letter, kind = split_tag(text)
        kind = self._renamed.of(kind)
        return OUTSIDE if kind.upper() in ("", OUTSIDE) else f"{letter}-{self._kinds.get(kind.casefold(), kind)}"

    def ids_of(self, tags: list[str]) -> list[int]:
        """For the loss, which is then the same whichever scheme the file has. Unknown tags are left out of it."""
        if not self.marks_entities:
            ids = [self._ids.get(tag, IGNORE) for tag in tags]
        else:
            parts = [*map(split_tag, as_iob2(tags)), (OUTSIDE, "")]
            ids = [self._id(*part, ends=parts[place + 1][0] != "I") for place, part in enumerate(parts[:-1])]
        self._unknown.update(tag for tag, id_ in zip(tags, ids, strict=True) if id_ == IGNORE)
        return ids

    def _id(self, letter: str, kind: str, ends: bool) -> int:
        """In the model's scheme: its own letters for an entity's last word if it has them, and I if it has no B."""
        letters = ({"B": "SU", "I": "EL"}.get(letter, "") if ends else "") + letter + "I"
        return next((self._ids[known, kind] for known in letters if (known, kind) in self._ids), IGNORE)

    def warn(self) -> list[str]:
        """Name the tags that the model does not know, and return them."""
        if unknown := sorted(self._unknown):
            shown = ", ".join(f"{tag[:40]} ({self._unknown[tag]:,})" for tag in unknown[:_SHOWN])
            more = f" and {len(unknown) - _SHOWN:,} more" if unknown[_SHOWN:] else ""
            fix = "Rename a type with --label-map OLD=NEW"
            fix = "Name them, as in --label-map LABEL_0=O,LABEL_1=B-PER" if are_unnamed(self.names) else fix
            warning(
                f"the model does not know the tags {shown}{more}. They count as missed, and are left out of "
                f"the loss. Its own are {', '.join(self.names[:_SHOWN])}. {fix}."
            )
        return unknown


class Tag(Task):
    head, scored, worst = (
        "ForTokenClassification",
        ("prediction", "loss", "loss_weight"),
        "The rows with the most wrong tags.",
    )
    slides = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if not self.tokenizer.is_fast:
            raise ModelError(f"{self.checkpoint.name} has no fast tokenizer, which tagging needs to tell words apart.")
        if getattr(self.tokenizer, "add_prefix_space", None) is False:  # Or RoBERTa would see words without spaces.
            self.tokenizer = self.checkpoint.load_tokenizer(add_prefix_space=True)
        table = self.table
        refuse_word_rows(table, self.options.text, self.options.label, for_tagger=True)
        self.label = self.choose_label(usual_tags(table))
        usual = usual_words(table) or TEXTS
        self.texts = choose_texts(table, self.options.text or [], self.label, usual, pairs=False)
        self._is_split = holds_words(table, self.texts[0])
        self._is_prose = not self.scores and not self._is_split
        self._field = self.texts[0] if self._is_split else "words"
        data_names = table.class_names(self.label) if self.label else None
        self._tags = TagNames(class_names(self.checkpoint.config, self.renamings), data_names, self.renamings)
        self.outputs = ("prediction", "score", *(["entities"] if self._tags.marks_entities else []))
        self.metrics = (*(["f1", "precision", "recall"] if self._tags.marks_entities else []), "accuracy")
        self.stored = (self._field, "tags") if self.scores else (self._field,)
        self.notes = (*self.stored, _STARTS, _PROSE)

    def load(self) -> Any:
        model = super().load()
        most, self._longest = context_length(model), 0
        self._window = self.check_window(most, token_limit(most, self.tokenizer.model_max_length))
        self.limit = self.options.max_length
        return model

    def quoted_columns(self) -> list[str]:
        return [] if self._is_split else self.texts

    def warn_of_unused_texts(self) -> None:
        """Beside words, other columns of text are annotations, such as parts of speech."""
        if self._is_prose:
            super().warn_of_unused_texts()

    def _words(self, cell: Any, where: str) -> tuple[list[str], Row | None]:
        """The words and, if they were cut from prose, what `entities` needs to quote it."""
        words = as_list(cell)
        if words is None and not text_problem(cell):
            if not self._is_prose:
                return list(cell.split()), None
            made = self.tokenizer(cell, add_special_tokens=False, verbose=False, return_offsets_mapping=True)
            spans: dict[int, list[int]] = {}
            # `word_to_chars` would search all the tokens for each word.
            for word, (start, end) in zip(made.word_ids(), made["offset_mapping"], strict=True):
                if word is not None:
                    spans.setdefault(word, [start, end])[1] = end
            offsets = [[start, end] for start, end in spans.values() if cell[start:end].strip()]
            return [cell[start:end].strip() for start, end in offsets], {"text": cell, "offsets": offsets}
        if found := next(filter(None, map(text_problem, [cell] if words is None else words)), None):
            fix = how_to_fix(self.texts[0], cell, "--text")
            raise RowError(where, f"expected words in {self.texts[0]!r}, but found {found}. {fix}", self.texts[0])
        return words or [], None

    def _read_tags(self, cell: Any, words: list[str], where: str) -> list[str]:
        values = as_list(cell)
        values = ("" if cell is None else str(cell)).split() if values is None else values
        if len(values) != len(words):
            raise RowError(
                where,
                f"{count(len(words), 'word')} in {self.texts[0]!r}, but {count(len(values), 'tag')} in "
                f"{self.label!r}. Give each word one tag.",
                self.label,
            )
        try:
            return list(map(self._tags.name_of, values))
        except BatchError as error:
            raise RowError(where, error.problem) from None

    def encode(self, block: Block) -> list[Row | None]:
        sentences = [self._words(cell, block.where(place)) for place, cell in enumerate(block.column(self.texts[0]))]
        cells = block.column(self.label) if self.scores and self.label else None
        rows = self.tokenise(block, [words or [""] for words, _ in sentences], is_split_into_words=True)
        for place, (row, (words, prose)) in enumerate(zip(rows, sentences, strict=True)):
            word_ids, where = row.pop("word_ids"), block.where(place)
            starts = {word: token for token, word in reversed(list(enumerate(word_ids)))}
            row |= {self._field: words, _PROSE: prose, _STARTS: [starts.get(word) for word in range(len(words))]}
            if cells is not None:
                row["tags"] = self._read_tags(cells[place], words, where)
            if not words or not word_ids:
                self.notices.add(Notice(SKIPPED, "skipped", "without words"), block, place)
                rows[place] = None
                continue
            self._longest = max(self._longest, len(row[IDS]))
            if None in row[_STARTS]:
                notice = Notice("untagged", f"words that were cut off or give no tokens are tagged {OUTSIDE}, in")
                self.notices.add(notice, block, place)
            if cells is not None:
                ids = self._tags.ids_of(row["tags"])
                row[LABELS] = align_tags(word_ids, [id_ if word in starts else IGNORE for word, id_ in enumerate(ids)])
        return rows

    def warn(self) -> None:
        super().warn()
        self.facts |= {"unknown_tags": self._tags.warn()} if self.scores else {}

    def run_options(self, model: Any, keep: Sequence[str]) -> dict[str, Any]:
        axes = dict.fromkeys(self.outputs, ("row",))
        words = self._field if self._tags.marks_entities else None
        options = reading_step(model, keep, self.scores, _read, axes, names=self._tags.names, words=words)
        # Where no row needs a window, its size is no reason to refuse a folder.
        is_long = self._window is not None and self._longest > self._window
        return options | ({"context": self._window, "stride": self.options.stride} if is_long else {})

    def figures(self, stats: Row) -> Row:
        return {"windowed_rows": stats["windowed_rows"]}

    def settings(self) -> Row:
        return {"classes": self._tags.names}

    def _comparable(self, tags: Sequence[str]) -> Sequence[str]:
        return as_iob2(tags) if self._tags.marks_entities else tags

    def score(self, column: Columns) -> Measures:
        if self._tags.marks_entities:
            found = scoring.ClassificationScore()
            for said, wanted in zip(column("prediction"), column("tags"), strict=True):
                scoring.score_sequence_mentions(mentions(said), mentions(wanted), found)
            self.facts["types"] = {
                kind: {"f1": of.f1, "precision": of.precision, "recall": of.recall, "entities": of.total_ref}
                for kind, of in sorted(found.type_scores.items())
            }
        return tasks.of_tags(column, self._tags.marks_entities)

    def judge(self, row: Row, result: Row) -> Verdict:
        tags = zip(row[self._field], self._comparable(row["tags"]), self._comparable(result["prediction"]), strict=True)
        wrong = [f"{word}: {guess} for {wanted}" for word, wanted, guess in tags if wanted != guess]
        return Verdict(len(wrong), {"wrong tags": len(wrong), "predicted": ", ".join(wrong)})

    def text_of(self, row: Row) -> Sequence[str]:
        return [" ".join(row[self._field])]

    def sections(self) -> list[Element | None]:
        rows = [[kind, *scores.values()] for kind, scores in self.facts.get("types", {}).items()]
        return [tables.table("Entity types", ["type", "f1", "precision", "recall", "entities"], rows)]


def _read(outputs: Any, batch: Batch, names: Sequence[str], words: str | None) -> Row:
    """Each word has the tag of its first token. `words` is the field to quote entities from, if there are any."""
    logits = outputs["logits"].float()
    best, sureness = logits.argmax(-1).tolist(), logits.softmax(-1).amax(-1).tolist()
    tags, scores = [], []
    for row, starts in enumerate(batch.meta[_STARTS]):
        tags.append([OUTSIDE if start is None else names[best[row][start]] for start in starts])
        scores.append(torch.tensor([0.0 if start is None else sureness[row][start] for start in starts]))
    found = {"entities": list(map(entities, batch.meta[words], tags, batch.meta[_PROSE]))} if words else {}
    return {"prediction": tags, "score": scores, **found}


make = Tag
