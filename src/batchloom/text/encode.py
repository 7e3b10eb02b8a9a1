"""`encode`, which returns the kind of container that it was given. `encoder.py` does the tokenising."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from torch.utils.data import IterableDataset

from batchloom.batching.media import MEDIA_BLOCK_ROWS
from batchloom.batching.names import COMPLETION, IDS
from batchloom.batching.processors import hears, sees
from batchloom.batching.reading import ARROW_TABLES, Rows
from batchloom.core.errors import BatchError, count, dataset_row, warn
from batchloom.loading.sources import (
    IndexedRows,
    LargeRows,
    Stream,
    UsersStream,
    features_in,
    is_instance,
    open_source,
    tell_epoch,
)
from batchloom.media.rows import Convert, ConvertedRows, ConvertedStream
from batchloom.media.speech import Speech
from batchloom.media.vision import Vision
from batchloom.text.encoder import Encoder
from batchloom.text.examples import COLUMNS, LABEL

Fields = dict[str, Any]
# A tokenizer's encodings take a hundred times the room of their text.
_BLOCK_ROWS = 256
_LATE_MASKS = (
    "this stream began with plain text, which got no completion_mask and so cannot be batched with the rows that have "
    "one. Give that text as a completion with an empty prompt. A mask goes to {}"
)
_START: dict[str, Any] = {"source": None, "given": 0, "rows": 0}


def encode(
    data: Any,
    tokenizer: Any,
    max_length: int | None = None,
    separator: str = " ",
    *,
    add_generation_prompt: bool | None = None,
) -> Any:
    """Tokenise text, chats, completions, choices and preference pairs, and mark the tokens to score.

        rows = encode([{"prompt": "2 + 2 =", "choices": ["3", "4"], "label": "B"}], tokenizer)

    A row with `text` gains `input_ids`. One with `messages` (and `tools`), or with `prompt` and `completion`, gains a
    `completion_mask` too. One with `prompt` and `choices`, or `chosen` and `rejected`, gains a list of each with one
    entry for each choice, and its `label` becomes an index. Other columns stay.

    With a processor, a row's `images` or `audio` get their placeholders. `Collator(processor)` decodes them later.

    A list, an Arrow table, a `DataFrame` and a `datasets` data set each give another of their kind. Any other map-style
    dataset gives one too, and a stream gives a stream that is encoded as it is read.

    With a speech model's processor, `audio` becomes the model's inputs and `seconds`, and `text` gives `labels`. With
    an image processor, `image` becomes `pixel_values`, and a detector's `objects` become `labels` and `targets`. These
    rows are converted when they are read, so the result is a map-style dataset or a stream.

    Args:
        data: As for `loader`.
        tokenizer: A transformers tokenizer or processor. Messages need its chat template.
        max_length: A longer row loses the start of its prompt, with a warning, and never a scored token. Plain `text`
            is cut as the tokenizer would cut it.
        separator: Goes between a prompt and a choice that are both text. Nothing goes before a `completion`.
        add_generation_prompt: Encode each row's prompt, or its chat without the assistant's last turn, to generate
            from. By default that is done if the first row has no answer.
    """
    if hears(tokenizer) or sees(tokenizer):
        return _convert(data, Speech(tokenizer) if hears(tokenizer) else Vision(tokenizer), max_length)
    job = _Job(Encoder(tokenizer, max_length, separator, add_generation_prompt))
    if is_instance(data, "datasets", "IterableDataset"):
        data = _with_undecoded_pictures(data) if job.media else data
        return data.with_format(None).map(job.map_batch, batched=True, batch_size=job.block_rows, with_indices=True)
    if is_instance(data, "datasets", "Dataset") and data.format["type"] != "custom":
        return _encode_dataset(data, job)
    if is_instance(data, "pandas", "DataFrame"):
        return _encode_frame(data, job)
    source = open_source(data)
    if isinstance(source, Stream):
        assert isinstance(source, UsersStream)
        stream = EncodedStream(source, job)
        return iter(stream) if isinstance(data, (Iterator, pa.RecordBatchReader)) else stream
    step = _BLOCK_ROWS if source.is_stored else job.block_rows
    blocks = (source.span(start, min(start + step, len(source))) for start in range(0, len(source), step))
    if isinstance(source.data, ARROW_TABLES):
        return _joined(pa.table(source.data), job.table(blocks))
    gained = job.rows(blocks)
    if isinstance(data, (list, tuple)):
        return [{**row, **fields} for row, fields in zip(data, gained, strict=True)]
    return (EncodedMediaRows if job.media else EncodedRows)(source, gained)


def _convert(data: Any, convert: Convert, max_length: int | None) -> Any:
    if max_length is not None:
        raise BatchError("max_length= cuts text, and never a clip, a picture or its labels. Leave it out.")
    if not isinstance(source := open_source(data), Stream):
        return ConvertedRows(source, convert)
    stream = ConvertedStream(source, convert)
    return iter(stream) if isinstance(data, (Iterator, pa.RecordBatchReader)) else stream


def _starts(data: Any) -> range:
    return range(0, len(data), _BLOCK_ROWS)


def _encode_dataset(dataset: Any, job: _Job) -> Any:
    import datasets

    arrow, layout = dataset.with_format("arrow"), dataset.format
    table = job.table(arrow[start : start + _BLOCK_ROWS] for start in _starts(dataset))
    # Without a fingerprint, `datasets` would make one by hashing every value.
    gained = datasets.Dataset(table, fingerprint=uuid.uuid4().hex)
    others = dataset.with_format(None).remove_columns(list({*table.column_names} & {*dataset.column_names}))
    if len(dataset):
        joined = datasets.concatenate_datasets([others, gained], axis=1, split=dataset.split)
    else:  # `concatenate_datasets` leaves out a data set that has no rows.
        joined = datasets.Dataset(_joined(arrow[:], table), split=dataset.split)
    joined = _with_undecoded_pictures(joined) if job.media else joined
    shown = list(dict.fromkeys([*layout["columns"], *table.column_names]))
    columns = None if len(shown) == joined.num_columns else shown
    return joined.with_format(layout["type"], columns, layout["output_all_columns"], **layout["format_kwargs"])


def _with_undecoded_pictures(dataset: Any) -> Any:
    """Otherwise the main process would decode each picture just to measure its row. The workers should."""
    import datasets

    dataset = dataset.with_format(None)  # A copy, with features of its own.
    for feature in features_in(dataset.info.features):
        if isinstance(feature, datasets.Image) and feature.mode is None:
            feature.decode = False
    return dataset


def _encode_frame(frame: Any, job: _Job) -> Any:
    """Not through Arrow, which has no type for a column of both text and messages."""
    parts = (frame.iloc[start : start + _BLOCK_ROWS].astype(object) for start in _starts(frame))
    gained = job.rows(part.where(part.notna(), None).to_dict("records") for part in parts)
    return frame.assign(**_columns(gained))


class EncodedRows:
    """A map-style dataset that stores only the new fields. The source's may be large, so they are read on demand."""

    def __init__(self, source: IndexedRows, gained: list[Fields]) -> None:
        self._source, self._gained = source, gained

    def __len__(self) -> int:
        return len(self._gained)

    def __getitem__(self, index: int) -> Fields:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: list[int]) -> list[Fields]:
        return [{**row, **self._gained[index]} for row, index in zip(self._source.take(indices), indices, strict=True)]


