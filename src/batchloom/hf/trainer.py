"""The trainers: each of the stock trainer's public methods that batchloom takes over, and nothing else."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
import transformers
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput, get_last_checkpoint

from batchloom.batching.batch import Batch
from batchloom.batching.collator import Collator
from batchloom.core.adapters import swapped
from batchloom.core.errors import BatchError, NotByRowsError, Wording, require_positive
from batchloom.distributed.lockstep import Lockstep
from batchloom.distributed.ranks import Ranks
from batchloom.hf.columns import Filtered, TrainerData, is_stream
from batchloom.hf.epochs import Epochs, training_loader
from batchloom.hf.evaluation import Evaluation
from batchloom.hf.language_loss import mean_loss, uses_log_probs
from batchloom.hf.preparation import prepared_for_evaluation
from batchloom.hf.stock_loader import require_same_batches
from batchloom.hf.stock_loop import in_stock_loop, may_run_in_stock_loop, one_row_a_step
from batchloom.hf.subclasses import arguments_after, overrides, uses_context_parallelism, uses_xla
from batchloom.hf.weighting import LabelCounter, shares_of, weighted_step
from batchloom.results.results import Results
from batchloom.running.options import Options, kept_names
from batchloom.running.scoring.loss import LossFunction
from batchloom.running.unbatch.axes import Declared

_Host: Any = Any if TYPE_CHECKING else object
_ROWS = "batchloom_rows"


class Predictions(PredictionOutput):
    """The stock named tuple, which also has the unpadded `results`."""

    results: Results | None


class _TrainerWording(Wording):
    """Messages advise only what a trainer's user can set."""

    def option(self, name: str, value: object) -> str:
        if name == "batch_size":
            return super().option("per_device_eval_batch_size", value)
        if name in ("context", "stride", "out", "device", "dtype", "sharded", "memory_limit"):
            return f"batchloom.evaluate({super().option(name, value)})"
        return super().option(name, value)


def _options(lengths: Any = None, axes: Any = None, loss: Any = None, check: Any = True, keep: Any = ()) -> Options:
    if not (lengths is None or isinstance(lengths, str) or callable(lengths)):
        raise BatchError("a trainer has several datasets, so its lengths= is a field's name or a function of a row.")
    wanted = loss is not False
    return Options(lengths=lengths, axes=axes, loss=loss or None, wants_loss=wanted, check=check, keep=kept_names(keep))


