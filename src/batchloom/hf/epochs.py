"""The training loader under a token budget, and its epoch and position as the stock trainer resumes it."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from batchloom.core.errors import BatchError, warn
from batchloom.hf.subclasses import shares_rows_between_ranks
from batchloom.loading.loader import Loader, loader
from batchloom.loading.sizes import Lengths
from batchloom.loading.sources import tell_epoch

_PLAN_FILE = "batchloom_loader.json"


def training_loader(trainer: Any, rows: Any, collator: Any, is_stream: bool, lengths: Lengths) -> Loader:
    args, by_tokens = trainer.args, trainer.max_tokens is not None
    if shares_rows_between_ranks(trainer):
        raise BatchError("max_tokens= gives each rank other rows, which tensor or context parallelism cannot take.")
    is_sequential = getattr(args, "train_sampling_strategy", None) == "sequential"
    workers = {"num_workers": args.dataloader_num_workers}
    if args.dataloader_num_workers:
        workers.update(
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
        )
    return loader(
        rows,
        collator,
        max_tokens=trainer.max_tokens,
        batch_size=None if by_tokens else args.train_batch_size,
        lengths=lengths,
        shuffle=not is_sequential and (by_tokens or not is_stream),
        sort=by_tokens and not is_sequential,
        seed=args.seed if args.data_seed is None else args.data_seed,
        shard=args.world_size > 1,
        pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
        **workers,
    )


class Epochs(TrainerCallback):
    """Tells the loader and the collator the epoch. The stock trainer does not, once it has skipped batches."""

    def __init__(self) -> None:
        self.loader: Loader | None = None
        self.collator: Any = None
        self._is_stream, self._epoch = False, 0
        self._saved: dict[str, Any] = {}

    def follow(self, loader: Loader | None, collator: Any, is_stream: bool) -> None:
        self.loader, self.collator, self._is_stream, self._saved = loader, collator, is_stream, {}

    def check_resume(self, checkpoint: str) -> None:
        """The stock trainer resumes by a count of batches, which means the same rows only under the same plan."""
        file = Path(checkpoint) / _PLAN_FILE
        if self.loader is not None and file.is_file():
            self._saved = json.loads(file.read_text())
            self.loader.load_state_dict({**self._saved, "epoch": 0, "batches_done": 0})
        elif self.loader is not None or file.is_file():
            warn(
                f"{checkpoint} was trained {'with' if file.is_file() else 'without'} max_tokens=, so its steps were "
                "other batches. The epoch in which it stopped will repeat some rows and miss others."
            )

    def resume_stream(self, batches: int) -> bool:
        """Let the loader skip this many batches by itself, if it has saved where its stream was after them."""
        saved = self._saved
        if (
            self.loader is None
            or not self._is_stream
            or (saved.get("epoch"), saved.get("batches_done")) != (0, batches)
        ):
            return False
        self.loader.load_state_dict(saved)
        return True

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # To the stock trainer, all steps over a stream count as its first epoch when it resumes.
        self._epoch = 0 if self._is_stream else math.floor(state.epoch or 0)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        tell_epoch(self.collator if self.loader is None else self.loader, self._epoch)
        self._epoch += 1

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = Path(args.output_dir) / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        if self.loader is not None and args.should_save and folder.is_dir():
            (folder / _PLAN_FILE).write_text(json.dumps(self.loader.state_dict()))
