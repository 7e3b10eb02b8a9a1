"""Arguments and references for the tests of the trainers."""

import os
import tempfile

import numpy as np
import pytest
import torch
import transformers as tf

import batchloom as bl
from tests.support import alone

QUIET = {"report_to": [], "use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
# One plain step of gradient descent, so that the weights show the gradient.
ONE_STEP = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 1}
_scratch = tempfile.TemporaryDirectory()


def arguments(folder=None, kind=tf.TrainingArguments, **options):
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # transformers 4 leaves it set for all later trainers.
    return kind(output_dir=str(folder or _scratch.name), **{**QUIET, **options})


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name in ("dropout", "dropout_prob", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    return model


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def scored(row, shift=0):
    labels = np.atleast_1d(row.get("labels", row.get("label")))
    return int((labels[shift:] != -100).sum())


def loss_alone(model, rows, shift=0):
    """The mean over all scored tokens, from each row run alone."""
    rows = [row for row in rows if scored(row, shift)]
    total = sum(float(alone(model.eval(), row).loss) * scored(row, shift) for row in rows)
    return total / sum(scored(row, shift) for row in rows)


def after_one_step(model, rows, shift=0):
    """The weights after a step on the mean loss of every scored token, from each row run alone."""
    rows = [row for row in rows if scored(row, shift)]
    total = sum(scored(row, shift) for row in rows)
    for row in rows:
        inputs = {"labels" if name == "label" else name: torch.tensor([value]) for name, value in row.items()}
        (model(**inputs).loss * scored(row, shift) / total).backward()
    torch.optim.SGD(model.parameters(), ONE_STEP["learning_rate"]).step()
    return weights(model)


def skip_unless_packs(model):
    """Before version 4.53, transformers keeps packed rows apart only under flash attention, and batchloom refuses."""
    if tuple(map(int, tf.__version__.split(".")[:2])) < (4, 53):
        with pytest.raises(bl.BatchError, match="see each other"):
            bl.Collator(pack=True, model=model)
        pytest.skip("this transformers joins packed rows, and packing is refused")
