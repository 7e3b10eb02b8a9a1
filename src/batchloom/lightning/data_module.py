"""Token-budget loaders for each of Lightning's stages."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import LightningDataModule

from batchloom.batching.collator import Collator
from batchloom.batching.objectives.masked import MaskedLM
from batchloom.core.errors import BatchError, require_positive
from batchloom.core.model import ModelInfo
from batchloom.lightning.batches import Adopting, Batches, Sealed, TrainingBatches
from batchloom.lightning.text import Files, token_table
from batchloom.loading.loader import loader
from batchloom.running.inputs.collators import for_validation, is_ours


class DataModule(LightningDataModule):
    """Batches by token budget. Under DDP each row goes to one rank once, and all ranks take as many steps.

        data = DataModule(train, val, collator=Collator(tokenizer), max_tokens=4096)
        trainer.fit(module, datamodule=data)

    Args:
        train: Anything that `loader` takes. It is shuffled each epoch, and resumes from the middle of one.
        val: Likewise, or a dict of such by name. Its masks are the same every time.
        test: As `val`.
        predict: As `val`. Rows stay in input order unless `return_predictions=False`.
        collator: A `Collator`, or another `collate_fn`.
        max_tokens: The most tokens in a batch, padding included.
        batch_size: The most rows in a batch. Give this, `max_tokens`, or both.
        shuffle: Whether to shuffle `train`.
        seed: The seed of its order.
        **options: For `loader`, in every stage, such as `num_workers`.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        collator: Callable[[Any], Any] | None = None,
        max_tokens: int | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__()
        require_positive(max_tokens=max_tokens, batch_size=batch_size)
        if max_tokens is None and batch_size is None:
            raise BatchError("DataModule needs to know how large a batch may be. Pass max_tokens= or batch_size=.")
        self.data = {"train": train, "val": val, "test": test, "predict": predict}
        self.collator = Collator() if collator is None else collator
        self.max_tokens, self.batch_size, self.shuffle, self.seed = max_tokens, batch_size, shuffle, seed
        self._options = options

    @classmethod
    def from_text(
        cls,
        tokenizer: Any,
        train: Files | None = None,
        val: Files | None = None,
        test: Files | None = None,
        *,
        line_by_line: bool = False,
        max_length: int = 512,
        objective: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> DataModule:
        """Masked-LM data from UTF-8 text files. Blank lines are passed over, and all other text is used.

            data = DataModule.from_text(tokenizer, "train.txt", "dev.txt", max_length=128, max_tokens=4096)

        Args:
            tokenizer: Tokenises the text, and supplies the mask token.
            train: A file or several; likewise `val` and `test`.
            line_by_line: Make each line a row, and split those that are too long. By default lines are joined and
                cut into blocks of `max_length`.
            max_length: The most tokens in a row, special ones included.
            objective: By default `MaskedLM(seed=seed)`, whose training masks change with the epoch.
            **options: For `DataModule`.
        """
        require_positive(max_length=max_length)
        objective = MaskedLM(seed=options.get("seed", 0)) if objective is None else objective
        tables = [
            None if files is None else token_table(files, tokenizer, max_length, line_by_line)
            for files in (train, val, test)
        ]
        return cls(*tables, collator=Collator(tokenizer, objective=objective), **options)

    def train_dataloader(self) -> Any:
        rows, collator = self._rows("train"), self.collator
        if isinstance(collator, Collator) and collator.packing is not None:
            collator = copy.copy(collator)
            for model in _inner_models(self.trainer):  # Any of them may get the packs.
                collator.bind_model(model)
        return TrainingBatches(self._loader(rows, collator, shuffle=self.shuffle, seed=self.seed), self.trainer)

    def val_dataloader(self) -> Any:
        fits = self.trainer is not None and self.trainer.state.fn == "fit"
        return [] if fits and self.data["val"] is None else self._evaluation_loaders("val", sort=True)

    def test_dataloader(self) -> Any:
        return self._evaluation_loaders("test", sort=True)

    def predict_dataloader(self) -> Any:
        # What `Trainer.predict` itself returns is in the order of the batches.
        sort = self.trainer is not None and not self.trainer.predict_loop.return_predictions
        return self._evaluation_loaders("predict", sort)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Lightning calls this hook in place of the module's, so it calls the module's."""
        batch = batch.batch if isinstance(batch, Sealed) else batch
        module = None if self.trainer is None else self.trainer.lightning_module
        return batch if module is None else module.on_before_batch_transfer(batch, dataloader_idx)

    def _rows(self, stage: str) -> Any:
        if self.data[stage] is None:
            raise BatchError(f"this DataModule has no {stage} data. Pass {stage}= when you make it.")
        return self.data[stage]

    def _evaluation_loaders(self, stage: str, sort: bool) -> Any:
        rows = self._rows(stage)
        models = _inner_models(self.trainer)
        collator = for_validation(self.collator, ModelInfo.of(models[0] if len(models) == 1 else None))

        def batches(data: Any) -> Batches:
            made = self._loader(data, collator if is_ours(collator) else Adopting(collator), sort=sort)
            if isinstance(made.collator, Adopting):
                made.collator.reads_a_stream = made.dataset.indexed is None
            return Batches(made, self.trainer)

        return {name: batches(data) for name, data in rows.items()} if isinstance(rows, Mapping) else batches(rows)

    def _loader(self, rows: Any, collator: Any, **options: Any) -> Any:
        shard = self.trainer is not None and self.trainer.world_size > 1
        sizes = {"max_tokens": self.max_tokens, "batch_size": self.batch_size}
        return loader(rows, collator, **{"shard": shard, **sizes, **self._options, **options})


def _inner_models(trainer: Any) -> list[Any]:
    """The transformers models in the trainer's module, at any depth."""

    def inside(module: Any) -> list[Any]:
        return [
            found for child in module.children() for found in ([child] if hasattr(child, "config") else inside(child))
        ]

    return [] if trainer is None else inside(trainer.lightning_module)