class TrainerMixin(_Host):  # type: ignore[misc]
    """Gives any subclass of `transformers.Trainer` batchloom's batches and evaluation. It comes first among the bases.

        class Tuner(TrainerMixin, trl.SFTTrainer): ...

        trainer = Tuner(model, args, train_dataset=rows, max_tokens=4096)

    Args:
        max_tokens: The most tokens in a batch, padding included, in place of the arguments' batch sizes. Without it,
            training has the stock trainer's batches.
        lengths: How `max_tokens` measures a row: a field's name or a function, as for `loader`.
        axes, loss, check: As for `evaluate`. They apply to evaluation and prediction only.
        keep: More outputs and input fields for `results`, such as "loss" or "log_prob".

    An option that the other base class has too, as some have `loss`, goes to that class.

    Attributes:
        results: The unpadded `Results` of the last evaluation or prediction.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(
                f"TrainerMixin has no effect after the trainer. Write class {cls.__name__}(TrainerMixin, ...)."
            )

    def __init__(
        self,
        *args: Any,
        max_tokens: int | None = None,
        lengths: str | Callable[[Any], Any] | None = None,
        axes: Declared | None = None,
        loss: LossFunction | Literal[False] | None = None,
        check: bool | None = None,
        keep: str | Iterable[str] | None = None,
        **kwargs: Any,
    ) -> None:
        require_positive(max_tokens=max_tokens)
        given = {"lengths": lengths, "axes": axes, "loss": loss, "check": check, "keep": keep}
        given = {name: value for name, value in given.items() if value is not None}
        kwargs |= {name: given.pop(name) for name in given.keys() & arguments_after(self, TrainerMixin)}
        self.max_tokens, self._run_options = max_tokens, _options(**given)
        self.results: Results | None = None
        self._epochs, self._checkpoint = Epochs(), None
        self._counter: LabelCounter | None = None
        self._evaluated = self._uses_log_probs = False
        self._shares: dict[int, tuple[Any, float]] = {}
        self._generation: dict[str, Any] | None = None
        super().__init__(*args, **kwargs)
        self.add_callback(self._epochs)

    # Training.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = resume_from_checkpoint
        checkpoint = get_last_checkpoint(self.args.output_dir) if checkpoint is True else checkpoint  # type: ignore[no-untyped-call]
        with swapped(self, _checkpoint=None if self.args.ignore_data_skip else checkpoint):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        if overrides(self, "get_train_dataloader", after=TrainerMixin) or (
            self.max_tokens is not None and overrides(self, "_get_train_sampler")
        ):
            return super().get_train_dataloader()
        loader, collator, own = super().get_train_dataloader(), self.data_collator, None
        streams = is_stream(self.train_dataset)
        if isinstance(collator, Collator):
            collator = copy.copy(collator)
            collator.bind_model(self.model)
        self._uses_log_probs = uses_log_probs(self, collator)
        if self.max_tokens is not None or isinstance(collator, Collator):
            data = TrainerData(self, loader, self.train_dataset)
            rows, filtered = data.narrowed(self._run_options.lengths), Filtered(collator, data)
            # The stock trainer's loader cuts a stream's batches up between ranks, which only equal widths survive.
            if self.max_tokens is not None or streams:
                loader = own = training_loader(self, rows, filtered, streams, self._run_options.lengths)
            else:
                with (
                    swapped(self, train_dataset=rows, data_collator=filtered),
                    swapped(self.args, remove_unused_columns=False),
                ):
                    loader = super().get_train_dataloader()
        if own is None and self.is_in_train and self.args.world_size > 1 and not overrides(self, "_get_train_sampler"):
            require_same_batches(loader)
        weighs_tokens = self.max_tokens is not None or getattr(collator, "packing", None) is not None
        self._counter = LabelCounter(self) if weighs_tokens else None
        self._epochs.follow(own, collator if isinstance(collator, Collator) else None, streams)
        if self._checkpoint:
            self._epochs.check_resume(self._checkpoint)
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if dataloader is self._epochs.loader and self._epochs.resume_stream(num_batches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, *args: Any, **kwargs: Any) -> Any:
        if self._epochs.loader is None and self.max_tokens is not None:
            raise BatchError(f"{type(self).__name__} makes its own training batches. Leave out max_tokens=.")
        if self._epochs.loader is not None:  # transformers 4.50 counts an epoch's last batches from its rows.
            num_batches = self.args.gradient_accumulation_steps
        batches, num_items = super().get_batch_samples(epoch_iterator, num_batches, *args, **kwargs)
        self._shares = {} if self._counter is None else shares_of(self, self._counter, batches)
        return batches, num_items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        step = super().training_step
        if (share := self._shares.pop(id(inputs), None)) is None:
            return step(model, inputs, num_items_in_batch)
        if isinstance(inputs, Batch):  # When the stock trainer moves a batch, it forgets where the rows lie.
            inputs = inputs.to(self.args.device, non_blocking=self.args.device.type == "cuda")
        compute_loss = mean_loss if self._uses_log_probs else self.compute_loss
        return weighted_step(self, lambda: step(model, inputs, share[0]), share[1], compute_loss)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if output_dir and self.is_in_train and self.args.load_best_model_at_end:
            # Each rank looks for the best checkpoint's folder next. In older transformers, one that looked before the
            # first rank had made it would end with other weights.
            Path(output_dir).mkdir(parents=True, exist_ok=True)
        super().save_model(output_dir, *args, **kwargs)

    # Evaluation.

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        rows = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        loader = super().get_eval_dataloader(eval_dataset)
        return self._marked(loader, self.eval_dataset if rows is None else rows, "get_eval_dataloader")

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._marked(super().get_test_dataloader(test_dataset), test_dataset, "get_test_dataloader")

    def _marked(self, loader: Any, rows: Any, method: str) -> Any:
        """Only a stock loader is known to give every row of its dataset through the trainer's collator."""
        if not (overrides(self, method, after=TrainerMixin) or overrides(self, "_get_eval_sampler")):
            setattr(loader, _ROWS, rows)
        return loader

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self._generating(super().evaluate, args, kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        output = self._generating(super().predict, args, kwargs)
        if type(output) is PredictionOutput:
            output = Predictions(*output)
            output.results = self.results
        return output

    def _generating(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        own = ("eval_dataset", "test_dataset", "eval_examples", "ignore_keys", "metric_key_prefix")
        options = {name: value for name, value in kwargs.items() if name not in own}
        with swapped(
            self, _generation=(self._generation or {}) | options
        ):  # A dict of datasets calls again without them.
            return call(*args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self.results, rows, data = None, getattr(dataloader, _ROWS, None), None
        predicts = not (self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only)
        loop, given = super().evaluation_loop, (description, prediction_loss_only, ignore_keys, metric_key_prefix)

        def stock(loader: Any) -> Any:
            return loop(loader, *given)

        if rows is not None and uses_xla(self):
            return one_row_a_step(self, stock, TrainerData(self, dataloader, rows), metric_key_prefix)
        random_state = torch.get_rng_state()
        try:
            if rows is None or uses_context_parallelism(self):
                raise NotByRowsError("its loader is not the stock one" if rows is None else "ranks split each row")
            data = TrainerData(self, dataloader, rows)
            if not data.peek(1):
                return EvalLoopOutput(None, None, {}, 0)  # type: ignore[arg-type]
            with _TrainerWording().active():
                evaluation = Evaluation(self, self._run_options, data, predicts, ignore_keys, self._generation)
                with prepared_for_evaluation(self, description, metric_key_prefix) as timings:
                    self.callback_handler.eval_dataloader = dataloader
                    output, self.results = evaluation.run(dataloader, description == "Prediction", metric_key_prefix)
        except BatchError as error:
            if not may_run_in_stock_loop(self, error):
                raise
            torch.set_rng_state(random_state)  # Training goes on as if only the stock loop had run.
            return in_stock_loop(self, stock, dataloader, data, self._run_options, error)
        output.metrics.update(timings)  # type: ignore[union-attr]
        self._evaluated = description != "Prediction"
        return output

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        before = set(logs)
        super().log(logs, *args, **kwargs)
        if self._evaluated and self.args.world_size > 1:
            # Figures that a subclass adds are of this rank's rows, and ranks that disagree would stop at other steps.
            added = {name: logs[name] for name in logs.keys() - before if isinstance(logs[name], float)}
            everyones = Lockstep(Ranks()).share(added)
            for name in {name for theirs in everyones for name in theirs}:
                values = [theirs[name] for theirs in everyones if name in theirs]
                logs[name] = sum(values) / len(values)
        self._evaluated = False


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with exact evaluation in input order, and batches by token budget if `max_tokens=`."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, likewise. Generated ids are padded with the pad id, so they can be decoded."""
