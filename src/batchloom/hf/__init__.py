"""The transformers trainers, with batchloom's batches and evaluation."""

from batchloom.core.adapters import require

require(__name__, transformers="4.50", accelerate="1.4")

from batchloom.hf.trainer import Seq2SeqTrainer, Trainer, TrainerMixin  # noqa: E402

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin"]