class EncodedMediaRows(EncodedRows, LargeRows):
    def outlines(self) -> list[Fields]:
        """Batches are planned by the tokens, so no picture is read for that."""
        return self._gained


class EncodedStream(IterableDataset[Any]):
    """Encodes a stream as it is read, and can be read again as its source can."""

    def __init__(self, source: UsersStream, job: _Job) -> None:
        self._source, self._job = source, job
        self._place = self._loaded = _START

    def state_dict(self) -> dict[str, Any] | None:
        """The `source`'s state after it had `given` rows, and how many `rows` were yielded. `None` if it has none."""
        return dict(self._place) if hasattr(self._source.data, "load_state_dict") else None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["source"] is None:
            self._source.rewind()
        self._loaded = state

    def __iter__(self) -> Iterator[Any]:
        source, place, self._loaded = self._source, self._loaded, _START
        reader = source.open() if place["source"] is None else source.open_at(place["source"], place["given"])
        passed = place["given"] + len(reader.read(place["rows"] - place["given"]))
        try:
            while True:
                if passed and not reader.ahead and (state := source.state.now()) is not None:
                    place = {"source": state, "given": passed}
                if not len(rows := reader.read(self._job.block_rows).data):
                    return
                for item in self._encoded(rows, passed):
                    passed += len(item) if isinstance(item, ARROW_TABLES) else 1
                    self._place = {**place, "rows": passed}
                    yield item
        finally:
            self._place = _START

    def _encoded(self, rows: Rows, first: int) -> Iterable[Any]:
        gained = self._job.of_stream(rows, range(first, first + len(rows)))
        if isinstance(rows, ARROW_TABLES):
            return [_joined(rows, _table(gained, first, gained[0]))]
        return ({**row, **fields} for row, fields in zip(rows, gained, strict=True))

    def set_epoch(self, epoch: int) -> None:
        tell_epoch(self._source.data, epoch)


