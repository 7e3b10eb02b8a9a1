"""A tag for each word, scored by whole entities."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import torch
from seqscore import scoring

from batchloom.batching.batch import Batch
from batchloom.batching.names import IGNORE, LABELS
from batchloom.batching.tags import align_tags
from batchloom.cli.columns import TAGS, TEXTS, WORDS, as_list, choose_texts, holds_words, text_problem
from batchloom.cli.data.nested import how_to_fix
from batchloom.cli.data.table import Block
from batchloom.cli.exits import ModelError
from batchloom.cli.layouts import refuse_word_rows
from batchloom.cli.report import tables
from batchloom.cli.tasks.base import SKIPPED, Row, Setup, Task, Verdict, reading_step
from batchloom.cli.tasks.entities import OUTSIDE, as_iob2, entities, mentions
from batchloom.cli.tasks.labels import class_names
from batchloom.cli.tasks.tag_names import TagNames
from batchloom.core.errors import BatchError, count

_STARTS, _PROSE = "word_starts", "word_source"


class Tag(Task):
    head, scored, worst = (
        "ForTokenClassification",
        ("prediction", "loss", "loss_weight"),
        "The rows with the most wrong tags.",
    )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if not self.tokenizer.is_fast:
            raise ModelError(f"{self.checkpoint.name} has no fast tokenizer, which tagging needs to tell words apart.")
        if getattr(self.tokenizer, "add_prefix_space", None) is False:  # Or RoBERTa would see words without spaces.
            self.tokenizer = self.checkpoint.load_tokenizer(add_prefix_space=True)
        table = self.table
        refuse_word_rows(table, self.options.text, self.options.label, for_tagger=True)
        self.label = self.choose_label(TAGS)
        usual = WORDS if any(map(table.has, WORDS)) else TEXTS
        self.texts = choose_texts(table, self.options.text or [], self.label, usual, pairs=False)
        self._is_split = holds_words(self.texts[0])
        self._is_prose = not self.scores and not self._is_split
        self._field = self.texts[0] if self._is_split else "words"
        data_names = table.class_names(self.label) if self.label else None
        self._tags = TagNames(class_names(self.checkpoint.config, self.renamings), data_names, self.renamings)
        self.outputs = ("prediction", "score", *(["entities"] if self._tags.marks_entities else []))
        self.metrics = (*(["f1", "precision", "recall"] if self._tags.marks_entities else []), "accuracy")
        self.stored = (self._field, "tags") if self.scores else (self._field,)
        self.notes = (*self.stored, _STARTS, _PROSE)

    def quoted_columns(self) -> list[str]:
        return [] if self._is_split else self.texts

    def warn_of_unused_texts(self) -> None:
        """Beside words, other columns of text hold such as their parts of speech."""
        if self._is_prose:
            super().warn_of_unused_texts()

    def _words(self, cell: Any, where: str) -> tuple[list[str], Row | None]:
        """The words and, if they were cut from prose, what `entities` needs to quote it."""
        words = as_list(cell)
        if words is None and not text_problem(cell):
            if not self._is_prose:
                return list(cell.split()), None
            made = self.tokenizer(cell, add_special_tokens=False, verbose=False)
            spans = (made.word_to_chars(word) for word in dict.fromkeys(made.word_ids()) if word is not None)
            offsets = [[span.start, span.end] for span in spans if cell[span.start : span.end].strip()]
            return [cell[start:end].strip() for start, end in offsets], {"text": cell, "offsets": offsets}
        if found := next(filter(None, map(text_problem, [cell] if words is None else words)), None):
            fix = how_to_fix(self.texts[0], cell, "--text")
            raise BatchError(f"{where}: expected words in {self.texts[0]!r}, but found {found}. {fix}")
        return words or [], None

    def _read_tags(self, cell: Any, words: list[str], where: str) -> list[str]:
        values = as_list(cell)
        values = ("" if cell is None else str(cell)).split() if values is None else values
        if len(values) != len(words):
            raise BatchError(
                f"{where}: {count(len(words), 'word')} in {self.texts[0]!r}, but {count(len(values), 'tag')} in "
                f"{self.label!r}. Give each word one tag."
            )
        try:
            return list(map(self._tags.name_of, values))
        except BatchError as error:
            raise BatchError(f"{where}: {error}") from None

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
                self.notices.add(SKIPPED, "skipped ROWS without words", block, place)
                rows[place] = None
                continue
            if None in row[_STARTS]:
                message = f"words that were cut off or give no tokens are tagged {OUTSIDE}, in ROWS"
                self.notices.add("untagged", message, block, place)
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
        return reading_step(model, keep, self.scores, _read, axes, names=self._tags.names, words=words)

    def _comparable(self, tags: Sequence[str]) -> Sequence[str]:
        return as_iob2(tags) if self._tags.marks_entities else tags

    def score(self, answered: Iterable[tuple[Row, Row]]) -> dict[str, float]:
        self._found, words = scoring.ClassificationScore(), scoring.AccuracyScore()
        for row, result in answered:
            guesses, wanted = self._comparable(result["prediction"]), self._comparable(row["tags"])
            scoring.score_sequence_label_accuracy(guesses, wanted, words)
            if self._tags.marks_entities:
                scoring.score_sequence_mentions(mentions(guesses), mentions(wanted), self._found)
        if self._tags.marks_entities:
            self.facts["types"] = {
                kind: {"f1": of.f1, "precision": of.precision, "recall": of.recall, "entities": of.total_ref}
                for kind, of in sorted(self._found.type_scores.items())
            }
        return {name: getattr(words if name == "accuracy" else self._found, name) for name in self.metrics}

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