class _Job:
    """Runs the encoder on blocks of rows. It names the dataset row in an error, and gives each warning once."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self.media = encoder, encoder.media
        self._columns = {*COLUMNS, *(self.media.columns if self.media else ())}
        # Reading a row may decode its pictures, so such rows are read few at a time.
        self.block_rows = MEDIA_BLOCK_ROWS if self.media else _BLOCK_ROWS
        self._noticed: dict[str, tuple[int, int]] = {}  # How many rows, and the first.
        self._said: set[str] = set()
        self._gives_masks = self._gave_rows_without = False

    def block(self, rows: Rows, row_ids: Sequence[int], from_arrow: bool = False) -> list[Fields]:
        if isinstance(rows, ARROW_TABLES):
            # Only an error needs the other columns, to list them.
            others = dict.fromkeys((name for name in rows.schema.names if name not in self._columns), True)
            read = rows.select([name for name in rows.schema.names if name in self._columns])
            cells = read.to_pylist() if read.num_columns else [{}] * len(rows)
            rows, from_arrow = [row | others for row in cells], True
        try:
            encoded = self._encoder(rows, from_arrow)
        except BatchError as error:
            error.locate(row_ids).position = None
            raise
        for row_id, row in zip(row_ids, encoded, strict=True):
            if row.is_cut:
                self._notice(f"cut {{}} to max_length={self._encoder.max_length}", row_id)
            if row.lacks_calls:
                self._notice("the chat template leaves out the tool calls of {}, so they are not scored", row_id)
        return [row.fields for row in encoded]

    def _notice(self, message: str, row_id: int) -> None:
        rows, first = self._noticed.get(message, (0, row_id))
        self._noticed[message] = rows + 1, first

    def say(self, is_done: bool = True) -> None:
        for message, (rows, first) in self._noticed.items():
            if message not in self._said:
                self._said.add(message)
                some = count(rows, "row") if is_done else "some rows"
                warn(f"{message.format(some)}; the first is {dataset_row(first)}.")

    def _blocks(self, blocks: Iterable[Rows]) -> Iterator[tuple[int, list[Fields]]]:
        first = 0
        for rows in blocks:
            yield first, self.block(rows, range(first, first + len(rows)))
            first += len(rows)
        self.say()

    def rows(self, blocks: Iterable[Rows]) -> list[Fields]:
        return _with_masks([fields for _, gained in self._blocks(blocks) for fields in gained])

    def table(self, blocks: Iterable[Rows]) -> pa.Table:
        """Each block goes to Arrow at once, where a token takes 5 bytes and not 50."""
        tables, like = [], None
        for first, gained in self._blocks(blocks):
            like = like or gained[0]
            tables.append(_table(_with_masks(gained), first, like))
        if any(COMPLETION in table.column_names for table in tables):
            tables = [
                t if COMPLETION in t.column_names else _table(_with_masks(t.to_pylist(), True), 0, {}) for t in tables
            ]
        return pa.concat_tables(tables or [_table([], 0, {})], promote_options="default")

    def map_batch(self, batch: dict[str, list[Any]], row_ids: list[int]) -> dict[str, list[Any]]:
        rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        return _columns(self.of_stream(rows, row_ids, from_arrow=True))

    def of_stream(self, rows: Rows, row_ids: Sequence[int], from_arrow: bool = False) -> list[Fields]:
        """Once a row has had a mask, all later ones get one. The rows that went before cannot be given one."""
        gained = _with_masks(self.block(rows, row_ids, from_arrow), self._gives_masks)
        self._gives_masks = any(COMPLETION in fields for fields in gained[:1]) or self._gives_masks
        if self._gives_masks and self._gave_rows_without:
            self._notice(_LATE_MASKS, row_ids[0])
        self._gave_rows_without |= not self._gives_masks
        self.say(is_done=False)
        return gained


def _with_masks(gained: list[Fields], always: bool = False) -> list[Fields]:
    """Beside rows that have a mask, plain text needs one too. All of it is scored."""
    if not always and not any(COMPLETION in fields for fields in gained):
        return gained
    return [fields if COMPLETION in fields else {**fields, COMPLETION: [1] * len(fields[IDS])} for fields in gained]


def _columns(gained: list[Fields]) -> dict[str, list[Any]]:
    names = [name for name in (IDS, COMPLETION, LABEL) if name == IDS or any(name in fields for fields in gained)]
    return {name: [fields.get(name) for fields in gained] for name in names}


def _table(gained: list[Fields], first: int, like: Fields) -> pa.Table:
    """Every row must have choices if `like`, the data's first, has. `first` is the id of this block's first row."""

    def has_choices(fields: Fields) -> bool:
        return bool(fields.get(IDS)) and isinstance(fields[IDS][0], list)

    nested = has_choices(like)
    for row, fields in enumerate(gained, first):
        if has_choices(fields) != nested:
            raise BatchError(
                "some rows have choices and others have none, which one column cannot hold. Encode them apart.", row=row
            )
    lists = {IDS: pa.list_(pa.int32()), COMPLETION: pa.list_(pa.int8())}
    types = {name: pa.list_(kind) if nested else kind for name, kind in lists.items()} | {LABEL: pa.int64()}
    return pa.table({name: pa.array(values, types[name]) for name, values in _columns(gained).items()})


def _joined(table: pa.Table, gained: pa.Table) -> pa.Table:
    # The metadata of `datasets` and pandas would describe columns that are gone.
    table = table.select([name for name in table.column_names if name not in gained.column_names])
    return pa.Table.from_arrays([*table.columns, *gained.columns], schema=pa.schema([*table.schema, *gained.schema]))
